"""The [rightsize] section."""

from pydantic import Field

from gputrim.common.config.section import PolicySection, Seconds, Share


class RightsizeSettings(PolicySection):
    """When a request is trimmed, and to what."""

    max_slowdown: float = Field(default=1.25, ge=1)
    """Share a card only if the job slows by at most this beside the worst neighbours that fit."""
    max_share: Share = 0.5
    """Do not share for more than this part of a card: nothing useful would fit beside it."""
    only_when_contended: bool = True
    """Share only while GPUs are scarce, or are paid for by the hour."""
    contended_above: Share = 0.75
    """GPUs are scarce when a job waits for one, or when this part of them is held."""
    share_services: bool = False
    """Let work that answers requests share a card, at some cost in latency."""
    control_every: int = Field(default=20, ge=0)
    """Leave one run in this many untrimmed, to keep measuring it alone. 0 leaves none."""
    history_expires_s: Seconds = 30 * 86400
    """Do not trim a workload that has not run for this long."""
    driver_reserve_mib: int = Field(default=1024, ge=0)
    """Memory of each card that is kept for the driver."""
    min_saving: Share = 0.2
    """Move to another GPU type only if the run gets this much cheaper."""
