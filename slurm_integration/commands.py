"""Running Slurm's commands. Standard library only, so that the epilog starts quickly."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gputrim.common.scheduler import SchedulerUnavailableError

Version = tuple[int, int]
# Older releases give a shared card to a whole-GPU job, and cannot change a job's GRES back.
TRIMS_FROM: Version = (24, 11)

# Settings in an administrator's shell, such as SQUEUE_USERS, must not filter what gputrim sees.
_DEFAULTS_PREFIXES = (
    *("SQUEUE_", "SACCT_", "SPRIO_", "SSHARE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS"),
)
_SETTINGS = {
    "LC_ALL": "C",
    "SLURM_TIME_FORMAT": "%s",
    "SLURM_BITSTR_LEN": "0",  # or long task lists are cut short
    # With `fed_display`, the jobs and nodes of a federation's other clusters would show.
    **dict.fromkeys(("SQUEUE_LOCAL", "SACCT_LOCAL", "SPRIO_LOCAL", "SCONTROL_LOCAL"), "1"),
}
_NO_ANSWER = re.compile(
    r"unable to (contact|connect)|timed out|connection (refused|reset)|persistent connection"
    r"|zero bytes|communication|authentication error|message (send|receive) failure"
    r"|missing socket|standby mode|rate limit exceeded|try again later|temporarily unavailable",
    re.IGNORECASE,
)


class SlurmRefusedError(SchedulerUnavailableError):
    """Slurm answered, and said no."""


def parse_version(text: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", text)
    if found is None:
        raise ValueError(f"{text!r} is not a Slurm version")
    return int(found[1]), int(found[2])


@dataclass(frozen=True, slots=True)
class SlurmCommands:
    bin_dir: Path | None = None
    conf: Path | None = None
    timeout_s: float = 60
    errors: str = "replace"  # for bytes that are not UTF-8

    def run(self, program: str, *arguments: str, node: str | None = None) -> str:
        """What it printed, with times as Unix seconds. `node` names the local slurmd to ask."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_DEFAULTS_PREFIXES)
        } | _SETTINGS
        if self.conf:
            environment["SLURM_CONF"] = str(self.conf)
        if node:
            environment["SLURMD_NODENAME"] = node
        try:
            done = subprocess.run(
                [self.bin_dir / program if self.bin_dir else program, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors=self.errors,
                timeout=self.timeout_s,
            )
        except subprocess.TimeoutExpired:
            message = f"{program} gave no answer in {self.timeout_s:g} s"
            raise SchedulerUnavailableError(message) from None
        except OSError as error:
            message = f"cannot run {program}: {error.strerror}; set bin_dir in [slurm]"
            raise SchedulerUnavailableError(message) from error
        if done.returncode:
            complaint = " ".join((done.stderr or done.stdout).split())[-500:]
            kind = SchedulerUnavailableError if _NO_ANSWER.search(complaint) else SlurmRefusedError
            raise kind(f"{program} failed: {complaint}")
        return done.stdout
