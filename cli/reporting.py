"""What `report`, `usage`, `top` and `why` share. Each output imports only what it needs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from pydantic_core import ValidationError, to_json

from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode
from gputrim.common.report.text import printable

if TYPE_CHECKING:
    from gputrim.common.service.client import ServiceClient

T = TypeVar("T")


def plain_name(text: str | None) -> str | None:
    """An unset shell variable gives an empty name, which would match any job that lacks a label."""
    if text is not None and (not text or printable(text) != text):
        raise GputrimError(f"'{printable(text)}' is not a name")
    return text


JobArgument = Annotated[
    str, typer.Argument(callback=plain_name, help="A job id, an array id or an array task.")
]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")
]


def fetch(client: "ServiceClient", kind: type[T], path: str, **params: object) -> T:
    given = {name: value for name, value in params.items() if value is not None}
    try:
        return decode(kind, client.send("GET", path, params=given))
    except ValidationError as error:
        raise GputrimError("the service runs another release of gputrim; restart it") from error


def print_record(report: object) -> None:
    print(to_json(report, indent=2, ensure_ascii=True).decode())


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise GputrimError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}", file=sys.stderr)
