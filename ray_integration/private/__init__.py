"""Every use of Ray's private interfaces, one module for each subject.

Each worker imports some of these, so what it does not always need is imported on use.
"""
