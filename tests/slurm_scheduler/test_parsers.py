"""What the recordings do not show: larger nodes, odd text, and other people's imitations."""

import pytest

from gputrim.common.records.jobs import Slot
from gputrim.slurm_integration.accounting import parse_shares
from gputrim.slurm_integration.actions import WarningSignal, parse_signal
from gputrim.slurm_integration.client import plain_tasks
from gputrim.slurm_integration.nodes import cards_in, parse_nodes, parse_slots
from gputrim.slurm_integration.safety.dependants import mended


def node_line(name="n1", *, gres, used="", state="MIXED"):
    return (
        f"NodeName={name} CPUTot=64 Gres={gres} GresUsed={used} Version=24.11.5 RealMemory=512000 "
        f"State={state} Partitions=a,b Reason=State=IDLE Gres=gpu:9\n"
    )


def nodes(text, card_mib=None):
    return [entry.node for entry in parse_nodes(text, card_mib or {})]


@pytest.mark.parametrize(
    ("detail", "cards"),
    [
        ("gpu:a100:3(IDX:0-1,3)", {0, 1, 3}),
        ("gpu:2(IDX:4-5),tmpdisk:100G(CNT:100)", {4, 5}),
        ("gpu(IDX:7)", {7}),
        ("gpu:(null):1(IDX:2)", {2}),
        ("gpu:1g.10gb:1(IDX:6)", {6}),
        ("gpu:a100:0(IDX:N/A),shard:a100:12(0/80,12/80,-,0/80)", {1}),
        ("", set()),
    ],
)
def test_cards_in_use(detail, cards):
    assert cards_in(detail) == cards


def test_a_job_on_several_nodes():
    record = (
        "JobId=5 JOB_GRES=gpu:5 Nodes=g[01-02] CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)"
        " Nodes=g07 CPU_IDs=4,6 Mem=0 GRES=gpu:1(IDX:3) MinCPUsNode=1"
        " Comment= Nodes=g01 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:7)"
    )
    assert parse_slots(record, "g[01-02,07]") == (
        *(Slot(node, index) for node in ("g01", "g02") for index in (0, 1)),
        Slot("g07", 3),
    )


def test_a_node_with_two_types_appears_twice():
    gres = "gpu:a100:2(S:0),gpu:a100:1(S:1),gpu:t4:1(S:1),shard:a100:240,shard:t4:16"
    used = (
        "gpu:a100:1(IDX:0),gpu:t4:0(IDX:N/A),shard:a100:8(0/80,8/80,0/80,-),shard:t4:0(-,-,-,0/16)"
    )
    found = nodes(node_line(gres=gres, used=used))
    assert [(n.gpu_type, n.gpus, n.free_gpus, n.gpu_memory_mib, n.cpus) for n in found] == [
        ("a100", 3, 1, 81920, 48),
        ("t4", 1, 1, 16384, 16),
    ]


def test_an_agents_measurement_speaks_for_nodes_of_its_type():
    text = node_line(gres="gpu:l40s:4") + node_line("n2", gres="gpu:l40s:4", state="IDLE+CLOUD")
    text += node_line("n3", gres="gpu:4", state="MIXED+DRAIN") + node_line("cpu", gres="(null)")
    assert [(n.gpu_memory_mib, n.available, n.can_stop) for n in nodes(text, {"n1": 46068})] == [
        (46068, True, False),
        (46068, True, True),
        (None, False, False),
    ]


@pytest.mark.parametrize(("shards", "shareable"), [(44, True), (45, True), (48, False), (8, False)])
def test_shards_must_be_gib_of_the_real_card(shards, shareable):
    [node] = nodes(node_line(gres=f"gpu:1,shard:{shards}"), {"n1": 46068})
    assert node.shareable == shareable


def test_1024_shards_are_listed_as_1k():
    [node] = nodes(node_line(gres="gpu:h100:8(S:0-1),shard:h100:1K(S:0-1)"))
    assert (node.shareable, node.gpu_memory_mib) == (True, 128 * 1024)


def test_task_lists_are_ones_that_scontrol_takes():
    assert plain_tasks("0-6:2,9-11%4") == "0,2,4,6,9-11"


def test_account_tree():
    text = "Account|User|RawShares\nroot||\n science||40\n  bio||parent\n  bio|bob|1\n arts||10\n"
    assert [(a.name, a.parent, a.weight) for a in parse_shares(text).values()] == [
        ("root", None, 1),
        ("science", "root", 40),
        ("bio", "science", 1),
        ("arts", "root", 10),
    ]
    assert parse_shares("") == {}


@pytest.mark.parametrize(
    ("options", "signal"),
    [
        ("#SBATCH --signal=B:USR1@90", WarningSignal("USR1", to_shell=True)),
        ("#SBATCH --signal=B:USR1 sbatch --signal SIGTERM@5", WarningSignal("SIGTERM", False)),
        ("sbatch --signal=R:10", WarningSignal("10", to_shell=False)),
        ("sbatch --no--signal=2 train.sh", None),
    ],
)
def test_requested_signal(options, signal):
    assert parse_signal(options) == signal


OPEN = {"7": ["7_1", "7_2"], "8": ["8_3"], "9": [], "6": None}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("afterok:7_*(unfulfilled)", "afterok:7_1:7_2"),
        ("afterok:7_*(unfulfilled),after:3+10(unfulfilled)", "afterok:7_1:7_2,after:3+10"),
        ("singleton(unfulfilled),afterok:9_*(failed)", "singleton"),
        ("afterok:9_*(failed)?afterok:3(unfulfilled)", ""),
        ("afternotok:7_*(unfulfilled)", "afternotok:7_1?afternotok:7_2"),
        ("afterok:8_*(unfulfilled)?afterany:5_*(unfulfilled)", "afterok:8_3?afterany:5"),
        ("afterok:4(failed),afterany:3(unfulfilled)", "afterok:4,afterany:3"),
        ("afterok:7_*(unfulfilled)?afterok:3(unfulfilled)", None),  # not until one task is left
        ("aftercorr:9_*(failed)", ""),
        ("aftercorr:7_*(unfulfilled)", None),
        ("afterok:6_*(failed)", None),
        ("afterok:5_*(unfulfilled),afterok:44(failed),afterok:4(unfulfilled)", None),
        ("afterany:7_*(unfulfilled)", None),
        ("(null)", None),
    ],
)
def test_dependencies(before, after):
    assert mended(before, {"4"}, OPEN, OPEN.get) == after
