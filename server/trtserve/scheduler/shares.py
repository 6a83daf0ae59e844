"""Shares a device among models by the time that they use, with start-time fair queueing."""

from trtserve.spec.costs import elements
from trtserve.spec.tensors import InputShapes

_KEPT_SHAPES = 64


class Share:
    """One model's use of a device, and what its runs take. It has no clock."""

    def __init__(self) -> None:
        # Of all its runs, and more where it has been idle: time that wasn't used isn't saved up.
        self.charged_ns = 0
        self._runs_ns: dict[InputShapes, int] = {}  # the last run of each, the latest last

    def expected_ns(self, shapes: InputShapes) -> int | None:
        """Returns such a run's time, or else the last run in proportion. None before the first."""
        if (run_ns := self._runs_ns.get(shapes)) is not None or not self._runs_ns:
            return run_ns
        last, last_ns = next(reversed(self._runs_ns.items()))
        return last_ns * max(elements(shapes), 1) // max(elements(last), 1)

    def record(self, shapes: InputShapes, run_ns: int) -> None:
        if self._runs_ns.pop(shapes, None) is None and len(self._runs_ns) >= _KEPT_SHAPES:
            del self._runs_ns[next(iter(self._runs_ns))]
        self._runs_ns[shapes] = run_ns
