"""A throw-away Ray cluster on loopback, with simulated GPUs. It needs no root."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.hook_path import HOOK_DIR
from gputrim.sandbox import gpu
from gputrim.sandbox.ports import free_port
from gputrim.sandbox.waiting import wait_for

_LOOPBACK = "127.0.0.1"
_FAKE_HEAD_ID = "f" * 51 + "00000"  # what Ray's fake node provider calls its head
_QUIET = {
    # Each of these keeps Ray from calling some address outside this machine.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_PROMETHEUS_HOST": f"http://{_LOOPBACK}:9",
    "no_proxy": "*",
}
_SMALL_MACHINE = {
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would judge by what the whole machine uses
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "180",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "180",
}


@dataclass(frozen=True, slots=True)
class RayNode:
    name: str = "head"
    gpu_memory_mib: tuple[int, ...] = (81920, 81920)  # one simulated card for each
    gpu_type: str = "A100"
    cpus: int = 16


class RayCluster:
    """The first of `nodes` is the head. Use it in a `with` block.

    `autoscaling` is a cluster configuration whose provider is, or wraps, Ray's fake one, and
    whose head type is `ray.head.default`. The nodes that it launches have no simulated cards.
    `hooked` says whether Python processes load gputrim's hook.
    """

    def __init__(
        self,
        nodes: Sequence[RayNode] = (RayNode(),),
        *,
        hooked: bool = True,
        dashboard: bool = False,
        autoscaling: Mapping[str, Any] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.nodes = nodes
        # Not under $TMPDIR: the paths of Ray's unix sockets must stay under 108 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="gputrim-", dir="/tmp"))
        self.config_file = self.folder / "gputrim.toml"
        self.autoscaling_file = self.folder / "cluster.yaml"
        self.logs = self.folder / "ray" / "session_latest" / "logs"
        self._port = free_port()
        self._dashboard_port = free_port() if dashboard else None
        self.address = f"{_LOOPBACK}:{self._port}"
        self.dashboard_url = f"http://{_LOOPBACK}:{self._dashboard_port}" if dashboard else None
        self._autoscaling = autoscaling
        self._holder: subprocess.Popen[str] | None = None

        self.token = secrets.token_hex(32)
        (self.folder / ".ray").mkdir()
        (self.folder / ".ray" / "auth_token").write_text(self.token)
        # Without this file Ray asks cloud metadata addresses where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        for node in nodes:
            gpu.create_cards(self.cards_dir(node), node.gpu_memory_mib)

        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "GPUTRIM", "CUDA_VISIBLE_DEVICES"))
        }
        self.environment = inherited | _QUIET | _SMALL_MACHINE
        self.environment |= {
            "HOME": str(self.folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.folder),
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "GPUTRIM_CONFIG": str(self.config_file),
        }
        if hooked:
            paths = [str(HOOK_DIR), *filter(None, [os.environ.get("PYTHONPATH")])]
            self.environment["PYTHONPATH"] = os.pathsep.join(paths)
        self.environment |= environment or {}

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def cards_dir(self, node: RayNode) -> Path:
        return self.folder / "cards" / node.name

    def start(self) -> None:
        ready, log = self.folder / "ready", self.folder / "nodes.log"
        ready.unlink(missing_ok=True)
        environment = self.environment
        nodes = [self._parameters(node) for node in self.nodes]
        nodes[0] |= {
            "gcs_server_port": self._port,
            "include_dashboard": self._dashboard_port is not None,
            "dashboard_port": self._dashboard_port,
            "no_monitor": self._autoscaling is None,
        }
        if self._autoscaling is not None:
            provider = {**self._autoscaling["provider"], "gcs_address": self.address}
            self.autoscaling_file.write_text(
                json.dumps({**self._autoscaling, "provider": provider})
            )
            nodes[0]["autoscaling_config"] = str(self.autoscaling_file)
            environment = {
                "RAY_FAKE_CLUSTER": "1",
                "AUTOSCALER_UPDATE_INTERVAL_S": "1",
                "RAY_enable_autoscaler_v2": "1",
                "RAY_NODE_TYPE_NAME": "ray.head.default",
                "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD_ID,
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD_ID,
            } | environment
        with log.open("w") as output:
            holder = self._holder = subprocess.Popen(
                [sys.executable, "-m", "gputrim.sandbox.ray_nodes", str(ready)],
                env=environment,
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # Ctrl-C must not stop it before it has cleaned up
            )
        print(json.dumps(nodes), file=holder.stdin, flush=True)
        wait_for("Ray to start", lambda: ready.exists() or holder.poll() is not None, 240)
        if not ready.exists():
            raise GputrimError(f"Ray did not start:\n{log.read_text()[-3000:]}")

    def stop(self) -> None:
        if self._holder:
            self._holder.communicate(timeout=60)
            self._holder = None

    def head_process(self) -> psutil.Process:
        """Ray's GCS server."""
        assert self._holder
        children = psutil.Process(self._holder.pid).children()
        return next(child for child in children if child.name() == "gcs_server")

    def spawn(
        self, *command: str, environment: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[str]:
        """Starts a process with the cluster's environment. It dies if the calling thread does."""
        return subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            env={**self.environment, **(environment or {})},
            cwd=self.folder,
            text=True,
            **options,
        )

    def run(
        self, *command: str, environment: Mapping[str, str] | None = None, timeout_s: float = 240
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, and raises with its output if it fails."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.spawn(*command, environment=environment, **pipes) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout_s)
            finally:
                process.kill()
        if process.returncode:
            raise GputrimError(f"{command[0]} failed:\n{stdout[-3000:]}\n{stderr[-6000:]}")
        return subprocess.CompletedProcess(command, 0, stdout, stderr)

    def _parameters(self, node: RayNode) -> dict[str, Any]:
        typed = bool(node.gpu_memory_mib)
        return {
            "node_name": node.name,
            "node_ip_address": _LOOPBACK,
            "num_cpus": node.cpus,
            "num_gpus": len(node.gpu_memory_mib),
            "resources": {f"accelerator_type:{node.gpu_type}": 1} if typed else {},
            "labels": {"ray.io/accelerator-type": node.gpu_type} if typed else {},
            "dashboard_agent_listen_port": free_port(),
            "env_vars": {gpu.ENVIRONMENT_VARIABLE: str(self.cards_dir(node))},
        }
