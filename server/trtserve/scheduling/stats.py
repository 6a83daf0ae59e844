"""A model's counts, as plain numbers: prometheus-client's own objects lock at each update.

Each field has one writer: the event loop for requests, the dispatcher for runs, the loader
for loads. Any thread reads. Replicas' dispatchers share their fields, and rely on the GIL.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

OUTCOMES = ("success", "invalid", "rejected", "timeout", "cancelled", "error")

_BOUNDS_NS = tuple(int(step * 10**power) for power in range(5, 11) for step in (1, 2.5, 5))
_BOUNDS_ROWS = tuple(2**power for power in range(9))


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[int]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is above every bound
        self.total = 0

    def observe(self, value: int) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class ModelStats:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.request_ns = Histogram(_BOUNDS_NS)
        self.queue_ns = Histogram(_BOUNDS_NS)
        self.compute_ns = Histogram(_BOUNDS_NS)
        self.batch_rows = Histogram(_BOUNDS_ROWS)
        self.runs: Counter[tuple[str, str, str]] = Counter()  # by device, profile and strategy
        self.profile_switches = 0
        self.loads = 0
        self.evictions = 0

    def record_success(self, request_ns: int, queue_ns: int, compute_ns: int) -> None:
        self.outcomes["success"] += 1
        self.request_ns.observe(request_ns)
        self.queue_ns.observe(queue_ns)
        self.compute_ns.observe(compute_ns)
