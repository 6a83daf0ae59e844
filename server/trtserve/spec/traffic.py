"""A histogram of a model's input shapes, in bounded memory however many distinct ones come."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trtserve.spec.tensors import Array, InputShapes, Shape

# Sizes are in words: about one for each axis and for each eight characters of a name.
_LEAST_ENTRY_WORDS = 64
_MAX_ENTRY_WORDS = 4096
_MAX_EXACT_WORDS = 512 * _LEAST_ENTRY_WORDS
_MAX_MERGED_WORDS = 256 * _LEAST_ENTRY_WORDS
# Sizes are merged within so many doublings. The last puts all sizes together.
_WIDTHS = (0.125, 0.25, 0.5, 1, 2, 4, 128)


@dataclass(frozen=True)
class ShapeCount:
    inputs: dict[str, Shape]
    count: int
    refused: int = 0  # of those, the ones that got no answer
    least: dict[str, Shape] | None = None  # if shapes were merged. `inputs` are then the largest.

    @property
    def was_answered(self) -> bool:
        return self.count > self.refused


@dataclass(slots=True)
class _Entry:
    least: InputShapes
    most: InputShapes
    count: int = 0
    refused: int = 0
    old_count: int = 0  # at the last `forget_recent`

    @property
    def words(self) -> int:
        own = sum(len(name) // 8 + len(shape) + 8 for name, shape in self.most)
        return max(own, _LEAST_ENTRY_WORDS)

    def joined(self, other: "_Entry | None") -> "_Entry":
        if other is None:
            return self
        return _Entry(
            _each_axis(min, self.least, other.least),
            _each_axis(max, self.most, other.most),
            self.count + other.count,
            self.refused + other.refused,
            self.old_count + other.old_count,
        )


class _Ranges:
    """Rare shapes, merged with their neighbours. It merges more widely as it fills."""

    def __init__(self) -> None:
        self.entries: dict[object, _Entry] = {}
        self._width, *self._wider = _WIDTHS

    def add(self, entries: Iterable[_Entry]) -> None:
        self._merge(entries)
        while self._wider and sum(x.words for x in self.entries.values()) > _MAX_MERGED_WORDS:
            old, self.entries, self._width = self.entries, {}, self._wider.pop(0)
            self._merge(old.values())
        # What is left to tell them apart is names and ranks, of which a model takes few.
        self.entries = _most_frequent(self.entries, _MAX_MERGED_WORDS)

    def _merge(self, entries: Iterable[_Entry]) -> None:
        for each in entries:
            key = tuple([(name, tuple(map(self._rounded, shape))) for name, shape in each.most])
            self.entries[key] = each.joined(self.entries.get(key))

    def _rounded(self, size: int) -> int:
        return int(math.log2(size + 1) / self._width)


class ShapeHistogram:
    """Counts frequent shapes exactly, and rare ones by ranges, so the extremes are never lost.

    Any thread may call. Counting a known shape takes no lock, and relies on the GIL.
    """

    def __init__(self) -> None:
        self._exact: dict[object, _Entry] = {}
        self._words = 0
        # Apart, so that a flood of bad shapes neither blurs the good ones nor passes for them.
        self._answered, self._refused = _Ranges(), _Ranges()
        self._lock = threading.Lock()

    def record(self, inputs: Mapping[str, Array], is_refused: bool) -> None:
        pairs = []
        for name, array in inputs.items():  # a comprehension would cost every request a call
            pairs.append((name, array.shape))
        if entry := self._exact.get(key := tuple(pairs)):
            entry.count += 1
            entry.refused += is_refused
        else:
            self._add(key, is_refused)

    def counts(self, *, recent: bool = False) -> list[ShapeCount]:
        """Lists the shapes, the most frequent first.

        With `recent`, it counts only the requests since `forget_recent`.
        """
        same: dict[object, _Entry] = {}
        for each in self._entries():
            same[each.least, each.most] = each.joined(same.get((each.least, each.most)))
        counts = [
            ShapeCount(
                dict(each.most),
                count,
                each.refused * count // each.count,
                dict(each.least) if each.least != each.most else None,
            )
            for each in same.values()
            if (count := each.count - each.old_count * recent)
        ]
        return sorted(counts, key=lambda each: -each.count)

    @property
    def recent_count(self) -> int:
        return sum(each.count - each.old_count for each in self._entries())

    def forget_recent(self) -> None:
        for each in self._entries():
            each.old_count = each.count

    def _entries(self) -> list[_Entry]:
        with self._lock:
            tables = self._exact, self._answered.entries, self._refused.entries
            return [each for table in tables for each in table.values()]

    def _add(self, key: InputShapes, is_refused: bool) -> None:
        shapes = tuple(sorted(key))
        entry = _Entry(shapes, shapes, 1, int(is_refused))
        if entry.words > _MAX_ENTRY_WORDS or not all(name.isprintable() for name, _ in key):
            return
        with self._lock:
            if self._words + entry.words > _MAX_EXACT_WORDS:
                self._merge_rare()
            self._exact[key] = entry.joined(self._exact.get(key))
            self._words += entry.words

    def _merge_rare(self) -> None:
        old, self._exact = self._exact, _most_frequent(self._exact, _MAX_EXACT_WORDS // 2)
        self._words = sum(each.words for each in self._exact.values())
        rare = [each for key, each in old.items() if key not in self._exact]
        self._answered.add(each for each in rare if each.count > each.refused)
        self._refused.add(each for each in rare if each.count == each.refused)


def _most_frequent(entries: dict[object, _Entry], max_words: int) -> dict[object, _Entry]:
    kept = {}
    for key, each in sorted(entries.items(), key=lambda item: -item[1].count):
        if (max_words := max_words - each.words) >= 0:
            kept[key] = each
    return kept


def _each_axis(choose: Any, first: InputShapes, second: InputShapes) -> InputShapes:
    pairs = zip(first, second, strict=True)
    return tuple([(name, tuple(map(choose, a, b))) for (name, a), (_, b) in pairs])
