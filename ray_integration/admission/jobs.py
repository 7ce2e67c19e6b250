"""Hands a job to Ray. The service does it in turn; the standby or the command, when it is away."""

from typing import Any

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.admission.messages import JobOrder
from gputrim.ray_integration.owner import ACCOUNT_KEY, USER_KEY
from gputrim.ray_integration.tables import SubmissionRow

ADMITTED_KEY = "gputrim_admitted"  # in a job's metadata: its tasks and actors pass ungated
CLASS_KEY = "gputrim_class"


class JobRefusedError(GputrimError):
    pass


def offer(client: Any, order: JobOrder, row: SubmissionRow | None) -> bool:
    """Keeps a job before Ray until that has started it, and says whether it has.

    `row` is what Ray knows of it now. Raises OSError or RuntimeError if it may work later.
    """
    if row and not row.was_given_up:
        return row.status != "PENDING"
    if row:
        client.delete_job(order.id)
    hand_over(client, order)
    return False


def hand_over(client: Any, order: JobOrder) -> None:
    """Doing it twice is harmless: Ray takes each submission id once."""
    tenant = order.tenant
    own = {USER_KEY: tenant.user, ACCOUNT_KEY: tenant.account, CLASS_KEY: tenant.priority_class}
    try:
        client.submit_job(
            submission_id=order.id,
            entrypoint=order.entrypoint,
            runtime_env=order.runtime_env,
            metadata=order.metadata | own | {ADMITTED_KEY: "yes" if order.all_gpus else ""},
            entrypoint_num_gpus=order.gpus or None,
            entrypoint_num_cpus=order.cpus,
        )
    except (RuntimeError, ValueError, TypeError) as error:
        if f"{order.id} already exists" in str(error):
            return
        # The dashboard answers 500 both when it is overloaded and to pass on an agent's 400.
        if isinstance(error, RuntimeError) and "status code 400" not in str(error):
            raise
        raise JobRefusedError(f"Ray refused the job: {last_line(error)}") from error


def last_line(error: Exception) -> str:
    """The dashboard's errors are whole tracebacks."""
    return str(error).strip(". \n").rpartition("\n")[2]
