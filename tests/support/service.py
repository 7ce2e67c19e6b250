"""A service in this process, over a scheduler that the test scripts."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import Snapshot
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.common.service.api import build_api
from gputrim.common.service.server import serving
from gputrim.common.service.service import Service


def config_in(folder, **settings):
    service = {"port": 0, "interval_s": 0.05} | settings.pop("service", {})
    folders = {"state_dir": folder / "state", "run_dir": folder / "run"}
    return Config.model_validate(folders | settings | {"service": service})


class ScriptedScheduler:
    def __init__(self, **lists):
        self.state = Snapshot(at=0, **lists)
        self.applied = []
        self.accepts = True
        self.is_up = True

    def show(self, **lists):
        self.state = Snapshot(at=0, **lists)

    def snapshot(self, since):
        if not self.is_up:
            raise SchedulerUnavailableError("the scheduler is down")
        ended = tuple(job for job in self.state.ended if job.ended_at >= since)
        return replace(self.state, at=time.time(), ended=ended)

    def apply(self, decisions):
        self.applied += decisions
        return [self.accepts] * len(decisions)


@contextmanager
def running_service(config, scheduler, features=()):
    service = Service(config, scheduler, features)
    stop = threading.Event()
    loop = threading.Thread(target=service.run, args=(stop,))
    with serving(build_api(service), config):
        loop.start()
        try:
            yield service
        finally:
            stop.set()
            loop.join()
