"""Idle release with default settings, beside Job Defense Shield's documented rule (restated here).

The jobs are generated (idle_timelines.py). They arrive on one cluster where others always wait,
and twice something breaks for 90 minutes: every GPU counter reads zero, or the file system stalls.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from idle_timelines import EMPTY, HOUR, MINUTE, QUIET, Author, Phase, Reading, Story

from gputrim.common.config.root import Config
from gputrim.common.decide.activity import assess
from gputrim.common.decide.idle import IdleState, Keep, review_idle
from gputrim.common.decide.watch import Watch
from gputrim.common.records.decisions import Action, Mode
from gputrim.common.records.jobs import Job, Node, Resources, Slot, Snapshot, State

START = 1_800_000_000
ARRIVALS_AN_HOUR = 8
OUTAGE_S = 90 * MINUTE


@dataclass
class Shield:
    """Every 15 minutes: cancel at 120 minutes if a GPU was never used, or once a GPU has been
    idle for 300. One such GPU condemns the job; a job without data is skipped."""

    last_busy_s: dict[int, float] = field(default_factory=dict)
    measured: bool = False
    cancelled_s: float | None = None

    def see(self, age_s: float, cards: list[Reading | None]) -> None:
        busy = [card.get("busy") if card else None for card in cards]
        self.measured = None not in busy
        self.last_busy_s |= {index: age_s for index, share in enumerate(busy) if share != 0}

    def check(self, age_s: float, gpus: int) -> None:
        never_used = len(self.last_busy_s) < gpus and 120 <= age_s / MINUTE < 135
        idle_s = age_s - min(self.last_busy_s.get(index, 0) for index in range(gpus))
        if self.cancelled_s is None and self.measured and (never_used or idle_s >= 300 * MINUTE):
            self.cancelled_s = age_s


@dataclass
class Subject:
    story: Story
    job: Job
    minutes: Iterator[Phase]
    watch: Watch
    shield: Shield = field(default_factory=Shield)
    released_s: float | None = None


def subject(number: int, story: Story, now: float) -> Subject:
    job = Job(
        id=str(number),
        user=f"user{number}",
        submitted_at=now,
        started_at=now,
        state=State.RUNNING,
        requested=Resources(gpus=story.gpus),
        slots=tuple(Slot(f"n{number}", index) for index in range(story.gpus)),
        kind=story.kind,
        wants_checkpoint=story.wants_checkpoint,
    )
    minutes = (phase for phase in story.phases for _ in range(round(phase.seconds / MINUTE)))
    return Subject(story, job, minutes, Watch(serves_requests=story.serves))


def measure(one: Subject, phase: Phase, now: float, outage: str | None, config: Config) -> None:
    in_use = phase.cards_in_use or one.story.gpus
    cards = [phase.card if index < in_use else EMPTY for index in range(one.story.gpus)]
    host = QUIET if outage == "files" else phase.host
    if outage:
        cards = [card and card | {"busy": 0, "memory_busy": 0, "power_share": 0} for card in cards]
    one.shield.see(now - one.job.submitted_at, cards)
    if one.released_s is None and phase.card and host:
        for slot, card in zip(one.job.slots, cards, strict=True):
            one.watch.see_card(slot, now, MINUTE, card or {}, config.idle)
        one.watch.see_host(one.job.slots[0].node, now, MINUTE, host, config.idle)


def simulate(seed: int, jobs: int, longest_idle_s: float) -> list[Subject]:
    author, config = Author(seed, longest_idle_s), Config(mode=Mode.ENFORCE)
    span_s = jobs / ARRIVALS_AN_HOUR * HOUR
    arrivals = sorted((author.random.uniform(0, span_s), number) for number in range(jobs))
    outages = {"counters": START + span_s / 3, "files": START + span_s * 2 / 3}
    waiting = tuple(
        Job(id=f"w{n}", user="other", submitted_at=START, requested=Resources(gpus=1))
        for n in range(64)
    )
    everyone: list[Subject] = []
    alive: list[Subject] = []
    state, now = IdleState(), float(START)
    while alive or len(everyone) < jobs:
        while len(everyone) < jobs and START + arrivals[len(everyone)][0] <= now:
            number = arrivals[len(everyone)][1]
            everyone.append(subject(number, author.story(number), now))
            alive.append(everyone[-1])
        now += MINUTE
        outage = next((name for name, at in outages.items() if 0 <= now - at < OUTAGE_S), None)
        phases = [(one, phase) for one in alive if (phase := next(one.minutes, None))]
        alive = [one for one, _ in phases]
        for one, phase in phases:
            measure(one, phase, now, outage, config)
            if now % (15 * MINUTE) == 0:
                one.shield.check(now - one.job.submitted_at, one.story.gpus)
        held = {one.job.key: one for one in alive if one.released_s is None}
        running = tuple(one.job for one in held.values())
        snapshot = Snapshot(
            at=now, nodes=tuple(map(node_of, running)), running=running, pending=waiting
        )
        assessments = {
            key: assess(one.job, one.watch, config.idle, now) for key, one in held.items()
        }
        keeps = [keep(one.job) for one in held.values() if one.story.kept]
        review = review_idle(snapshot, assessments, keeps, state, config)
        state = review.state
        for decision in review.decisions:
            if decision.action is Action.RELEASE:
                held[decision.job.key].released_s = now - decision.job.submitted_at
    return everyone


def node_of(job: Job) -> Node:
    name, gpus = job.slots[0].node, len(job.slots)
    return Node(name=name, gpu_type=None, gpus=gpus, gpu_memory_mib=81920, free_gpus=0)


def keep(job: Job) -> Keep:
    until = job.submitted_at + 24 * HOUR
    return Keep(job_ref=job.id, owner=job.user, until=until, reason="a pause", by=job.user)


def score(ends: list[tuple[Story, float | None]]) -> tuple[Counter[str], dict[str, float]]:
    """Jobs ended with work still to do, and GPU-hours recovered from the others, by story."""
    harmed: Counter[str] = Counter()
    recovered: dict[str, float] = {}
    for story, at_s in ends:
        if at_s is not None and at_s < story.work_s:
            harmed[story.name] += 1
        elif at_s is not None:
            hours = (story.length_s - at_s) * story.gpus / HOUR
            recovered[story.name] = recovered.get(story.name, 0) + hours
    return harmed, recovered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--longest-idle-hours", type=float, default=12)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    everyone = simulate(options.seed, options.jobs, options.longest_idle_hours * HOUR)
    harmed, ours = score([(one.story, one.released_s) for one in everyone])
    shield_harmed, theirs = score([(one.story, one.shield.cancelled_s) for one in everyone])
    idle_hours = sum((o.story.length_s - o.story.work_s) * o.story.gpus for o in everyone) / HOUR
    result = {
        "timelines": f"{len(everyone)} generated",
        "baseline": "Job Defense Shield's documented rule, restated",
        "working_jobs_released": harmed.total(),
        "recovered_ratio": round(sum(ours.values()) / (sum(theirs.values()) or math.inf), 3),
        "idle_gpu_hours": round(idle_hours),
        "recovered_gpu_hours": round(sum(ours.values())),
        "baseline_recovered_gpu_hours": round(sum(theirs.values())),
        "baseline_working_jobs_released": shield_harmed.total(),
        "working_jobs_released_by_story": dict(harmed),
        "baseline_working_jobs_released_by_story": dict(shield_harmed),
        "gpu_hours_by_story": {
            name: {"gputrim": round(ours.get(name, 0)), "baseline": round(theirs.get(name, 0))}
            for name in sorted(ours.keys() | theirs.keys())
        },
    }
    lines = (f"{name}: {value}" for name, value in result.items())
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
