"""The one error that the command line shows without a traceback."""


class GputrimError(Exception):
    """Something that the person at the keyboard can fix. The message names the cause."""
