"""On a Slurm that cannot undo a trim, gputrim only advises."""

import json
import sys

from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.slurm_integration.marker import Stage, read_marker


def test_requests_are_read_and_advised_on_but_never_changed(old_cluster):
    forms = {
        "--gres=gpu:1": "1 GPU",
        "--gpus=a100:1": "1 a100 GPU",
        "--gpus-per-task=1 -n1 --mem-per-gpu=4G": "1 GPU",
    }
    old_cluster.write_script("light.sh", "#GPUTRIM gpu-memory=6G\ntrue")
    with SlurmSite(old_cluster):
        for form, asked in forms.items():
            told = old_cluster.run("sbatch", "-H", *form.split(), "light.sh", user="alice").stderr
            assert f"asked for {asked};" in told
            assert "older than 24.11" in told
        doctor = old_cluster.run(
            sys.executable, "-m", "gputrim.cli", "doctor", "--json", check=False
        )

    rows = old_cluster.queue("tres-alloc", "admin_comment")
    assert ["gres/gpu=1" in row["tres-alloc"] for row in rows] == [True] * 3
    assert {read_marker(row["admin_comment"]).stage for row in rows} == {Stage.SEEN}
    verdicts = {f["check"]: f["verdict"] for f in json.loads(doctor.stdout)["findings"]}
    assert [verdicts[check] for check in ("hooks", "sbatch", "shards")] == ["ok", "ok", "fail"]
