"""The simulated Slurm with gputrim enforcing, by the same policies as the live service."""

import random
from collections import defaultdict
from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.decide import priority
from gputrim.common.decide.activity import Activity, Assessment
from gputrim.common.decide.idle import IdleState, review_idle
from gputrim.common.decide.ledger import Ledger
from gputrim.common.decide.rightsize import Terms, rightsize
from gputrim.common.decide.supply import Supply, supply_of
from gputrim.common.predict.history import History
from gputrim.common.records.decisions import Action, Mode
from gputrim.common.records.jobs import Job, Kind, Node, Slot, Snapshot, State
from gputrim.common.records.runs import Run
from gputrim.common.replay.slurm_model import Site, SlurmModel, Task

_RERUN_AFTER = (State.FAILED, State.TIMEOUT, State.OUT_OF_GPU_MEMORY, State.OUT_OF_HOST_MEMORY)
_UNFINISHED_S = 1e-3


class Enforcement(SlurmModel):
    def __init__(self, site: Site, config: Config) -> None:
        super().__init__(site)
        self._config = config
        self._history = History(config.predict)
        self._ledger = Ledger(config.fair_share)
        self._idle_state = IdleState()
        self._silent: set[Task] = set()
        self._supply: Supply | None = None
        self._controls = random.Random(0)
        self._step = priority.step_points(config.priority, site.weights)
        self._shortness: defaultdict[str, dict[object, float]] = defaultdict(dict)  # by user
        self._requests: dict[Task, tuple[int, priority.Scope]] = {}  # whose priority may move

    def submitted(self, task: Task) -> None:
        if not task.job.is_rerun and self._history.gpu_memory(task.job)[1]:
            self._rightsize(task)
        if self._never_works(task):
            self._silent.add(task)
        if (scope := priority.scope_of(self._config, task.job)).mode is Mode.ENFORCE:
            self._requests[task] = hash(priority.request_of(task.job)), scope
        super().submitted(task)

    def first_offset(self, task: Task) -> int:
        if task.shape.share is None:
            return self._offset(task)
        # Of the whole-GPU jobs that have the same offset, the first speaks for all.
        firsts = {other.offset: other for other in reversed(self.queue) if not other.shape.share}
        queue = [_waiting(other, offset) for offset, other in firsts.items()]
        return priority.behind_whole_gpus([*queue, _waiting(task, self._offset(task))])[-1]

    def is_watching(self) -> bool:
        return not self._silent.isdisjoint(self.running)

    def recalculate(self) -> None:
        if self.is_watching():
            self._review_idle()
        elif self._ledger.books.at is not None:
            self._ledger.advance(self.now)
        super().recalculate()
        offsets = [self._offset(task) for task in self.queue]
        if any(task.shape.share is not None for task in self.queue):
            offsets = priority.behind_whole_gpus(list(map(_waiting, self.queue, offsets)))
        for task, offset in zip(self.queue, offsets, strict=True):
            task.offset = offset

    def ended(self, task: Task) -> None:
        self._silent.discard(task)
        self._requests.pop(task, None)
        state, usage = self._outcome(task), task.recorded.usage
        job = replace(task.job, state=state, started_at=task.started_at, ended_at=self.now)
        if usage and task.shared:
            usage = replace(usage, shared=True)
        self._history.learn(Run(job, usage))
        self._shortness.pop(job.user, None)
        if job.trimmed and state in _RERUN_AFTER:
            task.rerun_gpu_s = task.gpu_s
            task.job = replace(task.job, granted=None, trimmed=False, is_rerun=True)
            self.submitted(task)

    def _offset(self, task: Task) -> int:
        if task not in self._requests:
            return 0
        job, (request, scope) = task.job, self._requests[task]
        known = self._shortness[job.user]
        if (short := known.get(request)) is None:
            short = known[request] = priority.shortness(self._history.runtimes, job, self.now)
        penalty = self._ledger.penalty(job) if self._ledger.books.balances else 0
        waited_s = self.now - job.submitted_at
        grounds = scope.grounds(short, waited_s, penalty, self._config.priority)
        return grounds.offset(self._step, task.offset)

    def _rightsize(self, task: Task) -> None:
        job, config = task.job, self._config
        if self._supply is None or self.now - self._supply.at >= config.service.interval_s:
            self._supply = supply_of(
                Snapshot(at=self.now, nodes=self._nodes(), pending=self._pending())
            )
        fixed = job.kind is Kind.INTERACTIVE or job.requested.nodes > 1
        terms = Terms(
            cannot_change="it cannot be rerun" if fixed else None, draw=self._controls.random()
        )
        decision = rightsize(
            job, self._history.forecast(job), self._supply, terms, config, self.now
        )
        if decision.action is Action.TRIM and decision.mode is Mode.ENFORCE:
            task.job, task.trimmed = replace(job, granted=decision.resources, trimmed=True), True

    def _outcome(self, task: Task) -> State:
        """A trim that was too small is taken at its worst: the job fails just before its end."""
        held, usage = task.job.held, task.recorded.usage
        if task.released:
            return State.CANCELLED
        if task.left_s > _UNFINISHED_S:
            return State.TIMEOUT
        if task.job.trimmed and usage:
            if held.gpu_memory_mib and (usage.peak_gpu_memory_mib or 0) > held.gpu_memory_mib:
                return State.OUT_OF_GPU_MEMORY
            if sum(bool(gpu.mean_busy) for gpu in usage.gpus) > len(task.cards):
                return State.FAILED
        return task.recorded.job.state

    def _never_works(self, task: Task) -> bool:
        """Means show only this kind of idleness: no GPU work and no CPU work, from start to end."""
        usage = task.recorded.usage
        return bool(
            usage
            and len(usage.gpus) >= task.job.requested.gpus
            and all(gpu.mean_busy == 0 for gpu in usage.gpus)
            and usage.mean_cpu_cores is not None
            and usage.mean_cpu_cores <= self._config.idle.cpu_cores_above
        )

    def _review_idle(self) -> None:
        tasks = {(job := self._running(task)).key: (task, job) for task in self.running}
        snapshot = Snapshot(
            at=self.now,
            nodes=self._nodes(),
            running=tuple(job for _, job in tasks.values()),
            pending=self._pending(),
        )
        seen = {
            key: self._assessment(task, job)
            for key, (task, job) in tasks.items()
            if task.recorded.usage
        }
        review = review_idle(snapshot, seen, (), self._idle_state, self._config)
        self._idle_state = review.state
        self._ledger.charge(snapshot, review.idle_gpus)
        for decision in review.decisions:
            if decision.action is Action.RELEASE and decision.mode is Mode.ENFORCE:
                task = tasks[decision.job.key][0]
                task.released = True
                self.stop(task)

    def _assessment(self, task: Task, job: Job) -> Assessment:
        if task not in self._silent:
            return Assessment(activity=Activity.WORKING, seen_at=self.now, since=self.now)
        usage, silent_s = task.recorded.usage, self.now - task.started_at
        return Assessment(
            activity=Activity.NEVER_USED,
            unused=job.slots,
            seen_at=self.now,
            since=task.started_at,
            silent_s=silent_s,
            rested_s=silent_s,
            holds_memory=usage is None or usage.peak_gpu_memory_mib != 0,
        )

    def _running(self, task: Task) -> Job:
        slots = tuple(Slot(str(node), index) for node, index in task.cards)
        return replace(task.job, state=State.RUNNING, started_at=task.started_at, slots=slots)

    def _pending(self) -> tuple[Job, ...]:
        """Enough of them to show that every GPU is wanted."""
        return tuple(task.job for task in self.queue[: self.site.nodes * self.site.gpus_per_node])

    def _nodes(self) -> tuple[Node, ...]:
        site = self.site
        return tuple(
            Node(
                name=str(number),
                gpu_type=None,
                gpus=site.gpus_per_node,
                gpu_memory_mib=site.gpu_memory_mib,
                free_gpus=len(free),
                shareable=True,
            )
            for number, free in enumerate(self.cluster.free)
        )


def _waiting(task: Task, offset: int) -> priority.Waiting:
    return priority.Waiting(task.base, task.job.submitted_at, task.shape.share is not None, offset)
