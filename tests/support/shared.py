"""Public data sets, which are kept beside the checkout and not in it."""

from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared_file(name):
    path = DATA / name
    if not path.exists():
        pytest.skip(f"the public data file ../shared/data/{name} is absent")
    return path
