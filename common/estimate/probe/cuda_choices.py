"""The choices that PyTorch makes only for CUDA tensors: autocast, fused attention, dropout.

They are made in the dispatcher, above autograd, where PyTorch makes them. So they also hold for
operators that other operators call.
"""

import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from .ledger import Place, place_of
from .reporting import refuse

aten = torch.ops.aten
# A dispatch key at autocast's height that no CUDA or CPU build uses.
_KEY = torch._C.DispatchKey.AutocastIPU
_HALVES = (torch.float16, torch.bfloat16)

_TO_HALF = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention"""
_TO_FLOAT = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa"""
_FLOAT_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm sum
    sum.dim_IntList"""
_TO_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
_RECURRENT = """
    lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data
    rnn_relu.input rnn_relu.data"""

Cast = Callable[[Any, Any, dict[str, Any]], tuple[Any, dict[str, Any]]]


class CudaChoices:
    def __init__(self) -> None:
        self._half_weights: dict[int, tuple[Any, Any]] = {}
        self._casting_threads: set[int] = set()
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

    def install(self) -> None:
        casts: dict[str, Cast] = {
            **dict.fromkeys(_TO_HALF.split(), self._to_half),
            **dict.fromkeys(_TO_FLOAT.split(), self._to_float),
            **dict.fromkeys(_FLOAT_RESULT.split(), _float_result),
            **dict.fromkeys(_TO_WIDEST.split(), self._to_widest),
        }
        choices: dict[str, Callable[..., Any]] = {
            "scaled_dot_product_attention": _attention,
            "dropout": _dropout,
            "softmax.int": partial(_softmax, aten._softmax),
            "log_softmax.int": partial(_softmax, aten._log_softmax),
            **dict.fromkeys(_RECURRENT.split(), _recurrent),
        }
        everything, operators = self._libraries
        everything.fallback(torch.library.fallthrough_kernel, _KEY.name)
        for name in {*casts, *choices}:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            kernel = partial(self._dispatch, operator, casts.get(name), choices.get(name))
            operators.impl(name, kernel, _KEY.name, with_keyset=True)
        torch.clear_autocast_cache = self._half_weights.clear

    @staticmethod
    def enter_thread() -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
        torch._C._dispatch_tls_set_dispatch_key_excluded(_KEY, False)

    def _dispatch(
        self, operator: Any, cast: Cast | None, choice: Any, keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        thread = threading.get_ident()
        with torch._C.DisableTorchFunction():
            if cast and torch.is_autocast_enabled("cuda") and thread not in self._casting_threads:
                # As with the real autocast, the operators that this one calls are not cast again.
                self._casting_threads.add(thread)
                try:
                    args, kwargs = cast(operator, args, kwargs)
                    return operator(*args, **kwargs)
                finally:
                    self._casting_threads.remove(thread)
            if choice and _on_gpu(args[0]) and (result := choice(*args, **kwargs)) is not None:
                return result
            return operator.redispatch(keys.remove(_KEY), *args, **kwargs)

    def _to_half(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._cast(torch.get_autocast_dtype("cuda"), args), kwargs

    def _to_float(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._cast(torch.float32, args), kwargs

    def _to_widest(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        dtypes = [arg.dtype for arg in args if _is_castable(arg)]
        return (self._cast(reduce(torch.promote_types, dtypes), args) if dtypes else args), kwargs

    def _cast(self, dtype: Any, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._cast(dtype, item) for item in value]
        if not _is_castable(value) or value.dtype is dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and not value._is_view()
        if not (is_weight and value.dtype is torch.float32 and torch.is_autocast_cache_enabled()):
            return value.to(dtype)
        if id(value) not in self._half_weights:
            self._half_weights[id(value)] = (value, value.to(dtype))
        return self._half_weights[id(value)][1]


def _on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and place_of(value) is Place.GPU


def _is_castable(value: Any) -> bool:
    return _on_gpu(value) and value.is_floating_point() and value.dtype is not torch.float64


def _float_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    has_dtype = kwargs.get("dtype") or any(isinstance(arg, torch.dtype) for arg in args)
    if has_dtype or not _is_castable(args[0]):
        return args, kwargs
    return args, {**kwargs, "dtype": torch.float32}


def _dropout(tensor: Any, probability: float, train: bool) -> Any:
    """The fused kernel keeps a mask of one byte an element."""
    if train and 0 < probability < 1 and tensor.numel():
        return aten.native_dropout(tensor, probability, train)[0]
    return None


def _softmax(kernel: Any, tensor: Any, dim: int, dtype: Any = None) -> Any:
    """From float16, though not from bfloat16, the kernel widens as it goes and needs no copy."""
    if tensor.dtype is torch.float16 and dtype is torch.float32:
        return kernel(tensor, dim, True)
    return None


def _recurrent(*_: Any, **__: Any) -> Any:
    refuse("it uses cuDNN's recurrent layers, whose working memory only a GPU can tell")


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A fused kernel where an Ampere or later card has one. None leaves it to plain arithmetic."""
    tensors = (query, key, value)
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 for tensor in tensors):
        return None
    width, is_half = query.shape[-1], query.dtype in _HALVES
    same_heads = query.shape[1] == key.shape[1]
    backends = torch.backends.cuda
    if (
        backends.flash_sdp_enabled()
        and is_half
        and mask is None
        and width == value.shape[-1] <= 256
        and (same_heads or enable_gqa)
        and not (is_causal and query.shape[2] != key.shape[2])
    ):
        flash = aten._scaled_dot_product_flash_attention
        return flash(*tensors, dropout, is_causal, scale=scale)[0]
    if (
        backends.mem_efficient_sdp_enabled()
        and (is_half or query.dtype is torch.float32)
        and same_heads
        and width % (8 if is_half else 4) == 0
        and (mask is None or mask.stride(-1) == 1)
    ):
        bias = None if mask is None else _as_bias(mask, query, key)
        keeps_statistics = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*tensors, bias, keeps_statistics, dropout, is_causal, scale=scale)[0]
    return None


def _as_bias(mask: Any, query: Any, key: Any) -> Any:
    """Each call makes, and keeps for the backward pass, its own aligned floating-point mask."""
    if mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype, memory_format=torch.contiguous_format)
    if any(stride % 8 for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        mask = torch.nn.functional.pad(mask, (0, 8 - length % 8))[..., :length]
    return mask.expand(*query.shape[:3], key.shape[2])
