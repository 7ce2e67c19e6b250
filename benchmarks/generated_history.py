"""Generates a `sacct -P` history. Nothing in it was measured.

    python benchmarks/generated_history.py --rows 1000000 > history.txt

Each workload's GPU memory is steady, drifts, jumps now and then, or is swept over batch sizes that
its submit line does not show.
"""

import argparse
import base64
import gzip
import json
import math
import random
import sys
import time
from dataclasses import dataclass

HEADER = (
    "JobID|JobIDRaw|User|Account|Partition|JobName|State|Submit|Start|End|ElapsedRaw|TimelimitRaw"
    "|AllocTRES|NTasks|TRESUsageInMax|AdminComment|WorkDir|SubmitLine"
)
KINDS = ("steady", "drift", "outliers", "sweep")
FIGURES = ("jobstats", "peaks", "none")
CARD_MIB = 81920
JOBS_PER_WORKLOAD = 100
START = 1_767_225_600


@dataclass
class Workload:
    number: int
    kind: str
    memory_mib: float
    busy: float
    runtime_s: float
    gpus: int
    trend: float
    runs: int = 0

    @classmethod
    def draw(cls, number, kinds, rng):
        return cls(
            number,
            rng.choice(kinds),
            memory_mib=min(rng.lognormvariate(math.log(6000), 0.8), 60_000),
            busy=rng.choice((0, 0.1, 0.2, 0.2, 0.3, 0.6, 0.9, 0.95)),
            runtime_s=rng.lognormvariate(math.log(3000), 1.0),
            gpus=rng.choice((1, 1, 1, 1, 2, 4)),
            trend=rng.uniform(-0.005, 0.015),
        )

    def next_peak_mib(self, rng):
        self.runs += 1
        factor = rng.lognormvariate(0, 0.02)
        if self.kind == "drift":  # slowly, and with a step once in fifty runs
            self.memory_mib *= 1 + self.trend
            if rng.random() < 0.02:
                self.memory_mib *= rng.uniform(0.7, 1.4)
        elif self.kind == "outliers" and rng.random() < 0.02:
            factor *= rng.uniform(1.2, 3)
        elif self.kind == "sweep":  # five seeds of each of four batch sizes
            factor *= (1, 1.25, 1.75, 2.75)[self.runs // 5 % 4]
        return min(round(self.memory_mib * factor), CARD_MIB)


def summary(gpus, busy, peak_mib, runtime_s):
    cards = [str(index) for index in range(gpus)]
    node = {
        "total_memory": 64 << 30,
        "used_memory": (8 << 30) + peak_mib * 1000,
        "total_time": round(runtime_s * (1.5 if busy else 0.01), 1),
        "cpus": 8,
        "gpu_total_memory": dict.fromkeys(cards, CARD_MIB << 20),
        "gpu_used_memory": dict.fromkeys(cards, peak_mib << 20),
        "gpu_utilization": dict.fromkeys(cards, round(100 * busy, 1)),
    }
    text = json.dumps({"nodes": {"gpu01": node}, "total_time": runtime_s, "gpus": gpus})
    return "JS1:" + base64.b64encode(gzip.compress(text.encode(), 1, mtime=0)).decode()


def clock(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def lines(rows, *, kinds=KINDS, figures="jobstats", steps=True, seed=0, gap_s=30):
    rng = random.Random(seed)
    jobs = rows // 3 if steps else rows
    active = [Workload.draw(number, kinds, rng) for number in range(min(jobs // 50 + 1, 300))]
    drawn, submitted = len(active), START
    yield HEADER
    for job in range(1, jobs + 1):
        place = rng.randrange(len(active))
        if rng.random() < 1 / JOBS_PER_WORKLOAD:
            active[place], drawn = Workload.draw(drawn, kinds, rng), drawn + 1
        work, submitted = active[place], submitted + rng.expovariate(1 / gap_s)
        failed = rng.random() < 0.03
        runtime_s = rng.randint(5, 90) if failed else work.runtime_s * rng.lognormvariate(0, 0.15)
        runtime_s, start = math.ceil(runtime_s), int(submitted) + rng.randint(0, 600)
        peak_mib, busy = work.next_peak_mib(rng), min(work.busy * rng.uniform(0.95, 1.05), 1)
        user = work.number % 200
        times = f"{clock(submitted)}|{clock(start)}|{clock(start + runtime_s)}|{runtime_s}"
        tres = f"cpu=8,gres/gpu:a100={work.gpus},gres/gpu={work.gpus},mem=64G,node=1"
        comment = summary(work.gpus, busy, peak_mib, runtime_s) if figures == "jobstats" else ""
        used = f"cpu=00:10:00,fs/disk={rng.randrange(10**9)},mem={rng.randrange(10**7)}K"
        if figures == "peaks":
            percent = round(100 * min(2 * busy, 1)) * work.gpus
            used += f",gres/gpumem={peak_mib * work.gpus}M,gres/gpuutil={percent}"
        command = f"train{work.number}.sh --seed {job}"
        if work.number % 50 == 0:
            command = f"--wrap python train{work.number}.py | tee log"
        state, limit_min = "FAILED" if failed else "COMPLETED", 2880
        yield (
            f"{job}|{job}|user{user}|team{user % 20}|gpu|model-{letters(work.number)}|{state}"
            f"|{times}|{limit_min}|billing=8,{tres}||{'' if steps else used}|{comment}"
            f"|/home/user{user}|sbatch -t {limit_min} {command}"
        )
        for step, figure in (("batch", used), ("extern", "mem=100K")) if steps else ():
            name = f"{job}.{step}"
            yield f"{name}|{name}||team{user % 20}||{step}|{state}|{times}||{tres}|1|{figure}|||"


def letters(number):
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def write(path, rows, **options):
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines(rows, **options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--figures", choices=FIGURES, default="jobstats")
    parser.add_argument("--no-steps", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    made = lines(
        options.rows, figures=options.figures, steps=not options.no_steps, seed=options.seed
    )
    sys.stdout.writelines(f"{line}\n" for line in made)
