"""The submitter's side of the job queue. With no service, jobs go straight to Ray."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Any, TextIO

import aiohttp

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode, encode
from gputrim.common.service.client import RefusedError, ServiceClient, ServiceUnavailableError
from gputrim.ray_integration.admission.jobs import hand_over, last_line, offer
from gputrim.ray_integration.admission.messages import (
    CANCEL_PATH,
    JOBS_PATH,
    JobOrder,
    JobStatus,
    Stage,
)
from gputrim.ray_integration.admission.standby import SILENCE_S
from gputrim.ray_integration.private.dashboard import job_client, upload_files
from gputrim.ray_integration.private.gcs import Gcs
from gputrim.ray_integration.tables import SubmissionRow

_POLL_S = 0.5
_TIMEOUT_S = 10


class QueueClient:
    def __init__(self, config: Config, dashboard: str | None, say: Callable[[str], None]) -> None:
        self._service = ServiceClient(config, _TIMEOUT_S)
        self._ray_address = config.ray.address
        self._dashboard = dashboard
        self._say = say

    @cached_property
    def _ray(self) -> Any:
        named = self._dashboard or os.environ.get("RAY_API_SERVER_ADDRESS")
        url = named or os.environ.get("RAY_ADDRESS", "")
        if named or url.startswith(("http://", "https://")):
            return job_client(url)
        return job_client(Gcs(self._ray_address).dashboard_url())

    def upload(self, runtime_env: dict[str, Any]) -> dict[str, Any]:
        try:
            return upload_files(self._ray, runtime_env) if runtime_env else {}
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise GputrimError(f"cannot prepare the runtime environment: {error}") from error

    def submit(self, order: JobOrder, *, until_started: bool) -> JobStatus:
        """Returns no sooner than the job is sure to start, whatever happens to the service."""
        try:
            status = self._ask("POST", encode(order).encode())
        except ServiceUnavailableError as error:
            return self._bypass(order, error, until_started=until_started)
        if until_started:
            self._say(f"job {order.id} is {status.stage}; it goes on if you leave")
        answered_s, told = time.monotonic(), set()
        while status.needs_service or (until_started and status.stage.is_waiting):
            if status.reason and status.held_by not in told:
                told.add(status.held_by)
                self._say(status.reason)
            time.sleep(_POLL_S)
            try:
                status, answered_s = self._ask("GET", job=order.id), time.monotonic()
            except ServiceUnavailableError as error:
                if time.monotonic() - answered_s > SILENCE_S:
                    return self._bypass(order, error, until_started=until_started)
        if status.stage in (Stage.REFUSED, Stage.CANCELLED):
            raise GputrimError(status.reason or f"job {order.id} was {status.stage}")
        return status

    def cancel(self, job_id: str) -> JobStatus:
        return JobStatus(**self._service.post(CANCEL_PATH, {"job": job_id}))

    def follow(self, job_id: str, output: TextIO) -> dict[str, Any]:
        """Copies its output until it ends, and says how it ended."""

        async def copy() -> None:
            async for text in self._ray.tail_job_logs(job_id):
                print(text, end="", file=output, flush=True)

        try:
            asyncio.run(copy())
            while not (info := self._ray.get_job_info(job_id)).status.is_terminal():
                time.sleep(_POLL_S)
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            raise GputrimError(
                f"lost sight of job {job_id}, which may still run: {error}"
            ) from error
        return {
            "id": job_id,
            "status": info.status.value,
            "exit_code": info.driver_exit_code,
            "message": (info.message or "").partition("\n")[0],
        }

    def _ask(self, method: str, body: bytes = b"", **params: str) -> JobStatus:
        try:
            return decode(JobStatus, self._service.send(method, JOBS_PATH, body, params))
        except RefusedError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise ServiceUnavailableError(f"the service cannot queue it: {error}") from error
            raise

    def _bypass(self, order: JobOrder, cause: Exception, *, until_started: bool) -> JobStatus:
        self._say(f"job {order.id} goes straight to Ray, because {cause}")
        try:
            hand_over(self._ray, order)
        except (OSError, RuntimeError) as error:
            raise GputrimError(f"Ray's dashboard did not take it: {last_line(error)}") from error
        while until_started and not self._has_started(order):
            time.sleep(_POLL_S)
        return JobStatus(id=order.id, stage=Stage.SUBMITTED)

    def _has_started(self, order: JobOrder) -> bool:
        try:
            with suppress(RuntimeError):  # the standby may be offering it again just now
                info = self._ray.get_job_info(order.id)
                return offer(self._ray, order, SubmissionRow.of(dict(info)))
        except OSError as error:
            raise GputrimError(f"lost sight of job {order.id}: {error}") from error
        return False
