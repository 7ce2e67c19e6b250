import json
import subprocess
import sys

import pytest

from gputrim.common.config.predict import PredictSettings
from gputrim.common.config.root import Config
from gputrim.common.replay.audit import audit
from gputrim.common.replay.backtest import backtest, predictions
from gputrim.common.replay.scores import score
from support.exports import jobstats, parsable, read, row, save, step

HOUR = 3600


def gputrim(*arguments, input="", check=True):
    command = [sys.executable, "-m", "gputrim.cli", *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stderr
    return done


def daily(count, first_id=0, **cells):
    return [row(first_id + day, submit=day * 86400, **cells) for day in range(count)]


def test_the_audit_adds_up_and_corrects_the_worst_first(tmp_path):
    rows = [
        *daily(3, 10, JobName="half", gpus=2, AdminComment=jobstats(90, 0)),
        *daily(3, 20, JobName="light", User="bob", AdminComment=jobstats(20)),
        *daily(3, 30, JobName="good", AdminComment=jobstats(100)),
        row(40, JobName="sleeper", took=10 * HOUR),
        step("40.batch", TRESUsageInMax="gres/gpumem=0,gres/gpuutil=0"),
        row(41, JobName="spike"),
        step("41.batch", TRESUsageInMax="gres/gpumem=70G,gres/gpuutil=100"),
        row(42, gpus=0),
    ]
    result = audit(read(tmp_path, rows), Config(prices={"by_gpu_type": {"a100": 3}}), 4)
    assert (result.jobs, result.gpu_jobs, result.gpu_hours, result.cost) == (12, 11, 23, 69)
    assert (result.active_gpu_hours, result.idle_gpu_hours) == pytest.approx((6.3, 15.7))
    assert (result.not_measured_gpu_hours, result.never_used_gpu_hours) == (1, 13)
    assert any("--gpu-memory" in note for note in result.cannot_show)
    assert result.unallocated_gpu_hours == 4 * 49 - 23
    assert [(owner.name, owner.gpu_hours) for owner in result.users] == [("alice", 20), ("bob", 3)]
    assert [(fix.name, fix.sbatch) for fix in result.workloads] == [
        ("sleeper", "sbatch --gres=none"),
        ("half", "sbatch --gres=gpu:a100:1"),
        ("light", "sbatch --gres=shard:17 --time=1-06:00:00"),
    ]


def test_an_audit_needs_only_three_columns(tmp_path):
    text = "JobID|Elapsed|AllocTRES\n1|02:00:00|gres/gpu=2\n2|00:00:00|\n3|01:00:00|gres/shard=2\n"
    result = audit(read(tmp_path, text, shards_per_gpu=8), Config())
    assert (result.jobs, result.gpu_hours, result.not_measured_gpu_hours) == (2, 4.25, 4.25)


def test_a_backtest_sees_only_what_had_ended(tmp_path):
    def predicted(third_took):
        rows = [
            row(1, took=600),
            row(2, submit=600),
            row(3, submit=601, took=third_took),
            row(4, submit=700),
        ]
        return predictions(backtest(read(tmp_path, rows).table, PredictSettings())).rows()

    assert predicted(99) == predicted(9000)
    assert [runtime_s for _, runtime_s, _, _ in predicted(99)] == [None, None, 600, 600]


def test_a_second_process_changes_no_prediction(tmp_path, monkeypatch):
    table = read(tmp_path, daily(6, AdminComment=jobstats(20))).table
    alone = backtest(table, PredictSettings())
    monkeypatch.setattr("gputrim.common.replay.backtest._JOBS_WORTH_A_PROCESS", 0)
    assert backtest(table, PredictSettings()).equals(alone)
    assert alone["trims"].to_list() == [False] * 3 + [True] * 3


def test_a_backtest_is_scored_beside_the_baselines(tmp_path):
    rows = [
        *daily(9, AdminComment=jobstats(20)),
        row(9, submit=9 * 86400, took=2 * HOUR, AdminComment=jobstats(20, memory_mib=9000)),
    ]
    scores = score(backtest(read(tmp_path, rows).table, PredictSettings()))
    accuracy = {one.name: one.accuracy for one in scores.runtime}
    assert accuracy["gputrim"] == pytest.approx(8.5 / 9)
    assert accuracy["requested limit"] == pytest.approx(10 / 24 / 9)
    trimming = scores.gpu_memory_bound[0]
    assert (trimming.jobs, trimming.coverage) == (7, pytest.approx(6 / 7))


def test_a_backtest_scores_gpu_jobs_apart_where_there_are_others(tmp_path):
    table = read(tmp_path, [*daily(4), *daily(3, 10, gpus=0)]).table
    groups = score(backtest(table, PredictSettings())).runtime_by_group
    assert {group.name: group.jobs for group in groups}["jobs with GPUs"] == 4


def test_audit_reads_a_pipe_and_keeps_text_as_text():
    rows = daily(3, JobName="\x1b[2J[red]x", AdminComment=jobstats(0))
    done = gputrim("audit", input=parsable(rows) + "7|cut\n")
    assert r"\x1b[2J[red]x" in done.stdout
    assert "left out line 5" in done.stderr


def test_the_csv_files(tmp_path):
    history, out = save(tmp_path, daily(4, AdminComment=jobstats(90))), tmp_path / "out.csv"
    assert "Accuracy" in gputrim("backtest", history, "--out", out).stdout
    header, first, *_, last = out.read_text().splitlines()
    assert header == "job_id,runtime_s,runtime_bound_s,gpu_memory_bound_mib"
    assert (first, last.split(",")[::3], last.split(",")[1]) == ("0,,,", ["3", "7322"], "3600")

    shape = ("--nodes", 1, "--gpus-per-node", 1)
    assert "Mean wait" in gputrim("replay", history, *shape, "--out", out).stdout
    assert out.read_text().splitlines()[::4] == ["policy,job_id,wait_s", "stock,3,0", "gputrim,3,0"]
    assert "would overwrite" in gputrim("backtest", history, "--out", history, check=False).stderr


@pytest.mark.parametrize("command", ["audit", "backtest"])
def test_a_history_with_no_jobs(command):
    header = parsable([row(1)]).splitlines()[0]
    assert json.loads(gputrim(command, "--json", input=header).stdout)["jobs"] == 0


def test_importing_twice_changes_nothing_and_keeps_no_submit_line(tmp_path):
    config, state = tmp_path / "gputrim.toml", tmp_path / "state"
    config.write_text(f'state_dir = "{state}"')
    history = save(
        tmp_path, daily(3, SubmitLine="sbatch --wrap t --token=SECRET", WorkDir="/SECRET")
    )
    counts = [
        json.loads(gputrim("import", history, "--json", "--config", config).stdout) for _ in "12"
    ]
    assert [(count["imported"], count["already_known"]) for count in counts] == [(3, 0), (0, 3)]
    assert not any(b"SECRET" in file.read_bytes() for file in state.iterdir())
