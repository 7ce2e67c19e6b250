"""An estimate, for a terminal and as JSON."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType

from gputrim.common.config.root import Config
from gputrim.common.estimate.memory import Fit
from gputrim.common.estimate.probe.protocol import Gap
from gputrim.common.estimate.sizing import Estimate, Option
from gputrim.common.report.terminal import line, table
from gputrim.common.units import format_size

_UNSEEN = {Gap.EVALUATION, Gap.LONGEST_BATCH, Gap.UNREAD_LOADER}


def as_json(estimate: Estimate, config: Config) -> dict[str, Any]:
    trace, cheapest = estimate.trace, estimate.cheapest
    return {
        **_option_json(estimate, estimate.headline),
        "basis": "predicted",
        "request": request(estimate, config),
        "cheapest_gpu_type": cheapest.gpu_type if cheapest else None,
        "currency": config.prices.currency,
        "no_bound_because": [gap.value for gap in estimate.gaps],
        "batch_size": trace.batch_size,
        "steps_followed": trace.steps,
        "program_ended": trace.ended,
        "torch_version": trace.torch_version,
        "notes": list(_notes(estimate)),
        "gpu_types": [_option_json(estimate, option) for option in estimate.options],
        "gpu_types_left_out": estimate.left_out,
    }


def request(estimate: Estimate, config: Config) -> str | None:
    if estimate.request_mib is None:
        return None
    gib = math.ceil(estimate.request_mib / 1024)
    if config.scheduler == "ray":
        return f"GPUTRIM={gib}G"
    return f"#GPUTRIM gpu-memory={gib}G"


def terminal_parts(estimate: Estimate, config: Config) -> Iterator[RenderableType]:
    headline, split = estimate.headline, estimate.headline.peak.split
    bound_mib = estimate.bound_mib(headline)
    bound = f"at most {format_size(bound_mib)}" if bound_mib else "with no bound"
    step = f"; {_milliseconds(headline)} a step" if headline.step else ""
    point = format_size(headline.peak.point_mib)
    yield line(f"Predicted on {headline.gpu_type}: {point}, {bound}{step}", "bold")
    shares = (
        f"{name.replace('_', ' ')} {format_size(mib)}" for name, mib in asdict(split).items() if mib
    )
    yield line(f"At the peak: {', '.join(shares)}")
    yield line()
    yield _options_table(estimate, config)
    yield line()
    for name, reason in estimate.left_out.items():
        yield line(f"Left out {name}: {reason}.")
    for note in _notes(estimate):
        yield line(note)
    if estimate.cheapest:
        yield line(f"Cheapest type that fits: {estimate.cheapest.gpu_type}.")
    elif not config.prices.by_gpu_type:
        yield line("To find the cheapest type, set [prices] by_gpu_type in the configuration.")
    yield line()
    yield from _advice(estimate, config)


def _advice(estimate: Estimate, config: Config) -> Iterator[RenderableType]:
    if estimate.headline.peak.fit is Fit.NO:
        yield line("It fits none of these GPU types.", "bold")
    if estimate.gaps:
        reasons = "; ".join(gap.value for gap in estimate.gaps)
        yield line(f"No bound, because {reasons}. The real peak may be far higher.", "bold")
    if estimate.gaps and _UNSEEN.issuperset(estimate.gaps):
        yield line(
            "For a bound, shorten the program so that it ends, or add --assume-steady if it does "
            "nothing larger later."
        )
    if asked := request(estimate, config):
        is_ray = config.scheduler == "ray"
        yield line("Start the Ray driver with:" if is_ray else "Add to the batch script:")
        yield line(f"  {asked}", "bold")
        if is_ray:
            yield line(
                "or, with `from gputrim.ray_integration.api import gpu`, for one task or actor:"
            )
            yield line(f'  @ray.remote(**gpu(memory="{asked.partition("=")[2]}"))', "bold")


def _options_table(estimate: Estimate, config: Config) -> RenderableType:
    headers = ["GPU type", "card", "peak", "bound", "fits", "largest batch", "step"]
    is_priced = any(option.cost_per_1000_steps is not None for option in estimate.options)
    if is_priced:
        headers.append(f"{config.prices.currency} per 1,000 steps")
    rows = []
    for option in estimate.options:
        peak, bound_mib, cost = option.peak, estimate.bound_mib(option), option.cost_per_1000_steps
        runs = peak.fit is not Fit.NO
        row = [
            option.gpu_type,
            format_size(option.card.memory_mib),
            format_size(peak.point_mib),
            format_size(bound_mib) if bound_mib else "-",
            peak.fit.value,
            "-" if peak.largest_batch is None else str(peak.largest_batch),
            _milliseconds(option) if runs else "-",
            f"{cost:.3g}" if runs and cost is not None else "-",
        ]
        rows.append(row[: len(headers)])
    return table(headers, rows, left=(0, 4))


def _notes(estimate: Estimate) -> Iterator[str]:
    trace, step = estimate.trace, estimate.headline.step
    if trace.failure:
        yield f"The program failed after {trace.steps} steps: {trace.failure}"
    if trace.invented_values:
        yield "The numbers that the program read from the GPU, such as its loss, were invented."
    if trace.shapes_vary:
        yield "Batches vary in shape: the peak is for one order of them, the bound for a bad one."
    if saved_mib := estimate.headline.peak.expandable_segments_save_mib:
        yield (
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True would save about "
            f"{format_size(saved_mib)} of cache."
        )
    if trace.tunes_convolutions:
        yield "cudnn.benchmark is on: while it tries algorithms, it may briefly take spare memory."
    if trace.skipped_hub_kernels:
        yield "Hugging Face's fused kernels were left out; where they load, a job may need less."
    if step and step.launching_ms > step.gpu_ms:
        yield "Launching kernels takes longer than running them, so the step time is rough."
    if estimate.headline.peak.largest_batch is not None:
        yield f"Largest batches are scaled from batch {trace.batch_size}; rerun to confirm one."


def _milliseconds(option: Option) -> str:
    if not option.step:
        return "-"
    return f"{option.step.ms:,.0f} ms" if option.step.ms >= 10 else f"{option.step.ms:.2g} ms"


def _option_json(estimate: Estimate, option: Option) -> dict[str, Any]:
    return {
        "gpu_type": option.gpu_type,
        "gpu_memory_mib": option.peak.point_mib,
        "gpu_memory_bound_mib": estimate.bound_mib(option),
        "step_ms": round(option.step.ms, 3) if option.step else None,
        "split_mib": asdict(option.peak.split),
        "card_memory_mib": option.card.memory_mib,
        "fits": option.peak.fit.value,
        "largest_batch": option.peak.largest_batch,
        "cost_per_1000_steps": option.cost_per_1000_steps,
    }
