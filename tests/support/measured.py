"""Runs that are described as stretches of readings, and folded by the service's own meter."""

import random
from dataclasses import dataclass, field

from gputrim.common.measure.meter import Meter
from gputrim.common.records.jobs import Resources, Slot, State
from gputrim.common.records.runs import Run
from gputrim.common.records.samples import DeviceReading, HostReading, Moment
from support.records import CARD_MIB, T0, job

SAMPLE_S = 30
QUIET = {"busy": 0, "sm_activity": 0, "memory_busy": 0, "power_w": 70, "memory_mib": 0}


@dataclass
class Stretch:
    minutes: float
    gpus: list[dict] | None  # fields of DeviceReading for each card; None while nothing is read
    host: dict = field(default_factory=dict)  # fields of HostReading


def measured(*stretches, noise=0.0, started_at=T0, id="1", **fields):
    """A run and its timeline. Four cards make a node."""
    cards = len(next(stretch.gpus for stretch in stretches if stretch.gpus))
    attempt = job(
        id,
        **{
            "requested": Resources(gpus=cards, cpus=8 * cards, nodes=(cards + 3) // 4),
            "submitted_at": started_at,
            "started_at": started_at,
            "ended_at": started_at + 60 * sum(stretch.minutes for stretch in stretches),
            "state": State.COMPLETED,
            "slots": tuple(Slot(f"gpu{at // 4 + 1:02}", at % 4) for at in range(cards)),
        }
        | fields,
    )
    meter, at, chance = Meter(), started_at, random.Random(7)
    for stretch in stretches:
        for _ in range(round(60 * stretch.minutes / SAMPLE_S)):
            at += SAMPLE_S
            factor = 1 + chance.gauss(0, noise)
            for first in range(0, len(stretch.gpus or ()), 4):
                gpus = tuple(
                    _reading(index, figures, factor)
                    for index, figures in enumerate(stretch.gpus[first : first + 4])
                )
                host = {} if first else dict(stretch.host)
                host["work_per_s"] = {u: n * factor for u, n in host.get("work_per_s", {}).items()}
                moment = Moment(
                    key=attempt.key,
                    node=attempt.slots[first].node,
                    at=at,
                    interval_s=SAMPLE_S,
                    gpus=gpus,
                    host=HostReading(job_id=id, **host),
                )
                meter.add(moment, SAMPLE_S)
    return Run(attempt, meter.usage(attempt)), meter.timeline(attempt)


def _reading(index, figures, factor):
    varied = {name: figures[name] * factor for name in ("busy", "sm_activity") if name in figures}
    card = {"memory_total_mib": CARD_MIB, "memory_mib": 8192, "power_limit_w": 700}
    return DeviceReading(
        uuid=f"GPU-{index}",
        gpu_index=index,
        model="Simulated GPU",
        simulated=True,
        **card | figures | varied,
    )


def starved_fine_tune(**fields):
    """The job in the README's picture: it uses two of four GPUs, and starves those."""
    training = {
        "busy": 0.52,
        "sm_activity": 0.41,
        "tensor_activity": 0.01,
        "memory_bandwidth": 0.22,
        "memory_busy": 0.31,
        "power_w": 310,
        "memory_mib": 31000,
    }
    loaded = QUIET | {"memory_mib": 31000}
    host = {"host_memory_mib": 38000, "cpu_cores": 7.7, "io_mib_s": 180}
    epoch = Stretch(84, [training, training, QUIET, QUIET], host | {"work_per_s": {"samples": 410}})
    paused = host | {"cpu_cores": 1.0, "io_mib_s": 12, "work_per_s": {"samples": 0}}
    evaluation = Stretch(17, [loaded, loaded, QUIET, QUIET], paused)
    asked = Resources(gpus=4, gpu_type="h100", cpus=8, host_memory_mib=131072, time_limit_s=172800)
    return measured(
        Stretch(34, [QUIET] * 4, paused | {"cpu_cores": 2.1, "io_mib_s": 420}),
        *[epoch, evaluation] * 3,
        Stretch(30, [loaded, loaded, QUIET, QUIET], paused | {"cpu_cores": 0, "io_mib_s": 0}),
        noise=0.16,
        **{"id": "48213", "name": "finetune-vit", "partition": "gpu", "requested": asked}
        | {"submitted_at": fields.get("started_at", T0) - 1500}
        | fields,
    )
