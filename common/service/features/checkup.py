"""The route from which `gputrim doctor` learns what the service sees."""

import time

from fastapi import APIRouter, Response

from gputrim.common.records.codec import encode
from gputrim.common.service.checkup import PATH, Checkup, NodeCheckup
from gputrim.common.service.feature import Feature


class Checkups(Feature):
    def routes(self, router: APIRouter) -> None:
        @router.get(PATH)
        def checkup() -> Response:
            now, snapshot = time.time(), self.service.snapshot
            samples = self.service.tracker.devices()
            nodes = {}
            for name in {node.name for node in snapshot.nodes if node.available and node.gpus}:
                sample = samples.get(name)
                cards = (device.memory_total_mib for device in sample.devices) if sample else ()
                nodes[name] = NodeCheckup(
                    now - sample.at if sample else None, tuple(sorted(set(filter(None, cards))))
                )
            seen = Checkup(now - snapshot.at if snapshot.at else None, nodes)
            return Response(encode(seen), media_type="application/json")
