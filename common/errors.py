"""The errors that the command line shows without a traceback."""


class GputrimError(Exception):
    """Something that the person at the keyboard can fix. The message names the cause."""


class UnknownJobError(GputrimError):
    """Another user's job and no job at all must look the same."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"no GPU job {name!r} of yours is known; a new one appears within a minute"
        )
