"""Runs PyTorch's operators on tensors without data, and books what a GPU would have done."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import costs, values
from .ledger import Block, Kernel, Ledger, Place, block_of, in_backward
from .progress import Progress
from .protocol import Role, Work
from .reporting import refuse

aten = torch.ops.aten
Tensor = torch.Tensor
_META = Place.META.value
_HOPPER_BLAS_WORKSPACE_BYTES = 32 * 2**20
_MAX_HOST_BYTES = 256 * 2**20
_FACTORIES = {
    aten.empty.memory_format, aten.zeros.default, aten.ones.default, aten.rand.default,
    aten.randn.default,
}  # fmt: skip

ROUTING = (
    "the shapes of its tensors depend on computed values, as in expert routing, "
    "and a dry run has no values"
)
_UNFOLLOWED = {
    "_grouped_mm": ROUTING,
    "_int_mm": "it uses quantized kernels",
    "_scaled_mm": "it uses quantized kernels",
    "_weight_int4pack_mm": "it uses quantized kernels",
    "_weight_int8pack_mm": "it uses quantized kernels",
}


class Kind(Enum):
    VIEW = auto()
    IN_PLACE = auto()
    RESIZING = auto()  # May change a tensor's shape or storage: resize_, set_, out=.
    READING = auto()  # Returns contents as a Python value.
    SHAPED_BY_VALUES = auto()
    FRESH = auto()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any


class Plan(NamedTuple):
    """What an operator does with inputs of given layouts. Layers and steps repeat, and PyTorch
    takes up to a millisecond to work out an output's shape, so it is asked only once."""

    result: Any
    kernel: Kernel | None
    hidden: list[tuple[int, Role]]


class Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, ledger: Ledger, contents: values.Values, progress: Progress) -> None:
        super().__init__()
        self._ledger = ledger
        self._values = contents
        self._progress = progress
        self._plans: dict[Any, Plan] = {}
        self._blas_threads: set[bool] = set()
        self._targets: dict[int, Place] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is ever compiled here, and the guard against it is slow.

    @contextmanager
    def placing(self, place: Place) -> Iterator[None]:
        """Says where the tensors that this thread makes on "meta" claim to be."""
        self._targets[threading.get_ident()] = place
        try:
            yield
        finally:
            self._targets.pop(threading.get_ident(), None)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._ledger.last_sum = None
        kind = _kind_of(operator)
        if kind is Kind.VIEW:
            return operator(*args, **kwargs)
        inputs = _tensors_in((*args, *kwargs.values()))
        blocks = [block for tensor in inputs if tensor.is_meta and (block := block_of(tensor))]
        place = self._place(inputs, blocks, kwargs.get("device"))
        if place is None and _is_too_large_for_the_host(operator, args, kwargs):
            place, kwargs = Place.HOST, {**kwargs, "device": _META}
        if place is None:
            if blocks and operator.overloadpacket not in values.IGNORES_CONTENTS:
                return values.run_on_host(operator, args, kwargs, self.read)
            return operator(*args, **kwargs)
        if place is Place.GPU and (reason := _reason_to_refuse(operator)):
            refuse(reason)

        if kind is Kind.READING:
            if operator is aten.equal.default and not _all_known(inputs):
                return bool(args[0].shape == args[1].shape)
            return values.run_on_host(operator, args, kwargs, self.read)
        if kind is Kind.IN_PLACE:
            return self._change(operator, args, kwargs, inputs, place)
        if kind is Kind.RESIZING:
            return self._resize(operator, args, kwargs, inputs, place)
        if kind is Kind.SHAPED_BY_VALUES:
            if operator is aten.index.Tensor:
                args = (args[0], _without_masks(args[1]))
            elif "output_size" not in kwargs:
                return self._shape_by_values(operator, args, kwargs, inputs, place)
        return self._create(operator, args, kwargs, inputs, blocks, place)

    def read(self, tensor: Any) -> Any:
        """A tensor's contents on the host, for the program to look at."""
        block = block_of(tensor)
        if block and block.values is None and not block.is_sure and not tensor.is_floating_point():
            if tensor.dtype is not torch.bool and self._progress.in_forward:
                refuse(ROUTING)
            self._progress.note_invented_choice()
        return self._values.read(tensor)

    def _place(self, inputs: list[Any], blocks: list[Block], device: Any) -> Place | None:
        """Where the results belong. None when PyTorch can be left to it."""
        if device is not None:
            if device.type != "meta":
                return None
            if target := self._targets.get(threading.get_ident()):
                return None if target is Place.META and not blocks else target
        if blocks:
            return Place.GPU if any(b.place is Place.GPU for b in blocks) else blocks[0].place
        # PyTorch's own code asks for "meta" when it means the device of some other tensor.
        return Place.GPU if device is not None and not any(t.is_meta for t in inputs) else None

    def _create(
        self,
        operator: Any,
        args: Any,
        kwargs: Any,
        inputs: list[Any],
        blocks: list[Block],
        place: Place,
    ) -> Any:
        key = (operator, _signature(args), _signature(kwargs.items()), torch.get_default_dtype())
        plan = self._plans.get(key) or self._plans.setdefault(key, _plan(operator, args, kwargs))
        result = _build(plan.result)
        outputs = _tensors_in((result,))
        from_weights = bool(blocks) and all(block.from_weights for block in blocks)
        grows = False
        for output in outputs:
            scales = not from_weights and self._grows_with_batch(output)
            block = self._ledger.track(output.untyped_storage(), place, scales)
            block.from_weights = from_weights
            grows |= scales
        if place is Place.GPU:
            self._launch(plan, grows)
            if operator is aten.add.Tensor and _could_sum_in_place(args[0], result):
                self._ledger.last_sum = (blocks[0].allocation, block)

        ignores_contents = operator.overloadpacket in values.IGNORES_CONTENTS
        if (ignores_contents or _all_known(inputs)) and all(map(values.is_worth_keeping, outputs)):
            self._values.derive(operator, args, kwargs, outputs)
        elif len(outputs) == 1 and outputs[0].dtype is torch.bool:
            self._values.judge(operator, args, kwargs, block)
        return result

    def _change(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Any], place: Place
    ) -> Any:
        changed = _tensors_in(args[:1])
        if not any(tensor.is_meta for tensor in changed):
            values.run_on_host(operator, args, kwargs, self.read)
        elif operator.overloadpacket is aten._amp_foreach_non_finite_check_and_unscale_:
            pass  # Invented gradients are finite, so the flag that it would raise stays down.
        elif _all_known(inputs) and "_amp_" not in operator.__name__:
            values.run_on_host(operator, args, kwargs, values.known)
        else:
            _forget(changed)
        if place is Place.GPU:
            self._launch(Plan(None, costs.kernel_of(operator, args, inputs, changed), []), False)
        return args[0] if operator._schema.returns else None

    def _resize(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Any], place: Place
    ) -> Any:
        result = operator(*args, **kwargs)
        outputs = _tensors_in((result,))
        for output in outputs:
            block, storage = block_of(output), output.untyped_storage()
            if block and storage.nbytes() > self._ledger.sizes[block.allocation]:
                self._ledger.track(storage, block.place)
        if torch.Tag.inplace_view not in operator.tags:
            _forget(outputs)
            if place is Place.GPU:
                sources = [t for t in inputs if not any(t is output for output in outputs)]
                kernel = costs.kernel_of(operator, args, sources, outputs)
                self._launch(Plan(None, kernel, []), False)
        return result

    def _shape_by_values(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Any], place: Place
    ) -> Any:
        if operator is aten.masked_select.default:
            source, mask = torch.broadcast_tensors(*args)
            return self._run(aten.index.Tensor, (source, [mask]), {})
        if not _all_known(inputs):
            refuse(ROUTING)

        def move(real: Any) -> Any:
            with self.placing(place):
                return self._run(aten._to_copy.default, (real,), {"device": _META})

        return tree_map_only(Tensor, move, values.run_on_host(operator, args, kwargs, values.known))

    def _launch(self, plan: Plan, grows_with_batch: bool) -> None:
        ledger = self._ledger
        if plan.kernel is None:
            return
        ledger.kernels.append(plan.kernel)
        # cuBLAS keeps a workspace for each thread, and on a GPU autograd has a thread of its own.
        if plan.kernel.work is Work.MATMUL and in_backward() not in self._blas_threads:
            self._blas_threads.add(in_backward())
            ledger.allocate(_HOPPER_BLAS_WORKSPACE_BYTES, Role.BLAS_WORKSPACE)
        for allocation in [ledger.allocate(*buffer, grows_with_batch) for buffer in plan.hidden]:
            ledger.release(allocation)

    def _grows_with_batch(self, tensor: Any) -> bool:
        ledger = self._ledger
        if not ledger.batch_size or ledger.role is Role.OPTIMIZER:
            return False
        is_gradient = in_backward() and not torch.is_grad_enabled()
        if is_gradient and tuple(sorted(tensor.shape)) in ledger.weight_shapes:
            return False
        return bool(tensor.numel() % ledger.batch_size == 0)


@cache
def _kind_of(operator: Any) -> Kind:
    if operator.is_view or operator is aten._unsafe_view.default:
        return Kind.VIEW
    if torch.Tag.inplace_view in operator.tags or any(a.is_out for a in operator._schema.arguments):
        return Kind.RESIZING
    if operator._schema.is_mutable and operator.overloadpacket.__name__.endswith("_"):
        return Kind.IN_PLACE
    if torch.Tag.data_dependent_output in operator.tags:
        return Kind.READING
    if torch.Tag.dynamic_output_shape in operator.tags:
        return Kind.SHAPED_BY_VALUES
    return Kind.FRESH


@cache
def _reason_to_refuse(operator: Any) -> str | None:
    if operator.namespace not in ("aten", "prims"):
        return f"it uses the custom kernel {operator.name()}"
    return _UNFOLLOWED.get(operator.overloadpacket.__name__)


def _is_too_large_for_the_host(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Such as an embedding table, or a made-up data set."""
    if operator not in _FACTORIES or kwargs.get("device") != Place.HOST.value:
        return False
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return bool(dtype.is_floating_point and math.prod(args[0]) * dtype.itemsize > _MAX_HOST_BYTES)


def _plan(operator: Any, args: Any, kwargs: Any) -> Plan:
    # A single number on the host counts for less than a tensor when types are promoted.
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(_META) if t.dim() else t, (args, kwargs))
    try:
        result = operator(*args, **kwargs)
    except NotImplementedError:
        refuse(f"PyTorch cannot run {operator.name()} without data")
    inputs, outputs = _tensors_in((*args, *kwargs.values())), _tensors_in((result,))
    if any(output.layout is not torch.strided for output in outputs):
        refuse("it uses sparse tensors, whose size depends on their values")
    return Plan(
        tree_map_only(Tensor, lambda t: Layout(tuple(t.shape), t.stride(), t.dtype), result),
        costs.kernel_of(operator, args, inputs, outputs),
        costs.hidden_buffers(operator, args, inputs, outputs),
    )


def _build(result: Any) -> Any:
    if isinstance(result, Layout):
        return torch.empty_strided(result.shape, result.stride, dtype=result.dtype, device=_META)
    if isinstance(result, (tuple, list)):
        return type(result)(map(_build, result))
    return result


def _signature(items: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (item.shape, item.stride(), item.dtype)
            if isinstance(item, Tensor)
            else _signature(item)
            if isinstance(item, (list, tuple))
            else (type(item), item)
            for item in items
        ]
    )


def _tensors_in(items: Sequence[Any]) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += [inner for inner in item if isinstance(inner, Tensor)]
    return found


def _all_known(tensors: list[Any]) -> bool:
    return all(
        not tensor.is_meta or ((block := block_of(tensor)) and block.values is not None)
        for tensor in tensors
    )


def _forget(tensors: list[Any]) -> None:
    for tensor in tensors:
        if block := block_of(tensor):
            block.values, block.truth, block.is_sure = None, None, False


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    """Turns each mask among an indexing's indices into the positions that it selects."""
    positions = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
        elif (mask := values.known(index)) is not None:
            positions += mask.nonzero(as_tuple=True)
        else:
            refuse(ROUTING)
    return positions


def _could_sum_in_place(gradient: Any, total: Any) -> bool:
    return (
        in_backward()
        and not torch.is_grad_enabled()
        and gradient.is_meta
        and not gradient._is_view()
        and gradient.untyped_storage().nbytes() == total.nbytes
    )
