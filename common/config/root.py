"""The whole configuration, and how it is read."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from gputrim.common.config.agent import AgentSettings
from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.config.idle import IdleSettings
from gputrim.common.config.predict import PredictSettings
from gputrim.common.config.priority import PrioritySettings
from gputrim.common.config.ray import RaySettings
from gputrim.common.config.report import ReportSettings
from gputrim.common.config.rightsize import RightsizeSettings
from gputrim.common.config.section import PolicySection, Section
from gputrim.common.config.service import NotifySettings, Prices, ServiceSettings, StoreSettings
from gputrim.common.config.slurm import SlurmSettings
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Mode
from gputrim.common.records.jobs import Job

SYSTEM_CONFIG = Path("/etc/gputrim/gputrim.toml")
_MILDEST_FIRST = list(Mode)


def _default_dir(system_wide: str) -> Path:
    if os.geteuid() == 0 or SYSTEM_CONFIG.exists():
        return Path(system_wide)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gputrim"


class Config(Section):
    """Top-level settings."""

    scheduler: Literal["slurm", "ray"] = "slurm"
    """What runs the cluster."""
    cluster: str = "default"
    """The cluster's name in the store. Clusters that share a database need different ones."""
    mode: Mode = Mode.ADVISE
    """`observe` measures, `advise` also says what it would do, and `enforce` does it."""
    state_dir: Path = Field(default_factory=lambda: _default_dir("/var/lib/gputrim"))
    """Private files: the SQLite store, the hash key, an agent's spool. `/var/lib/gputrim` for
    root or where a system-wide file exists, otherwise `~/.local/state/gputrim`."""
    run_dir: Path = Field(default_factory=lambda: _default_dir("/run/gputrim"))
    """Unix sockets, and the notes that hooks leave for the agent. `/run/gputrim`, or the same
    folder in the user's home as `state_dir`."""

    service: ServiceSettings = Field(default_factory=ServiceSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    agent: AgentSettings = Field(default_factory=AgentSettings)
    prices: Prices = Field(default_factory=Prices)
    notify: NotifySettings = Field(default_factory=NotifySettings)
    predict: PredictSettings = Field(default_factory=PredictSettings)
    rightsize: RightsizeSettings = Field(default_factory=RightsizeSettings)
    idle: IdleSettings = Field(default_factory=IdleSettings)
    fair_share: FairShareSettings = Field(default_factory=FairShareSettings)
    priority: PrioritySettings = Field(default_factory=PrioritySettings)
    report: ReportSettings = Field(default_factory=ReportSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    ray: RaySettings = Field(default_factory=RaySettings)

    @property
    def api_socket(self) -> Path:
        return self.run_dir / "api.sock"

    @property
    def sqlite_path(self) -> Path:
        return self.state_dir / "gputrim.db"

    def mode_for(self, policy: PolicySection, job: Job) -> Mode:
        general = policy.mode or self.mode
        if not policy.partition_modes and not policy.account_modes:
            return general
        # A pending job may list several partitions, and could start in any of them.
        partitions = job.partition.split(",")
        named = []
        if not policy.partition_modes.keys().isdisjoint(partitions):
            named = [policy.partition_modes.get(name, general) for name in partitions]
        if job.account in policy.account_modes:
            named.append(policy.account_modes[job.account])
        return min(named, key=_MILDEST_FIRST.index, default=general)


def config_path(named: Path | None = None) -> Path | None:
    """The file named, else GPUTRIM_CONFIG, else the system's if there is one."""
    if named:
        return named
    if from_environment := os.environ.get("GPUTRIM_CONFIG"):
        return Path(from_environment)
    return SYSTEM_CONFIG if SYSTEM_CONFIG.exists() else None


def load_config(named: Path | None = None) -> Config:
    path = config_path(named)
    if path is None:
        return Config()
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise GputrimError(f"cannot read the configuration {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise GputrimError(f"{path} is not valid TOML in UTF-8: {error}") from error
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise GputrimError(f"{path} needs fixing:{problems}") from error


def _explain(problem: ErrorDetails) -> str:
    *parents, key = map(str, problem["loc"] or ("(file)",))
    name = ".".join([*parents, key])
    if problem["type"] != "extra_forbidden":
        return f"{name}: {problem['msg'].removeprefix('Value error, ')}"
    section: type[BaseModel] = Config
    for parent in parents:
        field = section.model_fields.get(parent)
        inner = field.annotation if field else None
        if not (isinstance(inner, type) and issubclass(inner, BaseModel)):
            return f"{name}: no such setting; remove it"
        section = inner
    known = list(section.model_fields)
    close = difflib.get_close_matches(key, known, n=1)
    fix = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
    return f"{name}: no such setting; {fix}"
