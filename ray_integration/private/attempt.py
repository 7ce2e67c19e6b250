"""What runs in the worker for a supervised task.

It travels by value and uses nothing else of gputrim's, so it runs on a node that lacks gputrim.
"""

import contextlib
import pickle
import sys
from pathlib import Path
from typing import Any

import ray

# A pickle, the arrays that Ray moves without copying them into it, and the object references
# inside it, which Ray keeps counting only if it sees them.
Parcel = tuple[bytes, list[Any], list[Any]]


def attempt(
    function: bytes, arguments: Parcel, returns: int, share: tuple[str, int] | None, *resolved: Any
) -> list[Parcel]:
    """`resolved` are the values of the arguments that were object references, in order.

    `share` is the folder in which the agent looks for trimmed tasks, and this one's MiB.
    """
    if share:
        note = Path(share[0], ray.get_runtime_context().get_worker_id())
        with contextlib.suppress(OSError):  # no agent runs here
            note.write_text(str(share[1]))
    args, kwargs, places = pickle.loads(arguments[0], buffers=arguments[1])
    for place, value in zip(places, resolved, strict=True):
        (args if isinstance(place, int) else kwargs)[place] = value
    result = pickle.loads(function)(*args, **kwargs)
    results = [result] if returns == 1 else list(result)
    if len(results) != returns:
        raise ValueError(f"Task returned {len(results)} objects, but num_returns={returns}.")
    return [pack(each) for each in results]


def pack(value: object) -> Parcel:
    """Pickles as Ray does."""
    context = ray._private.worker.global_worker.get_serialization_context()
    buffers: list[pickle.PickleBuffer] = []
    context.set_in_band_serialization()
    try:
        data = ray.cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    finally:
        context.set_out_of_band_serialization()
        references = list(context.get_and_clear_contained_object_refs())
    return data, buffers, references


ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
