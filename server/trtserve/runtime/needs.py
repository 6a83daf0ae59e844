"""How much memory a model's runs need, learned from the runs themselves."""

import math
from collections.abc import Sequence

from trtserve.backends.contract import Need, RunResult, ShortOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, whole_pages
from trtserve.tensors import InputShapes

_MAX_REMEMBERED_SHAPES = 4096
# A run that outgrows its block says only how far it got, so the next try overshoots that.
_GROWTH_FACTOR = 1.5


class RunNeeds:
    """Not thread-safe: the loader uses it, and after that the dispatcher."""

    def __init__(self, at_max_bytes: Sequence[int | None], *, are_told: bool) -> None:
        # For each profile, one run at its largest shapes. None: open-ended, or it can't be run.
        self.at_max_bytes = list(at_max_bytes)
        self._are_told = are_told  # a context says exactly what is missing, before it runs
        # The block, the I/O bytes, and the live bytes in that block.
        self._seen: dict[tuple[int, InputShapes], tuple[int, int, int]] = {}
        # For each profile, the largest need so far, and the input elements of that run.
        self._largest = [(PAGE_BYTES, 0)] * len(at_max_bytes)
        # By profile and not by shapes, since some of it comes with each context's first run.
        self._spare_bytes = [0] * len(at_max_bytes)

    def largest_bytes(self, profile: int) -> int:
        return self.at_max_bytes[profile] or self._largest[profile][0]

    def expect(self, profile: int, shapes: InputShapes, least: Need) -> tuple[Need, int]:
        """What to try, and the live bytes of the last such run. `least` is from earlier tries.

        A guess is safe either way: too small, and the run is tried again with more.
        """
        block_bytes, io_bytes, live_bytes = self._seen.get((profile, shapes)) or (
            self._guess_bytes(profile, shapes),
            0,
            0,
        )
        if least.block_bytes:
            block_bytes = max(block_bytes, self._grown_bytes(profile, least.block_bytes))
        spare_bytes = max(self._spare_bytes[profile], int(least.spare_bytes * _GROWTH_FACTOR))
        return Need(block_bytes, max(io_bytes, least.io_bytes), spare_bytes), live_bytes

    def record(self, profile: int, shapes: InputShapes, result: RunResult) -> None:
        block_bytes = whole_pages(result.need.block_bytes)
        self._spare_bytes[profile] = max(self._spare_bytes[profile], result.need.spare_bytes)
        if (profile, shapes) not in self._seen and len(self._seen) >= _MAX_REMEMBERED_SHAPES:
            del self._seen[next(iter(self._seen))]
        self._seen[profile, shapes] = block_bytes, result.need.io_bytes, result.live_bytes
        if block_bytes > self._largest[profile][0]:
            self._largest[profile] = (block_bytes, _elements(shapes))

    def record_shortage(
        self, profile: int, least: Need, spare_bytes: int, shortage: ShortOfMemoryError
    ) -> Need:
        """The least that the run needs, now that it has failed with `spare_bytes` reserved."""
        spare_bytes = spare_bytes + shortage.missing_bytes if shortage.missing_bytes else 0
        self._spare_bytes[profile] = max(self._spare_bytes[profile], spare_bytes)
        return Need(*map(max, least, (shortage.block_bytes, shortage.io_bytes, spare_bytes)))

    def _grown_bytes(self, profile: int, least_bytes: int) -> int:
        if self._are_told:
            return whole_pages(least_bytes)
        grown_bytes = whole_pages(int(least_bytes * _GROWTH_FACTOR))
        if (at_max_bytes := self.at_max_bytes[profile]) and least_bytes <= at_max_bytes:
            return min(grown_bytes, at_max_bytes)
        return grown_bytes

    def _guess_bytes(self, profile: int, shapes: InputShapes) -> int:
        """Only ever down from the largest run: up, a fixed overhead would be multiplied too."""
        if self._are_told:
            return PAGE_BYTES  # too little costs no run, and too much would grow the pool
        size_bytes, elements = self._largest[profile]
        if not elements:
            return self.largest_bytes(profile)
        return whole_pages(int(size_bytes * min(_elements(shapes) / elements, 1)))


def _elements(shapes: InputShapes) -> int:
    return sum(abs(math.prod(shape)) for _, shape in shapes)
