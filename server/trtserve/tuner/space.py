"""The shapes that a model runs, as a few sizes that vary, and what a run of each costs.

These types are stored with `profiles: auto`. A file that no longer reads is only probed again.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from trtserve.spec.profiles import AxisRange
from trtserve.spec.tensors import Shape

Shapes = Mapping[str, Shape]  # of the required inputs, as the model takes them
Place = tuple[str, int]  # an input, and the index of one of its axes
Point = tuple[int, ...]  # a size for each variable

_STEEPEST_GROWTH = 2.0  # attention's, with the length


@dataclass(frozen=True)
class Variable:
    """A size that a caller chooses. Axes that move together share one."""

    name: str
    places: tuple[Place, ...]  # the first has this size, and no other variable is part of it
    usual: int  # a size that has run
    step: int  # from `usual` to the next that runs. 0: only sizes that were seen are known to.
    least: int
    most: int | None  # None: no limit has shown
    is_rows: bool = False

    def allows(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)

    def at_least(self, size: int) -> int:
        """Returns the first size from that one on which runs, or the largest that does."""
        size += (self.usual - size) % (self.step or 1)
        return self._clamped(size)

    def at_most(self, size: int) -> int:
        size -= (size - self.usual) % (self.step or 1)
        return self._clamped(size)

    def describe(self) -> str:
        least = self.at_least(self.least)
        text = f"{least} or more" if self.most is None else f"{least} to {self.most}"
        if self.step == 0:
            return f"{text}, as far as was seen"
        return text + f", in steps of {self.step}" * (self.step > 1)

    def _clamped(self, size: int) -> int:
        return max(size if self.most is None else min(size, self.most), self.least)


@dataclass(frozen=True)
class Space:
    """Each axis is its offset plus the variables that it is part of. A fixed axis has none."""

    offsets: dict[str, Shape]
    variables: tuple[Variable, ...]
    max_row_elements: int | None = None  # where it limits the product of its axes

    @property
    def least(self) -> Point:
        return tuple(each.least for each in self.variables)

    @property
    def usual(self) -> Point:
        return tuple(each.usual for each in self.variables)

    def shapes_at(self, point: Point) -> dict[str, Shape]:
        sizes = {name: list(shape) for name, shape in self.offsets.items()}
        for variable, size in zip(self.variables, point, strict=True):
            for name, axis in variable.places:
                sizes[name][axis] += size
        return {name: tuple(shape) for name, shape in sizes.items()}

    def nearest_point(self, shapes: Shapes) -> Point:
        """Takes each size from its first axis, or from another if the first is broadcast."""

        def size(places: Sequence[Place]) -> int:
            first, *others = (shapes[name][axis] for name, axis in places)
            return max([first, *others]) if first == 1 and not self._has_sums else first

        return tuple(size(each.places) for each in self.variables)

    @cached_property
    def _has_sums(self) -> bool:
        places = [place for each in self.variables for place in each.places]
        return len(set(places)) < len(places) or any(self.offsets[x][i] for x, i in places)

    def point_of(self, shapes: Shapes) -> Point | None:
        """Returns None if a fixed axis differs, or axes that move together do."""
        point = self.nearest_point(shapes)
        return point if self.shapes_at(point) == shapes else None

    def odd_places(self, shapes: Shapes) -> set[Place]:
        """Returns the axes that don't fit in. One that varies may be 1, and so be broadcast."""
        expected = self.shapes_at(self.nearest_point(shapes))
        varying = {place for each in self.variables for place in each.places}
        return {
            (name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if size != expected[name][axis] and not (size == 1 and (name, axis) in varying)
        }

    def allows(self, point: Point) -> bool:
        return all(map(Variable.allows, self.variables, point)) and not self.is_too_wide(point)

    def is_too_wide(self, point: Point) -> bool:
        most = self.max_row_elements
        return most is not None and self.elements_of_row(point) > most

    def rows_of(self, point: Point) -> int:
        return math.prod(size for x, size in zip(self.variables, point, strict=True) if x.is_rows)

    def with_rows(self, point: Point, rows: int) -> Point:
        pairs = zip(self.variables, point, strict=True)
        return tuple(x.at_least(rows) if x.is_rows else size for x, size in pairs)

    def elements_of_row(self, point: Point) -> int:
        pairs = zip(self.variables, point, strict=True)
        return elements(self.shapes_at(tuple(1 if x.is_rows else size for x, size in pairs)))

    def ranges(self, least: Point, usual: Point, most: Point) -> dict[str, tuple[AxisRange, ...]]:
        ends = [self.shapes_at(each) for each in (least, usual, most)]
        return {name: tuple(map(AxisRange, *(x[name] for x in ends))) for name in self.offsets}


@dataclass(frozen=True)
class Costs:
    """Estimates a run's memory from its rows and from the input elements in each."""

    # Elements in a row, and the bytes of a run of one such row. Both rise.
    table: tuple[tuple[int, int], ...]
    fixed_bytes: int = 0  # of those, what further rows don't add to
    scale: float = 1.0  # from the CPU's figures to the device's
    io_bytes_per_element: float = 0.0  # of the inputs. A builder's figure leaves those bytes out.

    @classmethod
    def of(cls, runs: Iterable[tuple[int, int]], fixed_bytes: int = 0) -> Self:
        table: dict[int, int] = {}
        most_bytes = 1
        for count, size_bytes in sorted(runs):
            table[max(count, 1)] = most_bytes = max(most_bytes, size_bytes)
        return cls(tuple(table.items()), min(fixed_bytes, *table.values()))

    def scaled(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)

    def run_bytes(self, space: Space, point: Point) -> int:
        row_bytes = self._row_bytes(space.elements_of_row(point)) - self.fixed_bytes
        return math.ceil((self.fixed_bytes + max(space.rows_of(point), 1) * row_bytes) * self.scale)

    def _row_bytes(self, count: int) -> float:
        table = self.table
        if (index := bisect_left(table, (count, 0))) == 0:
            return table[0][1]
        last, last_bytes = table[index - 1]
        if index < len(table):
            following, following_bytes = table[index]
            return last_bytes + (following_bytes - last_bytes) * (count - last) / (following - last)
        power = 1.0
        if earlier := [each for each in table if 2 * each[0] <= last]:
            slope = math.log(last_bytes / earlier[-1][1]) / math.log(last / earlier[-1][0])
            power = min(max(slope, power), _STEEPEST_GROWTH)
        return float(last_bytes * (count / last) ** power)


def elements(shapes: Shapes) -> int:
    return sum(abs(math.prod(shape)) for shape in shapes.values())


def hull(points: Sequence[Point]) -> Point:
    return tuple(map(max, zip(*points, strict=True)))
