"""Makes tensors without data answer as if they were on the GPU, or on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from .ledger import Place, block_of, place_of
from .operators import Operators
from .reporting import refuse

Tensor = torch.Tensor
_META = Place.META.value
SEVERAL_GPUS = "it uses several GPUs"
# A larger result that the program fetches from the GPU stays without data on the host.
_MAX_FETCHED_BYTES = 16 * 2**20

_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_ANSWERS: dict[Any, Callable[[Place], Any]] = {
    Tensor.device.__get__: lambda place: place.value,
    Tensor.is_cuda.__get__: lambda place: place is Place.GPU,
    Tensor.is_cpu.__get__: lambda place: place is Place.HOST,
    Tensor.is_meta.__get__: lambda place: place is Place.META,
    Tensor.get_device: lambda place: 0 if place is Place.GPU else -1,
}
_NEED_CONTENTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__}


def place_named(device: Any) -> Place:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return Place.META if device.type == "meta" else Place.HOST
    if device.index:
        refuse(SEVERAL_GPUS)
    return Place.GPU


class Placement(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch switches a mode off while it runs, so in here devices are what they really are."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self._operators = operators
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cuda: lambda tensor, device=None, *_, **__: self._to(tensor, device or 0),
            Tensor.cpu: lambda tensor, *_, **__: self._to(tensor, "cpu"),
            Tensor.type_as: self._to,
            Tensor.type: self._type,
            Tensor.new_tensor: self._new_tensor,
            Tensor.pin_memory: lambda tensor, *_: tensor,
            Tensor.record_stream: lambda *_: None,
            Tensor.data_ptr: _address,
            Tensor.__repr__: self._describe,
            Tensor.data.__set__: self._set_data,
            torch._has_compatible_shallow_copy_type: lambda *_: True,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if answer := _ANSWERS.get(function):
            return answer(place_of(args[0])) if args[0].is_meta else function(*args)
        if handler := self._handlers.get(function):
            return handler(*args, **kwargs)
        if function in _NEED_CONTENTS and block_of(args[0]):
            return function(self._contents(args[0]), *args[1:], **kwargs)
        if function is torch.device or function is torch._C._nn._parse_to:
            return function(*(_with_named_device(args, kwargs)), **kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None and function in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE  # Its own mode runs only after this one.
        if function in _FROM_DATA and args and isinstance(args[0], (list, tuple)):
            args = (self._numbers(args[0]), *args[1:])
        if device is None:
            return function(*args, **kwargs)
        if function in _FROM_DATA:
            return self._from_data(function, place_named(device), *args, **kwargs)
        place = place_named(device)
        if place is Place.HOST:
            return function(*args, **kwargs)
        with self._operators.placing(place):
            return function(*args, **{**kwargs, "device": _META})

    def without_data(self, shape: Any, dtype: Any) -> Any:
        """A host tensor that takes no memory."""
        with torch._C.DisableTorchFunction(), self._operators.placing(Place.HOST):
            return _forgotten(torch.empty(shape, dtype=dtype, device=_META))

    def drop_data(self, parameter: Any) -> None:
        """Large models do not fit a login node, and their weights' values change no shape."""
        with torch._C.DisableTorchFunction():
            if type(parameter) is not torch.nn.Parameter or not parameter.is_floating_point():
                return
            if parameter.is_meta:
                _forgotten(parameter)
            else:
                self._set_data(parameter, self.without_data(parameter.shape, parameter.dtype))

    def _to(self, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            args = (place_of(args[0]).value, args[0].dtype)
        device, dtype, _, memory_format = torch._C._nn._parse_to(
            *_with_named_device(args, kwargs), **kwargs
        )
        source = place_of(tensor)
        target = source if device is None else place_named(device)
        options = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
        if target is source:
            return tensor.to(copy=copy, **options)
        if source is Place.META:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        is_small = tensor.nbytes <= _MAX_FETCHED_BYTES
        if target is Place.HOST and is_small and not isinstance(tensor, torch.nn.Parameter):
            return tensor.to("cpu", **options)
        with self._operators.placing(target):
            return tensor.to(_META, copy=True, **options)

    def _type(self, tensor: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
        if dtype is None:
            prefix = "torch.cuda." if place_of(tensor) is Place.GPU else "torch."
            return prefix + tensor.type().rpartition(".")[2]
        if isinstance(dtype, torch.dtype):
            return tensor.to(dtype)
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        device = "cuda" if ".cuda." in name else "cpu"
        return self._to(tensor, device, getattr(torch, name.rpartition(".")[2]).dtype)

    def _new_tensor(self, like: Any, data: Any, device: Any = None, **kwargs: Any) -> Any:
        place = place_of(like) if device is None else place_named(device)
        return self._from_data(torch.tensor, place, data, **{"dtype": like.dtype, **kwargs})

    def _numbers(self, items: Any) -> Any:
        """PyTorch reads a list such as [loss, accuracy] in a way that no mode sees."""
        if not items or not isinstance(items[0], Tensor):
            return items
        return [self._contents(item) if isinstance(item, Tensor) else item for item in items]

    def _from_data(
        self, function: Any, place: Place, data: Any, dtype: Any = None, **kwargs: Any
    ) -> Any:
        requires_grad = kwargs.pop("requires_grad", False)
        if isinstance(data, Tensor):
            is_copy = function is torch.tensor
            source = data.detach() if is_copy else data
            tensor = self._to(source, place.value, dtype, copy=is_copy)
        else:
            tensor = self._to(
                function(data, dtype=dtype, **{**kwargs, "device": "cpu"}), place.value
            )
        return tensor.requires_grad_() if requires_grad else tensor

    def _set_data(self, tensor: Any, data: Any) -> None:
        if tensor.is_meta == data.is_meta:
            tensor.data = data
        elif tensor.is_meta:
            tensor.data = self.without_data(data.shape, data.dtype)
        else:  # PyTorch will not move a tensor to "meta", but the program may hold on to this one.
            torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))

    def _contents(self, tensor: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return self._operators.read(tensor)

    def _describe(self, tensor: Any, **kwargs: Any) -> str:
        return str((self._contents(tensor) if block_of(tensor) else tensor).__repr__(**kwargs))


def _with_named_device(args: Any, kwargs: dict[str, Any]) -> Any:
    """A bare number means a GPU, which a PyTorch that finds none will not accept."""
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return (f"cuda:{args[0]}", *args[1:]) if args and type(args[0]) is int else args


def _address(tensor: Any) -> int:
    """Libraries compare addresses to find tied weights, and on "meta" every one is zero."""
    if not block_of(tensor):
        return int(tensor.data_ptr())
    offset = tensor.storage_offset() * tensor.element_size()
    return int((tensor.untyped_storage()._cdata << 40) + offset)


def _forgotten(tensor: Any) -> Any:
    if block := block_of(tensor):
        block.values = None
    return tensor
