"""Holds plugs, as placement groups of a child process.

They end with that process, which ends when its input closes or goes quiet. So whatever happens to
the autoscaler, no plug outlives it by more than a minute, and none keeps a paid node up.
"""

import json
import signal
import subprocess
import sys
import uuid
from collections.abc import Collection
from dataclasses import astuple
from typing import Any

from gputrim.common.decide.demand import CARD
from gputrim.ray_integration.autoscaler.stranded import Plug
from gputrim.ray_integration.autoscaler.view import GPU, NODE_ID_LABEL

PLUG_LABEL = "gputrim-plug"  # in every plug's selector, so that it is not taken for work
_LEASE_S = 60
_SPARING_S = 5


class PlugHolder:
    def __init__(self, gcs_address: str) -> None:
        self._gcs_address = gcs_address
        self._child: subprocess.Popen[str] | None = None

    def hold(self, plugs: Collection[Plug]) -> None:
        """Holds these and no others. Call it again within the lease."""
        if self._child and (not plugs or self._child.poll() is not None):
            child, self._child = self._child, None
            status = child.poll()
            child.kill()
            child.communicate()
            if status not in (None, -signal.SIGALRM):
                raise ChildProcessError(f"the process that reserves leftovers ended with {status}")
        if plugs:
            self._child = self._child or subprocess.Popen(
                [sys.executable, "-m", __name__, self._gcs_address],
                stdin=subprocess.PIPE,
                text=True,
            )
            print(json.dumps([astuple(p) for p in plugs]), file=self._child.stdin, flush=True)


def _serve(gcs_address: str) -> None:
    signal.alarm(_LEASE_S)
    import ray
    from ray.util import placement_group, remove_placement_group

    def reserve(plug: Plug, sizes: tuple[int, ...], role: str) -> Any:
        return placement_group(
            [{GPU: size / CARD} for size in sizes],
            name=f"{PLUG_LABEL}-{role}-{uuid.uuid4().hex}",
            bundle_label_selector=[{NODE_ID_LABEL: plug.node_id, PLUG_LABEL: "!set"}] * len(sizes),
        )

    def insert(plug: Plug) -> Any:
        if not plug.spared:
            return reserve(plug, plug.bundles, "leftovers")
        spared = reserve(plug, plug.spared, "spared")
        spared.wait(_SPARING_S)
        group = reserve(plug, plug.bundles, "leftovers")
        group.wait(_SPARING_S)
        remove_placement_group(spared)
        return group

    ray.init(address=gcs_address, namespace="gputrim", log_to_driver=False, logging_level="error")
    held: dict[Plug, Any] = {}
    for line in sys.stdin:
        signal.alarm(_LEASE_S)
        wanted = {Plug(n, a, tuple(b), tuple(s)) for n, a, b, s in json.loads(line)}
        for plug in held.keys() - wanted:
            remove_placement_group(held.pop(plug))
        for plug in wanted - held.keys():
            held[plug] = insert(plug)


if __name__ == "__main__":
    _serve(sys.argv[1])
