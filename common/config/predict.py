"""The [predict] section."""

from gputrim.common.config.section import Section


class PredictSettings(Section):
    """How much history a prediction needs, and how cautious it is."""
