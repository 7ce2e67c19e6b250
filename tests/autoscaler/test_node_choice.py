from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.decide.demand import CARD
from gputrim.ray_integration.autoscaler.cards import free_cards
from gputrim.ray_integration.autoscaler.choice import RETRY_AFTER_S, choose, unused_machine
from gputrim.ray_integration.autoscaler.planner import Planner
from gputrim.ray_integration.autoscaler.stranded import plugs_for
from gputrim.ray_integration.autoscaler.view import (
    Group,
    LabelRule,
    Machine,
    NodeKind,
    Phase,
    Shape,
    Strategy,
    View,
)
from gputrim.ray_integration.tables import WorkerRow


def kind(name, price, gpus, cpus=16, max_nodes=200, labels=None, **resources):
    return NodeKind(
        name=name,
        resources={"GPU": gpus, "CPU": cpus, **resources},
        labels=labels or {},
        max_nodes=max_nodes,
        price_per_hour=price,
    )


def running(id_, *free, kind="pair"):
    return Machine(
        id=id_,
        kind=kind,
        phase=Phase.IDLE if min(free) == 1 else Phase.BUSY,
        total={"GPU": len(free), "CPU": 16},
        available={"GPU": sum(free), "CPU": 16},
        cards=tuple(round(each * CARD) for each in free),
    )


def gpu(amount, *selectors, **resources):
    return Shape.of({"GPU": amount, **resources}, *selectors)


def label(key, value, negated=False):
    return frozenset({LabelRule(key, frozenset({value}), negated)})


def view(kinds, shapes=(), **fields):
    return View(kinds=tuple(kinds), shapes=Counter(shapes), **fields)


def launches(*args, **fields):
    return choose(view(*args, **fields), time_limit_s=120).launch


SMALL = kind("small", 0.5, 1, 4, labels={"zone": "a"}, memory=16e9)
BIG = kind("big", 16, 4, 48, labels={"zone": "b"}, memory=192e9, **{"accelerator_type:A100": 1})
PAIR = kind("pair", 2, 2)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (gpu(1), {"small": 4}),
        (gpu(1, CPU=8), {"big": 1}),
        (gpu(1, memory=20e9), {"big": 1}),
        (gpu(0.25, CPU=2), {"small": 2}),
        (gpu(2), {"big": 2}),
        (gpu(1, **{"accelerator_type:A100": 0.001}), {"big": 1}),
        (gpu(1, label("zone", "b")), {"big": 1}),
        (gpu(1, label("zone", "a", negated=True)), {"big": 1}),
        (gpu(1, label("zone", "b"), label("zone", "a")), {"big": 1}),
        (gpu(1, label("zone", "nowhere"), label("zone", "a")), {"small": 4}),
        (gpu(0.1, **{"node:__internal_implicit_resource_app": 0.5}), {"small": 2}),
        (gpu(8), {}),
    ],
)
def test_four_of_a_shape_get_the_cheapest_nodes_that_suit_it(shape, expected):
    assert launches([SMALL, BIG], {shape: 4}) == expected


@pytest.mark.parametrize(
    ("fraction", "count", "nodes"), [(0.6, 10, 2), (0.18, 80, 2), (0.18, 88, 3)]
)
def test_nodes_are_counted_card_by_card(fraction, count, nodes):
    assert launches([kind("octo", 8, 8)], {gpu(fraction): count}) == {"octo": nodes}


def test_limits_on_a_type_and_on_the_cluster_hold():
    kinds = [replace(SMALL, max_nodes=3), BIG]
    machines = (running("one", 0, kind="small"),)
    assert launches(kinds, {gpu(1): 6}, machines=machines) == {"small": 2, "big": 1}
    choice = choose(view(kinds, {gpu(1): 11}, machines=machines, max_nodes=3))
    assert (choice.launch, choice.unplaced) == ({"big": 2}, {gpu(1): 3})


def test_nodes_that_must_run_anyway_are_used_first():
    assert launches([SMALL, replace(BIG, min_nodes=1)], {gpu(1): 5}) == {"big": 1, "small": 1}


def test_only_the_idle_nodes_that_waiting_work_needs_are_kept():
    machines = (running("busy", 0, 0.5), *(running(name, 1, 1) for name in "abc"))
    choice = choose(view([PAIR], {gpu(0.5): 3, gpu(8): 9}, machines=machines))
    assert (choice.launch, choice.keep) == ({}, {"pair": 2})


def test_types_without_a_price_are_ranked_by_size():
    kinds = [replace(each, price_per_hour=None) for each in (BIG, SMALL)]
    assert launches(kinds, {gpu(1): 1}) == {"small": 1}


def test_a_type_that_failed_is_a_last_resort_for_a_while():
    failed = replace(SMALL, failed_at=0)
    assert launches([failed, BIG], {gpu(1): 1}, at=10) == {"big": 1}
    assert launches([failed], {gpu(1): 1}, at=10) == {"small": 1}
    assert launches([failed, BIG], {gpu(1): 1}, at=RETRY_AFTER_S) == {"small": 1}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (Strategy.ANYWHERE, {"small": 2}),
        (Strategy.ONE_NODE, {"big": 1}),
        (Strategy.SEPARATE_NODES, {"small": 4}),
    ],
)
def test_a_placement_group_keeps_to_its_strategy(strategy, expected):
    group = Group((gpu(0.5),) * 4, strategy, "_PG_1" * (strategy is Strategy.SEPARATE_NODES))
    assert launches([SMALL, BIG], groups=(group,)) == expected


def test_nothing_is_bought_for_a_group_that_cannot_be_whole():
    large, small = Group((gpu(1),) * 5), Group((gpu(1),) * 2)
    half_impossible = Group((gpu(1), gpu(8)))
    choice = choose(view([replace(SMALL, max_nodes=4)], groups=(large, small, half_impossible)))
    assert choice.launch == {"small": 2}
    assert set(choice.unplaced_groups) == {large, half_impossible}


def test_request_resources_is_met_at_the_least_cost_and_counts_busy_nodes():
    machines = (running("one", 0, kind="small"),)
    assert launches([SMALL, BIG], floor=Counter({gpu(1): 4}), machines=machines) == {"small": 3}


def worker(**held):
    return WorkerRow(id="", pid=0, actor_id=None, held=held)


def test_free_cards_come_from_what_workers_and_groups_hold():
    total = {"GPU": 4, "GPU_group_0_ab": 1, "GPU_group_ab": 1}
    workers = [
        worker(GPU=((0, 0.6),)),
        worker(GPU=((2, 0.7),)),
        worker(GPU_group_ab=((1, 0.5),), GPU_group_0_ab=((1, 0.5),)),
    ]
    assert free_cards(total, {"GPU": 1.7}, workers) == (3000, 4000, 10000)


def test_use_that_no_worker_shows_is_assumed_to_lie_as_badly_as_it_can():
    assert free_cards({"GPU": 2, "GPU_group_0_ab": 0.6}, {"GPU": 1.4}) == (7000, 7000)


@settings(deadline=None)
@given(st.lists(st.integers(0, CARD), min_size=2, max_size=8), st.sampled_from([0.18, 0.6, 1, 2]))
def test_a_plug_always_fits_the_leftovers_and_corrects_the_sum(free, gpus):
    machines = (running("used", *(each / CARD for each in free)), running("empty", 1, 1))
    size = round(gpus * CARD)
    fits = max(free) >= size if gpus <= 1 else free.count(CARD) >= gpus
    plugs = plugs_for(view([PAIR], {gpu(gpus): 1}, machines=machines))
    assert len(plugs) == (sum(free) >= size and not fits)
    for plug in plugs:
        assert len(plug.bundles) <= sum(each // plug.bundles[0] for each in free)
        assert sum(free) - sum(plug.bundles) < size


STRANDED = view([PAIR], {gpu(0.6): 1}, machines=(running("a", 0.4, 0.4), running("b", 1, 1)))


def settled(planner, seen, at=0):
    planner.step(replace(seen, at=at))
    return planner.step(replace(seen, at=at + 5))


def test_nothing_is_plugged_until_the_work_has_somewhere_to_go():
    choice, plugs = settled(Planner(), replace(STRANDED, machines=STRANDED.machines[:1]))
    assert (choice.launch, plugs) == ({"pair": 1}, [])


@pytest.mark.parametrize(
    ("later", "stays"),
    [
        ({"at": 10}, True),
        ({"at": 10, "shapes": Counter()}, False),
        ({"at": 10, "shapes": Counter([gpu(0.6), gpu(0.25)])}, False),
        ({"at": 60}, False),
    ],
)
def test_a_plug_goes_when_it_is_not_needed_is_in_the_way_or_is_old(later, stays):
    planner = Planner()
    _, plugs = settled(planner, STRANDED)
    assert [plug.node_id for plug in plugs] == ["a"]
    assert planner.step(replace(STRANDED, **later))[1] == (plugs if stays else [])


def test_work_that_has_started_but_is_still_reported_buys_nothing():
    planner, waiting = Planner(), view([PAIR], {gpu(1): 2})
    assert settled(planner, waiting)[0].launch == {"pair": 1}
    joining = replace(waiting, machines=(unused_machine(PAIR),))
    lagging = replace(waiting, machines=(running("a", 0, 0),))
    for at, seen in enumerate([joining] * 9 + [lagging, replace(lagging, shapes=Counter())], 2):
        assert not planner.step(replace(seen, at=5 * at))[0].launch


def test_what_ray_packs_differently_is_bought_only_once_the_order_is_in():
    planner, waiting = Planner(), view([PAIR], {gpu(0.6): 4, gpu(0.4): 4})
    assert settled(planner, waiting)[0].launch == {"pair": 2}
    first = running("a", 0.2, 0.2)
    waiting = view([PAIR], {gpu(0.6): 4}, machines=(first, unused_machine(PAIR)))
    assert not settled(planner, waiting, at=60)[0].launch
    waiting = view([PAIR], {gpu(0.6): 2}, machines=(first, running("b", 0.4, 0.4)))
    assert settled(planner, waiting, at=120)[0].launch == {"pair": 1}


def test_new_work_does_not_wait_for_an_earlier_order():
    planner = Planner()
    settled(planner, view([PAIR], {gpu(1): 2}))
    more = view([PAIR], {gpu(1): 4}, machines=(unused_machine(PAIR),))
    assert settled(planner, more, at=10)[0].launch == {"pair": 1}


def test_a_cluster_that_never_settles_still_grows():
    planner = Planner()
    steps = [planner.step(view([PAIR], {gpu(1): 20 - at}, at=at)) for at in range(11)]
    assert steps[-1][0].launch == {"pair": 5}
