import subprocess

import pytest

from gputrim.common.measure.finder import LocalJob
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.device_order import device_order
from gputrim.slurm_integration.job_finder import SlurmJobFinder

LAYOUTS = {
    "v1": "9:name=systemd:/system.slice/slurmd.service\n6:freezer:/slurm/uid_5/job_41/step_0\n0::/",
    "v1 by node": "5:devices:/slurm_gpu_01/uid_5/job_41/step_batch/task_0",
    "v2": "0::/system.slice/slurmstepd.scope/job_41/step_0/user/task_0",
    "v2 by node": "0::/system.slice/gpu_01_slurmstepd.scope/job_41/step_extern/user/task_special",
    "v2 in a pod": "0::/kubepods/pod1/system.slice/slurmstepd.scope/job_41/step_0/user/task_0",
    "26.05": "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0",
    "no cgroups": "0::/system.slice/slurmd.service",
}
NOT_ITS_OWN = [
    "0::/system.slice/gpu_02_slurmstepd.scope/job_7/step_0/user/task_0",
    "0::/system.slice/slurmstepd.scope/job_41/step_0/slurm",
    "0::/user.slice/user-5.slice/user@5.service/slurmstepd.scope/job_41/step_0/user/task_0",
    "0::/system.slice/docker-1.scope",
]


def finder(folder, cgroups, listed="", **options):
    for pid, cgroup in cgroups.items():
        (folder / str(pid)).mkdir()
        (folder / str(pid) / "cgroup").write_text(cgroup + "\n")
        (folder / str(pid) / "environ").write_text("SLURM_JOB_ID=99\0")
    scontrol = folder / "scontrol"
    scontrol.write_text(f"#!/bin/sh\nprintf 'PID JOBID STEPID LOCALID GLOBALID\\n{listed}'\n")
    scontrol.chmod(0o755)
    return SlurmJobFinder("gpu_01", SlurmCommands(folder), folder, proc=folder, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_job_under_every_layout(tmp_path, layout):
    listed = "100      41    batch    0   0\\n-1  41  extern 0 0\\n" if "v" not in layout else ""
    assert finder(tmp_path, {100: LAYOUTS[layout]}, listed).jobs() == [
        LocalJob("41", frozenset({100}))
    ]


def test_other_nodes_daemons_imitations_and_orphans_belong_to_no_job(tmp_path):
    cgroups = {100: LAYOUTS["v2"], **dict(enumerate(NOT_ITS_OWN, 200))}
    assert finder(tmp_path, cgroups).jobs() == [LocalJob("41", frozenset({100}))]


def test_a_job_cannot_hide_in_a_cgroup_named_after_another(tmp_path):
    nested = LAYOUTS["v2"] + "/slurmstepd.scope/job_7"
    assert [job.job_id for job in finder(tmp_path, {100: nested}).jobs()] == ["41"]


def test_jobs_from_before_and_after_an_upgrade_are_both_found(tmp_path):
    found = finder(tmp_path, {100: LAYOUTS["v2"], 101: LAYOUTS["26.05"]}, "101 42 0 0 0\\n").jobs()
    assert {job.job_id: set(job.pids) for job in found} == {"41": {100}, "42": {101}}


def test_nothing_is_stopped_unless_the_epilog_can_be_told(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        no_room = SlurmJobFinder("n1", SlurmCommands(), tmp_path / "missing")
        with pytest.raises(FileNotFoundError):
            no_room.evict(LocalJob("41", frozenset({process.pid}), 1024), [process.pid])
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("gres_conf", "minors"),
    [
        ("Name=gpu File=/dev/nvidia[0-1,4]\nName=shard Count=240 File=/dev/nvidia0", [0, 1, 4]),
        ("name=gpu file=/dev/nvidia3 # swapped\r\nname=gpu file=/dev/nvidia2\r\n", [3, 2]),
        ("NodeName=g[1-2] Name=gpu File=/dev/nvidia1\nNodeName=g3 Name=gpu File=/dev/nvidia0", [1]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", []),
        ("NodeName=g1 AutoDetect=off Name=gpu File=/dev/nvidia5\nAutoDetect=nvml", [5]),
    ],
)
def test_device_order(tmp_path, gres_conf, minors):
    (tmp_path / "gres.conf").write_text(gres_conf)
    assert device_order(tmp_path / "gres.conf", "g1") == minors


def test_slurms_index_is_neither_the_minor_nor_nvmls_position(tmp_path):
    assert finder(tmp_path, {}, minors=[1, 2, 3]).gpu_index(minor=3, position=0) == 2
    assert finder(tmp_path, {}).gpu_index(minor=3, position=0) == 0
