"""Every metric, worked out at scrape time from the ledger and the models' counts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from trtserve import __version__
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.stats import ModelStats
from trtserve.observability.exposition import Exposition, labeller
from trtserve.observability.memory_report import MemoryReport, memory_report
from trtserve.observability.turns import Turns
from trtserve.repository.discovery.sources import UNKNOWN_MODEL
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable

_of_build = labeller("version", "backend")
_of_device = labeller("device")
_of_device_info = labeller("device", "name", "uuid")
_of_device_kind = labeller("device", "kind")
_of_model = labeller("model", "version")
_of_outcome = labeller("model", "version", "outcome")
_of_step = labeller("model", "version", "step", "step_model")
_of_copy = labeller("device", "model", "version")
_of_copy_kind = labeller("device", "model", "version", "kind")
_of_process = labeller("device", "model", "version", "process")
_of_profile = labeller("device", "model", "version", "profile", "strategy")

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
_SEQUENCE_FIGURES = {
    "sequences_open": ("open", "Sequences that have a slot."),
    "sequences_waiting": ("waiting", "Sequences that wait for a slot."),
    "sequence_state_bytes": ("state_bytes", "The host memory that open sequences' states take."),
}
# By metric: the field of ModelStats, its units in one of the metric's, and the help text.
_HISTOGRAMS = {
    "request_duration_seconds": ("request_ns", 1e9, "From a request's headers to its response."),
    "queue_duration_seconds": ("queue_ns", 1e9, "From queueing to the run that answered."),
    "compute_duration_seconds": ("compute_ns", 1e9, "For each request, the run that it was in."),
    "batch_rows": ("batch_rows", 1, "Rows in each run."),
}


def server_metrics(repository: Repository, turns: Turns) -> list[bytes]:
    """Returns the text of the server's own series, in parts. Any thread may call it."""
    page, servables = Exposition("trtserve_", turns), list(repository.servables.values())
    _memory(page, memory_report(repository, turns), turns)
    _devices(page, repository.devices)
    _models(page, servables, repository.unknown_stats, turns)
    _pipelines(page, servables, turns)
    return page.parts


def _devices(page: Exposition, devices: Sequence[DeviceExecutor]) -> None:
    builds = {_of_build(__version__, each.backend.capabilities.name): 1 for each in devices}
    page.gauge("build_info", "The server.", builds.items())
    page.gauge(
        "device_info",
        "A device.",
        ((_of_device_info(x.info.id, x.info.name, x.info.uuid or ""), 1) for x in devices),
    )
    page.counter(
        "memory_waits",
        "Times that a batch had to wait for memory.",
        ((_of_device(each.info.id), each.scheduler.memory_waits) for each in devices),
    )
    page.counter(
        "memory_refusals",
        "Requests and loads that could never fit the budget.",
        ((_of_device(each.info.id), each.scheduler.memory_refusals) for each in devices),
    )


def _models(
    page: Exposition, servables: Sequence[Servable], unknown: ModelStats, turns: Turns
) -> None:
    versions = [
        (servable.name, version, each)
        for servable in turns.over(servables)
        for version, each in servable.stats.items()
    ]
    outcomes = (
        (_of_outcome(name, version, outcome), count)
        for name, version, each in (*versions, (UNKNOWN_MODEL, "", unknown))
        for outcome, count in each.outcomes.items()
    )
    page.counter("requests", "Inference requests.", outcomes)

    stats = {_of_model(name, version): each for name, version, each in turns.over(versions)}
    ready, runs = dict.fromkeys(stats, 0), {}
    for model in (x for servable in turns.over(servables) for x in servable.instances):
        ready[_of_model(model.name, model.version)] = 1
        own = model.device_info.id, model.name, model.version
        runs.update({_of_profile(*own, x.name, str(x.strategy)): 0 for x in model.profiles})
    for name, version, each in turns.over(versions):
        for (device_id, *profile), count in list(each.runs.items()):
            runs[_of_profile(device_id, name, version, *profile)] = count
    page.counter("runs", "Runs that gave outputs.", runs.items())
    page.gauge("model_ready", "1 if it is loaded.", ready.items())
    depths = (
        (_of_model(servable.name, version), depth)
        for servable in turns.over(servables)
        for version, depth in servable.queue_depths().items()
    )
    page.gauge("queue_depth", "Requests waiting for a stream or a load.", depths)

    for name, field, text in (
        ("profile_switches", "profile_switches", "Times that a context changed its profile."),
        ("model_loads", "loads", "Loads that succeeded."),
        ("model_evictions", "evictions", "Unloads that made room for another model."),
    ):
        page.counter(name, text, _column(stats, field))

    used = {labels: x for labels, x in turns.over(stats.items()) if any(x.outcomes.values())}
    for name, (field, per_unit, text) in _HISTOGRAMS.items():
        page.histogram(name, text, _column(used, field), per_unit)


def _pipelines(page: Exposition, servables: Iterable[Servable], turns: Turns) -> None:
    restarts, steps = {}, {}
    for servable in turns.over(servables):
        for version, source in servable.sources.items():
            stats = servable.stats_of(version)
            if source.config.backend:
                restarts[_of_model(servable.name, version)] = stats.restarts
            for (number, model), times in stats.step_ns.items():
                steps[_of_step(servable.name, version, str(number), model)] = times
    text = "For each step of an ensemble, from its sending to its answer."
    page.histogram("step_duration_seconds", text, steps.items(), 1e9)
    text = "Times that a Python model's process was started again."
    page.counter("process_restarts", text, restarts.items())


def _memory(page: Exposition, report: MemoryReport, turns: Turns) -> None:
    devices = {_of_device(each.device): each for each in report.devices}
    models, profiles, processes = {}, {}, {}
    for model in turns.over(report.models):
        own = model.device, model.model, model.version
        models[_of_copy(*own)] = model
        for profile in model.profiles:
            profiles[_of_profile(*own, profile.profile, profile.strategy)] = profile
        for process in model.processes or ():
            processes[_of_process(*own, process.process)] = process
    _figures(page, "device", _DEVICE_FIGURES, devices)
    _figures(page, "model", _FIGURES, models)
    _figures(page, "profile", _FIGURES, profiles)
    _figures(page, "process", _PROCESS_FIGURES, processes)
    sequences = {_of_model(x.model, x.version): x for x in turns.over(report.sequences)}
    for name, (field, text) in _SEQUENCE_FIGURES.items():
        page.gauge(name, text, _column(sequences, field))
    kinds = (
        (_of_device_kind(each.device, kind), size_bytes)
        for each in report.devices
        for kind, size_bytes in each.by_kind.items()
    )
    page.gauge("device_memory_held_bytes", "Held now, by kind.", kinds)
    held = (
        (_of_copy_kind(each.device, each.model, each.version, kind), size_bytes)
        for each in models.values()
        for kind, size_bytes in each.by_kind.items()
    )
    page.gauge("model_memory_held_bytes", "Held now, by kind.", held)


def _figures(
    page: Exposition, level: str, figures: Mapping[str, str], rows: Mapping[str, object]
) -> None:
    for figure, text in figures.items():
        page.gauge(f"{level}_memory_{figure}", text, _column(rows, figure))


def _column(rows: Mapping[str, object], field: str) -> Iterator[tuple[str, Any]]:
    return ((labels, getattr(row, field)) for labels, row in rows.items())
