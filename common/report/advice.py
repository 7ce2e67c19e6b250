"""What to change, most valuable first.

It rests on this one run, so it is only ever advice. Savings are ceilings, and they overlap.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gputrim.common.config.root import Config
from gputrim.common.decide.sharing import share_of_card
from gputrim.common.decide.supply import Pool
from gputrim.common.records.jobs import Kind, Resources, State
from gputrim.common.records.runs import GpuUsage, Run, Usage
from gputrim.common.report.diagnosis import KEPT_BUSY, Bottleneck, Diagnosis, serves_requests
from gputrim.common.report.phases import Phase
from gputrim.common.report.signals import Signals
from gputrim.common.report.text import first_few
from gputrim.common.units import format_duration, format_size

_MEMORY_MARGIN = 1.25
_WORTH_SAYING = 0.1  # of the run
_GIB = 1024
# A bad address or instruction in a kernel, which is nearly always the program's fault.
_PROGRAM_XIDS = frozenset({13, 31, 43})
_CLEANUP_XID = 45  # follows other errors and kills, so it says nothing of its own
_DIED = (State.FAILED, State.OUT_OF_HOST_MEMORY, State.OUT_OF_GPU_MEMORY)


@dataclass(frozen=True, slots=True)
class Advice:
    title: str
    detail: str
    saves_up_to: float | None = None  # of this run's cost, in its currency


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    run: Run
    usage: Usage
    signals: Signals
    diagnosis: Diagnosis
    runtime_s: float
    cost: float
    pools: Sequence[Pool]  # empty when the cluster's make-up is not known
    config: Config

    @property
    def used_cost(self) -> float:
        """Of the cards that did any work."""
        return self.cost * self.signals.used_gpus / max(len(self.usage.gpus), 1)

    def cost_of(self, *phases: Phase) -> float:
        return self.used_cost * self.signals.coverage * self.signals.share(*phases)


@dataclass(frozen=True, slots=True)
class _Step:
    advice: Advice
    changes: dict[str, Any] = field(default_factory=dict)  # fields of Resources


def gpu_name(gpu: GpuUsage, position: int) -> str:
    return f"{gpu.node}:{gpu.gpu_index}" if gpu.node else f"GPU {position}"


def _named(usage: Usage, positions: Sequence[int]) -> str:
    return first_few([gpu_name(usage.gpus[at], at) for at in positions])


def advise(findings: Findings) -> tuple[tuple[Advice, ...], Resources | None]:
    """The advice in order, and the request that follows from all of it, if that differs."""
    steps = [*_faults(findings)]
    if findings.signals.is_enough:
        steps += [*_dead_time(findings), *_tuning(findings), *_gpu_request(findings)]
        steps += _host_request(findings, {name for step in steps for name in step.changes})
    steps.sort(key=lambda step: -(step.advice.saves_up_to or 0))
    asked = findings.run.job.requested
    changes = {name: value for step in reversed(steps) for name, value in step.changes.items()}
    corrected = replace(asked, **changes)
    return tuple(step.advice for step in steps), corrected if corrected != asked else None


def _step(title: str, detail: str, saves: float | None = None, **changes: Any) -> _Step:
    return _Step(Advice(title, detail, saves), changes)


def _faults(found: Findings) -> Iterator[_Step]:
    job = found.run.job
    if job.state is State.OUT_OF_GPU_MEMORY and not job.trimmed:
        yield _step(
            "Need less GPU memory, or ask for a larger GPU",
            "It ran out. Try a smaller batch with gradient accumulation, mixed precision, "
            "activation checkpointing or quantized weights.",
            found.cost,
        )
    logged = [set(gpu.xid_errors) - {_CLEANUP_XID} for gpu in found.usage.gpus]
    if faulty := [at for at, xids in enumerate(logged) if xids - _PROGRAM_XIDS]:
        yield _step(f"Tell your administrator about {_named(found.usage, faulty)}", _logged(logged))
    elif any(logged):
        yield _step(
            "Look for a bad memory access in a kernel",
            f"{_logged(logged)} CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer shows where.",
        )


def _logged(xids: Sequence[set[int]]) -> str:
    return f"The driver logged Xid {', '.join(map(str, sorted(set().union(*xids))))}."


def _dead_time(found: Findings) -> Iterator[_Step]:
    signals, seconds = found.signals, found.signals.seconds
    if seconds[Phase.HUNG]:
        on_slurm = found.config.scheduler != "ray"
        yield _step(
            "Make a hang end the job",
            "Give init_process_group a timeout, "
            f"{'start ranks with srun --kill-on-bad-exit, ' if on_slurm else ''}and set "
            "NCCL_DEBUG=INFO to find the rank that stopped.",
            found.cost_of(Phase.HUNG),
        )
    if not signals.used_gpus:
        return
    if signals.share(Phase.STARTING) >= 2 * _WORTH_SAYING:
        yield _step(
            "Prepare before taking the GPU",
            f"The first kernel ran after {format_duration(seconds[Phase.STARTING])}. Download, "
            "convert and cache data in an earlier step that has no GPU.",
            found.cost_of(Phase.STARTING),
        )
    if signals.share(Phase.IDLE) >= _WORTH_SAYING:
        remedy = "Move evaluation and other CPU work to a step of its own, and exit when done."
        if serves_requests(found.run):
            remedy = "Stop the server when nobody needs it, or scale it to zero."
        elif found.run.job.kind is Kind.INTERACTIVE:
            remedy = "End the session when you step away, and submit long work as a batch job."
        yield _step(
            "Give the GPU back when it is not needed",
            f"After starting, it sat idle for {format_duration(seconds[Phase.IDLE])}. {remedy}",
            found.cost_of(Phase.IDLE),
        )


def _tuning(found: Findings) -> Iterator[_Step]:
    means, bottleneck = found.signals.means, found.diagnosis.bottleneck
    busy = means.get("busy", 0)
    active = found.cost_of(Phase.WORKING, Phase.WAITING)
    gaps, kernels = active * (1 - busy), active * busy
    unfilled = active * (1 - means.get("sm_activity", busy)) or None
    if bottleneck is Bottleneck.INPUT and serves_requests(found.run):
        detail = "Run fewer replicas, or send requests concurrently so that they are batched."
        yield _step("Give each server more requests", detail, gaps)
    elif bottleneck is Bottleneck.INPUT:
        yield _feed(found, gaps)
    elif bottleneck is Bottleneck.LAUNCH:
        yield from _larger_batch(found, unfilled)
        yield _step(
            "Launch fewer, larger kernels",
            'Try torch.compile(model, mode="reduce-overhead"), and keep .item() and .cpu() out of '
            "the loop.",
            unfilled,
        )
    elif bottleneck is Bottleneck.COMMUNICATION:
        yield _step(
            "Exchange less, or use fewer GPUs",
            "Accumulate gradients under no_sync(), send them in bfloat16, and keep the job on as "
            "few nodes as it fits.",
            unfilled,
        )
        yield from _larger_batch(found, unfilled)
    elif bottleneck is Bottleneck.THROTTLED:
        detail = "Cooling or a power cap is holding the clocks down; the job cannot fix that."
        yield _step("Tell your administrator which node this ran on", detail)
    elif bottleneck is Bottleneck.MEMORY and serves_requests(found.run):
        detail = "Every token reads all the weights. FP8 or INT8 weights halve that traffic."
        yield _step("Quantize the model", detail, kernels / 2)
    elif bottleneck is Bottleneck.MEMORY:
        detail = "Fuse kernels with torch.compile, and use bfloat16, or quantize for inference."
        yield _step("Move fewer bytes", detail, kernels / 2)
    elif bottleneck is Bottleneck.UNKNOWN and 0 < busy < KEPT_BUSY:
        detail = "torch.profiler over a few steps shows what the host does between kernels."
        yield _step("Find out what the GPU waits for", detail)
    if means.get("tensor_activity", 1) < 0.03 and means.get("sm_activity", 0) >= 0.4:
        yield _step(
            "Use mixed precision",
            'The tensor cores were unused. Try torch.autocast("cuda", dtype=torch.bfloat16).',
            kernels / 2,
        )


def _feed(found: Findings, gaps: float) -> _Step:
    means, gpus = found.signals.means, found.signals.used_gpus
    cpus, cores = found.run.job.requested.cpus, means.get("cpu_cores", 0)
    # If preparing a batch is the limit, filling the GPU takes cores in proportion.
    most = min((pool.cpus_per_gpu for pool in found.pools if pool.cpus_per_gpu), default=16)
    each = min(max(math.ceil(cores / gpus / means["busy"]), 4), max(int(most), 2))
    detail = f"Use DataLoader(num_workers={each - 1}, pin_memory=True, persistent_workers=True)"
    changes = {}
    if cpus and each * gpus > cpus:
        detail += f" with {each} CPUs for each GPU"
        changes["cpus"] = each * gpus
    if cpus and cores < 0.5 * cpus and means.get("io_mib_s", 0) >= 1:
        detail += ", and copy the data to the node's own disk first"
    return _Step(Advice("Feed the GPU faster", f"{detail}.", gaps), changes)


def _larger_batch(found: Findings, saves: float | None) -> Iterator[_Step]:
    peak_mib, card_mib = found.usage.peak_gpu_memory_mib, _card_mib(found.usage)
    if peak_mib and card_mib and (room := 0.85 * card_mib / peak_mib) >= 2:
        yield _step(
            "Raise the batch size",
            f"It used {format_size(peak_mib)} of {format_size(card_mib)}, so a whole GPU has room "
            f"for {min(int(room), 8)} times the batch.",
            saves,
        )


def _gpu_request(found: Findings) -> Iterator[_Step]:
    job, usage, unused = found.run.job, found.usage, found.signals.unused
    cards = math.ceil(job.held.gpus)
    if job.state in _DIED:
        return  # perhaps before it reached its cards
    if unused and len(unused) >= cards:
        loading = job.ended_at is None and found.runtime_s < found.config.idle.startup_s
        if not loading:
            detail = "If it should use one, check that CUDA is available and the model is on it."
            yield _step("Run it without a GPU", detail, found.cost, gpus=0, gpu_memory_mib=None)
    elif unused:
        nodes = {gpu.node for at, gpu in enumerate(usage.gpus) if at not in unused}
        kept = cards - len(unused)
        yield _step(
            f"Ask for {kept} GPU{'s' * (kept > 1)}, not {cards}",
            f"{_named(usage, unused)} never ran a kernel.",
            found.cost * len(unused) / cards,
            gpus=kept,
            nodes=min(job.requested.nodes, kept if "" in nodes else len(nodes)),
        )
    elif job.state in (State.COMPLETED, State.RUNNING) and not usage.reserves_pool:
        options = [*_share(found), *_smaller_type(found)]
        yield from sorted(options, key=lambda step: step.advice.saves_up_to or 0)[-1:]


def _share(found: Findings) -> Iterator[_Step]:
    job, usage, settings = found.run.job, found.usage, found.config.rightsize
    peak_mib, card_mib, busy = usage.peak_gpu_memory_mib, _card_mib(usage), usage.mean_busy
    can_share = found.config.scheduler == "ray" or any(pool.shareable for pool in found.pools)
    whole = job.held.gpus == 1 and not job.held.is_share
    if not (can_share and whole and peak_mib and card_mib and busy) or serves_requests(found.run):
        return
    busy = max(busy, found.signals.means.get("busy", 0))
    exact = share_of_card(peak_mib * _MEMORY_MARGIN, busy, card_mib, settings)
    part = math.ceil(round(20 * exact, 3)) / 20
    if part <= settings.max_share:
        share_mib = math.ceil(round(part * card_mib / _GIB, 3)) * _GIB
        yield _step(
            f"Ask for {format_size(share_mib)} of a shared GPU",
            f"It peaked at {format_size(peak_mib)} and kept the GPU {busy:.0%} busy.",
            found.cost * (1 - part),
            gpus=part,
            gpu_memory_mib=share_mib,
        )


def _smaller_type(found: Findings) -> Iterator[_Step]:
    held, prices = found.run.job.held, found.config.prices
    peak_mib, busy = found.usage.peak_gpu_memory_mib, found.signals.means.get("busy")
    card_mib = _card_mib(found.usage)
    if not (peak_mib and card_mib and busy) or held.is_share or busy >= KEPT_BUSY:
        return
    need_mib, price = peak_mib * _MEMORY_MARGIN + _GIB, prices.per_hour(held.gpu_type)
    fitting = [
        (prices.per_hour(pool.gpu_type), pool.card_mib, pool.gpu_type)
        for pool in found.pools
        if pool.gpu_type and pool.card_mib and need_mib <= pool.card_mib
    ]
    if fitting and (best := min(fitting))[:2] < (price, card_mib) and best[2] != held.gpu_type:
        yield _step(
            f"Ask for a smaller GPU: {best[2]}",
            f"It peaked at {format_size(peak_mib)}, and that card has {format_size(best[1])}.",
            found.cost * (1 - best[0] / price) if best[0] < price else None,
            gpu_type=best[2],
        )


def _host_request(found: Findings, changed: set[str]) -> Iterator[_Step]:
    """These cost no GPU time, but they keep a job waiting and strand the cards beside it."""
    job, usage = found.run.job, found.usage
    asked, peak_mib = job.requested, usage.peak_host_memory_mib
    if job.state is not State.COMPLETED:
        return
    starved = found.diagnosis.bottleneck is Bottleneck.INPUT  # more workers will take more
    cores = max(usage.mean_cpu_cores or 0, found.signals.means.get("cpu_cores", 0))
    if cores and asked.cpus and not starved and "cpus" not in changed:
        cpus = max(math.ceil(2 * cores), 2 * found.signals.used_gpus)
        if cpus <= asked.cpus / 2:
            detail = f"It kept {cores:.1f} of {asked.cpus:g} busy."
            yield _step("Ask for fewer CPUs", detail, cpus=cpus)
    if found.config.scheduler == "ray":
        return
    if peak_mib and asked.host_memory_mib and not starved:
        # The peak is a sum over nodes, and all of it may have been on one of them.
        need_mib = math.ceil(1.5 * peak_mib / _GIB + 1) * _GIB * asked.nodes
        if need_mib <= asked.host_memory_mib / 2:
            detail = (
                f"It peaked at {format_size(peak_mib)} of {format_size(asked.host_memory_mib)}."
            )
            yield _step("Ask for less host memory", detail, host_memory_mib=need_mib)
    limit_s = math.ceil(2 * found.runtime_s / 1800) * 1800
    if asked.time_limit_s and limit_s <= asked.time_limit_s / 2:
        detail = (
            f"It took {format_duration(found.runtime_s)} of {format_duration(asked.time_limit_s)}. "
            "Shorter limits start sooner."
        )
        yield _step("Ask for less time", detail, time_limit_s=limit_s)


def _card_mib(usage: Usage) -> int | None:
    return min((gpu.memory_total_mib for gpu in usage.gpus if gpu.memory_total_mib), default=None)
