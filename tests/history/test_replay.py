import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import PriorityWeights, Resources
from gputrim.common.records.runs import Run
from gputrim.common.replay.cluster import Card, Cluster, Shape
from gputrim.common.replay.comparison import compare, replay, replayable
from gputrim.common.replay.slurm_model import Site, SlurmModel, Task
from support.exports import jobstats, read, row
from support.records import job

HOUR = 3600
NO_CONTROLS = Config(rightsize={"control_every": 0, "only_when_contended": False})


def replayed(folder, rows, site, config=NO_CONTROLS):
    jobs, notes = replayable(read(folder, rows).table, site)
    outcomes = replay(jobs, site, config)
    waits = {
        policy: dict(outcomes.filter(policy=policy).select("label", "wait_s").rows())
        for policy in ("stock", "gputrim")
    }
    return waits["stock"], waits["gputrim"], compare(outcomes, notes)


def lessons(name="train", took=HOUR, **cells):
    return [
        row(f"9{n}{len(name)}", submit=-(n + 2) * 86400, took=took, JobName=name, **cells)
        for n in range(3)
    ]


def test_backfill_goes_by_limits_and_never_delays_the_first_job(tmp_path):
    rows = [
        row(1, Timelimit="02:00:00"),
        row(2, submit=1, gpus=2, nodes=2),
        row(3, submit=2, took=60, Timelimit="03:00:00"),
        row(4, submit=3, took=60, Timelimit="00:30:00"),
    ]
    stock, _, _ = replayed(tmp_path, rows, Site(2, 1))
    assert stock == {"1": 0, "2": HOUR - 1, "3": 2 * HOUR - 2, "4": 0}


def test_shards_go_first_fit():
    cluster = Cluster(1, 2)
    cluster.take([Card(0, 1)], 0.25)
    assert cluster.find(Shape(1, 1, 0.25)) == [Card(0, 0)]
    cluster.take([Card(0, 0)], 0.5)
    assert cluster.find(Shape(1, 1, 0.6)) == [Card(0, 1)]
    assert cluster.find(Shape(1, 1, 0.8)) is cluster.find(Shape(1, 1)) is None


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([0.25, 0.6, 1, 2, 4]), st.integers(0, 50), st.integers(1, 99)),
        min_size=1,
        max_size=20,
    )
)
def test_every_job_runs_and_no_card_is_overbooked(requests):
    tasks = []
    for number, (gpus, runtime_s, limit_s) in enumerate(requests):
        waiting = job(submitted_at=number, requested=Resources(gpus=gpus, time_limit_s=limit_s))
        tasks.append(Task(number, Run(waiting), runtime_s, waiting))
    SlurmModel(Site(2, 2)).run(tasks, lambda: None)
    for task in tasks:
        assert task.ends_at == task.job.submitted_at + task.wait_s + task.needs_s
        present = [other for other in tasks if other.started_at <= task.started_at < other.ends_at]
        for card in task.cards:
            assert sum(other.shape.share or 1 for other in present if card in other.cards) <= 1


def test_the_sites_weights_order_the_queue(tmp_path):
    rows = [row(1), row(2, submit=1), row(3, submit=2, User="bob", Account="bio")]
    by_age, _, _ = replayed(tmp_path, rows, Site(1, 1))
    fair, _, _ = replayed(
        tmp_path,
        [*lessons(User="bob", Account="bio", took=9), *rows],
        Site(1, 1, weights=PriorityWeights(1000, 10_000)),
    )
    assert (by_age["2"] < by_age["3"], fair["2"] < fair["3"]) == (True, False)


def test_a_short_job_goes_first_and_the_loser_is_named(tmp_path):
    rows = [
        *lessons("quick", 1200),
        *lessons("slow", 20 * HOUR, User="bob"),
        row(1, User="carol"),
        row(2, submit=10, took=20 * HOUR, JobName="slow", User="bob"),
        *(row(id, submit=20, took=1200, JobName="quick") for id in (3, 4, 5)),
    ]
    stock, ours, result = replayed(tmp_path, rows, Site(1, 1))
    assert (stock["3"], ours["3"], ours["2"]) == (21 * HOUR - 20, HOUR - 20, 2 * HOUR - 10)
    assert [(one.user, one.worst_delay_s) for one in result.worst_off] == [("bob", HOUR)]


def test_sharing_saves_hours_and_slows_each_job(tmp_path):
    light = {"AdminComment": jobstats(20)}
    rows = [*lessons(**light), *(row(id, **light) for id in (1, 2, 3))]
    stock, ours, result = replayed(tmp_path, rows, Site(1, 1))
    assert (stock["3"], ours["3"], result.gputrim.trimmed_jobs) == (2 * HOUR, 0, 3)
    # Each holds 17 of 80 GiB, and is 1 + 1.5 * 0.2 * 0.4 times as slow.
    assert result.gputrim.gpu_hours == pytest.approx(3 + 3 * 17 / 80 * 1.12)


def test_a_share_that_is_too_small_costs_a_rerun(tmp_path):
    rows = [
        *lessons(AdminComment=jobstats(20)),
        row(1, AdminComment=jobstats(20, memory_mib=60_000)),
    ]
    _, _, result = replayed(tmp_path, rows, Site(1, 1))
    assert (result.gputrim.rerun_jobs, result.jobs_worse_off) == (1, 1)
    assert result.gputrim.gpu_hours == pytest.approx(4 + result.gputrim.rerun_gpu_hours)


@pytest.mark.parametrize(("cpu_s", "released"), [(1, 1), (10 * HOUR, 0)])
def test_only_a_wholly_silent_job_is_released(tmp_path, cpu_s, released):
    sleeper = row(1, took=10 * HOUR, AdminComment=jobstats(0, cpu_s=cpu_s))
    _, ours, result = replayed(tmp_path, [sleeper, row(2, submit=60, User="bob")], Site(1, 1))
    assert (result.gputrim.released_jobs, ours["2"] < HOUR) == (released, released)


def test_jobs_that_are_left_out_are_named(tmp_path):
    _, _, result = replayed(tmp_path, [row(1), row(2, gpus=0), row(3, gpus=9)], Site(1, 2))
    assert result.jobs == 1
    assert "Left out, as too large for this cluster: 1 job: 3" in result.notes


@pytest.mark.parametrize(("card_mib", "trimmed"), [(None, 0), (81920, 1)])
def test_peaks_without_the_cards_size_share_nothing_and_say_so(tmp_path, card_mib, trimmed):
    peaks = {"TRESUsageInMax": "gres/gpumem=6G,gres/gpuutil=10"}
    _, _, result = replayed(tmp_path, [*lessons(**peaks), row(1, **peaks)], Site(1, 1, card_mib))
    assert result.gputrim.trimmed_jobs == trimmed
    assert any("--gpu-memory" in note for note in result.notes) != trimmed
