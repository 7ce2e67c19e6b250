"""Hands the outcome to gputrim, and ends the program."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from .protocol import ORDERS_VARIABLE, REPORT_SUFFIX, STOP_FILE, Orders

# Kept aside, because the probe wraps os._exit. Unlike SystemExit, it lets no `except` carry on.
exit_now = os._exit


@cache
def orders() -> Orders:
    return Orders(**json.loads(os.environ[ORDERS_VARIABLE]))


def report(outcome: dict[str, Any]) -> None:
    draft = orders().file(str(os.getpid()))
    # An error may quote a file name that is not UTF-8, which JSON cannot hold.
    draft.write_bytes(json.dumps(outcome, ensure_ascii=False).encode(errors="replace"))
    draft.rename(draft.with_suffix(REPORT_SUFFIX))


def stop(outcome: dict[str, Any]) -> NoReturn:
    report(outcome)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    orders().file(STOP_FILE).touch()
    exit_now(0)


def refuse(reason: str) -> NoReturn:
    stop({"refusal": reason})
