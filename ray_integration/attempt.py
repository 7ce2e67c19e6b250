"""What runs in the worker for a supervised task. It imports little, to start quickly."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import ray

from gputrim.ray_integration.parcel import Parcel


def share_note(run_dir: Path, worker_id: str) -> Path:
    """Holds the MiB of a trimmed task, which the agent may stop because a rerun awaits."""
    return run_dir / "ray-shares" / worker_id


def attempt(
    function: bytes,
    arguments: Parcel,
    returns: int,
    share: tuple[Path, int] | None,
    *resolved: Any,
) -> list[Parcel]:
    """`resolved` are the values of the arguments that were object references, in order."""
    if share:
        note = share_note(share[0], ray.get_runtime_context().get_worker_id())
        with contextlib.suppress(OSError):  # no agent runs here
            note.write_text(str(share[1]))
    args, kwargs, places = arguments.open()
    for place, value in zip(places, resolved, strict=True):
        (args if isinstance(place, int) else kwargs)[place] = value
    result = pickle.loads(function)(*args, **kwargs)
    results = [result] if returns == 1 else list(result)
    if len(results) != returns:
        raise ValueError(f"Task returned {len(results)} objects, but num_returns={returns}.")
    return [Parcel.of(each) for each in results]


def split_arguments(args: Any, kwargs: Any) -> tuple[Parcel, list[Any]]:
    """The plain arguments, and the object references that Ray is to resolve for `attempt`."""
    args, kwargs = list(args), dict(kwargs)
    places, references = [], []
    for place, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, ray.ObjectRef):
            places.append(place)
            references.append(value)
            (args if isinstance(place, int) else kwargs)[place] = None
    return Parcel.of((args, kwargs, places)), references
