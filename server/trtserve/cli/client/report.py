"""Counts a run of `trtserve bench`, and prints its result for people."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtserve.cli.endpoint import Json, printable
from trtserve.cli.tables import table
from trtserve.units import format_size

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}

_BUSY_SHARE = 0.9


class Tally:
    """The counts of one run, and the figures that follow from them. It has no clock of its own.

    Throughput counts what was answered within the window, so a backlog can't raise it. Latencies
    and failures count what was due within it, however late that ended, so the slowest requests
    can't escape them.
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
        """Notes how late a request was sent, at a fixed rate.

        What the warm-up left waiting counts too.
        """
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
    """Returns percentiles of which each is a time that was measured, never one between two."""
    if not times_s:
        return dict.fromkeys(_PERCENTILES)
    found = np.percentile(times_s, list(_PERCENTILES.values()), method="inverted_cdf")
    return {name: round(float(x) * 1000, 4) for name, x in zip(_PERCENTILES, found, strict=True)}


def describe(result: Json) -> str:
    runs = result["runs"]
    lead = f"{result['model']} at {result['url']}, in {result['encoding']}: {result['inputs']}"
    if not runs:
        return f"{printable(lead)}\n\nInterrupted before anything was measured."
    rows = [_row(run) for run in runs]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    notes = [
        f"{title(run)}: {count} failed as {status}, the first with: {run['first_errors'][status]}"
        for run in runs
        for status, count in run["failures"].items()
    ]
    notes += filter(None, map(client_warning, runs))
    notes += [
        printable(
            f"Peak memory on {each['device']}: {format_size(each['model_peak_bytes'])} for the "
            f"model, {format_size(each['device_peak_bytes'])} for the device."
        )
        for each in runs[-1].get("memory", [])
    ]
    if result["interrupted"]:
        notes.append(f"Interrupted: the last row covers {runs[-1]['duration_s']:.1f} s.")
    grid = table([columns, *([row.get(column, "-") for column in columns] for row in rows)])
    return "\n\n".join(filter(None, (printable(lead), grid, "\n".join(notes))))


def title(run: Json) -> str:
    if "offered_per_s" in run:
        return f"{run['offered_per_s']:.10g} requests/s"
    return f"{run['connections']} connection{'s' * (run['connections'] != 1)}"


def client_warning(run: Json) -> str | None:
    """Returns a warning if the figures may say more about this client than about the server."""
    if run.get("kept_rate") is False:
        cause = (
            "Every connection that it may open was waiting: raise --max-connections"
            if run["lacked_connections"]
            else "It was short of CPU time: give it a core of its own"
        )
        lag_ms = run["send_lag_ms"]["max"]
        lateness = f", up to {_number(lag_ms)} ms late, which the latencies include" * bool(lag_ms)
        return (
            f"{title(run)}: the client couldn't keep this rate on time. It sent "
            f"{_number(run['sent_per_s'])} a second{lateness}. {cause}."
        )
    if run["client_cpu_share"] > _BUSY_SHARE:
        return (
            f"{title(run)}: the client used {run['client_cpu_share']:.0%} of a core, so the "
            "server may be faster than this."
        )
    return None


def _row(run: Json) -> dict[str, str]:
    row = {"offered/s": f"{run['offered_per_s']:.10g}"} if "offered_per_s" in run else {}
    row |= {"connections": str(run["connections"]), "requests/s": _number(run["requests_per_s"])}
    if "in_time_per_s" in run:
        row["in time/s"] = _number(run["in_time_per_s"])
    row |= {f"{name} ms": _number(value) for name, value in run["latency_ms"].items()}
    row["failed"] = str(sum(run["failures"].values()))
    if "mean_batch_rows" in run:
        row["batch rows"] = f"{run['mean_batch_rows']:.1f}"
    return row


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
