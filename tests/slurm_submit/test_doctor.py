import pytest

from gputrim.common.findings import Verdict
from gputrim.slurm_integration.doctor.cluster import (
    check_cluster,
    check_device_files,
    check_isolation,
)
from gputrim.slurm_integration.doctor.sharing import Cards, check_sharing
from support.submissions import limits, rules

OK, WARN, FAIL = Verdict


def troubles(site, quota=None):
    cards = Cards({"n1": [81559]}, ",".join)
    findings = [*check_cluster(site), *check_sharing(site, quota or limits(), cards)]
    return [finding for finding in findings if finding.verdict is not OK]


def test_a_sound_site_has_nothing_to_fix():
    assert troubles(rules()) == []


@pytest.mark.parametrize(
    ("site", "verdict", "line"),
    [
        (rules(GresTypes="gpu,shard,mps"), FAIL, "GresTypes=gpu,mps,shard"),
        (rules(["Gres=gpu:a100:2,shard:160"]), FAIL, "Gres=gpu:a100:2,shard:a100:160"),
        (rules(["Gres=gpu:a100:2,shard:a100:16"]), FAIL, "NodeName=n1 Name=shard Count=160"),
        (rules(["Gres=gpu:a100:2"]), WARN, "NodeName=n1 Name=shard Count=160"),
        (rules(["Gres=gpu:2"], GresTypes="gpu"), WARN, "GresTypes=gpu,shard"),
        (rules(EpilogTimeout="30 sec", PrologEpilogTimeout="65534"), FAIL, "EpilogTimeout=60"),
        (rules(JobSubmitPlugins="lua,throttle"), FAIL, "JobSubmitPlugins=throttle,lua"),
        (rules(SLURM_VERSION="22.05.8"), FAIL, "remove the shards"),
        (
            rules(SelectTypeParameters="CR_CORE,MULTIPLE_SHARING_GRES_PJ"),
            FAIL,
            "Parameters=CR_CORE",
        ),
        (rules(SelectTypeParameters="CR_CORE,LL_SHARED_GRES"), WARN, "Parameters=CR_CORE"),
        (rules(AccountingStorageTRES="cpu,gres/gpu"), FAIL, "TRES=gres/gpu,gres/shard"),
        (
            rules(partition={"TRESBillingWeights": "CPU=1,Mem=0.25G,GRES/gpu=100"}),
            FAIL,
            'TRESBillingWeights="CPU=1,Mem=0.25G,GRES/gpu=100,GRES/shard=1.25"',
        ),
        (rules(partition={"TRESBillingWeights": ""}), WARN, '"CPU=1,GRES/gpu=80,GRES/shard=1"'),
        (rules(JobRequeue="0"), WARN, "JobRequeue=1"),
        (rules(MinJobAge="2 sec"), WARN, "MinJobAge=300"),
        (rules(DefMemPerCPU="UNLIMITED"), WARN, "DefMemPerCPU="),
        (rules(SelectType="select/linear"), FAIL, "select/cons_tres"),
        (rules(AccountingStorageType="(null)"), FAIL, "slurmdbd"),
    ],
)
def test_each_misconfiguration_comes_with_its_line(site, verdict, line):
    fixes = [fix for finding in troubles(site) if finding.verdict is verdict for fix in finding.fix]

    assert any(line in fix for fix in fixes), fixes


def test_a_gpu_quota_is_moved_to_billing_and_a_ban_extended_to_shards():
    quota = limits(account={"GrpTRES": "cpu=9,gres/gpu=2"}, qos={"MaxTRES": "gres/gpu=0"})

    (finding,) = troubles(rules(), quota)

    assert finding.fix[1:] == [
        "sacctmgr modify account where name=physics set GrpTRES=gres/gpu=-1,billing=160",
        "sacctmgr modify qos where name=normal set MaxTRES=gres/shard=0",
    ]


def test_billing_and_quotas_are_shown_before_shards_are_declared():
    site = rules(["Gres=gpu:a100:2"], partition={"TRESBillingWeights": "GRES/gpu=80"})

    found = troubles(site, limits(user={"GrpTRES": "gres/gpu=1"}))

    assert {f.check: f.verdict for f in found} == {"shards": WARN, "billing": WARN, "quotas": WARN}


def test_devices_should_be_constrained(tmp_path):
    conf = tmp_path / "cgroup.conf"
    assert [finding.verdict for finding in check_isolation(rules(), conf)] == [WARN]

    conf.write_text("constraindevices = YES  # since the upgrade\n")

    assert list(check_isolation(rules(), conf)) == []


def test_a_gpu_must_be_a_character_device(tmp_path):
    (tmp_path / "nvidia0").symlink_to("/dev/null")
    (tmp_path / "nvidia1").touch()
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/nvidia[0-2]  # three\n")

    (finding,) = check_device_files(tmp_path / "gres.conf")

    assert "nvidia1 is no character device" in finding.message
