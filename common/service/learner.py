"""Teaches the predictor each run once, and keeps the stored forecasts up with it."""

from collections.abc import Iterable
from dataclasses import replace

from gputrim.common.config.predict import PredictSettings
from gputrim.common.predict.history import History
from gputrim.common.predict.names import name_key
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job, RunKey, Workload
from gputrim.common.records.runs import Origin, Run
from gputrim.common.store.forecast_cache import EVERY_WORKLOAD
from gputrim.common.store.store import IMPORTED_AT, Changes, Store

_RUNS_TO_RECALL = 300_000
_IMPORT_LEARNT = "import_learnt"


class Learner:
    def __init__(self, store: Store, settings: PredictSettings) -> None:
        self.history = History(settings)
        self._store = store
        self._settings = settings
        self._recalled = False
        self._import_learnt = store.get_state(_IMPORT_LEARNT)
        self._taught: set[RunKey] = set()  # learnt but not yet saved
        self._stale: dict[str, Job] = {}  # forecasts to write, with a job that stands for each
        self._suspension: Forecast | None = None  # as stored

    def catch_up(self) -> None:
        """Reads the stored runs at the start, and again after an import."""
        imported_at = self._store.get_state(IMPORTED_AT)
        if self._recalled and imported_at == self._import_learnt:
            return
        history = History(self._settings)
        for run in self._store.closed_runs(most=_RUNS_TO_RECALL):
            history.learn(run)
            if imported_at != self._import_learnt and _is_imported(run):
                self._stale[name_key(run.job)] = replace(run.job, workload=None)
        self.history, self._recalled, self._import_learnt = history, True, imported_at
        self._taught.clear()

    def learn(self, runs: Iterable[Run]) -> None:
        for run in runs:
            job = run.job
            if job.key in self._taught:
                continue
            self._taught.add(job.key)
            self.history.learn(run)
            if job.workload:
                family = job.workload.family
                self._stale[job.workload.key] = job
                self._stale[family] = replace(job, workload=Workload("", family))

    def add_to(self, changes: Changes) -> None:
        suspension = Forecast(suspended=self.history.track_record.suspended)
        if suspension != self._suspension:
            changes.forecasts[EVERY_WORKLOAD] = suspension
        for key, job in self._stale.items():
            forecast = self.history.forecast(job)
            # A site-wide stop is stored once, so that it also ends for all at once.
            if forecast.suspended == suspension.suspended:
                forecast = replace(forecast, suspended=None)
            changes.forecasts[key] = forecast
        changes.states[_IMPORT_LEARNT] = self._import_learnt

    def saved(self, changes: Changes) -> None:
        self._suspension = changes.forecasts.get(EVERY_WORKLOAD, self._suspension)
        self._stale.clear()
        self._taught.clear()


def _is_imported(run: Run) -> bool:
    return run.usage is not None and run.usage.origin in (Origin.JOBSTATS, Origin.SACCT)
