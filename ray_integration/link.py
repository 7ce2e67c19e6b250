"""A Ray process's line to the service. No failure of it is ever the caller's problem."""

import atexit
import contextlib
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

from gputrim.common.config.root import Config, load_config
from gputrim.common.records.codec import decode, encode
from gputrim.common.service.client import ServiceClient, ServiceUnavailableError
from gputrim.ray_integration.messages import (
    GRANTS_PATH,
    REPORT_PATH,
    Advice,
    Grant,
    LeftAlone,
    Report,
    Request,
    Started,
)
from gputrim.ray_integration.notices import say_once, stepping_aside

T = TypeVar("T")

_FLUSH_EVERY_S = 0.25
_MOST_WORKLOADS = 500  # in one message, so that the service answers within the timeout
_MOST_IDS = 20_000
_MOST_KEPT = 100_000  # while the service is away
_FRESH_S = 1.0
# A question holds the caller up for about 2 ms, so a burst of new workloads may ask only a few.
_QUESTIONS_AT_ONCE = 5
_QUESTIONS_PER_S = 10


class Known:
    """A request with one set of arguments, and the last advice about it."""

    __slots__ = ("arguments", "request", "stale_s", "trimmed_gpus")

    def __init__(self, request: Request, arguments: str, trimmed_gpus: float | None = None) -> None:
        self.request = request
        self.arguments = arguments
        self.trimmed_gpus = trimmed_gpus
        self.stale_s = 0.0


_Batch = tuple[Mapping[Known, list[str]], list[Started], str]  # the last is the report's id


class Link:
    """After one failure nobody waits for the service again, until it answers in the background."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.left_alone: deque[tuple[Known, str]] = deque(maxlen=_MOST_KEPT)  # each with its id
        self.started: deque[Started] = deque(maxlen=_MOST_KEPT)
        self._clients = threading.local()
        self._answering = True
        self._unheard: _Batch | None = None
        self._next_question_s = 0.0
        self._flushing = threading.Lock()
        threading.Thread(target=self._keep_flushing, name="gputrim", daemon=True).start()
        atexit.register(self.flush)

    def trimmed_gpus(self, known: Known) -> float | None:
        """None unless it is worth asking for a grant."""
        now_s = time.monotonic()
        if now_s > known.stale_s and now_s > self._next_question_s and self._answering:
            earliest_s = now_s - _QUESTIONS_AT_ONCE / _QUESTIONS_PER_S
            self._next_question_s = max(self._next_question_s, earliest_s) + 1 / _QUESTIONS_PER_S
            self._report({known: []}, [])
        return known.trimmed_gpus if self._answering else None

    def grants(self, requests: Sequence[Request]) -> list[Grant]:
        grants: list[Grant] = []
        with contextlib.suppress(Exception):
            while self._answering and len(grants) < len(requests):
                batch = requests[len(grants) : len(grants) + _MOST_WORKLOADS]
                grants += self._post(GRANTS_PATH, batch, list[Grant])
        grants += [Grant()] * (len(requests) - len(grants))
        for request, grant in zip(requests, grants, strict=True):
            say_once(grant.notice, about=(request.name, grant.gpus is None))
        return grants

    def note_start(
        self, request: Request, grant: Grant, work_id: str, *, is_rerun: bool = False
    ) -> None:
        if grant.ticket:
            self.started.append(Started(grant.ticket, work_id, is_rerun))
        else:
            self.left_alone.append((Known(request, request.arguments), work_id))

    def flush(self) -> None:
        with self._flushing:
            while batch := self._unheard or self._next_batch():
                self._unheard = None if self._report(*batch) else batch
                if self._unheard:
                    return

    def _next_batch(self) -> _Batch | None:
        ids: defaultdict[Known, list[str]] = defaultdict(list)
        for _ in range(min(len(self.left_alone), _MOST_IDS)):
            known, work_id = self.left_alone.popleft()
            ids[known].append(work_id)
            if len(ids) == _MOST_WORKLOADS:
                break
        started = [self.started.popleft() for _ in range(min(len(self.started), _MOST_IDS))]
        return (ids, started, secrets.token_hex(8)) if ids or started else None

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_EVERY_S if self._answering else _FRESH_S)
            if not self._answering:
                self._report({}, [])
            if self._answering:
                self.flush()

    def _report(
        self, ids: Mapping[Known, list[str]], started: list[Started], report_id: str = ""
    ) -> bool:
        """False if the service may not have heard it."""
        alike: defaultdict[int, list[Known]] = defaultdict(list)
        for known in ids:
            alike[id(known.request)].append(known)
        groups = list(alike.values())
        left = [LeftAlone(each[0].request, {k.arguments: ids[k] for k in each}) for each in groups]
        try:
            answer = self._post(REPORT_PATH, Report(left, started, report_id), list[Advice])
        except Exception as error:
            return not isinstance(error, ServiceUnavailableError)
        stale_s = time.monotonic() + _FRESH_S
        for group, advice in zip(groups, answer, strict=False):
            say_once(advice.notice, about=(group[0].request.name, True))
            for known in group:
                known.trimmed_gpus = advice.trimmed_gpus.get(known.arguments)
                known.stale_s = stale_s
        return True

    def _post(self, path: str, message: object, answer: type[T]) -> T:
        try:
            if not hasattr(self._clients, "own"):
                self._clients.own = ServiceClient(self.config, self.config.ray.timeout_s)
            if isinstance(message, Sequence):
                body = f"[{','.join(map(encode, message))}]"
            else:
                body = encode(message)
            reply = decode(answer, self._clients.own.send("POST", path, body.encode()))
        except Exception as error:
            stepping_aside(error)
            self._answering = False
            raise
        self._answering = True
        return reply


@cache
def link() -> Link:
    return Link(load_config())
