"""Hands a job to Ray. The service does it in turn; the command, when there is no service."""

from typing import Any

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.admission.messages import JobOrder
from gputrim.ray_integration.owner import ACCOUNT_KEY, USER_KEY

ADMITTED_KEY = "gputrim_admitted"  # in a job's metadata: its tasks and actors pass ungated
CLASS_KEY = "gputrim_class"


class JobRefusedError(GputrimError):
    pass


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
        if "already exists" not in str(error):
            cause = str(error).strip().splitlines()[-1]
            raise JobRefusedError(f"Ray refused the job: {cause}") from error
