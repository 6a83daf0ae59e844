"""The result of `trtserve bench`, for people."""

from trtserve.cli.endpoint import Json, printable
from trtserve.cli.tables import table
from trtserve.units import format_size

_BUSY_SHARE = 0.9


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
    """If the figures may say more about this client than about the server."""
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
