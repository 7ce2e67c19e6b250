"""What `gputrim serve` needs on Slurm."""

from gputrim.common.config.root import Config
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.node_watch import NodeWatch
from gputrim.slurm_integration.pyslurm_client import best_client
from gputrim.slurm_integration.quotas import QuotaNotices
from gputrim.slurm_integration.safety.feature import Reruns
from gputrim.slurm_integration.scheduler import SlurmScheduler
from gputrim.slurm_integration.submit.feature import SubmitFeature
from gputrim.slurm_integration.sweeps import SweepFeature
from gputrim.slurm_integration.time_limits import TimeLimits

FEATURES: list[type[Feature]] = [
    NodeWatch,
    Reruns,
    TimeLimits,
    SubmitFeature,
    SweepFeature,
    QuotaNotices,
]


def scheduler(config: Config) -> SlurmScheduler:
    return SlurmScheduler(best_client(SlurmCommands(config.slurm.bin_dir, config.slurm.conf)))
