"""gputrim agent"""

import importlib

from gputrim.cli.daemon import until_signalled
from gputrim.cli.options import ConfigOption
from gputrim.common.config.agent import AgentSettings
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.measure.agent import Agent
from gputrim.common.measure.source import GpuSource


def command(config_file: ConfigOption = None) -> None:
    """Sample this node's GPUs, guard its shared cards, and send the readings to the service."""
    config = load_config(config_file)
    stop = until_signalled()
    integration = importlib.import_module(f"gputrim.{config.scheduler}_integration.job_finder")
    finder = integration.job_finder(config)
    Agent(config, _source(config.agent), finder).run(stop)


def _source(settings: AgentSettings) -> GpuSource:
    if settings.source == "simulated":
        from gputrim.sandbox.gpu_source import SimulatedSource

        if not settings.simulated_gpus_dir:
            raise GputrimError('agent.simulated_gpus_dir must be set with source = "simulated"')
        return SimulatedSource(settings.simulated_gpus_dir)
    if settings.source == "dcgm":
        from gputrim.common.measure.dcgm import DcgmSource

        if not settings.dcgm_prometheus_url:
            raise GputrimError('agent.dcgm_prometheus_url must be set with source = "dcgm"')
        return DcgmSource(settings.dcgm_prometheus_url)
    from gputrim.common.measure.nvml import NvmlSource

    return NvmlSource()
