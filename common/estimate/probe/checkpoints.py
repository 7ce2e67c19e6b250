"""Reads and writes weight files without their data."""

import json
import math
import struct
import threading
from pathlib import Path
from typing import Any

import torch

from .hooks import after_import, around
from .ledger import Ledger, Place
from .placement import Placement, place_named

# Before PyTorch's own reader for CUDA, which has 20.
_READER_PRIORITY = 19
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = _FLOATS | {
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


def install(ledger: Ledger, placement: Placement) -> None:
    def restore_on_gpu(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        restored = torch.UntypedStorage(storage.nbytes(), device="meta")
        ledger.track(restored, Place.GPU)
        return restored

    torch.serialization.register_package(_READER_PRIORITY, lambda _: None, restore_on_gpu)

    loading = threading.local()

    @around(torch, "load")
    def _(load: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, Path)) and _is_zip(f):
            kwargs["mmap"] = True
        # What the dry run itself saved does not say where it was. The GPU is the safe guess.
        is_named = isinstance(map_location, (str, torch.device))
        loading.place = place_named(map_location) if is_named else Place.GPU
        try:
            return load(f, map_location, *args, **kwargs)
        finally:
            loading.place = Place.META

    @around(torch._utils, "_rebuild_meta_tensor_no_storage")
    def _(rebuild: Any, *args: Any) -> Any:
        tensor = rebuild(*args)
        if (place := getattr(loading, "place", Place.META)) is not Place.META:
            ledger.track(tensor.untyped_storage(), place)
        return tensor

    @around(torch.Tensor, "_reduce_ex_internal")
    def _(pickle: Any, tensor: Any, protocol: int) -> Any:
        with torch._C.DisableTorchFunction():  # Seen to be on "meta", it is saved without data.
            return pickle(tensor, protocol)

    def skip_weights(safetensors: Any) -> None:
        @around(safetensors, "safe_open")
        def _(open_file: Any, name: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
            if framework not in ("pt", "torch", "pytorch"):
                return open_file(name, framework, device, **kwargs)
            if "backend" in kwargs:  # A file larger than the machine's memory cannot be mapped.
                kwargs["backend"] = "pread"
            return _WeightFile(open_file(name, framework, "cpu", **kwargs), device, placement)

    after_import("safetensors", skip_weights)
    after_import("safetensors.torch", lambda module: setattr(module, "save_file", _save_layout))


class _WeightFile:
    """An open safetensors file whose floating-point tensors are never read."""

    def __init__(self, file: Any, device: Any, placement: Placement) -> None:
        self._file = file
        self._device = place_named(device).value
        self._placement = placement

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_WeightFile":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> "_WeightSlice":
        return _WeightSlice(self._file.get_slice(name), self._device, self._placement)

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


class _WeightSlice:
    def __init__(self, stored: Any, device: Any, placement: Placement) -> None:
        self._stored = stored
        self._device = device
        self._placement = placement

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __getitem__(self, index: Any) -> Any:
        dtype = _FLOATS.get(self._stored.get_dtype())
        whole = (
            self._placement.without_data(self._stored.get_shape(), dtype) if dtype else self._stored
        )
        return whole[index].to(self._device)


def _save_layout(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
    """Writes a safetensors header over a hole, which takes no scratch space."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + math.prod(tensor.shape) * tensor.element_size()
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with Path(filename).open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)


def _is_zip(name: Any) -> bool:
    with Path(name).open("rb") as file:
        return bool(torch.serialization._is_zipfile(file))
