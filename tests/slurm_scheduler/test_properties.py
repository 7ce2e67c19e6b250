"""Each parser of Slurm's output reads back what Slurm would print, and refuses the rest plainly."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.errors import GputrimError
from gputrim.common.records.jobs import Slot
from gputrim.slurm_integration import formats
from gputrim.slurm_integration.accounting import parse_shares
from gputrim.slurm_integration.actions import WarningSignal, parse_signal
from gputrim.slurm_integration.client import new_terminator, plain_tasks, split_rows, squeue
from gputrim.slurm_integration.commands import SlurmCommands, parse_version
from gputrim.slurm_integration.conf_file import read_settings
from gputrim.slurm_integration.device_order import device_order
from gputrim.slurm_integration.gres import Gres, format_gres, parse_gres
from gputrim.slurm_integration.job_finder import SlurmJobFinder
from gputrim.slurm_integration.nodes import cards_in, parse_slots
from gputrim.slurm_integration.rules import parse_config, read_rows
from gputrim.slurm_integration.safety.dependants import mended
from gputrim.slurm_integration.safety.output import expand
from support.submissions import limits

quick = settings(max_examples=60, deadline=None, derandomize=True)
words = st.text("abcxyz019_", max_size=6).map("n{}".format)
gpu_types = st.sampled_from([None, "a100", "3090", "1g.10gb", "rtx-6000_ada"])
numbers = st.sets(st.integers(0, 40), min_size=1, max_size=12)
# Drawn from Slurm's own punctuation, so that much of it is nearly valid.
noise = st.text() | st.text("0129-:,.=[]()%/ KGgpu", max_size=30)


def ranges(chosen, width=1):
    """As Slurm folds them: "0-2,7"."""
    firsts = sorted(n for n in chosen if n - 1 not in chosen)
    lasts = sorted(n for n in chosen if n + 1 not in chosen)
    spans = (
        dict.fromkeys(f"{n:0{width}}" for n in pair) for pair in zip(firsts, lasts, strict=True)
    )
    return ",".join(map("-".join, spans))


@pytest.mark.parametrize(
    "parse",
    [
        *(formats.parse_duration_s, formats.parse_memory_mib, formats.parse_state),
        *(formats.parse_tres, formats.parse_count, formats.expand_hosts, formats.expand_ranges),
        *(parse_gres, parse_version, cards_in),
    ],
)
@quick
@given(text=noise)
def test_noise_is_read_the_same_each_time_or_refused_with_a_value_error(parse, text):
    with suppress(ValueError):
        assert parse(text) == parse(text)


@quick
@given(st.integers(0, 10**9), st.integers(0, 10**7))
def test_durations_and_sizes(seconds, mib):
    assert formats.parse_duration_s(formats.format_duration(seconds)) == seconds
    assert formats.parse_memory_mib(f"{mib}M") == formats.parse_memory_mib(f"{mib * 1024}K") == mib


@quick
@given(st.integers(1, 64), gpu_types, st.randoms())
def test_tres_in_any_order(gpus, gpu_type, random):
    items = ["cpu=2", "mem=4G", "gres/gpumem=9G", f"gres/gpu={gpus}"]
    items += [f"gres/gpu:{gpu_type}={gpus}"] if gpu_type else []
    random.shuffle(items)
    assert formats.parse_tres(",".join(items)) == formats.Tres(gpus, 0, gpu_type, 2, 4096)


@quick
@given(words, numbers, st.integers(1, 4))
def test_host_lists(prefix, chosen, width):
    hosts = formats.expand_hosts(f"{prefix}[{ranges(chosen, width)}],login")
    assert hosts == [*(f"{prefix}{n:0{width}}" for n in sorted(chosen)), "login"]


@quick
@given(
    st.lists(st.builds(Gres, st.sampled_from(["gpu", "shard"]), gpu_types, st.integers(0, 9999))),
    st.sampled_from(["", "gres:", "gres/"]),
)
def test_gres_lists(items, prefix):
    assert parse_gres(format_gres(items, prefix)) == tuple(items)


@quick
@given(st.lists(st.tuples(st.integers(1).map(str), st.text(), st.text())))
def test_any_text_stays_in_its_own_field(rows):
    end = new_terminator()
    text = "".join("".join(cell + end for cell in row) + "\n" for row in rows)
    assert [tuple(row.values()) for row in split_rows(text, "abc", end)] == rows


@quick
@given(numbers)
def test_an_arrays_waiting_tasks_become_one_row(tasks):
    def run(_, *options):
        end = options[-1].rpartition(":")[2]
        return "".join(f"7{end}{task}{end}\n" for task in tasks)

    [row] = squeue(SimpleNamespace(run=run), ("JobID", "ArrayTaskID"))
    assert row["ArrayTaskID"] == ranges(tasks)


@quick
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 9), st.sampled_from(["", "%4"]))
def test_stepped_tasks(first, more, step, throttle):
    listed = formats.expand_ranges(plain_tasks(f"{first}-{first + more}:{step}{throttle}"))
    assert list(map(int, listed)) == list(range(first, first + more + 1, step))


@quick
@given(numbers, gpu_types, st.text())
def test_cards_of_a_job_whatever_its_comment(cards, gpu_type, comment):
    whole = f"{Gres('gpu', gpu_type, len(cards))}(IDX:{ranges(cards)})"
    parts = ",".join(f"{3 * (card in cards)}/80" for card in range(41))
    assert cards_in(whole) == cards_in(f"{Gres('shard', gpu_type, 3)}({parts})") == cards
    record = f"JobId=5 Nodes=n1 CPU_IDs=0 Mem=1 GRES={whole} MinCPUsNode=1 Comment={comment}"
    assert parse_slots(record, "n1") == tuple(Slot("n1", card) for card in sorted(cards))


@quick
@given(st.dictionaries(words, st.text("ab,=/:()", max_size=9), min_size=1))
def test_what_scontrol_shows(values):
    assert parse_config("".join(f"{k:<23} = {v}\n" for k, v in values.items())) == values
    pairs = " ".join(f"{name}={value}" for name, value in values.items())
    reason = " ".join(f"{name}=forged" for name in values)
    [row] = read_rows(f"NodeName=a {pairs} Reason={reason}\n", "NodeName")
    assert values.items() <= row.items()


@quick
@given(st.lists(st.integers(1, 5), max_size=12))
def test_account_trees(depths):
    path, lines, parents = ["root"], ["Account|User|RawShares", "root||"], {"root": None}
    for number, depth in enumerate(depths):
        path[depth:] = [f"a{number}"]
        parents[path[-1]] = path[-2]
        indent = " " * (len(path) - 1)
        lines += [f"{indent}{path[-1]}||1", f" {indent}{path[-1]}|bob|1"]
    assert {a.name: a.parent for a in parse_shares("\n".join(lines)).values()} == parents


@quick
@given(st.dictionaries(st.sampled_from(["cpu", "billing", "gres/gpu:a100"]), st.integers(0)))
def test_limits(counts):
    text = ",".join(["mem=4G", *(f"{name}={count}" for name, count in counts.items())])
    assert [limit.tres for limit in limits(qos={"GrpTRES": text}).all()] == [counts]


@quick
@given(st.sampled_from(["", "B:", "R:", "RB:"]), st.sampled_from(["USR1", "15"]), noise)
def test_the_last_signal_counts(flags, name, before):
    options = f"{before} --signal=TERM --signal={flags}{name}@60"
    assert parse_signal(options) == WarningSignal(name, "B" in flags)


@quick
@given(
    st.lists(st.sampled_from(["afterany:3", "after:4+10", "afterok:5", "singleton"]), unique=True),
    numbers,
)
def test_mending_a_dependency_keeps_every_other_term(others, tasks):
    labels = [f"7_{task}" for task in tasks]
    printed = ",".join(f"{term}(unfulfilled)" for term in [*others, "afterok:7_*"])
    after = mended(printed, (), {"7"}, lambda _: labels)
    assert after.split(",") == [*others, ":".join(["afterok", *labels])]


@quick
@given(st.text(), st.text().map("/{}".format), st.integers(0, 12))
def test_names_and_folders_are_never_taken_for_output_patterns(name, folder, width):
    job = SimpleNamespace(id="41", array_id=None, tasks=None, user="alice")
    row = {"WorkDir": folder, "Name": name, "RestartCnt": "0"}
    path = expand(f"{folder}/%x-%{width}j%%", job, row, "n1")
    assert path == f"{folder}/{name}-{41:0{min(width, 10)}}%"


@quick
@given(
    values=st.dictionaries(words, st.text("ab,/* ", min_size=1, max_size=9)),
    between=st.sampled_from(["\n", "\r\n", " ", " \\\n", " # Prolog=x\n"]),
    junk=st.binary(max_size=30),
)
def test_conf_files(tmp_path_factory, values, between, junk):
    conf = tmp_path_factory.mktemp("conf") / "slurm.conf"
    conf.write_text("Include more.conf\n")
    more = conf.with_name("more.conf")
    more.write_text(between.join(f'{name.upper()} = "{value}"' for name, value in values.items()))
    assert read_settings(conf) == {name: [value] for name, value in values.items()}
    more.write_bytes(junk)
    with suppress(GputrimError):
        assert all(read_settings(conf).values())


@quick
@given(minors=numbers)
def test_device_order(tmp_path_factory, minors):
    conf = tmp_path_factory.mktemp("gres") / "gres.conf"
    conf.write_text(f"NodeName=g[1-2] Name=gpu File=/dev/nvidia[{ranges(minors)}]")
    assert (device_order(conf, "g2"), device_order(conf, "g3")) == (sorted(minors), [])


@quick
@given(
    node=words,
    job=st.integers(1, 2**26),
    layout=st.sampled_from(
        [
            "4:freezer:/slurm/uid_5",
            "4:cpu,cpuacct:/slurm_{}/uid_5",
            "0::/system.slice/slurmstepd.scope",
            "0::/pod/system.slice/{}_slurmstepd.scope",
        ]
    ),
    own=st.lists(st.sampled_from(["slurmstepd.scope", "slurm", "uid_5", "job_7", "x y"])),
)
def test_no_cgroup_that_a_job_makes_hides_it(tmp_path_factory, node, job, layout, own):
    proc = tmp_path_factory.mktemp("proc")
    (proc / "9").mkdir()
    path = "/".join([layout.format(node), f"job_{job}", "step_0", "user", *own])
    (proc / "9/cgroup").write_text(f"{path}\n")
    found = SlurmJobFinder(node, SlurmCommands(proc), proc, proc=proc).jobs()
    assert [(local.job_id, local.pids) for local in found] == [(str(job), {9})]
