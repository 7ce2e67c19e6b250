"""A cluster in fast motion, for the idle policy: one sample and one review a minute."""

from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.decide.activity import assess
from gputrim.common.decide.idle import IdleState, review_idle
from gputrim.common.decide.watch import Watch
from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import Kind, Slot, Snapshot, State
from gputrim.common.records.samples import DeviceReading, HostReading, Moment
from support.records import T0, job, node


def card(busy=0.0, memory_mib=20_000, power_w=70, **fields):
    fields = {"memory_busy": busy and busy / 2, "power_limit_w": 400} | fields
    return DeviceReading(
        uuid="u", gpu_index=0, busy=busy, memory_mib=memory_mib, power_w=power_w, **fields
    )


def host(cpu_cores=0.0, io_mib_s=0.0, **fields):
    return HostReading(job_id="", cpu_cores=cpu_cores, io_mib_s=io_mib_s, **fields)


# What a job does for a minute: its cards' readings (one stands for all) and its host's.
WORK = card(0.9, power_w=300), host(2)
CPU_ONLY = card(), host(2)
LOADING = card(memory_mib=0), host(0.01, io_mib_s=30)
SILENT = card(), host()
UNTOUCHED = card(memory_mib=0), host()
STUCK = card(1.0, memory_busy=0), host(1)
NO_SAMPLE = None


def running(id="1", *, gpus=1, node_name=None, **fields):
    slots = tuple(Slot(node_name or f"n{id}", index) for index in range(max(1, int(gpus))))
    return job(id, gpus=gpus, **{"state": State.RUNNING, "started_at": T0, "slots": slots} | fields)


def waiting(count=1, **fields):
    return tuple(job(f"w{number}", user="bob", **fields) for number in range(count))


class Idling:
    def __init__(self, *jobs, pending=None, nodes=None, mode="enforce", **settings):
        self.config = Config.model_validate({"mode": mode, "idle": settings})
        self.jobs = list(jobs or [running()])
        self.pending = waiting(50) if pending is None else pending
        names = [slot.node for each in self.jobs for slot in each.slots]
        self.nodes = nodes or tuple(node(name, gpus=names.count(name)) for name in set(names))
        self.keeps, self.decisions, self.watches = [], [], {}
        self.state, self.now = IdleState(), T0

    def jump(self, minutes):
        """Moves the clock, although no time passes."""
        self.now += 60 * minutes
        return self

    def unreviewed(self, minutes, doing=SILENT, **by_job_id):
        """Samples that the service gets all at once, as when it or the agent was away."""
        for _ in range(minutes):
            self.now += 60
            for each in self.jobs:
                self._sample(each, by_job_id.get(f"j{each.id}", doing))
        return self

    def run(self, minutes, doing=SILENT, **by_job_id):
        """`by_job_id` is like `j2=WORK`. Released jobs leave."""
        for _ in range(minutes):
            self.unreviewed(1, doing, **by_job_id)
            self.assessments = {
                each.key: assess(each, self.watches[each.key], self.config.idle, self.now)
                for each in self.jobs
            }
            snapshot = Snapshot(
                at=self.now, nodes=self.nodes, running=tuple(self.jobs), pending=self.pending
            )
            self.review = review_idle(
                snapshot, self.assessments, self.keeps, self.state, self.config
            )
            self.state = self.review.state
            self.decisions += self.review.decisions
            ended = [
                d.job
                for d in self.review.decisions
                if (d.action, d.mode) == (Action.RELEASE, "enforce")
            ]
            self.jobs = [each for each in self.jobs if each not in ended]
        return self

    def _sample(self, each, doing):
        watch = self.watches.setdefault(each.key, Watch())
        if each.kind is Kind.RESERVATION:
            watch.empty.see(self.now, 60, False, self.config.idle.max_gap_s)
        elif doing:
            cards, hosts = doing
            cards = cards if isinstance(cards, list) else [cards] * len(each.slots)
            for name in dict.fromkeys(slot.node for slot in each.slots):
                gpus = [
                    replace(c, gpu_index=s.gpu_index)
                    for c, s in zip(cards, each.slots, strict=True)
                    if s.node == name
                ]
                own = hosts.get(name) if isinstance(hosts, dict) else hosts
                moment = Moment(
                    key=each.key, node=name, at=self.now, interval_s=60, gpus=tuple(gpus), host=own
                )
                watch.see(moment, self.config.idle)

    @property
    def seen(self):
        return next(iter(self.assessments.values()))

    @property
    def steps(self):
        """Each decision as (minute, action)."""
        return [(round((d.at - T0) / 60), d.action.value) for d in self.decisions]

    @property
    def released(self):
        return sorted(d.job.id for d in self.decisions if d.action is Action.RELEASE)
