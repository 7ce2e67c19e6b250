"""The [priority] section."""

from gputrim.common.config.section import PolicySection


class PrioritySettings(PolicySection):
    """The bounded boost for short jobs."""
