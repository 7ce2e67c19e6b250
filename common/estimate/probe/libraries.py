"""What PyTorch and its neighbours need in order to run without data, and what cannot be run so."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from .hooks import after_import, around
from .operators import ROUTING
from .placement import SEVERAL_GPUS, Placement
from .progress import Progress
from .reporting import refuse

_COMPILED = "it uses torch.compile, whose fused kernels need other amounts of memory"
_GRAPHS = "it uses CUDA graphs, which keep a memory pool of their own"
_DISTRIBUTED = "it sets up distributed training, which is meant for several GPUs"
# Module, class in it, method, and why a call to that cannot be followed.
_UNFOLLOWED = [
    (
        "transformers.generation.utils", "GenerationMixin", "generate",
        "it calls generate(), and how long that runs depends on the tokens that it draws",
    ),
    ("transformers.quantizers.base", "HfQuantizer", "__init__", "it uses a quantized model"),
    ("bitsandbytes.nn.modules", "Params4bit", "to", "it uses a quantized model"),
    ("bitsandbytes.nn.modules", "Int8Params", "to", "it uses a quantized model"),
    ("bitsandbytes.optim.optimizer", "Optimizer8bit", "__init__", "it uses a quantized optimizer"),
    ("triton.runtime.jit", "KernelInterface", "__getitem__", "it uses custom Triton kernels"),
    ("torch.cuda.graphs", "CUDAGraph", "__new__", _GRAPHS),
]  # fmt: skip


def install(progress: Progress, placement: Placement) -> None:
    _adapt_torch(placement)
    for module_name, owner, method, reason in _UNFOLLOWED:
        _patch(module_name, _forbid, owner, method, reason)
    torch.distributed.init_process_group = _refusing(_DISTRIBUTED)
    _patch("kernels", _keep_plain_layers, progress)
    _patch("transformers.trainer_callback", _steer_trainer, progress)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _patch(f"{package}.loops.training_epoch_loop", _steer_lightning, progress)

    @around(torch, "compile")
    def _(_compile: Any, target: Any = None, *, disable: bool = False, **_options: Any) -> Any:
        # Libraries compile functions that may never be called, so only a call is refused.
        def stand_in(target: Any) -> Any:
            if disable:
                return target
            if isinstance(target, torch.nn.Module):
                refuse(_COMPILED)
            return _refusing(_COMPILED)

        return stand_in if target is None else stand_in(target)


def _patch(module_name: str, patch: Callable[..., None], *arguments: Any) -> None:
    def apply(module: Any) -> None:
        # A release that lacks the name must still import. So must another package of that name.
        with suppress(AttributeError):
            patch(module, *arguments)

    after_import(module_name, apply)


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda *_, **__: refuse(reason)


def _forbid(module: Any, owner: str, method: str, reason: str) -> None:
    setattr(getattr(module, owner), method, _refusing(reason))


def _adapt_torch(placement: Placement) -> None:
    def parameter_registered(module: Any, _name: str, parameter: Any) -> None:
        if type(module).__name__.endswith("Experts"):
            refuse(ROUTING)
        placement.drop_data(parameter)

    torch.nn.modules.module.register_module_parameter_registration_hook(parameter_registered)

    @around(torch.nn.init, "_no_grad_trunc_normal_")
    def _(initialize: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # It draws again until every value is in range, which invented values may never be.
        with torch._C.DisableTorchFunction():
            return tensor if tensor.is_meta else initialize(tensor, *args, **kwargs)

    @around(torch.nn.DataParallel, "forward")
    def _(_forward: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) > 1:
            refuse(SEVERAL_GPUS)
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
        return wrapper.module(*args, **kwargs)

    # Invented values are no valid probabilities.
    torch.distributions.Distribution.set_default_validate_args(False)

    # Checkpointing notes a device inside an operator and checks it outside, where it differs.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda t: (t.shape, t.dtype)

    # Inference mode skips the layer of the dispatcher that splits operators into kernels. Turning
    # gradients off takes the same memory.
    def without_gradients(enabled: bool) -> Any:
        return torch.no_grad() if enabled else torch.enable_grad()

    torch._C._InferenceMode = without_gradients


def _keep_plain_layers(kernels: Any, progress: Progress) -> None:
    """Unasked, transformers swaps layers for fused ones from the Hub when it can fetch them."""

    @around(kernels, "kernelize")
    def _(_swap: Any, model: Any, *_args: Any, **_kwargs: Any) -> Any:
        progress.skipped_hub_kernels = True
        return model


def _steer_trainer(callbacks: Any, progress: Progress) -> None:
    """After one shortened epoch, has Trainer evaluate if it ever would, and then finish."""

    @around(callbacks.DefaultFlowCallback, "on_epoch_end")
    def _(decide: Any, flow: Any, settings: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        control = decide(flow, settings, state, control, **kwargs)
        if progress.was_shortened:
            evaluates = settings.eval_strategy != "no"
            control.should_training_stop |= progress.has_evaluated or not evaluates
            control.should_evaluate |= evaluates and not progress.has_evaluated
            progress.has_evaluated |= not evaluates
        return control


def _steer_lightning(loops: Any, progress: Progress) -> None:
    """Lightning validates after an epoch's last batch, which a shortened epoch never reaches."""

    @around(loops._TrainingEpochLoop, "_should_check_val_fx")
    def _(decide: Any, loop: Any, *args: Any, **kwargs: Any) -> bool:
        progress.has_evaluated |= not loop.trainer.enable_validation
        is_due = progress.was_shortened and not progress.has_evaluated
        return bool(is_due or decide(loop, *args, **kwargs))
