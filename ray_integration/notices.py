"""Lines for the owner. Ray forwards a worker's output to its driver."""

import contextlib
import sys
from collections.abc import Hashable

_said: set[Hashable] = set()


def say_once(line: str | None, *, about: Hashable) -> None:
    if line and about not in _said:
        _said.add(about)
        with contextlib.suppress(OSError, ValueError):  # nobody is listening
            print(line, file=sys.stderr, flush=True)


def stepping_aside(cause: object) -> None:
    say_once(f"gputrim: GPU requests pass unchanged: {cause}", about="stepping aside")
