"""What a model's runs cost in time: a part for the run itself, and a part for each row."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from trtserve.spec.tensors import InputShapes

# About what the scheduler spends on a run, which no trial includes.
_SCHEDULING_NS = 100_000
# Rows join a run until its fixed part is this share of it. More would save little, keep every
# caller waiting for the last row, and leave other streams idle.
_LEAST_FIXED_SHARE = 0.05
_SHORT_RUN_NS = 5_000_000  # up to here they join anyway: a stream can wait this long for the GIL


class Timing(NamedTuple):
    """What a run costs for rows of one size, as measured at load on one profile."""

    row_elements: int  # in one row of all inputs
    fixed_ns: int
    row_ns: int


class RunCost(NamedTuple):
    fixed_ns: float
    row_ns: float

    @property
    def paying_rows(self) -> int:
        """The most rows that it pays to gather into one run."""
        rows_ns = max(self.fixed_ns * (1 / _LEAST_FIXED_SHARE - 1), _SHORT_RUN_NS)
        return math.ceil(rows_ns / max(self.row_ns, 1))


def elements(shapes: InputShapes) -> int:
    return sum(abs(math.prod(shape)) for _, shape in shapes)


def row_elements(shapes: InputShapes) -> int:
    return sum(math.prod(shape[1:]) for _, shape in shapes)


def estimate(
    timings: Sequence[Sequence[Timing]], profile: int, shapes: InputShapes
) -> RunCost | None:
    """Estimates what a run costs: along a line between the nearest timings, or else in proportion.

    A profile with no timings of its own borrows the others'. Returns None if there are none at all.
    """
    if not (known := sorted(timings[profile] or chain(*timings)) if timings else []):
        return None
    count = row_elements(shapes)
    index = bisect_left(known, count, key=lambda each: each.row_elements)
    if index in (0, len(known)):
        near = known[min(index, len(known) - 1)]
        scale = count / max(near.row_elements, 1)
        return RunCost(near.fixed_ns + _SCHEDULING_NS, near.row_ns * scale)
    low, high = known[index - 1], known[index]
    share = (count - low.row_elements) / (high.row_elements - low.row_elements)
    return RunCost(
        low.fixed_ns + share * (high.fixed_ns - low.fixed_ns) + _SCHEDULING_NS,
        low.row_ns + share * (high.row_ns - low.row_ns),
    )
