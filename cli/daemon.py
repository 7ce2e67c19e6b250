"""What the two long-running commands share."""

import logging
import signal
import threading


def until_signalled() -> threading.Event:
    """Sets up logging, and gives an event that SIGTERM and Ctrl-C set."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gputrim").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    return stop
