"""Records to JSON and back. A field left at its default is not written, so adding one is safe."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def encode(record: object) -> str:
    kind: type = type(record)
    return _adapter(kind).dump_json(record, exclude_defaults=True, warnings=False).decode()


def decode(kind: type[T], text: str | bytes) -> T:
    plain: type = kind
    record: T = _adapter(plain).validate_json(text)
    return record
