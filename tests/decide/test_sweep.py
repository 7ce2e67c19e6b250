"""An array of tasks ordered from small to large, judged by the real history."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.decide.rightsize import Terms
from gputrim.common.decide.sweep import sweep
from gputrim.common.predict.history import History
from gputrim.common.records.decisions import Action, Mode
from gputrim.common.records.jobs import Resources, Snapshot, State, Workload
from support.records import T0, job, node, run

SHARE = Resources(gpus=0.1, gpu_memory_mib=8192)
WAITING = job("9", array_id="9")
TRIMMED = job("9", array_id="9", trimmed=True, granted=SHARE)


def decide(runs, *pending, mode="enforce", terms=Terms()):  # noqa: B008 (frozen)
    config = Config.model_validate({"mode": mode})
    history = History(config.predict)
    for ended in runs:
        history.learn(ended)
    snapshot = Snapshot(at=T0 + 1000, nodes=(node(),), pending=pending)
    return list(sweep(snapshot, history.forecast, lambda _: terms, config))


def peaks(*memory_mib):
    return [run(str(number), memory_mib=mib, busy=0.1) for number, mib in enumerate(memory_mib)]


def test_waiting_tasks_are_trimmed_once_three_have_finished_and_agree():
    assert decide(peaks(6000, 6020), WAITING) == []

    (decision,) = decide(peaks(6000, 6020, 6040), WAITING)

    assert (decision.action, decision.mode) == (Action.TRIM, Mode.ENFORCE)
    assert 6040 < decision.resources.gpu_memory_mib <= 10240


def test_tasks_that_keep_growing_do_not_agree():
    assert decide(peaks(4000, 5000, 6000), WAITING) == []


def test_what_can_no_longer_be_changed_is_left():
    assert decide(peaks(6000, 6000, 6000), WAITING, terms=None) == []


def test_a_rerun_sends_its_waiting_siblings_back_before_its_run_is_even_stored():
    other = job("20", trimmed=True, granted=SHARE, workload=Workload("other", "other"))

    (decision,) = decide(peaks(6000, 6000, 6000), job("4", is_rerun=True), TRIMMED, other)

    assert (decision.action, decision.job) == (Action.RESTORE, TRIMMED)
    assert decision.resources == TRIMMED.requested


def test_after_a_miss_nothing_is_trimmed_and_trims_are_undone_in_any_mode():
    missed = run("4", state=State.OUT_OF_GPU_MEMORY, trimmed=True, granted=SHARE)

    (decision,) = decide([*peaks(6000, 6000, 6000), missed], TRIMMED, job("10"), mode="advise")

    assert (decision.action, decision.mode) == (Action.RESTORE, Mode.ENFORCE)


def test_a_sibling_that_completed_far_over_its_share_sends_the_others_back():
    def after(memory_mib):
        last = run("4", memory_mib=memory_mib, trimmed=True, granted=SHARE)
        return [decision.action for decision in decide([*peaks(6000, 6000, 6000), last], TRIMMED)]

    assert (after(7000), after(20_000)) == ([], [Action.RESTORE])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.integers(5900, 6100) | st.integers(64, 30_000), max_size=6),
    st.lists(st.booleans(), min_size=1, max_size=4),
    st.booleans(),
)
def test_only_agreeing_runs_trim_and_a_rerun_restores_every_sibling(peaks_mib, trimmed, rerun):
    pending = [replace(TRIMMED if each else WAITING, id=str(n)) for n, each in enumerate(trimmed)]
    decisions = decide(peaks(*peaks_mib), *pending, *[job("r", is_rerun=True)] * rerun)
    restored = [decision.job for decision in decisions if decision.action is Action.RESTORE]
    assert restored in ([], everyone := [each for each in pending if each.trimmed])
    assert not rerun or restored == everyone
    for trim in (decision for decision in decisions if decision.action is Action.TRIM):
        assert not (rerun or trim.job.trimmed or len(peaks_mib) < 3)
        assert max(peaks_mib) < trim.resources.gpu_memory_mib
        assert max(peaks_mib) <= 1.5 * sorted(peaks_mib[-5:])[-2] + 512
