"""Shortens each pass over a DataLoader to the batches that matter to memory.

A pass gives its first batches, then those that would have set a new record for size, in their
order, because each record leaves the allocator's cache larger. Then it ends, and the program goes
on to its evaluation.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, _DatasetKind

from .hooks import around
from .progress import Progress
from .protocol import MIN_STEPS, Gap
from .reporting import orders

# A pass that is cheaper than this is run whole.
_CHEAP_KERNELS = 10_000
_CHEAP_S = 2
_MAX_RECORDS = 12
_MAX_LISTED_BATCHES = 100_000
_SHARE_OF_TIME_LIMIT = 0.05
# So many batches of one size, drawn from all over the data, are taken to mean a fixed shape.
_ENOUGH_ALIKE = 32
_NEGLIGIBLE_GROWTH = 0.01


class Sighting(NamedTuple):
    position: int
    size: int
    batch: Any


def install(progress: Progress) -> None:
    datasets = []  # Kept alive, since they are known by their ids.

    @around(DataLoader, "__init__")
    def _(create: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        create(loader, *args, **kwargs)
        # Workers would only cost the login node memory, and there is nothing to pin for.
        vars(loader).update(
            num_workers=0,
            pin_memory=False,
            persistent_workers=False,
            prefetch_factor=None,
            timeout=0,
        )
        datasets.append(loader.dataset)
        progress.loader_gaps.setdefault(id(loader.dataset), Gap.UNREAD_LOADER)

    @around(DataLoader, "__iter__")
    def _(iterate: Any, loader: Any) -> "_Pass":
        return _Pass(progress, loader, iterate)


class _Pass:
    def __init__(self, progress: Progress, loader: Any, iterate: Any) -> None:
        self._loader = loader
        self._batches = _shortened(progress, loader, iterate)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _shortened(progress: Progress, loader: Any, iterate: Any) -> Iterator[Any]:
    key = id(loader.dataset)
    steps, forwards, backwards = progress.steps, progress.forwards, progress.backwards
    kernels, started_at = len(progress.ledger.kernels), time.monotonic()

    def beats() -> int:
        is_training = progress.backwards > backwards
        return progress.steps - steps if is_training else progress.forwards - forwards

    if progress.loader_gaps.get(key, Gap.UNREAD_LOADER) is None:
        for batch in iterate(loader):
            if beats() and progress.was_shortened:
                return
            yield batch
        return

    progress.loader_gaps[key] = Gap.LONGEST_BATCH
    progress.loader_batch_size = getattr(loader.batch_sampler, "batch_size", None)
    progress.passes_under_way += 1
    try:
        batches, largest, is_covered = iterate(loader), 0, True
        for batch in batches:
            largest = max(largest, _size(batch))
            yield batch
            is_long = (
                len(progress.ledger.kernels) - kernels > _CHEAP_KERNELS
                or time.monotonic() - started_at > _CHEAP_S
            )
            wants_more = steps < progress.steps < orders().min_steps
            if is_long and beats() > MIN_STEPS and not wants_more:
                break
        else:
            batches = None
        if batches is not None:
            records, is_covered = _survey(loader, iterate)
            was_shortened, progress.was_shortened = progress.was_shortened, True
            yield from (record.batch for record in records if record.size > largest)
            if len(records) > 1:  # Only steps of one shape show whether memory grows.
                yield from [records[-1].batch] * 4
            if _would_pile_up(progress, loader):
                progress.loader_gaps[key] = Gap.GROWTH
                yield from batches
                progress.was_shortened, is_covered = was_shortened, True
    finally:
        progress.passes_under_way -= 1
    if beats() or is_covered:
        progress.loader_gaps[key] = None if is_covered else Gap.LONGEST_BATCH
    progress.trained_from_loader |= progress.steps > steps
    progress.has_evaluated |= steps > 0 and progress.backwards == backwards and beats() > 0
    if is_covered:
        progress.note_news()


def _would_pile_up(progress: Progress, loader: Any) -> bool:
    """Whether the batches keep something on the GPU, as Trainer keeps predictions."""
    return progress.growth_bytes * _length(loader) > _NEGLIGIBLE_GROWTH * progress.ledger.peak_bytes


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:  # A stream.
        return _MAX_LISTED_BATCHES


def _survey(loader: Any, iterate: Any) -> tuple[list[Sighting], bool]:
    """The batches that are larger than all before them, and whether the largest is among them."""
    started_at, budget_s = time.monotonic(), _SHARE_OF_TIME_LIMIT * orders().time_limit_s
    records: list[Sighting] = []
    sizes: Counter[int] = Counter()
    for position, batch in _all_batches(loader, iterate):
        size = _size(batch)
        sizes[size] += 1
        if not any(r.position < position and r.size >= size for r in records):
            records = [r for r in records if r.position < position or r.size > size]
            records = sorted([*records, Sighting(position, size, batch)])
            if len(records) > _MAX_RECORDS:
                del records[1 + position % (_MAX_RECORDS - 1)]
        spent_s, seen = time.monotonic() - started_at, sizes.total()
        # The last batch of a pass may be short.
        are_alike = sizes[records[-1].size] >= max(_ENOUGH_ALIKE, seen - 1)
        is_hopeless = spent_s > 1 and spent_s / seen * _length(loader) > budget_s
        if spent_s > budget_s or seen == _MAX_LISTED_BATCHES or (are_alike and is_hopeless):
            return records, are_alike
    return records, bool(records)


def _all_batches(loader: Any, iterate: Any) -> Iterator[tuple[int, Any]]:
    """In random order where that is possible, because data is often sorted by length."""
    if isinstance(loader.dataset, IterableDataset):
        yield from enumerate(iterate(loader))
        return
    fetcher = _DatasetKind.create_fetcher(
        _DatasetKind.Map,
        loader.dataset,
        loader._auto_collation,
        loader.collate_fn,
        loader.drop_last,
    )
    listed = list(enumerate(islice(loader._index_sampler, _MAX_LISTED_BATCHES)))
    random.Random(0).shuffle(listed)
    for position, indices in listed:
        yield position, fetcher.fetch(indices)


def _size(batch: Any) -> int:
    """In elements; and by the longest, for text that the loop will tokenize and pad itself."""
    if isinstance(batch, Mapping):
        return sum(map(_size, batch.values()))
    if isinstance(batch, (list, tuple)):
        sizes = [_size(item) for item in batch]
        is_text = bool(batch) and isinstance(batch[0], str)
        return len(sizes) * max(sizes) if is_text else sum(sizes)
    if isinstance(batch, str):
        return len(batch)
    if hasattr(batch, "shape"):
        return int(math.prod(batch.shape))
    return _size(vars(batch)) if hasattr(batch, "__dict__") else 1
