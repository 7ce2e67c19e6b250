"""Starts gputrim with Ray on a node that `ray up` set up, and ends it when Ray has gone.

`prepare` runs before `ray start`, and `start` after it. `stop` switches gputrim off on this node.
"""

import argparse
import contextlib
import fcntl
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gputrim.common.config.root import Config, load_config
from gputrim.common.config.writing import Settings, merged, write_toml
from gputrim.common.errors import GputrimError
from gputrim.common.service.credentials import operator_token
from gputrim.ray_integration.hook_path import HOOK_DIR

_FOLDER = Path.home() / ".gputrim"
_CONFIG, _TOKEN, _ENVIRONMENT = _FOLDER / "gputrim.toml", _FOLDER / "token", _FOLDER / "env"
_LOCK = _FOLDER / "supervisor.pid"
_SHELL_LINE = "if [ -f ~/.gputrim/env ]; then . ~/.gputrim/env; fi"
_GPUTRIM = (sys.executable, "-c", "from gputrim.cli.main import main; main()")
_SHARED = "settings"  # with the head, for every node that may join the cluster
_RESTART_EVERY_S = 5
_HEAD_AWAY_S = 60
_WAIT_FOR_SETTINGS_S = 15  # it holds up the worker's start


def prepare(cluster_file: Path | None, join: str | None) -> None:
    stop()
    _FOLDER.mkdir(mode=0o700, exist_ok=True)
    _CONFIG.unlink(missing_ok=True)  # so that `start` cannot use an earlier cluster's
    settings = _of_cluster(cluster_file) if cluster_file else _of_head(join)
    write_toml(_CONFIG, _localized(settings))
    hook = shlex.quote(str(HOOK_DIR))
    _ENVIRONMENT.write_text(
        f"export GPUTRIM_CONFIG={shlex.quote(str(_CONFIG))}\n"
        f'case ":$PYTHONPATH:" in *:{hook}:*) ;;\n'
        f'*) export PYTHONPATH={hook}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac\n'
        "# Fill nodes before starting on others, so that the others can empty.\n"
        'export RAY_scheduler_spread_threshold="${RAY_scheduler_spread_threshold:-1}"\n'
    )
    with (Path.home() / ".bashrc").open("a+b") as shell:
        shell.seek(0)
        if _SHELL_LINE.encode() not in shell.read():
            shell.write(f"\n{_SHELL_LINE}\n".encode())


def start(cluster_file: Path | None, join: str | None) -> None:
    config = load_config(_CONFIG)
    commands = ["agent"] if config.agent.source != "nvml" or shutil.which("nvidia-smi") else []
    if cluster_file:
        join = _share_settings(cluster_file, config)
        commands.append("serve")
    with (_FOLDER / "gputrim.log").open("w") as log:
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, "supervise", *commands, "--join", str(join)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def stop() -> None:
    with contextlib.suppress(FileNotFoundError), _LOCK.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.kill(int(lock.read()), signal.SIGTERM)
            fcntl.flock(lock, fcntl.LOCK_EX)
    _ENVIRONMENT.unlink(missing_ok=True)


def supervise(commands: list[str], join: str) -> None:
    head = urlsplit(f"//{join}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    children: dict[str, subprocess.Popen[bytes]] = {}
    with _LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        try:
            seen_at = time.monotonic()
            while time.monotonic() - seen_at < _HEAD_AWAY_S:
                for name in commands:
                    if name not in children or children[name].poll() is not None:
                        children[name] = subprocess.Popen([*_GPUTRIM, name, "--config", _CONFIG])
                time.sleep(_RESTART_EVERY_S)
                with contextlib.suppress(OSError):
                    socket.create_connection((head.hostname, head.port or 0), timeout=5).close()
                    seen_at = time.monotonic()
        finally:
            _ENVIRONMENT.unlink(missing_ok=True)
            for child in children.values():
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(20)
                child.kill()


def _of_cluster(cluster_file: Path) -> Settings:
    from gputrim.ray_integration.autoscaler.cluster_file import read_cluster

    return read_cluster(cluster_file.expanduser()).site_settings()


def _share_settings(cluster_file: Path, config: Config) -> str:
    """Opens the service to the workers, and tells them how to reach it. Returns Ray's address."""
    from gputrim.ray_integration.private.gcs import Gcs

    gcs = Gcs(config.ray.address)
    address = gcs.head()
    host = address.rpartition(":")[0]
    service = {"host": host.strip("[]"), "url": f"http://{host}:{config.service.port}"}
    settings = merged({"service": service, "ray": {"address": address}}, _of_cluster(cluster_file))
    if os.environ.get("RAY_AUTH_MODE") == "disabled" or not operator_token(config):
        # Without Ray's own token, whoever can read this one can already run code on the cluster.
        settings = {**settings, "token": secrets.token_hex(32)}
    gcs.put(_SHARED, json.dumps(settings).encode())
    write_toml(_CONFIG, _localized(settings))
    return address


def _of_head(join: str | None) -> Settings:
    from gputrim.ray_integration.private.gcs import Gcs

    deadline = time.monotonic() + _WAIT_FOR_SETTINGS_S
    while not (shared := Gcs(str(join)).get(_SHARED)):
        if time.monotonic() > deadline:
            raise GputrimError("gputrim does not run on the head")
        time.sleep(1)
    return dict(json.loads(shared))


def _localized(settings: Settings) -> Settings:
    local: dict[str, Any] = {"state_dir": str(_FOLDER / "state"), "run_dir": str(_FOLDER / "run")}
    if "token" in settings:
        _TOKEN.touch(mode=0o600)
        _TOKEN.write_text(settings["token"])
        local["service"] = {"token_file": str(_TOKEN)}
    return merged(local, {key: value for key, value in settings.items() if key != "token"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("prepare", "start", "stop", "supervise"))
    parser.add_argument("commands", nargs="*", help="for supervise: the daemons to keep running")
    parser.add_argument("--cluster-file", type=Path, help="on the head: the cluster's YAML")
    parser.add_argument("--join", help="on a worker: the head's HOST:PORT")
    given = parser.parse_args()
    try:
        if given.step == "stop":
            stop()
        elif not (given.cluster_file or given.join):
            parser.error("give --cluster-file or --join")
        elif given.step == "supervise":
            supervise(given.commands, given.join)
        else:
            (prepare if given.step == "prepare" else start)(given.cluster_file, given.join)
    except GputrimError as error:
        sys.exit(f"gputrim: {error}")


if __name__ == "__main__":
    main()
