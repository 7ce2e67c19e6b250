"""The submit process. The service starts it, and it ends when the service does.

It stands apart so that `sbatch` never waits for the service's interpreter lock. One thread
answers the controller, one takes in what the service sees, and one hands decisions back.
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
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from sqlalchemy.exc import SQLAlchemyError

from gputrim.common.config.root import Config
from gputrim.common.records.decisions import Decision
from gputrim.common.service.credentials import peer_uid
from gputrim.common.store.forecast_cache import ForecastCache
from gputrim.common.store.hash_key import hash_key
from gputrim.common.store.store import Store
from gputrim.slurm_integration.submit.desk import Answer, Desk, View
from gputrim.slurm_integration.submit.wire import Fields, format_reply, read_request, socket_path

log = logging.getLogger(__name__)

_MOST_UNSENT = 10_000
_BATCH_EVERY_S = 0.25


class SubmitProcess:
    def __init__(self, config: Config, service: Connection) -> None:
        self._config = config
        self._service = service
        self._store = Store.open(config)
        self._forecasts = ForecastCache()
        self._desk = Desk(config, hash_key(config), self._forecasts.get)
        self._unsent: queue.SimpleQueue[Decision | None] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._view: View = service.recv()
        self._forecasts.refresh(self._store)

    def run(self) -> None:
        listener = self._listen()
        threading.Thread(target=self._follow_service, daemon=True).start()
        threading.Thread(target=self._hand_back, daemon=True).start()
        while True:
            connection, _ = listener.accept()
            if peer_uid(connection) == self._view.rules.slurm_uid:
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            else:
                connection.close()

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
        """An OSError means that the controller gave up, and let the job pass unchanged."""
        with connection, connection.makefile("rb") as stream, suppress(OSError, ValueError):
            while fields := read_request(stream):
                answer = self._answer(fields)
                connection.sendall(format_reply(answer.edits))
                if answer.decision:
                    self._unsent.put(answer.decision)

    def _answer(self, fields: Fields) -> Answer:
        if self._unsent.qsize() >= _MOST_UNSENT:
            return Answer({})  # the service is hung, and what cannot be stored is not decided
        try:
            with self._one_at_a_time:
                return self._desk.answer(fields, self._view, time.time())
        except Exception as error:
            # The message might quote a user's script.
            place = traceback.extract_tb(error.__traceback__)[-1]
            log.error("a job passed unchanged: %s in %s", type(error).__name__, place.name)
            return Answer({})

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
