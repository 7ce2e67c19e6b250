import ctypes
import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.decide import program
from gputrim.common.decide.demand import CARD
from gputrim.common.decide.loads import Need, Offer, pieces_of
from gputrim.common.decide.purchase import cheapest

AMPLE_S = 120  # so that a loaded machine changes no answer


def need(gpus, cpus=0, **fields):
    return Need(pieces=pieces_of(gpus), resources=(("CPU", cpus),) if cpus else (), **fields)


def offer(name, price, gpus, cpus=64, limit=1000, **fields):
    cards, resources = (CARD,) * gpus, {"CPU": cpus}
    return Offer(name=name, price=price, limit=limit, cards=cards, resources=resources, **fields)


def holds(node, needs):
    """By trying every card for every piece."""

    def fit(pieces, cards):
        return not pieces or any(
            fit(pieces[1:], (*cards[:i], cards[i] - pieces[0], *cards[i + 1 :]))
            for i in range(len(cards))
            if cards[i] >= pieces[0] and cards[i] not in cards[:i]
        )

    cpus = sum(amount for each in needs for _, amount in each.resources)
    pieces = sorted((piece for each in needs for piece in each.pieces), reverse=True)
    return cpus <= node.resources["CPU"] and fit(pieces, node.cards)


def least_cost(needs, offers):
    """By trying every way to split the needs between nodes."""
    if not needs:
        return 0
    first, *rest = needs
    return min(
        (
            price + least_cost(list(itertools.compress(rest, (not each for each in joins))), offers)
            for joins in itertools.product((True, False), repeat=len(rest))
            for load in [[first, *itertools.compress(rest, joins)]]
            for price in sorted(each.price for each in offers if holds(each, load))[:1]
        ),
        default=float("inf"),
    )


def cost(purchase):
    return sum(batch.offer.price * batch.nodes for batch in purchase.batches)


needs = st.builds(
    need, st.sampled_from([0, 0.18, 0.3, 0.4, 0.5, 0.6, 0.7, 1, 2]), st.integers(1, 6)
)
sizes = st.tuples(st.integers(1, 30), st.sampled_from([0, 1, 2, 4]), st.sampled_from([4, 8, 16]))


@settings(deadline=None, max_examples=60, derandomize=True)
@given(st.lists(needs, min_size=1, max_size=6), st.lists(sizes, max_size=3))
def test_a_small_demand_costs_the_least_that_is_possible(demand, types):
    offers = [offer(str(i), *size) for i, size in enumerate([*types, (31, 2, 8)])]
    purchase = cheapest(Counter(demand), offers, time_limit_s=AMPLE_S)
    assert not purchase.unplaced
    assert cost(purchase) <= 1.02 * least_cost(demand, offers)


@settings(deadline=None, max_examples=100, derandomize=True)
@given(
    st.dictionaries(needs, st.integers(0, 300), max_size=5),
    st.lists(st.tuples(sizes, st.integers(0, 40), st.booleans()), max_size=4),
    st.none() | st.integers(0, 30),
    st.sampled_from([0, 0.05]),
)
def test_whatever_the_time_limit_a_plan_is_sound(demand, types, max_new, time_limit_s):
    offers = [
        offer(str(i), price * is_new, gpus, cpus, limit, is_new=is_new)
        for i, ((price, gpus, cpus), limit, is_new) in enumerate(types)
    ]
    purchase = cheapest(demand, offers, max_new=max_new, time_limit_s=time_limit_s)
    accounted = Counter(purchase.unplaced)
    for batch in purchase.batches:
        assert batch.load
        assert holds(batch.offer, list(Counter(batch.load).elements()))
        accounted.update({each: count * batch.nodes for each, count in batch.load.items()})
    assert accounted == Counter(demand)
    assert all(purchase.nodes[each.name] <= each.limit for each in offers)
    if max_new is not None:
        assert sum(purchase.nodes[each.name] for each in offers if each.is_new) <= max_new


def test_a_cap_on_nodes_makes_the_dearer_type_right():
    offers = [offer("small", 0.5, 1), offer("big", 16, 4)]
    purchase = cheapest({need(1): 6}, offers, max_new=3, time_limit_s=AMPLE_S)
    assert purchase.nodes == {"small": 2, "big": 1}


def test_a_packing_that_largest_first_misses_is_found():
    demand = {need(0.45): 2, need(0.35): 2, need(0.2): 2}
    assert cheapest(demand, [offer("pair", 1, 2)], time_limit_s=AMPLE_S).nodes == {"pair": 1}


def test_the_pieces_of_one_need_each_take_a_card_of_the_same_node():
    three = Need(pieces=(6000,) * 3)
    offers = [offer("pair", 1, 2), offer("quad", 9, 4)]
    assert cheapest({three: 2}, offers, time_limit_s=AMPLE_S).nodes == {"quad": 2}


def test_a_large_order_is_not_one_node_dearer_than_it_need_be():
    demand = {need(0.6): 401, need(0.4): 203, need(0.2): 396, need(1): 399}
    assert cheapest(demand, [offer("quad", 1, 4)], time_limit_s=AMPLE_S).nodes == {"quad": 200}


def test_what_the_solver_prints_stays_off_standard_output(monkeypatch, capfd):
    def chatty(*args, solve=program.milp, **kwargs):
        ctypes.CDLL(None).puts(b"a stray line")
        return solve(*args, **kwargs)

    monkeypatch.setattr(program, "milp", chatty)
    cheapest(
        {need(0.45): 2, need(0.35): 2, need(0.2): 2}, [offer("pair", 1, 2)], time_limit_s=AMPLE_S
    )
    printed = capfd.readouterr()
    assert (printed.out, "a stray line" in printed.err) == ("", True)
