"""How much activation memory a model's runs need, learned from the runs themselves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trtserve.backends.contract import RunResult
from trtserve.memory.budget import PAGE_BYTES, whole_pages
from trtserve.tensors import InputShapes

_MAX_REMEMBERED_SHAPES = 4096
# A run that outgrows its block says only how far it got, so the next try overshoots that.
_GROWTH_FACTOR = 1.5


class Need(NamedTuple):
    block_bytes: int
    live_bytes: int  # 0 until these shapes have run


class ActivationNeeds:
    """Not thread-safe: the loader uses it, and after that the dispatcher."""

    def __init__(self, at_max_bytes: Sequence[int | None]) -> None:
        # For each profile, one run at its largest shapes. None: open-ended, or it can't be run.
        self.at_max_bytes = list(at_max_bytes)
        self._seen: dict[tuple[int, InputShapes], Need] = {}
        # For each profile, the largest need so far, and the input elements of that run.
        self._largest = [(PAGE_BYTES, 0)] * len(at_max_bytes)

    def largest_bytes(self, profile: int) -> int:
        return self.at_max_bytes[profile] or self._largest[profile][0]

    def expect(self, profile: int, shapes: InputShapes, min_bytes: int = 0) -> Need:
        """The block to try. `min_bytes` comes from an earlier try of this run that outgrew its own.

        A guess is safe either way: too small, and the run is tried again in a larger block.
        """
        need = self._seen.get((profile, shapes)) or self._scaled(profile, shapes)
        if min_bytes == 0:
            return need
        grown_bytes = whole_pages(int(min_bytes * _GROWTH_FACTOR))
        if (at_max_bytes := self.at_max_bytes[profile]) and min_bytes <= at_max_bytes:
            grown_bytes = min(grown_bytes, at_max_bytes)
        return Need(max(grown_bytes, need.block_bytes), need.live_bytes)

    def record(self, profile: int, shapes: InputShapes, result: RunResult) -> None:
        need = Need(whole_pages(result.needed_bytes), result.live_bytes)
        if self._seen.get((profile, shapes)) == need:
            return
        if len(self._seen) >= _MAX_REMEMBERED_SHAPES:
            del self._seen[next(iter(self._seen))]
        self._seen[profile, shapes] = need
        if need.block_bytes > self._largest[profile][0]:
            self._largest[profile] = (need.block_bytes, _elements(shapes))

    def _scaled(self, profile: int, shapes: InputShapes) -> Need:
        """Only ever down from the largest run: up, a fixed overhead would be multiplied too."""
        size_bytes, elements = self._largest[profile]
        if not elements:
            return Need(self.largest_bytes(profile), 0)
        share = min(_elements(shapes) / elements, 1)
        return Need(whole_pages(int(size_bytes * share)), 0)


def _elements(shapes: InputShapes) -> int:
    return sum(math.prod(shape) for _, shape in shapes)
