import pytest

from support.demo import check_demo
from support.wheel import install_wheel


@pytest.mark.timeout(600)
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    _, gputrim = install_wheel(tmp_path)
    assert "GPUTRIM=off" in check_demo(gputrim, "demo", cwd=tmp_path)
