"""What an operator costs on a GPU: arithmetic, memory traffic, and buffers that it hides."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.backends import cudnn

from .ledger import Kernel
from .protocol import Arithmetic, Role, Work
from .values import IGNORES_CONTENTS, UNINITIALIZED

aten = torch.ops.aten
_HAS_FP32_PRECISION = hasattr(cudnn, "conv")

_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._addmm_activation}
_ATTENTION = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
}
_ATTENTION_BACKWARD = {
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward,
}
_LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
# These copy any input that is not contiguous before they start.
_NEEDS_CONTIGUOUS = {
    aten.native_layer_norm, aten.native_layer_norm_backward, aten._softmax, aten._log_softmax,
    aten._softmax_backward_data, aten._log_softmax_backward_data, aten.embedding_dense_backward,
}  # fmt: skip
_ARITHMETIC = {
    torch.float16: Arithmetic.FP16,
    torch.bfloat16: Arithmetic.BF16,
    torch.float64: Arithmetic.FP64,
}


def kernel_of(
    operator: Any, args: Any, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Kernel | None:
    packet = operator.overloadpacket
    if packet in UNINITIALIZED:
        return None
    moved = sum(map(_distinct_bytes, outputs))
    if packet in _LOOKUPS:
        moved *= 2
    elif packet not in IGNORES_CONTENTS:
        moved += sum(map(_distinct_bytes, inputs))

    if packet in _MATMULS:
        left = inputs[-2]
        arithmetic = _arithmetic(left, _allows_tf32(torch.backends.cuda.matmul))
        return Kernel(Work.MATMUL, arithmetic, 2 * outputs[0].numel() * left.shape[-1], moved)
    if packet in (aten.convolution, aten.convolution_backward):
        image, weight, result, transposed, _ = _convolution_parts(packet, args, outputs)
        passes = 1 if packet is aten.convolution else sum(args[-1][:2])
        operations = 2 * passes * (image if transposed else result).numel() * _fan_in(weight)
        arithmetic = _arithmetic(weight, _allows_tf32(getattr(cudnn, "conv", cudnn)))
        return Kernel(Work.CONVOLUTION, arithmetic, operations, moved)
    if packet in _ATTENTION or packet in _ATTENTION_BACKWARD:
        query, key = args[:2] if packet in _ATTENTION else args[1:3]
        # Two matrix products forwards and five backwards; a causal mask skips half of each.
        products = 2 if packet in _ATTENTION else 5
        operations = (
            products * query.numel() * key.shape[-2] * (1 if _causal(operator, args) else 2)
        )
        arithmetic = _ARITHMETIC.get(query.dtype, Arithmetic.FP32)
        return Kernel(Work.ATTENTION, arithmetic, operations, moved)
    return Kernel(Work.STREAMING, Arithmetic.FP32, 0, moved)


def hidden_buffers(
    operator: Any, args: Any, inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[tuple[int, Role]]:
    """What CUDA's kernel takes from the allocator and gives back before it returns."""
    packet = operator.overloadpacket
    sizes = []
    if packet in _NEEDS_CONTIGUOUS:
        sizes = [tensor.nbytes for tensor in inputs if not tensor.is_contiguous()]
    elif packet in _MATMULS:
        sizes = [matrix.nbytes for matrix in inputs[-2:] if 1 not in matrix.stride()[-2:]]
    elif packet in _ATTENTION_BACKWARD:
        query, key = args[1:3]
        sizes = [query.numel() * 4]  # The query's gradient is summed in float32.
        if key.shape[1] != query.shape[1]:  # Shared key and value heads get one gradient each.
            sizes += 2 * [key.nbytes * query.shape[1] // key.shape[1]]
    elif packet in (aten.convolution, aten.convolution_backward):
        image, weight, result, _, groups = _convolution_parts(packet, args, outputs)
        is_depthwise = groups > 1 and weight.shape[1] == 1
        if not is_depthwise and image.stride(1) != 1:
            # Tensor cores want channels last, so cuDNN transposes all three into its workspace.
            return [(image.nbytes + weight.nbytes + result.nbytes, Role.CONVOLUTION_WORKSPACE)]
    return [(size, Role.ACTIVATIONS) for size in sizes if size]


def _distinct_bytes(tensor: Any) -> int:
    """A broadcast dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sizes) * tensor.element_size())


def _arithmetic(tensor: Any, allows_tf32: bool) -> Arithmetic:
    return _ARITHMETIC.get(tensor.dtype, Arithmetic.TF32 if allows_tf32 else Arithmetic.FP32)


def _allows_tf32(backend: Any) -> bool:
    """PyTorch 2.9 renamed the setting, and may refuse to be asked by the old name."""
    return bool(backend.fp32_precision == "tf32" if _HAS_FP32_PRECISION else backend.allow_tf32)


def _convolution_parts(packet: Any, args: Any, outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Input, weight, output, whether transposed, and groups."""
    if packet is aten.convolution:
        return args[0], args[1], outputs[0], args[6], args[8]
    return args[1], args[2], args[0], args[7], args[9]


def _fan_in(weight: Any) -> int:
    return int(math.prod(weight.shape[1:]))


def _causal(operator: Any, args: Any) -> bool:
    names = (argument.name for argument in operator._schema.arguments)
    return bool(dict(zip(names, args, strict=False)).get("is_causal"))
