"""Writes dashboards/trtserve.json, or the file that is named. `make docs` runs it."""

import sys
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from panels import SOURCE, lines, listing, stack
from queries import (
    DEVICE,
    FAILED,
    INSTANCE,
    MODEL,
    MODEL_ON_DEVICE,
    device,
    held,
    lately,
    most_counted,
    most_held,
    percentile,
    rate,
    top_levels,
    top_rates,
)

Panels = Iterator[table.Panel | timeseries.Panel]

MARKS = {
    "Peak committed": "peak_committed",
    "Peak requested": "peak_requested",
    "Persisting committed": "persisting_committed",
    "Persisting requested": "persisting_requested",
}
FIGURES = {"Committed": "committed", "Requested": "requested"} | MARKS


def fleet() -> Panels:
    committed, budget, reclaimable = (
        f"sum by (instance) ({device(each)})" for each in ("committed", "budget", "reclaimable")
    )
    yield listing(
        "Replicas",
        "Each server now, over its chosen devices. Full is committed over the budget, and is near "
        "100% under on-demand loading. Firmly held leaves out what could be given back now. "
        "Models, requests and queues are those of the chosen models.",
        "instance",
        {
            "Full": f"{committed} / {budget}",
            "Firmly held": f"({committed} - {reclaimable}) / {budget}",
            "Committed": committed,
            "Budget": budget,
            "Models": f"count by (instance) (group by (instance, model) ({held('committed')}))",
            "Requests": rate("requests_total", by="instance"),
            "Queued": f"sum by (instance) (trtserve_queue_depth{{{MODEL}}})",
        },
        height=8,
        width=16,
        units={
            "Full": "percentunit",
            "Firmly held": "percentunit",
            "Models": "none",
            "Requests": "reqps",
            "Queued": "none",
        },
    )
    yield lines(
        "How full each replica is",
        "Committed bytes over the budget, for its chosen devices together.",
        "percentunit",
        {"{{instance}}": f"{committed} / {budget}"},
    )
    copies = f"sum by (instance, model) ({held('committed')})"
    yield listing(
        "Which replica holds what",
        "Each loaded model on each server, with its versions and devices together.",
        "instance, model",
        {
            "Committed": copies,
            "Of the budget": f"{copies} / on (instance) group_left () {budget}",
            "Requests": f"{rate('requests_total', by='instance, model')} and {copies}",
        },
        height=9,
        width=14,
        units={"Of the budget": "percentunit", "Requests": "reqps"},
    )
    several = f"count by (model) ({copies}) > 1"
    yield listing(
        "Models on more than one replica",
        "Among the chosen servers. Extra is what all but the largest copy hold, which is what "
        "keeping the model on one server would free.",
        "model",
        {
            "Extra": f"sum by (model) ({copies}) - max by (model) ({copies}) and {several}",
            "Replicas": several,
            "Requests": f"{rate('requests_total', by='model')} and {several}",
        },
        height=9,
        width=10,
        units={"Replicas": "none", "Requests": "reqps"},
    )


def holders() -> Panels:
    # One query names the ten and sums the rest, since two could break a tie differently.
    every = f"trtserve_model_memory_committed_bytes{{{DEVICE}}}"
    named = f'label_join(group by (model) ({most_held(held("committed"))}), "holder", "", "model")'
    rest = f'label_replace(group by (model) ({every}), "holder", "(other models)", "", "")'
    by_holder = f"{every} * on (model) group_left (holder) ({named} or on (model) {rest})"
    is_all_observed = f"count({device('observed')}) == count({device('budget')})"
    yield stack(
        "Who holds the memory",
        "The stack adds up to the committed bytes of the chosen devices. It names the ten chosen "
        "models that held the most over the time range. A pool block counts for a model while its "
        "run leases it. Observed is drawn only if every chosen device reports it.",
        {
            "{{holder}}": f"sum by (holder) ({by_holder})",
            "(idle pool)": f"sum({device('idle_pool')})",
            "(idle I/O buffers)": f"sum({device('idle_io')})",
            "(loading or unloading)": f"sum({device('in_transit')})",
        },
        {
            "Budget": f"sum({device('budget')})",
            "Observed": f"sum({device('observed')}) and {is_all_observed}",
        },
        width=16,
    )
    yield stack(
        "What it is held for",
        "The same committed bytes by kind, for all models. The pool counts as activation.",
        {"{{kind}}": f"sum by (kind) ({device('held')})"},
        {"Budget": f"sum({device('budget')})"},
        width=8,
    )
    shown = ("committed", "budget", "observed", "reclaimable", "free", "total")
    yield listing(
        "Devices",
        "Each device by itself, now. Committed near the budget is normal under on-demand loading. "
        "Reclaimable is the idle pool and the idle models that could be evicted. Free and total "
        "are the device's own figures, so they count other processes.",
        "instance, device",
        {figure.capitalize(): device(figure) for figure in shown},
        height=5,
    )
    yield listing(
        "Models",
        "Each loaded model. Committed is what is held, and requested what the work needs. Peak is "
        "the most at any moment since its load, and persisting the most that outlived a run. Those "
        "are high-water marks, and don't add up.",
        "model, version, instance, device",
        {name: held(figure) for name, figure in FIGURES.items()},
        height=9,
    )


def needs() -> Panels:
    yield lines(
        "Peak against persisting",
        "Each device's high-water marks since its server started: the most at any moment, and the "
        "most that outlived a run. They include what happened between scrapes.",
        "bytes",
        {name + ", {{instance}} {{device}}": device(figure) for name, figure in MARKS.items()},
    )
    yield lines(
        "Requested against committed",
        "What the work needs, and what is held for it, over the chosen devices. A scrape seldom "
        "falls inside a short run, so look to the peaks for those.",
        "bytes",
        {"Committed": f"sum({device('committed')})", "Requested": f"sum({device('requested')})"},
    )
    spare = f"sum by (model) ({held('committed')} - {held('requested')})"
    yield lines(
        "Committed but not requested, by model",
        "For the ten that held the most. It is mostly the blocks that static and "
        "on_profile_change contexts keep between runs, which user_managed would share.",
        "bytes",
        {"{{model}}": f"{spare} and {most_held(held('committed'))}"},
    )
    yield listing(
        "Profiles",
        "The same figures for each profile, without the weights. A context's block is charged to "
        "the profile that it is on. A user_managed profile holds its lease only during a run.",
        "model, version, profile, strategy, instance, device",
        {name: held(figure, "profile") for name, figure in FIGURES.items()},
        height=9,
    )


def pressure() -> Panels:
    yield lines(
        "The pool",
        "The blocks that user_managed runs lease, and the part that none has now. By default it "
        "shrinks only when something else needs the room.",
        "bytes",
        {"Pool": f"sum({device('pool')})", "Idle": f"sum({device('idle_pool')})"},
    )
    yield lines(
        "Waits and refusals for memory",
        "A wait is a batch that didn't fit at once. A refusal is a request or a load that could "
        "never fit the budget.",
        "ops",
        {
            "Waits, {{instance}} {{device}}": rate(
                "memory_waits_total", DEVICE, "instance, device"
            ),
            "Refusals, {{instance}} {{device}}": rate(
                "memory_refusals_total", DEVICE, "instance, device"
            ),
        },
    )
    yield lines(
        "Outside the ledger",
        "Observed less committed. On a GPU, a level few hundred MiB is the CUDA context and "
        "kernels, and most containers have no figure. On the CPU, observed is the growth in "
        "resident memory, so pages that aren't resident can make this negative.",
        "bytes",
        {"{{instance}} {{device}}": f"{device('observed')} - {device('committed')}"},
    )


def traffic() -> Panels:
    busiest = most_counted("requests_total")
    yield lines(
        "Requests",
        "Whatever their outcome: all of the chosen models', and the ten busiest.",
        "reqps",
        {"(all)": rate("requests_total"), "{{model}}": top_rates("requests_total")},
    )
    yield lines(
        "Failures by outcome",
        "Invalid: the request was wrong. Rejected: a 503, as for a full queue or no memory. "
        "Timeout: it waited too long. Cancelled: the caller left. Error: the server's fault.",
        "reqps",
        {"{{outcome}}": rate("requests_total", FAILED, "outcome")},
    )
    yield lines(
        "Failures by model",
        "The ten pairs of model and outcome with the most. Empty if nothing has failed.",
        "reqps",
        {"{{model}}: {{outcome}}": top_rates("requests_total", FAILED, "model, outcome")},
    )
    yield lines(
        "Latency",
        "Of successful requests, from headers read to response encoded. Percentiles are estimated "
        "within buckets that are up to 2.5 times apart.",
        "s",
        {f"p{each}": percentile(each, "request_duration_seconds") for each in (50, 95, 99)},
    )
    yield lines(
        "Latency by model, p95",
        "Of the ten busiest models' successful requests.",
        "s",
        {"{{model}}": f"{percentile(95, 'request_duration_seconds', 'model, le')} and {busiest}"},
    )
    yield lines(
        "Waiting against running, p95",
        "Queue is the wait for a batch, a stream, memory or a load. Compute is the whole run that "
        "the request was in.",
        "s",
        {
            "Queue": percentile(95, "queue_duration_seconds"),
            "Compute": percentile(95, "compute_duration_seconds"),
        },
    )
    rows = f"{rate('batch_rows_sum', by='model')} / {rate('batch_rows_count', by='model')}"
    yield lines(
        "Batch size",
        "The mean rows in a run, for the ten busiest models. With no batch axis it is 1.",
        "short",
        {"{{model}}": f"{rows} and {busiest}"},
    )
    depth = f"trtserve_queue_depth{{{MODEL}}}"
    yield lines(
        "Queue depth",
        "Requests waiting for a stream or a load at each scrape: in all, and the ten deepest "
        "queues.",
        "short",
        {"(all)": f"sum({depth})", "{{model}}": top_levels(depth)},
    )
    yield lines(
        "Profile switches",
        "Times that a context changed its profile, for the ten models with the most. A switch is "
        "slow; more contexts make fewer, and user_managed none.",
        "ops",
        {"(all)": rate("profile_switches_total"), "{{model}}": top_rates("profile_switches_total")},
    )


def shedding() -> Panels:
    shed, left = f'{MODEL}, outcome=~"rejected|timeout"', f'{MODEL}, outcome="cancelled"'
    every = rate("requests_total", by="instance")
    yield lines(
        "Share turned away",
        "Each server's requests that got a 503 or timed out, over all of its requests.",
        "percentunit",
        {"{{instance}}": f"{rate('requests_total', shed, 'instance')} / {every}"},
    )
    yield lines(
        "Turned away, by model",
        "The ten with the most requests that got a 503 or timed out. Empty if none has any.",
        "reqps",
        {"{{model}}": top_rates("requests_total", shed)},
    )
    yield lines(
        "Callers who left",
        "The ten models with the most callers who hung up before their answer. When that goes on, "
        "the server turns away those who would leave too, so this falls as the share rises.",
        "reqps",
        {"{{model}}": top_rates("requests_total", left)},
    )


def pipelines() -> Panels:
    step, legend = "model, step, step_model", "{{model}}, step {{step}}: {{step_model}}"
    slowest = most_counted("step_duration_seconds_sum", by=step)
    yield lines(
        "Step latency, p95",
        "From a step's sending to its last response, with any wait or load, for the ten steps of "
        "ensembles that took the most time in all.",
        "s",
        {legend: f"{percentile(95, 'step_duration_seconds', f'{step}, le')} and {slowest}"},
        width=12,
    )
    yield lines(
        "Where pipelines spend their time",
        "The mean number of requests that are in each of those steps. The highest is the one to "
        "give more instances, or to keep loaded.",
        "short",
        {legend: top_rates("step_duration_seconds_sum", by=step)},
        width=12,
    )
    resident, private, on_gpu = (
        f"trtserve_process_memory_{each}_bytes{{{MODEL_ON_DEVICE}}}"
        for each in ("resident", "private", "device")
    )
    on_cpu = f'trtserve_process_memory_private_bytes{{{MODEL_ON_DEVICE}, device="cpu"}}'
    own = "model, instance, device"
    running = f"count by ({own}) ({resident})"
    declared = f'trtserve_model_memory_held_bytes{{{MODEL_ON_DEVICE}, kind="declared"}}'
    yield listing(
        "Python instances",
        "Each Python model's processes now. Used is their private host memory on the CPU, and "
        "their device memory on a GPU that reports it. The budget counts only what is declared.",
        own,
        {
            "Used": f"sum by ({own}) ({on_gpu} or {on_cpu})",
            "Declared": f"sum by ({own}) ({declared}) and {running}",
            "Resident": f"sum by ({own}) ({resident})",
            "Processes": running,
        },
        height=8,
        width=12,
        units={"Processes": "none"},
    )
    yield lines(
        "Python host memory",
        "What no file or other process shares, for the ten Python models that used the most. One "
        "that keeps growing has a leak.",
        "bytes",
        {"{{model}}": top_levels(private)},
        width=6,
    )
    restarts = lately("process_restarts_total", MODEL, "model")
    yield lines(
        "Python restarts",
        "Processes that crashed or hung in the 15 minutes before, for the ten models with the "
        "most. Empty if none has.",
        "short",
        {"{{model}}": f"{restarts} and {most_counted('process_restarts_total')}"},
        width=6,
    )


def sequences() -> Panels:
    for title, description, unit, name in (
        ("Open sequences", "Those that have a slot", "short", "sequences_open"),
        ("Sequences waiting", "Those that wait for a slot", "short", "sequences_waiting"),
        ("Sequence state", "The host memory of their states", "bytes", "sequence_state_bytes"),
    ):
        gauge = f"trtserve_{name}{{{MODEL}}}"
        yield lines(
            title,
            f"{description}: in all, and for the ten models with the most.",
            unit,
            {"(all)": f"sum({gauge})", "{{model}}": top_levels(gauge)},
        )


def workers() -> Panels:
    legend, by = "{{instance}} {{process}}", "instance, process"
    restarts = lately("server_restarts_total", INSTANCE, by)
    yield lines(
        "Restarts of cores and workers",
        "In the 15 minutes before, for the ten processes with the most. Empty if none has died. "
        "A new core starts every other counter from 0.",
        "short",
        {legend: f"{restarts} and {most_counted('server_restarts_total', INSTANCE, by)}"},
        width=12,
    )
    yield lines(
        "Host memory of cores and workers",
        "Resident, for the ten processes that held the most. Pages that they share count for "
        "each, so these don't add up. Empty for servers without workers.",
        "bytes",
        {legend: top_levels(f"trtserve_server_resident_bytes{{{INSTANCE}}}", by)},
        width=12,
    )


def loading() -> Panels:
    yield lines(
        "Loads and evictions",
        "An eviction makes room for another model. An idle unload or an unload call isn't one.",
        "ops",
        {"Loads": rate("model_loads_total"), "Evictions": rate("model_evictions_total")},
    )
    yield lines(
        "Evictions by model",
        "The ten with the most. One that stays here is being loaded over and over.",
        "ops",
        {"{{model}}": top_rates("model_evictions_total")},
    )
    yield lines(
        "Loaded models",
        "On each server. Each version counts.",
        "short",
        {"{{instance}}": f"sum by (instance) (trtserve_model_ready{{{MODEL}}})"},
    )


def choice(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # or All would spell out every name in every query
        .current(VariableOption(selected=True, text=["All"], value=["$__all"]))
    )


def build() -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard("trtserve")
        .uid("trtserve")
        .description("Which replica holds what, and how the models are serving.")
        .tags(["trtserve"])
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .label("Data source")
            .type("prometheus")
            .current(VariableOption(selected=True, text="Prometheus", value="prometheus"))
        )
        .with_variable(choice("instance", "trtserve_device_info"))
        .with_variable(choice("device", f"trtserve_device_info{{{INSTANCE}}}"))
        .with_variable(choice("model", f"trtserve_model_ready{{{INSTANCE}}}"))
    )
    for title, panels in {
        "The fleet": fleet(),
        "Memory now": holders(),
        "Peak and persisting, requested and committed": needs(),
        "The pool, and pressure on the budget": pressure(),
        "Traffic, on all of a server's devices": traffic(),
        "Shedding": shedding(),
        "Loading, on all of a server's devices": loading(),
        "Pipelines and Python models": pipelines(),
        "Sequences": sequences(),
        "Workers": workers(),
    }.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def main() -> None:
    board = build().build()
    for number, panel in enumerate(board.panels, start=1):
        panel.id_val = number
    default = Path(__file__).parent / "dashboards/trtserve.json"
    path = Path(sys.argv[1]) if sys.argv[1:] else default
    path.write_text(JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n", "utf-8")


if __name__ == "__main__":
    main()
