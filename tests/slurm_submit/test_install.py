import subprocess
import sys

import pytest


class Controller:
    """A folder that stands for /etc, and the real command run against it."""

    def __init__(self, folder):
        self.etc = folder / "my etc"
        self.units = folder / "units"
        self.conf = self.etc / "slurm.conf"
        self.folder = folder
        for path in (self.etc, self.units, folder / "bin"):
            path.mkdir()
        self.script(folder / "bin/scontrol", "exit 1")
        self.conf.write_text("ClusterName=Lab\n")
        self.config = folder / "gputrim.toml"
        self.config.write_text(
            f'run_dir = "{folder}/run"\n[slurm]\nbin_dir = "{folder}/bin"\nconf = "{self.conf}"\n'
        )

    def script(self, path, body):
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def run(self, verb, *options):
        units = ["--units-dir", self.units] if verb == "install" else []
        command = ["slurm", verb, "--config", self.config, *units, *options]
        program = [sys.executable, "-m", "gputrim.cli"]
        return subprocess.run([*program, *command], capture_output=True, text=True, umask=0o077)

    def files(self):
        paths = self.folder.rglob("*")
        return {path: (path.is_file() and path.read_bytes(), path.stat().st_mode) for path in paths}

    def follow(self, printed):
        """Edits slurm.conf as told."""
        lines = self.conf.read_text().splitlines()
        for line in map(str.strip, printed.partition("reconfigure`:\n")[2].splitlines()):
            name, _, value = line.removeprefix("# remove: ").partition("=")
            if not value:
                break
            if line.startswith("#"):
                lines = [kept for kept in lines if kept.replace('"', "") != f"{name}={value}"]
            else:
                lines.append(f'{name}="{value}"')
        self.conf.write_text("\n".join(lines) + "\n")


@pytest.fixture
def controller(tmp_path):
    return Controller(tmp_path)


def test_a_dry_run_changes_nothing_and_uninstall_restores_everything(controller):
    (controller.etc / "job_submit.lua").write_text("-- ours\n")
    before = controller.files()

    dry = controller.run("install", "--dry-run")
    assert controller.files() == before
    assert "would move" in dry.stdout
    assert "JobSubmitPlugins=lua" in dry.stdout
    assert "Name=shard" in dry.stdout

    for _ in range(2):
        controller.run("install").check_returncode()
    assert (controller.etc / "job_submit.site.lua").read_text() == "-- ours\n"
    assert (
        f"serve --config {controller.config}" in (controller.units / "gputrim.service").read_text()
    )
    assert (controller.etc / "gputrim").stat().st_mode & 0o777 == 0o755

    controller.run("uninstall").check_returncode()
    assert controller.files() == before


def test_the_sites_hooks_run_as_before_and_come_back(controller, tmp_path):
    (tmp_path / "prolog.d").mkdir()
    for name in ("10", "20"):
        controller.script(tmp_path / "prolog.d" / name, f"echo {name}")
    controller.script(tmp_path / "epilog", "exit 3")
    (controller.etc / "lab.conf").write_text("# none yet\nTaskProlog=\n")
    hooks = [f"Prolog={tmp_path}/prolog.d/*", f"Epilog={tmp_path}/epilog"]
    original = ["ClusterName=Lab", "include %c.conf", "JobSubmitPlugins=throttle", *hooks]
    controller.conf.write_text("\n".join(original))

    controller.follow(controller.run("install").stdout)
    assert 'JobSubmitPlugins="throttle,lua"' in controller.conf.read_text()
    assert "reconfigure" not in controller.run("install").stdout

    def hook(name):
        done = subprocess.run(controller.etc / "gputrim" / name, capture_output=True, env={})
        return done.returncode, done.stdout

    assert hook("prolog") == (0, b"20\n10\n")
    assert hook("epilog") == (3, b"")

    printed = controller.run("uninstall").stdout
    assert hook("prolog") == (0, b"20\n10\n")  # slurm.conf still names it
    assert "socket" not in (controller.etc / "job_submit.lua").read_text()
    controller.follow(printed)
    controller.run("uninstall").check_returncode()
    assert sorted(controller.conf.read_text().replace('"', "").splitlines()) == sorted(original)
    assert {path.name for path in controller.etc.iterdir()} == {"slurm.conf", "lab.conf"}


def test_two_different_site_scripts_are_never_merged_or_lost(controller):
    (controller.etc / "job_submit.lua").write_text("-- new\n")
    (controller.etc / "job_submit.site.lua").write_text("-- old\n")
    before = controller.files()

    done = controller.run("install")

    assert done.returncode == 1
    assert "job_submit.site.lua beside it differs" in done.stderr
    assert controller.files() == before
