"""The [predict] section."""

from pydantic import Field

from gputrim.common.config.section import Section, Share


class PredictSettings(Section):
    """How much history a prediction needs, and how cautious it is."""

    min_runs: int = Field(default=3, ge=1, le=40)
    """Good, measured runs of a workload before it may be trimmed, and again after a failure."""
    min_coverage: Share = 0.7
    """A run counts as measured when samples cover this part of it."""
    memory_margin: float = Field(default=1.15, ge=1, le=10)
    """The least factor between a memory bound and the highest recent peak. It widens by itself
    where the site's record shows that it must."""
    miss_budget: Share = 0.01
    """Trimming stops everywhere while more than this part of recent GPU memory bounds missed."""
    max_workloads: int = Field(default=50_000, ge=1)
    """Workloads kept in memory, with their relatives and imported history, at up to 19 KB each.
    Beyond it, the one that ran longest ago is forgotten."""
