from datetime import datetime

import pytest

from gputrim.slurm_integration.quotas import next_reset


@pytest.mark.parametrize(
    ("period", "day"),
    [
        ("DAILY", (2027, 11, 18)),
        ("WEEKLY", (2027, 11, 21)),
        ("MONTHLY", (2027, 12, 1)),
        ("QUARTERLY", (2028, 1, 1)),
        ("YEARLY", (2028, 1, 1)),
        ("NONE", None),
    ],
)
def test_when_slurm_resets_usage(period, day):
    wednesday = datetime(2027, 11, 17, 15).timestamp()
    assert next_reset(period, wednesday) == (day and datetime(*day).timestamp())
