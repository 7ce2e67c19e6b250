"""Whatever a user writes is read as meant, or leaves the job alone."""

import io
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.slurm_integration.marker import Cause, Marker, Miss, Stage, read_marker, write_marker
from gputrim.slurm_integration.submit.request import Request
from gputrim.slurm_integration.submit.script import Directives, find_hazards, read_directives
from gputrim.slurm_integration.submit.wire import format_reply, read_request
from support.submissions import A100, answer, view

quick = settings(max_examples=60, deadline=None, derandomize=True)
c_strings = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
pieces = [
    "#GPUTRIM ",
    "#SBATCH ",
    "gpu-memory",
    "=",
    "12",
    "G",
    "e9",
    ".",
    "srun ",
    "-G",
    " ",
    "\n",
]
scripts = st.text() | st.lists(st.sampled_from(pieces)).map("".join)
counts = st.none() | st.integers(0, 10**6)
gres_lists = st.sampled_from([None, "gpu:1", "gpu:1g.10gb:2,scratch:20G", "shard:rtx-a+:8"])
markers = st.builds(
    Marker,
    stage=st.sampled_from(Stage),
    ticket=st.binary(min_size=1).map(bytes.hex),
    asked=gres_lists,
    given=gres_lists,
    time_limit_min=counts,
    longer_limit_min=counts,
    miss=st.none() | st.builds(Miss, st.sampled_from(Cause), st.integers(0)),
    cpus=counts,
    memory_mib=counts,
)


@quick
@given(scripts, scripts)
def test_nothing_in_a_script_outweighs_off(before, after):
    assert read_directives(f"{before}\n#GPUTRIM off\n{after}").off


@quick
@given(st.integers(1, 999), st.sampled_from(["G", " g", "GB", " GiB"]), st.sampled_from("= "))
def test_a_stated_need(gib, unit, between):
    line = f"#GPUTRIM gpu-memory{between}{gib}{unit}"
    assert read_directives(line) == Directives(gpu_memory_mib=gib * 1024)


@quick
@given(scripts, scripts)
def test_nothing_in_a_script_hides_a_step_that_asks_for_gpus(before, after):
    assert find_hazards(f"{before}\n\nsrun -n 1 --gpus=1 ./train\n{after}").to_any_trim


@quick
@given(scripts, st.sampled_from([" ", " -t 5 "]))
def test_a_deadline_anywhere_in_a_script_keeps_the_request(script, between):
    edits = answer(script=f"#SBATCH{between}--deadline=noon\n{script}").edits
    assert "tres_per_node" not in edits


@quick
@given(st.lists(st.tuples(st.sampled_from("&|"), st.sampled_from("abz")), min_size=1, max_size=5))
def test_a_constraint_is_read_from_left_to_right(terms):
    constraint, met = "a", True
    for operator, feature in terms:
        constraint += operator + feature
        met = (met and feature != "z") if operator == "&" else (met or feature != "z")
    site = view(nodes=(f"{A100} AvailableFeatures=a,b",))
    assert ("tres_per_node" in answer(site, features=constraint).edits) == met


@quick
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 9), st.integers(1, 200))
def test_array_sizes(first, more, step, throttle):
    request = Request.read({"array_inx": f"{first}-{first + more}:{step},500%{throttle}"})
    assert request.jobs_at_once == min(len(range(0, more + 1, step)) + 1, throttle)


@quick
@given(st.lists(st.dictionaries(c_strings, c_strings, min_size=1), max_size=3))
def test_requests_follow_each_other_on_one_connection(requests):
    bodies = ["\0".join(part for pair in r.items() for part in pair).encode() for r in requests]
    stream = io.BytesIO(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
    assert [read_request(stream) for _ in range(len(requests) + 1)] == [*requests, None]


@quick
@given(st.binary() | st.binary().map(lambda body: b"%d\n%b" % (len(body), body)))
def test_other_bytes_are_a_request_or_a_value_error(data):
    with suppress(ValueError):
        assert read_request(io.BytesIO(data)) != {}


@quick
@given(c_strings)
def test_no_notice_can_pass_for_another_edit(notice):
    reply = format_reply({"notice": notice, "marker": "m"})
    assert (reply.count(b"\t"), reply.count(b"\n")) == (1, 1)


@quick
@given(st.text(), markers, markers)
def test_a_marker_replaces_the_last_beside_any_text(site_text, first, second):
    comment = write_marker(write_marker(site_text, first), second)
    assert read_marker(comment) == second
    assert comment.startswith(site_text.strip())
