"""Frozen values that the parts of gputrim pass to each other.

Names carry units. `*_at` is Unix time in seconds, a share runs from 0 to 1, and `None` always
means "not known", never zero.
"""
