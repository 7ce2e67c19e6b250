import json
import subprocess


def check_demo(*command, cwd=None):
    """Its makespans are timings, and so are judged in docs/figures.md and not here."""
    done = subprocess.run([*command, "--json"], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stock, trimmed = (json.loads(done.stdout)[side] for side in ("stock", "gputrim"))
    for side in (stock, trimmed):
        assert side["jobs_completed"] == side["jobs_submitted"] > 0
        assert side["makespan_s"] > 0
    assert stock["jobs_trimmed"] == stock["jobs_rerun"] == 0
    assert trimmed["jobs_trimmed"] > trimmed["jobs_rerun"] >= 1
    assert trimmed["gpu_seconds"] < stock["gpu_seconds"]
    assert "simulated" in done.stderr
    return done.stderr
