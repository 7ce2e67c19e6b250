"""Runs a command under the probe, within limits, and collects its trace."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.probe.protocol import (
    MIN_STEPS,
    ORDERS_VARIABLE,
    REPORT_SUFFIX,
    STARTED_FILE,
    STOP_FILE,
    Gap,
    Orders,
)
from gputrim.common.estimate.trace import CannotEstimateError, Trace, read_report
from gputrim.common.report.text import printable
from gputrim.common.units import format_duration, format_size

_HERE = Path(__file__).parent
_POLL_S = 0.05
_KEPT_OUTPUT_BYTES = 16 * 1024
_SHOWN_LINES = 12
_SHOWN_COLUMNS = 400
_ENVIRONMENT = {
    # Libraries that would otherwise wait for a network that is not there.
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    # A login node is shared, and there is nothing to compute.
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Limits:
    time_s: float = 120
    memory_mib: int = 4096
    scratch_mib: int = 1024


@dataclass(frozen=True)
class _Ending:
    status: int | None  # None when the probe had seen enough.
    output: str


def trace_command(
    command: Sequence[str], limits: Limits, min_steps: int = MIN_STEPS, assume_steady: bool = False
) -> Trace:
    """Runs the user's own program, which may change no file and reach no network."""
    if sys.platform != "linux":
        raise CannotEstimateError("only Linux can keep a dry run from changing your files")
    from gputrim.common.estimate import isolation

    if not shutil.which(command[0]):
        raise GputrimError(
            f"cannot run {command[0]!r}: no such program. No shell reads the command; "
            "try -- python train.py, or -- env NAME=VALUE python train.py"
        )
    with tempfile.TemporaryDirectory(prefix="gputrim-estimate-") as folder:
        reports = Path(folder)
        launcher = [sys.executable, "-I", "-S", isolation.__file__, folder, str(limits.scratch_mib)]
        orders = Orders(
            str(isolation.REPORTS_INSIDE), limits.time_s, time.time(), min_steps, assume_steady
        )
        ending = _supervise([*launcher, *command], orders, reports, limits)
        if (note := reports / isolation.UNAVAILABLE_FILE).exists():
            raise CannotEstimateError(
                "this machine cannot keep a dry run from changing files or reaching the network. "
                f"That needs {note.read_text() or ending.output}. The command was not run; "
                "`gputrim estimate --model` runs no code of yours and needs none of this"
            )
        return _collect(reports, ending)


def trace_own_program(program: Path, arguments: Sequence[str], limits: Limits) -> Trace:
    """Runs one of gputrim's programs, which writes nothing and so needs no isolation."""
    with tempfile.TemporaryDirectory(prefix="gputrim-estimate-") as folder:
        orders = Orders(folder, limits.time_s, time.time(), MIN_STEPS, assume_steady=True)
        command = [sys.executable, "-P", str(program), *arguments]
        return _collect(Path(folder), _supervise(command, orders, Path(folder), limits))


def _supervise(command: list[str], orders: Orders, reports: Path, limits: Limits) -> _Ending:
    search_path = [str(_HERE / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(search_path), ORDERS_VARIABLE: orders.encode()}
    deadline = time.monotonic() + limits.time_s
    output = b""
    with subprocess.Popen(
        command,
        env={**os.environ, **_ENVIRONMENT, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout
        try:
            next_check = 0.0
            while not (reports / STOP_FILE).exists():
                if select.select([process.stdout], [], [], _POLL_S)[0]:
                    if not (chunk := os.read(process.stdout.fileno(), _KEPT_OUTPUT_BYTES)):
                        return _Ending(process.wait(), _last_lines(output))
                    output = (output + chunk)[-_KEPT_OUTPUT_BYTES:]
                if time.monotonic() >= next_check:
                    next_check = time.monotonic() + _POLL_S
                    _enforce(limits, deadline, process.pid, output)
            return _Ending(None, _last_lines(output))
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def _enforce(limits: Limits, deadline: float, pid: int, output: bytes) -> None:
    if time.monotonic() > deadline:
        raise CannotEstimateError(
            "the program neither ended nor got through its steps in "
            f"{format_duration(limits.time_s)}; --time-limit gives it longer."
            f"{_quoted(_last_lines(output))}"
        )
    if _private_bytes(pid) > limits.memory_mib * 2**20:
        raise CannotEstimateError(
            f"the program took more than {format_size(limits.memory_mib)} of this machine's memory"
            "; --memory-limit gives it more"
        )


def _private_bytes(pid: int) -> int:
    """Leaves out mapped files, which the kernel can drop: libraries, weights, data sets."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total


def _collect(reports: Path, ending: _Ending) -> Trace:
    if not (reports / STARTED_FILE).exists():
        if ending.status:
            raise CannotEstimateError(
                f"the command failed (exit status {ending.status}) before it was seen to import "
                f"PyTorch.{_quoted(ending.output)}"
            )
        raise CannotEstimateError(
            "the program was not seen to import PyTorch. (A dry run gets in through PYTHONPATH, "
            f"which the command may add to but not replace.){_quoted(ending.output)}"
        )
    traces = [read_report(path.read_bytes()) for path in reports.glob(f"*{REPORT_SUFFIX}")]
    if len(traces) > 1:
        raise CannotEstimateError("several of its processes use the GPU; estimate each by itself")
    trace = traces[0] if traces else None
    failure = trace.failure if trace else None
    if ending.status and not failure:
        failure = f"exit status {ending.status}"
    if not failure:
        if trace:
            return trace
        raise CannotEstimateError(
            f"the program ended with no PyTorch tensor on the GPU.{_quoted(ending.output)}"
        )
    failure = printable(failure)[:_SHOWN_COLUMNS]
    if trace and trace.steps >= MIN_STEPS:
        return trace.model_copy(update={"gaps": [*trace.gaps, Gap.FAILURE], "failure": failure})
    raise CannotEstimateError(
        f"the program failed before its third step ({failure}). A dry run has no network, and can "
        f"write only below the working, home and temporary folders.{_quoted(ending.output)}"
    )


def _last_lines(output: bytes) -> str:
    lines = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    return "\n".join(printable(line)[:_SHOWN_COLUMNS] for line in lines[-_SHOWN_LINES:])


def _quoted(output: str) -> str:
    return " Its last output:\n  " + output.replace("\n", "\n  ") if output else ""
