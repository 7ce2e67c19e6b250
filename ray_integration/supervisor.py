"""The actor behind a trimmed task's object reference.

Ray retries a task with the resources that it first had. So the caller gets the reference of a
call to this actor, which submits the task with its share and, if need be, again as it asked.
Each submitting process has its own, so tasks still end with their owner. It holds no resources.
"""

import asyncio
import pickle
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, TaskCancelledError, UnserializableException

from gputrim.common.config.root import Config
from gputrim.ray_integration.failures import is_out_of_gpu_memory
from gputrim.ray_integration.link import Link
from gputrim.ray_integration.messages import Grant, Request
from gputrim.ray_integration.notices import say_once
from gputrim.ray_integration.options import granted_options
from gputrim.ray_integration.parcel import forwarded, opened_on_arrival, share_notes
from gputrim.ray_integration.private import calls
from gputrim.ray_integration.private.attempt import Parcel, attempt

_GATHER_S = 0.02  # a burst is judged and placed as a whole
_REPORTS_EVERY_S = 1.1  # Ray's own report of the tasks that a process owns
_WAIT_FOR_TYPE_S = 600  # long enough for a cloud to start a node


class Task(NamedTuple):
    """What the calls of one function with one set of options have in common."""

    request: Request
    options: Mapping[str, Any]
    returns: int


class _Call(NamedTuple):
    function: Any  # pickled, or a reference to that
    arguments: Parcel
    references: list[Any]


class Supervisor:
    def __init__(self, config: Config) -> None:
        """`config` is its caller's: the node that it runs on may name no file."""
        self._link = Link(config)
        # A fresh process for each attempt, as Ray gives GPU tasks, so that its memory is freed.
        self._attempt = ray.remote(max_calls=1)(attempt)
        self._asking: list[tuple[Request, asyncio.Future[Grant]]] = []
        self._running: dict[str, Any] = {}  # by the id of the call to `run`
        self._ended_s = 0.0
        self._answerer: asyncio.Task[None] | None = None

    async def ready(self) -> None:
        pass

    async def run(self, packed: list[Any]) -> Any:
        pickled_task, function, references, data, buffers, inner = packed
        task: Task = pickle.loads(pickled_task)
        call = _Call(function, forwarded((data, buffers, inner)), references)
        grant = await self._grant(task.request)
        try:
            parcels = await self._try_then_rerun(task, call, grant)
            results = [opened_on_arrival(parcel) for parcel in parcels]
        except RayTaskError as error:
            results = [calls.as_result(task.request.name, error)] * task.returns
        return results[0] if task.returns == 1 else results

    @ray.method(concurrency_group="control")  # type: ignore[untyped-decorator]
    async def kill(self, call_id: str) -> None:
        if running := self._running.get(call_id):
            ray.cancel(running, force=True)

    async def settle(self) -> None:
        """Returns once it has nothing to do, and Ray and the service have heard of all it did."""
        await asyncio.to_thread(self._link.flush)
        while self._running or self._asking or time.monotonic() < self._ended_s + _REPORTS_EVERY_S:
            await asyncio.sleep(0.1)

    async def _try_then_rerun(self, task: Task, call: _Call, grant: Grant) -> list[Parcel]:
        def submit(options: Mapping[str, Any], share_mib: int | None, *, is_rerun: bool) -> Any:
            share = (str(share_notes(self._link.config.run_dir)), share_mib) if share_mib else None
            given = (call.function, call.arguments, task.returns, share, *call.references)
            named = {"name": options.get("name") or task.request.name, "num_returns": 1}
            running = calls.submit_unhooked(self._attempt, given, {**options, **named})
            self._link.note_start(task.request, grant, calls.id_of(running), is_rerun=is_rerun)
            return running

        if grant.gpus is None:
            return await self._result(submit(task.options, None, is_rerun=False))
        try:
            once = granted_options(task.options, grant) | {"max_retries": 0}
            return await self._result(submit(once, grant.share_mib, is_rerun=False), grant.gpu_type)
        except Exception as error:
            if not (cause := _cause_for_rerun(error, task.options)):
                raise
            # A whole card of another type might hold less than its owner stated.
            keeps_type = task.request.stated_memory_mib and isinstance(error, RayTaskError)
        line = f"gputrim: {task.request.name} {cause} on its share, so it reruns as asked."
        say_once(line, about=line)
        whole = granted_options(
            task.options, Grant(gpu_type=grant.gpu_type if keeps_type else None)
        )
        return await self._result(submit(whole, None, is_rerun=True))

    async def _result(self, running: Any, gpu_type: str | None = None) -> list[Parcel]:
        call_id = ray.get_runtime_context().get_task_id()
        self._running[call_id] = running
        result: asyncio.Future[list[Parcel]] = asyncio.wrap_future(running.future())
        # A kill may arrive after its call was cancelled, so the entry lasts as long as the task.
        result.add_done_callback(lambda _: self._forget(call_id, running, result))
        patience_s = _WAIT_FOR_TYPE_S if gpu_type else None
        try:
            while not (await asyncio.wait([result], timeout=patience_s))[0]:
                if f"accelerator_type:{gpu_type}" not in _resources(int(time.monotonic())):
                    ray.cancel(running)
                    raise RayError(f"no {gpu_type} is left")
        except asyncio.CancelledError:
            ray.cancel(running)
            raise
        return result.result()

    def _forget(self, call_id: str, running: Any, result: asyncio.Future[list[Parcel]]) -> None:
        self._ended_s = time.monotonic()
        result.exception()  # read, so that asyncio does not log it
        if self._running.get(call_id) is running:
            del self._running[call_id]

    async def _grant(self, request: Request) -> Grant:
        answer: asyncio.Future[Grant] = asyncio.get_running_loop().create_future()
        self._asking.append((request, answer))
        if not self._answerer or self._answerer.done():
            self._answerer = asyncio.create_task(self._answer_all())
        return await answer

    async def _answer_all(self) -> None:
        while self._asking:
            await asyncio.sleep(_GATHER_S)
            asking, self._asking = self._asking, []
            grants = await asyncio.to_thread(self._link.grants, [request for request, _ in asking])
            for (_, answer), grant in zip(asking, grants, strict=True):
                if not answer.cancelled():
                    answer.set_result(grant)


@lru_cache(1)
def _resources(_second: int) -> Mapping[str, float]:
    return dict(ray.cluster_resources())


def _cause_for_rerun(error: Exception, options: Mapping[str, Any]) -> str | None:
    """An exception of the user's own is rerun only if Ray would have retried it."""
    if isinstance(error, TaskCancelledError):
        return None
    if not isinstance(error, RayTaskError | UnserializableException):
        return "was stopped"  # by the guard, a crash, the loss of its node, or a fault of ours
    if is_out_of_gpu_memory(str(error)):
        return "ran out of GPU memory"
    retried = options.get("retry_exceptions")
    if isinstance(retried, list | tuple):
        retried = isinstance(getattr(error, "cause", None), tuple(retried))
    return "failed" if retried and options.get("max_retries") != 0 else None


def start_supervisor(config: Config) -> Any:
    actor = ray.remote(concurrency_groups={"control": 1})(Supervisor)
    return actor.options(
        num_cpus=0,
        lifetime="non_detached",
        max_concurrency=1_000_000,
        # Should it be killed, its tasks die with it and are submitted again.
        max_restarts=-1,
        max_task_retries=3,
        scheduling_strategy=calls.soft_affinity(ray.get_runtime_context().get_node_id()),
    ).remote(config)
