"""Puts the cluster's use, and gputrim's own health and record, on `/metrics`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import Counter, Histogram, Metric

from gputrim.common.records.runs import Run
from gputrim.common.report import metrics
from gputrim.common.report.hours import mean_cards, runtime_s
from gputrim.common.report.top import is_fresh
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.reports import jobs_now

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_WAIT_BUCKETS_S = (10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400)


class Metrics(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        registry = service.registry
        self._runs = Counter("gputrim_runs", "Runs that ended.", ["state"], registry=registry)
        self._freed_s = Counter(
            "gputrim_freed_gpu_seconds",
            "GPU time that trimming freed, counted when a run ends.",
            registry=registry,
        )
        self._rerun_s = Counter(
            "gputrim_rerun_gpu_seconds",
            "GPU time of trimmed attempts that had to run again.",
            registry=registry,
        )
        self._waits = Histogram(
            "gputrim_queue_wait_seconds",
            "Time from submission to start, counted when a run ends.",
            ["qos"],
            buckets=_WAIT_BUCKETS_S,
            registry=registry,
        )
        registry.register(self)

    def run_closed(self, run: Run) -> None:
        job, now = run.job, time.time()
        seconds = mean_cards(run, None, now).times(runtime_s(run, now))
        self._runs.labels(job.state).inc()
        self._freed_s.inc(max(seconds.freed, 0))
        self._rerun_s.inc(seconds.rerun)
        wait_s = max(job.key.started_at - job.submitted_at, 0)
        self._waits.labels(metrics.label(job.qos)).observe(wait_s)

    def collect(self) -> Iterator[Metric]:
        service, now = self.service, time.time()
        snapshot, config = service.snapshot, service.config
        yield from self._health()
        yield from metrics.device_metrics(snapshot, service.tracker.devices(), config, now)
        # Once the scheduler stops answering, its last list must not pass for the present.
        if is_fresh(snapshot.at, config, now):
            jobs = jobs_now(service, snapshot)
            yield from metrics.cluster_metrics(snapshot, jobs, config)
            yield from metrics.owner_metrics(jobs, config)

    def _health(self) -> Iterator[Metric]:
        inbox, record = self.service.tracker.inbox, self.service.history.track_record
        yield metrics.gauge(
            "last_look_timestamp_seconds",
            "When the scheduler last answered; 0 if it has not since the start.",
            (),
            [((), self.service.snapshot.at)],
        )
        yield metrics.counter("samples", "Samples received from agents.", inbox.samples_received)
        yield metrics.counter("reading_faults", "Readings that agents discarded.", inbox.faults)
        yield metrics.counter(
            "memory_bounds_checked", "Runs that had a GPU memory bound.", record.checked
        )
        yield metrics.counter("memory_bounds_missed", "Runs that went over it.", record.missed)
        yield metrics.gauge(
            "memory_bound_miss_ratio",
            "Share of recent runs that went over their GPU memory bound.",
            (),
            [((), record.recent_miss_rate)],
        )
        yield metrics.gauge(
            "trimming_suspended",
            "1 while too many misses have stopped trimming for the whole site.",
            (),
            [((), record.suspended is not None)],
        )
