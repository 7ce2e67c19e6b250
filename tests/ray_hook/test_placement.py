from dataclasses import replace

from gputrim.common.config.rightsize import RightsizeSettings
from gputrim.common.decide.trims import Need
from gputrim.common.records.jobs import Resources, Slot, Snapshot
from gputrim.ray_integration.placement import Placer
from support.records import T0, job, node

CARDS = {"a100": 81920, "t4": 16384}
SMALL = node("small", gpu_type="t4", gpus=1, gpu_memory_mib=16384)


def placer(*nodes, running=(), ends_at=None, cards=None):
    made = Placer(RightsizeSettings())
    cards = cards or {each.gpu_type: each.gpu_memory_mib for each in nodes}
    made.look(Snapshot(at=T0, nodes=nodes, running=running), cards, ends_at or {})
    return made


def place(made, memory_mib, *, busy=None, constrained=False, ends_at=None, **fields):
    need = Need(memory_mib, busy, "")
    return made.place(job(**fields), need, constrained=constrained, now=T0, ends_at=ends_at)


def test_each_model_has_its_own_fraction_and_one_too_small_gets_nothing():
    made = placer(node(cpus=64), SMALL)
    places = [place(made, 7000) for _ in range(22)]
    assert {(each.gpu_type, each.gpus) for each in places} == {("a100", 0.1), ("t4", 0.475)}
    assert sum(each.node == "small" for each in places) == 2
    assert all(each.node for each in places)
    assert place(made, 7000).node is None  # full: Ray queues it, where the autoscaler sees it
    assert {place(made, 20_000).gpu_type for _ in range(20)} == {"a100"}
    assert place(made, 90_000) is None


def test_busy_time_can_ask_for_more_than_memory_does():
    assert place(placer(node()), 1000, busy=0.25).gpus == 0.35


def test_work_whose_owner_chose_where_it_runs_gets_what_the_smallest_card_needs():
    made = placer(node(), SMALL)
    found = place(made, 7000, constrained=True)
    assert (found.gpus, found.gpu_type, found.node) == (0.475, None, None)
    assert place(made, 20_000, constrained=True) is None


def test_work_joins_the_paid_node_that_stays_up_as_long_as_it_does():
    nodes = [node(name, can_stop=True) for name in ("early", "late")]
    running = tuple(
        job(name, requested=Resources(gpus=0.25), slots=(Slot(name, 0),))
        for name in ("early", "late")
    )
    made = placer(*nodes, running=running, ends_at={"early": T0 + 60, "late": T0 + 7200})
    assert place(made, 7000, ends_at=T0 + 3600).node == "late"


def test_with_no_node_up_it_names_a_type_only_if_some_are_too_small():
    made = placer(cards=CARDS)
    places = [place(made, mib) for mib in (7000, 20_000)]
    assert [(each.gpus, each.gpu_type) for each in places] == [(0.475, None), (0.25, "a100")]


def test_work_never_queues_for_a_type_whose_nodes_lack_its_cpus():
    made = placer(node(cpus=64), replace(SMALL, cpus=4, gpus=64))
    places = [place(made, 7000, requested=Resources(gpus=1, cpus=32)) for _ in range(20)]
    assert {each.gpu_type for each in places} == {"a100"}
