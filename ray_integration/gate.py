"""Where the hook hands GPU work to fair share. Workers import this too, so it is light."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from gputrim.ray_integration.notices import say_once
from gputrim.ray_integration.options import Options, in_placement_group
from gputrim.ray_integration.private import process

Send = Callable[[Mapping[str, Any]], Any]  # makes the call, with these keyword arguments added


def submit(send: Send, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> Any:
    """Returns at once, as `.remote()` does. The work starts when it is admitted."""
    line = _line(process.session())
    if line and line.is_gated and _may_wait(options):
        return line.submit(send, [*args, *kwargs.values()], options["num_gpus"])
    return send({})


def _may_wait(options: Options) -> bool:
    # A group already holds its GPUs, and a detached actor must outlive its driver's gate.
    return not in_placement_group(options) and options.get("lifetime") != "detached"


@cache
def _line(session: object) -> Any:
    if not process.is_driver():
        return None  # a worker's calls are children, and their parent may be waiting for them
    try:
        from gputrim.ray_integration.admission.line import Line

        return Line.open(session)
    except Exception as error:
        say_once(f"gputrim: GPU work is not gated: {error}", about="gate")
        return None
