"""Runs a function of a test as a user's program: a Ray driver in a process of its own."""

import inspect
import json
import textwrap
from pathlib import Path

_PRELUDE = f"""
import json, os, sys, time
from pathlib import Path
import pytest, ray
sys.path.append({str(Path(__file__).parents[1])!r})
from gputrim.sandbox.waiting import wait_for
from gputrim.sandbox.workload import train
"""


def program(function, *arguments):
    """The function sees the prelude's names, and its result is printed as JSON."""
    source = textwrap.dedent(inspect.getsource(function))
    call = f"print('RESULT', json.dumps({function.__name__}(*{arguments!r})), flush=True)"
    return "python", "-c", f"{_PRELUDE}\n{source}\n{call}"


def drive(cluster, function, *arguments, **environment):
    """Returns the function's result, and what gputrim told its owner."""
    done = cluster.run(*program(function, *arguments), environment=environment)
    result = json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])
    return result, [line for line in done.stderr.splitlines() if "gputrim: " in line]
