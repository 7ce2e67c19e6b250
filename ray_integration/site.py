"""What `gputrim serve` runs on Ray."""

from gputrim.common.config.root import Config
from gputrim.common.scheduler import Scheduler
from gputrim.common.service.feature import Feature
from gputrim.ray_integration.admission.feature import Admission
from gputrim.ray_integration.rightsizing import Rightsizing
from gputrim.ray_integration.scheduler import RayScheduler

FEATURES: list[type[Feature]] = [Rightsizing, Admission]


def scheduler(config: Config) -> Scheduler:
    return RayScheduler(config)
