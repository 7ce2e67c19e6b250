"""A Ray job on the head that hands the queue to Ray when the service has gone silent."""

import shlex
import sys
import time
from typing import Any

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.admission.book import Book
from gputrim.ray_integration.admission.jobs import JobRefusedError, last_line, offer
from gputrim.ray_integration.private.dashboard import job_client
from gputrim.ray_integration.private.gcs import Gcs

SILENCE_S = 30  # long enough for the service to restart
_POLL_S = 1.0
_ON_THE_HEAD = {"node:__internal_head__": 0.001}


def start(client: Any, job_id: str, head: str) -> None:
    python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'
    client.submit_job(
        submission_id=job_id,
        entrypoint=f"{python} -m {__spec__.name} {shlex.quote(head)}",
        entrypoint_resources=_ON_THE_HEAD,
    )


def main(head: str) -> None:
    """Ends once the service is silent and no job waits."""
    gcs = Gcs(head)
    book, refused = Book(gcs), set[str]()
    heard, heard_s = None, time.monotonic()
    while True:
        time.sleep(_POLL_S)
        try:
            if (pulse := book.pulse()) != heard:
                heard, heard_s = pulse, time.monotonic()
        except GputrimError:
            heard_s = time.monotonic()  # the service could not have reached the head either
        if time.monotonic() - heard_s > SILENCE_S:
            try:
                if not _offer_next(gcs, book, refused):
                    return
            except (GputrimError, OSError, RuntimeError) as error:
                print(last_line(error), flush=True)


def _offer_next(gcs: Gcs, book: Book, refused: set[str]) -> bool:
    """One job of each size at a time, so that the rest are still queued if the service returns."""
    orders = [entry.order for entry in book.entries() if entry.stage.is_waiting]
    rows = gcs.submissions([order.id for order in orders])
    client, pending = job_client(gcs.dashboard_url()), set()
    for order in orders:
        size = order.gpus, order.cpus
        if order.id not in refused and (order.id in rows or size not in pending):
            try:
                if not offer(client, order, rows.get(order.id)):
                    pending.add(size)
            except JobRefusedError as error:
                print(f"{order.id}: {error}", flush=True)
                refused.add(order.id)
    return bool(pending)


if __name__ == "__main__":
    main(sys.argv[1])
