"""What a program in a dry run does to files and the network, as root and as an ordinary user."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.estimate import isolation
from gputrim.common.estimate.dry_run import Limits, trace_command
from gputrim.sandbox.waiting import wait_for
from support.needs import unavailable

NOBODY = 65534
# One that every user can run, wherever the tests' own is installed.
PYTHON = shutil.which("python3", path="/usr/bin:/bin")


class Home:
    def __init__(self, root, user):
        self.root, self.user = root, user
        self.project = root / "my project, v2: new"
        for folder in (self.project / "logs", root / "reports"):
            folder.mkdir(parents=True)
        for name in ("weights.pt", "notes.txt", "logs/train.log"):
            (self.project / name).write_text("precious")
        shutil.copy(isolation.__file__, root)
        self.hand_over(root)

    def hand_over(self, folder):
        for path in (folder, *folder.rglob("*")) if self.user else ():
            os.chown(path, self.user, self.user)

    def run(self, *command, scratch_mib=16):
        launcher = [
            PYTHON,
            "-I",
            self.root / "isolation.py",
            self.root / "reports",
            str(scratch_mib),
        ]
        return subprocess.run(
            [*launcher, *command],
            cwd=self.project,
            env={"HOME": str(self.root), "PATH": "/usr/bin:/bin"},
            user=self.user,
            group=self.user,
            extra_groups=[] if self.user else None,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def state(self):
        return {
            path: (path.stat().st_mode, path.stat().st_mtime_ns, path.is_dir() or path.read_text())
            for path in (self.project, *self.project.rglob("*"))
        }


@pytest.fixture(params=[None, NOBODY], ids=["own user", "ordinary user"])
def home(request):
    if not PYTHON:
        unavailable("python3 is missing: apt-get install python3")
    if request.param and os.geteuid():
        pytest.skip("the tests already run as an ordinary user")
    with tempfile.TemporaryDirectory() as folder:
        yield Home(Path(folder), request.param)


def test_the_program_sees_its_changes_and_nobody_else_does(home):
    before = home.state()
    changes = """set -e
        echo new > weights.pt; echo more >> logs/train.log; chmod 600 weights.pt; touch notes.txt
        mv notes.txt logs/; mkdir out; ln -s weights.pt out/last; truncate -s 2 weights.pt
        echo cached > ~/cache; echo quiet > /dev/null
        cat weights.pt logs/train.log logs/notes.txt; rm -r logs; ls"""
    result = home.run("sh", "-c", changes)
    assert (result.stdout, result.stderr) == ("nepreciousmore\npreciousout\nweights.pt\n", "")
    assert home.state() == before
    assert not (home.root / "cache").exists()


def test_a_write_anywhere_else_fails(home):
    with tempfile.TemporaryDirectory(dir="/run/lock") as folder:
        data = Path(folder, "data")
        data.write_text("precious")
        home.hand_over(Path(folder))
        (home.project / "data").symlink_to(data)
        result = home.run("sh", "-c", "cat data; echo new > data")
        assert (result.stdout, data.read_text()) == ("precious", "precious")
        assert "Read-only file system" in result.stderr


def test_scratch_space_is_capped(home):
    result = home.run("sh", "-c", "head -c 3M /dev/zero > checkpoint", scratch_mib=2)
    assert "No space left on device" in result.stderr


def test_a_server_on_this_machine_is_out_of_reach(home):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        assert "ConnectionRefusedError" in home.run(PYTHON, "-c", connect).stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        subprocess.run([PYTHON, "-c", connect], check=True, timeout=60)


def test_the_program_keeps_its_user_and_its_exit_status(home):
    result = home.run("sh", "-c", "id -u; exit 7")
    assert (int(result.stdout), result.returncode) == (home.user or os.geteuid(), 7)


def test_where_it_cannot_isolate_it_runs_nothing(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.chdir(folder)
        with pytest.raises(GputrimError, match=r"outside /dev/shm\. The command was not run"):
            trace_command(["touch", "ran"], Limits())
        assert not Path("ran").exists()


def test_the_time_limit_ends_everything_that_the_program_started(tmp_path):
    script = tmp_path / "sleeper"
    script.write_text("sleep 600; true")
    with pytest.raises(GputrimError, match="--time-limit"):
        trace_command(["sh", "-c", f"setsid sh {script} & sleep 600"], Limits(time_s=1))

    def all_gone():
        return all(
            str(script) not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
        )

    wait_for("the children to end", all_gone)


def test_the_memory_limit():
    program = "import time; held = b'x' * (200 << 20); time.sleep(600)"
    with pytest.raises(GputrimError, match=r"more than 100 MiB .* --memory-limit"):
        trace_command([sys.executable, "-c", program], Limits(memory_mib=100))
