"""The books: every allocation, release and kernel that the GPU would have seen."""

from enum import Enum
from typing import Any, NamedTuple

import torch

from .protocol import EMPTY_CACHE, Arithmetic, Role, Work

_BLOCK = "_gputrim_block"


class Place(Enum):
    """Where a tensor without data claims to be. To PyTorch, all of them are on "meta"."""

    GPU = torch.device("cuda", 0)
    HOST = torch.device("cpu")
    META = torch.device("meta")


class Kernel(NamedTuple):
    work: Work
    arithmetic: Arithmetic
    operations: int
    moved_bytes: int


class Block:
    """What is known of one storage. It hangs on the storage, and so dies with it."""

    __slots__ = ("allocation", "from_weights", "is_sure", "ledger", "place", "truth", "values")

    def __init__(self, ledger: "Ledger", place: Place) -> None:
        self.ledger = ledger
        self.place = place
        self.allocation = 0
        self.from_weights = False
        self.values: Any = None  # A host storage with the real contents.
        self.truth: bool | None = None  # What every element of an unknown mask is taken to be.
        self.is_sure = False  # That truth holds for any finite contents.

    def __del__(self) -> None:
        if self.allocation:
            self.ledger.release(self.allocation)


def block_of(tensor: Any) -> Block | None:
    """None for a real tensor, and for one that the program itself put on "meta"."""
    if tensor.layout is not torch.strided:
        return None
    return getattr(tensor.untyped_storage(), _BLOCK, None)


def place_of(tensor: Any) -> Place:
    if not tensor.is_meta:
        return Place.HOST
    block = block_of(tensor)
    return block.place if block else Place.META


class Ledger:
    def __init__(self) -> None:
        # One entry an allocation. They count from 1, so that a release can be a negative number.
        self.sizes = [0]
        self.roles = [Role.ACTIVATIONS]
        self.grows_with_batch = [False]
        self.events: list[int] = []
        self.kernels: list[Kernel] = []
        self.live_bytes = 0
        self.peak_bytes = 0
        self.role = Role.ACTIVATIONS
        self.batch_size: int | None = None
        self.weight_shapes: set[tuple[int, ...]] = set()
        self.last_sum: tuple[int, Any] | None = None

    def track(self, storage: Any, place: Place, grows_with_batch: bool = False) -> Block:
        block = Block(self, place)
        if place is Place.GPU and (size := storage.nbytes()):
            block.allocation = self.allocate(size, self.role, grows_with_batch)
        setattr(storage, _BLOCK, block)
        return block

    def allocate(self, size: int, role: Role, grows_with_batch: bool = False) -> int:
        allocation = len(self.sizes)
        self.sizes.append(size)
        self.roles.append(role)
        self.grows_with_batch.append(grows_with_batch)
        self.events.append(allocation)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return allocation

    def release(self, allocation: int) -> None:
        self.live_bytes -= self.sizes[allocation]
        if self.last_sum and self.last_sum[0] == allocation:
            # Autograd sums into a gradient that nothing else holds, but not while it is watched.
            # That the gradient died with the sum shows it was such a one: take the sum back.
            total, self.last_sum = self.last_sum[1], None
            if total.allocation in self.events[-2:]:
                del self.events[-1 if self.events[-1] == total.allocation else -2]
                total.allocation = allocation
                return
        self.events.append(-allocation)

    def empty_cache(self) -> None:
        self.events.append(EMPTY_CACHE)

    def label(self, tensor: Any, role: Role) -> None:
        block = block_of(tensor)
        if not block or not block.allocation:
            return
        self.roles[block.allocation] = role
        self.grows_with_batch[block.allocation] = False
        if role is Role.WEIGHTS:
            block.from_weights = True
            self.weight_shapes.add(tuple(sorted(tensor.shape)))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
