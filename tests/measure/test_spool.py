from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.measure.spool import Spool


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=8) | st.sampled_from(["write", "restart", "forget"])))
def test_what_is_not_yet_saved_comes_back_in_order(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("spool") / "spool.db"
    spool, expected = Spool(path, 1), []
    for sequence, step in enumerate(steps, start=1):
        if isinstance(step, bytes):
            spool.add(sequence, step)
            expected.append((sequence, step))
        elif step == "forget" and expected:
            spool.forget(expected.pop(0)[0])
        else:
            spool.write_out()
            spool = Spool(path, 1) if step == "restart" else spool
        assert spool.after(0, len(steps)) == expected


def test_a_damaged_file_is_replaced(tmp_path):
    (path := tmp_path / "spool.db").write_bytes(b"torn by a power cut" * 500)
    spool = Spool(path, 1)
    spool.add(1, b"sample")
    spool.write_out()
    assert Spool(path, 1).after(0, 5) == [(1, b"sample")]


def test_a_long_outage_keeps_the_newest_within_the_limit(tmp_path):
    spool = Spool(path := tmp_path / "spool.db", 1)
    for sequence in range(1, 41):
        spool.add(sequence, bytes(100_000))
        spool.write_out()
    assert path.stat().st_size < 1.2 * 2**20
    assert spool.after(0, 50)[-1][0] == 40
