"""gputrim backtest"""

from gputrim.cli.history_input import (
    DaysOption,
    HistoryArgument,
    OutOption,
    check_out,
    progress,
    read_history,
    write_csv,
)
from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import print_record
from gputrim.common.config.root import load_config
from gputrim.slurm_integration.exports.columns import Need


def command(
    file: HistoryArgument = None,
    out: OutOption = None,
    days: DaysOption = 90,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Predict each job from those that ended before it was submitted, and score the predictions.

    The CSV has job_id, runtime_s, runtime_bound_s and gpu_memory_bound_mib, empty where there is
    no prediction.
    """
    from gputrim.common.replay.backtest import backtest, predictions
    from gputrim.common.replay.scores import score
    from gputrim.common.replay.terminal import backtest_parts
    from gputrim.common.report.terminal import show

    config = load_config(config_file)
    check_out(out, file)
    table = read_history(file, days, config, Need.SUBMIT, Need.START).table
    with progress("Predicting", len(table)) as advance:
        tested = backtest(table, config.predict, advance)
    write_csv(predictions(tested), out)
    if as_json:
        print_record(score(tested))
    else:
        show(backtest_parts(score(tested)))
