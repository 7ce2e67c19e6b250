import json
import subprocess
import sys

import pytest


@pytest.mark.timeout(600)
def test_the_demo_completes_every_job_on_less_of_the_cards(slurm_root):
    """Its makespans are timings, and so are judged in docs/figures.md and not here."""
    command = [sys.executable, "-m", "gputrim.cli", "demo", "--slurm", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    stock, trimmed = (json.loads(done.stdout)[side] for side in ("stock", "gputrim"))
    for side in (stock, trimmed):
        assert side["jobs_completed"] == side["jobs_submitted"] > 0
        assert side["makespan_s"] > 0
    assert stock["jobs_trimmed"] == stock["jobs_rerun"] == 0
    assert trimmed["jobs_trimmed"] > trimmed["jobs_rerun"] >= 1
    assert trimmed["gpu_seconds"] < stock["gpu_seconds"]
    assert "simulated" in done.stderr and "#GPUTRIM off" in done.stderr
