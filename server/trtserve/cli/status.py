"""`trtserve status`: who holds the memory of a running server or fleet, and its latest events."""

import time
from collections import Counter

from trtserve.cli.endpoint import Endpoint, Json, printable
from trtserve.cli.tables import bar, table
from trtserve.errors import TrtserveError
from trtserve.units import format_size

_KINDS = ("weights", "context", "activation", "io", "overhead", "declared")
_EVENTS_PER_KIND = 5
_NAMED_MODELS = 10  # of a replica's


def status(url: str, key: str | None, *, is_of_replica: bool = False) -> None:
    endpoint = Endpoint(url, key)
    try:
        if not is_of_replica and (fleet := endpoint.read_unless_missing("/v2/fleet")):
            blocks = _fleet(fleet["replicas"])
        else:
            report = endpoint.read("/v2/memory")
            blocks = [_describe(device, report["models"]) for device in report["devices"]]
            blocks.append(_sequences(report.get("sequences", [])))
            blocks.append(_events(endpoint.read_if_there("/v2/events").get("events", [])))
    except (KeyError, TypeError):
        raise TrtserveError(f"{url} doesn't answer as a trtserve server does") from None
    print("\n".join(map(printable, "\n\n".join(filter(None, blocks)).split("\n"))))


def _fleet(replicas: list[Json]) -> list[str]:
    running = [each for each in replicas if "memory" in each]
    copies = Counter(x for each in running for x in {y["model"] for y in each["memory"]["models"]})
    rows = [("replica", "device", "held", "budget", "full", "", "models")]
    holdings = []
    for each in running:
        for device in each["memory"]["devices"]:
            name, held, budget = each["replica"], device["committed_bytes"], device["budget_bytes"]
            models = [x for x in each["memory"]["models"] if x["device"] == device["device"]]
            sizes = format_size(held), format_size(budget), f"{held / budget:.0%}"
            rows.append((name, device["device"], *sizes, bar(held, budget), str(len(models))))
            holdings += [f"{name}, {device['device']}: {_holders(models)}"] if models else []
    shared = [f"{name} ({count})" for name, count in copies.most_common() if count > 1]
    return [
        f"{len(running)} of {len(replicas)} replicas answer. Models loaded: {len(copies)}",
        table(rows),
        "\n".join(f"{x['replica']}: {x['error']}" for x in replicas if "error" in x),
        "\n".join(holdings),
        f"On several replicas: {', '.join(shared)}" if shared else "",
        _events([x | {"replica": each["replica"]} for each in running for x in each["events"]]),
    ]


def _holders(models: list[Json]) -> str:
    """Names them all, the largest first and with their sizes."""
    ordered = sorted(models, key=lambda each: -each["committed_bytes"])
    largest, rest = ordered[:_NAMED_MODELS], ordered[_NAMED_MODELS:]
    sized = (f"{each['model']} ({format_size(each['committed_bytes'])})" for each in largest)
    return ", ".join([*sized, *(each["model"] for each in rest)])


def _events(events: list[Json]) -> str:
    """Shows the last few of each kind, so that a storm of one hides no other."""
    rows, seen = list[tuple[str, ...]](), Counter[str]()
    for each in sorted(events, key=lambda each: -each["time"]):
        seen[each["kind"]] += 1
        if seen[each["kind"]] <= _EVENTS_PER_KIND:
            text = " ".join(each["message"].split())
            if each["count"] > 1:
                text += f" ({each['count']} times, the last {_ago(each['last_time'])})"
            where = [each["replica"]] if "replica" in each else []
            rows.append((_ago(each["time"]), *where, each["kind"].replace("_", " "), text))
    more = f", of the {len(events)} that /v2/events lists" * (len(events) > len(rows))
    return f"The latest events{more}:\n{table(rows[::-1])}" if rows else ""


def _describe(device: Json, all_models: list[Json]) -> str:
    budget_bytes, committed_bytes = device["budget_bytes"], device["committed_bytes"]
    lines = [
        f"{device['device']}: {format_size(committed_bytes)} held, of a budget of "
        f"{format_size(budget_bytes)}; peak {format_size(device['peak_committed_bytes'])}; "
        f"{format_size(device['reclaimable_bytes'])} reclaimable"
    ]
    if "observed_bytes" in device:
        lines[0] += f"; the device sees {format_size(device['observed_bytes'])}"
    models = [each for each in all_models if each["device"] == device["device"]]
    rows: list[tuple[str, ...]] = [("holder", "held", "", *_KINDS, "peak", "in flight", "last run")]
    rows += [
        (
            f"{each['model']} v{each['version']}{' (pinned)' * each['pinned']}",
            format_size(each["committed_bytes"]),
            bar(each["committed_bytes"], committed_bytes),
            *(format_size(each["by_kind"].get(kind, 0)) for kind in _KINDS),
            format_size(each["peak_committed_bytes"]),
            str(each["in_flight"]),
            _ago(each["last_used"]) if "last_used" in each else "never",
        )
        for each in sorted(models, key=lambda each: -each["committed_bytes"])
    ]
    for title, key in (
        ("idle pool", "idle_pool_bytes"),
        ("idle I/O buffers", "idle_io_bytes"),
        ("loading or unloading", "in_transit_bytes"),
    ):
        if size_bytes := device.get(key):
            row = f"({title})", format_size(size_bytes), bar(size_bytes, committed_bytes)
            rows.append(row + ("",) * (len(rows[0]) - len(row)))
    lines.append(table(rows) if len(rows) > 1 else "    No model is loaded.")
    processes = [("process", "pid", "declared by its model", "resident", "private", "on the GPU")]
    processes += [
        (
            own["process"],
            str(own["pid"]),
            format_size(each["by_kind"]["declared"]),
            format_size(own["resident_bytes"]),
            format_size(own["private_bytes"]),
            format_size(own["device_bytes"]) if "device_bytes" in own else "",
        )
        for each in models
        for own in each.get("processes", ())
    ]
    if len(processes) > 1:
        lines.append(table(processes))
    if growth := device.get("pool_grown_by"):
        lines.append(
            f"The pool holds {format_size(device['pool_bytes'])}. It last grew "
            f"{_ago(growth['time'])}, for model '{growth['model']}', profile '{growth['profile']}'."
        )
    return "\n\n".join(lines)


def _sequences(models: list[Json]) -> str:
    rows = [("sequences of", "open", "waiting", "slots", "state, on the host")]
    for each in models:
        open_count, waiting, slots = (str(each[key]) for key in ("open", "waiting", "slots"))
        name, size = f"{each['model']} v{each['version']}", format_size(each["state_bytes"])
        rows.append((name, open_count, waiting, slots, size))
    return table(rows) if models else ""


def _ago(unix_time_s: float) -> str:
    age_s = max(time.time() - unix_time_s, 0)
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if age_s >= 2 * unit_s:
            return f"{age_s // unit_s:.0f} {unit} ago"
    return f"{age_s:.0f} s ago"
