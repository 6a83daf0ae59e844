"""How long callers wait, as learned from those who give up in a queue.

Most callers never say what their timeout is. Once a queue is longer than that, each request that
it starts is about to be abandoned, and the device works for nobody. A long queue alone proves
nothing, since a batch job's callers wait for as long as it takes. So this goes by who has left.
"""

import statistics
from collections import deque

LEAST_WAIT_NS = 50_000_000  # whoever leaves sooner wasn't waiting for an answer

_KEPT_COUNT = 16
# The times below are multiples of the callers' patience.
_LEAST_LATE = 1 / 8
_OUTWAITED = 1.25  # of the longest wait of any who left
_REMEMBERED = 2
# Shedding goes on for this long after the last caller left. Nobody leaves while it works, so only
# letting the queue grow again shows whether it is still needed.
_SHEDDING = 5
# It starts after this many departures, counting only one in each tick. A client that is stopped
# drops all its requests at once, which says nothing of the others.
_TICK_COUNT, _TICK = 8, 1 / 8
_LEFT_FOR_EACH_STAYED = 4


class Patience:
    """That of one model's callers, at one priority. It has no clock."""

    def __init__(self) -> None:
        self.usual_ns = 0
        self.outwaited_ns = 0  # a caller who is still there after this long is a patient one
        self._waits_ns: deque[int] = deque(maxlen=_KEPT_COUNT)
        self._left_ns = self._ticked_ns = 0
        self._tick_count = 0
        self._left_count = self._stayed_count = 0.0  # lately

    def note_left(self, wait_ns: int, now_ns: int) -> None:
        self._waits_ns.append(wait_ns)
        self.usual_ns, self._left_ns = statistics.median_low(self._waits_ns), now_ns
        self.outwaited_ns = int(_OUTWAITED * max(self._waits_ns))
        if now_ns - self._ticked_ns >= _TICK * self.usual_ns:
            self._ticked_ns, self._tick_count = now_ns, self._tick_count + 1
            self._left_count *= 1 - 1 / _TICK_COUNT
            self._stayed_count *= 1 - 1 / _TICK_COUNT
        self._left_count += 1

    def note_stayed(self) -> None:
        """Counts a caller who has outwaited all who left."""
        self._stayed_count += 1

    def late_ns(self, run_ns: int) -> float:
        """Returns the longest wait worth a run: half of what that run leaves of the patience."""
        return max((self.usual_ns - run_ns) / 2, _LEAST_LATE * self.usual_ns)

    def sheds(self) -> bool:
        """Says whether callers have kept leaving, and hardly any has stayed for a late answer."""
        return (
            self._tick_count >= _TICK_COUNT
            and self._left_count > _LEFT_FOR_EACH_STAYED * self._stayed_count
        )

    def is_stale(self, now_ns: int) -> bool:
        return now_ns - self._left_ns > self.usual_ns * (_SHEDDING if self.sheds() else _REMEMBERED)
