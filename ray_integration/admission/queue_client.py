"""The submitter's side of the job queue. With no service, jobs go straight to Ray."""

import asyncio
import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TextIO

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode, encode
from gputrim.common.service.client import ServiceClient, ServiceUnavailableError
from gputrim.ray_integration.admission import private
from gputrim.ray_integration.admission.jobs import hand_over
from gputrim.ray_integration.admission.messages import (
    CANCEL_PATH,
    JOBS_PATH,
    JobOrder,
    JobStatus,
    Stage,
)

_POLL_S = 0.5
_TIMEOUT_S = 10
_GIVE_UP_AFTER_S = 30  # long enough for the service to restart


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
            return private.job_client(url)
        return private.Cluster(self._ray_address).job_client()

    def upload(self, runtime_env: dict[str, Any]) -> dict[str, Any]:
        try:
            return private.upload_files(self._ray, runtime_env) if runtime_env else {}
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise GputrimError(f"cannot prepare the runtime environment: {error}") from error

    def submit(self, order: JobOrder) -> JobStatus:
        try:
            return decode(JobStatus, self._service.send("POST", JOBS_PATH, encode(order).encode()))
        except ServiceUnavailableError as error:
            return self._bypass(order, error)

    def cancel(self, job_id: str) -> JobStatus:
        return JobStatus(**self._service.post(CANCEL_PATH, {"job": job_id}))

    def wait_for_turn(self, order: JobOrder) -> None:
        answered_s, told = time.monotonic(), set()
        while True:
            try:
                status = JobStatus(**self._service.get(JOBS_PATH, job=order.id))
            except ServiceUnavailableError as error:
                if time.monotonic() - answered_s > _GIVE_UP_AFTER_S:
                    self._bypass(order, error)
                    return
            else:
                answered_s = time.monotonic()
                if status.stage == Stage.SUBMITTED:
                    return
                if status.stage != Stage.QUEUED:
                    raise GputrimError(status.reason or f"job {order.id} was {status.stage}")
                if status.reason and status.held_by not in told:
                    told.add(status.held_by)
                    self._say(status.reason)
            time.sleep(_POLL_S)

    def follow(self, job_id: str, output: TextIO) -> dict[str, Any]:
        """Copies its output until it ends, and says how it ended."""

        async def copy() -> None:
            async for text in self._ray.tail_job_logs(job_id):
                print(text, end="", file=output, flush=True)

        try:
            asyncio.run(copy())
            while not (info := self._ray.get_job_info(job_id)).status.is_terminal():
                time.sleep(_POLL_S)
        except (OSError, RuntimeError) as error:
            raise GputrimError(
                f"lost sight of job {job_id}, which may still run: {error}"
            ) from error
        return {
            "id": job_id,
            "status": info.status.value,
            "exit_code": info.driver_exit_code,
            "message": (info.message or "").partition("\n")[0],
        }

    def _bypass(self, order: JobOrder, cause: Exception) -> JobStatus:
        self._say(f"the job goes straight to Ray, because {cause}")
        try:
            hand_over(self._ray, order)
        except OSError as error:
            raise GputrimError(f"Ray's dashboard did not answer: {error}") from error
        return JobStatus(id=order.id, stage=Stage.SUBMITTED)
