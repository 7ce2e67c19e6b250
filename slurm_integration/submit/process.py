"""The submit process. The service starts it, and it ends when the service does.

It stands apart so that `sbatch` never waits for the service's interpreter lock. Its main thread
only answers; one thread takes in what the service sees, and another hands decisions back.
"""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection

from sqlalchemy.exc import SQLAlchemyError

from gputrim.common.config.root import Config
from gputrim.common.records.decisions import Decision
from gputrim.common.service.credentials import peer_uid
from gputrim.common.store.forecast_cache import ForecastCache
from gputrim.common.store.hash_key import hash_key
from gputrim.common.store.store import Store
from gputrim.slurm_integration.submit.desk import Desk, View
from gputrim.slurm_integration.submit.wire import Fields, format_reply, parse_request, socket_path

log = logging.getLogger(__name__)

_MOST_UNSENT = 10_000
_BATCH_EVERY_S = 0.1


class SubmitProcess:
    def __init__(self, config: Config, service: Connection) -> None:
        self._config = config
        self._service = service
        self._store = Store.open(config)
        self._forecasts = ForecastCache()
        self._desk = Desk(config, hash_key(config), self._forecasts.get)
        self._unsent: queue.SimpleQueue[Decision | None] = queue.SimpleQueue()
        self._view: View = service.recv()
        self._forecasts.refresh(self._store)

    def run(self) -> None:
        listener = self._listen()
        threading.Thread(target=self._follow_service, daemon=True).start()
        threading.Thread(target=self._hand_back, daemon=True).start()
        # The controller asks about one job at a time, so one connection at a time is enough.
        while True:
            connection, _ = listener.accept()
            with connection:
                try:
                    self._serve(connection)
                except OSError:
                    continue  # the controller gave up, and let the job pass unchanged
                except Exception as error:
                    # The message might quote a user's script.
                    log.error("a submission passed unchanged: %s", type(error).__name__)

    def _listen(self) -> socket.socket:
        path = socket_path(self._config)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        path.chmod(0o666)  # SlurmUser is checked by its credentials
        listener.listen()
        return listener

    def _serve(self, connection: socket.socket) -> None:
        if peer_uid(connection) != self._view.rules.slurm_uid:
            return
        if self._unsent.qsize() >= _MOST_UNSENT:
            return  # the service is hung, and a decision that cannot be stored is not made
        connection.settimeout(self._config.slurm.submit_timeout_s)
        answer = self._desk.answer(_receive(connection), self._view, time.time())
        connection.sendall(format_reply(answer.edits))
        if answer.decision:
            self._unsent.put(answer.decision)

    def _follow_service(self) -> None:
        try:
            while True:
                view = self._service.recv()
                try:
                    self._forecasts.refresh(self._store)
                except SQLAlchemyError:
                    continue  # the old view goes stale, and then nothing is trimmed
                self._view = view
        except (EOFError, OSError):
            pass  # the service has stopped
        finally:
            self._unsent.put(None)

    def _hand_back(self) -> None:
        """Ends the process when it has handed back the last decision, or nobody takes them."""
        try:
            while True:
                batch = [self._unsent.get()]
                batch += (self._unsent.get() for _ in range(self._unsent.qsize()))
                self._service.send([decision for decision in batch if decision])
                if not all(batch):
                    break
                time.sleep(_BATCH_EVERY_S)
        finally:
            os._exit(0)


def _receive(connection: socket.socket) -> Fields:
    received = b""
    while chunk := connection.recv(1 << 16):
        received += chunk
        if (fields := parse_request(received)) is not None:
            return fields
    raise ConnectionError


def main() -> None:
    logging.basicConfig(format="submit process: %(message)s")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the service, which then ends this
    sys.setswitchinterval(0.0005)
    service = Connection(sys.stdin.fileno())
    try:
        process = SubmitProcess(service.recv(), service)
    except EOFError:
        return
    gc.freeze()
    process.run()


if __name__ == "__main__":
    main()
