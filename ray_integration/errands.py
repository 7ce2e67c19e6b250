"""What only a driver can do. It runs in a process of its own, because Ray ends a driver that
loses the head, and the service must outlive that.
"""

import sys

import ray
from ray.job_submission import JobSubmissionClient

from gputrim.ray_integration.private import serve


def main(address: str, errand: str, *arguments: str) -> None:
    ray.init(address, log_to_driver=False)
    if errand == "stop-job":
        if not JobSubmissionClient(address).stop_job(arguments[0]):
            sys.exit("the job had already ended")
    else:
        serve.scale_down(arguments[0], replicas=int(arguments[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
