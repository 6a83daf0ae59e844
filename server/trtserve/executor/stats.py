"""A model's counts, as plain numbers: prometheus-client's own objects lock at each update.

Each field has one writer: the event loop for requests, the executor for runs, the manager
for loads. Any thread reads. Replicas' executors share their fields, and so do the two event loops
where Python models call others. Those rely on the GIL.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

OUTCOMES = ("success", "invalid", "rejected", "timeout", "cancelled", "error")
BOUNDS_NS = tuple(int(step * 10**power) for power in range(5, 11) for step in (1, 2.5, 5))

_BOUNDS_ROWS = tuple(2**power for power in range(9))
_MAX_BATCH_SIZES = 1024  # callers choose them


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[int] = BOUNDS_NS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is above every bound
        self.total = 0

    def observe(self, value: int) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class RunTimes:
    """The summed times of a run's steps: getting context and memory, running, splitting outputs."""

    __slots__ = ("count", "infer_ns", "input_ns", "output_ns")

    def __init__(self) -> None:
        self.count = self.input_ns = self.infer_ns = self.output_ns = 0

    def add(self, steps_ns: tuple[int, int, int], count: int) -> None:
        self.count += count
        self.input_ns += steps_ns[0] * count
        self.infer_ns += steps_ns[1] * count
        self.output_ns += steps_ns[2] * count


class ModelStats:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.request_ns = Histogram(BOUNDS_NS)
        self.queue_ns = Histogram(BOUNDS_NS)
        self.compute_ns = Histogram(BOUNDS_NS)
        self.batch_rows = Histogram(_BOUNDS_ROWS)
        self.runs: Counter[tuple[str, str, str]] = Counter()  # by device, profile and strategy
        self.profile_switches = 0
        self.loads = 0
        self.evictions = 0
        self.restarts = 0  # of a Python model's processes
        self.step_ns: dict[tuple[int, str], Histogram] = {}  # an ensemble's, by number and model
        self.load_s: float | None = None  # how long the last load took
        self.failed_ns = 0
        self.refused_by_model = 0  # of the invalid ones
        self.request_times = RunTimes()  # each request counts its whole run
        self.batch_times: dict[int, RunTimes] = {}  # by rows
        self.last_run_s: float | None = None  # Unix time

    @property
    def failure_count(self) -> int:
        """Counts the failures as Triton does, without those that were found invalid at once."""
        uncounted = self.outcomes["success"] + self.outcomes["invalid"] - self.refused_by_model
        return sum(self.outcomes.values()) - uncounted

    def record_batch(
        self, rows: int, request_count: int, steps_ns: tuple[int, int, int], now_s: float | None
    ) -> None:
        self.last_run_s = now_s
        self.request_times.add(steps_ns, request_count)
        if (times := self.batch_times.get(rows)) is None:
            if len(self.batch_times) >= _MAX_BATCH_SIZES:
                return
            times = self.batch_times[rows] = RunTimes()
        times.add(steps_ns, 1)

    def record_failure(self, outcome: str, request_ns: int, *, was_queued: bool) -> None:
        self.outcomes[outcome] += 1
        if was_queued or outcome != "invalid":
            self.failed_ns += request_ns
            self.refused_by_model += outcome == "invalid"

    def record_success(self, request_ns: int, queue_ns: int, compute_ns: int) -> None:
        """Counts an answer. Every request comes here, so it does what `observe` does, in place."""
        self.outcomes["success"] += 1
        whole, queue, compute = self.request_ns, self.queue_ns, self.compute_ns
        whole.counts[bisect_left(BOUNDS_NS, request_ns)] += 1
        whole.total += request_ns
        queue.counts[bisect_left(BOUNDS_NS, queue_ns)] += 1
        queue.total += queue_ns
        compute.counts[bisect_left(BOUNDS_NS, compute_ns)] += 1
        compute.total += compute_ns
