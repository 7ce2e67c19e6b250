"""From `sbatch` to a trimmed job and back, on real Slurm."""

import csv
import gzip
import json
import re
import sys
from dataclasses import replace
from signal import Signals

import pytest

from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.client import CommandLineClient
from gputrim.slurm_integration.formats import parse_tres
from gputrim.slurm_integration.marker import Stage, read_marker
from gputrim.slurm_integration.readiness import against_trimming
from gputrim.slurm_integration.rules import read_rules
from gputrim.slurm_integration.scheduler import SlurmScheduler
from gputrim.slurm_integration.time_limits import lengthen
from support.shared import shared_file
from support.slurm_jobs import history, wait_for_state

WEIGHTS = 'TRESBillingWeights="CPU=1,GRES/gpu=80,GRES/shard=1"'
SPEC = ClusterSpec(
    nodes=(
        NodeSpec("n1", gpus=8, cpus=128, memory_mib=1_024_000),
        NodeSpec("n2", gpus=1, gpu_type="l4", gpu_memory_gib=24),
    ),
    partition_options="Nodes=n1",
    extra_conf=f"""
PartitionName=pergpu Nodes=n1 DefCpuPerGPU=3 DefMemPerGPU=5000 MaxTime=2:00:00 {WEIGHTS}
PartitionName=unbilled Nodes=ALL MaxTime=60 TRESBillingWeights="CPU=1,GRES/gpu=80"
""",
)

STEP = """
while [ -e wait ]; do sleep 0.2; done
srun sh -c 'echo "step sees GPUs $CUDA_VISIBLE_DEVICES and $SLURM_CPUS_ON_NODE CPUs"' || exit 9
env | grep -E '^SLURM_(GPUS|GPUS_PER_.*|.*_PER_GPU|TRES_.*)=' | sort
"""
TRAIN = f"{sys.executable} -m gputrim.sandbox.workload --seconds 2.5 --busy 0.1 --memory-mib"
SHARED = [
    "--gres=gpu",
    "--gres=gpu:a100:1 -c2 --mem-per-cpu=2G -t 30",
    "--gpus=1 -n2",
    "-G a100:1 --mem=3G",
    "--gpus-per-node=1 -N1 --ntasks-per-node=2",
    "--gpus-per-task=1 -n1 -c2",
    "--gres=gpu:1 --cpus-per-gpu=4 --mem-per-gpu=3G",
    "--gpus=1 --cpus-per-gpu=4 --mem-per-cpu=500",
    "--gres=gpu:1 -p pergpu",
    "--gres=gpu:1 -p pergpu -c2 -t 60",
    "--gpus=1 -p pergpu --mem-per-cpu=700",
    "--gres=gpu:1 -p pergpu -N1 -n4",
    "--gres=gpu:1 -p pergpu -N1 -n3",
    "--gres=gpu:1 -p pergpu -n1 --cpus-per-gpu=5",
    "--gpus=1 -p pergpu --cpus-per-gpu=2",
    "--gpus=1 -p pergpu --cpus-per-gpu=5",
    "--gres=gpu:1 -p pergpu -O",
    "--gpus=1 --overcommit -n1 --cpus-per-gpu=4",
]
REDUCED = [
    "--gres=gpu:2 -p pergpu -O",
    "--gpus=2 --cpus-per-gpu=2 --mem-per-gpu=2G",
    "--gpus-per-node=a100:2",
    "--gpus-per-task=2 -n1 -p pergpu",
]


def submit(cluster, options, *arguments, user="alice", input=""):
    """The job's id, and what its owner was told."""
    command = ["sbatch", "--parsable", *options.split(), *arguments]
    done = cluster.run(*command, user=user, input=input)
    return done.stdout.strip(), done.stderr


def waiting(cluster, job_id):
    row = cluster.queue("tres-per-node", "admin_comment", "TimeLimit", jobs=job_id)[0]
    return row["tres-per-node"], row["admin_comment"], row["TimeLimit"]


def told(cluster, options, *arguments, user="alice", input=""):
    command = ["sbatch", "--test-only", *options.split(), *arguments]
    return cluster.run(*command, user=user, input=input, check=False).stderr


def wait_until_trimmed(cluster, options, *arguments, user="alice"):
    wait_for(
        "a trim to be offered",
        lambda: ", given " in told(cluster, options, *arguments, user=user),
        every_s=0.3,
    )


def tasks_of(output):
    """The CPUs of each task that saw a GPU."""
    return re.findall(r"step sees GPUs \d\S* and (\d+) CPUs", output)


def host_side(alloc_tres):
    tres = parse_tres(alloc_tres)
    return tres.cpus, tres.memory_mib


@pytest.fixture
def ready(cluster, site):
    """An empty queue, and a submit process that would trim `light.sh`."""
    cluster.write_script("light.sh", "#GPUTRIM gpu-memory=6G\ntrue")
    wait_until_trimmed(cluster, "--gres=gpu:1", "light.sh")
    yield cluster
    (cluster.work / "wait").unlink(missing_ok=True)
    cluster.cancel_all()


def check_trim_and_rerun(cluster, forms, script, arguments):
    """Each form runs trimmed, is rerun, and runs as an opted-out twin. Returns the trims."""
    twin = cluster.work / "twin.sh"
    twin.write_text(f"#!/bin/sh\n#GPUTRIM off\n{STEP}")
    jobs = [submit(cluster, f"-H {form}", script, *arguments(form)) for form in forms]
    twins = [submit(cluster, f"-H {form}", twin)[0] for form in forms]
    assert all(", given " in notice and notice.count("\n") == 1 for _, notice in jobs), jobs
    ids = [job_id for job_id, _ in jobs]
    # All start before one fails, or those still waiting would rightly be restored.
    (cluster.work / "wait").touch()
    cluster.run("scontrol", "release", ",".join(ids))
    wait_for(
        "all to start", lambda: len(cluster.run("squeue", "-htR").stdout.splitlines()) == len(ids)
    )
    (cluster.work / "wait").unlink()
    cluster.wait_until_ended(*ids)
    cluster.run("scontrol", "release", ",".join(twins))
    cluster.wait_until_ended(*twins)

    given = []
    for form, job_id, twin_id in zip(forms, ids, twins, strict=True):
        first, rerun = cluster.attempts(job_id, "State", "AllocTRES", "Timelimit")
        (stock,) = cluster.attempts(twin_id, "State", "AllocTRES", "Timelimit")
        assert stock["State"] == rerun["State"] == "COMPLETED", form
        assert host_side(first["AllocTRES"]) == host_side(stock["AllocTRES"]), form
        assert host_side(rerun["AllocTRES"]) == host_side(stock["AllocTRES"]), form
        assert parse_tres(rerun["AllocTRES"]).gpus == parse_tres(stock["AllocTRES"]).gpus, form
        assert rerun["Timelimit"] == stock["Timelimit"], form
        expected = (cluster.work / f"slurm-{twin_id}.out").read_text()
        (kept,) = cluster.work.glob(f"slurm-{job_id}.out?*")
        assert tasks_of(kept.read_text()) == tasks_of(expected), form
        output = (cluster.work / f"slurm-{job_id}.out").read_text()
        variables = {line for line in expected.splitlines() if line.startswith("SLURM_")}
        assert variables <= set(output.splitlines()), form
        assert tasks_of(output) == tasks_of(expected), form
        given.append(parse_tres(first["AllocTRES"]))
    return given


def test_every_form_runs_on_shards_and_reruns_as_it_was_asked(ready):
    body = f'#GPUTRIM gpu-memory=6G\n{STEP}\ntest -z "$SLURM_SHARDS_ON_NODE"'
    script = ready.write_script("shared.sh", body)

    given = check_trim_and_rerun(ready, SHARED, script, lambda form: [form])

    assert {(tres.gpus, tres.shards) for tres in given} == {(0, 7)}


def test_gpus_that_are_never_touched_are_dropped_and_come_back_in_a_rerun(ready):
    body = f"{STEP}\nif [ -e outgrown ]; then test $SLURM_GPUS_ON_NODE = 2; else {TRAIN} 70000; fi"
    script = ready.write_script("one_of_two.sh", body)
    ready.wait_until_ended(*(submit(ready, "--gres=gpu:2", script)[0] for _ in range(3)))
    wait_until_trimmed(ready, "--gres=gpu:2", script)
    assert "given" not in told(ready, "--gres=gpu:4", script)  # with four, it might use them
    (ready.work / "outgrown").touch()

    given = check_trim_and_rerun(ready, REDUCED, script, lambda _: [])

    assert {(tres.gpus, tres.shards) for tres in given} == {(1, 0)}


def test_a_type_that_holds_the_need_is_chosen_unless_the_owner_named_one(ready):
    body = "#GPUTRIM gpu-memory=40G\n" + STEP + '\ntest -n "$SLURM_RESTART_COUNT"'
    script = ready.write_script("large.sh", body)
    named = told(ready, "--gres=gpu:l4:1 -p unbilled", script)
    assert "not applied" in named

    (given,) = check_trim_and_rerun(ready, ["--gpus=1 -p unbilled"], script, lambda _: [])

    assert (given.gpus, given.gpu_type) == (1, "a100")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--gres=gpu:1 --no-requeue", "not requeueable"),
        ("--gres=gpu:1 --exclusive", "whole node"),
        ("--gres=gpu:1 --mem=0", "all of a node's host memory"),
        ("--gres=gpu:1 -c 15", "CPUs would leave too few"),
        ("--gres=gpu:1 -n2", "--nodes=1"),
        ("--gres=gpu:1 -O -N1 -n4", "overcommits"),
        ("--gres=gpu:1 -p pergpu --ntasks-per-socket=1", "kept exactly"),
        ("--gres=gpu:1 --gpu-bind=closest", "binds tasks"),
        ("--gpus=1 --ntasks-per-gpu=2", "number of tasks follows"),
        ("--gpus-per-socket=1 --sockets-per-node=1", "by socket"),
        ("--gres=gpu:1 -p pergpu -t 2:00:00", "does not fit its partition"),
        ("--gres=gpu:a100:1 -p unbilled", "billed less"),
        ("--gres=gpu:1 : --gres=gpu:1", "heterogeneous"),
    ],
)
def test_what_cannot_be_rewritten_is_left_with_advice_and_a_reason(ready, options, reason):
    job_id, notice = submit(ready, f"-H {options}", "light.sh")

    assert reason in notice
    assert "would do" in notice
    rows = ready.queue("tres-alloc", "admin_comment", jobs=job_id)
    assert all(parse_tres(row["tres-alloc"]).shards == 0 for row in rows)
    assert {read_marker(row["admin_comment"]).stage for row in rows} == {Stage.SEEN}


def test_no_published_spelling_is_refused_or_loses_cpus_or_memory_for_being_trimmed(ready):
    with gzip.open(shared_file("sacct/sbatch_option_spellings.csv.gz"), "rt") as file:
        options = sorted({row["option"] for row in csv.DictReader(file)})
    for number, option in enumerate(options):
        gpu = "" if re.match("--(gres|gpus)", option) else "#SBATCH --gres=gpu:1"
        for side, directive in (("ours", "gpu-memory=6G"), ("stock", "off")):
            lines = f"#SBATCH -J {number}-{side}\n{gpu}\n#SBATCH {option}\n#GPUTRIM {directive}"
            ready.write_script(f"spelling-{number}-{side}.sh", f"{lines}\ntrue")

    ready.run("sh", "-c", "for s in spelling-*; do sbatch -H $s; done; true", user="alice")

    rows = {row["Name"]: row for row in ready.queue("Name", "tres-alloc", "admin_comment")}
    trimmed = 0
    for number, option in enumerate(options):
        ours, stock = rows.get(f"{number}-ours"), rows.get(f"{number}-stock")
        assert (ours is None) == (stock is None), option
        if ours and "gres/" in stock["tres-alloc"]:
            assert host_side(ours["tres-alloc"]) == host_side(stock["tres-alloc"]), option
            trimmed += read_marker(ours["admin_comment"]).stage is Stage.TRIMMED
    assert trimmed > len(options) / 2
    assert "a job passed unchanged" not in ready.log("service").read_text()


def test_interactive_jobs_and_steps_with_their_own_request_run_as_asked(ready):
    show = ["printenv", "SLURM_GPUS_ON_NODE"]
    assert ready.run("srun", "--gpus=1", *show, user="alice").stdout == "1\n"
    assert ready.run("salloc", "--gres=gpu:1", "srun", *show, user="alice").stdout == "1\n"

    wrapped = "--wrap=srun --gres=gpu:1 true #GPUTRIM gpu-memory=6G"
    job_id, notice = submit(ready, "--gres=gpu:1", wrapped)
    ready.wait_until_ended(job_id)
    assert "srun steps ask for GPUs" in notice
    assert [row["State"] for row in ready.attempts(job_id, "State")] == ["COMPLETED"]


def test_shards_get_past_no_quota_and_doctors_line_mends_it(ready, site):
    bio = ["sacctmgr", "-i", "modify", "account", "where", "name=bio", "set"]
    ready.run(*bio, "GrpTRES=gres/gpu=2")
    wait_for(
        "the limit to be noticed",
        lambda: "GPU quota" in told(ready, "--gres=gpu:1", "light.sh", user="bob"),
        every_s=0.3,
    )
    assert ", given " in told(ready, "--gres=gpu:1", "light.sh", user="alice")

    done = ready.run(sys.executable, "-m", "gputrim.cli", "doctor", "--json", check=False)
    findings = json.loads(done.stdout)["findings"]
    failed = {f["check"]: f for f in findings if f["verdict"] == "fail"}
    assert (done.returncode, failed.keys()) == (1, {"billing", "quotas"})
    assert {f["check"] for f in findings if f["verdict"] == "ok"} >= {"hooks", "sbatch", "agents"}
    assert "GRES/shard=" in failed["billing"]["fix"][-1]
    program, *arguments = failed["quotas"]["fix"][-1].split()
    ready.run(program, "-i", *arguments)

    wait_until_trimmed(ready, "--gres=gpu:1", "light.sh", user="bob")


def test_a_growing_sweep_is_trimmed_and_goes_back_after_one_miss(ready):
    sizes = "sizes=(6000 6000 6000 6000 90000 0 0 0 0 0); mib=${sizes[$SLURM_ARRAY_TASK_ID]}"
    told = 'until [ -z "$SLURM_SHARDS_ON_NODE" -o -s /proc/$$/fd/2 ]; do sleep 0.2; done'
    fits = '[ $mib = 90000 ] && { test -z "$SLURM_SHARDS_ON_NODE"; exit; }'
    script = ready.write_script(
        "sweep.sh", f"{sizes}\n{fits}\n[ $mib = 0 ] || {TRAIN} $mib\n{told}"
    )
    array, notice = submit(ready, "-H --gpus=1 -O -p pergpu -t 20 --array=0-9", script)
    assert notice == ""

    def shards(task):
        return parse_tres(ready.queue("tres-alloc", jobs=f"{array}_{task}")[0]["tres-alloc"]).shards

    # Each edit gives a task a record of its own.
    for task, edit in {5: "Comment=a", 8: "Requeue=0", 9: "Partition=gpu"}.items():
        ready.run("scontrol", "update", f"job={array}_{task}", edit, user="alice")
    ready.run("scontrol", "update", f"job={array}_6", "Deadline=now+1hours")
    ready.run("scontrol", "release", f"{array}_[0-2]")
    wait_for("the waiting tasks to be trimmed", lambda: all(map(shards, (3, 4, 5, 7))), every_s=0.3)
    assert shards(6) == shards(8) == shards(9) == 0
    ready.run("scontrol", "release", f"{array}_[3-4]")
    wait_for("the rest to be restored", lambda: not any(map(shards, range(5, 8))), every_s=0.3)
    assert waiting(ready, f"{array}_7")[2] == "20:00"
    ready.run("scontrol", "release", f"{array}_[5-9]")
    ready.wait_until_ended(array)

    assert "asked for 1 GPU, given" in (ready.work / f"slurm-{array}_3.out").read_text()
    rows = ready.attempts(array, "JobID", "State", "AllocTRES")
    seen = sorted((row["JobID"][-1], parse_tres(row["AllocTRES"]).gpus) for row in rows)
    assert seen == sorted([(task, 1) for task in "012456789"] + [("3", 0), ("4", 0)])
    assert sum(row["State"] == "COMPLETED" for row in rows) == 10
    assert {host_side(row["AllocTRES"]) for row in rows if row["JobID"][-1] != "9"} == {(3, 5000)}


def test_a_job_that_is_trimmed_while_it_waits_keeps_its_cpus_and_memory(ready):
    forms = ["", "-n1", "-O -n1", "-N1 -n3"]
    ids = [submit(ready, f"-H --gres=gpu:1 -p pergpu {form}", "--wrap=true")[0] for form in forms]
    scheduler = SlurmScheduler(CommandLineClient(ready.commands))
    trims = [
        Decision(
            policy=Policy.RIGHTSIZE,
            action=Action.TRIM,
            job=job,
            at=0,
            mode=Mode.ENFORCE,
            reason="",
            resources=replace(job.requested, gpus=0.1, gpu_memory_mib=8192),
        )
        for job in scheduler.snapshot(0).pending
    ]

    assert scheduler.apply(trims) == [True] * len(forms)

    ready.run("scontrol", "release", ",".join(ids))
    ready.wait_until_ended(*ids)
    held = [parse_tres(row["AllocTRES"]) for row in ready.attempts(",".join(ids), "AllocTRES")]
    assert [(t.shards, t.cpus, t.memory_mib) for t in held] == [(8, 3, 5000)] * len(forms)


def test_a_deadline_that_lua_cannot_see_refuses_no_job_and_loses_no_rerun(ready):
    body = "#GPUTRIM gpu-memory=6G\nwhile [ -e wait ]; do sleep 0.2; done"
    script = ready.write_script("urgent.sh", f'{body}\ntest -z "$SLURM_SHARDS_ON_NODE"')
    tight = "--gres=gpu:1 -t 60 --deadline=now+65minutes"
    (ready.work / "wait").touch()
    ready.signal("service", Signals.SIGSTOP)  # so that one starts before the service has looked
    try:
        started, notice = submit(ready, tight, script)
        held, _ = submit(ready, f"-H {tight}", script)
        wait_for_state(ready, started, "RUNNING")
    finally:
        ready.signal("service", Signals.SIGCONT)
    assert "for up to 1h 15m" in notice
    wait_for("the other to be restored", lambda: waiting(ready, held)[0] == "gres/gpu:1")

    client = CommandLineClient(ready.commands)
    [before] = client.queue([started])
    lengthen(client, client.queue(), before.started_at + 1800)
    assert [waiting(ready, job)[2] for job in (started, held)] == ["1:15:00", "1:00:00"]
    (ready.work / "wait").unlink()
    ready.wait_until_ended(started)

    assert history(ready, started) == [("REQUEUED", "shard"), ("COMPLETED", "gpu")]
    [after] = client.queue([started])
    assert after.time_limit_s == 3600
    assert after.deadline > before.deadline


def test_nothing_is_trimmed_in_a_federation(ready):
    ready.run("sacctmgr", "-i", "add", "cluster", "sibling")
    ready.run("sacctmgr", "-i", "add", "federation", "both", "clusters=sandbox,sibling")
    try:
        rules = wait_for(
            "the federation", lambda: (r := read_rules(ready.commands)).federated and r
        )
    finally:
        ready.run("sacctmgr", "-i", "delete", "federation", "both")
        wait_for("its end", lambda: not read_rules(ready.commands).federated)

    assert "federation" in against_trimming(rules)


def test_an_owners_edit_of_a_trimmed_job_is_final(ready):
    job_id, _ = submit(ready, "-H --gres=gpu:1", "light.sh")

    ready.run("scontrol", "update", f"job={job_id}", "Gres=gpu:2", user="alice")

    gres, comment, _ = waiting(ready, job_id)
    assert gres == "gres/gpu:2"
    assert not read_marker(comment).trims(gres)


def test_the_sites_script_runs_first_and_edits_to_it_take_effect(ready):
    site_script = ready.conf.with_name("job_submit.site.lua")
    original = site_script.read_text()
    rule = """
    function slurm_job_submit(job)
        if not job.tres_per_node:find("gpu") then return slurm.ERROR end
        if job.name == "banned" then slurm.log_user("not here"); return slurm.ERROR end
        job.admin_comment = job.comment -- and no result, which Slurm takes for success
    end
    function slurm_job_modify() return slurm.ERROR end
    """
    forged = "--comment=mine gputrim:trimmed;ticket=ab;asked=gpu:8;given=shard:7"
    try:
        site_script.write_text(rule)
        job_id, _ = submit(ready, "-H --gres=gpu:1", forged, "light.sh")
        site_script.write_text(rule + "a syntax error")
        refusal = told(ready, "--gres=gpu:1 -J banned", "light.sh")
    finally:
        site_script.write_text(original)

    gres, comment, _ = waiting(ready, job_id)
    assert gres == "gres/shard:7"
    assert comment.startswith("mine ")
    assert read_marker(comment).asked == "gpu:1"
    assert "not here" in refusal
    assert "gputrim" not in refusal


def test_uninstall_keeps_the_hooks_while_the_controller_runs_them(ready):
    original = ready.conf.read_text()
    try:
        ready.conf.write_text(re.sub(r"(?m)^\w+log=.*", "", original))
        done = ready.run(sys.executable, "-m", "gputrim.cli", "slurm", "uninstall", check=False)
    finally:
        ready.conf.write_text(original)

    assert "scontrol reconfigure" in done.stderr
    assert (ready.conf.parent / "gputrim/epilog").exists()


def submit_process(cluster):
    return cluster.run(
        "pgrep", "-f", "submit.process", "-P", cluster.pid("service"), check=False
    ).stdout.split()


def test_a_killed_submit_process_is_replaced(ready):
    (pid,) = submit_process(ready)
    ready.run("kill", "-KILL", pid)

    wait_for("another submit process", lambda: set(submit_process(ready)) - {pid}, every_s=0.3)
    wait_until_trimmed(ready, "--gres=gpu:1", "light.sh")


def test_with_the_service_hung_or_dead_jobs_pass_unchanged_after_one_timeout(ready):
    (pid,) = submit_process(ready)
    ready.signal("service", Signals.SIGSTOP)
    ready.run("kill", "-STOP", pid)
    burst = "for i in 1 2 3; do sbatch -H --gres=gpu:1 light.sh; done"
    ready.run("sh", "-c", burst, user="alice")
    assert ready.log("slurmctld").read_text().count("no answer in time") == 1

    ready.stop("service", Signals.SIGKILL)
    ready.run("kill", "-CONT", pid)
    wait_for("it to follow", lambda: ready.run("kill", "-0", pid, check=False).returncode)
    ready.run("sh", "-c", burst, user="alice")

    rows = ready.queue("tres-per-node", "admin_comment")
    assert [(r["tres-per-node"], read_marker(r["admin_comment"])) for r in rows] == [
        ("gres/gpu:1", None)
    ] * 6
