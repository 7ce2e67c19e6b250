from hypothesis import example, given, settings
from hypothesis import strategies as st

from gputrim.common.decide.relief import reliefs
from gputrim.common.records.jobs import Slot, Snapshot
from support.idling import running, waiting
from support.records import T0, node

GPUS = 8
# What is on each node: jobs as (GPUs, whether it is idle). Those that do not fit are left out.
layouts = st.lists(st.lists(st.tuples(st.integers(1, 4), st.booleans())), min_size=1, max_size=3)


@settings(derandomize=True, deadline=None)
@example([[(1, True), (2, True)]], 7, 2)
@given(layouts, st.integers(1, GPUS), st.integers(0, GPUS))
def test_idle_jobs_go_only_if_the_waiting_job_then_fits_and_did_not_before(layout, wanted, most):
    jobs, idle = [], []
    for number, tenants in enumerate(layout):
        cards = [Slot(f"n{number}", index) for index in range(GPUS)]
        for gpus, is_idle in tenants:
            if gpus <= len(cards):
                slots = tuple(cards.pop() for _ in range(gpus))
                jobs.append(running(str(len(jobs)), gpus=gpus, slots=slots))
                idle += jobs[-1:] * is_idle

    def free(without=()):
        held = [slot.node for job in jobs if job not in without for slot in job.slots]
        return [GPUS - held.count(f"n{number}") for number in range(len(layout))]

    nodes = tuple(node(f"n{n}", gpus=GPUS, free_gpus=count) for n, count in enumerate(free()))
    snapshot = Snapshot(at=T0, nodes=nodes, running=tuple(jobs), pending=waiting(gpus=wanted))
    released = [job for relief in reliefs(snapshot, idle, set(), most) for job in relief.jobs]

    assert len(set(released)) == len(released) <= most
    assert set(released) <= set(idle)
    if released:
        assert max(free()) < wanted <= max(free(released))
        assert all(max(free(set(released) - {job})) < wanted for job in released)
    elif most >= wanted:
        assert not max(free()) < wanted <= max(free(idle))
