"""gputrim replay"""

from typing import Annotated

import typer

from gputrim.cli.collector import collect_less_often
from gputrim.cli.history_input import (
    DaysOption,
    GpuMemoryOption,
    HistoryArgument,
    OutOption,
    ShardsOption,
    card_mib,
    check_out,
    progress,
    read_history,
    write_csv,
)
from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import print_record
from gputrim.common.config.root import load_config
from gputrim.common.records.jobs import PriorityWeights
from gputrim.slurm_integration.exports.columns import Need


def command(
    nodes: Annotated[int, typer.Option(min=1, max=100_000, help="GPU nodes in the cluster.")],
    gpus_per_node: Annotated[int, typer.Option(min=1, max=128, help="Cards in each.")],
    file: HistoryArgument = None,
    out: OutOption = None,
    gpu_memory: GpuMemoryOption = None,
    shards_per_gpu: ShardsOption = None,
    weight_age: Annotated[int, typer.Option(min=0, help="PriorityWeightAge.")] = 1000,
    weight_fair_share: Annotated[int, typer.Option(min=0, help="PriorityWeightFairshare.")] = 0,
    weight_job_size: Annotated[int, typer.Option(min=0, help="PriorityWeightJobSize.")] = 0,
    max_age_days: Annotated[float, typer.Option(min=0.001, help="PriorityMaxAge.")] = 7,
    days: DaysOption = 90,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Simulate a history under stock Slurm, and under gputrim in enforce mode.

    The CSV has policy (stock or gputrim), job_id and wait_s.
    """
    from gputrim.common.replay.comparison import POLICIES, compare, replay, replayable, waits
    from gputrim.common.replay.slurm_model import Site
    from gputrim.common.replay.terminal import replay_parts
    from gputrim.common.report.terminal import show

    collect_less_often()
    config = load_config(config_file)
    check_out(out, file)
    weights = PriorityWeights(weight_age, weight_fair_share, weight_job_size, max_age_days * 86400)
    site = Site(nodes, gpus_per_node, card_mib(gpu_memory), weights)
    needs = Need.SUBMIT, Need.SIZE
    attempts = read_history(file, days, config, *needs, shards_per_gpu=shards_per_gpu)
    jobs, notes = replayable(attempts.table, site)
    with progress("Replaying", len(POLICIES) * len(jobs)) as advance:
        outcomes = replay(jobs, site, config, advance)
    write_csv(waits(outcomes), out)
    if as_json:
        print_record(compare(outcomes, notes))
    else:
        show(replay_parts(compare(outcomes, notes)))
