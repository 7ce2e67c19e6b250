"""gputrim audit"""

from typing import Annotated

import typer

from gputrim.cli.history_input import (
    DaysOption,
    GpuMemoryOption,
    HistoryArgument,
    ShardsOption,
    card_mib,
    read_history,
)
from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import print_record
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.slurm_integration.exports.columns import Need


def command(
    file: HistoryArgument = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="The cluster's size, to count unallocated hours.")
    ] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="With --nodes.")] = None,
    gpu_memory: GpuMemoryOption = None,
    shards_per_gpu: ShardsOption = None,
    days: DaysOption = 90,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Show where a history's GPU-hours went, and the workloads most worth fixing."""
    from gputrim.common.replay.audit import audit

    if (nodes is None) != (gpus_per_node is None):
        raise GputrimError("give both --nodes and --gpus-per-node, or neither")
    config, card = load_config(config_file), card_mib(gpu_memory)
    attempts = read_history(file, days, config, Need.GPUS, shards_per_gpu=shards_per_gpu)
    result = audit(attempts, config, nodes and gpus_per_node and nodes * gpus_per_node, card)
    if as_json:
        print_record(result)
    else:
        from gputrim.common.replay.terminal import audit_parts
        from gputrim.common.report.terminal import show

        show(audit_parts(result))
