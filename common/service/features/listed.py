"""The features that run on every scheduler, in the order in which they decide."""

from gputrim.common.service.feature import Feature
from gputrim.common.service.features.checkup import Checkups
from gputrim.common.service.features.fair_share import FairShare
from gputrim.common.service.features.idle import IdleRelease
from gputrim.common.service.features.keep import Keeps
from gputrim.common.service.features.metrics import Metrics
from gputrim.common.service.features.priority import Priority
from gputrim.common.service.features.reports import Reports
from gputrim.common.service.features.summaries import Summaries
from gputrim.common.service.features.why import Why

FEATURES: list[type[Feature]] = [
    Keeps,
    IdleRelease,
    FairShare,
    Priority,
    Why,
    Reports,
    Metrics,
    Summaries,
    Checkups,
]
