"""Turns gputrim on in a cluster YAML. Doing so again changes only what is stated anew."""

import copy
import io
import re
from collections.abc import Iterator
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from gputrim.common.records.decisions import Mode
from gputrim.ray_integration.autoscaler.cluster_file import Cluster
from gputrim.ray_integration.autoscaler.settings import KEY, PROVIDER_CLASS, NodeTypeSettings
from gputrim.ray_integration.autoscaler.wheel import wheel_name

_MOUNT = "~/.gputrim-wheel/"
_DAEMONS = "python -m gputrim.ray_integration.autoscaler.daemons"
_OR_GO_ON = " || echo 'gputrim: that failed; Ray goes on without it'"


def converted(cluster: Cluster, wheel_folder: str, mode: Mode | None = None) -> str:
    """`wheel_folder` is where `ray up` will find the wheel to send to the nodes."""
    wanted = copy.deepcopy(cluster.complete)
    wanted["provider"] |= {"type": "external", "module": PROVIDER_CLASS, KEY: _block(cluster, mode)}

    wheel = _MOUNT + wheel_name()
    wanted["file_mounts"] = wanted["file_mounts"] | {_MOUNT: wheel_folder}
    # The second call replaces an earlier build of the same version.
    install = (
        f"pip install {wheel} 'scipy>=1.13,<2' && pip install --force-reinstall --no-deps {wheel}"
    )
    # The head cannot scale without its provider, so there alone a failure stops `ray up`.
    _add(wanted, "head_setup_commands", last=install)
    for section in (wanted, *wanted["available_node_types"].values()):
        if "worker_setup_commands" in section:
            _add(section, "worker_setup_commands", last=install + _OR_GO_ON)

    head = " ".join(wanted["head_start_ray_commands"])
    worker = " ".join(wanted["worker_start_ray_commands"])
    file = _option(head, "--autoscaling-config", "~/ray_bootstrap_config.yaml")
    address = _option(worker, "--address", "$RAY_HEAD_IP:6379")
    for key, place in (
        ("head_start_ray_commands", f"--cluster-file {file}"),
        ("worker_start_ray_commands", f"--join {address}"),
    ):
        first, last = (f"{_DAEMONS} {step} {place}{_OR_GO_ON}" for step in ("prepare", "start"))
        _add(wanted, key, first=first, last=last)
    return _written_over(cluster.text, wanted)


def cautions(cluster: Cluster) -> Iterator[str]:
    complete = cluster.complete
    if (unpriced := cluster.unpriced()) and len(cluster.node_types) > 1:
        yield (
            f"No price for {', '.join(unpriced)}: until you give --price TYPE=USD or fill in "
            "price_per_hour, a type is ranked by its size."
        )
    types = cluster.node_types.items()
    if unsized := [name for name, each in types if each.gpus and not each.gpu_memory_mib]:
        yield f"GPU memory is not known for {', '.join(unsized)}: give --gpu-memory TYPE=24G."
    if "cloudwatch" in complete["provider"]:
        yield "Ray sets up its CloudWatch agent only for a provider that is not wrapped."
    if "--autoscaling-config" not in " ".join(complete["head_start_ray_commands"]):
        yield "head_start_ray_commands lacks --autoscaling-config, so no autoscaler will run."
    if re.search(r"cp3(\d|10)\b|python=3\.(\d|10)\b|py3(\d|10)\b", yaml.safe_dump(complete)):
        yield "The file, or Ray's defaults for it, names a Python before 3.11, which nodes need."


def _block(cluster: Cluster, mode: Mode | None) -> dict[str, Any]:
    block = cluster.settings.model_dump(exclude_none=True)
    block["config"]["mode"] = str(mode or block["config"].get("mode", Mode.ADVISE))
    block["node_types"] = {
        name: {
            field: getattr(each, field)
            for field in NodeTypeSettings.model_fields
            if each.gpus or field == "price_per_hour" or getattr(each, field)
        }
        for name, each in cluster.node_types.items()
    }
    return block


def _add(section: dict[str, Any], key: str, *, last: str, first: str = "") -> None:
    own = [command for command in section[key] if _DAEMONS not in command and _MOUNT not in command]
    section[key] = [first, *own, last] if first else [*own, last]


def _option(commands: str, name: str, default: str) -> str:
    found = re.search(rf"{name}[= ]+([^\s;&|]+)", commands)
    return found[1] if found else default


def _written_over(text: str, wanted: dict[str, Any]) -> str:
    """Keeps the text's comments and layout, unless Ray would then read something else."""
    editor, edited = YAML(), io.StringIO()
    editor.preserve_quotes, editor.width = True, 4096
    editor.indent(mapping=2, sequence=4, offset=2)
    try:
        document = editor.load(text)
        _update(document, yaml.safe_load(text), wanted)
        editor.dump(document, edited)
        if yaml.safe_load(edited.getvalue()) == wanted:
            return edited.getvalue()
    except (YAMLError, yaml.YAMLError, LookupError):
        pass  # Ray reads YAML 1.1, and accepts repeated keys; the editor does neither
    return yaml.safe_dump(wanted, sort_keys=False, width=4096)


def _update(document: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    for key in old.keys() - new.keys():
        del document[key]
    for key, value in new.items():
        if key in old and old[key] == value:
            continue
        if isinstance(value, dict) and old.get(key):
            _update(document[key], old[key], value)
        elif isinstance(value, list) and old.get(key) and not document[key].anchor.value:
            for index in reversed([i for i, item in enumerate(old[key]) if item not in value]):
                del document[key][index]
            for index, item in enumerate(value):
                if item not in old[key]:
                    document[key].insert(index, item)
        else:
            document[key] = value
