"""How much worse another order of the same batches could be.

A batch that is larger than all before it fits none of the allocator's cached blocks, so the cache
grows with the sum of these records. Two shuffles of one data set can differ twofold.
"""

import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

_SHUFFLES = 1000
_UNLUCKY_RANK = 990


def unlucky_ratio(followed: Sequence[int], all_in_order: Sequence[int]) -> float:
    """The records of an unlucky order, one in a hundred, over those of the order followed."""
    if not any(followed) or not all_in_order:
        return 1.0
    ascending, chance = sorted(all_in_order), random.Random(0)
    shuffled = sorted(_shuffled_records(ascending, chance) for _ in range(_SHUFFLES))
    unlucky = max(shuffled[_UNLUCKY_RANK], _records(all_in_order))
    return max(1.0, unlucky / _records(followed))


def _records(sizes: Sequence[int]) -> int:
    return sum(set(accumulate(sizes, max)))


def _shuffled_records(ascending: Sequence[int], chance: random.Random) -> int:
    """The next record is equally likely to be any of the larger batches."""
    total = start = 0
    while start < len(ascending):
        record = ascending[chance.randrange(start, len(ascending))]
        total += record
        start = bisect_right(ascending, record)
    return total
