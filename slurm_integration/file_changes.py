"""Changes to files, as values that can be shown or carried out."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gputrim.common.errors import GputrimError


@dataclass(frozen=True, slots=True)
class Write:
    path: Path
    text: str
    mode: int = 0o644

    def __str__(self) -> str:
        return f"write {self.path}"

    def is_done(self) -> bool:
        return self.path.read_bytes() == self.text.encode(errors="surrogateescape")

    def apply(self) -> None:
        """In one step, since Slurm may run the file at any moment."""
        if not self.path.parent.exists():
            self.path.parent.mkdir(parents=True)
            self.path.parent.chmod(0o755)  # users run the TaskProlog, whatever root's umask is
        draft = self.path.with_name(f".{self.path.name}.new")
        try:
            draft.write_text(self.text, encoding="utf-8", errors="surrogateescape")
            draft.chmod(self.mode)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)


@dataclass(frozen=True, slots=True)
class Move:
    source: Path
    path: Path

    def __str__(self) -> str:
        return f"move {self.source} to {self.path}"

    def apply(self) -> None:
        self.source.replace(self.path)
        os.utime(self.path)  # Slurm reloads a script only if it is newer than the last


@dataclass(frozen=True, slots=True)
class Remove:
    path: Path

    def __str__(self) -> str:
        return f"remove {self.path}"

    def apply(self) -> None:
        if not self.path.is_dir():
            self.path.unlink()
        elif not any(self.path.iterdir()):  # what a site has added stays
            self.path.rmdir()


Change = Write | Move | Remove


def carry_out(changes: Iterable[Change]) -> None:
    for change in changes:
        try:
            change.apply()
        except OSError as error:
            raise GputrimError(f"cannot {change}: {error.strerror}") from error
