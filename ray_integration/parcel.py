"""Values that pass through the supervisor unopened.

Opening one there would import the user's libraries, and could need a GPU.
"""

import functools
import operator
import pickle
from pathlib import Path
from typing import Any

import ray

from gputrim.ray_integration.private.attempt import Parcel, pack


def share_notes(run_dir: Path) -> Path:
    """By worker id, the MiB of each trimmed task: the agent may stop it, as a rerun awaits."""
    return run_dir / "ray-shares"


def split_arguments(args: Any, kwargs: Any) -> tuple[Parcel, list[Any]]:
    """The plain arguments, and the object references that Ray is to resolve for `attempt`."""
    args, kwargs = list(args), dict(kwargs)
    places, references = [], []
    for place, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, ray.ObjectRef):
            places.append(place)
            references.append(value)
            (args if isinstance(place, int) else kwargs)[place] = None
    return pack((args, kwargs, places)), references


def forwarded(parcel: Parcel) -> Parcel:
    """One that has arrived, made ready to be sent on."""
    data, buffers, references = parcel
    return data, [pickle.PickleBuffer(buffer) for buffer in buffers], references


def opened_on_arrival(parcel: Parcel) -> object:
    """Arrives as the value itself, even in a process that cannot import gputrim."""
    data, buffers, references = forwarded(parcel)
    opening = _Call(functools.partial(pickle.loads, buffers=buffers), data)
    return _Call(operator.getitem, (references, opening), 1)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
