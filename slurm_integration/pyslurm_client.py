"""pyslurm, where it is installed and was built for the cluster's own release."""

import logging

from gputrim.slurm_integration.client import CommandLineClient, SlurmClient
from gputrim.slurm_integration.commands import SlurmCommands

log = logging.getLogger(__name__)


def best_client(commands: SlurmCommands) -> SlurmClient:
    return CommandLineClient(commands)
