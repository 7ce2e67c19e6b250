"""Times as the commands read and show them."""

from contextlib import suppress
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.cli.usage import _moment
from gputrim.cli.why import _fact
from gputrim.common.errors import GputrimError
from support.records import T0

quick = settings(max_examples=100, derandomize=True, deadline=None)


@quick
@given(st.integers(0, 2**31), st.integers(0, 999), st.integers(0, 99))
def test_a_period_is_read_as_it_was_written(at, days, hours):
    assert _moment("--since", datetime.fromtimestamp(at, UTC).isoformat(), T0) == at
    assert _moment("--since", f"{days}d {hours}H", T0) == T0 - 86400 * days - 3600 * hours


@quick
@given(st.text("0129-:T.+Z dw") | st.text() | st.datetimes().map(datetime.isoformat))
def test_any_other_period_is_a_time_or_a_plain_error(text):
    with suppress(GputrimError):
        assert 0 <= _moment("--since", text, T0) < 1e12


def test_a_time_among_the_evidence_is_shown_as_a_date():
    for name in ("until", "measured_until", "clears_at"):
        assert _fact(name, T0)[1].startswith(f"{datetime.fromtimestamp(T0):%Y-%m-%d %H:%M}")
