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

from .batch_order import unlucky_ratio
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
_WEIGHT_OF_WAITING = 0.25
_NESTED_OBJECTS = 2  # Attributes may lead in a circle, as those of an enum do.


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
        self._progress = progress
        self._loader = loader
        self._iterate = iterate
        self._key = id(loader.dataset)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress = self._progress
        if self._batches is None:
            self._steps, self._forwards = progress.steps, progress.forwards
            self._backwards = progress.backwards
            is_covered = progress.loader_gaps.get(self._key, Gap.UNREAD_LOADER) is None
            self._batches = self._again() if is_covered else self._first()
        progress.trained_from_loader |= self._trains
        return next(self._batches)

    @property
    def _trains(self) -> bool:
        return self._progress.backwards > self._backwards

    @property
    def _beats(self) -> int:
        progress = self._progress
        return progress.steps - self._steps if self._trains else progress.forwards - self._forwards

    def _again(self) -> Iterator[Any]:
        for batch in self._iterate(self._loader):
            if self._beats and self._progress.was_shortened:
                break
            yield batch
        self._note_end()

    def _first(self) -> Iterator[Any]:
        progress = self._progress
        progress.loader_gaps[self._key] = Gap.LONGEST_BATCH
        progress.loader_batch_size = getattr(self._loader.batch_sampler, "batch_size", None)
        kernels, stopwatch = len(progress.ledger.kernels), _Stopwatch()
        batches, sizes = self._all_batches(), []
        for batch in batches:
            sizes.append(_size(batch))
            yield batch
            is_dear = len(progress.ledger.kernels) - kernels > _CHEAP_KERNELS
            is_dear |= stopwatch.spent_s > _CHEAP_S
            wants_more = self._trains and progress.steps < orders().min_steps
            is_whole = progress.loader_gaps[self._key] is None
            if is_dear and self._beats > MIN_STEPS and not wants_more and not is_whole:
                yield from self._what_matters(batches, sizes)
                break
        self._note_end()

    def _all_batches(self) -> Iterator[Any]:
        """Counts the loader as covered with its last batch, since some loops ask for no more."""
        progress = self._progress
        for count, batch in enumerate(self._iterate(self._loader), 1):
            if count > progress.loader_depths[self._key]:
                progress.loader_depths[self._key] = count
                progress.note_news()
            if count == _length(self._loader):
                progress.loader_gaps[self._key] = None
            yield batch
        progress.loader_gaps[self._key] = None

    def _what_matters(self, rest: Iterator[Any], sizes_so_far: list[int]) -> Iterator[Any]:
        progress = self._progress
        records, all_sizes, found_largest = _survey(self._loader, self._iterate)
        was_shortened, progress.was_shortened = progress.was_shortened, True
        chosen = [record.batch for record in records if record.size > max(sizes_so_far)]
        ratio = unlucky_ratio([*sizes_so_far, *map(_size, chosen)], all_sizes)
        progress.unlucky_order_ratio = max(progress.unlucky_order_ratio, ratio)
        if len(records) > 1:  # Only steps of one shape show whether memory grows.
            chosen += [records[-1].batch] * (MIN_STEPS + 1)
        for batch in chosen:
            progress.note_news()
            yield batch
        piled_bytes = progress.growth_bytes * _length(self._loader)
        if piled_bytes > _NEGLIGIBLE_GROWTH * progress.ledger.peak_bytes:
            # Each batch leaves something on the GPU, as Trainer does with predictions.
            progress.loader_gaps[self._key] = Gap.GROWTH
            yield from rest
            progress.was_shortened = was_shortened
        elif found_largest:
            progress.loader_gaps[self._key] = None

    def _note_end(self) -> None:
        if self._steps and self._beats and not self._trains:
            self._progress.has_evaluated = True


class _Stopwatch:
    """Mostly counts CPU time, so that a busy login node reaches the same verdicts."""

    def __init__(self) -> None:
        self._cpu_s, self._wall_s = time.process_time(), time.monotonic()

    @property
    def spent_s(self) -> float:
        waited_s = (time.monotonic() - self._wall_s) * _WEIGHT_OF_WAITING
        return max(time.process_time() - self._cpu_s, waited_s)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:  # A stream.
        return _MAX_LISTED_BATCHES


class Survey(NamedTuple):
    records: list[Sighting]  # The batches that are larger than all before them.
    sizes: list[int]  # In the loader's order.
    found_largest: bool


def _survey(loader: Any, iterate: Any) -> Survey:
    stopwatch, budget_s = _Stopwatch(), _SHARE_OF_TIME_LIMIT * orders().time_limit_s
    records: list[Sighting] = []
    sizes: dict[int, int] = {}
    counts: Counter[int] = Counter()
    for position, batch in _in_any_order(loader, iterate):
        sizes[position] = size = _size(batch)
        counts[size] += 1
        if not any(r.position < position and r.size >= size for r in records):
            records = [r for r in records if r.position < position or r.size > size]
            records = sorted([*records, Sighting(position, size, batch)])
            if len(records) > _MAX_RECORDS:
                del records[1 + position % (_MAX_RECORDS - 1)]
        spent_s, seen = stopwatch.spent_s, len(sizes)
        # The last batch of a pass may be short.
        found_largest = counts[records[-1].size] >= max(_ENOUGH_ALIKE, seen - 1)
        is_hopeless = spent_s > 1 and spent_s / seen * _length(loader) > budget_s
        if spent_s > budget_s or seen == _MAX_LISTED_BATCHES or (found_largest and is_hopeless):
            break
    else:
        found_largest = bool(records)
    return Survey(records, [sizes[position] for position in sorted(sizes)], found_largest)


def _in_any_order(loader: Any, iterate: Any) -> Iterator[tuple[int, Any]]:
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


def _size(batch: Any, objects: int = _NESTED_OBJECTS) -> int:
    """In elements; and by the longest, for text that the loop will tokenize and pad itself."""
    if isinstance(batch, Mapping):
        return sum(_size(value, objects) for value in batch.values())
    if isinstance(batch, (list, tuple)):
        sizes = [_size(item, objects) for item in batch]
        is_text = bool(batch) and isinstance(batch[0], str)
        return len(sizes) * max(sizes) if is_text else sum(sizes)
    if isinstance(batch, str):
        return len(batch)
    if isinstance(shape := getattr(batch, "shape", None), tuple):
        return int(math.prod(shape))
    return _size(vars(batch), objects - 1) if objects and hasattr(batch, "__dict__") else 1
