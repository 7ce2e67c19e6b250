"""Values that pass through the supervisor unopened.

Opening one there would import the user's libraries, and could need a GPU.
"""

import functools
import operator
import pickle
from typing import Any, NamedTuple

from gputrim.ray_integration import private


class Parcel(NamedTuple):
    data: bytes
    buffers: list[Any]  # arrays, which Ray moves without copying them into `data`
    references: list[Any]  # object references inside it, so that Ray keeps counting them

    @classmethod
    def of(cls, value: object) -> "Parcel":
        return cls(*private.serialize(value))

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.data, self._buffers(), self.references)

    def opened_on_arrival(self) -> object:
        """Arrives as the value itself, even in a process that cannot import gputrim."""
        opening = _Call(functools.partial(pickle.loads, buffers=self._buffers()), self.data)
        return _Call(operator.getitem, (self.references, opening), 1)

    def _buffers(self) -> list[pickle.PickleBuffer]:
        return [pickle.PickleBuffer(buffer) for buffer in self.buffers]


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
