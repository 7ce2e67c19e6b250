"""The [report] section."""

from pydantic import Field

from gputrim.common.config.section import Section


class ReportSettings(Section):
    """Summaries for owners, and how many series `/metrics` may hold."""

    append_summary: bool = False
    """Add a few sentences on cost and waste to each measured job's output when it ends."""
    weekly_digest: bool = False
    """Each Monday (UTC), send owners their last week's usage through `[notify]`."""
    digest_above_gpu_hours: float = Field(default=10, ge=0)
    """Send no digest to someone who wasted less than this."""
    max_owner_series: int = Field(default=100, ge=0)
    """The most users, and accounts, with series of their own. The rest are summed as `(other)`."""
    max_job_series: int = Field(default=0, ge=0)
    """The most running jobs with series of their own, worst waste first."""
