"""Whatever an estimate reads gives a value or a named error."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.estimate import presentation, sizing
from gputrim.common.estimate.cards import CARDS, find_card
from gputrim.common.estimate.isolation import mount_points
from gputrim.common.estimate.memory import is_replayed
from gputrim.common.estimate.probe import reporting
from gputrim.common.estimate.probe.batch_order import unlucky_ratio
from gputrim.common.estimate.probe.protocol import EMPTY_CACHE, ORDERS_VARIABLE, Orders, Role
from gputrim.common.estimate.step_time import step_time
from gputrim.common.estimate.trace import CannotEstimateError, Trace, read_report
from support.dry_runs import made_up_trace

quick = settings(derandomize=True, deadline=None, max_examples=60)
REPORT = made_up_trace().model_dump(mode="json")
SCALARS = st.none() | st.booleans() | st.integers(-3, 5) | st.text(max_size=3)


def estimate_of(trace):
    config = Config()
    offers = sizing.offers(config.prices, ["l4", "h100"])
    return presentation.as_json(sizing.size(trace, offers), config)


@quick
@given(
    st.lists(st.tuples(st.integers(1, 2**34), st.sampled_from(Role)), min_size=1, max_size=8),
    st.randoms(),
    st.sampled_from(["", "expandable_segments:True"]),
)
def test_a_sound_trace_is_read_back_whole_and_its_bound_covers_its_peak(made, random, allocator):
    events, live = [], []
    for number in range(1, len(made) + 1):
        events.append(number)
        live.append(number)
        while live and random.random() < 0.4:
            events += [-live.pop(random.randrange(len(live))), *[EMPTY_CACHE] * random.randrange(2)]
    sizes, roles = zip((0, Role.ACTIVATIONS), *made, strict=True)
    trace = made_up_trace(
        sizes=sizes,
        roles=roles,
        grows_with_batch=[role is Role.ACTIVATIONS for role in roles],
        events=events,
        allocator_settings=allocator,
    )
    assert read_report(trace.model_dump_json().encode()) == trace
    for option in estimate_of(trace)["gpu_types"]:
        assert 0 < option["gpu_memory_mib"] <= option["gpu_memory_bound_mib"]
        assert option["fits"] == "no" or option["gpu_memory_bound_mib"] <= option["card_memory_mib"]


@settings(quick, max_examples=200)
@given(
    st.sampled_from([*Trace.model_fields, "refusal", "events", "events", "sizes"]),
    SCALARS | st.lists(SCALARS, max_size=3) | st.lists(st.integers(-3, 3), max_size=4),
    st.none() | st.none() | st.integers(0, 400),
)
def test_a_damaged_report_is_named_or_can_be_replayed(field, value, cut_at):
    report = json.dumps(REPORT | {field: value}).encode()[:cut_at]
    with suppress(CannotEstimateError):
        assert estimate_of(read_report(report))["gpu_memory_mib"] > 0


@quick
@given(st.builds(Orders, st.text(), st.floats(0, 1e9), st.floats(0, 1e10), st.integers(0)))
def test_orders_reach_the_probe_unchanged(orders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ORDERS_VARIABLE, orders.encode())
        assert reporting.orders.__wrapped__() == orders


@quick
@given(st.binary(min_size=1, max_size=20))
def test_a_refusal_arrives_as_printable_text_whatever_it_quotes(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting, "orders", lambda: Orders(str(folder), 1, 0, 3, False))
        reporting.report({"refusal": os.fsdecode(name)})
    [report] = folder.iterdir()
    with pytest.raises(CannotEstimateError) as raised:
        read_report(report.read_bytes())
    assert not re.search(r"[\x00-\x08\x0a-\x1f]", str(raised.value))
    assert "damaged" not in str(raised.value)


WORDS = [card.name for card in CARDS] + ["nvidia", "80GB", "sxm", "3g.20gb", "0g.0gb", "7g.999gb"]


@settings(quick, max_examples=200)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=4), st.sampled_from("-_ "))
def test_any_name_gives_a_usable_card_or_none(words, separator):
    card = find_card(separator.join(words))
    assert card == find_card("_".join(words))
    assert card is None or (card.memory_mib > 0 and step_time(made_up_trace(), card).ms > 0)


@quick
@given(st.lists(st.sampled_from(["expandable_segments:True", " pinned_x:1", "", "other:2"])))
def test_one_unknown_allocator_setting_takes_the_bound_away(parts):
    assert is_replayed(",".join(parts)) == ("other:2" not in parts)


@quick
@given(st.lists(st.binary(max_size=8) | st.sampled_from([b"a b", b"\\040", b"\r", b"\n"])))
def test_mount_points_are_read_as_the_kernel_writes_them(names):
    escaped = (re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], n) for n in names)
    listing = b"".join(b"36 35 98:0 / /%b rw - ext4 /dev/a rw\n" % name for name in escaped)
    assert mount_points(listing) == [Path(os.fsdecode(b"/" + name)) for name in names]


@settings(quick, max_examples=25)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=12))
def test_no_order_of_batches_is_worse_than_the_ascending_one(sizes):
    assert 1 <= unlucky_ratio(sizes, sizes) <= sum(set(sizes)) / max(sizes)
