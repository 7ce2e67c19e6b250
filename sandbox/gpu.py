"""A simulated GPU that real processes use: it runs out of memory, and sharers slow each other.

A card is one small file. Each change takes a lock on it and first brings every process's work up
to date, so the model needs no daemon and does not depend on how promptly processes are woken.
Only the standard library is imported, to keep jobs quick to start.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ENVIRONMENT_VARIABLE = "GPUTRIM_SIMULATED_GPUS"
MODEL = "Simulated GPU"
# Each further process that wants the card at the same moment costs everyone this much on top
# of taking turns, which is harsher than what the rightsizing policy assumes.
SWITCHING_COST = 0.15

CardState = dict[str, Any]


class OutOfMemoryError(RuntimeError):
    pass


def create_cards(folder: Path, memory_mib: Sequence[int] = (81920, 81920)) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, total_mib in enumerate(memory_mib):
        state = {
            "uuid": f"GPU-simulated-{os.urandom(8).hex()}",
            "total_mib": total_mib,
            "clock_s": time.monotonic(),
            "busy_s": 0.0,
            "processes": {},
        }
        path = folder / f"{index}.card"
        path.write_text(json.dumps(state))
        path.chmod(0o666)  # like /dev/nvidia0


class SimulatedGpu:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def installed(cls, folder: Path) -> list["SimulatedGpu"]:
        return [cls(path) for path in sorted(folder.glob("*.card"), key=lambda p: int(p.stem))]

    @classmethod
    def visible(cls) -> list["SimulatedGpu"]:
        """The cards that the scheduler gave to this process."""
        cards = cls.installed(Path(os.environ[ENVIRONMENT_VARIABLE]))
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        if chosen is None:
            return cards
        return [cards[int(index)] for index in chosen.split(",") if index]

    def allocate(self, mib: int) -> None:
        """Claims more memory, until `free` or the end of the process."""
        with self.state() as card:
            free_mib = card["total_mib"] - sum(p["mib"] for p in card["processes"].values())
            if mib <= free_mib:
                _own_entry(card)["mib"] += mib
                return
        raise OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {mib} MiB; {free_mib} MiB is free (simulated)."
        )

    def free(self) -> None:
        with self.state() as card:
            _own_entry(card)["mib"] = 0

    def compute(self, seconds: float) -> None:
        """Does work that takes `seconds` on a card of one's own."""
        while True:
            with self.state() as card:
                entry = _own_entry(card)
                entry["left_s"] += seconds
                wait_s = entry["left_s"] * _stretch(len(_working(card)))
            if wait_s < 1e-4:
                return
            seconds = 0
            time.sleep(min(wait_s, 0.25))  # a neighbour may finish, which speeds this one up

    @contextmanager
    def state(self) -> Iterator[CardState]:
        with self.path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            card, _ = json.JSONDecoder().raw_decode(file.read())
            _advance(card, time.monotonic())
            yield card
            # One write and no truncation, so that being killed here cannot leave half a file.
            os.pwrite(file.fileno(), json.dumps(card).encode(), 0)


def _own_entry(card: CardState) -> CardState:
    entry: CardState = card["processes"].setdefault(
        str(os.getpid()), {"mib": 0, "left_s": 0.0, "done_s": 0.0}
    )
    return entry


def _working(card: CardState) -> list[CardState]:
    return [process for process in card["processes"].values() if process["left_s"] > 0]


def _stretch(sharers: int) -> float:
    return sharers * (1 + SWITCHING_COST * (sharers - 1))


def _advance(card: CardState, now_s: float) -> None:
    elapsed_s = now_s - card["clock_s"]
    card["clock_s"] = now_s
    while elapsed_s > 0 and (working := _working(card)):
        stretch = _stretch(len(working))
        least_s = min(process["left_s"] for process in working)
        step_s = min(elapsed_s, least_s * stretch)
        done_s = least_s if step_s < elapsed_s else step_s / stretch
        for process in working:
            process["left_s"] = max(process["left_s"] - done_s, 0.0)
            process["done_s"] += done_s
        card["busy_s"] += step_s
        elapsed_s -= step_s
    card["processes"] = {pid: entry for pid, entry in card["processes"].items() if _alive(pid)}


def _alive(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False
