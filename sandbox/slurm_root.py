"""Where the throw-away cluster's Slurm comes from: this machine, or a cached Debian 13 root.

`python -m gputrim.sandbox.slurm_root` builds that root if it is needed, which takes the network.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gputrim.common.errors import GputrimError
from gputrim.slurm_integration.commands import TRIMS_FROM, Version, parse_version

NATIVE = Path("/")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = (
    *("slurmctld", "slurmd", "slurmdbd", "slurm-client", "slurm-wlm-mysql-plugin", "munge"),
    *("mariadb-server", "lua-socket", "iproute2", "procps"),
)
_PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "ip")
# This machine's Python runs inside the root, and its standard library links to these.
_PYTHON_LIBRARIES = ("libsqlite3-0", "libffi8", "libexpat1", "libreadline8t64")
_SUITE = "trixie"
_MODULE = "gputrim.sandbox.slurm_root"


class SlurmMissingError(GputrimError):
    """This machine cannot run the throw-away cluster. The message says what would let it."""


def native_version() -> Version | None:
    """Of this machine's Slurm, if it has every daemon that a cluster needs."""
    if not all(shutil.which(program, path=SYSTEM_PATH) for program in _PROGRAMS):
        return None
    return parse_version(_output("slurmd", "-V"))


def find_root(*, build: bool = False) -> Path:
    """A root whose Slurm can share GPUs."""
    if os.geteuid() != 0:
        raise SlurmMissingError("a throw-away Slurm cluster needs root, to run jobs as other users")
    version = native_version()
    if version and version >= TRIMS_FROM:
        return NATIVE
    root = _cached_root()
    if not root.exists():
        if not build:
            raise SlurmMissingError(f"no Slurm 24.11 here; run: {sys.executable} -m {_MODULE}")
        _build(root)
    return root


def _cached_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    contents = hashlib.sha256(" ".join(PACKAGES + _PYTHON_LIBRARIES).encode()).hexdigest()[:8]
    return cache / "gputrim" / f"{_SUITE}-{contents}"


def _build(root: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise SlurmMissingError(
            f"no Slurm 24.11 here; on Debian 13 run: apt-get install {' '.join(PACKAGES)}\n"
            "on Debian 12 run: apt-get install mmdebstrap iproute2"
        )
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if root.exists():
            return
        print(f"Building a Debian 13 root with Slurm in {root}, once.", file=sys.stderr)
        unfinished = root.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        packages = ",".join(PACKAGES + _PYTHON_LIBRARIES)
        options = ["--variant=apt", "--mode=root", f"--include={packages}"]
        # In a mount namespace of its own, an interrupted build leaves nothing mounted.
        command = ["unshare", "--mount", "mmdebstrap", *options, _SUITE, str(unfinished)]
        command += _mirror()
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
        if done.returncode:
            raise SlurmMissingError(f"mmdebstrap failed:\n{done.stderr[-2000:]}")
        unfinished.rename(root)


def _mirror() -> list[str]:
    """The Debian archive that this machine uses. With none, mmdebstrap takes its default."""
    return _output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()[:1]


def _output(*command: str) -> str:
    environment = {"PATH": SYSTEM_PATH}
    return subprocess.check_output(command, env=environment, text=True, timeout=60)


if __name__ == "__main__":
    try:
        find_root(build=True)
    except SlurmMissingError as error:
        sys.exit(f"gputrim: {error}")
