"""Gets each sample to the service once, however either side is restarted."""

import json
import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from pydantic import ValidationError

from gputrim.common.errors import GputrimError
from gputrim.common.measure.spool import Spool
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.samples import NodeSample, Receipt
from gputrim.common.service.client import ServiceClient

log = logging.getLogger(__name__)

_MOST_IN_A_BATCH = 50
_MOST_BATCHES_AT_ONCE = 10
_CLOCK_TOLERANCE_S = 1.0


class Courier:
    def __init__(self, node: str, client: ServiceClient, spool: Spool) -> None:
        self._node = json.dumps(node).encode()
        self._client = client
        self._spool = spool
        self._offset_s = time.time() - time.monotonic()
        self._sequence = max(time.time_ns() // 1_000_000, spool.last_on_disk)
        self._received = 0
        self._complaint: str | None = None

    def now(self) -> float:
        """The service's time, carried on by a clock that nobody can move."""
        return time.monotonic() + self._offset_s

    def deliver(self, *samples: NodeSample) -> None:
        """These, after any that the service still lacks."""
        self._add(samples)
        try:
            for _ in range(_MOST_BATCHES_AT_ONCE):
                before = self._received
                self._send([body for _, body in self._spool.after(before, _MOST_IN_A_BATCH)])
                if self._received in (before, self._sequence):
                    break
        except GputrimError as error:
            if str(error) != self._complaint:
                log.warning("keeping samples for later: %s", error)
            self._complaint = str(error)
            self._spool.write_out()
        else:
            self._complaint = None

    def close(self, *samples: NodeSample) -> None:
        self._add(samples)
        self._spool.write_out()
        self._client.close()

    def _add(self, samples: Iterable[NodeSample]) -> None:
        for sample in samples:
            self._sequence += 1
            numbered = replace(sample, sequence=self._sequence)
            self._spool.add(self._sequence, encode(numbered).encode())

    def _send(self, samples: list[bytes]) -> None:
        body = b'{"node":%b,"after":%d,"samples":[%b]}'
        sent_at = self.now()
        reply = self._client.send(
            "POST", "/v1/samples", body % (self._node, self._received, b",".join(samples))
        )
        try:
            receipt = decode(Receipt, reply)
        except ValidationError as error:
            raise GputrimError("what answered is not gputrim; check service.url") from error
        # The service read its clock somewhere between our two readings.
        error_s = receipt.at - min(max(receipt.at, sent_at), self.now())
        if abs(error_s) > _CLOCK_TOLERANCE_S:
            self._offset_s += error_s
        self._received = receipt.received
        self._sequence = max(self._sequence, receipt.received)
        self._spool.forget(receipt.saved)
