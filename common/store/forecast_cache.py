"""Forecasts in memory, for a process that must answer a submission without a query."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gputrim.common.predict.names import name_key
from gputrim.common.predict.recent import Recent
from gputrim.common.records.codec import decode
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job

if TYPE_CHECKING:
    from gputrim.common.store.store import Store

# Under this key stands what holds for every workload: that trimming is suspended.
EVERY_WORKLOAD = "*"
# About 130 MB. A workload that drops out is left alone until it has run again.
_MOST_FORECASTS = 200_000


class ForecastCache:
    def __init__(self) -> None:
        self._revision = 0
        self._records: Recent[str] = Recent(_MOST_FORECASTS)  # decoded only when asked for
        self._suspended: str | None = None

    def refresh(self, store: "Store") -> None:
        self._revision, changed = store.forecasts(self._revision, _MOST_FORECASTS)
        for key, record in changed.items():
            self._records.put(key, record)
        everywhere = store.forecast(EVERY_WORKLOAD)  # by name, since it may be the oldest of all
        self._suspended = everywhere.suspended if everywhere else None

    def get(self, job: Job) -> Forecast | None:
        """The workload's own forecast, else its relatives', else one from imported history."""
        find, workload = self._records.get, job.workload
        record = (workload and (find(workload.key) or find(workload.family))) or find(name_key(job))
        forecast = decode(Forecast, record) if record else None
        if self._suspended:
            return replace(forecast or Forecast(), suspended=self._suspended)
        return forecast
