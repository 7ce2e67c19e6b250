"""The [idle] section."""

from gputrim.common.config.section import PolicySection


class IdleSettings(PolicySection):
    """When idle GPUs are taken back."""
