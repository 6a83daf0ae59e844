"""Triton's `nv_*` metrics, under their exact names.

They are written by hand: prometheus-client would add `_total` to each counter, and use exponents,
which perf_analyzer misreads.
"""

import re
from collections.abc import Callable, Iterator, Mapping

import psutil

from trtserve.executor.stats import ModelStats
from trtserve.observability.exposition import Series, escape
from trtserve.observability.turns import Turns
from trtserve.repository.repository import Repository

# By Triton's reason. It doesn't count a request that fails validation.
_FAILURES: dict[str, Callable[[ModelStats], int]] = {
    "REJECTED": lambda x: x.outcomes["timeout"],
    "CANCELED": lambda x: x.outcomes["cancelled"],
    "BACKEND": lambda x: x.outcomes["error"] + x.refused_by_model,
    "OTHER": lambda x: x.outcomes["rejected"],
}
_COUNTERS: dict[str, tuple[str, Callable[[ModelStats], int]]] = {
    "request_success": ("Requests that succeeded.", lambda x: x.outcomes["success"]),
    "count": ("Rows that were run.", lambda x: x.batch_rows.total),
    "exec_count": ("Runs.", lambda x: sum(x.batch_rows.counts)),
    "request_duration_us": ("Time in successful requests.", lambda x: x.request_ns.total // 1000),
    "queue_duration_us": (
        "Time that successful requests spent in the queue.",
        lambda x: x.queue_ns.total // 1000,
    ),
    "compute_input_duration_us": (
        "For each request, its run's time in getting a context and memory.",
        lambda x: x.request_times.input_ns // 1000,
    ),
    "compute_infer_duration_us": (
        "For each request, its run's time in running, with the copies.",
        lambda x: x.request_times.infer_ns // 1000,
    ),
    "compute_output_duration_us": (
        "For each request, its run's time in splitting the outputs.",
        lambda x: x.request_times.output_ns // 1000,
    ),
}


class TritonMetrics:
    """Writes the groups of series that the config asks for. Any thread may scrape."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cpu_s = _cpu_seconds() if "cpu" in repository.config.triton_metrics else (0.0, 0.0)

    def text(self, turns: Turns | None = None) -> bytes:
        chosen, turns = self._repository.config.triton_metrics, turns or Turns()
        groups = {"inference": self._inference(turns), "gpu": self._gpus(), "cpu": self._cpu()}
        return b"".join(each for name, group in groups.items() if name in chosen for each in group)

    def _inference(self, turns: Turns) -> Iterator[bytes]:
        models: dict[str, ModelStats] = {}
        pending: dict[str, int] = {}
        failures: dict[str, int] = {}
        for servable in turns.over(list(self._repository.servables.values())):
            depths = servable.queue_depths()
            for version, stats in servable.stats.items():
                source = servable.sources.get(version)
                tags = source.triton.message.metric_tags if source and source.triton else {}
                labels = {
                    "_" + re.sub(r"[^a-zA-Z0-9_]", "_", key): tags[key] for key in sorted(tags)
                }
                # In the order of their names, a failure's reason comes between these two.
                lead = format_labels(labels | {"model": servable.name})[1:-1]
                end = f'version="{escape(version)}"'
                models[f"{lead},{end}"], pending[f"{lead},{end}"] = stats, depths[version]
                for reason, read in _FAILURES.items():
                    failures[f'{lead},reason="{reason}",{end}'] = read(stats)
        for name, (text, read) in _COUNTERS.items():
            series = ((labels, read(stats)) for labels, stats in turns.over(models.items()))
            yield from _family(f"nv_inference_{name}", "counter", text, series)
        for name, kind, text, counts in (
            ("request_failure", "counter", "Requests that failed.", failures),
            ("pending_request_count", "gauge", "Requests that wait.", pending),
        ):
            yield from _family(f"nv_inference_{name}", kind, text, turns.over(counts.items()))
        loads = ((labels, stats.load_s) for labels, stats in turns.over(models.items()))
        yield from _family("nv_model_load_duration_secs", "gauge", "Its last load.", loads)

    def _gpus(self) -> Iterator[bytes]:
        gpus = [
            (f'gpu_uuid="{escape(each.info.uuid)}"', each.backend.gauges(), each.backend.activity())
            for each in self._repository.devices
            if each.info.uuid
        ]
        for name, text, values in (
            (
                "utilization",
                "The share of the time that it is busy.",
                [x.busy_share for *_, x in gpus],
            ),
            ("memory_total_bytes", "Its size.", [x.total_bytes for _, x, _ in gpus]),
            (
                "memory_used_bytes",
                "By any process.",
                [x.total_bytes - x.free_bytes for _, x, _ in gpus],
            ),
            ("power_usage", "In watts.", [x.power_w for *_, x in gpus]),
            ("power_limit", "In watts.", [x.power_limit_w for *_, x in gpus]),
        ):
            yield from _family(
                f"nv_gpu_{name}", "gauge", text, zip((x[0] for x in gpus), values, strict=True)
            )
        energies = ((labels, activity.energy_j) for labels, _, activity in gpus)
        yield from _family(
            "nv_energy_consumption", "counter", "In joules, since the start.", energies
        )

    def _cpu(self) -> Iterator[bytes]:
        before, now, memory = self._cpu_s, _cpu_seconds(), psutil.virtual_memory()
        self._cpu_s, idle_s, total_s = now, now[0] - before[0], now[1] - before[1]
        busy_share = min(max(1 - idle_s / total_s, 0), 1) if total_s > 0 else 0
        for name, text, value in (
            ("utilization", "Of the host's cores, since the last scrape.", busy_share),
            ("memory_total_bytes", "The host's.", memory.total),
            ("memory_used_bytes", "By any process.", memory.total - memory.available),
        ):
            yield from _family(f"nv_cpu_{name}", "gauge", text, [("", value)])


def _cpu_seconds() -> tuple[float, float]:
    """Returns the idle and the total time. Linux counts a guest's under `user` or `nice` too."""
    times: dict[str, float] = psutil.cpu_times()._asdict()
    total_s = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return times["idle"] + times.get("iowait", 0), total_s


def _family(name: str, kind: str, text: str, series: Series) -> Iterator[bytes]:
    """Yields one metric's lines. A figure that can't be given is left out."""
    lines = [
        f"{name}{labels and f'{{{labels}}}'} {x if isinstance(x, int) else format(x, 'f')}\n"
        for labels, x in series
        if x is not None
    ]
    if lines:
        yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n{''.join(lines)}".encode()


def format_labels(labels: Mapping[str, str]) -> str:
    pairs = ",".join(f'{key}="{escape(labels[key])}"' for key in sorted(labels))
    return f"{{{pairs}}}" if pairs else ""
