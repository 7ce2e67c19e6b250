"""A Ray process's line to the service. No failure of it is ever the caller's problem."""

import atexit
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from gputrim.common.config.root import load_config
from gputrim.common.records.codec import decode, encode
from gputrim.common.service.client import ServiceClient
from gputrim.ray_integration.messages import (
    GRANTS_PATH,
    SUBMITTED_PATH,
    Advice,
    Grant,
    Request,
    Submitted,
)
from gputrim.ray_integration.notices import say_once, stepping_aside

T = TypeVar("T")

_FLUSH_EVERY_S = 0.25
_BATCH = 500  # so that the service answers within the timeout
_FRESH_S = 1.0
# A question holds the caller up for about 2 ms, so a burst of new workloads may ask only a few.
_QUESTIONS_AT_ONCE = 20
_QUESTIONS_PER_S = 10


class Known:
    """A request, and the last advice about it."""

    __slots__ = ("advised_s", "may_trim", "request", "trimmed_gpus")

    def __init__(self, request: Request, like: "Known | None" = None) -> None:
        """Until the service has spoken, the advice about `like` stands in."""
        self.request = request
        self.may_trim: bool = bool(like and like.may_trim and request.may_change)
        self.trimmed_gpus: float | None = like.trimmed_gpus if like else None
        self.advised_s = -_FRESH_S


class Link:
    """After one failure nobody waits for the service again, until a report gets through."""

    def __init__(self) -> None:
        self.config = load_config()
        self._timeout_s = self.config.ray.timeout_s
        self._clients = threading.local()
        self._answering = True
        self._questions, self._counted_s = float(_QUESTIONS_AT_ONCE), time.monotonic()
        self._left_alone: deque[tuple[Known, str]] = deque()
        self._granted: deque[Submitted] = deque()
        self._flushing = threading.Lock()
        threading.Thread(target=self._keep_flushing, name="gputrim", daemon=True).start()
        atexit.register(self.flush)

    def may_trim(self, known: Known) -> bool:
        now_s = time.monotonic()
        if now_s - known.advised_s > _FRESH_S and self._answering and self._may_ask(now_s):
            self._advise([known], [Submitted(request=known.request)])
        return known.may_trim and self._answering

    def grants(self, requests: Sequence[Request]) -> list[Grant]:
        grants: list[Grant] = []
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            answer = self._post(GRANTS_PATH, batch, list[Grant]) if self._answering else None
            grants += answer or [Grant()] * len(batch)
        for request, grant in zip(requests, grants, strict=True):
            say_once(grant.notice, about=(request.name, grant.gpus is None))
        return grants

    def left_alone(self, known: Known, work_id: str) -> None:
        self._left_alone.append((known, work_id))

    def report(self, submitted: Submitted) -> None:
        self._granted.append(submitted)

    def flush(self) -> None:
        with self._flushing:
            while self._granted or self._left_alone:
                ids: defaultdict[Known, list[str]] = defaultdict(list)
                for known, work_id in _take(self._left_alone):
                    ids[known].append(work_id)
                reports = [Submitted(request=k.request, ids=tuple(ids[k])) for k in ids]
                self._advise(list(ids), reports + _take(self._granted))
                if not self._answering:
                    self._left_alone.clear()
                    self._granted.clear()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_EVERY_S)
            self.flush()

    def _may_ask(self, now_s: float) -> bool:
        earned = (now_s - self._counted_s) * _QUESTIONS_PER_S
        self._questions, self._counted_s = min(self._questions + earned, _QUESTIONS_AT_ONCE), now_s
        allowed = self._questions >= 1
        self._questions -= allowed
        return allowed

    def _advise(self, knowns: Sequence[Known], reports: Sequence[Submitted]) -> None:
        answer = self._post(SUBMITTED_PATH, reports, list[Advice]) or ()
        for known, advice in zip(knowns, answer, strict=False):
            known.may_trim, known.advised_s = advice.may_trim, time.monotonic()
            known.trimmed_gpus = advice.gpus
            say_once(advice.notice, about=(known.request.name, True))

    def _post(self, path: str, records: Sequence[object], answer: type[T]) -> T | None:
        if not hasattr(self._clients, "own"):
            self._clients.own = ServiceClient(self.config, self._timeout_s)
        try:
            body = f"[{','.join(map(encode, records))}]"
            reply = decode(answer, self._clients.own.send("POST", path, body.encode()))
        except Exception as error:
            stepping_aside(error)
            self._answering = False
            return None
        self._answering = True
        return reply


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), _BATCH))]


@cache
def link() -> Link:
    return Link()
