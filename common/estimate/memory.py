"""A program's peak on a card, as NVML would see it: the allocator's reserve and the context."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from gputrim.common.estimate.allocator import MIB, Policy, peak_reserved_bytes
from gputrim.common.estimate.cards import Card
from gputrim.common.estimate.probe.protocol import Arithmetic, Role, Work
from gputrim.common.estimate.trace import Trace

_BLAS_WORKSPACE_BEFORE_HOPPER_BYTES = 8 * MIB + 128 * 1024
_USABLE_SHARE = 0.99  # The driver keeps some of every card.
# On a full card the allocator returns its cache, and only the gaps inside segments are lost.
_GAPS_WHEN_FULL = 1.12
# What the bound allows for: buffers hidden in kernels, a larger context, and a cuDNN algorithm
# that wants more workspace than was modelled.
_MARGIN = 1.07
_CONTEXT_MARGIN_MIB = 200
_WORKSPACE_MARGIN = 1
_WORKSPACE_MARGIN_WITHOUT_TENSOR_CORES = 4  # Winograd's and Fourier's algorithms take more.
_WORTHWHILE_SAVING = 0.25


class Fit(StrEnum):
    YES = "yes"
    BARELY = "barely"
    NO = "no"


@dataclass(frozen=True)
class Split:
    """The peak, in MiB. The first four are as they stand when the most is allocated."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    allocator_cache: int
    context: int


@dataclass(frozen=True)
class Peak:
    point_mib: int
    bound_mib: int
    fit: Fit
    split: Split
    largest_batch: int | None
    expandable_segments_save_mib: int | None  # Only when it is worth telling.


class MemoryModel:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._policy = Policy(expandable_segments=_asks_for_expandable(trace.allocator_settings))
        self._replays: dict[tuple[Policy, bool], int | None] = {}
        events = np.array(trace.events, dtype=np.int64)
        self._allocations = np.abs(events)
        self._changes = np.sign(events) * np.array(trace.sizes, dtype=np.int64)[self._allocations]
        self._live = np.cumsum(self._changes)

    @property
    def allocated_mib(self) -> float:
        return int(self._live.max()) / MIB

    def peak_on(self, card: Card) -> Peak:
        room_bytes = (card.memory_mib * _USABLE_SHARE - card.context_mib) * MIB
        reserved = self._replay(card, self._policy) or 0
        bound = self._bound_bytes(card, reserved)
        fit = Fit.YES
        if bound > room_bytes and self.allocated_mib * MIB * _GAPS_WHEN_FULL > room_bytes:
            fit = Fit.BARELY if self.allocated_mib * MIB <= room_bytes else Fit.NO
        if fit is not Fit.NO and reserved > room_bytes:
            squeezed = self._replay(card, replace(self._policy, capacity_bytes=room_bytes))
            fit, reserved = (fit, squeezed) if squeezed else (Fit.NO, reserved)
        bound_mib = math.ceil(bound / MIB) + card.context_mib
        return Peak(
            point_mib=reserved // MIB + card.context_mib,
            bound_mib=bound_mib if fit is Fit.NO else min(bound_mib, card.memory_mib),
            fit=fit,
            split=self._split(reserved // MIB, card),
            largest_batch=self._largest_batch(room_bytes, fit),
            expandable_segments_save_mib=self._expandable_saving_mib(card, reserved),
        )

    def _replay(self, card: Card, policy: Policy) -> int | None:
        key = (policy, is_before_hopper := card.compute_capability < 90)
        if key not in self._replays:
            sizes = [
                _BLAS_WORKSPACE_BEFORE_HOPPER_BYTES
                if is_before_hopper and role is Role.BLAS_WORKSPACE
                else size
                for size, role in zip(self._trace.sizes, self._trace.roles, strict=True)
            ]
            self._replays[key] = peak_reserved_bytes(self._trace.events, sizes, policy)
        return self._replays[key]

    def _expandable_saving_mib(self, card: Card, reserved: int) -> int | None:
        worthwhile = max(1024 * MIB, reserved * _WORTHWHILE_SAVING)
        if reserved - self.allocated_mib * MIB < worthwhile:
            return None
        saving = reserved - (self._replay(card, Policy(expandable_segments=True)) or 0)
        return saving // MIB if saving >= worthwhile else None

    def _bound_bytes(self, card: Card, reserved: int) -> float:
        otherwise = self._replay(card, replace(self._policy, prefers_new_segments=True)) or 0
        worst: float = max(reserved, otherwise)
        if self._trace.shapes_vary and not self._policy.expandable_segments:
            lasting = self._held_mib(Role.WEIGHTS) + self._held_mib(Role.OPTIMIZER)
            worst += (worst - lasting * MIB) * (self._trace.unlucky_order_ratio - 1)
        workspace = self._largest_workspace_bytes * self._workspace_margin(card)
        return worst * _MARGIN + workspace + _CONTEXT_MARGIN_MIB * MIB

    def _workspace_margin(self, card: Card) -> int:
        plain = {Arithmetic.FP32} if card.is_ampere_or_later else {Arithmetic.FP32, Arithmetic.TF32}
        is_plain = any(self._trace.uses(Work.CONVOLUTION, arithmetic) for arithmetic in plain)
        return _WORKSPACE_MARGIN_WITHOUT_TENSOR_CORES if is_plain else _WORKSPACE_MARGIN

    @cached_property
    def _roles(self) -> np.ndarray:
        """Of each event."""
        return np.array(self._trace.roles, dtype=np.int8)[self._allocations]

    @cached_property
    def _largest_workspace_bytes(self) -> int:
        return int(self._changes[self._roles == Role.CONVOLUTION_WORKSPACE].max(initial=0))

    @cached_property
    def _live_for_batch(self) -> np.ndarray:
        """The part of the live bytes, after each event, that is in proportion to the batch."""
        grows = np.array(self._trace.grows_with_batch)[self._allocations]
        return np.cumsum(self._changes * grows)

    def _held_mib(self, role: Role) -> int:
        """When the most is allocated."""
        until = int(self._live.argmax()) + 1
        return round(int(self._changes[:until][self._roles[:until] == role].sum()) / MIB)

    def _split(self, reserved_mib: int, card: Card) -> Split:
        weights, gradients = self._held_mib(Role.WEIGHTS), self._held_mib(Role.GRADIENTS)
        optimizer = self._held_mib(Role.OPTIMIZER)
        activations = self._held_mib(Role.ACTIVATIONS) + self._held_mib(Role.CONVOLUTION_WORKSPACE)
        cache = max(0, reserved_mib - weights - gradients - optimizer - activations)
        return Split(weights, gradients, optimizer, activations, cache, card.context_mib)

    def _largest_batch(self, room_bytes: float, fit: Fit) -> int | None:
        batch_size, growing = self._trace.batch_size, self._live_for_batch
        if not batch_size or not growing.any():
            return None
        spare = room_bytes / _GAPS_WHEN_FULL - (self._live - growing)
        scale = (spare[growing > 0] / growing[growing > 0]).min() if spare.min() > 0 else 0
        largest = int(batch_size * scale)
        # The replay at the batch that was run knows better than the scaling does.
        return max(largest, batch_size) if fit is Fit.YES else min(largest, batch_size - 1)


def _settings(text: str) -> list[str]:
    return [setting for setting in text.replace(" ", "").lower().split(",") if setting]


def _asks_for_expandable(text: str) -> bool:
    return "expandable_segments:true" in _settings(text)


def is_replayed(allocator_settings: str) -> bool:
    """Whether the replay honours every one of these PYTORCH_CUDA_ALLOC_CONF settings."""
    return all(
        setting.startswith(("expandable_segments:", "pinned_", "backend:native"))
        for setting in _settings(allocator_settings)
    )
