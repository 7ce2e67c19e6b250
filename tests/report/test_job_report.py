from dataclasses import replace

import pytest

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.jobs import Resources, Snapshot, State
from gputrim.common.records.runs import GpuUsage, Origin, Run, Usage
from gputrim.common.report.job import job_report, pick_runs
from gputrim.common.report.terminal import job_parts, show, sparkline
from gputrim.common.report.wording import job_notes, job_requests, job_status
from support.measured import QUIET, Stretch, measured, starved_fine_tune
from support.records import T0, job, node, run

HOUR, YEAR = 3600, 365 * 86400
SMALL = {"busy": 0.15, "memory_mib": 6000}
BUSY = {"busy": 0.9, "memory_mib": 40960}


def report_of(*stretches, nodes=(), settings=None, **fields):
    pools = supply_of(Snapshot(at=T0, nodes=tuple(nodes))).pools
    config = Config.model_validate(settings or {})
    return job_report(*measured(*stretches, **fields), config, T0 + YEAR, pools=pools)


def titles(report):
    return [advice.title for advice in report.advice]


def test_one_busy_and_one_unused_gpu_is_not_two_half_used_ones():
    report = report_of(Stretch(60, [BUSY, QUIET]))
    assert [(gpu.usage.mean_busy, gpu.unused) for gpu in report.gpus] == [(0.9, False), (0, True)]
    assert (report.hours.cost, report.hours.wasted_cost) == pytest.approx((4, 2.2))
    assert (report.advice[0].title, report.advice[0].saves_up_to) == ("Ask for 1 GPU, not 2", 2)
    assert report.request == "sbatch --gres=gpu:1"


def test_an_unused_node_is_given_up_whole():
    assert (
        report_of(Stretch(60, [BUSY] * 4 + [QUIET] * 4)).request == "sbatch --nodes=1 --gres=gpu:4"
    )


def test_a_job_is_told_to_drop_its_gpu_only_once_that_is_clear():
    running = {"state": State.RUNNING, "ended_at": None}
    loading, timeline = measured(Stretch(45, [QUIET], {"cpu_cores": 2}), **running)
    assert job_report(loading, timeline, Config(), T0 + 45 * 60).advice == ()
    assert report_of(Stretch(1, [QUIET])).advice == ()
    assert report_of(Stretch(45, [QUIET]), state=State.FAILED).advice == ()
    assert report_of(Stretch(45, [QUIET])).request.startswith("sbatch --gres=none")


def test_the_request_stays_on_one_line_for_pasting(capsys):
    report = replace(report_of(Stretch(60, [BUSY, QUIET])), request="sbatch" + " --option" * 30)
    show(job_parts(report))
    assert report.request in capsys.readouterr().out


def test_figures_that_are_not_the_sites_own_say_so():
    peaks = Usage(origin=Origin.SACCT, gpus=(GpuUsage(peak_busy=0.5),) * 2)
    imported = Run(run(gpus=2).job, peaks)
    report = job_report(imported, None, Config(), T0)
    assert job_requests(report)[0] == ("GPUs", "2 GPUs", "-", None)
    assert ["placeholder" in note for note in job_notes(report)] == [True, False]
    assert job_notes(report_of(Stretch(5, [BUSY]), settings={"prices": {"gpu_hour": 2}})) == []


def test_a_card_that_was_not_measured_is_not_called_unused():
    report = report_of(Stretch(60, [BUSY, {"memory_mib": None}]))
    assert report.request is None
    assert report.hours.not_measured_gpu_hours == pytest.approx(1)


def test_advice_comes_most_valuable_first_and_adds_up_to_one_request():
    report = job_report(*starved_fine_tune(), Config(), T0 + YEAR)
    savings = [advice.saves_up_to or 0 for advice in report.advice]
    assert savings == sorted(savings, reverse=True)
    assert titles(report)[:2] == ["Ask for 2 GPUs, not 4", "Feed the GPU faster"]
    assert "num_workers=7, pin_memory=True" in report.advice[1].detail
    assert report.request == "sbatch --gres=gpu:h100:2 --cpus-per-gpu=8 --time=12:30:00"


def test_a_share_is_suggested_only_where_it_can_be_had():
    small = Stretch(60, [SMALL])
    assert report_of(small, nodes=[node()]).request == "sbatch --gres=shard:12"
    assert report_of(small, nodes=[node(shareable=False)]).request is None
    assert report_of(small, settings={"scheduler": "ray"}).request == "@ray.remote(num_gpus=0.15)"


@pytest.mark.parametrize(
    ("host", "state"), [({"reserves_pool": True}, State.COMPLETED), ({}, State.FAILED)]
)
def test_memory_that_is_no_measure_of_need_sizes_nothing(host, state):
    assert report_of(Stretch(60, [SMALL], host), nodes=[node()], state=state).request is None


def test_the_cheapest_type_that_fits_is_named():
    types = {"t4": 4096, "l4": 24576, "a100": 81920}
    report = report_of(
        Stretch(60, [SMALL]),
        requested=Resources(gpus=1, gpu_type="a100"),
        nodes=[node(t, gpu_type=t, gpu_memory_mib=m, shareable=False) for t, m in types.items()],
        settings={"prices": {"by_gpu_type": {"t4": 0.3, "l4": 0.5}}},
    )
    assert (report.request, report.advice[0].saves_up_to) == ("sbatch --gres=gpu:l4:1", 1.5)


@pytest.mark.parametrize(
    ("gpu", "host", "title"),
    [
        ({"sm_activity": 0.9, "tensor_activity": 0}, {}, "Use mixed precision"),
        ({"sm_activity": 0.1}, {}, "Raise the batch size"),
        ({"memory_bandwidth": 0.8}, {"serves_requests": True}, "Quantize the model"),
        ({"xid_errors": (79,)}, {}, "Tell your administrator about gpu01:0"),
    ],
)
def test_tuning_advice_follows_the_counters(gpu, host, title):
    assert title in titles(report_of(Stretch(60, [{"busy": 0.95} | gpu], host)))


def test_a_job_that_uses_what_it_asked_for_is_told_nothing():
    gpu = {"busy": 0.98, "sm_activity": 0.9, "tensor_activity": 0.6, "memory_mib": 70000}
    assert report_of(Stretch(60, [gpu], {"cpu_cores": 5}), nodes=[node()]).advice == ()


def test_work_is_priced_with_its_idle_time_and_energy_is_summed():
    serving = Stretch(30, [BUSY | {"power_w": 500}], {"work_per_s": {"tokens": 500, "requests": 2}})
    report = report_of(serving, Stretch(30, [QUIET]))
    prices = {work.unit: (work.priced_per, work.cost) for work in report.work}
    assert prices == {"tokens": (10**6, pytest.approx(2 / 0.9)), "requests": (1000, 2 / 3.6)}
    assert report.energy_kwh == pytest.approx(0.25 + 0.035)


def test_every_attempt_is_charged_and_a_reused_number_is_not():
    ancient = run("101", started_at=T0 - 9 * YEAR)
    requeued = run("101", runtime_s=5 * HOUR, state=State.INTERRUPTED)
    last = run("101", started_at=T0 + 6 * HOUR, runtime_s=2 * HOUR)
    main, others = pick_runs("101", [last, ancient, requeued])
    assert (main, others) == (last, [requeued])
    report = job_report(main, None, Config(), T0 + YEAR, others=others)
    assert (report.hours.allocated_gpu_hours, report.all_runs_hours.allocated_gpu_hours) == (2, 7)


def test_an_array_with_tasks_still_waiting_reports_those_that_ran():
    tasks = [run(f"1{n}", label=f"9_{n}", array_id="9", started_at=T0 + n) for n in range(3)]
    waiting = Run(job("9", label="9_[3-8]", array_id="9", submitted_at=T0 + 5))
    assert pick_runs("9", [*tasks, waiting]) == (tasks[2], tasks[:2])


def test_a_share_is_charged_as_its_share_and_a_rerun_frees_nothing():
    share = {"granted": Resources(gpus=0.25, gpu_memory_mib=20480), "trimmed": True}
    good = run(busy=0.2, runtime_s=HOUR, **share)
    hours = job_report(good, None, Config(), T0).hours
    assert (hours.cost, hours.freed_gpu_hours) == (0.5, 0.75)
    assert hours.efficiency == pytest.approx(0.8)
    lost = replace(good, job=replace(good.job, state=State.OUT_OF_GPU_MEMORY))
    assert job_report(lost, None, Config(), T0).hours.freed_gpu_hours == -0.25


def test_a_sparkline_tells_zero_from_little_and_from_missing():
    assert sparkline((0, 0.01, None, 0.5, 1)) == "_▁ ▄█"
    assert sparkline((0, 0, 1, 1), width=2) == "_█"


def test_a_job_that_ran_out_of_memory_is_not_told_to_drop_a_gpu():
    report = report_of(Stretch(30, [BUSY, QUIET]), state=State.OUT_OF_GPU_MEMORY)
    assert job_status(report).startswith("Out of GPU memory")
    assert (titles(report), report.request) == (
        ["Need less GPU memory, or ask for a larger GPU"],
        None,
    )


def test_no_saving_is_claimed_from_time_that_was_not_measured():
    report = report_of(Stretch(30, [BUSY | {"busy": 1}]), Stretch(40, None), Stretch(30, [QUIET]))
    assert report.advice[0].saves_up_to == pytest.approx(report.hours.wasted_cost, rel=0.05)


@pytest.mark.parametrize(
    ("xids", "expected"),
    [
        ([(31, 43), (31, 45)], ["Look for a bad memory access in a kernel"]),
        ([(45,), (79,)], ["Tell your administrator about gpu01:1"]),
        ([(45,), (45,)], []),
    ],
)
def test_only_a_cards_own_faults_go_to_the_administrator(xids, expected):
    cards = [BUSY | {"xid_errors": logged} for logged in xids]
    assert titles(report_of(Stretch(30, cards))) == expected
