"""Answers for `torch.cuda` and `torch.accelerator`, as on a machine with one large card."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from .ledger import Ledger, Place
from .placement import place_named

# So much memory that no library spills to the host: whether it fits is settled afterwards.
_CARD = SimpleNamespace(
    name="gputrim dry run",
    major=8,
    minor=0,
    total_memory=2**40,
    multi_processor_count=108,
    uuid="dry-run",
)
_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool")


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, *_: Any, **__: Any) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._at - self._at) * 1000

    synchronize = wait = _always(None)
    query = _always(True)


class _Stream(nullcontext):  # type: ignore[type-arg]
    device = Place.GPU.value
    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    synchronize = wait_stream = wait_event = _always(None)
    query = _always(True)
    is_capturing = _always(False)
    record_event = _always(_Event())


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = None) -> Any:
        return torch._C.Generator()


def install(ledger: Ledger) -> None:
    def select(device: Any) -> None:
        place_named(device)

    def live(*_: Any, **__: Any) -> int:
        return ledger.live_bytes

    def peak(*_: Any, **__: Any) -> int:
        return ledger.peak_bytes

    shared = {
        "is_available": _always(True),
        "device_count": _always(1),
        "current_stream": _always(_Stream()),
        "empty_cache": ledger.empty_cache,
        "memory_allocated": live,
        "memory_reserved": live,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "memory_stats": lambda *_, **__: defaultdict(int),
        **dict.fromkeys(("synchronize", "set_stream", "reset_peak_memory_stats"), _always(None)),
    }
    cuda = {
        "current_device": _always(0),
        "set_device": select,
        "get_device_name": _always(_CARD.name),
        "get_device_capability": _always((_CARD.major, _CARD.minor)),
        "get_device_properties": _always(_CARD),
        "mem_get_info": _always((_CARD.total_memory, _CARD.total_memory)),
        "memory_summary": _always(""),
        "is_bf16_supported": _always(True),
        "is_current_stream_capturing": _always(False),
        "get_rng_state": _always(torch.zeros(16, dtype=torch.uint8)),
        "get_rng_state_all": _always([]),
        "default_stream": shared["current_stream"],
        "stream": _Stream,
        "Stream": _Stream,
        "Event": _Event,
        **dict.fromkeys(
            (
                "_exchange_device", "_maybe_exchange_device", "initial_seed", "utilization",
                "memory_usage", "temperature", "power_draw",
            ),
            _always(0),
        ),
        **dict.fromkeys(
            (
                "init", "_lazy_init", "ipc_collect", "manual_seed", "manual_seed_all",
                "set_rng_state", "set_rng_state_all", "reset_max_memory_allocated",
                "set_per_process_memory_fraction", "reset_accumulated_memory_stats",
            ),
            _always(None),
        ),
    }  # fmt: skip
    accelerator = {
        "current_accelerator": _always(torch.device("cuda")),
        "current_device_index": _always(0),
        "set_device_index": select,
        "get_memory_info": cuda["mem_get_info"],
    }
    vars(torch.cuda).update(shared, **cuda)
    vars(torch.accelerator).update(shared, **accelerator)
    for module in (torch.cuda.memory, torch.cuda.random):
        vars(module).update({k: v for k, v in {**shared, **cuda}.items() if hasattr(module, k)})
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _always(None))
    for name in _LEGACY_TYPES:
        setattr(torch.cuda, f"{name}Tensor", _legacy_type(getattr(torch, f"{name}Tensor")))
    torch.Generator = _AnyGenerator("Generator", (), {})


def _legacy_type(on_host: Any) -> type:
    def create(_: type, *args: Any) -> Any:
        return on_host(*args).cuda()

    members = {"__new__": create, "__module__": "torch.cuda", "dtype": on_host.dtype}
    return type(on_host.__name__, (), members)
