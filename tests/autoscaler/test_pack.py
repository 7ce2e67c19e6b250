import math
import random
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.decide.demand import CARD, Demand, Host
from gputrim.common.decide.pack import Packer

hosts = st.lists(
    st.fixed_dictionaries(
        {
            "gpus": st.integers(0, 4),
            "gpu_type": st.sampled_from(["T4", "A100", None]),
            "gpu_memory_mib": st.sampled_from([15109, 46068, None]),
            "cpus": st.integers(0, 16),
            "host_memory_mib": st.integers(0, 4096),
            "can_stop": st.booleans(),
        }
    ),
    max_size=4,
).map(lambda all_fields: [Host(name=str(i), **fields) for i, fields in enumerate(all_fields)])
demands = st.builds(
    Demand,
    gpus=st.sampled_from([0, 0, 0.0001, 0.07, 0.18, 1 / 3, 0.6, 1, 2]),
    gpu_memory_mib=st.just(0) | st.integers(1, 50000),
    busy=st.sampled_from([0, 0, 0.1, 0.45, 1]),
    cpus=st.sampled_from([0, 0.5, 1, 3]),
    host_memory_mib=st.integers(0, 1024),
    gpu_types=st.sampled_from([frozenset(), frozenset(), frozenset({"T4"})]),
)


def is_within(host, placed):
    """Whether (demand, cards) pairs keep to a host's limits, by each measure on its own."""
    used = Counter()
    for demand, cards in placed:
        used.update({"cpus": demand.cpus, "memory": demand.host_memory_mib})
        if demand.gpu_types and host.gpu_type not in demand.gpu_types:
            return False
        for card in cards:
            used[card, "share"] += min(1, Fraction(str(demand.gpus)))
            used[card, "busy"] += Fraction(str(demand.busy))
            used[card, "mib"] += demand.gpu_memory_mib
    limits = {"cpus": host.cpus, "memory": host.host_memory_mib}
    for card in range(host.gpus):
        limits |= {(card, "share"): 1, (card, "busy"): 1, (card, "mib"): host.gpu_memory_mib or 0}
    return all(amount <= limits[name] for name, amount in used.items())


def has_room(host, held, demand):
    steps = demand.steps_on(host.gpu_type, host.gpu_memory_mib)
    if steps is None or not is_within(host, [(each.demand, ()) for each in held] + [(demand, ())]):
        return False
    free = [CARD - sum(each.steps for each in held if c in each.cards) for c in range(host.gpus)]
    return sum(each >= min(steps, CARD) for each in free) >= math.ceil(steps / CARD)


@settings(deadline=None, max_examples=150, derandomize=True)
@given(
    hosts,
    st.lists(st.tuples(demands, st.none() | st.integers(0, 99)) | st.integers(0), max_size=40),
)
def test_no_card_is_ever_overfilled_and_nothing_that_fits_is_refused(hosts, events):
    packer, held = Packer(hosts), []
    for event in events:
        if isinstance(event, int):
            if held:
                packer.release(held.pop(event % len(held)))
            continue
        demand, ends_at = event
        fits = any(has_room(h, [p for p in held if p.host == h.name], demand) for h in hosts)
        placement = packer.place(demand, now=10, ends_at=ends_at)
        assert (placement is not None) == fits
        if placement:
            wants_a_card = bool(demand.gpus or demand.gpu_memory_mib or demand.busy)
            assert len(set(placement.cards)) == max(math.ceil(demand.gpus), wants_a_card)
            held.append(placement)
        for host in hosts:
            assert is_within(host, [(p.demand, p.cards) for p in held if p.host == host.name])


def test_requests_are_rounded_up_so_no_more_than_23_of_2000_mib_fit_in_46068():
    packer = Packer([Host(name="a", gpus=1, gpu_memory_mib=46068)])
    # Each takes 435 of 10,000 steps, the finest that Ray can book.
    assert sum(bool(packer.place(Demand(gpu_memory_mib=2000))) for _ in range(24)) == 22


def test_the_share_is_worked_out_for_each_model():
    sizes = {"small": 16000, "large": 80000}
    packer = Packer(Host(name=name, gpus=1, gpu_memory_mib=mib) for name, mib in sizes.items())
    demand = Demand(gpu_memory_mib=8000, busy=0.2)
    assert [packer.place(demand, among=[name]).share for name in sizes] == [0.5, 0.2]


def test_work_that_ends_together_is_put_together():
    packer = Packer(Host(name=name, gpus=2, can_stop=True) for name in ("empty", "late", "soon"))
    packer.occupy(Demand(gpus=0.25), "soon", [0], ends_at=100)
    packer.occupy(Demand(gpus=0.25), "late", [0], ends_at=9000)
    ends = (90, 8000, 95)
    assert [packer.place(Demand(gpus=0.25), ends_at=at).host for at in ends] == [
        "soon",
        "late",
        "soon",
    ]


def test_work_that_needs_many_cpus_does_not_strand_cards():
    packer = Packer([Host(name="lean", gpus=4, cpus=16), Host(name="rich", gpus=1, cpus=32)])
    demands = [Demand(gpus=1, cpus=cpus) for cpus in (12, 4, 4, 4, 4)]
    assert all(packer.place(demand) for demand in demands)


def test_a_type_that_some_work_insists_on_is_kept_for_it():
    packer = Packer(Host(name=name, gpus=8, gpu_type=name) for name in ("T4", "A100"))
    picky, easy = Demand(gpus=1, gpu_types=frozenset({"T4"})), Demand(gpus=1)
    assert all(packer.place(demand) for demand in [picky, easy] * 8)


def test_work_that_is_already_there_is_booked_even_if_it_does_not_fit():
    packer = Packer([Host(name="a", gpus=2)])
    for _ in range(2):
        packer.occupy(Demand(gpus=0.6), "a", [0])
    assert packer.place(Demand(gpus=0.1)).cards == (1,)


@pytest.mark.parametrize("fields", [{"gpus": 1.5}, {"cpus": -1}, {"busy": 2}, {"gpus": math.nan}])
def test_a_senseless_demand_is_refused(fields):
    with pytest.raises(ValueError, match="Demand"):
        Demand(**fields)


def test_empty_nodes_are_kept_for_work_that_needs_all_their_cards():
    packer = Packer(Host(name=str(index), gpus=4) for index in range(10))
    assert all(packer.place(Demand(gpus=gpus)) for gpus in [4, 1, 1, 1, 1] * 5)


def test_it_needs_fewer_cards_than_best_fit():
    tenths = [3, 3, 4, 4, 6] * 200
    random.Random(0).shuffle(tenths)
    packer, best_fit = Packer(Host(name=str(index), gpus=8) for index in range(60)), []
    placements = [packer.place(Demand(gpus=each / 10)) for each in tenths]
    for each in tenths:
        room = min((free for free in best_fit if free >= each), default=10)
        if room < 10:
            best_fit.remove(room)
        best_fit.append(room - each)
    assert len({(each.host, each.cards) for each in placements}) < len(best_fit)
