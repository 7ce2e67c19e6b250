"""Where the hook hands GPU work to fair share. Workers import this too, so it is light."""

from collections.abc import Callable, Mapping
from typing import Any

from gputrim.ray_integration.notices import say_once
from gputrim.ray_integration.options import Options, in_placement_group
from gputrim.ray_integration.private import process

Send = Callable[[Mapping[str, Any]], Any]  # makes the call, with these keyword arguments added


def may_wait(options: Options) -> bool:
    """A group already holds its GPUs, and a detached actor must outlive its driver's gate."""
    is_detached = options.get("lifetime") == "detached"
    return "num_gpus" in options and not is_detached and not in_placement_group(options)


def open_line(session: object) -> Any:
    if not process.is_driver():
        return None  # a worker's calls are children, and their parent may be waiting for them
    try:
        from gputrim.ray_integration.admission.line import Line

        return Line.open(session)
    except Exception as error:
        say_once(f"gputrim: GPU work is not gated: {error}", about="gate")
        return None
