"""The process that holds a throw-away Ray cluster's nodes.

It reads their description from one line of its input, and ends everything below it when that
input closes, which also happens when whoever started it is killed.
"""

import contextlib
import ctypes
import json
import signal
import sys
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

_PR_SET_CHILD_SUBREAPER = 36


def main(ready_file: Path) -> None:
    # Orphans, such as a job whose supervisor died, then stay among this process's descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Ray cancels a task by interrupting it, and a shell's `&` hands down an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cluster = Cluster(shutdown_at_exit=False)
        for node in json.loads(sys.stdin.readline()):
            cluster.add_node(**node)
        ready_file.touch()
        sys.stdin.read()
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
