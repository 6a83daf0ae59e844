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
from panels import SOURCE, bytes_table, lines, stack

Panels = Iterator[table.Panel | timeseries.Panel]

INSTANCE = 'instance=~"$instance"'
DEVICE = f'{INSTANCE}, device=~"$device"'
MODEL = f'{INSTANCE}, model=~"$model"'  # requests and loads are counted for no one device
MODEL_ON_DEVICE = f'{DEVICE}, model=~"$model"'
FAILED = f'{MODEL}, outcome!="success"'
# Ranked once, over the whole range. Ranked at each step, any number of models could be drawn.
WHOLE_RANGE = "[$__range] @ end()"

MARKS = {
    "Peak committed": "peak_committed",
    "Peak requested": "peak_requested",
    "Persisting committed": "persisting_committed",
    "Persisting requested": "persisting_requested",
}
FIGURES = {"Committed": "committed", "Requested": "requested"} | MARKS


def device(figure: str) -> str:
    return f"trtserve_device_memory_{figure}_bytes{{{DEVICE}}}"


def held(figure: str, level: str = "model") -> str:
    return f"trtserve_{level}_memory_{figure}_bytes{{{MODEL_ON_DEVICE}}}"


def rate(counter: str, labels: str = MODEL, by: str = "") -> str:
    total = f"sum by ({by}) " if by else "sum"
    return f"{total}(rate(trtserve_{counter}{{{labels}}}[$__rate_interval]))"


def most_counted(counter: str, labels: str = MODEL, by: str = "model") -> str:
    return f"topk(10, sum by ({by}) (increase(trtserve_{counter}{{{labels}}}{WHOLE_RANGE})) > 0)"


def most_held(gauge: str) -> str:
    return f"topk(10, sum by (model) (sum_over_time({gauge}{WHOLE_RANGE})) > 0)"


def top_rates(counter: str, labels: str = MODEL, by: str = "model") -> str:
    return f"{rate(counter, labels, by)} and {most_counted(counter, labels, by)}"


def percentile(percent: int, histogram: str, by: str = "le") -> str:
    return f"histogram_quantile({percent / 100}, {rate(f'{histogram}_bucket', by=by)})"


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
    yield bytes_table(
        "Devices",
        "Each device by itself, now. Committed near the budget is normal under on-demand loading. "
        "Reclaimable is the idle pool and the idle models that could be evicted. Free and total "
        "are the device's own figures, so they count other processes.",
        "instance, device",
        {figure.capitalize(): device(figure) for figure in shown},
        height=5,
    )
    yield bytes_table(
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
    yield bytes_table(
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
        {"(all)": f"sum({depth})", "{{model}}": f"sum by (model) ({depth}) and {most_held(depth)}"},
    )
    yield lines(
        "Profile switches",
        "Times that a context changed its profile, for the ten models with the most. A switch is "
        "slow; more contexts make fewer, and user_managed none.",
        "ops",
        {"(all)": rate("profile_switches_total"), "{{model}}": top_rates("profile_switches_total")},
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
        .description("Who holds each device's memory, and how the models are serving.")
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
        "Memory now": holders(),
        "Peak and persisting, requested and committed": needs(),
        "The pool, and pressure on the budget": pressure(),
        "Traffic, on all of a server's devices": traffic(),
        "Loading, on all of a server's devices": loading(),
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
