"""gputrim's service and agents on a throw-away Ray cluster."""

import subprocess
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

from gputrim.common.config.root import load_config
from gputrim.common.config.writing import Settings, merged, write_toml
from gputrim.common.errors import GputrimError
from gputrim.common.store.store import Store
from gputrim.ray_integration.scheduler import CARD_SIZES
from gputrim.sandbox.ports import free_port
from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.waiting import wait_for


class RaySite:
    """`settings` are those of gputrim.toml, with a dictionary for each section.

    The service and the agents keep their state under `disk`, and have `environment` added.
    """

    def __init__(
        self,
        cluster: RayCluster,
        settings: Settings | None = None,
        *,
        disk: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.cluster = cluster
        self._environment = environment
        self._state_dir = Path(tempfile.mkdtemp(prefix="state-", dir=disk or cluster.folder))
        self.processes: dict[str, subprocess.Popen[str]] = {}  # "service", and each node's name
        defaults = {
            "scheduler": "ray",
            "mode": "enforce",
            "state_dir": str(self._state_dir),
            "run_dir": str(cluster.folder / "run"),
            "service": {"port": free_port(), "interval_s": 1},
            "agent": {"source": "simulated", "interval_s": 0.5, "guard_interval_s": 0.25},
            "ray": {"address": cluster.address, "timeout_s": 20},
        }
        self._settings = merged(defaults, settings or {})
        write_toml(cluster.config_file, self._settings)
        self.config = load_config(cluster.config_file)

    def __enter__(self) -> Self:
        try:
            for node in self.cluster.nodes:
                if node.gpu_memory_mib:
                    self.start_agent(node)
            self.start_service()
            types = {node.gpu_type for node in self.cluster.nodes if node.gpu_memory_mib}
            wait_for("the agents", lambda: types <= set(self.store.get_state(CARD_SIZES) or ()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    @cached_property
    def store(self) -> Store:
        return Store.open(self.config)

    def start_service(self) -> None:
        self.config.api_socket.unlink(missing_ok=True)
        service = self._start("service", "serve", self.cluster.config_file)
        wait_for("the service", lambda: self.config.api_socket.exists() or service.poll())
        if service.poll():
            raise GputrimError(f"the service did not start:\n{self.log('service')[-3000:]}")

    def start_agent(self, node: RayNode) -> None:
        own = {
            "state_dir": str(self._state_dir / node.name),
            "agent": {"node": node.name, "simulated_gpus_dir": str(self.cluster.cards_dir(node))},
        }
        config_file = self.cluster.folder / f"agent-{node.name}.toml"
        write_toml(config_file, merged(self._settings, own))
        self._start(node.name, "agent", config_file)

    def kill(self, name: str) -> None:
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def log(self, name: str) -> str:
        return (self.cluster.folder / f"{name}.log").read_text()

    def _start(self, name: str, command: str, config_file: Path) -> subprocess.Popen[str]:
        with (self.cluster.folder / f"{name}.log").open("a") as log:
            line = "gputrim", command, "--config", str(config_file)
            self.processes[name] = self.cluster.spawn(
                *line, environment=self._environment, stdout=log, stderr=log
            )
        return self.processes[name]
