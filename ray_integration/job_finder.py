"""Tells the agent which Ray worker each process on this node belongs to."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.measure.finder import JobFinder, LocalJob
from gputrim.ray_integration.parcel import share_notes
from gputrim.ray_integration.private.gcs import Gcs, RayUnavailableError
from gputrim.ray_integration.tables import NodeRow, WorkerRow

_WAIT_FOR_RAY_S = 300
_KEEP_NOTES_S = 60  # a worker may leave its note just after the list was taken


class RayJobFinder:
    def __init__(self, config: Config) -> None:
        self._gcs = Gcs(config.ray.address)
        self._name = config.agent.node
        self._notes = share_notes(config.run_dir)
        self._notes.mkdir(parents=True, exist_ok=True)
        self._raylet: NodeRow | None = None

    @property
    def node(self) -> str:
        """Waits for the node to join, since the agent may be started beside Ray or before it."""
        deadline_s = time.monotonic() + _WAIT_FOR_RAY_S
        while True:
            try:
                return self._own_raylet().label
            except RayUnavailableError:
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(1)

    def jobs(self) -> Sequence[LocalJob]:
        raylet = self._own_raylet()
        workers = self._gcs.workers([raylet]).get(raylet.id)
        if workers is None:
            self._raylet = None  # it may have been restarted
            raise RayUnavailableError("this node's raylet did not answer")
        self._drop_old_notes(workers)
        holders = [worker for worker in workers if worker.cards]
        children = _children_by_parent() if holders else {}
        return [
            LocalJob(worker.job_id, _family(worker.pid, children), self._share_mib(worker))
            for worker in holders
        ]

    def evict(self, job: LocalJob, gpu_pids: Sequence[int]) -> None:
        """Its supervisor reruns a task whose worker dies."""
        for pid in job.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def gpu_index(self, minor: int | None, position: int) -> int:
        """Ray numbers the cards that its node may use. Those are all, unless it was told."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if not all(entry.isdecimal() for entry in visible):
            return position
        return visible.index(str(position)) if str(position) in visible else len(visible) + position

    def _own_raylet(self) -> NodeRow:
        if self._raylet is None:
            nodes = self._gcs.nodes()
            if self._name:
                nodes = [node for node in nodes if node.label == self._name]
            else:
                found = psutil.net_if_addrs().values()
                addresses = {each.address for interface in found for each in interface}
                nodes = [n for n in nodes if n.ip in addresses and Path(n.socket).exists()]
                nodes = [node for node in nodes if node.total.get("GPU")] or nodes[:1]
            if not nodes:
                raise RayUnavailableError(f"no Ray node {self._name or 'on this machine'} is up")
            if len(nodes) > 1:
                names = ", ".join(node.label for node in nodes)
                raise GputrimError(f"several Ray nodes run here; set agent.node to one of {names}")
            self._raylet = nodes[0]
        return self._raylet

    def _share_mib(self, worker: WorkerRow) -> int | None:
        try:
            return int((self._notes / worker.id).read_text())
        except (OSError, ValueError):
            return None

    def _drop_old_notes(self, workers: Sequence[WorkerRow]) -> None:
        alive = {worker.id for worker in workers}
        for note in self._notes.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if note.name not in alive and time.time() - note.stat().st_mtime > _KEEP_NOTES_S:
                    note.unlink()


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        children.setdefault(process.info["ppid"], []).append(process.pid)
    return children


def _family(pid: int, children: dict[int, list[int]]) -> frozenset[int]:
    return frozenset({pid}).union(*(_family(child, children) for child in children.get(pid, ())))


def job_finder(config: Config) -> JobFinder:
    return RayJobFinder(config)
