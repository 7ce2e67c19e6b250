"""gputrim import"""

from collections.abc import Iterator
from contextlib import closing

from gputrim.cli.history_input import (
    DaysOption,
    HistoryArgument,
    ShardsOption,
    progress,
    read_history,
)
from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.common.config.root import load_config
from gputrim.common.records.runs import Run
from gputrim.slurm_integration.exports.columns import Need


def command(
    file: HistoryArgument = None,
    shards_per_gpu: ShardsOption = None,
    days: DaysOption = 90,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Load a history's ended GPU jobs into the store. Importing them again changes nothing."""
    from gputrim.common.replay.attempts import ended_gpu_jobs, runs_of
    from gputrim.common.store.hash_key import hash_key
    from gputrim.common.store.store import Store

    config = load_config(config_file)
    needs = Need.START, Need.USER, Need.GPUS
    table = read_history(file, days, config, *needs, shards_per_gpu=shards_per_gpu).table
    jobs = ended_gpu_jobs(table, config.cluster)

    with closing(Store.open(config)) as store, progress("Importing", len(jobs)) as advance:

        def runs() -> Iterator[Run]:
            for run in runs_of(jobs, hash_key(config)):
                yield run
                advance()

        added = store.import_runs(runs())
    known, others = len(jobs) - added, len(table) - len(jobs)
    if as_json:
        print_json({"imported": added, "already_known": known, "not_imported": others})
    else:
        print(
            f"Imported {added:,} jobs; {known:,} were already known. Not imported: {others:,} "
            "without GPUs, still running or of another cluster."
        )
