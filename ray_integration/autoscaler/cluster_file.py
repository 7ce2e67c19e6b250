"""Reads a Ray cluster YAML, whether or not gputrim is on in it."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from gputrim.common.config.root import Config
from gputrim.common.config.writing import Settings, merged
from gputrim.common.errors import GputrimError
from gputrim.common.units import parse_size_mib
from gputrim.ray_integration.autoscaler.hardware import GPU_MEMORY_MIB, Hardware, hardware_of
from gputrim.ray_integration.autoscaler.settings import (
    KEY,
    AutoscalerSettings,
    NodeTypeSettings,
    unwrapped,
)
from gputrim.ray_integration.autoscaler.view import ACCELERATOR_PREFIX, GPU
from gputrim.ray_integration.private import launcher

_WRAPPABLE = ("aws", "gcp", "azure", "local", "fake_multinode", "aliyun", "vsphere", "external")
T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeType:
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    min_workers: int
    max_workers: int
    price_per_hour: float | None
    gpu_type: str | None
    gpu_memory_mib: int | None

    @property
    def gpus(self) -> float:
        return self.resources.get(GPU, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    text: str
    complete: dict[str, Any]  # the file, with its own provider and that provider's defaults
    settings: AutoscalerSettings
    node_types: Mapping[str, NodeType]
    head_type: str
    max_workers: int

    def stating(self, prices: Iterable[str], gpu_memory: Iterable[str] = ()) -> "Cluster":
        """With what the options --price TYPE=USD and --gpu-memory TYPE=SIZE say."""
        types = dict(self.node_types)
        for name, price in self._pairs("--price", prices, _price):
            types[name] = replace(types[name], price_per_hour=price)
        for name, size in self._pairs("--gpu-memory", gpu_memory, _size_mib):
            types[name] = replace(types[name], gpu_memory_mib=size)
        return replace(self, node_types=types)

    def unpriced(self) -> list[str]:
        """The types that can be launched and have no price."""
        types = self.node_types.items()
        return [name for name, each in types if each.max_workers and each.price_per_hour is None]

    def site_settings(self) -> Settings:
        """gputrim.toml for this cluster: what the file implies, under what it states."""
        card_prices: dict[str, float] = {}
        card_mib: dict[str, int] = {}
        # Where types share a GPU model, the cheapest and the smallest card stand for it.
        for each in self.node_types.values():
            if each.gpu_type and each.gpus and each.price_per_hour is not None:
                price = each.price_per_hour / each.gpus
                card_prices[each.gpu_type] = min(price, card_prices.get(each.gpu_type, price))
            if each.gpu_type and (mib := each.gpu_memory_mib):
                card_mib[each.gpu_type] = min(mib, card_mib.get(each.gpu_type, mib))
        implied = {
            "scheduler": "ray",
            "cluster": self.complete["cluster_name"],
            "prices": {
                "by_gpu_type": card_prices,
                "owned_hardware": self.complete["provider"]["type"] == "local",
            },
            "ray": {"gpu_memory_mib": card_mib},
        }
        return merged(implied, self.settings.config)

    def _pairs(
        self, option: str, texts: Iterable[str], parse: Callable[[str], T]
    ) -> Iterable[tuple[str, T]]:
        for text in texts:
            name, equals, value = (part.strip() for part in text.rpartition("="))
            try:
                if not equals:
                    raise ValueError("write the node type, then =, then the value")
                _check_known(name, self.node_types)
                yield name, parse(value)
            except ValueError as error:
                raise GputrimError(f"{option} {text}: {error}") from error


def read_cluster(path: Path) -> Cluster:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _cluster(text, yaml.safe_load(text))
    except OSError as error:
        raise GputrimError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise GputrimError(f"{path} is not valid YAML in UTF-8: {error}") from error
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise GputrimError(f"{path}: under provider.{KEY}, {'; '.join(problems)}") from error
    except ValueError as error:
        raise GputrimError(f"{path}: {error}") from error


def _cluster(text: str, written: Any) -> Cluster:
    provider = written.get("provider") if isinstance(written, dict) else None
    if not isinstance(provider, dict) or "type" not in provider:
        raise ValueError("this is not a file for `ray up`: it has no provider.type")
    identity = {key: provider[key] for key in ("type", "module") if key in provider}
    settings = AutoscalerSettings.model_validate(provider.get(KEY, {"wraps": identity}))
    Config.model_validate(settings.config)
    provider = unwrapped(provider)
    if provider.get("type") not in _WRAPPABLE:
        raise ValueError(
            f"gputrim can wrap {', '.join(_WRAPPABLE)}, but not {provider.get('type')}"
        )
    complete, prepared = launcher.completed({**written, "provider": provider})
    for name in settings.node_types:
        _check_known(name, prepared["available_node_types"])
    return Cluster(
        text=text,
        complete=complete,
        settings=settings,
        node_types={
            name: _node_type(node, settings.node_types.get(name, NodeTypeSettings()))
            for name, node in prepared["available_node_types"].items()
        },
        head_type=prepared["head_node_type"],
        max_workers=prepared["max_workers"],
    )


def _node_type(node: Mapping[str, Any], stated: NodeTypeSettings) -> NodeType:
    try:
        hardware = hardware_of(node.get("node_config", {}))
    except (AttributeError, LookupError, TypeError, ValueError):
        hardware = Hardware()  # Ray leaves node_config to the cloud to judge
    labels = node.get("labels", {})
    resources = {name: n for name, n in {GPU: hardware.gpus, "CPU": hardware.cpus}.items() if n}
    resources |= node.get("resources", {})
    named = [
        n.removeprefix(ACCELERATOR_PREFIX) for n in resources if n.startswith(ACCELERATOR_PREFIX)
    ]
    if hardware.gpu_type and not named:
        resources[ACCELERATOR_PREFIX + hardware.gpu_type] = 1
    names = [stated.gpu_type, *named, labels.get("ray.io/accelerator-type"), hardware.gpu_type]
    gpu_type = next(filter(None, names), None)
    return NodeType(
        resources=resources,
        labels=labels,
        min_workers=node["min_workers"],
        max_workers=node["max_workers"],
        price_per_hour=stated.price_per_hour,
        gpu_type=gpu_type,
        gpu_memory_mib=(
            stated.gpu_memory_mib or hardware.gpu_memory_mib or GPU_MEMORY_MIB.get(gpu_type or "")
        ),
    )


def _check_known(name: str, known: Mapping[str, object]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, list(known), n=1)
        fix = f"did you mean {close[0]}?" if close else f"the file has {', '.join(known)}"
        raise ValueError(f"there is no node type {name!r}; {fix}")


def _price(text: str) -> float:
    if not re.fullmatch(r"\$?(\d{1,9}\.?\d*|\.\d+)", text):
        raise ValueError("write the price of one node for an hour like 0.53")
    return float(text.removeprefix("$"))


def _size_mib(text: str) -> int:
    if not (size_mib := parse_size_mib(text)):
        raise ValueError("a card has some memory")
    return size_mib
