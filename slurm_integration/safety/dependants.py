"""Keeps jobs that depend on a rerun waiting for it, and not for the attempt that went wrong.

Slurm remembers an array's worst exit code for good, so `afterok` on the whole array would never
be satisfied. Such a dependency is rewritten to name the tasks that have yet to succeed.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache

from gputrim.slurm_integration.accounting import latest_attempts
from gputrim.slurm_integration.client import SlurmClient, squeue
from gputrim.slurm_integration.formats import expand_ranges

_TERM = re.compile(r"(?P<kind>\w+)(?::(?P<job>[^(]+))?(?:\((?P<status>\w+)\))?")
_UNFINISHED = {"PENDING", "RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "REQUEUED"}

# The labels of an array's tasks that may yet succeed, or None once one has failed for good.
OpenTasks = Callable[[str], Sequence[str] | None]


def mend_dependants(client: SlurmClient, labels: Collection[str], arrays: Collection[str]) -> None:
    """`labels` are jobs that run again, and `arrays` have had such a task."""
    open_tasks = cache(lambda array: _open_tasks(client, array))
    changes = {}
    for row in squeue(client.commands, ("JobID", "Dependency"), "--states=PENDING"):
        if (dependency := mended(row["Dependency"], labels, arrays, open_tasks)) is not None:
            changes[row["JobID"]] = dependency
    for job in client.queue(list(changes)) if changes else ():
        client.update([job], {"Dependency": changes[job.id]})


def mended(
    dependency: str, labels: Collection[str], arrays: Collection[str], open_tasks: OpenTasks
) -> str | None:
    """What to set in place of a dependency as `squeue` prints it, or None to leave it."""
    found = list(_TERM.finditer(dependency))
    any_of = "?" in dependency or (len(found) == 1 and found[0]["kind"] == "afternotok")
    terms, changed = [], False
    for term in found:
        kind, job = term["kind"], term["job"] or ""
        whole = job.endswith("_*")
        job = job.removesuffix("_*")
        tasks = None
        if whole and job in arrays and kind in ("afterok", "afternotok", "aftercorr"):
            tasks = open_tasks(job)
        if kind == "aftercorr" and tasks:  # it goes by the whole array only once that has ended
            tasks = None
        if tasks == [] and kind != "afternotok":
            if any_of:
                return ""
            changed = True
        # All tasks must succeed, and any may fail, but Slurm cannot mix "and" with "or".
        elif tasks and (len(tasks) == 1 or any_of == (kind == "afternotok")):
            terms += [f"{kind}:{task}" for task in tasks] if any_of else [":".join([kind, *tasks])]
            changed = True
        else:
            terms.append(f"{kind}:{job}" if job else kind)
            # Setting a failed dependency again makes Slurm look afresh.
            changed |= term["status"] == "failed" and kind == "afterok" and job in labels
    return ("?" if any_of else ",").join(terms) if changed else None


def _open_tasks(client: SlurmClient, array: str) -> list[str] | None:
    # The controller has the last word, but forgets a task a few minutes after it ends.
    states: dict[str, str] = {}
    queue = [job for job in client.queue() if job.array_id == array]
    for job in (*latest_attempts(client.commands, array), *queue):
        states |= dict.fromkeys(expand_ranges(job.tasks) if job.tasks else (), job.state)
    if not states or not set(states.values()) <= {"COMPLETED", *_UNFINISHED}:
        return None
    return [f"{array}_{task}" for task, state in states.items() if state != "COMPLETED"]
