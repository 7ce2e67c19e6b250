"""Which job each process on this node belongs to. Nothing that a user controls is believed."""

import contextlib
import logging
import os
import re
import signal
import socket
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from gputrim.common.config.root import Config
from gputrim.common.measure.finder import LocalJob
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration.client import CommandLineClient, JobRecord
from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.device_order import device_order
from gputrim.slurm_integration.safety.rerun import is_covered

log = logging.getLogger(__name__)

# v1: /slurm[_NODE]/uid_U/job_J/step_S    v2: /system.slice/[NODE_]slurmstepd.scope/job_J/step_S
# From 26.05 an opaque name may stand for job_J. Users own whatever lies under user@UID.service.
_JOB_CGROUP = re.compile(
    r"^\d+:[^:\n]*:(?:/(?!user@)[^/\n]+)*?"
    r"/(?:slurm(?:_(?P<v1>[^/\n]+))?/uid_\d+|(?:(?P<v2>[^/\n]+)_)?slurmstepd\.scope)"
    r"/(?:job_(?P<job>\d+)|(?P<opaque>s[0-9A-Z]{13}))(?P<rest>/.*)?$",
    re.MULTILINE,
)
_STEP_DAEMON = re.compile(r"/step_[^/]+/slurm")
_USUAL_CONFS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")  # the second: configless
_TIMEOUT_S = 5  # sampling waits for these commands
_RETRY_S = 30


def job_finder(config: Config) -> "SlurmJobFinder":
    commands = SlurmCommands(config.slurm.bin_dir, config.slurm.conf, _TIMEOUT_S)
    node = config.agent.node or _own_name(commands)
    named = (config.slurm.conf, os.environ.get("SLURM_CONF"), *_USUAL_CONFS)
    places = [Path(name) for name in named if name]
    conf = next((place for place in places if place.exists()), places[0])
    minors = device_order(conf.with_name("gres.conf"), node)
    return SlurmJobFinder(node, commands, config.run_dir / "jobs", minors)


class SlurmJobFinder:
    def __init__(
        self,
        node: str,
        commands: SlurmCommands,
        notes: Path,
        minors: Sequence[int] = (),
        proc: Path = Path("/proc"),
    ) -> None:
        self.node = node
        self._client = CommandLineClient(commands)
        self._notes = notes
        self._minors = minors
        self._proc = proc
        self._shares: dict[tuple[str, int], int | None] = {}
        self._ask_after_s = 0.0

    def jobs(self) -> list[LocalJob]:
        pids, opaque = self._by_cgroup()
        if opaque or not pids:
            for job_id, listed in self._by_slurmd().items():
                pids[job_id] |= listed
        shares = self._shares_mib(pids)
        return [LocalJob(id_, frozenset(own), shares.get(id_)) for id_, own in pids.items()]

    def evict(self, job: LocalJob, gpu_pids: Sequence[int]) -> None:
        # First the word for the epilog, since the script may well go on and exit 0.
        self._note(f"{job.job_id}.evicted").touch()
        for pid in gpu_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def gpu_index(self, minor: int | None, position: int) -> int:
        return self._minors.index(minor) if minor in self._minors else position

    def _by_cgroup(self) -> tuple[defaultdict[str, set[int]], bool]:
        pids: defaultdict[str, set[int]] = defaultdict(set)
        opaque = False
        for process in self._proc.glob("[0-9]*"):
            try:
                cgroups = os.fsdecode((process / "cgroup").read_bytes())
            except OSError:  # it has just ended
                continue
            found = _JOB_CGROUP.search(cgroups) if "slurm" in cgroups else None
            if found is None or (found["v1"] or found["v2"] or self.node) != self.node:
                continue
            if found["opaque"]:
                opaque = True
            elif not _STEP_DAEMON.fullmatch(found["rest"] or ""):
                pids[found["job"]].add(int(process.name))
        return pids, opaque

    def _by_slurmd(self) -> dict[str, set[int]]:
        """Asks this node's step daemons, and not the controller."""
        try:
            text = self._client.commands.run("scontrol", "listpids", node=self.node)
        except SlurmRefusedError as error:
            if "No job steps" in str(error):
                return {}
            raise
        pids = defaultdict(set)
        for pid, job_id in re.findall(r"^(\d+) +(\d+) ", text, re.MULTILINE):
            pids[job_id].add(int(pid))
        return pids

    def _shares_mib(self, job_ids: Collection[str]) -> dict[str, int | None]:
        """Only a job that the prolog noted has an epilog to rerun it. A note is one attempt's.

        The controller is asked only about a job whose note the TaskProlog has flagged for shards.
        """
        attempts = []
        for job_id in job_ids:
            with contextlib.suppress(FileNotFoundError):
                note = self._note(job_id).stat()
                if note.st_mode & stat.S_IXUSR:
                    attempts.append((job_id, note.st_mtime_ns))
        self._shares = {key: self._shares[key] for key in attempts if key in self._shares}
        new = [key for key in attempts if key not in self._shares]
        if new and time.monotonic() >= self._ask_after_s:
            try:
                for key in new:  # one by one, since for several squeue fetches the whole queue
                    found = self._client.queue([key[0]])
                    self._shares[key] = _guarded_share_mib(found[0]) if found else None
            except SchedulerUnavailableError as error:
                log.warning("new jobs are not guarded for now: %s", error)
                self._ask_after_s = time.monotonic() + _RETRY_S
        return {job_id: share for (job_id, _), share in self._shares.items()}

    def _note(self, name: str) -> Path:
        return self._notes / f"{self.node}.{name}"


def _guarded_share_mib(record: JobRecord) -> int | None:
    return record.tres.shards * 1024 if record.tres.shards and is_covered(record) else None


def _own_name(commands: SlurmCommands) -> str:
    host = socket.gethostname().partition(".")[0]
    try:
        return next(iter(commands.run("scontrol", "show", "aliases", host).split()), host)
    except SchedulerUnavailableError:
        return host
