import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.estimate.allocator import MIB, Policy, peak_reserved_bytes
from gputrim.common.estimate.probe.protocol import EMPTY_CACHE


def reserved_mib(sizes_mib, events, **policy):
    sizes = [0, *(round(size * MIB) for size in sizes_mib)]
    peak = peak_reserved_bytes(events, sizes, Policy(**policy))
    return peak and peak / MIB


@pytest.mark.parametrize(
    ("sizes_mib", "events", "expected_mib"),
    [
        pytest.param([0.001, 1], [1, 2], 2, id="small tensors share 2 MiB"),
        pytest.param([1.5, 9, 9], [1, 2, 3], 20, id="middling ones share 20 MiB"),
        pytest.param([10.1], [1], 12, id="large ones are rounded to 2 MiB"),
        pytest.param([100, 0.5], [1, -1, 2], 102, id="the pools are apart"),
        pytest.param([100, 60, 40], [1, -1, 2, 3], 100, id="a cached block is split"),
        pytest.param([100, 60, 40, 100], [1, -1, 2, 3, -2, -3, 4], 100, id="and joined again"),
        pytest.param([50, 50, 100], [1, 2, -1, -2, 3], 200, id="segments are never joined"),
        pytest.param([100, 40, 30, 100], [1, 2, -1, -2, 3, 4], 140, id="the best fit is taken"),
        pytest.param([50, 100], [1, -1, EMPTY_CACHE, 2], 100, id="empty_cache gives back"),
    ],
)
def test_what_is_reserved(sizes_mib, events, expected_mib):
    assert reserved_mib(sizes_mib, events) == expected_mib


def test_a_full_card_gives_back_its_cache_but_not_a_segment_in_use():
    assert reserved_mib([80, 100], [1, -1, 2], capacity_bytes=120 * MIB) == 100
    assert reserved_mib([80, 12, 100], [1, -1, 2, 3], capacity_bytes=120 * MIB) is None


def test_an_expandable_segment_grows_in_place():
    assert reserved_mib([50, 50, 100], [1, 2, -1, -2, 3], expandable_segments=True) == 100


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 64 * MIB), min_size=1, max_size=30), st.randoms(), st.booleans())
def test_it_never_reserves_less_than_is_allocated(sizes, random, expandable):
    events, live, most = [], [], 0
    for allocation in range(1, len(sizes) + 1):
        events.append(allocation)
        live.append(allocation)
        most = max(most, sum(sizes[number - 1] for number in live))
        while live and random.random() < 0.4:
            events += [-live.pop(random.randrange(len(live))), *[EMPTY_CACHE] * random.randrange(2)]
    policy = Policy(expandable_segments=expandable)
    assert peak_reserved_bytes(events, [0, *sizes], policy) >= most
