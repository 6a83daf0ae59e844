"""Learns how much memory a model's runs need, from the runs themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtserve.backends.contract import Need, RunResult, ShortOfMemoryError
from trtserve.memory.budget import PAGE_BYTES, whole_pages
from trtserve.spec import costs
from trtserve.spec.tensors import InputShapes

_MAX_REMEMBERED_SHAPES = 4096
# A run that outgrows its block says only how far it got, so the next try overshoots that.
_GROWTH_FACTOR = 1.5
_MAX_EXTRAPOLATION = 16
_MAX_EXTRAPOLATED_BYTES = 128 << 20
# Where the data sizes part of the I/O block, runs get twice the most of that part that has been
# seen, and this much at least. So a block is replaced once for each doubling, not for each record.
_LEAST_HEADROOM_BYTES = 1 << 20
_RUNS_UNTIL_HALVED = 256  # in a row, that would have been content with under half of that


@dataclass(frozen=True)
class ProfileSizes:
    """The memory that runs on one profile have needed."""

    at_max_bytes: int | None  # one run at its largest shapes. None: open-ended, or it can't be run
    largest_bytes: int = PAGE_BYTES  # the largest block that a run has needed so far
    largest_elements: int = 0  # in the inputs of that run
    io_bytes: int = 0  # the most that a run has needed, like the next
    spare_bytes: int = 0

    @property
    def block_bytes(self) -> int:
        return self.at_max_bytes or self.largest_bytes


class RunNeeds:
    """Remembers the memory that each shape has needed, and guesses it for new ones.

    It is not thread-safe: the loader uses it, and after that the scheduler.
    """

    def __init__(self, sizes: Sequence[ProfileSizes], *, are_told: bool) -> None:
        self._sizes = list(sizes)
        self._are_told = are_told  # a context says exactly what is missing, before it runs
        # The block, the I/O bytes, and the live bytes in that block.
        self._seen: dict[tuple[int, InputShapes], tuple[int, int, int]] = {}
        self._last: object = None  # that was recorded
        # For each profile: the I/O bytes with that headroom, or 0; and how long it has been unused.
        self._ample_bytes = [0] * len(sizes)
        self._small_runs = [0] * len(sizes)

    @property
    def sizes(self) -> tuple[ProfileSizes, ...]:
        return tuple(self._sizes)

    @property
    def are_told(self) -> bool:
        return self._are_told

    def has_varied(self, profile: int) -> bool:
        """Says whether the library has sized part of a run on that profile by its data."""
        return self._ample_bytes[profile] > 0

    def last_bytes(self, profile: int, shapes: InputShapes) -> int:
        """Returns the blocks that the last run of these shapes needed, in all."""
        return sum(self._seen.get((profile, shapes), ())[:2])

    def mark_at_max(self, profile: int) -> None:
        """Notes that a profile has now run at its largest shapes."""
        sizes = self._sizes[profile]
        self._sizes[profile] = replace(sizes, at_max_bytes=sizes.block_bytes)

    def add_margin(self, profile: int, share: float) -> None:
        """Raises the size that values decide: the block, or the I/O where the block is told."""
        sizes = self._sizes[profile]
        if self._are_told:
            self._sizes[profile] = replace(sizes, io_bytes=int(sizes.io_bytes * (1 + share)))
        elif sizes.at_max_bytes:
            at_max_bytes = whole_pages(int(sizes.at_max_bytes * (1 + share)))
            self._sizes[profile] = replace(sizes, at_max_bytes=at_max_bytes)

    def seen(self, profile: int, shapes: InputShapes) -> tuple[int, int, int] | None:
        """Returns the block, I/O and live bytes of the last such run, if it needs no more."""
        if self._sizes[profile].spare_bytes:
            return None
        seen = self._seen.get((profile, shapes))
        if seen and seen[1] < self._ample_bytes[profile]:
            return seen[0], self._ample_bytes[profile], seen[2]
        return seen

    def expect(self, profile: int, shapes: InputShapes, least: Need) -> tuple[Need, int]:
        """Returns the sizes to try, and the live bytes of the last such run.

        `least` is from earlier tries. A guess is safe either way: too small, and the run is tried
        again with more.
        """
        block_bytes, io_bytes, live_bytes = self._seen.get((profile, shapes)) or (
            self._guess_bytes(profile, shapes),
            0,
            0,
        )
        if least.block_bytes:
            block_bytes = max(block_bytes, self._grown_bytes(profile, least.block_bytes))
        spare_bytes = max(self._sizes[profile].spare_bytes, int(least.spare_bytes * _GROWTH_FACTOR))
        io_bytes = max(io_bytes, least.io_bytes, self._ample_bytes[profile])
        return Need(block_bytes, io_bytes, spare_bytes), live_bytes

    def extrapolate(self, shapes: InputShapes) -> int:
        """Estimates the block of a trial that is larger than any run so far, or else returns 0.

        Each try that falls short wastes part of a run. The estimate is capped, since it multiplies
        a fixed overhead too.
        """
        near = max(self._sizes, key=lambda each: each.largest_elements)
        if self._are_told or not 0 < near.largest_elements < costs.elements(shapes):
            return 0
        factor = min(costs.elements(shapes) / near.largest_elements, _MAX_EXTRAPOLATION)
        return whole_pages(min(int(near.largest_bytes * factor), _MAX_EXTRAPOLATED_BYTES))

    def record(self, profile: int, shapes: InputShapes, result: RunResult) -> None:
        if result.varying_bytes:
            self._keep_headroom(profile, result)
        if self._last == (last := (profile, shapes, result.need, result.live_bytes)):
            return
        self._last, block_bytes = last, whole_pages(result.need.block_bytes)
        self._raise_marks(profile, result.need.io_bytes, result.need.spare_bytes)
        self._seen[profile, shapes] = block_bytes, result.need.io_bytes, result.live_bytes
        if len(self._seen) > _MAX_REMEMBERED_SHAPES:
            del self._seen[next(iter(self._seen))]
        if block_bytes > (sizes := self._sizes[profile]).largest_bytes:
            elements = costs.elements(shapes)
            self._sizes[profile] = replace(
                sizes, largest_bytes=block_bytes, largest_elements=elements
            )

    def _keep_headroom(self, profile: int, result: RunResult) -> None:
        io_bytes, ample_bytes = result.need.io_bytes, self._ample_bytes[profile]
        own_bytes = io_bytes + max(result.varying_bytes, _LEAST_HEADROOM_BYTES)
        self._small_runs[profile] = (
            self._small_runs[profile] + 1 if 2 * own_bytes < ample_bytes else 0
        )
        if io_bytes > ample_bytes:
            self._ample_bytes[profile] = own_bytes
        elif self._small_runs[profile] >= _RUNS_UNTIL_HALVED:
            self._ample_bytes[profile], self._small_runs[profile] = ample_bytes // 2, 0

    def _raise_marks(self, profile: int, io_bytes: int, spare_bytes: int) -> None:
        sizes = self._sizes[profile]
        if io_bytes > sizes.io_bytes or spare_bytes > sizes.spare_bytes:
            self._sizes[profile] = replace(
                sizes,
                io_bytes=max(sizes.io_bytes, io_bytes),
                spare_bytes=max(sizes.spare_bytes, spare_bytes),
            )

    def _grown_bytes(self, profile: int, least_bytes: int) -> int:
        if self._are_told:
            return whole_pages(least_bytes)
        grown_bytes = whole_pages(int(least_bytes * _GROWTH_FACTOR))
        if (at_max_bytes := self._sizes[profile].at_max_bytes) and least_bytes <= at_max_bytes:
            return min(grown_bytes, at_max_bytes)
        return grown_bytes

    def _guess_bytes(self, profile: int, shapes: InputShapes) -> int:
        """Guesses a block for new shapes, by scaling the largest run's down, and never up.

        Upwards, a fixed overhead would be multiplied too.
        """
        if self._are_told:
            return PAGE_BYTES  # too little costs no run, and too much would grow the pool
        sizes = self._sizes[profile]
        if not sizes.largest_elements:
            return sizes.block_bytes
        share = min(costs.elements(shapes) / sizes.largest_elements, 1)
        return whole_pages(int(sizes.largest_bytes * share))


def least_after(least: Need, spare_bytes: int, shortage: ShortOfMemoryError) -> Need:
    """Returns the least that a run needs, now that it has failed with `spare_bytes` reserved."""
    spare_bytes = spare_bytes + shortage.missing_bytes if shortage.missing_bytes else 0
    if shortage.io_bytes > least.io_bytes:
        # A larger I/O block also holds the temporaries that had overflowed the last one, so they
        # mustn't count twice. Whatever else is missing shows again in the next try.
        least = least._replace(spare_bytes=0)
    return Need(*map(max, least, (shortage.block_bytes, shortage.io_bytes, spare_bytes)))
