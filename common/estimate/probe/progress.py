"""Follows a program's steps, judges what they have covered, and ends the run when that is all."""

import math
import os
import sys
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from .batch_order import unlucky_ratio
from .hooks import around
from .ledger import Kernel, Ledger, Place, in_backward, place_of
from .protocol import MIN_STEPS, Gap, Role
from .reporting import orders, refuse, report, stop
from .values import Values

# How long to follow after the last new thing, with and without gaps left to close.
_PATIENCE_WITH_GAPS_KERNELS = 50_000
_PATIENCE_KERNELS = 10_000
_PATIENCE_S = 3
_NOTABLE_RISE = 1.01
_NOTABLE_GROWTH_BYTES = 64 * 1024
# The rest of the time limit is left for the step in hand and for the report.
_SHARE_OF_TIME_LIMIT = 0.75
_WAIVED_WHEN_STEADY = {Gap.EVALUATION, Gap.LONGEST_BATCH, Gap.UNREAD_LOADER}


class Rhythm:
    """Something that repeats: one optimizer's steps, or one model's forward passes."""

    def __init__(self) -> None:
        self.positions: list[int] = []  # In the ledger's kernels.
        self._levels: deque[tuple[Any, int]] = deque(maxlen=3)

    def beat(self, ledger: Ledger, input_shapes: Any) -> None:
        self.positions.append(len(ledger.kernels))
        self._levels.append((input_shapes, ledger.live_bytes))

    @property
    def growth_bytes(self) -> int:
        """What each of the last beats left behind, if their inputs were alike."""
        if len(self._levels) < 3 or len({shapes for shapes, _ in self._levels}) > 1:
            return 0
        return min(after - before for (_, before), (_, after) in pairwise(self._levels))


class Progress:
    def __init__(self, ledger: Ledger, contents: Values) -> None:
        self.ledger = ledger
        self.backwards = 0
        self.has_evaluated = False
        self.was_shortened = False
        self.trained_from_loader = False
        self.loader_gaps: dict[int, Gap | None] = {}
        self.loader_depths: Counter[int] = Counter()
        self.loader_batch_size: int | None = None
        self.growth_bytes = 0
        self.unlucky_order_ratio = 1.0
        self.skipped_hub_kernels = False
        self._values = contents
        self._depth = 0
        self._stepping: Any = None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._steps: dict[int, Rhythm] = defaultdict(Rhythm)
        self._forwards: dict[int, Rhythm] = defaultdict(Rhythm)
        self._weight_counts: dict[int, int] = {}
        self._input_shapes: Any = None
        self._first_shapes: dict[tuple[int, bool], Any] = {}
        self._input_sizes: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._shapes_vary = False
        self._chose_in_forward = False
        self._chose_between_forwards = False
        self._news_kernels, self._news_at = 0, time.monotonic()
        self._beats_since_news = 0
        self._batch_sizes: dict[bool, int | None] = {}  # By whether gradients were on.
        self._notable_peak = 0
        self._allocations_at_fork = 1

    @property
    def in_forward(self) -> bool:
        return self._depth > 0

    @property
    def steps(self) -> int:
        return max((len(rhythm.positions) for rhythm in self._steps.values()), default=0)

    @property
    def forwards(self) -> int:
        return max((len(rhythm.positions) for rhythm in self._forwards.values()), default=0)

    def install(self) -> None:
        @around(torch.nn.Module, "_call_impl")
        def _(call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._depth and not in_backward():
                with torch._C.DisableTorchFunction():
                    self._forward_started(module, _tensors_within((args, kwargs)))
            self._depth += 1
            try:
                return call(module, *args, **kwargs)
            finally:
                self._depth -= 1

        @around(torch.optim.Optimizer, "__init__")
        def _(create: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            create(optimizer, *args, **kwargs)
            self._optimizers.add(optimizer)

        optimizers.register_optimizer_step_pre_hook(self._step_started)
        optimizers.register_optimizer_step_post_hook(self._step_ended)
        os.register_at_fork(after_in_child=self._forked)

    def note_news(self) -> None:
        self._beats_since_news = 0
        self._news_kernels, self._news_at = len(self.ledger.kernels), time.monotonic()

    def note_invented_choice(self) -> None:
        self._chose_in_forward |= self.in_forward
        self._chose_between_forwards = True

    def backward_ended(self) -> None:
        if in_backward():
            return
        self.backwards += 1
        if self._stepping is not None:  # The step was given a closure, and only now begins.
            self._step_started(self._stepping)
        if not self._optimizers:  # The program updates its weights by hand.
            self._beat(self._steps[0])

    def program_ended(self) -> None:
        if len(self.ledger.sizes) > self._allocations_at_fork:
            report(self._outcome(ended=True))

    def _forked(self) -> None:
        self._allocations_at_fork = len(self.ledger.sizes)

    def _forward_started(self, module: Any, inputs: list[Any]) -> None:
        self.ledger.role = Role.ACTIVATIONS
        if not self._weight_counts.get(id(module)):
            weights = [t for t in module.parameters() if place_of(t) is Place.GPU]
            self._weight_counts[id(module)] = sum(weight.numel() for weight in weights)
            for tensor in (*weights, *module.buffers()):
                self.ledger.label(tensor, Role.WEIGHTS)
            if not weights:
                return
        self._input_shapes = tuple(tensor.shape for tensor in inputs)
        self._input_sizes[id(module), module.training].append(sum(t.numel() for t in inputs))
        first = self._first_shapes.setdefault((id(module), module.training), self._input_shapes)
        # A batch that is only shorter, as the last of a pass may be, fits where the first did.
        self._shapes_vary |= any(
            now[1:] != then[1:] or now > then
            for now, then in zip(self._input_shapes, first, strict=False)
        )
        if inputs and inputs[0].dim():
            from_loader = self.loader_batch_size in inputs[0].shape[:2]
            self.ledger.batch_size = self.loader_batch_size if from_loader else len(inputs[0])
            self._batch_sizes.setdefault(torch.is_grad_enabled(), self.ledger.batch_size)
        if self.steps and not self.has_evaluated and not module.training:
            # A frozen teacher, or a model that is trained in eval mode, is no evaluation.
            trained = {id(weight) for o in self._optimizers for weight in _weights_of(o)}
            is_trained = not trained or any(id(w) in trained for w in module.parameters())
            if is_trained and not torch.is_grad_enabled():
                self.has_evaluated = True
                self.note_news()
        rhythm = self._forwards[id(module)]
        if self.backwards and torch.is_grad_enabled() and module.training:
            rhythm.positions.append(len(self.ledger.kernels))
        else:
            self._beat(rhythm)

    def _step_started(self, optimizer: Any, *_: Any) -> None:
        self._stepping, self.ledger.role = optimizer, Role.OPTIMIZER
        with torch._C.DisableTorchFunction():
            for weight in _weights_of(optimizer):
                self.ledger.label(weight, Role.WEIGHTS)
                if weight.grad is not None:
                    self.ledger.label(weight.grad, Role.GRADIENTS)

    def _step_ended(self, optimizer: Any, *_: Any) -> None:
        self._stepping, self.ledger.role = None, Role.ACTIVATIONS
        self._beat(self._steps[id(optimizer)])

    def _beat(self, rhythm: Rhythm) -> None:
        ledger = self.ledger
        rhythm.beat(ledger, self._input_shapes)
        self.growth_bytes = rhythm.growth_bytes
        self._beats_since_news += 1
        if ledger.peak_bytes > self._notable_peak * _NOTABLE_RISE:
            self._notable_peak = ledger.peak_bytes
            self.note_news()
        is_training = self.backwards or self._optimizers
        done = self.steps if is_training else self.forwards - 1
        if done < MIN_STEPS:
            return
        if not ledger.peak_bytes:
            refuse("it trains without using the GPU")
        is_late = time.time() - orders().started_at > _SHARE_OF_TIME_LIMIT * orders().time_limit_s
        if is_late or (done >= orders().min_steps and self._is_quiet()):
            stop(self._outcome(ended=False))

    def _is_quiet(self) -> bool:
        kernels = len(self.ledger.kernels) - self._news_kernels
        if self._beats_since_news < MIN_STEPS:
            return False
        if self._gaps(ended=False):
            return kernels > _PATIENCE_WITH_GAPS_KERNELS
        return kernels > _PATIENCE_KERNELS or time.monotonic() - self._news_at > _PATIENCE_S

    def _gaps(self, ended: bool) -> set[Gap]:
        gaps = set()
        # A loop that decodes until it draws an end token stops where the invented values say.
        decodes = self._chose_between_forwards and not self.steps and not self.loader_gaps
        if self._chose_in_forward or (decodes and self._shapes_vary):
            gaps.add(Gap.INVENTED_BRANCH)
        if ended and not self.was_shortened:
            return gaps
        gaps.update(gap for gap in self.loader_gaps.values() if gap)
        if self.steps and not self.has_evaluated:
            gaps.add(Gap.EVALUATION)
        if not (self.trained_from_loader if self.steps else self.loader_gaps):
            gaps.add(Gap.LONGEST_BATCH)
        if not ended and self.growth_bytes > _NOTABLE_GROWTH_BYTES:
            gaps.add(Gap.GROWTH)
        return gaps - _WAIVED_WHEN_STEADY if orders().assume_steady else gaps

    def _typical_step(self) -> list[Kernel]:
        kernels = self.ledger.kernels
        if self._steps:
            marks = next(iter(self._steps.values())).positions
            first_forward = min((r.positions[0] for r in self._forwards.values()), default=0)
            marks = marks if len(marks) > 1 else [first_forward, *marks]
        elif self._forwards:
            marks = self._forwards[
                max(self._forwards, key=self._weight_counts.__getitem__)
            ].positions
            marks = marks if len(marks) > 1 else [*marks, len(kernels)]
        else:
            return []
        steps = [kernels[start:end] for start, end in pairwise(marks)]
        steps.sort(key=lambda step: sum(kernel.moved_bytes for kernel in step))
        return steps[math.ceil(len(steps) / 2) - 1]

    def _outcome(self, ended: bool) -> dict[str, Any]:
        ledger = self.ledger
        # A shell around the program may hide its exit status.
        error = getattr(sys, "last_value", None)
        # Another thread may still be allocating, so the events are taken before what they name.
        events, count = list(ledger.events), len(ledger.grows_with_batch)
        ratios = (unlucky_ratio(sizes, sizes) for sizes in self._input_sizes.values())
        return {
            "failure": f"{type(error).__name__}: {error}" if error else None,
            "torch_version": torch.__version__,
            "sizes": ledger.sizes[:count],
            "roles": ledger.roles[:count],
            "grows_with_batch": ledger.grows_with_batch[:count],
            "events": events,
            "step": list(Counter(self._typical_step()).items()),
            "steps": self.steps or self.forwards,
            "batch_size": self._batch_sizes.get(True, self._batch_sizes.get(False)),
            "ended": ended,
            "shapes_vary": self._shapes_vary,
            "unlucky_order_ratio": max([self.unlucky_order_ratio, *ratios]),
            "invented_values": self._values.invented_count > 0,
            "tunes_convolutions": torch.backends.cudnn.benchmark,
            "skipped_hub_kernels": self.skipped_hub_kernels,
            "allocator_settings": os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
            or os.environ.get("PYTORCH_ALLOC_CONF", ""),
            "gaps": [gap.value for gap in Gap if gap in self._gaps(ended)],
        }


def _tensors_within(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_within(item)]
    return []


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
