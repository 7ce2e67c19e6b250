import pytest

from gputrim.common.records.codec import encode
from gputrim.common.records.forecasts import Basis, Estimate
from gputrim.slurm_integration.marker import Stage, read_marker
from support.records import T0
from support.submissions import A100, answer, desk, fields, forecast, limits, view

SMALL = "Gres=gpu:a100:4,shard:a100:160 AvailableFeatures=gpu40,ib"
BARE = "Gres=gpu:a100:4 AvailableFeatures=old"


def is_left(result):
    return result.edits.keys() <= {"marker", "notice"} and "trimmed" not in result.edits["marker"]


def test_a_light_job_gets_shards_the_promise_of_a_longer_limit_and_one_line():
    edits = answer(tres_per_node="gres/scratch:20,gres/gpu:a100:1").edits

    assert edits["tres_per_node"] == "gres/shard:a100:8,gres/scratch:20"
    assert "time_limit" not in edits  # it might not fit a deadline, which Lua cannot see
    marker = read_marker(edits["marker"])
    assert marker.asked == "gpu:a100:1,scratch:20"
    assert (marker.time_limit_min, marker.longer_limit_min) == (60, 75)
    assert marker.trims(edits["tres_per_node"])
    assert "asked for 1 a100 GPU, given 8 GiB" in edits["notice"]
    assert "#GPUTRIM off" in edits["notice"]


@pytest.mark.parametrize(
    ("named", "gpus", "gpu_type"),
    [
        ({"tres_per_node": "gres:gpu"}, 1, None),
        ({"tres_per_node": "gres:gpu:a100:2", "min_nodes": 3}, 6, "a100"),
        ({"tres_per_node": "gres/gpu:a100"}, 1, "a100"),
        ({"tres_per_node": "gres/gpu:1", "req_nodes": "n[1-2]"}, 2, None),
        ({"tres_per_node": "gres/gpu:3090:2"}, 2, "3090"),
        ({"tres_per_node": "gres/gpu:1g.10gb:1"}, 1, "1g.10gb"),
        ({"tres_per_job": "gres:gpu:4", "min_nodes": 2}, 4, None),
        ({"tres_per_task": "gres:gpu:a100:1", "num_tasks": 3}, 3, "a100"),
        (
            {"tres_per_task": "cpu=2,gres/gpu:a100=1", "min_nodes": 2, "ntasks_per_node": 4},
            8,
            "a100",
        ),
        ({"tres_per_socket": "gres/gpu:1", "sockets_per_node": 2}, 2, None),
        ({"tres_per_node": "gres/shard:20"}, 0.25, None),
    ],
)
def test_reads_the_spellings_of_every_release(named, gpus, gpu_type):
    asked = answer(**{"tres_per_node": None} | named).decision.job.requested

    assert (asked.gpus, asked.gpu_type) == (gpus, gpu_type)


def test_a_request_for_no_gpus_is_none_of_our_business():
    result = answer(tres_per_node="gres/gpu_mem:4", tres_per_task="gres/gpu=0")

    assert (result.edits, result.decision) == ({}, None)


@pytest.mark.parametrize(
    ("site", "named", "reason"),
    [
        (view(settings={"SLURM_VERSION": "23.11.4"}), {}, "older than 24.11"),
        (view(settings={"Epilog[0]": "/etc/slurm/epilog.sh"}), {}, "not set up to rerun"),
        (view(settings={"JobRequeue": "0"}), {}, "not requeueable"),
        (view(settings={"GresTypes": "gpu,shard,mps"}), {}, "would see no GPU"),
        (view(settings={"DefMemPerCPU": "UNLIMITED"}), {}, "set --mem"),
        (view(partition={"OverSubscribe": "EXCLUSIVE"}), {}, "whole node"),
        (
            view(partition={"TRESBillingWeights": "GRES/gpu:a100=90,GRES/shard=1"}),
            {},
            "billed less",
        ),
        (view(quota=limits(account={"GrpTRES": "gres/gpu=2"})), {}, "GPU quota"),
        (view(quota=limits(user={"GrpTRESMins": "gres/gpu=2,billing=999"})), {}, "GPU quota"),
        (view(quota=limits(qos={"MaxTRESPU": "gres/gpu:a100=1"})), {}, "GPU quota"),
        (view(quota=limits(qos={"MinTRES": "gres/gpu=1"})), {}, "requires a whole GPU"),
        (view(quota=limits(qos={"MaxTRES": "gres/shard=4"})), {}, "that many shards"),
        (view(quota=limits(qos={"MaxWall": "01:00:00"})), {"time_limit": 55}, "does not fit"),
        (view(quota=limits(user={"MaxTRESMins": "cpu=60"})), {}, "MaxTRESMins"),
        (view(rerunning_users=frozenset({"alice"})), {}, "being rerun"),
        (view(can_store=False), {}, "cannot write"),
        (view(nodes=(A100, BARE)), {"features": "old"}, "not set up for sharing"),
        (view(nodes=(A100, BARE)), {"req_nodes": "n2"}, "not set up for sharing"),
        (view(nodes=(A100, BARE)), {"exc_nodes": "n[1,7]"}, "not set up for sharing"),
        (view(), {"features": "[a*1&b*1]"}, "cannot tell which nodes"),
        (
            view(nodes=("Gres=gpu:a100:4,shard:320",)),
            {"tres_per_node": "gres/gpu:a100:1"},
            "not set up",
        ),
        (view(), {"script": None}, "interactive"),
        (view(), {"reservation": "course"}, "reservation"),
        (view(), {"tres_per_job": "gres/gpu:1"}, "more than one way"),
        (view(), {"min_nodes": 1, "max_nodes": 2}, "several nodes"),
        (view(), {"cpus_per_tres": "gres/gpu:3", "num_tasks": 2, "max_nodes": 1}, "kept exactly"),
        (view(), {"cpus_per_tres": "gres/gpu:3", "ntasks_per_socket": 1}, "kept exactly"),
        (view(), {"num_tasks": 2, "max_nodes": 1, "min_cpus": 1}, "overcommits"),
        (view(partition={"Exclusive": "NODE"}), {}, "whole node"),
        (view(partition={"MinNodes": "2"}), {}, "several nodes"),
        (view(settings={"PrologEpilogTimeout": "30"}), {}, "not set up to rerun"),
        (view(settings={"JobSubmitPlugins": "lua,partition"}), {}, "another submit plugin"),
        (view(quota=limits(qos={"MinTRES": "billing=80"})), {}, "billed less"),
        (view(quota=limits(qos={"MaxTRESPU": "gres/gpu=1"})), {"qos": "a,normal"}, "GPU quota"),
        (view(nodes=(A100, BARE)), {"tres_per_node": "gres/gpu:1,gres/nvme:1"}, "not set up"),
        (view(nodes=(A100, BARE)), {"pn_min_tmp_disk": 900000}, "not set up"),
        (view(), {"script": "#SBATCH --deadline=now+2hours"}, "deadline"),
        (view(), {"script": "ray start --head"}, "Ray cluster"),
    ],
)
def test_an_obstacle_turns_a_trim_into_advice(site, named, reason):
    result = answer(site, **named)

    assert is_left(result)
    assert reason in result.edits["notice"]


@pytest.mark.parametrize(
    "site",
    [
        view(quota=limits(account={"GrpTRES": "billing=160,gres/gpu=2,mem=500G"})),
        view(quota=limits(user={"MaxTRES": "gres/gpu=2"})),
        view(partition={"DefaultTime": "NONE"}),
        view(partition={"TRESBillingWeights": ""}),
    ],
)
def test_limits_that_shards_respect_are_no_obstacle(site):
    assert answer(site).edits["tres_per_node"] == "gres/shard:8"


def test_a_share_must_fit_a_card_that_its_constraint_allows():
    site = view(nodes=(A100, SMALL), partition={"TRESBillingWeights": ""})
    stated = "#GPUTRIM gpu-memory=50G"

    assert answer(site, script=stated).edits["tres_per_node"] == "gres/shard:51"
    assert is_left(answer(site, script=stated, features="gpu40&ib"))


def test_at_most_23_jobs_of_2000_mib_fit_on_46068():
    site = view(
        nodes=("Gres=gpu:l40s:1,shard:l40s:45",),
        partition={"TRESBillingWeights": ""},
        card_mib={"n1": 46068},
    )

    edits = answer(site, forecast(1000, busy=0.01), script="#GPUTRIM gpu-memory=2000M").edits

    assert edits["tres_per_node"] == "gres/shard:2"  # so 22 fit


def test_memory_that_a_framework_reserves_is_not_sized_from():
    measured = answer(known=forecast(reserves_pool=True))
    named = answer(script="#GPUTRIM gpu-memory=6G\nvllm serve tiny-model")

    assert is_left(measured)
    assert "reserves GPU memory" in measured.decision.reason
    assert is_left(named)
    assert "vLLM" in named.edits["notice"]


def test_fewer_gpus_keep_the_cpus_and_memory_of_all_of_them():
    one_used = forecast(70_000, gpus_used=Estimate(1, 1, 3, Basis.OWN_RUNS))
    site = view(partition={"JobDefaults": "DefCpuPerGPU=8,DefMemPerGPU=16000"})

    edits = answer(site, one_used, tres_per_node=None, tres_per_job="gres/gpu:4").edits

    assert (edits["tres_per_node"], edits["tres_per_job"]) == ("gres/gpu:1", "")
    assert (edits["pn_min_cpus"], edits["min_mem_per_node"]) == ("32", "64000")
    assert read_marker(edits["marker"]).asked == "gpu:4"


def test_a_cheaper_profile_is_chosen_only_where_nothing_ties_the_job_to_a_type():
    nodes = (BARE, "Gres=gpu:1g.10gb:7")
    sizes = {"n1": 81920, "n2": 9728}
    site, light = view(nodes, card_mib=sizes), forecast(busy=0.05)
    typed_quota = view(nodes, quota=limits(user={"GrpTRES": "gres/gpu:a100=1"}), card_mib=sizes)

    assert answer(site, light).edits["tres_per_node"] == "gres/gpu:1g.10gb:1"
    assert is_left(answer(site, light, tres_per_node="gres/gpu:a100:1"))
    assert is_left(answer(site, light, features="old"))
    assert is_left(answer(typed_quota, light))
    assert is_left(answer(site, light, tres_per_node="gres/gpu:1,gres/nvme:1"))


def test_a_job_that_is_left_may_still_hear_that_its_limit_is_long():
    short = forecast(70_000, runtime_s=Estimate(600, 700, 12, Basis.OWN_RUNS))

    assert "--time=30 would do" in answer(known=short, time_limit=600).edits["notice"]
    assert "notice" not in answer(known=short, time_limit=600, script="#GPUTRIM off").edits


def test_advise_only_speaks_and_observe_is_silent():
    advised, observed = answer(mode="advise"), answer(mode="observe")

    assert is_left(advised)
    assert "would do" in advised.edits["notice"]
    assert observed.edits.keys() == {"marker"}
    assert observed.decision.job.workload == advised.decision.job.workload


def test_opting_out_and_a_mistyped_directive_both_leave_the_job_for_good():
    off, typo = answer(script="#GPUTRIM off"), answer(script="#GPUTRIM of")

    assert off.edits.keys() == {"marker"}
    assert "'of' is not" in typo.edits["notice"]
    for result in (off, typo):
        marker = read_marker(result.edits["marker"])
        assert (marker.stage, marker.asked) == (Stage.SEEN, None)


def test_a_burst_or_an_array_is_contention_before_the_service_has_seen_it():
    def trimmed(at_desk, **named):
        return not is_left(at_desk.answer(fields(**named), view(), T0 + 1))

    scarce_only = desk(only_when_contended=True)

    assert [trimmed(scarce_only) for _ in range(5)] == [False, False, False, True, True]
    assert trimmed(desk(only_when_contended=True), array_inx="0-98:2")
    assert not trimmed(desk(only_when_contended=True), array_inx="0-99%2")


def test_jobs_of_one_form_are_still_judged_one_by_one():
    same_desk, site = desk(), view()

    def submit(program, at=site):
        return same_desk.answer(
            fields(script="python -m $1", **{"argv 0": "a", "argv 1": program}), at, T0
        )

    first, second = submit("train"), submit("train")

    assert read_marker(first.edits["marker"]).ticket == first.decision.job.ticket
    assert first.edits["marker"] != second.edits["marker"]
    assert is_left(submit("vllm"))
    assert is_left(submit("train", view(quota=limits(user={"GrpTRES": "gres/gpu=1"}))))


def test_a_workload_is_what_it_runs_and_on_how_much_and_nothing_of_it_is_kept():
    def job(**named):
        script = "python train.py --batch $BATCH --token hunter2 --seed $1"
        usual = {"script": script, "env BATCH": 32, "argv 0": "a.sh", "argv 1": 7}
        return answer(**usual | named).decision

    def key(**named):
        return job(**named).job.workload.key

    assert key() == key(**{"argv 0": "b.sh", "argv 1": 8}) == key(time_limit=5)
    assert (
        len({key(), key(**{"env BATCH": 64}), key(tres_per_node="gres/gpu:2"), key(work_dir="/b")})
        == 4
    )
    assert key(script="a $SLURM_JOB_ID") == key(script="a $SLURM_JOB_ID", **{"env SLURM_JOB_ID": 5})
    assert "hunter2" not in encode(job())
