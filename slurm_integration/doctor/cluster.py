"""Whether the cluster can be measured, and can rerun a job."""

from collections.abc import Iterator
from pathlib import Path

from gputrim.common.findings import Finding, Verdict
from gputrim.slurm_integration import readiness
from gputrim.slurm_integration.commands import TRIMS_FROM
from gputrim.slurm_integration.conf_file import read_settings
from gputrim.slurm_integration.formats import expand_hosts
from gputrim.slurm_integration.rules import Defaults, Rules

_LEAST_JOB_AGE_S = 60


def check_cluster(rules: Rules) -> Iterator[Finding]:
    release = f"Slurm {rules.settings['SLURM_VERSION']}"
    if rules.version < TRIMS_FROM:
        yield Finding("version", Verdict.WARN, f"{release} is advised on; trimming needs 24.11")
    else:
        yield Finding("version", Verdict.OK, release)

    def unless(
        fine: bool, check: str, verdict: Verdict, message: str, *lines: str
    ) -> list[Finding]:
        return [] if fine else [Finding(check, verdict, message, lines)]

    setting = rules.settings.get
    yield from unless(
        readiness.has_accounting(rules),
        "accounting",
        Verdict.FAIL,
        "without slurmdbd, gputrim cannot learn how a job ended, and trims nothing",
        *("# slurm.conf", "AccountingStorageType=accounting_storage/slurmdbd"),
    )
    yield from unless(
        "gres/gpu" in rules.listed("AccountingStorageTRES"),
        "accounting",
        Verdict.FAIL,
        "accounting does not count GPUs, so ended jobs seem to have had none",
        *("# slurm.conf, added to what it lists", "AccountingStorageTRES=gres/gpu"),
    )
    yield from unless(
        setting("SelectType", "").endswith("cons_tres"),
        "selection",
        Verdict.FAIL,
        "only select/cons_tres can place jobs on single GPUs and on shards",
        *("# slurm.conf", "SelectType=select/cons_tres"),
    )
    yield from unless(
        setting("JobRequeue") != "0",
        "reruns",
        Verdict.WARN,
        "only jobs submitted with --requeue can be rerun, so only they are trimmed",
        *("# slurm.conf", "JobRequeue=1"),
    )
    timeout = readiness.short_epilog_timeout(rules)
    yield from unless(
        timeout is None,
        "reruns",
        Verdict.FAIL,
        "Slurm might stop the epilog while it reruns a job, so nothing is trimmed",
        *("# slurm.conf", f"{timeout}={readiness.LEAST_EPILOG_TIMEOUT_S}"),
    )
    yield from unless(
        not rules.federated,
        "reruns",
        Verdict.WARN,
        "a job may move to another cluster of the federation, so nothing is trimmed",
    )
    others = [name for name in rules.listed("JobSubmitPlugins") if not name.endswith("lua")]
    yield from unless(
        not readiness.plugins_after_lua(rules),
        "plugins",
        Verdict.FAIL,
        "a submit plugin that runs after lua might refuse a trimmed job, so nothing is trimmed",
        *("# slurm.conf", f"JobSubmitPlugins={','.join([*others, 'lua'])}"),
    )
    age_s = int(setting("MinJobAge", "0").split()[0])
    yield from unless(
        not 0 < age_s < _LEAST_JOB_AGE_S,
        "reruns",
        Verdict.WARN,
        f"the controller forgets a job {age_s} s after it ends, and cannot requeue it then",
        *("# slurm.conf", "MinJobAge=300"),
    )
    yield from unless(
        setting("PriorityType", "").endswith("multifactor"),
        "priority",
        Verdict.WARN,
        "without multifactor priority there is no fair share, and no boost for short jobs",
        *("# slurm.conf", "PriorityType=priority/multifactor"),
    )
    with_gpus = {name for hardware in rules.hardware for name in hardware.partitions}
    for name in sorted(with_gpus & rules.partitions.keys()):
        defaults = rules.partitions[name].defaults
        yield from unless(
            defaults != Defaults(cpus_per_gpu=defaults.cpus_per_gpu)
            or not readiness.tracks_memory(rules),
            "memory",
            Verdict.WARN,
            f"in partition {name}, a job without --mem takes a whole node's and is never shared",
            *(f"# slurm.conf, on the line of PartitionName={name}", "DefMemPerCPU=4000"),
        )


def check_device_files(gres_conf: Path) -> Iterator[Finding]:
    """Those that exist on this host."""
    if not gres_conf.exists():
        return
    names = {
        name for files in read_settings(gres_conf).get("file", []) for name in expand_hosts(files)
    }
    for name in sorted(names):
        if Path(name).exists() and not Path(name).is_char_device():
            message = f"{name} is no character device, so jobs get no CUDA_VISIBLE_DEVICES"
            fix = [f"# {gres_conf}: name the card's device", "File=/dev/nvidia0"]
            yield Finding("devices", Verdict.FAIL, message, fix)


def check_isolation(rules: Rules, cgroup_conf: Path) -> Iterator[Finding]:
    settings = read_settings(cgroup_conf) if cgroup_conf.exists() else {}
    constrained = settings.get("constraindevices", ["no"])[-1].lower() in ("yes", "true", "1")
    if not constrained or "cgroup" not in rules.settings.get("TaskPlugin", ""):
        fix = ["# slurm.conf", "ProctrackType=proctrack/cgroup", "TaskPlugin=task/cgroup"]
        fix += ["# cgroup.conf", "ConstrainDevices=yes"]
        yield Finding("isolation", Verdict.WARN, "a job can use GPUs that it was not given", fix)
