"""A job's output files. Every touch is made by a process with the owner's rights alone."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from gputrim.common.out_of_memory import CERTAIN_SIGNS
from gputrim.slurm_integration.client import JobRecord, Row, remembered, text_of
from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.formats import expand_hosts

_FIELDS = (
    *("JobID", "Name", "UserID", "GroupID", "WorkDir", "StdOut", "StdErr", "RestartCnt"),
    "exit_code",
)
_PLACEHOLDER = re.compile(r"%(\d*)(.)", re.DOTALL)
_NO_TASK = 4294967294  # what Slurm puts for %a outside an array
_SEARCHED_BYTES = 256 * 2**20
_DEADLINE_S = 5  # for each touch: a file server may hang

# Only regular files: opening a pipe would block, and a device is not output.
_SEARCH = f'[ -f "$1" ] && tail -c {_SEARCHED_BYTES} -- "$1" | grep -aqF -e "$2"'
_COPY = '[ -f "$1" ] && cp --reflink=auto --preserve=mode --backup=numbered -T -- "$1" "$2"'
_MOVE = '[ -f "$1" ] && mv -T -- "$1" "$2"'
_APPEND = '[ -f "$1" ] && printf "%s\\n" "$2" >>"$1"'


@dataclass(frozen=True, slots=True)
class Output:
    user: str
    uid: int
    gid: int
    label: str
    exit_code: str  # "status:signal"
    files: tuple[str, ...]  # standard error's comes last

    @classmethod
    def of(cls, commands: SlurmCommands, job: JobRecord, host: str = "") -> Self:
        if output := cls.of_each(commands, [job], host).get(job.id):
            return output
        raise SlurmRefusedError(f"Slurm has forgotten job {job.label}")

    @classmethod
    def of_each(
        cls, commands: SlurmCommands, jobs: Sequence[JobRecord], host: str = ""
    ) -> dict[str, Self]:
        """By raw id, from one call. Away from a job's node, the node's name stands for `host`."""
        by_id, outputs = {job.id: job for job in jobs}, {}
        to_the_byte = replace(commands, errors="surrogateescape")
        for row in remembered(to_the_byte, _FIELDS, list(by_id)) if jobs else ():
            job = by_id[row["JobID"]]
            where = host or next(iter(expand_hosts(job.nodes)), "")
            patterns = filter(None, map(text_of, (row["StdOut"], row["StdErr"])))
            files = tuple(dict.fromkeys(expand(pattern, job, row, where) for pattern in patterns))
            uid, gid = int(row["UserID"]), int(row["GroupID"])
            outputs[job.id] = cls(job.user, uid, gid, job.label, row["exit_code"], files)
        return outputs

    def reports_out_of_memory(self) -> bool:
        signs = "\n".join(CERTAIN_SIGNS)
        return any(self._as_owner(_SEARCH, file, signs) for file in reversed(self.files))

    def kept_name(self, file: str) -> str:
        return f"{file}.trimmed-{self.label}"

    def keep(self) -> None:
        """A rerun empties its output. Renaming needs no time and no quota, should copying fail."""
        for file in self.files:
            if not self._as_owner(_COPY, file, self.kept_name(file)):
                self._as_owner(_MOVE, file, self.kept_name(file))

    def append(self, line: str) -> None:
        """To standard error, since a separate standard output may be data."""
        for file in self.files[-1:]:
            self._as_owner(_APPEND, file, line)

    def _as_owner(self, script: str, *arguments: str) -> bool:
        try:
            process = subprocess.Popen(
                ["/bin/sh", "-c", script, "gputrim", *arguments],
                user=self.uid,
                group=self.gid,
                extra_groups=os.getgrouplist(self.user, self.gid),
                env={"PATH": "/usr/bin:/bin", "LC_ALL": "C"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:  # this is not root, or the owner is out of processes
            return False
        try:
            return process.wait(_DEADLINE_S) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # not awaited: it may be stuck in the kernel
            return False


def expand(pattern: str, job: JobRecord, row: Row, host: str) -> str:
    """The file that Slurm opens for a batch script's `--output`."""
    folder = f"{row['WorkDir']}/"
    if not pattern.startswith(folder) and pattern.startswith("/"):
        folder = ""
    pattern = pattern.removeprefix(folder)
    if job.array_id and pattern == f"slurm-{job.id}.out":  # as 22.05 misprints the default
        pattern = "slurm-%A_%a.out"
    if "\\" in pattern:
        return folder + pattern.replace("\\", "")
    task = int(job.tasks or _NO_TASK)
    numbers = {"A": job.array_id or job.id, "a": task, "b": task % 10, "j": job.id, "J": job.id}
    numbers |= {"n": 0, "t": 0, "r": row["RestartCnt"]}
    words = {"%": "%", "N": host, "s": "batch", "u": job.user, "x": row["Name"]}

    def value(found: re.Match[str]) -> str:
        width, letter = found.groups()
        if letter in numbers:
            return str(numbers[letter]).zfill(min(int(width or 0), 10))
        return words.get(letter, found[0])

    return folder + _PLACEHOLDER.sub(value, pattern)
