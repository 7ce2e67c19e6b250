"""What `gputrim doctor` checks on Ray, besides the service and the agents."""

from importlib import metadata

from gputrim.common.findings import Finding, Verdict
from gputrim.ray_integration.versions import NEWEST, OLDEST, TRUST_VARIABLE, is_known


def check_ray() -> Finding:
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        return Finding("version", Verdict.FAIL, "Ray is not installed; install the extra 'ray'")
    if is_known(version):
        return Finding("version", Verdict.OK, f"Ray {version}")
    known = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    message = f"gputrim knows Ray {known}, and leaves the work of Ray {version} alone"
    fix = ["# to try it all the same", f"export {TRUST_VARIABLE}={version}"]
    return Finding("version", Verdict.WARN, message, fix)
