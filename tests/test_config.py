import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config, load_config
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Mode
from gputrim.common.units import format_duration, parse_duration_s, parse_size_mib
from support.records import job


def load(tmp_path, content):
    path = tmp_path / "gputrim.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_nothing_is_enforced_or_exposed_by_default():
    config = Config()
    for policy in (config.rightsize, config.idle, config.fair_share, config.priority):
        assert config.mode_for(policy, job()) is Mode.ADVISE
    assert config.service.host == "127.0.0.1"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = 'mode = "enforce"\n[agent]\ninterval_s = "1m 30s"\n'
    assert load(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == load(tmp_path, text)
    assert load(tmp_path, text).agent.interval_s == 90


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[rightsize]\nmax_slowdwn = 2",
            "rightsize.max_slowdwn: no such setting; did you mean max_slowdown",
        ),
        ('mode = "on"', "mode: Input should be 'observe', 'advise' or 'enforce'"),
        ('[agent]\ninterval_s = "soon"', "agent.interval_s: 'soon' is not a duration"),
        ("[agent]\ninterval_s = 0", "agent.interval_s: Input should be greater than 0"),
        ('[service]\nurl = "head:9642"', "service.url"),
        ("mode = enforce", "not valid TOML"),
        ('mode = "enforce"'.encode("utf-16"), "UTF-8"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_names_the_key_and_the_fix(tmp_path, content, message):
    with pytest.raises(GputrimError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("partition", "account", "mode"),
    [
        ("other", "", Mode.ADVISE),
        ("test", "", Mode.ENFORCE),
        ("test,other", "", Mode.ADVISE),
        ("test", "careful", Mode.OBSERVE),
        ("other", "keen", Mode.ENFORCE),
    ],
)
def test_the_milder_of_a_partitions_and_an_accounts_mode_holds(partition, account, mode):
    config = Config(
        rightsize={
            "partition_modes": {"test": "enforce"},
            "account_modes": {"careful": "observe", "keen": "enforce"},
        }
    )
    assert config.mode_for(config.rightsize, job(partition=partition, account=account)) is mode


def test_sizes_are_binary_and_round_up():
    assert [parse_size_mib(t) for t in ("12G", "1.5 GiB", "512mb", "1k")] == [12288, 1536, 512, 1]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**8), st.text("0123456789.dhmsG -", max_size=12))
def test_durations_read_back_and_nonsense_is_a_value_error(seconds, text):
    assert 0.95 * seconds <= parse_duration_s(format_duration(seconds)) <= seconds
    for parse in (parse_duration_s, parse_size_mib):
        try:
            assert parse(text) >= 0
        except ValueError as error:
            assert "write it like" in str(error)
