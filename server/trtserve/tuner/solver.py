"""Chooses profiles and their strategies, for all of a device's models together.

`propose` is a pure function of the traffic, the models' limits and the budget. Each profile is a
box from the smallest shapes that its model runs, so no gap lies between two profiles. The scheduler
gives a request the profile whose `opt` is nearest, which keeps small requests out of large blocks.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from operator import gt
from typing import NamedTuple

from trtserve.spec.profiles import Profile, Strategy
from trtserve.tuner.space import Costs, Point, Space, Variable, hull
from trtserve.units import format_size

# Each profile adds a build's time and contexts of its own, so a further one must earn its place.
_MAX_PROFILES = 4
_MAX_PROFILES_TO_FIT = 8  # where one box around unlike shapes would be too large for the budget
_LEAST_SAVING = 0.25
# What a profile counts for besides its traffic: the budget must have room for its largest run.
_WEIGHT_OF_PEAK = 0.05
_COMMON_SHARE = 0.5
_MAX_SHARE_KEPT = 0.25  # of the budget, in the blocks that profiles keep
_OPT_ROWS = 4  # more would draw single requests to other profiles
_OPT_OF_MAX = 2
_NOT_RUN = "the model doesn't run it"


@dataclass(frozen=True)
class Demand:
    """One model, and what is asked of it."""

    space: Space
    costs: Costs
    # Requests by their sizes. One with a count of 0 is covered too, with no headroom.
    traffic: Mapping[Point, int]
    weights_bytes: int  # with all else that it keeps, apart from activation blocks
    context_count: int = 1
    batch_rows: int = 1  # the most that merging requests may make
    is_pinned: bool = False
    why_pooled: str = ""  # if no profile of it may keep a block
    splits_rows: bool = False  # the server runs a request with too many rows in slices


@dataclass(frozen=True)
class Device:
    budget_bytes: int
    stream_count: int
    batch_bytes: int  # a run beyond this size gains little from more rows
    least_saving_bytes: int = 0  # for a mean request, that a further profile must bring
    max_run_bytes: int | None = None
    takes_turns: bool = False  # models that aren't pinned needn't fit at once
    headroom: float = 1.25


class Choice(NamedTuple):
    """One proposed profile."""

    profile: Profile
    most: Point
    run_bytes: int  # estimated, at its largest shapes
    share: float  # of the requests that it would run
    reason: str = ""  # for its strategy


class Proposal(NamedTuple):
    choices: list[Choice]  # none if no shape fits
    left_out: dict[Point, str]  # each with the reason

    @property
    def run_bytes(self) -> int:
        return max((each.run_bytes for each in self.choices), default=0)

    @property
    def kept_bytes(self) -> int:
        """The blocks that one context of each profile keeps."""
        return sum(x.run_bytes for x in self.choices if x.profile.strategy != Strategy.USER_MANAGED)


def propose(demands: Sequence[Demand], device: Device) -> list[Proposal]:
    """Covers each model's traffic as far as the budget allows, and then spends what is left."""
    kept = [each.weights_bytes for each in demands]
    proposals = []
    for index, demand in enumerate(demands):
        room_bytes = device.budget_bytes - _kept_beside(index, demands, kept, device)
        room_bytes = min(room_bytes, device.max_run_bytes or room_bytes)
        proposals.append(_Cover(demand, device, room_bytes).proposal())
    return _with_strategies(demands, proposals, device, sum(kept))


def shares(
    profiles: Sequence[Profile],
    space: Space,
    traffic: Mapping[Point, int],
    *,
    splits_rows: bool = False,
) -> list[float]:
    """Returns the share of the requests that the scheduler would give each profile."""
    counts: Counter[int | None] = Counter()
    for point, count in traffic.items():
        counts[choose(profiles, space, point, splits_rows=splits_rows)] += count
    return [counts[index] / (counts.total() or 1) for index in range(len(profiles))]


def choose(
    profiles: Sequence[Profile], space: Space, point: Point, *, splits_rows: bool = False
) -> int | None:
    """Returns the profile that would run a request, or its slices."""
    shapes = tuple(space.shapes_at(point).items())
    admitting = (index for index, each in enumerate(profiles) if each.admits(shapes))
    best = min(admitting, key=lambda index: profiles[index].distance(shapes), default=None)
    fewer = space.with_rows(point, space.rows_of(point) // 2)
    if best is None and splits_rows and space.rows_of(fewer) < space.rows_of(point):
        return choose(profiles, space, fewer, splits_rows=True)
    return best


def _kept_beside(index: int, demands: Sequence[Demand], kept: list[int], device: Device) -> int:
    """Returns the most that is loaded while a run of that model must fit."""
    if not device.takes_turns:
        return sum(kept)
    pinned = sum(size for size, each in zip(kept, demands, strict=True) if each.is_pinned)
    others = (size for size, each in zip(kept, demands, strict=True) if not each.is_pinned)
    return pinned + (max(others, default=0) if demands[index].is_pinned else kept[index])


class _Cover:
    """Cuts one model's traffic into boxes whose runs fit the room, all of them pooled."""

    def __init__(self, demand: Demand, device: Device, room_bytes: int) -> None:
        self._demand = demand
        self._space = demand.space
        self._total = sum(demand.traffic.values()) or 1
        self._device = device
        self._room_bytes = room_bytes
        self._cost = cache(self._work_out_cost)
        self._traffic: Counter[Point] = Counter()
        for point, count in demand.traffic.items():
            self._traffic[self._sliced(point) if demand.splits_rows else point] += count

    def proposal(self) -> Proposal:
        points, left_out = [], {}
        for point in sorted(self._traffic):
            if not self._space.allows(point):
                left_out[point] = _NOT_RUN
            elif self._bytes_for([point]) > self._room_bytes:
                left_out[point] = self._too_large(point)
            else:
                points.append(point)
        boxes = [self._trimmed(each, left_out) for each in self._clusters(points)]
        boxes.sort(key=lambda each: (-self._share(each), self._bytes_for(each)))
        # Headroom can make two boxes alike. The busier one comes first, and stays.
        choices = list({each.most: each for each in map(self._choice, boxes[::-1])}.values())[::-1]
        found = shares([each.profile for each in choices], self._space, self._traffic)
        choices = [each._replace(share=x) for each, x in zip(choices, found, strict=True)]
        return Proposal(sorted(choices, key=lambda each: -each.share), left_out)

    def _work_out_cost(self, point: Point) -> int:
        """A corner at which the model fails counts as too large, so that its box is cut."""
        size_bytes = self._demand.costs.run_bytes(self._space, point)
        return size_bytes + max(self._room_bytes, 0) * self._space.is_too_wide(point)

    def _sliced(self, point: Point) -> Point:
        """Returns the largest slice of a request that leaves room for a run on each stream."""
        rows = self._space.rows_of(point)
        if self._space.allows(point) and self._bytes_for([point]) > self._room_bytes:
            most_bytes = self._room_bytes // self._device.stream_count
            while rows > 1 and self._bytes_for([point]) > most_bytes:
                point = self._space.with_rows(point, rows := rows // 2)
        return point

    def _too_large(self, point: Point) -> str:
        needed, room = format_size(self._bytes_for([point])), format_size(max(self._room_bytes, 0))
        return f"its run needs about {needed}, and the budget leaves {room}"

    def _share(self, points: Sequence[Point]) -> float:
        return sum(self._traffic[each] for each in points) / self._total

    def _corner(self, point: Point) -> Point:
        corner = tuple(map(Variable.at_least, self._space.variables, point))
        return point if self._space.is_too_wide(corner) else corner

    def _bytes_for(self, points: Sequence[Point]) -> int:
        return self._cost(self._corner(hull(points)))

    def _score(self, points: Sequence[Point]) -> float:
        return (self._share(points) + _WEIGHT_OF_PEAK) * self._bytes_for(points)

    def _clusters(self, points: list[Point]) -> list[list[Point]]:
        """Cuts again and again, each time where that saves the most memory for a mean request."""
        boxes = [points] if points else []
        while len(boxes) < _MAX_PROFILES_TO_FIT:
            too_large = [each for each in boxes if self._bytes_for(each) > self._room_bytes]
            cuts = [(box, *self._best_cut(box)) for box in too_large or boxes if len(box) > 1]
            if not cuts:
                break
            box, saving, parts = max(cuts, key=lambda each: each[1])
            least = max(
                _LEAST_SAVING * sum(map(self._score, boxes)), self._device.least_saving_bytes
            )
            if not too_large and (saving < least or len(boxes) >= _MAX_PROFILES):
                break
            boxes = [*(each for each in boxes if each is not box), *parts]
        return boxes

    def _best_cut(self, points: list[Point]) -> tuple[float, tuple[list[Point], list[Point]]]:
        best = math.inf, (points[:1], points[1:])
        orders = [sorted(points, key=lambda x: (x[axis], x)) for axis in range(len(points[0]))]
        for order in (*orders, sorted(points, key=self._cost)):
            below, above = list(self._scores(order)), list(self._scores(order[::-1]))[::-1]
            score, at = min((below[at - 1] + above[at], at) for at in range(1, len(order)))
            if score < best[0]:
                best = score, (order[:at], order[at:])
        return self._score(points) - best[0], best[1]

    def _scores(self, order: list[Point]) -> Iterator[float]:
        """Yields the score of the first point, of the first two, and so on."""
        corners = accumulate(map(self._corner, order), lambda a, b: hull([a, b]))
        counts = accumulate(self._traffic[each] for each in order)
        for corner, count in zip(corners, counts, strict=True):
            yield (count / self._total + _WEIGHT_OF_PEAK) * self._cost(corner)

    def _trimmed(self, points: list[Point], left_out: dict[Point, str]) -> list[Point]:
        """Drops a box's rarest shapes, if it is still too large once no profile is left to add."""
        kept: list[Point] = []
        if self._bytes_for(points) <= self._room_bytes:
            return points
        for point in sorted(points, key=lambda each: -self._traffic[each]):
            if self._bytes_for([*kept, point]) <= self._room_bytes:
                kept.append(point)
            else:
                left_out[point] = "in this budget it would need yet another profile"
        return kept

    def _choice(self, points: list[Point]) -> Choice:
        space, most = self._space, self._with_batches(self._with_headroom(points), points)
        usual = self._median(points)
        if not self._share(points):  # its corner is all that is known, and most requests are less
            usual = self._corner(tuple(size // _OPT_OF_MAX for size in usual))
        usual = tuple(map(min, hull([usual, space.with_rows(usual, _OPT_ROWS)]), most))
        profile = Profile("", Strategy.USER_MANAGED, space.ranges(space.least, usual, most))
        return Choice(profile, most, self._cost(most), 0.0)

    def _median(self, points: list[Point]) -> Point:
        order = sorted(points, key=lambda each: (self._cost(each), each))
        counts = list(accumulate(self._traffic[each] for each in order))
        return self._corner(
            next(x for x, n in zip(order, counts, strict=True) if 2 * n >= counts[-1])
        )

    def _with_headroom(self, points: list[Point]) -> Point:
        bare, variables = self._corner(hull(points)), self._space.variables
        if not (seen := [each for each in points if self._traffic[each]]):
            return bare
        for factor in (self._device.headroom, math.sqrt(self._device.headroom)):
            grown = tuple(map(partial(_grown, factor), variables, hull(seen)))
            if self._cost(most := hull([bare, grown])) <= self._room_bytes:
                return most
        return bare

    def _with_batches(self, most: Point, points: list[Point]) -> Point:
        """Adds rows for merged requests. A rare profile gets few: its requests seldom meet."""
        device, space = self._device, self._space
        most_bytes = min(device.batch_bytes, self._room_bytes // device.stream_count)
        wanted = self._demand.batch_rows
        if any(self._traffic.values()):
            wanted = min(_power_of_two(math.ceil(wanted * self._share(points))), wanted)
        else:  # most requests will be far smaller than its corner, and want company
            few = hull([most, space.with_rows(most, min(_OPT_ROWS, wanted))])
            most_bytes = max(most_bytes, min(self._cost(few), self._room_bytes))
        while wanted > space.rows_of(most):
            if self._cost(wider := hull([most, space.with_rows(most, wanted)])) <= most_bytes:
                return wider
            wanted //= 2
        return most


def _grown(factor: float, variable: Variable, size: int) -> int:
    """Adds headroom to a size, and rounds it up to a number that reads well."""
    if not variable.step:
        return size
    if variable.is_rows:
        return variable.at_least(_power_of_two(size))
    size = math.ceil(size * factor)
    unit = 1 << max(size.bit_length() - 4, 0)
    return variable.at_least(-(-size // unit) * unit)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _with_strategies(
    demands: Sequence[Demand], proposals: list[Proposal], device: Device, kept_bytes: int
) -> list[Proposal]:
    """Lets each model's common profile keep a block, the most requests for a byte first.

    Only memory that is spare with every stream at its largest is spent so. Then no run waits, and
    no model is evicted, for the sake of a block that stands idle.
    """
    runs_bytes = device.stream_count * max((each.run_bytes for each in proposals), default=0)
    spare_bytes = device.budget_bytes - kept_bytes - runs_bytes
    spare_bytes = min(spare_bytes, int(device.budget_bytes * _MAX_SHARE_KEPT))

    def worth(index: int) -> float:
        choices, requests = proposals[index].choices, sum(demands[index].traffic.values())
        return requests * choices[0].share / choices[0].run_bytes if choices else 0

    done = list(proposals)
    for index in sorted(range(len(demands)), key=lambda each: -worth(each)):
        demand, choices = demands[index], []
        for choice, name in zip(
            done[index].choices, _names(done[index].choices, demand.space), strict=True
        ):
            strategy, reason = _strategy(demand, choice, done[index], spare_bytes)
            if strategy is not Strategy.USER_MANAGED:
                spare_bytes -= demand.context_count * choice.run_bytes
            profile = replace(choice.profile, name=name, strategy=strategy)
            choices.append(choice._replace(profile=profile, reason=reason))
        done[index] = done[index]._replace(choices=choices)
    return done


def _strategy(
    demand: Demand, choice: Choice, proposal: Proposal, spare_bytes: int
) -> tuple[Strategy, str]:
    pooled, share = Strategy.USER_MANAGED, f"{choice.share:.0%} of the requests"
    borrows = "each run borrows what it needs from the pool"
    if demand.why_pooled or not any(demand.traffic.values()):
        return pooled, f"{demand.why_pooled or 'no traffic says what is common'}, so {borrows}"
    if choice is not proposal.choices[0] or choice.share < _COMMON_SHARE:
        return (
            pooled,
            f"it gets {share if choice.share else 'none of these requests'}, so {borrows}",
        )
    if demand.context_count * choice.run_bytes > spare_bytes:
        return pooled, f"it gets {share}, but the budget can't spare it a block, so {borrows}"
    if choice.run_bytes == proposal.run_bytes:
        return Strategy.STATIC, f"it gets {share}, so its block stays ready"
    return Strategy.ON_PROFILE_CHANGE, (
        f"it gets {share}, so its block stays ready. Nothing else uses its contexts, so they never "
        "switch. A static block would be sized for the largest profile"
    )


def _names(choices: Sequence[Choice], space: Space) -> list[str]:
    if len(choices) <= 1:
        return ["all"] * len(choices)
    first, *others = ((space.elements_of_row(each.most), each.run_bytes) for each in choices)
    words = ["common", *("large" if any(map(gt, sizes, first)) else "small" for sizes in others)]
    return [
        f"{word}{words[: index + 1].count(word)}" if words.count(word) > 1 else word
        for index, word in enumerate(words)
    ]
