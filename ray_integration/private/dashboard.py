"""The client for Ray's job API."""

from functools import cache, partial
from typing import Any

import ray

_TIMEOUT_S = 60


@cache
def job_client(url: str) -> Any:
    """Unlike Ray's own constructor, this lets no RAY_ADDRESS override the URL."""
    from ray.dashboard.modules.dashboard_sdk import SubmissionClient
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient.__new__(JobSubmissionClient)
    SubmissionClient.__init__(client, address=url)
    client._do_request = partial(client._do_request, timeout=_TIMEOUT_S)  # Ray's waits for ever
    return client


def upload_files(client: Any, runtime_env: dict[str, Any]) -> dict[str, Any]:
    """The environment with nothing left in it that only this machine can read."""
    uploaded = dict(runtime_env)
    client._upload_working_dir_if_needed(uploaded)
    client._upload_py_modules_if_needed(uploaded)
    return dict(ray.runtime_env.RuntimeEnv(**uploaded).to_dict())
