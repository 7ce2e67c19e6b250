"""The [report] section."""

from gputrim.common.config.section import Section


class ReportSettings(Section):
    """Reports and metrics."""
