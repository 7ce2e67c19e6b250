"""Ray's cluster launcher: providers, defaults and validation."""

import contextlib
import copy
import io
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import ValidationError  # type: ignore[import-untyped]
from ray.autoscaler._private import providers, util
from ray.autoscaler._private.local.config import LOCAL_CLUSTER_NODE_TYPE

_MONITORS = {("_private", "monitor.py"): 1, ("v2", "monitor.py"): 2}


def provider_class(provider: dict[str, Any]) -> Any:
    return providers._get_node_provider_cls(provider)


def running_autoscaler() -> int | None:
    """Its version, if this process is one."""
    program = Path(sys.argv[0])
    return _MONITORS.get((program.parent.name, program.name))


def completed(cluster: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file with its provider's defaults, and what `ray up` makes of that once it is wrapped.

    An external provider gets next to no defaults, so they have to be in the file.
    """
    try:
        with _quiet():
            complete = _with_defaults(copy.deepcopy(cluster))
            wrapped = {**complete, "provider": {**complete["provider"], "type": "external"}}
            prepared = util.prepare_config(copy.deepcopy(wrapped))
            util.validate_config(prepared)
    except ValidationError as error:
        where = ".".join(map(str, error.absolute_path)) or "the top level"
        raise ValueError(f"Ray would refuse it: at {where}, {error.message}") from error
    except Exception as error:
        # Ray completes a file before it validates it, and trips over what is missing or empty.
        raise ValueError(f"Ray would refuse it: {type(error).__name__}: {error}") from error
    return complete, prepared


def _with_defaults(cluster: dict[str, Any]) -> dict[str, Any]:
    kind = cluster["provider"]["type"]
    if kind == "local" and LOCAL_CLUSTER_NODE_TYPE not in cluster.get("available_node_types", {}):
        result = util.prepare_local(cluster)
        cluster = result if isinstance(result, dict) else result[0]  # a pair after Ray 2.52
    if kind in ("external", "fake_multinode"):
        # Ray's wheel lacks the fake provider's defaults. The local ones name no cloud.
        defaults = providers._get_default_config({"type": "local"})
        cluster |= {key: value for key, value in defaults.items() if key not in cluster}
    return dict(util.fillout_defaults(cluster) if kind != "fake_multinode" else cluster)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Ray comments on every default that it fills in, partly on standard output."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
