"""The contents of tensors without data: real for masks and indices, invented for the rest."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .ledger import Block, block_of

aten = torch.ops.aten

# Enough for token ids, labels and padding masks, yet cheap beside the rest of a dry run.
_MAX_KEPT_INTEGERS = 2**22
_MAX_KEPT_FLOATS = 2**14

IGNORES_CONTENTS = {
    getattr(aten, name)
    for stem in ("empty", "zeros", "ones", "full")
    for name in (f"{stem}_like", f"new_{stem}")
} | {aten.rand_like, aten.randn_like, aten.randint_like, aten.new_empty_strided}
UNINITIALIZED = {
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided
}  # fmt: skip


def is_worth_keeping(tensor: Any) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    limit = _MAX_KEPT_FLOATS if is_float else _MAX_KEPT_INTEGERS
    return bool(tensor.untyped_storage().nbytes() <= limit * tensor.element_size())


def known(tensor: Any) -> Any:
    """A host tensor that shares the real contents, or None."""
    if not tensor.is_meta:
        return tensor
    block = block_of(tensor)
    if not block or block.values is None:
        return None
    twin = torch.empty(0, dtype=tensor.dtype)
    return twin.set_(block.values, tensor.storage_offset(), tensor.shape, tensor.stride())


def keep(tensor: Any, contents: Any) -> None:
    block = block_of(tensor)
    if block:
        size = tensor.untyped_storage().nbytes()
        block.values = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        if contents is not None:
            known(tensor).copy_(contents)


def run_on_host(operator: Any, args: Any, kwargs: Any, contents: Callable[[Any], Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, contents, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return operator(*args, **kwargs)


class Values:
    def __init__(self) -> None:
        self.invented_count = 0

    def read(self, tensor: Any) -> Any:
        """The contents on the host, invented if need be."""
        real = known(tensor)
        if real is not None:
            return real
        self.invented_count += 1
        return self._stand_in(tensor).expand(tensor.shape)

    def derive(self, operator: Any, args: Any, kwargs: Any, outputs: Sequence[Any]) -> None:
        """Works out the contents of new tensors, all of whose inputs are known."""
        if operator.overloadpacket in UNINITIALIZED:
            keep(outputs[0], None)
            return
        shape_only = operator.overloadpacket in IGNORES_CONTENTS
        try:
            results = run_on_host(operator, args, kwargs, _blank if shape_only else known)
        except NotImplementedError:  # A kernel that only CUDA has. Its results stay unknown.
            return
        results = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        for output, result in zip(outputs, results, strict=False):
            if output.shape == result.shape:
                keep(output, result)

    def judge(self, operator: Any, args: Any, kwargs: Any, mask: Block) -> None:
        """Settles what a test on unknown numbers says, so that `isfinite(loss).all()` holds."""
        packet = operator.overloadpacket
        inputs = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if packet in (aten.any, aten.all):
            mask.truth = bool(self._stand_in(inputs[0]))
        elif torch.Tag.pointwise in operator.tags:
            mask.truth = bool(run_on_host(operator, args, kwargs, self._stand_in))
        else:
            return
        mask.is_sure = (
            packet in (aten.isnan, aten.isinf)
            or (packet in (aten.eq, aten.ne) and _tests_finiteness(*args[:2]))
            or all((block := block_of(tensor)) and block.is_sure for tensor in inputs)
        )

    def _stand_in(self, tensor: Any) -> Any:
        if tensor.numel() == 1 and (real := known(tensor)) is not None:
            return real.reshape(())
        if tensor.dtype is torch.bool:
            block = block_of(tensor)
            return torch.tensor(bool(block and block.truth))
        # A loss that keeps falling, from 2 towards 1, does not set off early stopping.
        value = 1 + 1 / (1 + self.invented_count / 100)
        return torch.tensor(value if tensor.dtype.is_floating_point else 1, dtype=tensor.dtype)


def _blank(tensor: Any) -> Any:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _tests_finiteness(left: Any, right: Any) -> bool:
    return left is right or (isinstance(right, float) and math.isinf(right))
