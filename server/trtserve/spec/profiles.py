"""Optimization profiles: ranges of input shapes, each with an allocation strategy."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from trtserve.spec.tensors import InputShapes


class Strategy(StrEnum):
    """How a context gets its activation block: TensorRT's ExecutionContextAllocationStrategy."""

    STATIC = "static"
    ON_PROFILE_CHANGE = "on_profile_change"
    USER_MANAGED = "user_managed"


class AxisRange(NamedTuple):
    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.max}"


@dataclass(frozen=True)
class Profile:
    name: str
    strategy: Strategy
    # For each input, a range for each axis. None is open-ended: any size, or any rank.
    # For a shape tensor, a range for each of its values.
    ranges: Mapping[str, tuple[AxisRange | None, ...] | None]
    is_fallback: bool = False  # it runs only what no other admits

    def admits(self, shapes: InputShapes) -> bool:
        for name, shape in shapes:
            if (ranges := self.ranges[name]) is not None and len(ranges) != len(shape):
                return False
        return all(
            bounds is None or bounds.min <= size <= bounds.max
            for bounds, size in self._beside(shapes)
        )

    def is_bounded(self, input_names: Iterable[str]) -> bool:
        ranges = [self.ranges[name] for name in input_names]
        return all(each is not None and None not in each for each in ranges)

    def row_range(self, input_names: Iterable[str], open_max_rows: int) -> range:
        """Returns the sizes that axis 0 may have in all these inputs at once."""
        firsts = [ranges[0] for name in input_names if (ranges := self.ranges[name]) and ranges[0]]
        return range(
            max([1, *(bounds.min for bounds in firsts)]),
            min((bounds.max for bounds in firsts), default=open_max_rows) + 1,
        )

    def distance(self, shapes: InputShapes) -> tuple[bool, int, int]:
        """Ranks the profile for these shapes: the lower, the better.

        A fallback comes last, then a profile with open-ended axes; the rest go by L1 distance from
        `opt`.
        """
        pairs = list(self._beside(shapes))
        return (
            self.is_fallback,
            sum(bounds is None for bounds, _ in pairs),
            sum(abs(bounds.opt - size) for bounds, size in pairs if bounds),
        )

    def describe(self, input_name: str) -> str:
        ranges = self.ranges[input_name]
        if ranges is None:
            return "any shape"
        return f"[{', '.join(str(bounds or 'any') for bounds in ranges)}]"

    def _beside(self, shapes: InputShapes) -> Iterator[tuple[AxisRange | None, int]]:
        for name, shape in shapes:
            yield from zip(self.ranges[name] or [None] * len(shape), shape, strict=True)
