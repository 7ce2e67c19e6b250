"""The checks of `gputrim doctor` that hold on every scheduler: the service, and the agents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.findings import Finding, Verdict
from gputrim.common.records.codec import decode
from gputrim.common.report.text import first_few
from gputrim.common.service.client import ServiceClient
from gputrim.common.units import format_duration

PATH = "/v1/checkup"
_LATE_AFTER_INTERVALS = 5
_LATE_AFTER_AT_LEAST_S = 60


@dataclass(frozen=True, slots=True)
class NodeCheckup:
    sample_age_s: float | None
    card_sizes_mib: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Checkup:
    look_age_s: float | None
    nodes: Mapping[str, NodeCheckup]


def ask_service(config: Config) -> Checkup | GputrimError:
    try:
        return decode(Checkup, ServiceClient(config, timeout_s=5).send("GET", PATH))
    except GputrimError as error:
        return error


def check_service(config: Config, seen: Checkup | GputrimError) -> Iterator[Finding]:
    if isinstance(seen, GputrimError):
        yield Finding("service", Verdict.FAIL, str(seen), ["gputrim serve"])
        return
    if _is_late(seen.look_age_s, config.service.interval_s):
        since = f"for {format_duration(seen.look_age_s)}" if seen.look_age_s else "yet"
        message = f"the service runs, but {config.scheduler} has not answered it {since}"
        yield Finding("service", Verdict.FAIL, f"{message}; its log says why")
        return
    yield Finding("service", Verdict.OK, f"the service sees the cluster, in mode {config.mode}")

    interval_s = config.agent.interval_s
    silent = [name for name, node in seen.nodes.items() if _is_late(node.sample_age_s, interval_s)]
    if silent:
        message = f"no recent samples from {some_of(silent)}, so jobs there are not measured"
        fix = ["# on each of them, with a `url` in [service] that it can reach", "gputrim agent"]
        yield Finding("agents", Verdict.FAIL, message, fix)
    elif seen.nodes:
        yield Finding("agents", Verdict.OK, f"every GPU node reports ({len(seen.nodes)})")
    else:
        yield Finding("agents", Verdict.WARN, "the cluster has no GPU node that is up")


def some_of(names: Sequence[str]) -> str:
    return first_few(sorted(names))


def _is_late(age_s: float | None, interval_s: float) -> bool:
    return age_s is None or age_s > max(_LATE_AFTER_INTERVALS * interval_s, _LATE_AFTER_AT_LEAST_S)
