import pytest

from gputrim.common.records.jobs import State
from gputrim.slurm_integration import formats
from gputrim.slurm_integration.formats import Tres


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("5:30", 330),
        ("00:46.033", 46),
        ("01:02:03", 3723),
        ("2-3", 183_600),
        ("2-03:04", 183_840),
        ("125-00:00:01", 10_800_001),
        ("UNLIMITED", None),
        ("Partition_Limit", None),
    ],
)
def test_durations(text, seconds):
    assert formats.parse_duration_s(text) == seconds
    if seconds:
        assert formats.parse_duration_s(formats.format_duration(seconds)) == seconds


def test_memory_rounds_up():
    sizes = ["100", "62.50G", "1025K", "1T", ""]
    assert [formats.parse_memory_mib(size) for size in sizes] == [100, 64000, 2, 1024**2, None]


def test_states():
    names = ["CANCELLED by 0", "OUT_OF_ME+", "CANCELLED+", "cg", "REQUEUED"]
    assert [formats.parse_state(name) for name in names] == [
        State.CANCELLED,
        State.OUT_OF_HOST_MEMORY,
        State.CANCELLED,
        State.RUNNING,
        State.INTERRUPTED,
    ]


@pytest.mark.parametrize(
    ("text", "tres"),
    [
        ("cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=4G,node=1", Tres(2, 0, "a100", 8, 4096, 1)),
        ("gres/gpu:a100=2,gres/gpu:v100=1", Tres(gpus=3)),
        ("gres/gpumem=4G,gres/gpuutil=90,gres/shard=1K", Tres(shards=1024)),
        ("(null)", Tres()),
    ],
)
def test_tres_counts_each_gpu_once(text, tres):
    assert formats.parse_tres(text) == tres


def test_host_lists():
    assert formats.expand_hosts("gpu[09-10,7],login") == ["gpu09", "gpu10", "gpu7", "login"]
    assert formats.expand_hosts("r[1-2]n[1-2]") == ["r1n1", "r1n2", "r2n1", "r2n2"]
    assert formats.expand_hosts("None assigned") == []


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (formats.parse_duration_s, "soon"),
        (formats.parse_memory_mib, "4X"),
        (formats.parse_state, "DONE"),
        (formats.parse_tres, "cpu"),
        (formats.expand_hosts, "n[1-"),
        (formats.expand_hosts, "n[1-99999999999]"),
    ],
)
def test_nonsense_is_refused(parse, text):
    with pytest.raises(ValueError):
        parse(text)
