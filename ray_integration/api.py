"""The explicit way to tell gputrim about a task or an actor.

@ray.remote(**gpu(memory="12G"))
def embed(batch): ...
"""

from typing import Any

from gputrim.ray_integration import hook
from gputrim.ray_integration.owner import CHOICE_KEY, parse_choice
from gputrim.ray_integration.private.calls import labelled

hook.install()


def gpu(*, memory: str | None = None, trim: bool = True) -> dict[str, Any]:
    """Options for `ray.remote` or `.options` that ask for one GPU, or for `memory` of one.

    With `trim`, the work may be trimmed even if it is an actor or has `max_retries=0`. Without,
    it never is. Where gputrim is not running or not enforcing, it gets a whole GPU.
    """
    if memory is not None and not trim:
        raise ValueError("gpu(memory=...) asks for a share, which trim=False forbids")
    if memory is not None and not parse_choice(str(memory)).memory_mib:
        raise ValueError(f"{memory!r} is not a size; write it like 512M or 12G")
    return {"num_gpus": 1} | labelled({CHOICE_KEY: memory or ("on" if trim else "off")})
