"""Finds out which shapes a model runs, by trying some. It is given the function that runs one.

A file says that an axis is dynamic, and not that it must be 3, a multiple of 32, under 513, or
equal to another input's.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, permutations
from typing import NamedTuple

from trtserve.spec.tensors import Shape
from trtserve.tuner.space import Costs, Place, Point, Shapes, Space, Variable, elements

_GUESSES = (32, 64, 224, 256, 512, 1024, 4096, 48, 8, 1)
# A known shape's sizes above the first number give way to the second, for quicker runs.
_STAND_INS = ((4, 64), (64, 64), (1024, 1024))
_MAX_GUESSES = 200
_MAX_GUESSED_ELEMENTS = 1 << 22
_NUMBER = re.compile(r"(?<=[\s{,\[(:])[1-9]\d{0,5}\b")  # in a message, and not in a node's name
_HINT_COUNT = 6
_STEPS = (1, 2, 3, 4, 5, 7, 8, 14, 16, 28, 32, 64, 128)  # and any that divides the size
# Spread out, since a model that needs multiples of 32 often takes the few sizes under each too.
_MULTIPLES = (1, 2, 3, 5, 9)
_MAX_PAIRED_GROUPS = 8
_LADDER_BYTES = 128 << 20
_LADDER_SIZE = 1 << 20
_LADDER_ROWS = 64
_MAX_DOUBTS_TRIED = 24
_GUESSED_BYTES_PER_ELEMENT = 256  # for a model that can't be run here. A build corrects it.

Group = tuple[Place, ...]  # axes that are taken to be equal


class Outcome(NamedTuple):
    """How a run ended. With no size and no failure, it was too large or too slow to tell."""

    size_bytes: int = 0
    failure: str = ""
    io_bytes: int = 0  # of those, its inputs and outputs


Run = Callable[[Shapes], Outcome]


@dataclass(frozen=True)
class Template:
    """What a model's file and config say of its required inputs."""

    sizes: dict[str, tuple[int | None, ...]]  # None: dynamic
    names: dict[Place, str]
    rows: Group  # the axes that count the rows of a batch
    max_rows: int | None = None

    def fits(self, shapes: Shapes) -> bool:
        return shapes.keys() == self.sizes.keys() and all(
            len(shapes[name]) == len(own)
            and all(a in (None, b) for a, b in zip(own, shapes[name], strict=True))
            for name, own in self.sizes.items()
        )

    @property
    def open_places(self) -> list[Place]:
        return [
            (x, i) for x, own in self.sizes.items() for i, size in enumerate(own) if size is None
        ]


@dataclass(frozen=True)
class Survey:
    space: Space
    costs: Costs
    failures: tuple[tuple[dict[str, Shape], str], ...] = ()  # of the shapes that were in doubt
    why_unprobed: str = ""  # then its limits are those of the traffic, and its costs are a guess


class Refusal(NamedTuple):
    """Shapes that a profile admits, and on which the model fails."""

    shapes: dict[str, Shape]
    failure: str
    nearest: list[dict[str, Shape]]  # that run


class NothingRunsError(Exception):
    """No shape that was tried runs. The message is the model's."""


def survey_of_traffic(template: Template, answered: Sequence[Shapes], reason: str) -> Survey:
    """Returns what the answered shapes alone show, for a model that can't be run here."""
    space = Search(template, lambda _: Outcome(), answered).space_of([], answered[0])
    return Survey(space, Costs.of([(1, _GUESSED_BYTES_PER_ELEMENT)]), (), reason)


class Search:
    """One search of one model. `known` are shapes that it has answered."""

    def __init__(self, template: Template, run: Run, known: Sequence[Shapes] = ()) -> None:
        self._template = template
        self._run = run
        self._known = list(known)
        self._outcomes: dict[tuple[Shape, ...], Outcome] = {}
        self._base: Shapes = {}

    def survey(
        self, doubtful: Sequence[Shapes] = (), real: Sequence[tuple[Shapes, int]] = ()
    ) -> Survey:
        """Finds the limits and the costs. `real` are runs of samples, with their bytes.

        Raises NothingRunsError.
        """
        self._base = self.find_base(doubtful)
        variables = self._variables([*self._known, *doubtful])
        space, failures = self.space_of(variables, self._base), []
        doubts = [each for each in doubtful if not _is_sure(space, each)]
        # The largest matter most, but a flood of them must not hide the rest.
        stride = -(-len(doubts) // _MAX_DOUBTS_TRIED)
        doubts.sort(key=elements, reverse=True)
        for shapes in (*doubts[:: stride or 1], *doubts[-1:]):
            if (outcome := self._try(few := self._with_few_rows(shapes))).size_bytes:
                self._known.append(few)
            elif outcome.failure:
                failures.append((dict(shapes), outcome.failure))
        space = self.space_of(variables, self._base)
        return Survey(space, self._costs(space, real), tuple(failures))

    def find_base(self, doubtful: Sequence[Shapes] = ()) -> Shapes:
        """Returns small shapes that run, or raises NothingRunsError.

        A failure's message often holds the size that was expected, so its numbers are tried too.
        """
        queue, last_resorts = deque(self._seeds(doubtful)), deque[Shapes]()
        given, kinds, failure = [*self._known, *doubtful], set(), ""
        while (queue or last_resorts) and len(self._outcomes) < 2 * _MAX_GUESSES:
            is_last_resort = last_resorts and (not queue or len(self._outcomes) >= _MAX_GUESSES)
            shapes = (last_resorts if is_last_resort else queue).popleft()
            is_large = self._template.open_places and elements(shapes) > _MAX_GUESSED_ELEMENTS
            if is_large and shapes not in given:
                continue
            if self._may_broadcast(shapes) and not is_last_resort:
                last_resorts.append(shapes)
                continue
            if (outcome := self._try(shapes)).size_bytes:
                return shapes
            failure = failure or outcome.failure
            if (kind := _NUMBER.sub("", outcome.failure)) not in kinds:
                kinds.add(kind)
                queue.extend(self._hinted(shapes, outcome.failure))
        raise NothingRunsError(failure or "its smallest run is too large or too slow for the CPU")

    def space_of(self, found: Sequence[Variable], base: Shapes) -> Space:
        """Returns the space of these variables, widened until it holds every known shape."""
        variables = list(found)
        while odd := self._odd_places(space := _space(variables, base)):
            broken = [x for x in variables if odd.intersection(x.places)]
            odd.update(place for each in broken for place in each.places)
            variables = [each for each in variables if each not in broken]
            for group in self._groups():
                if own := tuple(place for place in group if place in odd):
                    size = _size(base, own[0])
                    variables.append(self._variable(own, size, 0, size, size))
        points = [space.nearest_point(each) for each in self._known]
        widened = (_widened(x, [each[i] for each in points]) for i, x in enumerate(space.variables))
        return replace(space, variables=tuple(widened))

    def _odd_places(self, space: Space) -> set[Place]:
        return {place for shapes in self._known for place in space.odd_places(shapes)}

    def _try(self, shapes: Shapes) -> Outcome:
        if (key := tuple(shapes[name] for name in self._template.sizes)) not in self._outcomes:
            self._outcomes[key] = self._run(shapes)
        return self._outcomes[key]

    def _groups(self) -> list[Group]:
        """Groups the dynamic axes by name, apart from those that have been seen to differ."""
        groups: dict[object, list[Place]] = {}
        for place in self._template.open_places:
            name = () if place in self._template.rows else self._template.names.get(place, place)
            groups.setdefault(name, []).append(place)
        parts: dict[object, list[Place]] = {}
        for key, places in groups.items():
            telling = [x for x in self._known if all(_size(x, each) != 1 for each in places)]
            for place in places:  # a size of 1 may only be broadcast
                parts.setdefault((key, *(_size(x, place) for x in telling)), []).append(place)
        return list(map(tuple, parts.values()))

    def _with_few_rows(self, shapes: Shapes) -> Shapes:
        rows = self._template.rows
        if len({_size(shapes, each) for each in rows}) != 1:
            return shapes
        return _resized(shapes, rows, _size(self._base, rows[0]) if self._base else 1)

    def _seeds(self, doubtful: Sequence[Shapes]) -> Iterator[Shapes]:
        template = self._template
        given = [
            min(each, key=lambda shapes: (self._may_broadcast(shapes), elements(shapes)))
            for each in (self._known, doubtful)
            if each
        ]
        for shapes in given:
            # A round size first, since the steps are counted from the one that runs.
            for least, size in _STAND_INS:
                large = [x for x in template.open_places if _size(shapes, x) > least]
                yield self._with_few_rows(_resized(shapes, large, size))
        for size in _GUESSES:
            shapes = {
                x: tuple(size if n is None else n for n in own) for x, own in template.sizes.items()
            }
            channels = filter(self._may_be_channels, template.open_places)
            yield _resized(_resized(shapes, list(channels), 3), template.rows, 1)
            yield _resized(shapes, template.rows, 1)
        for shapes in given:
            yield from (self._with_few_rows(shapes), shapes)

    def _may_broadcast(self, shapes: Shapes) -> bool:
        """An axis of 1 may run only because it is stretched, and an empty one does no work."""
        ones = (x for x in self._template.open_places if _size(shapes, x) <= 1)
        return any(x not in self._template.rows and not self._may_be_channels(x) for x in ones)

    def _may_be_channels(self, place: Place) -> bool:
        if name := self._template.names.get(place):
            return "chan" in name.lower() or name.lower() == "c"
        sizes = self._template.sizes[place[0]]
        return place[1] == 1 and len(sizes) == 4 and sizes[3] not in (1, 3)

    def _hinted(self, shapes: Shapes, failure: str) -> Iterator[Shapes]:
        numbers = map(int, _NUMBER.findall(failure)[-_HINT_COUNT:])
        hints = list(dict.fromkeys(numbers))
        for group in self._groups():
            own = _size(shapes, group[0])
            scaled = (own * b // a for a, b in permutations(hints[-2:], 2) if own * b % a == 0)
            yield from (_resized(shapes, group, size) for size in chain(hints, scaled))

    def _variables(self, asked: Sequence[Shapes]) -> list[Variable]:
        """Finds the groups that can change, alone or only together with others."""
        steps = {group: self._step(group) for group in self._groups()}
        moving = {group: step for group, step in steps.items() if step}
        stuck = [group for group, step in steps.items() if not step]
        for group in stuck:
            if any(group[0] in places for places in moving):
                continue
            for partners in self._partners(group, stuck):
                if step := self._step(places := group + tuple(chain(*partners))):
                    moving[places] = step
                    break
        variables = []
        for places, step in moving.items():
            shared = {place for other in moving if other != places for place in other}
            places = tuple(sorted(places, key=shared.__contains__))
            reach = max((_size(each, places[0]) for each in asked), default=0)
            variables.append(self._with_limits(places, step, 2 * reach))
        return variables

    def _partners(self, group: Group, stuck: list[Group]) -> Iterator[list[Group]]:
        def from_end(each: Group) -> int:
            return len(self._base[each[0][0]]) - each[0][1]

        others = [each for each in stuck if each != group]
        equal = [x for x in others if _size(self._base, x[0]) == _size(self._base, group[0])]
        yield from filter(None, ([x for x in equal if from_end(x) == from_end(group)], equal))
        if len(stuck) <= _MAX_PAIRED_GROUPS:  # as a mask is as long as the past and the new tokens
            yield from ([each] for each in others)

    def _moved(self, places: Group, change: int) -> Outcome:
        shapes = self._base
        for place in places:
            if (size := _size(shapes, place) + change) < 1:
                return Outcome(failure="it would be empty")
            shapes = _resized(shapes, [place], size)
        return self._try(shapes)

    def _step(self, places: Group) -> int:
        """Returns the smallest step by which these axes can change, or 0."""
        size = _size(self._base, places[0])
        is_rows = places[0] in self._template.rows
        steps = {*_STEPS, size, *(x for x in range(1, _STEPS[-1]) if size % x == 0)}
        for step in sorted({1, size} if is_rows else steps):
            up = [step * each for each in _MULTIPLES[: 2 if is_rows else None]]
            down = [-each for each in up if each < size]
            for changes in (up, down) if len(down) >= 3 else (up,):
                if all(self._moved(places, each).size_bytes for each in changes):
                    return step
        return 0

    def _with_limits(self, places: Group, step: int, reach: int) -> Variable:
        """Finds the least size, and the largest if there is one within `reach` or a modest run."""
        size = _size(self._base, places[0])
        least = size + step * self._edge(places, step, 0, -((size - 1) // step) - 1)
        is_rows, good = places[0] in self._template.rows, 0
        limit = self._template.max_rows if is_rows else None
        while True:
            further = max((size + 2 * good * step) // step, good + 1)
            outcome, reached = self._moved(places, further * step), size + further * step
            if outcome.failure:
                most = size + step * self._edge(places, step, good, further)
                return self._variable(places, size, step, least, min(most, limit or most))
            is_large = outcome.size_bytes >= _LADDER_BYTES or reached >= _LADDER_SIZE
            if is_rows:  # a model that takes many rows seldom has a limit
                is_enough = is_large or reached >= (limit or _LADDER_ROWS)
            else:
                is_enough = is_large and reached >= reach
            if is_enough or not outcome.size_bytes:
                return self._variable(places, size, step, least, limit)
            good = further

    def _edge(self, places: Group, step: int, good: int, bad: int) -> int:
        """Returns the last count of steps that runs, on the way from `good` to `bad`.

        The edge is mostly right beside a round number, or at the smallest size, so that is first.
        """
        middle = good + 1 if bad > good else bad + 1
        while abs(bad - good) > 1:
            if self._moved(places, middle * step).size_bytes:
                good = middle
            else:
                bad = middle
            middle = (good + bad) // 2
        return good

    def _variable(
        self, places: Group, size: int, step: int, least: int, most: int | None
    ) -> Variable:
        is_rows = places[0] in self._template.rows
        names = self._template.names
        name = names.get(places[0])
        if not name or any(own == name and place not in places for place, own in names.items()):
            name = "{}[{}]".format(*places[0])
        return Variable(name, places, size, step, least, most, is_rows)

    def _costs(self, space: Space, real: Sequence[tuple[Shapes, int]]) -> Costs:
        tried = [
            (dict(zip(self._template.sizes, key, strict=True)), outcome.size_bytes)
            for key, outcome in self._outcomes.items()
        ]
        runs = {
            point: n
            for shapes, n in (*tried, *real)
            if n and (point := space.point_of(shapes)) is not None
        }
        runs = runs or {space.usual: self._try(self._base).size_bytes}
        fixed_bytes = 0
        one, two = (runs.get(space.with_rows(space.usual, rows)) for rows in (1, 2))
        if one and two and two > one:
            fixed_bytes = max(2 * one - two, 0)

        def of_one_row(point: Point, size_bytes: int) -> int:
            return fixed_bytes + max(size_bytes - fixed_bytes, 0) // max(space.rows_of(point), 1)

        table = [(space.elements_of_row(x), of_one_row(x, n)) for x, n in runs.items()]
        key, largest = max(self._outcomes.items(), key=lambda item: item[1].size_bytes)
        io_ratio = largest.io_bytes / max(sum(map(math.prod, key)), 1)
        return replace(Costs.of(table, fixed_bytes), io_bytes_per_element=io_ratio)


def _is_sure(space: Space, shapes: Shapes) -> bool:
    """Says whether the limits alone show that these shapes run."""
    point = space.point_of(shapes)
    return point is not None and point == tuple(map(Variable.at_least, space.variables, point))


def _space(variables: Sequence[Variable], base: Shapes) -> Space:
    offsets = base
    for each in variables:
        for place in each.places:
            offsets = _resized(offsets, [place], _size(offsets, place) - each.usual)
    return Space(dict(offsets), tuple(variables))


def _widened(variable: Variable, sizes: Sequence[int]) -> Variable:
    most = None if variable.most is None else max([variable.most, *sizes])
    return replace(variable, least=min([variable.least, *sizes]), most=most)


def _size(shapes: Shapes, place: Place) -> int:
    return shapes[place[0]][place[1]]


def _resized(shapes: Shapes, places: Sequence[Place], size: int) -> Shapes:
    sizes = {name: list(shape) for name, shape in shapes.items()}
    for name, axis in places:
        sizes[name][axis] = size
    return {name: tuple(shape) for name, shape in sizes.items()}
