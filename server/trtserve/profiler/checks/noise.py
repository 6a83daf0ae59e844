"""Tells an engine's rounding noise from a real change in an answer.

Tensor cores keep 11 bits of each operand, and kernels differ by profile and shape, so one request
gets slightly different answers at different shapes. Three rules allow for that and no more:

- Runs of equal shapes use the same kernels, so they must agree exactly, or as well as a run agrees
  with its own repeat. That is what shows whether other rows' values, or the padding's, get in.
- Runs of different shapes may differ by a few times the noise, which is measured between
  neighbouring shapes. Noise is as large over one step as over many, and a real effect adds up.
- Nothing above a fixed ceiling counts as noise, so a fault can't excuse itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, product
from typing import Protocol, Self

import numpy as np

from trtserve.profiler.checks import equivalence
from trtserve.profiler.checks.equivalence import ChangesAnswersError, InconclusiveError
from trtserve.spec.tensors import Array, Tensors

Pair = tuple[Tensors, Tensors]

# These are distances, as `Noise.distance` gives them.
_CEILING = 2e-2
# A few roundings to 11 bits. It needs no measuring once the shape is shown to be the only cause,
# and often can't be measured: a profile may use one set of kernels, and overlap with no other.
_FLOOR = 3e-3
_MARGIN = 4  # times the measured noise
_WORST_FACTOR = 10  # how far above the mean the noise of a single value goes
_LEAST_NORMAL_HALF = 2.0**-14  # below it FP16 rounds in fixed steps, as a saturated sigmoid does

_REPEAT_COUNT = 4
_NEAR_STEP_COUNT = 6
# Near-ties are rare, and lie in other places for other inputs.
_CENSUS_SIZE = 16
_MAX_FLIP_SHARE = 1 / 8
_MAX_FLIP_SHARE_IN_ONE_PLACE = 1 / 4


class Reshaping(Protocol):
    """One request, run at its own shape and at a larger one."""

    def answers(self) -> Pair:
        """Returns its answers at its own shape, and at the larger."""

    def is_sealed(self) -> bool:
        """Tells whether the values that fill the larger shape are shown not to affect it."""

    def steps(self) -> Iterator[Pair]:
        """Yields its answers at neighbouring shapes, between which only noise should differ."""

    def remixed(self, seed: int) -> Self:
        """Returns the same pair of runs, for another request of this shape."""


class Noise:
    """Compares the answers of one trial. It makes further runs only where two answers differ."""

    def __init__(self, least_tolerance: float, *, has_tensor_cores: bool) -> None:
        self.has_tensor_cores = has_tensor_cores  # without them, nothing is excused
        self._least_tolerance = least_tolerance
        self._typical: dict[str, float] = {}
        self._measured: defaultdict[str, float] = defaultdict(float)  # between shapes, by output
        self._jitter: defaultdict[str, float] = defaultdict(float)  # between repeats, likewise
        self._largest_excused = 0.0
        self._has_excused_flips = False

    @property
    def remark(self) -> str:
        """A phrase to follow a verdict, which says what was put down to noise."""
        parts = [f"rounding noise of {self._largest_excused:.1e}"] if self._largest_excused else []
        if self._has_excused_flips:
            parts.append("near-ties")
        return f", apart from {' and '.join(parts)}" if parts else ""

    def set_scale(self, answers: Sequence[Tensors]) -> None:
        """Takes each output's typical size from several answers, since one may be near zero."""
        for name, array in answers[0].items() if self.has_tensor_cores else ():
            if equivalence.is_float(array):
                values = [each[name].ravel() for each in answers if name in each]
                self._typical[name] = equivalence.typical_size(np.concatenate(values))

    def distance(self, name: str, one: Array, other: Array) -> float:
        """Returns the RMS of the differences, each relative to its value plus a typical one.

        A change in a few values counts too: it is at least a tenth of the worst.
        """
        if one.shape != other.shape:
            return math.inf
        one, other = one.astype(np.float64), other.astype(np.float64)
        finite = np.isfinite(one) & np.isfinite(other)
        if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
            return math.inf
        one, other = one[finite], other[finite]
        if np.array_equal(one, other):
            return 0.0
        typical = max(equivalence.typical_size(one), self._typical.get(name, 0), _LEAST_NORMAL_HALF)
        shares = np.abs(other - one) / (np.abs(one) + typical)
        return max(math.sqrt(np.square(shares).mean()), float(shares.max()) / _WORST_FACTOR)

    def require_repeatable(self, answer: Tensors, run: Callable[[], Tensors]) -> None:
        """Requires a run to repeat its answer: exactly, or within the noise of atomic additions."""
        when, again = "between two equal runs", run()
        if (name := equivalence.difference(answer, again, None)) is None:
            return
        if not self.has_tensor_cores:
            raise ChangesAnswersError.of_output(name, when)
        for other in (again, *(run() for _ in range(_REPEAT_COUNT))):
            for name in answer | other:
                if not _have_one_shape(name, [answer, other]):
                    raise ChangesAnswersError.of_output(name, when)
                if equivalence.is_float(answer[name]):
                    jitter = self.distance(name, answer[name], other[name])
                    self._jitter[name] = max(self._jitter[name], jitter)
                    self._largest_excused = max(self._largest_excused, jitter)
                    is_noise = jitter <= self._ceiling(answer[name])
                else:
                    flips = answer[name] != other[name]
                    is_noise = flips.sum() <= _MAX_FLIP_SHARE * flips.size
                if not is_noise:
                    raise ChangesAnswersError.of_output(name, when)

    def require_equal(self, pair: Pair, again: Callable[[], Pair], when: str) -> None:
        if (name := self.inequality(pair, again)) is not None:
            raise ChangesAnswersError.of_output(name, when)

    def inequality(self, pair: Pair, again: Callable[[], Pair]) -> str | None:
        """Names the first output that differs between two runs of equal shapes.

        `again` repeats both.
        """
        first = equivalence.difference(*pair, None)
        if first is None or not self.has_tensor_cores:
            return first
        ones, others = zip(pair, *(again() for _ in range(_REPEAT_COUNT)), strict=True)
        for name in pair[0] | pair[1]:
            if not _have_one_shape(name, [*ones, *others]):
                return name
            if not self._overlap(name, [x[name] for x in ones], [x[name] for x in others]):
                return name
        return None

    def require_distinct(self, answers: Sequence[Tensors], origin: str) -> None:
        def differs(name: str, one: Array, other: Array | None) -> bool:
            if other is not None and self._jitter[name]:
                return self.distance(name, one, other) > _MARGIN * self._jitter[name]
            return other is None or equivalence.difference({name: one}, {name: other}, None) == name

        first, *rest = answers
        if not any(differs(name, first[name], x.get(name)) for x in rest for name in first):
            raise InconclusiveError(f"its outputs are the same for all {origin} inputs")

    def is_within_tolerance(self, expected: Tensors, got: Tensors) -> bool:
        return equivalence.difference(expected, got, self._least_tolerance) is None

    def require_close(self, reshaping: Reshaping, when: str) -> None:
        expected, got = reshaping.answers()
        for name in expected | got:
            if not _have_one_shape(name, [expected, got]):
                raise ChangesAnswersError.of_output(name, when)
            one, other = expected[name], got[name]
            if self.is_within_tolerance({name: one}, {name: other}):
                continue
            is_noise = self._is_rounding if equivalence.is_float(one) else self._is_near_tie
            if not (self.has_tensor_cores and is_noise(name, reshaping)):
                raise ChangesAnswersError.of_output(name, when)

    def _ceiling(self, array: Array) -> float:
        return max(_CEILING, self._least_tolerance, equivalence.tolerance_of(array))

    def _overlap(self, name: str, ones: list[Array], others: list[Array]) -> bool:
        """Tells whether one run's repeats are about as near to the other's as to each other."""
        if not equivalence.is_float(ones[0]):
            return bool(np.any([one == other for one, other in product(ones, others)], 0).all())
        repeats = (pair for side in (ones, others) for pair in combinations(side, 2))
        jitter = max(self.distance(name, *pair) for pair in repeats)
        apart = min(self.distance(name, *pair) for pair in zip(ones, others, strict=True))
        return apart <= _MARGIN * jitter

    def _is_rounding(self, name: str, reshaping: Reshaping) -> bool:
        expected, got = (each[name] for each in reshaping.answers())
        apart, ceiling = self.distance(name, expected, got), self._ceiling(expected)
        if apart > ceiling:
            return False
        if apart > _MARGIN * self._measured[name] and not (
            apart <= _FLOOR and reshaping.is_sealed()
        ):
            for one, other in reshaping.steps():
                if (step := self.distance(name, one[name], other[name])) <= ceiling:
                    self._measured[name] = max(self._measured[name], step)
                if apart <= _MARGIN * self._measured[name]:
                    break
            else:
                return False
        self._largest_excused = max(self._largest_excused, apart)
        return True

    def _is_near_tie(self, name: str, reshaping: Reshaping) -> bool:
        """Tells whether a changed class or index is noise, by how often it flips on like inputs."""

        def flips(pair: Pair) -> Array:
            one, other = (each[name] for each in pair)
            return np.asarray(one != other if one.shape == other.shape else np.ones(one.shape))

        own = flips(reshaping.answers())
        others = [reshaping.remixed(seed) for seed in range(_CENSUS_SIZE)]
        census = [flips(each.answers()) for each in others]
        if any(each.shape != own.shape for each in census):
            return False
        shares = np.mean(census, axis=0)
        if shares.mean() > _MAX_FLIP_SHARE or shares.max() > _MAX_FLIP_SHARE_IN_ONE_PLACE:
            return False
        everyone = [reshaping, *others]
        if not all(each.is_sealed() for each in everyone):
            by_noise = sum(max((flips(x).sum() for x in y.steps()), default=0) for y in everyone)
            if own.sum() + np.sum(census) > _MARGIN * by_noise:
                return False
        self._has_excused_flips = True
        return True

    def steps(
        self, answer_at: Callable[[int], Tensors | None], least: int, most: int
    ) -> Iterator[Pair]:
        """Yields answers at neighbouring sizes: the first few, and then where the kernels change.

        `answer_at` gives None for a size that can't be run.
        """
        answer_at = cache(answer_at)
        for size in range(least, min(least + _NEAR_STEP_COUNT, most)):
            if (one := answer_at(size)) and (other := answer_at(size + 1)):
                yield one, other
        while most - least > 1:
            middle = (least + most) // 2
            low, between, high = map(answer_at, (least, middle, most))
            if not (low and between):
                return
            if high and self._gap(between, high) > self._gap(low, between):
                least = middle
            else:
                most = middle
        if least < most and (one := answer_at(least)) and (other := answer_at(most)):
            yield one, other

    def _gap(self, one: Tensors, other: Tensors) -> float:
        """Sums the distances of all outputs. It only steers the search for a step."""
        return sum(
            self.distance(name, array, other[name])
            if equivalence.is_float(array)
            else float(not np.array_equal(array, other[name]))
            for name, array in one.items()
        )


def _have_one_shape(name: str, answers: Sequence[Tensors]) -> bool:
    return len({each[name].shape if name in each else None for each in answers}) == 1
