"""A hook that fails drains its node, and one that is slow holds it up."""

import os
import subprocess
from pathlib import Path

import pytest

from gputrim.common.config.root import Config
from gputrim.slurm_integration.install import Site, install

JOB = {
    "SLURM_JOB_ID": "41",
    "SLURMD_NODENAME": "n1",
    "SLURM_JOB_GPUS": "0",
    "SLURM_JOB_UID": str(os.getuid()),
}
TRIMMED = {"GPUTRIM_TRIMMED": "1", "SLURM_SHARDS_ON_NODE": "8"}


class Node:
    """Installed hooks, whose squeue and Python only write down that they were called."""

    def __init__(self, folder, monkeypatch, run_dir=None):
        self.folder = folder
        self.calls = folder / "calls"
        self.calls.touch()
        self.program("squeue", "echo gputrim:seen")
        self.program("python", "")
        monkeypatch.setattr("sys.executable", str(folder / "python"))
        self.site = Site(
            slurm_conf=folder / "slurm.conf",
            config_file=folder / "gputrim.toml",
            slurm_bin=folder,
            units_dir=None,
        )
        install(self.site, Config(run_dir=run_dir or folder / "run"))

    def program(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\necho {name} >>{self.calls}\n{body}\n")
        (self.folder / name).chmod(0o755)

    def run_job(self, job=JOB, **environment):
        """The programs that were called. Every hook must exit 0."""
        for hook in ("Prolog", "TaskProlog", "Epilog"):
            own = environment if hook == "TaskProlog" else {}
            subprocess.run(self.site.hook(hook), env=job | own, check=True, timeout=100)
        return self.calls.read_text().split()


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def test_an_untrimmed_job_costs_no_slurm_command_and_no_python(node):
    assert node.run_job() == []
    assert node.run_job({"SLURM_JOB_ID": "42", "SLURMD_NODENAME": "n1"}) == []
    assert list((node.folder / "run/jobs").iterdir()) == []


def test_a_job_with_shards_of_its_own_starts_no_python(node):
    assert node.run_job(SLURM_SHARDS_ON_NODE="8") == ["squeue"]


def test_a_trimmed_job_reaches_python(node):
    node.program("squeue", "echo 'site text gputrim:trimmed;ticket=1'")
    assert node.run_job(**TRIMMED) == ["squeue", "python"]


def test_with_nowhere_to_write_a_trimmed_job_is_still_covered(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch, run_dir=Path("/dev/full/gputrim"))
    node.program("squeue", "echo 'gputrim:trimmed;ticket=1'")
    assert node.run_job(**TRIMMED) == ["squeue", "python"]


def test_a_hung_controller_and_a_missing_interpreter_fail_no_hook(node):
    node.program("squeue", "exec sleep 1000")
    (node.folder / "python").unlink()
    assert node.run_job(**TRIMMED) == ["squeue"]
