"""What the installed Slurm hooks cost a job, timed inside a throw-away cluster. Needs root."""

import argparse
import json
import statistics

from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.sandbox.waiting import wait_for

# Calls the hooks as slurmd would for a running job, and prints each one's times.
TIMER = """
import json, os, subprocess, sys, time
folder, rounds = sys.argv[1], int(sys.argv[2])
times = {"prolog": [], "task_prolog": [], "epilog": []}
for _ in range(rounds):
    for hook, taken in times.items():
        started = time.perf_counter()
        subprocess.run([f"{folder}/{hook}"], stdout=subprocess.DEVNULL, check=True)
        taken.append(time.perf_counter() - started)
print(json.dumps(times))
"""
TRIMMED = "gputrim:trimmed;ticket=00;asked=gpu:1;given=shard:8"
CASES = {
    "untrimmed": ("gpu:1", "", {}),
    "own_shards": ("shard:8", "", {"SLURM_SHARDS_ON_NODE": "8"}),
    "trimmed": ("shard:8", TRIMMED, {"SLURM_SHARDS_ON_NODE": "8", "GPUTRIM_TRIMMED": "1"}),
}


def measure(cluster: SlurmCluster, case: str, rounds: int) -> dict[str, float]:
    gres, comment, variables = CASES[case]
    job = cluster.sbatch(f"--gres={gres}", "--wrap=sleep 600")
    wait_for("the job", lambda: cluster.queue("State", jobs=job) == [{"State": "RUNNING"}])
    cluster.run("scontrol", "update", f"JobId={job}", f"AdminComment={comment}")
    environment = {"SLURM_JOB_ID": job, "SLURM_JOB_UID": "0", "SLURM_JOB_GPUS": "0"}
    environment |= {"SLURMD_NODENAME": "timed", **variables}
    hooks = cluster.folder / "etc/gputrim"
    times = json.loads(cluster.run("python", "-c", TIMER, hooks, rounds, env=environment).stdout)
    return {
        f"{hook}_ms": round(statistics.median(taken) * 1000, 1) for hook, taken in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with SlurmCluster() as cluster:
        SlurmSite(cluster).install_hooks()
        medians = {case: measure(cluster, case, arguments.rounds) for case in CASES}
    if arguments.json:
        print(json.dumps(medians))
        return
    for case, hooks in medians.items():
        print(f"{case:<11}", *(f"{hook[:-3]} {ms:6.1f} ms " for hook, ms in hooks.items()))


if __name__ == "__main__":
    main()
