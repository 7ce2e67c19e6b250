"""Puts gputrim's hooks beside a site's own, and takes them away again.

Both directions are planned as a list of changes, so that a dry run shows what a real one does.
slurm.conf is never edited: sites generate it, and it must be the same on every node.
"""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path

from gputrim.common.config.root import SYSTEM_CONFIG, Config
from gputrim.common.errors import GputrimError
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.conf_file import read_settings
from gputrim.slurm_integration.file_changes import Change, Move, Remove, Write, carry_out
from gputrim.slurm_integration.rules import read_rules
from gputrim.slurm_integration.submit.wire import MAX_REQUEST_BYTES, socket_path

# For each setting: the file that it names, and the parts in plugins/slurm that this runs.
HOOKS = {
    "Prolog": ("prolog", ["prolog"]),
    "Epilog": ("epilog", ["epilog"]),
    "TaskProlog": ("task_prolog", ["step_variables", "task_prolog"]),
}
UNITS = ("gputrim.service", "gputrim-agent.service")
# With the default timeout, a hung submit process costs the controller 0.5% of its time.
PAUSE_S = 10
_USUAL_CONFS = ("/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf")
_SIGNATURE = b"Installed by `gputrim slurm install`"
_STARTER_CONFIG = '# Every setting is described in docs/configuration.md.\nmode = "advise"\n'


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    slurm_conf: Path
    config_file: Path
    slurm_bin: Path
    units_dir: Path | None

    @property
    def job_submit(self) -> Path:
        return self.slurm_conf.with_name("job_submit.lua")

    @property
    def site_job_submit(self) -> Path:
        return self.slurm_conf.with_name("job_submit.site.lua")

    @property
    def hooks_dir(self) -> Path:
        return self.slurm_conf.with_name("gputrim")

    @property
    def record_file(self) -> Path:
        return self.hooks_dir / "installed.json"

    @property
    def commands(self) -> SlurmCommands:
        return SlurmCommands(self.slurm_bin, self.slurm_conf, timeout_s=30)

    def hook(self, setting: str) -> Path:
        return self.hooks_dir / HOOKS[setting][0]


@dataclass(frozen=True, slots=True)
class Plan:
    changes: Sequence[Change]
    remove_lines: Sequence[str]  # of slurm.conf
    add_lines: Sequence[str]

    def conf_lines(self) -> list[str]:
        return [*(f"# remove: {line}" for line in self.remove_lines), *self.add_lines]


@dataclass(frozen=True, slots=True)
class _Record:
    """What an installation must remember in order to be undone."""

    site_hooks: dict[str, list[str]]
    had_lua: bool
    files: list[str]  # outside the hooks' own folder


def find_site(
    config: Config,
    config_file: Path | None,
    slurm_conf: Path | None = None,
    units_dir: Path | None = None,
) -> Site:
    scontrol = shutil.which("scontrol", path=config.slurm.bin_dir)
    if scontrol is None:
        raise GputrimError("cannot find scontrol; set bin_dir in [slurm]")
    slurm_bin = Path(scontrol).absolute().parent
    named = slurm_conf or config.slurm.conf or os.environ.get("SLURM_CONF")
    if not named:
        usual = (path for path in map(Path, _USUAL_CONFS) if path.exists())
        named = next(usual, None) or _controllers_conf(slurm_bin)
    if not Path(named).is_file():
        raise GputrimError(f"there is no {named}; name slurm.conf with `conf` in [slurm]")
    return Site(
        slurm_conf=Path(named).absolute(),
        config_file=(config_file or SYSTEM_CONFIG).absolute(),
        slurm_bin=slurm_bin,
        units_dir=units_dir and units_dir.absolute(),
    )


def _controllers_conf(slurm_bin: Path) -> str:
    try:
        return read_rules(SlurmCommands(slurm_bin, timeout_s=10)).settings["SLURM_CONF"]
    except GputrimError as error:
        raise GputrimError(f"cannot find slurm.conf; set `conf` in [slurm] ({error})") from error


def install(site: Site, config: Config) -> None:
    carry_out(plan_install(site, config).changes)


def plan_install(site: Site, config: Config) -> Plan:
    # A test cluster is given its hooks before its slurm.conf is written.
    settings = read_settings(site.slurm_conf) if site.slurm_conf.exists() else {}
    plugins = _submit_plugins(settings)
    earlier = _read_record(site) or _Record({}, "lua" in plugins, [])
    named = {setting: _named_hooks(settings, setting) for setting in HOOKS}
    foreign = {s: [h for h in hooks if h != str(site.hook(s))] for s, hooks in named.items()}
    site_hooks = {
        s: list(dict.fromkeys(earlier.site_hooks.get(s, []) + foreign[s]))
        if foreign[s] != named[s]
        else foreign[s]
        for s in HOOKS
    }
    extras = _units(site)
    if not site.config_file.exists():
        extras.append(Write(site.config_file, _STARTER_CONFIG))
    files = sorted({*earlier.files, *(str(write.path) for write in extras)})
    record = json.dumps(asdict(_Record(site_hooks, earlier.had_lua, files)), indent=2)
    changes = [
        Write(site.record_file, record + "\n"),
        *_hooks(site, config, site_hooks),
        *extras,
        *_job_submit(site, config),
    ]

    remove = [f"{setting}={hook}" for setting, hooks in foreign.items() for hook in hooks]
    add = [f"{s}={site.hook(s)}" for s in HOOKS if str(site.hook(s)) not in named[s]]
    if "lua" not in plugins:
        remove += _plugins_line(plugins)
        add += _plugins_line([*plugins, "lua"])
    return Plan(changes, remove, add)


def plan_uninstall(site: Site) -> Plan:
    """Stops trimming at once, but keeps each file that slurm.conf still names.

    A missing prolog drains its node, and a missing job_submit.lua stops the controller.
    """
    record = _read_record(site)
    if record is None:
        raise GputrimError(f"gputrim is not installed beside {site.slurm_conf}")
    settings = read_settings(site.slurm_conf)
    in_use = [s for s in HOOKS if str(site.hook(s)) in _named_hooks(settings, s)]
    if not in_use and _controller_names_hooks(site):
        raise GputrimError("Slurm still runs gputrim's hooks; run `scontrol reconfigure` first")
    remove = [f"{setting}={site.hook(setting)}" for setting in in_use]
    add = [f"{setting}={hook}" for setting in in_use for hook in record.site_hooks[setting]]

    changes: list[Change] = []
    plugins = _submit_plugins(settings)
    if _is_ours(site.job_submit):
        if site.site_job_submit.exists():
            changes.append(Move(site.site_job_submit, site.job_submit))
        elif "lua" in plugins and not record.had_lua:
            changes.append(Write(site.job_submit, _template("slurm/job_submit_off.lua")))
            remove += _plugins_line(plugins)
            add += _plugins_line([name for name in plugins if name != "lua"])
        else:
            changes.append(Remove(site.job_submit))
    if not remove:
        added = [path for path in map(Path, record.files) if _is_ours(path) or _is_starter(path)]
        parts = [_part(site, part) for _, parts in HOOKS.values() for part in parts]
        inside = [*map(site.hook, HOOKS), *parts, site.record_file, site.hooks_dir]
        changes += [Remove(path) for path in (*added, *inside) if path.exists()]
    return Plan(changes, remove, add)


def _controller_names_hooks(site: Site) -> bool:
    try:
        rules = read_rules(site.commands)
    except GputrimError:
        return False  # it will read slurm.conf when it starts
    return any(str(site.hook(setting)) in rules.listed(setting) for setting in HOOKS)


def _job_submit_text(site: Site, config: Config) -> str:
    values = {
        "SITE_SCRIPT": _lua_string(site.site_job_submit),
        "SUBMIT_SOCKET": _lua_string(socket_path(config)),
        "TIMEOUT_S": str(config.slurm.submit_timeout_s),
        "PAUSE_S": str(PAUSE_S),
        "MAX_REQUEST_BYTES": str(MAX_REQUEST_BYTES),
    }
    return _template("slurm/job_submit.lua", values)


def _job_submit(site: Site, config: Config) -> list[Change]:
    ours = Write(site.job_submit, _job_submit_text(site, config))
    if not site.job_submit.exists() or _is_ours(site.job_submit):
        return [ours]
    kept = site.site_job_submit
    if kept.exists() and kept.read_bytes() != site.job_submit.read_bytes():
        raise GputrimError(
            f"{site.job_submit} is not gputrim's, and {kept.name} beside it differs. "
            f"Put the site's rules in {kept.name}, remove {site.job_submit.name}, and run again."
        )
    return [Move(site.job_submit, kept), ours]


def _hooks(site: Site, config: Config, site_hooks: Mapping[str, Sequence[str]]) -> list[Write]:
    paths = {
        "PYTHON": sys.executable,
        "CONFIG": site.config_file,
        "RUN_DIR": config.run_dir,
        "SLURM_BIN": site.slurm_bin,
        "SLURM_CONF": site.slurm_conf,
    }
    values = {name: shlex.quote(str(path)) for name, path in paths.items()}
    writes = []
    for setting, (_, parts) in HOOKS.items():
        writes += [Write(_part(site, p), _template(f"slurm/{p}", values), 0o755) for p in parts]
        theirs = [f"run_matches {_shell_pattern(hook)}" for hook in site_hooks[setting]]
        calls = {
            "SITE_HOOKS": " && ".join(theirs) or "true # the site has none",
            "OUR_HOOKS": "\n".join(shlex.quote(str(_part(site, part))) for part in parts),
        }
        writes.append(Write(site.hook(setting), _template("slurm/chain", calls), 0o755))
    return writes


def _units(site: Site) -> list[Write]:
    if site.units_dir is None:
        return []
    words = {
        "PYTHON": sys.executable,
        "CONFIG": str(site.config_file),
        "PATH": f"PATH={site.slurm_bin}:/usr/sbin:/usr/bin:/sbin:/bin",
    }
    values = {name: shlex.quote(word).replace("%", "%%") for name, word in words.items()}
    # Nodes that fetch their configuration from the controller have no file at the usual place.
    named = shlex.quote(f"SLURM_CONF={site.slurm_conf}").replace("%", "%%")
    values["SLURM_CONF"] = "" if str(site.slurm_conf) in _USUAL_CONFS else f" {named}"
    units = [Write(site.units_dir / name, _template(f"systemd/{name}", values)) for name in UNITS]
    for unit in units:
        if unit.path.exists() and not _is_ours(unit.path):
            raise GputrimError(f"{unit.path} is not gputrim's; move it away, and run again")
    return units


def _part(site: Site, name: str) -> Path:
    return site.hooks_dir / f"{name}.part"


def _template(name: str, values: Mapping[str, str] | None = None) -> str:
    text = resources.files("gputrim.plugins").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda found: (values or {})[found[1]], text)


def _lua_string(path: Path) -> str:
    return '"' + re.sub(r'["\\\n]', r"\\\g<0>", str(path)) + '"'


def _shell_pattern(hook: str) -> str:
    """Quotes all but the wildcards."""
    return re.sub(r"[^\w/.*?\[\]-]", r"\\\g<0>", hook)


def _named_hooks(settings: Mapping[str, list[str]], setting: str) -> list[str]:
    return [hook for hook in settings.get(setting.lower(), []) if hook]


def _submit_plugins(settings: Mapping[str, list[str]]) -> list[str]:
    names = settings.get("jobsubmitplugins", [""])[-1].split(",")
    return [name.removeprefix("job_submit/") for name in names if name]


def _plugins_line(plugins: Sequence[str]) -> list[str]:
    return [f"JobSubmitPlugins={','.join(plugins)}"] if plugins else []


def _is_ours(path: Path) -> bool:
    return path.exists() and _SIGNATURE in path.read_bytes()[:100]


def _is_starter(path: Path) -> bool:
    return path.exists() and path.read_bytes() == _STARTER_CONFIG.encode()


def _read_record(site: Site) -> _Record | None:
    if not site.record_file.exists():
        return None
    try:
        return _Record(**json.loads(site.record_file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise GputrimError(f"{site.record_file} is damaged: {error}") from error
