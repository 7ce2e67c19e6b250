"""`sacct --json`, whose shapes differ from release to release, as the cells of `sacct -P`."""

import json
from collections.abc import Iterator
from typing import Any

from gputrim.common.errors import GputrimError
from gputrim.slurm_integration.exports.cells import Cells, frame_of

_HEADER = (
    *("JobID", "JobIDRaw", "Cluster", "User", "Account", "Partition", "QOS", "JobName", "State"),
    *("Submit", "Eligible", "Start", "End", "ElapsedRaw", "TimelimitRaw", "AllocTRES", "NodeList"),
    *("NTasks", "TRESUsageInMax", "TRESUsageInTot", "AdminComment", "WorkDir", "SubmitLine"),
)
_NO_VALUE_FROM = 0xFFFFFFFE


def read_json(text: str, name: str) -> Cells:
    try:
        jobs = json.loads(text)["jobs"]
    except (ValueError, RecursionError) as error:
        raise GputrimError(f"{name} is not valid JSON: {error}") from error
    except KeyError:
        jobs = None
    if not isinstance(jobs, list):
        raise GputrimError(f'{name} has no "jobs" list, so it is not from sacct --json')
    rows: list[tuple[int, list[str]]] = []
    problems = {}
    for number, job in enumerate(jobs, 1):
        try:
            rows += [(number, [_text(row.get(key)) for key in _HEADER]) for row in _rows(job)]
        except KeyError as error:
            problems[number] = f"it has no {error}"
        except (TypeError, AttributeError, IndexError):
            problems[number] = "it does not have the shape of a job"
    return Cells(frame_of(_HEADER, rows), "job record", problems)


def _rows(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    raw_id, time, array = job["job_id"], job["time"], job.get("array") or {}
    het, state = job.get("het") or {}, job["state"]["current"]
    label = raw_id
    if array.get("job_id") and (task := _number(array.get("task_id"))) is not None:
        label = f"{array['job_id']}_{task}"
    elif het.get("job_id") and (offset := _number(het.get("job_offset"))) is not None:
        label = f"{het['job_id']}+{offset}"
    yield _times(time) | {
        "JobID": label,
        "JobIDRaw": raw_id,
        "Cluster": job.get("cluster"),
        "User": job.get("user"),
        "Account": job.get("account"),
        "Partition": job.get("partition"),
        "QOS": job.get("qos"),
        "JobName": job.get("name"),
        "State": state[0] if isinstance(state, list) else state,
        "Submit": _number(time["submission"]),
        "Eligible": _number(time.get("eligible")) or None,
        "TimelimitRaw": _number(time.get("limit")),
        "AllocTRES": _tres(job["tres"]["allocated"], "M"),
        "NodeList": job.get("nodes"),
        "AdminComment": (job.get("comment") or {}).get("administrator"),
        "WorkDir": job.get("working_directory"),
        "SubmitLine": job.get("submit_line"),
    }
    for step in job.get("steps") or ():
        step_id = step["step"]["id"]
        suffix = str(step_id["step_id"] if isinstance(step_id, dict) else step_id).split(".")[-1]
        used = step["tres"]["requested"]  # the schema's name for TRESUsageIn
        yield _times(step["time"]) | {
            "JobID": f"{label}.{suffix}",
            "JobIDRaw": f"{raw_id}.{suffix}",
            "Cluster": job.get("cluster"),
            "NTasks": _number((step.get("tasks") or {}).get("count")),
            "TRESUsageInMax": _tres(used.get("max"), ""),
            "TRESUsageInTot": _tres(used.get("total"), ""),
        }


def _times(time: dict[str, Any]) -> dict[str, Any]:
    return {
        "Start": _number(time["start"]) or None,
        "End": _number(time["end"]) or None,
        "ElapsedRaw": _number(time.get("elapsed")),
    }


def _number(value: Any) -> int | None:
    if isinstance(value, dict):
        value = value["number"] if value["set"] and not value["infinite"] else None
    return None if value is None or value >= _NO_VALUE_FROM else int(value)


def _tres(items: list[dict[str, Any]] | None, memory_unit: str) -> str:
    return ",".join(
        f"{item['type']}{'/' + item['name'] if item.get('name') else ''}={item['count']}"
        + (memory_unit if item["type"] == "mem" else "")
        for item in items or ()
        if item["count"] is not None and item["count"] >= 0
    )


def _text(value: object) -> str:
    return "" if value is None else str(value).encode(errors="replace").decode()
