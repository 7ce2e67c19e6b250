from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.decide.idle import Keep
from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import Kind, Resources, Slot
from support.idling import (
    CPU_ONLY,
    LOADING,
    NO_SAMPLE,
    SILENT,
    STUCK,
    UNTOUCHED,
    WORK,
    Idling,
    card,
    host,
    running,
    waiting,
)
from support.records import T0, node

SERVER = card(), host(serves_requests=True)
REQUEST = card(), host(serves_requests=True, work_per_s={"requests": 0.02})
ONE_OF_TWO = [WORK[0], card()], host(2)


def played(phases, *jobs, **options):
    cluster = Idling(*jobs, **options)
    for minutes, doing in phases:
        cluster.run(minutes, doing)
    return cluster


SCENARIOS = {
    "never used": ([(60, UNTOUCHED)], [(10, "warn"), (25, "release")]),
    "loaded and never run": ([(60, SILENT)], [(30, "warn"), (45, "release")]),
    "used once, then abandoned": ([(5, WORK), (360, SILENT)], [(35, "warn"), (50, "release")]),
    "a slow start": ([(45, LOADING), (60, WORK)], []),
    "a start without end": ([(300, LOADING)], [(120, "report")]),
    "evaluation on the CPU": ([(20, WORK), (20, CPU_ONLY)] * 6, []),
    "low but real use": ([(300, (card(0.01), host()))], []),
    "hung": ([(5, WORK), (300, STUCK)], [(35, "report")]),
    "a server in use": ([(5, WORK), *[(9, SERVER), (1, REQUEST)] * 30], []),
    "a forgotten server": ([(5, WORK), (200, SERVER)], [(125, "warn"), (140, "release")]),
    "profiling stuck at zero": ([(120, (card(1.0, sm_activity=0.0), host()))], []),
    "utilization stuck at zero": ([(120, (card(0.0, power_w=350), host()))], []),
    "a MIG slice": ([(300, (card(None, power_w=None), host()))], []),
    "slowly growing memory": (
        [(1, (card(), host(host_memory_mib=10 * n))) for n in range(1, 99)],
        [],
    ),
    "work resumes": ([(5, WORK), (40, SILENT), (1, WORK)], [(35, "warn"), (46, "withdraw")]),
    "a job that came back is given longer": (
        [(5, WORK), (40, SILENT), (1, WORK), (90, SILENT)],
        [(35, "warn"), (46, "withdraw"), (106, "warn"), (121, "release")],
    ),
    "samples stop": (
        [(20, UNTOUCHED), (60, NO_SAMPLE), (60, UNTOUCHED)],
        [(10, "warn"), (23, "withdraw"), (110, "warn"), (125, "release")],
    ),
    "half of the samples are missing": ([(1, SILENT), (1, NO_SAMPLE)] * 100, []),
}


@pytest.mark.parametrize(("phases", "steps"), SCENARIOS.values(), ids=SCENARIOS)
def test_steps(phases, steps):
    assert played(phases).steps == steps


def test_a_partly_used_job_is_told_which_cards_what_they_cost_and_what_to_ask_for():
    [report] = played([(300, ONE_OF_TWO)], running(gpus=2)).decisions
    assert report.action is Action.REPORT
    assert "1 of its 2 GPUs (n1:1)" in report.reason
    assert "2.00 USD an hour; ask for 1 next time" in report.reason


@pytest.mark.parametrize(
    ("doing", "setting"), [(STUCK, "release_hung"), (ONE_OF_TWO, "release_partly_used")]
)
def test_hung_and_partly_used_jobs_need_their_own_setting(doing, setting):
    other = ({"release_hung", "release_partly_used"} - {setting}).pop()
    assert played([(60, doing)], running(gpus=2), **{other: True}).released == []
    assert played([(60, doing)], running(gpus=2), **{setting: True}).released == ["1"]


@pytest.mark.parametrize(
    ("after_signal", "steps"),
    [
        ([(10, SILENT)], [(50, "release")]),
        ([(3, (card(), host(1, io_mib_s=500))), (10, SILENT)], [(53, "release")]),
        ([(10, CPU_ONLY)], [(51, "withdraw")]),
        ([(1, WORK), (10, SILENT)], [(46, "withdraw")]),
    ],
)
def test_a_checkpoint_is_waited_for(after_signal, steps):
    cluster = played([(45, SILENT), *after_signal], running(wants_checkpoint=True))
    assert cluster.steps == [(30, "warn"), (45, "checkpoint"), *steps]


def test_no_signal_is_sent_while_nobody_waits():
    cluster = played([(300, SILENT)], running(wants_checkpoint=True), pending=())
    assert cluster.steps == [(30, "warn")]


@pytest.mark.parametrize(
    ("fields", "doing", "released"),
    [
        ({"kind": Kind.INTERACTIVE}, UNTOUCHED, True),
        ({"kind": Kind.INTERACTIVE}, SILENT, False),
        ({"kind": Kind.ACTOR, "abandoned": True}, SILENT, True),
        ({"kind": Kind.ACTOR, "holds_state": True}, UNTOUCHED, False),
        ({"kind": Kind.RESERVATION, "abandoned": True}, NO_SAMPLE, True),
    ],
)
def test_what_may_hold_unsaved_state_is_only_reported(fields, doing, released):
    job = running(name="cache-7", **fields)
    actions = [action for _, action in played([(90, doing)], job).steps]
    assert actions == (["warn", "release"] if released else ["report"])
    assert played([(90, doing)], job, releasable={"names": ["cache-*"]}).released == ["1"]


@pytest.mark.parametrize(("kind", "released"), [(Kind.BATCH, ["1"]), (Kind.ACTOR, [])])
def test_a_working_sibling_protects_an_actor_but_not_an_array_task(kind, released):
    jobs = [running(id, kind=kind, array_id="7") for id in "12"]
    assert Idling(*jobs).run(90, SILENT, j2=WORK).released == released


@pytest.mark.parametrize("field", ["user", "account", "partition", "qos", "reservation"])
def test_exemptions_by_owner_and_place(field):
    exempt = {field if field == "qos" else f"{field}s": ["x"]}
    cluster = played([(90, SILENT)], running(**{field: "x"}), exempt=exempt)
    assert (cluster.steps, cluster.review.idle_gpus) == ([], {})


@pytest.mark.parametrize(("owner", "withdrawn"), [("alice", True), ("bob", False)])
def test_a_keep_withdraws_the_warning_until_it_expires(owner, withdrawn):
    cluster = played([(35, SILENT)], running(label="7_1"))
    cluster.keeps = [Keep(job_ref="7_1", owner=owner, until=T0 + 6000, reason="r", by=owner)]
    kept = [(36, "withdraw"), (100, "warn"), (115, "release")]
    assert cluster.run(100).steps == [(30, "warn"), *(kept if withdrawn else [(45, "release")])]


def test_a_warning_does_not_carry_over_to_the_next_attempt():
    cluster = played([(44, SILENT)])
    cluster.jobs = [replace(cluster.jobs[0], started_at=cluster.now)]
    assert cluster.run(50).steps == [(30, "warn"), (74, "warn"), (89, "release")]


def test_advice_is_a_rehearsal_that_says_when_it_would_have_been_wrong():
    cluster = played([(60, SILENT), (1, WORK)], mode="advise")
    assert cluster.steps == [(30, "report"), (30, "warn"), (45, "release"), (61, "withdraw")]
    assert "would have been ended" in cluster.decisions[-1].reason
    assert played([(90, SILENT)], mode="observe").steps == []


def test_a_warning_that_was_only_advised_justifies_no_release():
    cluster = played([(44, SILENT)], mode="advise")
    cluster.config = Config(mode="enforce")
    assert cluster.run(30).steps[2:] == [(45, "withdraw"), (45, "warn"), (60, "release")]


def on(id, name, *indexes, gpus=None):
    return running(id, gpus=gpus or len(indexes), slots=tuple(Slot(name, i) for i in indexes))


PAIR = [on("1", "a", 0), on("2", "a", 1)]
HALVES = [on("1", "a", 0, gpus=0.5), on("2", "a", 0, gpus=0.5), on("3", "a", 1)]
A = (node("a", partitions=("gpu",)),)
PAID = (node("a", can_stop=True),)


def wants(count=1, partition="gpu", blocked=False, reservation="", **resources):
    requested = Resources(**{"gpus": 1} | resources)
    return waiting(
        count, partition=partition, blocked=blocked, reservation=reservation, requested=requested
    )


HELP = {
    "nobody waits": (PAIR, A, (), {}, []),
    "one waits, so one goes": (PAIR, A, wants(), {}, ["1"]),
    "two wait": (PAIR, A, wants(2), {}, ["1", "2"]),
    "a wide job needs both": (PAIR, A, wants(gpus=2), {}, ["1", "2"]),
    "a wide job would still not fit": (PAIR, A, wants(gpus=2), {"j2": WORK}, []),
    "too few nodes": (PAIR, A, wants(gpus=2, nodes=2), {}, []),
    "it waits for a dependency": (PAIR, A, wants(blocked=True), {}, []),
    "another partition": (PAIR, A, wants(partition="debug"), {}, []),
    "another type": (PAIR, A, wants(gpu_type="h100"), {}, []),
    "another reservation": (PAIR, A, wants(reservation="class"), {}, []),
    "a free card would do": (PAIR, (*A, node("b", free_gpus=1)), wants(), {}, []),
    "a sharer still works": (HALVES, A, wants(), {"j2": WORK, "j3": WORK}, []),
    "a share is enough": (HALVES, A, wants(gpus=0.5), {"j2": WORK, "j3": WORK}, ["1"]),
    "the fewest go": (HALVES, A, wants(), {}, ["3"]),
    "a paid node can stop": (PAIR, PAID, (), {}, ["1", "2"]),
    "a paid node stays anyway": (PAIR, PAID, (), {"j2": WORK}, []),
}


@pytest.mark.parametrize(("jobs", "nodes", "pending", "doing", "gone"), HELP.values(), ids=HELP)
def test_only_what_helps_is_released(jobs, nodes, pending, doing, gone):
    assert Idling(*jobs, nodes=nodes, pending=pending).run(45, **doing).released == gone


def test_a_job_on_its_way_out_is_not_followed_by_another_for_the_same_waiter():
    cluster = Idling(*PAIR, nodes=A, pending=wants()).run(45)
    cluster.jobs = PAIR
    assert cluster.run(1).released == ["1"]


def test_releases_are_capped_for_each_hour():
    cluster = Idling(*(running(id) for id in "1234"), max_releases_per_hour=3).run(120)
    assert [minute for minute, action in cluster.steps if action == "release"] == [45, 45, 45, 105]


@pytest.mark.parametrize("others", [SILENT, CPU_ONLY], ids=["file system", "GPU counters"])
def test_nothing_happens_while_many_jobs_stop_together(others):
    cluster = Idling(*(running(str(id)) for id in range(10))).run(10, WORK)
    assert cluster.run(300, others, j0=SILENT).steps == []
    assert cluster.state.halted
    assert cluster.run(15, WORK, j0=SILENT).steps == []  # the outage was not its idling
    assert cluster.run(30, WORK, j0=SILENT).released == ["0"]


def test_a_halt_outlasts_the_jobs_that_caused_it():
    cluster = Idling(*(running(str(id)) for id in range(10))).run(10, WORK).run(20)
    cluster.jobs = cluster.jobs[:2]
    assert cluster.run(120).steps == []
    assert cluster.run(45, j1=WORK).released == ["0"]


def test_one_array_that_falls_idle_is_no_outage():
    cluster = Idling(*(running(str(id), array_id="7") for id in range(8))).run(50)
    assert len(cluster.released) == 8


def test_a_pause_is_not_charged_for_outlasting_a_servers_wait():
    cluster = played([(5, WORK), (180, SILENT)], abandoned_after_s="4h")
    assert (cluster.steps, cluster.review.idle_gpus) == ([], {})


def test_memory_that_is_no_longer_known_may_be_unsaved_state():
    unknown = card(memory_mib=None), host()
    cluster = played([(5, UNTOUCHED), (90, unknown)], running(kind=Kind.INTERACTIVE))
    assert cluster.steps == [(30, "report")]


def test_a_job_that_looks_hung_but_grows_is_at_work():
    phases = [(1, (STUCK[0], host(1, host_memory_mib=100 * n))) for n in range(1, 99)]
    assert played(phases, release_hung=True).steps == []


def test_a_gap_is_not_taken_for_the_checkpoint():
    cluster = played([(45, SILENT)], running(wants_checkpoint=True)).unreviewed(3, NO_SAMPLE)
    assert cluster.run(20).steps[2:] == [(49, "withdraw")]


def test_a_signalled_job_gets_its_time_although_a_restart_forgot_that_it_asked():
    cluster = played([(45, SILENT)], running(wants_checkpoint=True))
    cluster.jobs = [running()]
    assert cluster.run(10).steps[2:] == [(50, "release")]


@pytest.mark.parametrize("doing", [WORK, CPU_ONLY, NO_SAMPLE])
def test_a_clock_that_is_set_back_hides_neither_work_nor_a_dead_agent(doing):
    cluster = played([(120, SILENT)], pending=()).jump(-30)
    cluster.pending = waiting()
    assert [action for _, action in cluster.run(20, doing).steps] == ["warn", "withdraw"]


def test_idle_release_goes_on_after_a_clock_was_a_year_ahead():
    year = 365 * 24 * 60
    cluster = Idling(running("1"), running("2"), max_releases_per_hour=1).jump(year).run(50)
    assert cluster.released == ["1"]
    assert cluster.jump(-year).run(65).released == ["1", "2"]


def test_samples_that_come_again_after_a_restart_change_nothing():
    cluster = played([(5, WORK), (2, SILENT)]).jump(-4).unreviewed(2, WORK).unreviewed(2)
    cluster.run(35).jump(-5).unreviewed(5)
    assert cluster.run(20).steps == [(35, "warn"), (50, "release")]


def test_a_warning_that_fails_to_go_out_is_the_same_decision_and_a_second_one_is_not():
    cluster = played([(30, SILENT)])
    cluster.state = replace(cluster.state, cases={})
    cluster.run(1).keeps = [Keep(job_ref="1", owner="alice", until=T0 + 1950, reason="r", by="")]
    first, retried, _, second = cluster.run(2).decisions
    assert first.occasion == retried.occasion != second.occasion


QUIET = (SILENT, UNTOUCHED)
DOINGS = st.sampled_from([WORK, CPU_ONLY, LOADING, *QUIET * 4, STUCK, NO_SAMPLE])
EPISODES = st.tuples(
    st.integers(1, 50),
    DOINGS,
    st.sampled_from([True, True, True, False]),  # whether the service is there meanwhile
    st.sampled_from([0, 0, 0, 0, -3, -20, -600, 3, 600]),  # by how much its clock jumps first
    st.booleans(),  # whether anybody waits
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(EPISODES, max_size=8), st.booleans())
def test_a_release_follows_unbroken_measured_silence_and_a_standing_warning(episodes, signalled):
    cluster, minutes, warned = Idling(running(wants_checkpoint=signalled)), [], None
    for count, doing, reviewed, jump, needed in episodes:
        cluster.jump(jump).pending = waiting(needed)
        for _ in range(count):
            minutes.append(doing)
            if not reviewed:
                cluster.unreviewed(1, doing)
                continue
            for decision in cluster.run(1, doing).review.decisions:
                if decision.action is Action.CHECKPOINT or (
                    decision.action is Action.RELEASE and not signalled
                ):
                    assert len(minutes) - warned >= 15
                    signs = [each for each in minutes[-25:] if each not in QUIET]
                    assert signs in ([], [NO_SAMPLE], [NO_SAMPLE] * 2)  # lone lost samples
                elif decision.action is Action.RELEASE:
                    assert WORK not in minutes[warned:]
                    assert all(each in (*QUIET, NO_SAMPLE) for each in minutes[-5:])
                elif decision.action is not Action.REPORT:
                    warned = len(minutes) if decision.action is Action.WARN else None


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(0, 3), st.booleans())
def test_no_hour_sees_more_releases_than_the_cap_nor_any_decision_twice(work_min, cap, needed):
    jobs = [running(str(id), array_id="7") for id in range(len(work_min))]
    cluster = Idling(*jobs, max_releases_per_hour=cap, only_when_needed=needed)
    for minute in range(160):
        cluster.run(1, **{f"j{id}": WORK for id, until in enumerate(work_min) if minute < until})
    times = [minute for minute, action in cluster.steps if action == "release"]
    assert all(later - at >= 60 for at, later in zip(times, times[cap:], strict=False))
    assert len(times) >= min(cap, len(jobs))
    assert len({(d.job.id, d.action) for d in cluster.decisions}) == len(cluster.decisions)
