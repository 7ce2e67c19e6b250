"""How a policy or an integration takes part in the service."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gputrim.common.records.decisions import Decision, JournalEntry
from gputrim.common.records.jobs import Snapshot
from gputrim.common.records.runs import Run

if TYPE_CHECKING:
    from fastapi import APIRouter

    from gputrim.common.service.service import Service


class Feature:
    """Routes run on the API's threads, and all else on the control loop.

    A feature that raises is logged and counted, and the others go on.
    """

    def __init__(self, service: "Service") -> None:
        self.service = service

    def routes(self, router: "APIRouter") -> None:
        """Adds API routes. Every one requires a caller who has proved who they are."""

    def start(self) -> None:
        """Called once this service is known to be the only one acting."""

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        return ()

    def decided(self, entries: Sequence[JournalEntry]) -> None:
        """What came of this feature's new decisions. Repeats are not among them."""

    def run_closed(self, run: Run) -> None:
        """Called at most once for a run, when it is complete and stored."""

    def stop(self) -> None:
        pass
