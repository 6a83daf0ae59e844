"""Revises a model's timings from its runs under load.

The timings at load were taken on an idle machine, and only a few times. They keep their shape, by
the size of a row, and traffic scales their two parts: the run's own cost and that of its rows.
"""

from collections.abc import Sequence

from trtserve.spec.costs import Timing, estimate
from trtserve.spec.tensors import InputShapes

Timings = Sequence[Sequence[Timing]]  # by profile

_WINDOW_RUNS = 256
_LEAST_FIXED_SHARE = 0.1  # of one row's time. A fixed part that was timed as 0 couldn't be scaled.
# Draws the two factors together, as far as runs of much the same size can't tell them apart.
_PULL = 0.3
_LEAST_CHANGE = 1.25


class TrafficTimings:
    """It has no clock or thread."""

    def __init__(self, timings: Timings) -> None:
        self._timings = [
            [x._replace(fixed_ns=max(x.fixed_ns, int(x.row_ns * _LEAST_FIXED_SHARE))) for x in own]
            for own in timings
        ]
        self._factors = 1.0, 1.0
        self._shares: list[tuple[float, float]] = []  # of each run's time, that each part explains

    def record(self, profile: int, shapes: InputShapes, rows: int, run_ns: int) -> Timings | None:
        """Notes a run. Returns new timings if the last few hundred have shown them to be off."""
        if not (run_ns and (cost := estimate(self._timings, profile, shapes))):
            return None
        self._shares.append((cost.fixed_ns / run_ns, rows * cost.row_ns / run_ns))
        if len(self._shares) < _WINDOW_RUNS:
            return None
        factors, self._shares = _fit(self._shares), []
        pairs = zip(factors, self._factors, strict=True)
        if min(factors) <= 0 or all(max(x / y, y / x) < _LEAST_CHANGE for x, y in pairs):
            return None
        self._factors = fixed, row = factors
        return [
            [Timing(x.row_elements, int(x.fixed_ns * fixed), int(x.row_ns * row)) for x in own]
            for own in self._timings
        ]


def _fit(shares: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Solves for both factors by least squares, relative to each time, so a stall counts little."""
    both = sum(u + v for u, v in shares) / sum((u + v) ** 2 for u, v in shares)
    pull = _PULL / both**2
    uu, vv = (sum(each[index] ** 2 for each in shares) + pull for index in (0, 1))
    u1, v1 = (sum(each[index] for each in shares) + pull * both for index in (0, 1))
    uv = sum(u * v for u, v in shares)
    determinant = uu * vv - uv**2
    return (u1 * vv - v1 * uv) / determinant, (v1 * uu - u1 * uv) / determinant
