"""A Ray process's line to the service. No failure of it is ever the caller's problem."""

import atexit
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

from gputrim.common.config.root import Config, load_config
from gputrim.common.records.codec import decode, encode
from gputrim.common.service.client import ServiceClient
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


class Link:
    """After one failure nobody waits for the service again, until a report gets through."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.left_alone: deque[tuple[Known, str]] = deque()  # with each task's or actor's id
        self.started: deque[Started] = deque()
        self._clients = threading.local()
        self._answering = True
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
        for start in range(0, len(requests), _MOST_WORKLOADS):
            batch = requests[start : start + _MOST_WORKLOADS]
            body = f"[{','.join(map(encode, batch))}]"
            answer = self._post(GRANTS_PATH, body, list[Grant]) if self._answering else None
            grants += answer or [Grant()] * len(batch)
        for request, grant in zip(requests, grants, strict=True):
            say_once(grant.notice, about=(request.name, grant.gpus is None))
        return grants

    def flush(self) -> None:
        with self._flushing:
            while self.started or self.left_alone:
                ids: defaultdict[Known, list[str]] = defaultdict(list)
                for _ in range(min(len(self.left_alone), _MOST_IDS)):
                    known, work_id = self.left_alone.popleft()
                    ids[known].append(work_id)
                    if len(ids) == _MOST_WORKLOADS:
                        break
                count = min(len(self.started), _MOST_IDS)
                self._report(ids, [self.started.popleft() for _ in range(count)])
                if not self._answering:
                    self.left_alone.clear()
                    self.started.clear()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_EVERY_S)
            self.flush()

    def _report(self, ids: Mapping[Known, list[str]], started: list[Started]) -> None:
        alike: defaultdict[int, list[Known]] = defaultdict(list)
        for known in ids:
            alike[id(known.request)].append(known)
        groups = list(alike.values())
        left = [LeftAlone(each[0].request, {k.arguments: ids[k] for k in each}) for each in groups]
        answer = self._post(REPORT_PATH, encode(Report(left, started)), list[Advice])
        stale_s = time.monotonic() + _FRESH_S
        for group, advice in zip(groups, answer or (), strict=False):
            say_once(advice.notice, about=(group[0].request.name, True))
            for known in group:
                known.trimmed_gpus, known.stale_s = (
                    advice.trimmed_gpus.get(known.arguments),
                    stale_s,
                )

    def _post(self, path: str, body: str, answer: type[T]) -> T | None:
        if not hasattr(self._clients, "own"):
            self._clients.own = ServiceClient(self.config, self.config.ray.timeout_s)
        try:
            reply = decode(answer, self._clients.own.send("POST", path, body.encode()))
        except Exception as error:
            stepping_aside(error)
            self._answering = False
            return None
        self._answering = True
        return reply


@cache
def link() -> Link:
    return Link(load_config())
