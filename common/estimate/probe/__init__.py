"""The half of a dry run that lives in the user's interpreter.

gputrim may not be installed there, and the Python may be as old as 3.10: these modules use only
relative imports, the standard library and PyTorch.
"""
