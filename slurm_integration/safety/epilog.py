"""What the epilog does for a job that gputrim trimmed.

While it runs the job is COMPLETING, so its dependants cannot see the attempt's result.
"""

import argparse
import json
import logging
import os
import socket
import syslog
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration.accounting import latest_attempts
from gputrim.slurm_integration.client import CommandLineClient, JobRecord, SlurmClient
from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.marker import Cause
from gputrim.slurm_integration.safety import rerun
from gputrim.slurm_integration.safety.output import Output

log = logging.getLogger(__name__)
T = TypeVar("T")

_COMMAND_TIMEOUT_S = 10
_WAIT_FOR_STATE_S = 10
_FOLLOW_S = 600  # the site's own epilog, or a controller's restart, may take minutes


def end_attempt(client: SlurmClient, job_id: str, *, evicted: bool) -> None:
    job = _find(client, job_id)
    if job is None or job.marker is None or job.started_at is None:
        return
    output = Output.of(client.commands, job, host=socket.gethostname().partition(".")[0])
    if miss := job.marker.miss:
        kept = " and ".join(map(output.kept_name, output.files))
        story = f"{rerun.explain(miss.cause)}. This was that rerun; the first output is in {kept}"
        output.append(f"gputrim: job {job.label}: {story}")
    if not rerun.is_covered(job):
        return
    state = _until(lambda: _final_state(client.commands, job), _WAIT_FOR_STATE_S)
    cause = state and rerun.cause_of(job, state, output, evicted=evicted)
    if not cause:
        return
    log.info("job %s: %s", job.label, rerun.explain(cause))
    try:
        rerun.requeue(client, job, cause, output)
    finally:  # also after a timeout, since the controller may yet have done it
        _detach(lambda: _until(lambda: _follow(client, job, cause), _FOLLOW_S))


def _final_state(commands: SlurmCommands, job: JobRecord) -> str | None:
    """Hooks and listings show a cancelled job as merely COMPLETING, with exit code 0."""
    try:
        listed = json.loads(commands.run("scontrol", "--json", "show", "job", job.label))["jobs"]
        return next(
            (item["job_state"][0] for item in listed if item["job_id"] == int(job.id)), None
        )
    except (SlurmRefusedError, ValueError):  # built without JSON, or a name has broken it
        attempts = latest_attempts(commands, job.label)
        ended = (a for a in attempts if a.id == job.id and a.started_at == job.started_at)
        return next((attempt.state for attempt in ended if attempt.ended_at), None)


def _follow(client: SlurmClient, attempt: JobRecord, cause: Cause) -> bool:
    """Whether there is nothing more to do."""
    job = _find(client, attempt.id)
    if job and job.state == "COMPLETING":
        return False
    if job and job.state == "PENDING":
        if rerun.is_covered(job):
            rerun.restore(client, attempt, cause)
        rerun.resume(client, attempt)
    return True


def _find(client: SlurmClient, job_id: str) -> JobRecord | None:
    return next(iter(client.queue([job_id])), None)


def _until(step: Callable[[], T | None], limit_s: float) -> T | None:
    deadline, pause_s = time.monotonic() + limit_s, 0.1
    while time.monotonic() < deadline:
        try:
            if result := step():
                return result
        except SchedulerUnavailableError as error:
            log.warning("%s", error)
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 5)
    return None


def _detach(work: Callable[[], object]) -> None:
    """Slurm kills an epilog's process group when it ends, so the child leaves that first."""
    left, signal_left = os.pipe()
    if os.fork():
        os.close(signal_left)
        os.read(left, 1)
        return
    try:
        os.setsid()
        os.close(signal_left)
        work()
    except Exception:
        log.exception("the rerun may start late")
    finally:
        os._exit(0)


class _Syslog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        syslog.syslog(self.format(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", type=Path)
    parser.add_argument("conf", type=Path)
    parser.add_argument("job_id")
    parser.add_argument("--evicted", action="store_true")
    arguments = parser.parse_args()
    syslog.openlog("gputrim-epilog")
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_Syslog()])
    commands = SlurmCommands(arguments.bin_dir, arguments.conf, _COMMAND_TIMEOUT_S)
    try:
        end_attempt(CommandLineClient(commands), arguments.job_id, evicted=arguments.evicted)
    except Exception:
        log.exception("job %s is left for the service to rerun", arguments.job_id)


if __name__ == "__main__":
    main()
