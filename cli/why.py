"""gputrim why"""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

from gputrim.cli.asking import ask
from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.cli.reporting import JobArgument, fetch
from gputrim.common.config.root import load_config
from gputrim.common.decide.rightsize import describe
from gputrim.common.records.decisions import Explanation, JournalEntry, Outcome
from gputrim.common.report.text import printable
from gputrim.common.units import format_duration, format_size

if TYPE_CHECKING:
    from gputrim.common.store.store import Store

_OUTCOMES = {
    Outcome.ADVISED: " (advice only)",
    Outcome.STARTED: " (outcome unknown)",
    Outcome.SKIPPED: " (not carried out: the job had changed, or the scheduler refused)",
    Outcome.DONE: "",
}


def command(
    job: JobArgument,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Show what gputrim decided about a job, when, and on what evidence."""

    def from_store(store: "Store") -> Explanation:
        from gputrim.common.store.explain import explain

        return explain(store, job, (), lambda _user: True)

    explanation = ask(
        load_config(config_file),
        lambda client: fetch(client, Explanation, "/v1/why", job=job),
        from_store,
    )
    if as_json:
        print_json({"job": job, "decisions": [_as_json(entry) for entry in explanation.entries]})
    elif not explanation.entries:
        print(f"gputrim has decided nothing about job {printable(job)}.")
    else:
        print("\n\n".join("\n".join(map(printable, _lines(e))) for e in explanation.entries))


def _as_json(entry: JournalEntry) -> dict[str, object]:
    decision = entry.decision
    return {
        "at": decision.at,
        "job_id": decision.job.display_id or None,
        "policy": decision.policy,
        "action": decision.action,
        "mode": decision.mode,
        "outcome": entry.outcome,
        "reason": decision.reason,
        "evidence": dict(decision.evidence),
        "requested": asdict(decision.job.requested),
        "given": asdict(decision.resources) if decision.resources else None,
        "priority_offset": decision.priority_offset,
    }


def _lines(entry: JournalEntry) -> list[str]:
    decision = entry.decision
    subject = f"job {decision.job.display_id}" if decision.job.id else "at submission"
    lines = [
        f"{_when(decision.at)}  {subject}: {decision.action}{_OUTCOMES[entry.outcome]}",
        f"  {decision.reason[:1].upper()}{decision.reason[1:].rstrip('.')}.",
    ]
    facts = {"policy": f"{decision.policy}, in {decision.mode} mode"}
    if decision.resources:
        facts["request"] = f"{describe(decision.job.requested)} -> {describe(decision.resources)}"
    facts |= dict(_fact(name, value) for name, value in decision.evidence.items())
    width = max(map(len, facts))
    return lines + [f"    {name:<{width}}  {value}" for name, value in facts.items()]


def _when(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _fact(name: str, value: object) -> tuple[str, str]:
    """Evidence carries its unit in its name."""
    text = "not known" if value is None else str(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        if name.endswith("_mib"):
            name, text = name.removesuffix("_mib"), format_size(value)
        elif name.endswith("_s"):
            name, text = name.removesuffix("_s"), format_duration(value)
        elif name.endswith(("_at", "until")):
            text = _when(value)
        else:
            text = f"{value:.0%}" if name.endswith(("busy", "share")) else f"{value:g}"
    return name.replace("_", " "), text
