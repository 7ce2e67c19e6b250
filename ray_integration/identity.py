"""What tells one Ray workload from another: its code, and the arguments that may change its need.

As on Slurm, whatever might matter makes a new workload, which is merely unknown for a few runs.
Arguments are described on every call, so that path does as little as it can.
"""

import contextlib
import enum
import hashlib
import inspect
import re
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from pathlib import PurePath
from types import CodeType
from typing import Any, cast

import ray

from gputrim.common.identity import is_incidental
from gputrim.ray_integration.private import calls

# Numbers that say which piece of work this is, or that tune it at no cost in memory or time.
_INCIDENTAL_NUMBER = re.compile(
    r"[_ij]|(.*_)?(id|idx|index|rank|shard|fold|trial|lr|learning_rate|weight_decay|momentum"
    r"|dropout|temperature|beta[12]|eps|epsilon)"
)
_NUMBERS = (int, float)
_DEEPEST = 4
# Anything longer is data, and is described by its length.
_LONGEST_NAME = 256
_LONGEST_LIST = 16
_LONGEST_MAPPING = 512

_Plan = tuple[str, list[tuple[int, str, type]]]  # the names; each one's place, name and type


class Program:
    """A remote function or an actor class."""

    def __init__(self, code: Any) -> None:
        self.name: str = getattr(code, "__name__", type(code).__name__)
        self.digest = digest(list(_code_parts(code, getattr(code, "__module__", ""), set())))
        self._plans: dict[Hashable, _Plan] = {}
        self._positional: list[str] = []
        self._signature: inspect.Signature | None = None
        self._accepted: set[Hashable] = set()
        with contextlib.suppress(TypeError, ValueError):
            self._signature = inspect.signature(code)
            parameters = self._signature.parameters.values()
            self._positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self._signature and (shape := (len(args), *kwargs)) not in self._accepted:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError:
                return False
            self._accepted.add(shape)
        return True

    def describe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        values = (*args, *kwargs.values())
        shape = (*map(type, values), *kwargs)
        if (plan := self._plans.get(shape)) is None:
            plan = self._plans[shape] = self._plan(values, list(kwargs))
        names, places = plan
        return names, *[
            values[place]
            if kind in _NUMBERS or (kind is str and len(values[place]) <= _LONGEST_NAME)
            else describe(values[place], name)
            for place, name, kind in places
        ]

    def _plan(self, values: Sequence[Any], keywords: list[str]) -> _Plan:
        """Which arguments count depends only on their names and types."""
        count = len(values) - len(keywords)
        names = [*self._positional[:count], *["*"] * (count - len(self._positional)), *keywords]
        places = [
            (place, name, type(value))
            for place, (name, value) in enumerate(zip(names, values, strict=True))
            if not isinstance(value, ray.ObjectRef) and not _ignored(name, isinstance(value, Real))
        ]
        places.sort(key=lambda each: each[1])
        return " ".join(name for _, name, _ in places), places


_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()


def program_of(remote: Any) -> Program:
    """Read once, as Ray pickles it once."""
    if (program := _programs.get(remote)) is None:
        program = _programs[remote] = Program(calls.code_of(remote))
    return program


def digest(description: object) -> str:
    text = repr(description).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def describe(value: Any, name: str = "", depth: int = 0) -> Hashable:
    """A value's part in the identity. Its repr is the same in every process."""
    kind = type(value)
    if kind in _NUMBERS and _ignored(name, True):
        return None
    if kind in (*_NUMBERS, bool) or value is None:
        return cast(Hashable, value)
    if _ignored(name, False) or kind is ray.ObjectRef:
        return None
    if kind is str or isinstance(value, PurePath | str):
        text = str(value)
        # A prompt or a document matters by its length; a name, a path or a command by itself.
        return ("text", len(text).bit_length()) if len(text) > _LONGEST_NAME else text
    if isinstance(value, bytes | bytearray):
        return "bytes", len(value).bit_length()
    if depth < _DEEPEST:
        return _describe_object(value, name, depth + 1)
    return kind.__name__


def _describe_object(value: Any, name: str, depth: int) -> Hashable:
    kind = type(value).__name__
    if isinstance(value, ray.actor.ActorHandle):
        return kind
    if isinstance(value, enum.Enum):
        return kind, value.name
    if inspect.isclass(value) or inspect.isroutine(value):
        return kind, value.__name__
    if isinstance(value, list | tuple | set | frozenset | range) and len(value) > _LONGEST_LIST:
        return kind, len(value)
    if isinstance(value, Mapping):
        if len(value) > _LONGEST_MAPPING:
            return kind, len(value)
        items = ((str(key), describe(item, str(key), depth)) for key, item in value.items())
        return tuple(sorted(items, key=lambda pair: pair[0]))
    if isinstance(value, list | tuple | range):
        return tuple(describe(item, name, depth) for item in value)
    if isinstance(value, set | frozenset):
        return tuple(sorted(repr(describe(item, name, depth)) for item in value))
    if isinstance(shape := getattr(value, "shape", None), tuple):  # an array, tensor or frame
        if not shape:
            return describe(value.item(), name, depth)
        return kind, tuple(shape), str(getattr(value, "dtype", ""))
    slots = {slot: getattr(value, slot, None) for slot in getattr(value, "__slots__", ())}
    return kind, describe(getattr(value, "__dict__", slots), "", depth)


@lru_cache(4096)
def _ignored(name: str, is_number: bool) -> bool:
    if is_number and _INCIDENTAL_NUMBER.fullmatch(name.lower()):
        return True
    return is_incidental(name, "0" if is_number else "/")


def _code_parts(code: Any, module: str, seen: set[int]) -> Iterator[object]:
    """Its instructions, with the settings and the helpers that it takes from its own module."""
    code = inspect.unwrap(getattr(code, "__func__", code))
    if id(code) in seen:
        return
    seen.add(id(code))
    if inspect.isclass(code):
        members = {
            name: member for base in code.__mro__[-2::-1] for name, member in vars(base).items()
        }
    elif inspect.isfunction(code):
        names = set[str]()
        yield from _instructions(code.__code__, code.__doc__, names)
        yield describe(code.__defaults__), describe(code.__kwdefaults__)
        members = {name: code.__globals__[name] for name in names if name in code.__globals__}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                members[name] = cell.cell_contents
    else:
        yield describe(code)
        return
    for name, member in sorted(members.items(), key=lambda pair: pair[0]):
        if inspect.isclass(member) or inspect.isroutine(member):
            if getattr(member, "__module__", None) == module:
                yield from _code_parts(member, module, seen)
        elif _is_setting(member) and (not name.startswith("_") or name.isupper()):
            yield name, describe(member, name)


def _is_setting(value: object) -> bool:
    """Not a module, a logger or a connection, whose insides differ from run to run."""
    plain = (int, float, str, PurePath, list, tuple, Mapping, enum.Enum)
    return isinstance(value, plain) or type(value).__name__.endswith(
        ("Namespace", "Config", "Arguments", "Args", "Settings")
    )


def _instructions(code: CodeType, docstring: str | None, names: set[str]) -> Iterator[object]:
    names.update(code.co_names)
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, None, names)
        elif constant != docstring:
            yield describe(constant)
