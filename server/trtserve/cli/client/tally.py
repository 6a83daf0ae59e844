"""The counts of one run, and the figures that follow from them. It has no clock of its own."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtserve.cli.endpoint import Json

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Tally:
    """Throughput counts what was answered within the window, so a backlog can't raise it.

    Latencies and failures count what was due within it, however late that ended, so the slowest
    requests can't escape them.
    """

    def __init__(self, start_s: float, end_s: float, timeout_s: float | None) -> None:
        self.start_s, self.end_s = start_s, end_s
        self._timeout_s = timeout_s
        self._answered_count = self._in_time_count = 0
        self._latencies_s, self._lags_s = array("d"), array("d")
        self._failures: Counter[str] = Counter()
        self._first_errors: dict[str, str] = {}

    def add_success(self, due_s: float, now_s: float) -> None:
        if due_s >= self.start_s:
            self._latencies_s.append(now_s - due_s)
        if self.start_s <= now_s <= self.end_s:
            self._answered_count += 1
            if self._timeout_s and now_s - due_s <= self._timeout_s:
                self._in_time_count += 1

    def add_failure(self, due_s: float, status: str, message: str, count: int = 1) -> None:
        if due_s >= self.start_s:
            self._failures[status] += count
            self._first_errors.setdefault(status, message)

    def has_failed_as(self, status: str) -> bool:
        return status in self._first_errors

    def add_sending(self, due_s: float, now_s: float) -> None:
        """At a fixed rate. What the warm-up has left waiting counts too."""
        if now_s >= self.start_s:
            self._lags_s.append(now_s - due_s)

    def figures(self) -> Json:
        duration_s = self.end_s - self.start_s
        figures: Json = {
            "duration_s": round(duration_s, 6),
            "successes": len(self._latencies_s),
            "requests_per_s": round(self._answered_count / duration_s, 3),
        }
        if self._timeout_s:
            figures["in_time_per_s"] = round(self._in_time_count / duration_s, 3)
        return figures | {
            "latency_ms": _percentiles_ms(self._latencies_s),
            "failures": dict(sorted(self._failures.items())),
            "first_errors": dict(sorted(self._first_errors.items())),
        }

    def sending_figures(self) -> Json:
        return {
            "sent_per_s": round(len(self._lags_s) / (self.end_s - self.start_s), 3),
            "send_lag_ms": _percentiles_ms(self._lags_s),
        }


def _percentiles_ms(times_s: Sequence[float]) -> dict[str, float | None]:
    """Each is a time that was measured, never one between two."""
    if not times_s:
        return dict.fromkeys(_PERCENTILES)
    found = np.percentile(times_s, list(_PERCENTILES.values()), method="inverted_cdf")
    return {name: round(float(x) * 1000, 4) for name, x in zip(_PERCENTILES, found, strict=True)}
