"""Jobs for live Slurm tests."""

from gputrim.sandbox.waiting import wait_for

# A stated need makes gputrim trim a job on its first run.
SMALL = "#GPUTRIM gpu-memory=6G"
WHILE_TRIMMED = '[ -z "$SLURM_SHARDS_ON_NODE" ] ||'


def train(memory_mib=4000, busy=0.2, seconds=1):
    options = f"--memory-mib {memory_mib} --busy {busy} --seconds {seconds}"
    return f"python -m gputrim.sandbox.workload {options}"


def submit_trimmed(cluster, name, body, *options, user="alice", need=SMALL):
    script = cluster.write_script(f"{name}.sh", f"{need}\n{body}")
    command = ["sbatch", "--parsable", "--gres=gpu:1", *options, script]
    done = cluster.run(*command, user=user)
    assert "given" in done.stderr, done.stderr
    return done.stdout.strip()


def wait_for_state(cluster, job, state):
    def reached():
        return [row["State"] for row in cluster.queue("State", jobs=job)] == [state]

    wait_for(f"job {job} to be {state}", reached)


def wait_for_file(cluster, name):
    wait_for(f"the file {name}", (cluster.work / name).exists)


def history(cluster, job):
    """Each attempt's state, and whether it had shards or a GPU."""
    return [
        (row["State"].split()[0], "shard" if "shard" in row["AllocTRES"] else "gpu")
        for row in cluster.attempts(job, "State", "AllocTRES")
    ]


def final_state(cluster, job):
    return history(cluster, job)[-1][0]


def output(cluster, job, suffix=""):
    return (cluster.work / f"slurm-{job}.out{suffix}").read_text()
