"""What `report`, `usage` and `top` share. Each form of output imports only what it needs."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic_core import to_json

from gputrim.common.errors import GputrimError

HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")
]


def print_record(report: object) -> None:
    print(to_json(report, indent=2, ensure_ascii=True).decode())


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise GputrimError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}", file=sys.stderr)
