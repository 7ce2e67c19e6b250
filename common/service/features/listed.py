"""The features that run on every scheduler, in the order in which they decide."""

from gputrim.common.service.feature import Feature
from gputrim.common.service.features.why import Why

FEATURES: list[type[Feature]] = [
    Why,
]
