"""gputrim's hooks, service and agents on a throw-away Slurm cluster."""

import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Self

from gputrim.common.config.root import load_config
from gputrim.common.config.writing import Settings, merged, write_toml
from gputrim.common.records.codec import decode
from gputrim.common.records.runs import Run
from gputrim.common.service.checkup import PATH, Checkup
from gputrim.common.service.client import ServiceClient, ServiceUnavailableError
from gputrim.common.store.store import Store
from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.install import Site, install
from gputrim.slurm_integration.submit.wire import socket_path


class SlurmSite:
    """Starts with an empty store. Adds the daemons `service` and `agent-NODE` to the cluster.

    `config` serves a process outside the cluster, and `config_file` one inside.
    """

    def __init__(self, cluster: SlurmCluster, settings: Settings | None = None) -> None:
        self.cluster = cluster
        self.folder = Path(tempfile.mkdtemp(prefix="site-", dir=cluster.folder))
        self.folder.chmod(0o755)
        defaults = {
            "mode": "enforce",
            "state_dir": str(self.folder / "state"),
            "run_dir": str(self.folder / "run"),
            "service": {"interval_s": 1, "port": 0},
            "agent": {"source": "simulated", "interval_s": 0.5, "guard_interval_s": 0.25},
            # Slurm's whole seconds, and a job's start-up, are much of a run that lasts a few.
            "predict": {"min_coverage": 0.4},
            "slurm": {"submit_timeout_s": 2},  # the default is too short for a loaded machine
        }
        self._settings = merged(defaults, settings or {})
        self.config_file = self.folder / "gputrim.toml"
        write_toml(self.config_file, self._settings)
        from_outside = {
            "slurm": {"bin_dir": str(cluster.folder / "bin"), "conf": str(cluster.conf)}
        }
        write_toml(self.folder / "outside.toml", merged(self._settings, from_outside))
        self.config = load_config(self.folder / "outside.toml")
        self._daemons = ["service", *(f"agent-{node.name}" for node in cluster.spec.nodes)]

    def __enter__(self) -> Self:
        self.install_hooks()
        self.start_service()
        for node in self.cluster.spec.nodes:
            self.start_agent(node.name)
        self.wait_until_ready()
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._daemons:
            self.cluster.stop(name, Signals.SIGKILL)

    def install_hooks(self) -> None:
        site = Site(
            slurm_conf=self.cluster.conf,
            config_file=self.config_file,
            slurm_bin=Path("/usr/bin"),
            units_dir=None,
        )
        # slurmctld notices a new job_submit.lua by the whole second in which it was written.
        written_at = int(site.job_submit.stat().st_mtime)
        wait_for("the next second", lambda: time.time() > written_at + 1.05)
        install(site, self.config)
        self.cluster.jail.environment["GPUTRIM_CONFIG"] = str(self.config_file)

    def start_service(self) -> None:
        for socket in (self.config.api_socket, socket_path(self.config)):
            socket.unlink(missing_ok=True)
        self._start("service", "serve", self.config_file)

    def start_agent(self, node: str) -> None:
        own = {
            "state_dir": str(self.folder / f"state-{node}"),
            "agent": {"node": node, "simulated_gpus_dir": str(self.cluster.cards(node))},
        }
        config_file = self.folder / f"agent-{node}.toml"
        write_toml(config_file, merged(self._settings, own))
        self._start(f"agent-{node}", "agent", config_file)

    def wait_until_ready(self) -> None:
        self.cluster.wait_until_ready("service", self.config.api_socket.exists)
        self.cluster.wait_until_ready("service", socket_path(self.config).exists)
        for node in self.cluster.spec.nodes:
            self.cluster.wait_until_ready(f"agent-{node.name}", partial(self._reports, node.name))

    def wait_for_runs(self, count: int) -> list[Run]:
        """Until the store holds at least so many ended runs."""
        with closing(Store.open(self.config)) as store:
            try:
                wait_for(f"{count} stored runs", lambda: len(list(store.closed_runs())) >= count)
            except TimeoutError as error:
                error.add_note(self.cluster.log("service").read_text()[-3000:])
                raise
            return list(store.closed_runs())

    def gputrim(self, *arguments: str, user: str | None = None) -> str:
        """What the command printed."""
        return self.cluster.run(sys.executable, "-m", "gputrim.cli", *arguments, user=user).stdout

    def _reports(self, node: str) -> bool:
        with closing(ServiceClient(self.config)) as client, suppress(ServiceUnavailableError):
            seen = decode(Checkup, client.send("GET", PATH).decode()).nodes.get(node)
            return seen is not None and seen.sample_age_s is not None
        return False

    def _start(self, name: str, command: str, config_file: Path) -> None:
        program = (sys.executable, "-m", "gputrim.cli")
        self.cluster.start(name, *program, command, "--config", config_file)
