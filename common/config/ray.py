"""The [ray] section."""

from gputrim.common.config.section import Section


class RaySettings(Section):
    """How gputrim reaches Ray."""

    address: str = "auto"
    """The head's `HOST:PORT`. `auto` finds the cluster that this machine belongs to."""
