"""What held a job's GPUs back. Rules are tried in order, and the first that fits answers.

The thresholds follow from what the counters mean. They have not been fitted to real cards.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from gputrim.common.records.jobs import Kind
from gputrim.common.records.runs import Origin, Run
from gputrim.common.report.phases import Phase
from gputrim.common.report.signals import Signals
from gputrim.common.units import format_duration

KEPT_BUSY = 0.7  # from here on the kernels themselves are the limit, not the gaps between them
_THIN_KERNELS = 0.35  # SM activity while a kernel runs
_FULL_KERNELS = 0.6
_LITTLE_MEMORY_WORK = 0.12  # the same test for a card that has no SM counters
_EXCHANGE_MIB_S = 500  # for each card
_READING_MIB_S = 20


class Bottleneck(StrEnum):
    INPUT = "starved by input"
    LAUNCH = "launch-bound"
    MEMORY = "memory-bound"
    COMPUTE = "compute-bound"
    COMMUNICATION = "communication-bound"
    THROTTLED = "throttled"
    IDLE = "idle"
    HUNG = "hung"
    UNKNOWN = "cannot tell"


@dataclass(frozen=True, slots=True)
class Diagnosis:
    bottleneck: Bottleneck
    reason: str
    evidence: Mapping[str, float]  # means while it worked, on the cards that it used


Verdict = tuple[Bottleneck, str]

_EVIDENCE = {
    "busy": "GPU busy {:.0%}",
    "sm_activity": "SM activity {:.0%}",
    "sm_occupancy": "occupancy {:.0%}",
    "tensor_activity": "tensor cores {:.0%}",
    "memory_bandwidth": "memory bandwidth {:.0%}",
    "memory_busy": "memory busy {:.0%}",
    "power_share": "power {:.0%} of limit",
    "throttled": "throttled {:.0%}",
    "pcie_mib_s": "PCIe {:,.0f} MiB/s",
    "nvlink_mib_s": "NVLink {:,.0f} MiB/s",
    "cpu_cores": "{:.1f} CPU cores",
    "io_mib_s": "I/O {:,.0f} MiB/s",
    "network_mib_s": "node network {:,.0f} MiB/s",
}


def evidence_phrases(diagnosis: Diagnosis) -> list[str]:
    return [_EVIDENCE[name].format(value) for name, value in diagnosis.evidence.items()]


def serves_requests(run: Run) -> bool:
    usage = run.usage
    return run.job.kind is Kind.SERVICE or bool(
        usage and (usage.serves_requests or "requests" in usage.work)
    )


def diagnose(run: Run, signals: Signals) -> Diagnosis:
    verdict = _unmeasured(run, signals) or _stopped(run, signals) or _throttled(signals)
    if verdict is None:
        kept_busy = signals.means["busy"] >= KEPT_BUSY
        verdict = _kernels(signals) if kept_busy else _gaps(run, signals)
    evidence = {name: round(value, 3) for name, value in signals.means.items()}
    return Diagnosis(*verdict, evidence)


def _unmeasured(run: Run, signals: Signals) -> Verdict | None:
    if signals.is_enough:
        return None
    if run.job.started_at is None:
        reason = "It has not started."
    elif run.usage is None:
        reason = "No agent has measured it."
    elif run.usage.origin is Origin.SACCT:
        reason = "Slurm's accounting holds only peaks, which do not show how busy a GPU was."
    elif signals.too_short:
        reason = "It has too few samples to judge."
    elif signals.coverage:
        reason = f"GPU activity was measured for only {signals.coverage:.0%} of the run."
    else:
        reason = "Its GPUs reported no activity counter, as is usual for a MIG slice."
    return Bottleneck.UNKNOWN, reason


def _stopped(run: Run, signals: Signals) -> Verdict | None:
    measured = [phase for phase in signals.phases if phase is not Phase.NOT_MEASURED]
    if signals.share(Phase.HUNG) >= 0.25 or Phase.HUNG in measured[-2:]:
        return Bottleneck.HUNG, (
            f"For {format_duration(signals.seconds[Phase.HUNG])} the GPUs read busy at near-idle "
            "power and moved no data, as when a collective waits for a rank that has died."
        )
    if "busy" not in signals.means:
        if signals.used_gpus:
            return Bottleneck.IDLE, "It touched a GPU, but never kept one working."
        so_far = " so far" if run.job.ended_at is None else ""
        return Bottleneck.IDLE, f"No kernel ran on any GPU that was measured{so_far}."
    if (quiet := signals.share(Phase.STARTING, Phase.IDLE)) >= 0.5:
        waiting = ", waiting for requests" if serves_requests(run) else ""
        return Bottleneck.IDLE, f"Its GPUs did nothing for {quiet:.0%} of the run{waiting}."
    return None


def _throttled(signals: Signals) -> Verdict | None:
    throttled = signals.means.get("throttled", 0)
    if throttled < 0.25 or signals.means["busy"] < KEPT_BUSY:
        return None
    return Bottleneck.THROTTLED, f"The GPUs' clocks were held down {throttled:.0%} of the time."


def _kernels(signals: Signals) -> Verdict:
    means = signals.means
    thin = _thin_kernels(means)
    if thin and (exchange := _exchange_mib_s(signals)) >= _EXCHANGE_MIB_S:
        return Bottleneck.COMMUNICATION, (
            f"Kernels ran but computed little, while each GPU exchanged {exchange:,.0f} MiB/s."
        )
    bandwidth, tensor = means.get("memory_bandwidth"), means.get("tensor_activity", 0)
    if bandwidth is not None and bandwidth >= max(0.5, tensor):
        return Bottleneck.MEMORY, f"Kernels ran at {bandwidth:.0%} of the card's memory bandwidth."
    if bandwidth is None and (memory_busy := means.get("memory_busy", 0)) >= 0.75:
        return Bottleneck.MEMORY, f"GPU memory was read or written {memory_busy:.0%} of the time."
    if thin:
        return (
            Bottleneck.LAUNCH,
            "Kernels ran nearly all the time, but each filled little of the GPU.",
        )
    sm_activity = means.get("sm_activity")
    if sm_activity is not None and sm_activity >= _FULL_KERNELS * means["busy"]:
        return Bottleneck.COMPUTE, "Kernels filled the GPU, with memory bandwidth to spare."
    if sm_activity is None and "memory_busy" in means and means.get("power_share", 0) >= 0.7:
        return (
            Bottleneck.COMPUTE,
            "The GPU drew close to its full power, with memory time to spare.",
        )
    lacking = "no one limit stands out" if sm_activity else "it has no SM counters to say why"
    return Bottleneck.UNKNOWN, f"The GPU was kept {means['busy']:.0%} busy, and {lacking}."


def _gaps(run: Run, signals: Signals) -> Verdict:
    means, gpus = signals.means, max(signals.used_gpus, 1)
    waited = f"The GPU waited {1 - means['busy']:.0%} of the time"
    if serves_requests(run):
        return Bottleneck.INPUT, f"{waited}: too few requests arrive to fill it."
    cores, cpus = means.get("cpu_cores", 0), run.job.held.cpus
    io_mib_s = means.get("io_mib_s", 0)
    thin = _thin_kernels(means)
    one_thread = 0.7 <= cores / gpus < 1.5
    if one_thread and thin and io_mib_s / gpus < _READING_MIB_S:
        return Bottleneck.LAUNCH, f"{waited}, while one busy core fed it small kernels."
    if cpus and cores >= 0.85 * cpus and not (one_thread and thin is None):
        return Bottleneck.INPUT, f"{waited}, while {cores:.1f} of its {cpus:g} CPUs were busy."
    if io_mib_s / gpus >= _READING_MIB_S:
        return Bottleneck.INPUT, f"{waited}, while the job moved {io_mib_s:,.0f} MiB/s of data."
    if cores / gpus >= 1.5 or (one_thread and thin is False):
        return Bottleneck.INPUT, f"{waited}, while {cores:.1f} CPU cores prepared its work."
    if gpus > 1 and (exchange := _exchange_mib_s(signals)) >= _EXCHANGE_MIB_S:
        return Bottleneck.COMMUNICATION, f"{waited}, while each exchanged {exchange:,.0f} MiB/s."
    if one_thread:
        return Bottleneck.UNKNOWN, (
            f"{waited} for one busy core, which may be loading data or launching small kernels."
        )
    seen = "its CPUs and I/O do not explain why" if "cpu_cores" in means else "nothing shows why"
    return Bottleneck.UNKNOWN, f"{waited}, and {seen}."


def _thin_kernels(means: Mapping[str, float]) -> bool | None:
    """Whether a running kernel leaves most of the card unused. None without counters."""
    if "sm_activity" in means:
        return means["sm_activity"] < _THIN_KERNELS * means["busy"]
    if "memory_busy" in means:
        cool = means.get("power_share", 0) < 0.5
        return cool and means["memory_busy"] < _LITTLE_MEMORY_WORK * means["busy"]
    return None


def _exchange_mib_s(signals: Signals) -> float:
    if signals.used_gpus < 2:
        return 0.0
    means = signals.means
    on_node = means.get("nvlink_mib_s", 0) + means.get("pcie_mib_s", 0)
    return on_node or means.get("network_mib_s", 0) / signals.used_gpus
