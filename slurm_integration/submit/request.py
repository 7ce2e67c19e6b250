"""A job's request, as `job_submit.lua` shows it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from gputrim.slurm_integration.formats import expand_hosts
from gputrim.slurm_integration.gres import Gres, parse_gres
from gputrim.slurm_integration.submit.wire import Fields

_NOT_SET = {"65534", "4294967294"}
_UNLIMITED = 4294967295
_TASK_RANGE = re.compile(r"(\d+)(?:-(\d+)(?::(\d+))?)?")
# Submitted from inside another job, these hold that job's values until Slurm replaces them.
_SET_ANEW = re.compile(
    r"SLURM_(JOB_?ID|ARRAY_.*|STEP.*|.*NODELIST|JOB_GPUS|GPUS_ON_NODE|PROCID|LOCALID|SUBMIT_HOST)"
    r"|SLURMD_NODENAME|CUDA_VISIBLE_DEVICES|HOSTNAME|TMPDIR"
)


def split_fields(fields: Fields) -> tuple[Fields, list[str], Mapping[str, str]]:
    """The options and script, the command line, and the variables that the script mentions."""
    options, argv, environment = {}, [], {}
    for name, value in fields.items():
        if " " not in name:
            options[name] = value
        elif name.startswith("argv "):
            argv.append(value)
        elif not _SET_ANEW.fullmatch(variable := name.removeprefix("env ")):
            environment[variable] = value
    return options, argv, environment


class Per(StrEnum):
    """What a count of GPUs is for, by the field that holds it."""

    NODE = "tres_per_node"
    JOB = "tres_per_job"
    TASK = "tres_per_task"
    SOCKET = "tres_per_socket"


class Ask(NamedTuple):
    per: Per
    gres: Gres


@dataclass(frozen=True)
class Request:
    fields: Fields
    asks: tuple[Ask, ...]  # for GPUs or shards

    @classmethod
    def read(cls, fields: Fields) -> "Request":
        every = (Ask(per, gres) for per in Per for gres in parse_gres(fields.get(per, "")))
        asks = (ask for ask in every if ask.gres.name in ("gpu", "shard") and ask.gres.amount)
        return cls(fields, tuple(asks))

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    def number(self, name: str) -> int | None:
        value = self.fields.get(name)
        # 65534 stands for "not set" only in the 16-bit fields, and is a fine amount of memory.
        if value is None or (value in _NOT_SET and not name.startswith("min_mem")):
            return None
        return int(value)

    def per_gpu(self, name: str) -> int | None:
        """The figure of `--cpus-per-gpu` or `--mem-per-gpu`."""
        return next((g.count for g in parse_gres(self.text(name)) if g.name == "gpu"), None)

    @property
    def account(self) -> str:
        return self.text("account") or self.text("default_account")

    @property
    def is_batch(self) -> bool:
        return "script" in self.fields

    @property
    def time_limit_s(self) -> int | None:
        minutes = self.number("time_limit")
        return minutes * 60 if minutes and minutes != _UNLIMITED else None

    @cached_property
    def nodes(self) -> int:
        """At least."""
        tasks, per_node = self.number("num_tasks") or 1, self.number("ntasks_per_node")
        named = len(expand_hosts(self.text("req_nodes")))
        return self.number("min_nodes") or max(named, -(-tasks // per_node) if per_node else 1)

    @property
    def names_tasks(self) -> bool:
        return bool(self.number("num_tasks") or self.number("ntasks_per_node"))

    @cached_property
    def tasks(self) -> int:
        return self.number("num_tasks") or self.nodes * (self.number("ntasks_per_node") or 1)

    @property
    def overcommits(self) -> bool:
        """Lua sees `--overcommit` only by its effect: fewer CPUs than tasks."""
        return (self.number("min_cpus") or self.tasks) < self.tasks

    @cached_property
    def has_unseen_needs(self) -> bool:
        """Whether it needs something of a node that gputrim does not know nodes by."""
        others = (gres.name not in ("gpu", "shard") for gres in parse_gres(self.text(Per.NODE)))
        sizes = ("pn_min_tmp_disk", "sockets_per_node", "cores_per_socket", "threads_per_core")
        words = ("batch_features", "extra")
        return any(others) or any(map(self.number, sizes)) or any(map(self.text, words))

    @cached_property
    def count(self) -> int:
        """GPUs, or shards, in all. Where the fields overlap, the largest demand holds."""
        times = {
            Per.NODE: self.nodes,
            Per.JOB: 1,
            Per.TASK: self.tasks,
            Per.SOCKET: self.nodes * (self.number("sockets_per_node") or 1),
        }
        totals = dict.fromkeys(times, 0)
        for per, gres in self.asks:
            totals[per] += gres.amount * times[per]
        return max(totals.values())

    @cached_property
    def jobs_at_once(self) -> int:
        """How many of an array's tasks may run together."""
        ranges, _, throttle = self.text("array_inx").partition("%")
        tasks = sum(
            (int(last or first) - int(first)) // max(int(step or 1), 1) + 1
            for first, last, step in _TASK_RANGE.findall(ranges)
        )
        return max(min(tasks, int(throttle)) if throttle.isdecimal() else tasks, 1)
