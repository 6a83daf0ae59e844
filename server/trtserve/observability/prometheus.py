"""Every metric, worked out at scrape time from the ledger and the models' counts."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from trtserve import __version__
from trtserve.executor.stats import Histogram, ModelStats
from trtserve.observability.memory_report import MemoryReport, memory_report
from trtserve.repository.discovery.sources import UNKNOWN_MODEL
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable

Labels = tuple[str, ...]

_DEVICE = ("device",)
_MODEL = ("model", "version")
_MODEL_ON_DEVICE = (*_DEVICE, *_MODEL)
_PROFILE = (*_MODEL_ON_DEVICE, "profile", "strategy")

_FIGURES = {
    "peak_requested_bytes": "The most that the work has needed at any moment.",
    "peak_committed_bytes": "The most that has been held at any moment, in whole blocks.",
    "persisting_requested_bytes": "The most that has been needed between runs.",
    "persisting_committed_bytes": "The most that has been held between runs.",
    "requested_bytes": "What the work needs now.",
    "committed_bytes": "What is held now.",
}
_DEVICE_FIGURES = _FIGURES | {
    "budget_bytes": "The most that the server may hold.",
    "observed_bytes": "This process's use, as the device reports it.",
    "pinned_host_bytes": "Pinned host memory in the streams' staging buffers.",
    "pool_bytes": "The shared activation pool, leased or idle.",
    "idle_pool_bytes": "The part of the pool that no run has leased.",
    "idle_io_bytes": "The streams' I/O buffers that no run is using.",
    "in_transit_bytes": "Held by models that are being loaded or unloaded.",
    "reclaimable_bytes": "What could be given back now.",
    "total_bytes": "The device's size.",
    "free_bytes": "What the device reports as free, to any process.",
}
_PROCESS_FIGURES = {
    "resident_bytes": "The host memory that a Python model's process uses.",
    "private_bytes": "The part of that which no file or other process shares.",
    "device_bytes": "Its use of the GPU, as the device reports it.",
}
# By metric: the field of ModelStats, its units in one of the metric's, and the help text.
_SEQUENCE_FIGURES = {
    "sequences_open": ("open", "Sequences that have a slot."),
    "sequences_waiting": ("waiting", "Sequences that wait for a slot."),
    "sequence_state_bytes": ("state_bytes", "The host memory that open sequences' states take."),
}
_HISTOGRAMS = {
    "request_duration_seconds": ("request_ns", 1e9, "From a request's headers to its response."),
    "queue_duration_seconds": ("queue_ns", 1e9, "From queueing to the run that answered."),
    "compute_duration_seconds": ("compute_ns", 1e9, "For each request, the run that it was in."),
    "batch_rows": ("batch_rows", 1, "Rows in each run."),
}


class ServerCollector(Collector):
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def collect(self) -> Iterator[Metric]:
        yield from _memory(memory_report(self._repository))
        yield from self._devices()
        yield from self._models()

    def _devices(self) -> Iterator[Metric]:
        devices = self._repository.devices
        builds = {(__version__, each.backend.capabilities.name): 1 for each in devices}
        yield _gauge("build_info", "The server.", ("version", "backend"), builds)
        yield _gauge(
            "device_info",
            "A device.",
            (*_DEVICE, "name", "uuid"),
            {(each.info.id, each.info.name, each.info.uuid or ""): 1 for each in devices},
        )
        yield _counter(
            "memory_waits",
            "Times that a batch had to wait for memory.",
            _DEVICE,
            {(each.info.id,): each.scheduler.memory_waits for each in devices},
        )
        yield _counter(
            "memory_refusals",
            "Requests and loads that could never fit the budget.",
            _DEVICE,
            {(each.info.id,): each.scheduler.memory_refusals for each in devices},
        )

    def _models(self) -> Iterator[Metric]:
        repository = self._repository
        servables = list(repository.servables.values())
        stats: dict[Labels, ModelStats] = {
            (servable.name, version): each
            for servable in servables
            for version, each in servable.stats.items()
        }
        loaded = [
            ((each.name, each.version), each)
            for servable in servables
            for each in servable.instances
        ]

        outcomes = {
            (*labels, outcome): count
            for labels, each in (stats | {(UNKNOWN_MODEL, ""): repository.unknown_stats}).items()
            for outcome, count in each.outcomes.items()
        }
        yield _counter("requests", "Inference requests.", (*_MODEL, "outcome"), outcomes)
        runs: dict[Labels, int] = {
            (model.device_info.id, *labels, profile.name, str(profile.strategy)): 0
            for labels, model in loaded
            for profile in model.profiles
        }
        runs |= {
            (device_id, *labels, *profile): count
            for labels, each in stats.items()
            for (device_id, *profile), count in list(each.runs.items())
        }
        yield _counter("runs", "Runs that gave outputs.", _PROFILE, runs)
        ready = dict.fromkeys(stats, 0) | {labels: 1 for labels, _ in loaded}
        yield _gauge("model_ready", "1 if it is loaded.", _MODEL, ready)
        depths = {
            (servable.name, version): depth
            for servable in servables
            for version, depth in servable.queue_depths().items()
        }
        yield _gauge("queue_depth", "Requests waiting for a stream or a load.", _MODEL, depths)

        for name, field, text in (
            ("profile_switches", "profile_switches", "Times that a context changed its profile."),
            ("model_loads", "loads", "Loads that succeeded."),
            ("model_evictions", "evictions", "Unloads that made room for another model."),
        ):
            counts = {labels: getattr(each, field) for labels, each in stats.items()}
            yield _counter(name, text, _MODEL, counts)

        used = {labels: each for labels, each in stats.items() if any(each.outcomes.values())}
        for name, (field, per_unit, text) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"trtserve_{name}", text, labels=_MODEL)
            histograms = {labels: getattr(each, field) for labels, each in used.items()}
            _add_histograms(family, histograms, per_unit)
            yield family
        yield from _pipelines(servables)


def _pipelines(servables: Iterable[Servable]) -> Iterator[Metric]:
    restarts, text = {}, "For each step of an ensemble, from its sending to its answer."
    steps = HistogramMetricFamily(
        "trtserve_step_duration_seconds", text, labels=(*_MODEL, "step", "step_model")
    )
    for servable in servables:
        for version, source in servable.sources.items():
            labels, stats = (servable.name, version), servable.stats_of(version)
            if source.config.backend:
                restarts[labels] = stats.restarts
            for (number, model), times in stats.step_ns.items():
                bounds = [*(str(bound / 1e9) for bound in times.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(times.counts[:]), strict=True))
                steps.add_metric((*labels, str(number), model), buckets, times.total / 1e9)
    yield steps
    text = "Times that a Python model's process was started again."
    yield _counter("process_restarts", text, _MODEL, restarts)


def _memory(report: MemoryReport) -> Iterator[Metric]:
    devices: dict[Labels, object] = {(each.device,): each for each in report.devices}
    models = {(each.device, each.model, each.version): each for each in report.models}
    profiles = {
        (*labels, each.profile, each.strategy): each
        for labels, model in models.items()
        for each in model.profiles
    }
    yield from _figures("device", _DEVICE_FIGURES, _DEVICE, devices.items())
    yield from _figures("model", _FIGURES, _MODEL_ON_DEVICE, models.items())
    yield from _figures("profile", _FIGURES, _PROFILE, profiles.items())
    processes = {
        (*labels, each.process): each
        for labels, model in models.items()
        for each in model.processes or ()
    }
    names = (*_MODEL_ON_DEVICE, "process")
    yield from _figures("process", _PROCESS_FIGURES, names, processes.items())
    for name, (field, text) in _SEQUENCE_FIGURES.items():
        values = {(each.model, each.version): getattr(each, field) for each in report.sequences}
        yield _gauge(name, text, _MODEL, values)
    kinds = {
        (each.device, kind): size_bytes
        for each in report.devices
        for kind, size_bytes in each.by_kind.items()
    }
    yield _gauge("device_memory_held_bytes", "Held now, by kind.", (*_DEVICE, "kind"), kinds)
    held = {
        (*labels, kind): size_bytes
        for labels, model in models.items()
        for kind, size_bytes in model.by_kind.items()
    }
    yield _gauge("model_memory_held_bytes", "Held now, by kind.", (*_MODEL_ON_DEVICE, "kind"), held)


def _figures(
    level: str, figures: Mapping[str, str], names: Labels, rows: Iterable[tuple[Labels, object]]
) -> Iterator[Metric]:
    for figure, text in figures.items():
        values = {labels: getattr(row, figure) for labels, row in rows}
        known = {labels: value for labels, value in values.items() if value is not None}
        yield _gauge(f"{level}_memory_{figure}", text, names, known)


def _gauge(name: str, text: str, names: Labels, values: Mapping[Any, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"trtserve_{name}", text, labels=names), values)


def _counter(name: str, text: str, names: Labels, values: Mapping[Any, int]) -> Metric:
    return _filled(CounterMetricFamily(f"trtserve_{name}", text, labels=names), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, int]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def _add_histograms(
    family: Metric, histograms: Mapping[Labels, Histogram], per_unit: float
) -> None:
    """Adds histograms' samples directly, not by `add_metric`, since they are most of a scrape."""
    bucket, count, total = (f"{family.name}_{part}" for part in ("bucket", "count", "sum"))
    bounds: list[str] = []
    for (model, version), histogram in histograms.items():
        bounds = bounds or [*(str(bound / per_unit) for bound in histogram.bounds), "+Inf"]
        counts, labels = list(accumulate(histogram.counts[:])), {"model": model, "version": version}
        family.samples += [
            Sample(bucket, {"le": bound, "model": model, "version": version}, value)
            for bound, value in zip(bounds, counts, strict=True)
        ]
        family.samples.append(Sample(count, labels, counts[-1]))
        family.samples.append(Sample(total, labels, histogram.total / per_unit))
