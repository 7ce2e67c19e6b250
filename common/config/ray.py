"""The [ray] section."""

from gputrim.common.config.section import Section


class RaySettings(Section):
    """How gputrim reaches Ray."""
