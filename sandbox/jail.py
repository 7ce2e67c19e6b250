"""A private machine: its own root, processes, host name, and a network of loopback alone.

Its first process ends when its maker closes it or dies, and the kernel then ends all the others.
"""

import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from gputrim.common.errors import GputrimError
from gputrim.sandbox.slurm_root import SYSTEM_PATH

# The new root is a tmpfs, so folders above a visible path are open to every user, and only
# /usr is shared with other jails made from the same source.
_FIRST_PROCESS = r"""
set -eu
source=$1 root=$2 passwd=$3; shift 3
umask 022
hostname localhost
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # getaddrinfo wants an address besides 127.0.0.1
mount -t tmpfs -o mode=755 jail "$root"
cd "$root"
mkdir -p usr proc sys dev run var/lib var/tmp root home
mkdir -m 1777 tmp
ln -s /run var/run
mount --bind "$source/usr" usr
for entry in "$source"/{bin,sbin,lib*}; do cp -P "$entry" .; done
cp -a "$source/etc" etc
rm -rf etc/hosts etc/slurm etc/gputrim
echo "127.0.0.1 localhost" >etc/hosts
printf %s "$passwd" >>etc/passwd
mount -t proc proc proc
mount --rbind /sys sys
mount --rbind /dev dev
for path; do
    mkdir -p "./${path%/*}"
    if [ -d "$path" ]; then mkdir -p ".$path"; elif [ ! -e ".$path" ]; then touch ".$path"; fi
    mount --bind "$path" ".$path"
done
exec chroot . bash -c 'echo ready; read -r _'
"""
_USERS_GROUP = 100


class Jail:
    def __init__(
        self, source: Path, folder: Path, users: Mapping[str, int], environment: Mapping[str, str]
    ) -> None:
        """Runs the system under `source`. `folder` is the same inside and outside.

        Its subfolder `work` is everyone's home.
        """
        home = folder / "work"
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
            "HOME": str(home),
            "LANG": "C.UTF-8",
            **environment,
        }
        self._home = home
        self._mount_point = tempfile.TemporaryDirectory(prefix="gputrim-root-")
        passwd = "".join(
            f"{name}:x:{uid}:{_USERS_GROUP}::{home}:/bin/bash\n" for name, uid in users.items()
        )
        namespaces = ["--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
        arguments = [source, self._mount_point.name, passwd, *_visible_paths(source, folder)]
        self._keeper = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _FIRST_PROCESS, "jail", *map(str, arguments)],
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        assert self._keeper.stdout
        if (said := self._keeper.stdout.readline()) != "ready\n":
            self.close()
            raise GputrimError(f"cannot make private namespaces here: {said.strip()}")
        self._first_pid = psutil.Process(self._keeper.pid).children()[0].pid

    def command(
        self,
        *argv: object,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[str]:
        """A command line that runs `argv` inside."""
        become = ["setpriv", f"--reuid={user}", f"--regid={_USERS_GROUP}", "--clear-groups"]
        variables = self.environment | {"USER": user or "root"} | dict(env or {})
        return [
            *self._enter(),
            *(become if user else []),
            *("env", "--ignore-environment", f"--chdir={self._home}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *map(str, argv),
        ]

    def write_wrappers(self, folder: Path, programs: Sequence[str]) -> None:
        """Scripts through which processes outside run these programs inside."""
        folder.mkdir(exist_ok=True)
        for program in programs:
            wrapper = folder / program
            enter = shlex.join([*self._enter(), f"/usr/bin/{program}"])
            wrapper.write_text(f'#!/bin/sh\nexec {enter} "$@"\n')
            wrapper.chmod(0o755)

    def close(self) -> None:
        self._keeper.communicate(timeout=120)
        self._mount_point.cleanup()

    def _enter(self) -> list[str]:
        namespaces = ["--mount", "--net", "--uts", "--ipc", "--pid", "--root", "--wd"]
        return ["nsenter", f"--target={self._first_pid}", *namespaces]


def _visible_paths(source: Path, folder: Path) -> list[Path]:
    """The shared folder, this Python and gputrim itself, outermost first."""
    # Package by package, since the checkout's own folder may be closed to other users.
    packages = (init.parent for init in Path(__file__).parents[1].glob("*/__init__.py"))
    paths = {folder, Path(sys.prefix), *packages}
    if sys.base_prefix != "/usr":
        paths.add(Path(sys.base_prefix))
    elif source != Path("/"):  # the system's Python, which the other system lacks
        paths.add(Path(sysconfig.get_path("stdlib")))
        paths.add(Path(sys.executable).resolve())
        paths.add(Path("/usr/bin/python3"))
    return sorted(paths - {Path("/usr")})
