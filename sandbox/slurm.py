"""A throw-away cluster of real Slurm daemons, with simulated GPUs. It needs root."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from signal import Signals
from typing import Self

from gputrim.common.errors import GputrimError
from gputrim.sandbox import gpu
from gputrim.sandbox.jail import Jail
from gputrim.sandbox.slurm_conf import HOOKS, ClusterSpec, device_file, write_conf
from gputrim.sandbox.slurm_root import find_root
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.commands import SlurmCommands, parse_version

USERS = {"alice": 52001, "bob": 52002}
ACCOUNTS = {"alice": "physics", "bob": "bio"}
_CLIENTS = ("sacct", "sacctmgr", "scancel", "scontrol", "sinfo", "sprio", "squeue", "sshare")
_CARDS_INSIDE = "/run/simulated-gpus"  # each node's slurmd sees its own cards here
_DATABASE = (
    *("--no-defaults", "--datadir=/var/lib/mysql", "--tmpdir=/var/tmp", "--user=root"),
    *("--innodb-log-file-size=16M", "--socket=/run/mysql.sock"),
)
_PASS_ALL = "".join(
    f"function slurm_job_{event}() return slurm.SUCCESS end\n" for event in ("submit", "modify")
)


class SlurmCluster:
    """Use it in a `with` block. `folder` has the same path inside and outside.

    Its daemons are named munged, mariadbd, slurmdbd, slurmctld and slurmd-NODE.
    """

    def __init__(self, spec: ClusterSpec | None = None, root: Path | None = None) -> None:
        self.spec = spec or ClusterSpec()
        self._root = root or find_root()
        self._daemons: dict[str, tuple[object, ...]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="gputrim-slurm-"))
            stack.callback(shutil.rmtree, self.folder)
            self.conf = self.folder / "etc/slurm.conf"
            self.work = self.folder / "work"
            self._lay_out()
            environment = {"SLURM_CONF": str(self.conf), gpu.ENVIRONMENT_VARIABLE: _CARDS_INSIDE}
            self.jail = Jail(self._root, self.folder, USERS, environment)
            stack.callback(self.jail.close)
            self.jail.write_wrappers(self.folder / "bin", _CLIENTS)
            self.commands = SlurmCommands(self.folder / "bin", self.conf)
            self.version = parse_version(self.run("slurmd", "-V").stdout)
            write_conf(self.spec, self.folder, self.version)
            self._start_accounting()
            self._start_scheduler()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(
        self,
        *argv: object,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        input: str = "",
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command inside, in `work`, as root unless a user is named."""
        command = self.jail.command(*argv, user=user, env=env)
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=240)
        if check and done.returncode:
            raise GputrimError(f"{argv[0]} failed: {done.stderr or done.stdout}")
        return done

    def write_script(self, name: str, body: str) -> Path:
        path = self.work / name
        path.write_text(f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)
        return path

    def sbatch(self, *arguments: object, user: str = "alice") -> str:
        """Returns the job's id."""
        return self.run("sbatch", "--parsable", *arguments, user=user).stdout.strip()

    def queue(self, *fields: str, jobs: str | None = None) -> list[dict[str, str]]:
        """`squeue -O` fields of the jobs that have not ended."""
        layout = ",".join(f"{field}:|" for field in fields)
        done = self.run("squeue", "-h", "-O", layout, *(["-j", jobs] if jobs else []))
        return [dict(zip(fields, row.split("|"), strict=False)) for row in done.stdout.splitlines()]

    def attempts(self, jobs: str, *fields: str) -> list[dict[str, str]]:
        """`sacct` fields of each attempt of these jobs, oldest first."""
        command = ["sacct", "-aDXnP", "-j", jobs, "-o", ",".join(fields)]
        rows = self.run(*command, env={"SLURM_TIME_FORMAT": "%s"}).stdout.splitlines()
        return [dict(zip(fields, row.split("|"), strict=True)) for row in rows]

    def wait_until_ended(self, *job_ids: str, timeout_s: float = 180) -> None:
        """Reruns included, and until accounting has heard."""

        def ended() -> bool:
            live = {row["ArrayJobID"] for row in self.queue("ArrayJobID")}
            return live.isdisjoint(job_ids) and all(
                row["End"].isdigit() for row in self.attempts(",".join(job_ids), "End")
            )

        try:
            wait_for(f"jobs {', '.join(job_ids)} to end", ended, timeout_s, every_s=0.25)
        except TimeoutError as error:
            error.add_note(str(self.queue("JobArrayID", "State", "Reason", "Dependency")))
            raise

    def cancel_all(self) -> None:
        for user in (*USERS, "root"):
            self.run("scancel", f"--user={user}", check=False)
        wait_for("an empty queue", lambda: not self.queue("JobID"), every_s=0.25)

    def cards(self, node: str) -> Path:
        return self.folder / "cards" / node

    def reconfigure(self, spec: ClusterSpec) -> None:
        """Restarts slurmctld and every slurmd with other settings, on the same nodes."""
        self.spec = spec
        write_conf(spec, self.folder, self.version)
        for name in ("slurmctld", *(f"slurmd-{node.name}" for node in spec.nodes)):
            self.stop(name)
        self._start_scheduler()

    def start(self, name: str, *argv: object) -> None:
        """Starts a daemon. Without `argv`, starts a stopped one again."""
        argv = self._daemons[name] = argv or self._daemons[name]
        detach = 'setsid "$@" >>"$0" 2>&1 </dev/null & echo $!'
        pid = self.run("sh", "-c", detach, self.log(name), *argv).stdout
        (self.folder / "log" / f"{name}.pid").write_text(pid)

    def signal(self, name: str, number: Signals) -> None:
        """SIGSTOP hangs a daemon, and SIGCONT lets it go on."""
        self.run("kill", f"-{number.value}", self.pid(name), check=False)

    def stop(self, name: str, number: Signals = Signals.SIGTERM) -> None:
        self.signal(name, number)
        self.signal(name, Signals.SIGCONT)
        wait_for(f"{name} to stop", lambda: not self.is_running(name))

    def is_running(self, name: str) -> bool:
        return self.run("test", "-e", f"/proc/{self.pid(name)}", check=False).returncode == 0

    def pid(self, name: str) -> int:
        """As seen inside."""
        return int((self.folder / "log" / f"{name}.pid").read_text())

    def log(self, name: str) -> Path:
        return self.folder / "log" / f"{name}.log"

    def wait_until_ready(self, name: str, ready: Callable[[], object]) -> None:
        def check() -> bool:
            if ready():
                return True
            if not self.is_running(name):
                raise GputrimError(f"{name} stopped:\n{self.log(name).read_text()[-3000:]}")
            return False

        wait_for(f"{name} to start", check)

    def _answers(self, *argv: str) -> Callable[[], bool]:
        return lambda: self.run(*argv, check=False).returncode == 0

    def _lay_out(self) -> None:
        for name in ("etc/gputrim", "log", "work"):
            (self.folder / name).mkdir(parents=True)
        self.folder.chmod(0o755)
        self.work.chmod(0o1777)
        (self.folder / "etc/job_submit.lua").write_text(_PASS_ALL)
        for name in HOOKS.values():
            hook = self.folder / "etc/gputrim" / name
            hook.write_text("#!/bin/sh\n")
            hook.chmod(0o755)
        for node in self.spec.nodes:
            gpu.create_cards(self.cards(node.name), [node.gpu_memory_gib * 1024] * node.gpus)

    def _start_accounting(self) -> None:
        self.run("mungekey", "--create", "--keyfile=/run/munge.key")
        self.run("mkdir", "/run/munge", "/var/lib/munge")
        self.start("munged", "munged", "--foreground", "--force", "--key-file=/run/munge.key")
        self.wait_until_ready("munged", self._answers("munge", "--no-input"))
        self.run("mariadb-install-db", *_DATABASE, "--skip-test-db")
        self.start("mariadbd", "mariadbd", *_DATABASE, "--skip-grant-tables")
        # With Debian 13's client library, slurmdbd dies if it has to create the database.
        create = ["-S", "/run/mysql.sock", "-e", "create database slurm_acct_db"]
        self.wait_until_ready("mariadbd", self._answers("mariadb", "--no-defaults", *create))
        self.start("slurmdbd", "slurmdbd", "-D")
        self.wait_until_ready("slurmdbd", self._answers("sacctmgr", "list", "cluster"))
        self.run("sacctmgr", "-i", "add", "cluster", "sandbox")
        self.run("sacctmgr", "-i", "add", "account", ",".join(ACCOUNTS.values()))
        for user, account in ACCOUNTS.items():
            self.run("sacctmgr", "-i", "add", "user", user, f"account={account}")

    def _start_scheduler(self) -> None:
        self.run("mkdir", "-p", _CARDS_INSIDE, "/var/lib/slurmctld")
        # Slurm sets CUDA_VISIBLE_DEVICES only for character devices. These are /dev/null's.
        for index in range(max(node.gpus for node in self.spec.nodes)):
            self.run("mknod", device_file(index), "c", 1, 3, check=False)
        self.start("slurmctld", "slurmctld", "-D", "-i")
        self.wait_until_ready("slurmctld", self._answers("scontrol", "ping"))
        with_cards = f'mount --bind "$0" {_CARDS_INSIDE} && exec slurmd -D -N "$1"'
        for node in self.spec.nodes:
            command = ["unshare", "--mount", "sh", "-c", with_cards, self.cards(node.name)]
            self.start(f"slurmd-{node.name}", *command, node.name)
        for node in self.spec.nodes:
            self.wait_until_ready(f"slurmd-{node.name}", self._takes_jobs(node.name))

    def _takes_jobs(self, node: str) -> Callable[[], bool]:
        command = ["sinfo", "-h", "--responding", "-n", node, "-t", "idle,mix,alloc", "-o", "%N"]
        return lambda: node in self.run(*command, check=False).stdout
