"""The [priority] section."""

from pydantic import Field

from gputrim.common.config.section import PolicySection, Seconds


class PrioritySettings(PolicySection):
    """The bounded boost for short jobs, which Slurm shows as `SiteFactor`."""

    max_points: int | None = Field(default=None, ge=0, le=2**30)
    """The largest boost, and the largest fair-share penalty. Unset, it is `PriorityWeightAge` or a
    tenth of `PriorityWeightFairshare`, whichever is more. 0 leaves priorities alone."""
    catch_up_s: Seconds = Field(default=48 * 3600, gt=0)
    """A job earns the full boost by waiting this long, so no boost lifts another job over it."""
