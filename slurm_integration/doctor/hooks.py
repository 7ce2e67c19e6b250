"""Whether the hooks are in place, and whether a submission reaches the submit process."""

import os
import subprocess
from collections.abc import Iterator

from gputrim.common.config.root import Config
from gputrim.common.findings import Finding, Verdict
from gputrim.slurm_integration import readiness
from gputrim.slurm_integration.file_changes import Write
from gputrim.slurm_integration.install import PAUSE_S, Site, plan_install
from gputrim.slurm_integration.rules import Rules
from gputrim.slurm_integration.submit.script import PONG
from gputrim.slurm_integration.submit.wire import socket_path

_INSTALL = "gputrim slurm install"


def check_hooks(site: Site, config: Config, rules: Rules) -> Iterator[Finding]:
    plan = plan_install(site, config)
    own = [c for c in plan.changes if isinstance(c, Write) and c.path != site.config_file]
    broken = [str(w.path) for w in own if not os.access(w.path, os.X_OK if w.mode & 1 else os.R_OK)]
    if not site.record_file.exists():
        yield Finding("hooks", Verdict.FAIL, "gputrim's hooks are not installed", [_INSTALL])
    elif broken:
        message = f"missing or not executable, which may drain nodes: {', '.join(broken)}"
        yield Finding("hooks", Verdict.FAIL, message, [_INSTALL])
    elif plan.add_lines or plan.remove_lines:
        message = f"{site.slurm_conf} must name gputrim's hooks, which run the site's own"
        yield Finding("hooks", Verdict.FAIL, message, [*plan.conf_lines(), "scontrol reconfigure"])
    elif readiness.missing_hooks(rules) or not _loads_lua(rules):
        message = "the controller has not read the new slurm.conf, so nothing is trimmed"
        yield Finding("hooks", Verdict.FAIL, message, ["scontrol reconfigure"])
    elif not next(w for w in own if w.path == site.job_submit).is_done():
        message = f"{site.job_submit} was replaced, or is from other settings or another release"
        yield Finding("hooks", Verdict.FAIL, message, [_INSTALL])
    else:
        yield Finding("hooks", Verdict.OK, "job_submit.lua, prolog, epilog and task prolog")


def check_path(site: Site, config: Config, rules: Rules) -> Finding:
    """Submits nothing: `--test-only` goes through job_submit.lua and is then dropped."""
    partitions = sorted({name for hardware in rules.hardware for name in hardware.partitions})
    command = [str(site.slurm_bin / "sbatch"), "--test-only", "--gres=gpu:1", "--time=1"]
    try:
        done = subprocess.run(
            [*command, *(f"--partition={name}" for name in partitions[:1])],
            input="#!/bin/sh\n#GPUTRIM ping\n",
            env=os.environ | {"SLURM_CONF": str(site.slurm_conf)},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("sbatch", Verdict.FAIL, f"cannot run sbatch: {error}")
    if PONG in done.stderr:
        return Finding("sbatch", Verdict.OK, "a test submission reached gputrim and came back")
    if done.returncode:
        message = f"a test submission was refused first: {' '.join(done.stderr.split())[-300:]}"
        return Finding("sbatch", Verdict.WARN, message, ["# run doctor as a user who may submit"])
    fix = [
        f"# on the controller's host, `gputrim serve` must listen at {socket_path(config)}",
        f"# after a timeout, the controller does not ask again for {PAUSE_S} s",
        "# its log says if Lua lacks the socket library; if so, install it and reconfigure",
        "apt install lua-socket  # or: dnf install lua-socket",
    ]
    return Finding("sbatch", Verdict.FAIL, "submissions pass without reaching gputrim", fix)


def _loads_lua(rules: Rules) -> bool:
    return any(plugin.endswith("lua") for plugin in rules.listed("JobSubmitPlugins"))
