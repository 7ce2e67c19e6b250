import sys

import pytest

from support.demo import check_demo


@pytest.mark.timeout(600)
def test_the_demo_completes_every_job_on_less_of_the_cards(slurm_root):
    assert "#GPUTRIM off" in check_demo(sys.executable, "-m", "gputrim.cli", "demo", "--slurm")
