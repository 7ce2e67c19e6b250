"""A replay of PyTorch's caching allocator: what it would take from the driver, and keep."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from gputrim.common.estimate.probe.protocol import EMPTY_CACHE

MIB = 2**20
_GRAIN = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_SMALLEST_WITH_OWN_SEGMENT = 10 * MIB
_SEGMENT_SPACING = 2**50


@dataclass(frozen=True)
class Policy:
    capacity_bytes: float = math.inf
    expandable_segments: bool = False
    # Equally good free blocks go to the oldest segment in recent releases of PyTorch. Older ones
    # go by address, which the driver picks, so both ways are plausible.
    prefers_new_segments: bool = False


@dataclass(slots=True, eq=False)
class _Block:
    size: int
    address: int
    is_small: bool
    is_free: bool = True
    before: "_Block | None" = None
    after: "_Block | None" = None


def peak_reserved_bytes(events: Sequence[int], sizes: Sequence[int], policy: Policy) -> int | None:
    """None when the program would run out of memory."""
    allocator = _Allocator(policy)
    blocks: dict[int, _Block] = {}
    for event in events:
        if event == EMPTY_CACHE:
            allocator.empty_cache()
        elif event < 0:
            allocator.free(blocks.pop(-event))
        elif block := allocator.allocate(sizes[event]):
            blocks[event] = block
        else:
            return None
    return allocator.peak_bytes


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class _Allocator:
    def __init__(self, policy: Policy) -> None:
        self.peak_bytes = 0
        self._policy = policy
        self._reserved_bytes = 0
        self._segment_numbers = count(0, -1 if policy.prefers_new_segments else 1)
        # The free blocks of the large pool and of the small one, best fit first.
        self._pools: tuple[list[tuple[int, int, _Block]], ...] = ([], [])
        self._ends: list[_Block | None] = [None, None]  # Of each pool's expandable segment.

    def allocate(self, requested: int) -> _Block | None:
        size = _round_up(requested, _GRAIN)
        is_small = size <= _LARGEST_SMALL
        pool = self._pools[is_small]
        at = bisect_left(pool, (size,))
        block = pool.pop(at)[2] if at < len(pool) else self._grow(size, is_small)
        if not block:
            return None
        rest = block.size - size
        if rest > (0 if is_small or self._policy.expandable_segments else _LARGEST_SMALL):
            remainder = _Block(rest, block.address + size, is_small, True, block, block.after)
            self._link(remainder)
            block.size = size
            self._offer(remainder)
        block.is_free = False
        return block

    def free(self, block: _Block) -> None:
        block.is_free = True
        if (before := block.before) and before.is_free:
            self._withdraw(before)
            block.address, block.size = before.address, before.size + block.size
            block.before = before.before
        if (after := block.after) and after.is_free:
            self._withdraw(after)
            block.size += after.size
            block.after = after.after
        self._link(block)
        self._offer(block)

    def empty_cache(self) -> None:
        for _, _, block in [*self._pools[0], *self._pools[1]]:
            if self._policy.expandable_segments:  # Its free pages go back one by one.
                pages = block.size // _LARGE_SEGMENT * _LARGE_SEGMENT
                self._withdraw(block)
                block.size -= pages
                self._offer(block)
                self._reserved_bytes -= pages
            elif not block.before and not block.after:
                self._withdraw(block)
                self._reserved_bytes -= block.size

    def _grow(self, size: int, is_small: bool) -> _Block | None:
        if self._reserved_bytes + self._growth(size, is_small) > self._policy.capacity_bytes:
            self.empty_cache()
        growth = self._growth(size, is_small)
        self._reserved_bytes += growth
        if self._reserved_bytes > self._policy.capacity_bytes:
            return None
        self.peak_bytes = max(self.peak_bytes, self._reserved_bytes)
        end = self._ends[is_small] if self._policy.expandable_segments else None
        if end and end.is_free:
            self._withdraw(end)
            end.size += growth
            return end
        block = _Block(growth, next(self._segment_numbers) * _SEGMENT_SPACING, is_small, before=end)
        self._link(block)
        return block

    def _growth(self, size: int, is_small: bool) -> int:
        if is_small:
            return _SMALL_SEGMENT
        if self._policy.expandable_segments:
            end = self._ends[is_small]
            return _round_up(size - (end.size if end and end.is_free else 0), _LARGE_SEGMENT)
        return _LARGE_SEGMENT if size < _SMALLEST_WITH_OWN_SEGMENT else _round_up(size, 2 * MIB)

    def _link(self, block: _Block) -> None:
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        else:
            self._ends[block.is_small] = block

    def _offer(self, block: _Block) -> None:
        insort(self._pools[block.is_small], (block.size, block.address, block))

    def _withdraw(self, block: _Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect_left(pool, (block.size, block.address))]
