"""How well `gputrim estimate` predicts published runs, and what an estimate costs.

    python benchmarks/estimate.py [accuracy|cost] [--json]

Accuracy takes about three minutes, and reads ../shared/data/gpu_memory/. The image runs were made
with CUDA releases whose context held every kernel, so one context for each GPU is fitted, on
ResNets alone. Nothing is fitted on the other families, and only they are scored.
"""

import argparse
import csv
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from gputrim.common.estimate.cards import find_card
from gputrim.common.estimate.dry_run import Limits, trace_own_program
from gputrim.common.estimate.memory import MemoryModel
from gputrim.common.estimate.probe.protocol import Role
from gputrim.common.estimate.step_time import step_time

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "gpu_memory"
PROGRAMS = Path(__file__).with_name("estimate_programs.py")
CALIBRATION_FAMILY = "resnet"
LANGUAGE_MODELS = {
    "mistralai/Mistral-7B-v0.1": "mistral",
    "bigcode/gpt_bigcode-santacoder": "santacoder",
}
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass
class Run:
    family: str
    name: str
    measured_mib: float
    point_mib: int
    bound_mib: int
    rule_mib: float
    on_ampere: bool
    allocated_error: float | None = None
    step_ratio: float | None = None


def rows(name):
    with gzip.open(DATA / name, "rt") as file:
        return list(csv.DictReader(file))


@cache
def dry_run(*arguments):
    trace = trace_own_program(PROGRAMS, arguments, Limits(time_s=600))
    return trace, MemoryModel(trace)


def total_mib(trace, wanted):
    sizes = zip(trace.sizes, trace.roles, strict=True)
    return sum(size for size, role in sizes if role is wanted) / 2**20


def usual_rule_mib(trace, optimizer_copies, card):
    """Weights, gradients, optimizer state and context."""
    weights = total_mib(trace, Role.WEIGHTS)
    # With adapters, only they are trained; their gradients are made anew at each step.
    trained = total_mib(trace, Role.GRADIENTS)
    trained = trained / trace.steps if trained < weights / 2 else weights
    return weights + trained * (1 + optimizer_copies) + card.context_mib


def image_runs():
    published = rows("schedtune_model_stats.csv.gz")
    # The data does not name its cards, so none is taken to run short of memory. Nor do its old
    # cards get the wider bound for lacking tensor cores, which was chosen after seeing them.
    bare = replace(find_card("a100-80gb"), context_mib=0)
    leftovers = {}
    for row in published:
        if row["model"].startswith(CALIBRATION_FAMILY):
            reserved = dry_run(row["model"], row["batchsize"])[1].peak_on(bare).point_mib
            leftovers.setdefault(row["SM count"], []).append(
                float(row["peak mem usage"]) - reserved
            )
    for row in published:
        trace, memory = dry_run(row["model"], row["batchsize"])
        if abs(total_mib(trace, Role.WEIGHTS) / float(row["parameters"]) - 1) > 0.02:
            sys.exit(f"{row['model']} is not the published model")
        card = replace(bare, context_mib=round(median(leftovers[row["SM count"]])))
        peak = memory.peak_on(card)
        yield Run(
            family=row["model"].rstrip("0123456789"),
            name=f"{row['model']} batch {row['batchsize']}, {row['SM count']} SMs",
            measured_mib=float(row["peak mem usage"]),
            point_mib=peak.point_mib,
            bound_mib=peak.bound_mib,
            rule_mib=usual_rule_mib(trace, 1, card),
            # Of these cards, only the Amperes have 128 cores in a multiprocessor.
            on_ampere=int(row["Pipelines/CUDA cores"]) == 128 * int(row["SM count"]),
        )


def language_runs():
    card = find_card("a100-80gb")
    for row in rows("fms_a100_80gb.csv.gz"):
        family = LANGUAGE_MODELS.get(row["model_name_or_path"])
        if not family or row["num_gpus"] != "1" or row["framework_config"] != "none":
            continue
        batch, method = row["per_device_train_batch_size"], row["peft_method"] or "full"
        trace, memory = dry_run(family, batch, method)
        peak = memory.peak_on(card)
        measured_step_ms = 1000 * int(batch) / float(row["train_samples_per_second"])
        allocated_mib = int(row["mem_peak_torch_mem_alloc_in_bytes"]) / 2**20
        yield Run(
            family=family,
            name=f"{family} {method}, batch {batch}",
            measured_mib=float(row["mem_nvidia_mem_reserved"]),
            point_mib=peak.point_mib,
            bound_mib=peak.bound_mib,
            rule_mib=usual_rule_mib(trace, 2, card),
            on_ampere=True,
            allocated_error=memory.allocated_mib / allocated_mib - 1,
            step_ratio=step_time(trace, card).ms / measured_step_ms,
        )


def score(runs):
    def errors(field):
        relative = [abs(getattr(run, field) / run.measured_mib - 1) for run in runs]
        return {"median": median(relative), "p90": float(np.quantile(relative, 0.9))}

    return {
        "runs": len(runs),
        "error": errors("point_mib"),
        "usual_rule_error": errors("rule_mib"),
        "bound_misses": sum(run.bound_mib < run.measured_mib for run in runs),
        "median_headroom": median(run.bound_mib / run.measured_mib - 1 for run in runs),
    }


def accuracy():
    if not DATA.exists():
        sys.exit(f"the published runs are not in {DATA}")
    language = list(language_runs())
    runs = [*language, *image_runs()]
    groups = {"held out": [run for run in runs if run.family != CALIBRATION_FAMILY]}
    groups["held out, on Ampere"] = [run for run in groups["held out"] if run.on_ampere]
    for run in runs:
        suffix = " (calibration)" if run.family == CALIBRATION_FAMILY else ""
        groups.setdefault(run.family + suffix, []).append(run)
    return {
        "memory": {name: score(group) for name, group in groups.items()},
        "steps_within_2x": sum(0.5 <= run.step_ratio <= 2 for run in language),
        "language_runs": [asdict(run) for run in language],
    }


def cost():
    """An 8-billion-parameter model through the command line, with the RAM of all its processes."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(LLAMA_8B, config)
        config.flush()
        options = "--mode lora --batch 4 --seq-len 4096 --precision bf16 --checkpointing"
        command = [sys.executable, "-m", "gputrim.cli", "estimate", "--model", config.name]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        started, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen([*command, *options.split()], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                family = (process, *process.children(recursive=True))
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
    if process.returncode:
        sys.exit("the estimate failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "wall_s": time.perf_counter() - started,
        "cpu_s": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "ram_mib": peak_bytes / 2**20,
    }


def print_accuracy(result):
    print(f"{'':22} runs  median     p90  rule median  rule p90  bound misses  headroom")
    for name, s in result["memory"].items():
        error, rule = s["error"], s["usual_rule_error"]
        print(
            f"{name:22} {s['runs']:4} {error['median']:7.1%} {error['p90']:7.1%} "
            f"{rule['median']:12.1%} {rule['p90']:9.1%} {s['bound_misses']:13} "
            f"{s['median_headroom']:9.1%}"
        )
    print(f"\n{'':26} measured MiB    peak  allocated  step time")
    for run in result["language_runs"]:
        error = run["point_mib"] / run["measured_mib"] - 1
        print(
            f"{run['name']:26} {run['measured_mib']:12.0f} {error:+7.1%} "
            f"{run['allocated_error']:+10.1%} {run['step_ratio']:9.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=("accuracy", "cost"), help="default: both")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    parts = {part.__name__: part for part in (cost, accuracy)}
    results = {name: part() for name, part in parts.items() if options.part in (None, name)}
    if options.json:
        print(json.dumps(results, indent=2))
        return
    if "accuracy" in results:
        print_accuracy(results["accuracy"])
    if "cost" in results:
        print(
            "Llama 8B: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {ram_mib:.0f} MiB".format(
                **results["cost"]
            )
        )


if __name__ == "__main__":
    main()
