"""The [fair_share] section."""

from gputrim.common.config.section import PolicySection


class FairShareSettings(PolicySection):
    """Accounts, weights and quotas."""
