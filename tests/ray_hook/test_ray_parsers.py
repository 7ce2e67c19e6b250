"""Whatever they are given, the parsers of the Ray side answer or refuse by name."""

import contextlib
import copy
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim import plugins
from gputrim.common.errors import GputrimError
from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.compare import parse_demand
from gputrim.ray_integration.autoscaler.convert import cautions, converted
from gputrim.ray_integration.autoscaler.hardware import hardware_of
from gputrim.ray_integration.identity import describe, digest
from gputrim.ray_integration.owner import parse_choice
from gputrim.ray_integration.versions import NEWEST, OLDEST, is_known

quick = settings(max_examples=100, deadline=None, derandomize=True)
GCP = Path(plugins.__file__).parent / "ray" / "gcp.yaml"

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=6,
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


@quick
@given(made_of("on", "off", "12", "0", ".5", "G", "MiB", " ", "-"))
def test_a_choice_is_one_thing_or_is_refused(text):
    with contextlib.suppress(ValueError):
        choice = parse_choice(text)
        assert choice.opted_in + choice.opted_out == bool(text.strip())
        assert choice.memory_mib is None or (choice.memory_mib > 0 and choice.opted_in)


@quick
@given(st.integers(0, 5), st.integers(0, 120), st.sampled_from([".0", ".1rc2", ".0.dev0", ""]))
def test_a_release_is_known_by_its_first_two_numbers(major, minor, rest):
    assert is_known(f"{major}.{minor}{rest}") == (OLDEST <= (major, minor) <= NEWEST)


@quick
@given(st.integers(1, 10**6), st.integers(1, 10_000), st.integers(1, 999), st.integers(1, 999))
def test_a_demand_means_what_it_says(count, steps, cpus, gib):
    text = f"{count}x{steps / 10_000:.4f}, cpus={cpus},memory={gib}G"
    [(shape, found)] = parse_demand([text]).items()
    assert found == count
    assert dict(shape.resources) == {"GPU": steps / 10_000, "CPU": cpus, "memory": gib << 30}


@quick
@given(made_of("8", "x", "0", ".", "0.5", ",", "cpus=", "memory=", "type=", "G", "8x1"))
def test_any_other_demand_is_refused(text):
    with contextlib.suppress(GputrimError):
        assert all(shape.resources and count > 0 for shape, count in parse_demand([text]).items())


@pytest.fixture(scope="module")
def cluster():
    return read_cluster(GCP)


@quick
@given(made_of("l4-x1=", "$", "0", "24", ".", "G", "e9", "-", "nan"))
def test_a_price_or_a_card_size_is_usable_or_refused(cluster, text):
    with contextlib.suppress(GputrimError):
        assert 0 <= cluster.stating([text]).node_types["l4-x1"].price_per_hour < 1e10
    with contextlib.suppress(GputrimError):
        assert cluster.stating([], [text]).node_types["l4-x1"].gpu_memory_mib > 0


def places_in(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from places_in(inner, (*path, key))


WRITTEN = json.loads(json.dumps(yaml.safe_load(GCP.read_text())))
WRITTEN["provider"]["gputrim"] = {"wraps": {"type": "gcp"}, "node_types": {}, "config": {}}


@settings(quick, max_examples=60)
@given(st.sampled_from(list(places_in(WRITTEN))), VALUES)
def test_a_file_with_one_wrong_value_is_converted_or_refused(tmp_path_factory, place, value):
    written, path = copy.deepcopy(WRITTEN), tmp_path_factory.getbasetemp() / "cluster.yaml"
    reduce(getitem, place[:-1], written)[place[-1]] = value
    path.write_text(yaml.safe_dump(written))
    with contextlib.suppress(GputrimError):
        cluster = read_cluster(path)
        assert all(cautions(cluster))
        assert cluster.site_settings()["scheduler"]
        assert yaml.safe_load(converted(cluster, "wheel"))["provider"]["type"] == "external"


@pytest.mark.parametrize(
    ("machine", "accelerator", "expected"),
    [
        ("n1-standard-8", "nvidia-tesla-t4", ("T4", 2, 8)),
        ("zones/z/machineTypes/custom-6-23040", "nvidia-tesla-t4-vws", ("T4", 2, 6)),
        ("n1-highmem-4", "projects/p/zones/z/acceleratorTypes/nvidia-tesla-v100", ("V100", 2, 4)),
        ("zones/z/machineTypes/g2-standard-24", "nvidia-l4", ("L4", 2, 24)),
    ],
)
def test_gcps_names_are_read_in_each_form(machine, accelerator, expected):
    attached = [{"acceleratorType": accelerator, "acceleratorCount": 2}]
    assert hardware_of({"machineType": machine, "guestAccelerators": attached})[:3] == expected


@quick
@given(VALUES)
def test_an_argument_is_described_alike_in_any_order_of_its_keys(value):
    def reversed_keys(each):
        if isinstance(each, dict):
            return {key: reversed_keys(each[key]) for key in reversed(each)}
        return each

    assert {describe(value)} == {describe(reversed_keys(value))}
    assert digest(describe(value)) == digest(describe(copy.deepcopy(value)))
