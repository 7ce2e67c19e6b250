"""A driver's gated tasks and actors, and the thread that asks the service to admit them."""

import atexit
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import islice
from typing import Any, Self

import httpx
import ray

from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.decisions import Mode
from gputrim.common.records.jobs import Kind
from gputrim.common.service.client import RefusedError, ServiceClient
from gputrim.ray_integration.admission.jobs import ADMITTED_KEY, CLASS_KEY
from gputrim.ray_integration.admission.latch import WINDOW, Latch
from gputrim.ray_integration.admission.messages import (
    GATE_PATH,
    Answer,
    Holding,
    Knock,
    Tenant,
    Ticket,
)
from gputrim.ray_integration.gate import Send
from gputrim.ray_integration.notices import say_once
from gputrim.ray_integration.owner import current_owner
from gputrim.ray_integration.private import gate, process
from gputrim.ray_integration.private.calls import id_of

_POLL_S = 0.1
_HEARTBEAT_S = 1.0
_TIMEOUT_S = 5.0
_ABSENT_SERVICE_S = 5.0
_SLOW_SERVICE_S = 20.0
_ASK_AGAIN_S = 10.0
_OFFERED = 32  # more than it holds, so that its holding can double with each answer


@dataclass(slots=True)
class _Work:
    ticket: Ticket
    inputs: list[Any]  # references that it still waits for
    result: Any = None  # a task's reference; None if there is none to watch
    actor_id: str | None = None  # its handle would keep it alive


class Line:
    def __init__(self, session: object, tenant: Tenant) -> None:
        self._session, self._tenant = session, tenant
        self._driver = ray.get_runtime_context().get_job_id()
        self._config = load_config()
        self._latch: Latch | None = None
        self._lock = threading.RLock()
        self._next_number = 0
        self._waiting: dict[int, _Work] = {}
        self._holding: dict[int, _Work] = {}
        self._passed: set[int] = set()  # open, though an earlier gate is still shut
        self._answered_s = self._actors_checked_s = time.monotonic()
        self.is_gated = (self._config.fair_share.mode or self._config.mode) is Mode.ENFORCE
        self._hasty = ServiceClient(self._config, self._config.ray.timeout_s)
        self.is_gated = self._ask(self._hasty, self._knock(())).gated
        threading.Thread(target=self._keep_going, name="gputrim-gate", daemon=True).start()
        atexit.register(self._leave)

    @classmethod
    def open(cls, session: object) -> Self | None:
        """None in a job that was admitted whole."""
        metadata, owner = process.job_metadata(), current_owner()
        if metadata.get(ADMITTED_KEY):
            return None
        named = metadata.get(CLASS_KEY) or os.environ.get("GPUTRIM_CLASS", "")
        return cls(session, Tenant(user=owner.user, account=owner.account, priority_class=named))

    def submit(self, send: Send, arguments: Sequence[Any], gpus: float) -> Any:
        with self._lock:
            self._latch = self._latch or Latch()
            number = self._next_number
            self._next_number += 1
            self._passed.add(number)  # in case `send` raises
            sent = send({gate.GATE_ARGUMENT: self._latch.gate(number)})
            self._passed.remove(number)
            inputs = [value for value in arguments if isinstance(value, ray.ObjectRef)]
            if isinstance(sent, ray.actor.ActorHandle):
                work = _Work(Ticket(number, Kind.ACTOR, gpus), inputs, actor_id=id_of(sent))
            else:
                work = _Work(Ticket(number, Kind.TASK, gpus), inputs, _last_reference(sent))
            self._waiting[number] = work
            return sent

    def _keep_going(self) -> None:
        client = ServiceClient(self._config, _TIMEOUT_S)
        knocked, knocked_s = self._knock(()), time.monotonic()
        while True:
            time.sleep(_POLL_S if self.is_gated else _HEARTBEAT_S)
            try:
                # Always in this order: `submit` holds ours while Ray takes its own.
                with self._lock, process.while_connected(self._session) as connected:
                    if not connected:
                        break
                    knock = self._knock(self._ready())
                pause_s = _HEARTBEAT_S if knock.holding or self._waiting else _ASK_AGAIN_S
                if knock.waiting or knock != knocked or time.monotonic() - knocked_s > pause_s:
                    knocked, knocked_s = knock, time.monotonic()
                    self._follow(self._ask(client, knock))
            except Exception as error:
                say_once(f"gputrim: GPU work is not gated: {error}", about="gate")
                self._follow(Answer())
        self._leave()

    def _ready(self) -> list[Ticket]:
        """Forgets what has ended, and lists the first work that lacks nothing but its turn."""
        window = list(islice(self._waiting.values(), WINDOW))
        watched = [*window, *self._holding.values()]
        references = {work.result for work in watched if work.result}
        references.update(reference for work in window for reference in work.inputs)
        listed = list(references)
        done = set(
            listed and ray.wait(listed, num_returns=len(listed), timeout=0, fetch_local=False)[0]
        )
        ended = [work for work in watched if work.result in done]
        if time.monotonic() - self._actors_checked_s > _HEARTBEAT_S:
            self._actors_checked_s = time.monotonic()
            ended += [work for work in watched if work.actor_id and process.has_died(work.actor_id)]
        for work in ended:
            self._holding.pop(work.ticket.number, None)
            if self._waiting.pop(work.ticket.number, None):  # cancelled
                self._passed.add(work.ticket.number)
        for work in window:
            work.inputs = [reference for reference in work.inputs if reference not in done]
        ready = (
            ticket
            for ticket in (work.ticket for work in window if not work.inputs)
            if ticket.number in self._waiting and ticket.number - WINDOW not in self._waiting
        )
        return list(islice(ready, _OFFERED + len(self._holding)))

    def _knock(self, ready: Sequence[Ticket]) -> Knock:
        sizes = Counter((work.ticket.kind, work.ticket.gpus) for work in self._holding.values())
        holding = tuple(Holding(kind, gpus, count) for (kind, gpus), count in sizes.items())
        return Knock(
            driver=self._driver, tenant=self._tenant, waiting=tuple(ready), holding=holding
        )

    def _ask(self, client: ServiceClient, knock: Knock) -> Answer:
        """Opening the gates cannot be undone, so a slow or restarting service gets some time."""
        try:
            answer = decode(Answer, client.send("POST", GATE_PATH, encode(knock).encode()))
        except GputrimError as error:
            if isinstance(error, RefusedError) and error.status == HTTPStatus.TOO_MANY_REQUESTS:
                return Answer(gated=True)
            if isinstance(error.__cause__, httpx.TimeoutException):
                patience_s = _SLOW_SERVICE_S
            else:
                patience_s = _ABSENT_SERVICE_S if self._waiting else 0
            if self.is_gated and time.monotonic() - self._answered_s < patience_s:
                return Answer(gated=True)
            if self._waiting:
                say_once(f"gputrim: waiting work starts now: {error}", about="gate")
            return Answer()
        self._answered_s = time.monotonic()
        return answer

    def _follow(self, answer: Answer) -> None:
        if answer.notice:
            say_once(f"gputrim: GPU work is held. {answer.notice}", about=answer.notice_about)
        with self._lock, process.while_connected(self._session) as connected:
            self.is_gated = answer.gated
            if not answer.gated:
                # The service counts these from Ray's own tables, if it comes back.
                self._waiting.clear()
                self._holding.clear()
            for number in answer.admitted:
                if work := self._waiting.pop(number, None):
                    self._passed.add(number)
                    if work.result or work.actor_id:
                        self._holding[number] = work
            below = next(iter(self._waiting), self._next_number)
            self._passed = {number for number in self._passed if number > below}
            if connected and self._latch:
                self._latch.open(below, self._passed)

    def _leave(self) -> None:
        """Gives its room back at once. Otherwise the service would notice only its silence."""
        if self.is_gated and self._latch:
            self.is_gated = False
            self._ask(self._hasty, Knock(driver=self._driver, tenant=self._tenant))


def _last_reference(sent: Any) -> Any:
    if isinstance(sent, ray.ObjectRefGenerator):
        return sent.completed()
    return sent[-1] if isinstance(sent, list) else sent
