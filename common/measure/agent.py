"""The node agent: samples the GPUs, names each process's job, and guards shared cards."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from gputrim.common.config.root import Config
from gputrim.common.measure.courier import Courier
from gputrim.common.measure.deadline import Deadline
from gputrim.common.measure.finder import JobFinder, LocalJob
from gputrim.common.measure.guard import is_short, overruns
from gputrim.common.measure.host import HostMeter
from gputrim.common.measure.source import Card, GpuSource, Readings, within_range
from gputrim.common.measure.spool import Spool
from gputrim.common.records.samples import DeviceReading, HostReading, NodeSample
from gputrim.common.service.client import ServiceClient

log = logging.getLogger(__name__)
T = TypeVar("T")

_READ_TIMEOUT_S = 8
_SERVICE_TIMEOUT_S = 5
# After a stall, one reading does not speak for all the time that passed.
_LONGEST_INTERVALS = 3
_STALL_S = 5


class Agent:
    def __init__(self, config: Config, source: GpuSource, finder: JobFinder) -> None:
        self._settings = config.agent
        self._source = source
        self._finder = finder
        self._driver = Deadline("driver", _READ_TIMEOUT_S)
        # Reading /proc blocks too, on a process that is stuck in the driver or a file system.
        self._proc = Deadline("proc", _READ_TIMEOUT_S)
        self._host = HostMeter()
        node = config.agent.node or finder.node
        spool = Spool(config.state_dir / f"spool-{node}.db", config.agent.spool_limit_mib)
        self.courier = Courier(node, ServiceClient(config, _SERVICE_TIMEOUT_S), spool)
        self._sampled_s = time.monotonic()
        self._has_trimmed_jobs = False
        self._evicted: set[str] = set()
        self._failing: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        self.courier.deliver()  # sets the clock, and sends what an earlier agent left
        taken: list[NodeSample] = []
        # On a thread of its own, so that a hung service pauses neither samples nor the guard.
        with ThreadPoolExecutor(1, "courier") as post:
            delivery = None
            for sample in self._watch(stop):
                taken.append(sample)
                if delivery is None or delivery.done():
                    if delivery:
                        delivery.result()
                    delivery, taken = post.submit(self.courier.deliver, *taken), []
        self.courier.close(*taken)

    def _watch(self, stop: threading.Event) -> Iterator[NodeSample]:
        settings = self._settings
        while True:
            until_sample_s = self._sampled_s + settings.interval_s - time.monotonic()
            if self._has_trimmed_jobs and until_sample_s > settings.guard_interval_s:
                if stop.wait(settings.guard_interval_s):
                    break
                self._attempt("guard the cards", self.guard)
            elif stop.wait(max(until_sample_s, 0)):
                break
            else:
                yield self.sample()

    def sample(self) -> NodeSample:
        now_s, now = time.monotonic(), self.courier.now()
        elapsed_s, self._sampled_s = max(now_s - self._sampled_s, 1e-3), now_s
        readings = self._attempt("read the GPUs", lambda: self._driver.call(self._source.read))
        jobs = self._attempt("list the jobs", self._finder.jobs)
        if readings is None or jobs is None:
            # Quiet cards beside no processes would read as idle, whatever the host was doing.
            readings = Readings((), faults=1)
        jobs = jobs or ()
        self._has_trimmed_jobs = any(job.share_mib is not None for job in jobs)

        owners = {pid: job.job_id for job in jobs for pid in job.pids}
        checked = [within_range(self._placed(card, owners)) for card in readings.cards]
        devices = tuple(device for device, _ in checked)
        self._attempt("guard the cards", lambda: self._evict(devices, jobs))
        hosts, network, infiniband = self._read_host(jobs, devices, elapsed_s, now_s)
        evicted, self._evicted = self._evicted, set()
        longest_s = max(_LONGEST_INTERVALS * self._settings.interval_s, _STALL_S)
        return NodeSample(
            sequence=0,  # the courier numbers it
            at=now,
            interval_s=min(elapsed_s, longest_s),
            devices=devices,
            jobs=hosts,
            network_mib_s=network,
            infiniband_mib_s=infiniband,
            faults=readings.faults + sum(dropped for _, dropped in checked),
            evicted=tuple(sorted(evicted)),
        )

    def guard(self) -> None:
        devices = [within_range(d)[0] for d in self._driver.call(self._source.read_memory)]
        if any(is_short(device, self._settings.guard_above) for device in devices):
            self._evict(devices, self._finder.jobs())

    def _read_host(
        self,
        jobs: Sequence[LocalJob],
        devices: Sequence[DeviceReading],
        elapsed_s: float,
        now_s: float,
    ) -> tuple[tuple[HostReading, ...], float | None, float | None]:
        gpu_pids = {process.pid for device in devices for process in device.processes or ()}
        if any(device.processes is None for device in devices):  # then any may be on a card
            gpu_pids = {pid for job in jobs for pid in job.pids}

        def read() -> tuple[tuple[HostReading, ...], float | None, float | None]:
            network, infiniband = self._host.traffic_mib_s(elapsed_s)
            return self._host.jobs(jobs, gpu_pids, elapsed_s, now_s), network, infiniband

        # A job that is left out has no process here, which is not the same as no figures.
        unread = tuple(HostReading(job_id=job.job_id) for job in jobs), None, None
        return self._attempt("read the host", lambda: self._proc.call(read)) or unread

    def _evict(self, devices: Sequence[DeviceReading], jobs: Sequence[LocalJob]) -> None:
        for overrun in overruns(devices, jobs, self._settings.guard_above):
            job_id = overrun.job.job_id
            log.warning(
                "job %s is %d MiB over its share of a full card", job_id, overrun.excess_mib
            )
            self._finder.evict(overrun.job, overrun.gpu_pids)
            self._evicted.add(job_id)

    def _placed(self, card: Card, owners: dict[int, str]) -> DeviceReading:
        reading, processes = card.reading, card.reading.processes
        if processes:
            # The node's display server sits on every card, and is nobody's neighbour.
            display = card.drawing_pids - owners.keys()
            kept = (process for process in processes if process.pid not in display)
            processes = tuple(replace(p, job_id=owners.get(p.pid)) for p in kept)
        index = self._finder.gpu_index(card.minor, reading.gpu_index)
        return replace(reading, gpu_index=index, processes=processes)

    def _attempt(self, what: str, step: Callable[[], T]) -> T | None:
        """One failing part costs only its own readings, and is logged once."""
        try:
            result = step()
        except Exception as error:
            if what not in self._failing:
                log.warning("cannot %s: %r", what, error)
            self._failing.add(what)
            return None
        self._failing.discard(what)
        return result
