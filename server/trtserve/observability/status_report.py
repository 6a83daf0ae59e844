"""The body of GET /v2/status: the ledger, and each model's state and counts, for the status page.

Counts are since the server's start. A reader gets rates from the difference between two reports.
"""

import os
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Any

import orjson
from pydantic import TypeAdapter

from trtserve import __version__
from trtserve.executor.stats import BOUNDS_NS, ModelStats
from trtserve.observability.memory_report import MemoryReport, ModelMemory, memory_report
from trtserve.observability.turns import Turns
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable, State, Status
from trtserve.spec.profiles import Strategy

_INSTANCE = uuid.uuid4().hex
_MAX_REASON_CHARACTERS = 8000


class Standing(StrEnum):
    """A model's state on the status page, where a broken model and an evicted one must differ."""

    READY = "ready"
    LOADING = "loading"
    UNLOADING = "unloading"
    ON_DEMAND = "on_demand"  # its next request loads it
    UNLOADED = "unloaded"
    FAILED = "failed"


@dataclass(frozen=True)
class DeviceStatus:
    device: str
    name: str
    backend: str
    lanes: int  # the count of streams


@dataclass(frozen=True)
class StepStatus:
    step: int
    model: str
    count: int
    total_ns: int  # from its sending to its answer


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    model: str
    version: str | None = None  # it has none if its config can't be read
    state: Standing
    reason: str | None = None  # beside `ready`, why a reload failed
    strategies: dict[str, Strategy]  # by profile, once it has been compiled
    queue_depth: int
    requests: dict[str, int]  # by outcome
    latency_counts: list[int]  # of successes, for each bound and then above the last
    latency_total_ns: int
    loads: int
    evictions: int
    steps: list[StepStatus] | None = None  # an ensemble's, once it has been loaded
    fault: str | None = None  # beside `ready`: its process or one of its steps can't answer


@dataclass(frozen=True, kw_only=True)
class StatusReport:
    schema_version: int
    version: str
    instance: str  # counts and clocks compare only within one
    clock_ns: int
    why_not_ready: str | None = None
    load: str  # as --load
    latency_bounds_ns: tuple[int, ...]
    devices: list[DeviceStatus]
    models: list[ModelStatus]
    unknown_requests: dict[str, int]  # by outcome: for no known model, or one that can't be read
    memory: MemoryReport


def status_json(repository: Repository) -> bytes:
    """Writes a StatusReport as JSON. Call it off the event loop, since it pauses.

    It is encoded here, a model at a time, because encoding or pickling a thousand in one call
    would keep the GIL from the requests throughout.
    """
    report = _snapshot(repository, turns := Turns())
    outline = replace(report, models=[], memory=replace(report.memory, models=[]))
    document = _adapter(StatusReport).dump_python(outline, mode="json", exclude_none=True)
    document["models"] = _encoded(ModelStatus, turns.over(report.models))
    document["memory"]["models"] = _encoded(ModelMemory, turns.over(report.memory.models))
    return orjson.dumps(document)


def _encoded(kind: type, items: Iterable[object]) -> list[orjson.Fragment]:
    return [orjson.Fragment(_adapter(kind).dump_json(each, exclude_none=True)) for each in items]


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _snapshot(repository: Repository, turns: Turns) -> StatusReport:
    return StatusReport(
        schema_version=1,
        version=__version__,
        instance=f"{_INSTANCE}-{os.getpid()}",  # a restarted core is a fork, with new counts
        clock_ns=time.monotonic_ns(),
        why_not_ready=repository.why_not_ready,
        load=repository.config.load,
        latency_bounds_ns=BOUNDS_NS,
        devices=[
            DeviceStatus(
                each.info.id, each.info.name, each.backend.capabilities.name, each.info.stream_count
            )
            for each in repository.devices
        ],
        models=[
            _model_status(repository, servable, version)
            for servable in turns.over(repository.servables.values())
            for version in servable.sources or [None]
        ],
        unknown_requests=repository.unknown_stats.outcomes.copy(),
        memory=memory_report(repository, turns),
    )


def _model_status(repository: Repository, servable: Servable, version: str | None) -> ModelStatus:
    stats = servable.stats_of(version) if version else ModelStats()
    artifact = servable.artifact(version) if version else None
    profiles = artifact.compiled.recipe.profiles if artifact else ()
    status = servable.status
    return ModelStatus(
        model=servable.name,
        version=version,
        state=_standing(status, servable.loads_on_demand),
        reason=_as_text(status.reason),
        strategies={each.name: each.strategy for each in profiles},
        queue_depth=servable.queue_depths()[version] if version else 0,
        requests=stats.outcomes.copy(),
        latency_counts=stats.request_ns.counts.copy(),
        latency_total_ns=stats.request_ns.total,
        loads=stats.loads,
        evictions=stats.evictions,
        steps=[StepStatus(*key, sum(x.counts), x.total) for key, x in stats.step_ns.items()]
        or None,
        fault=_as_text(repository.why_not_serving(servable))
        if servable.described and servable.copies
        else None,
    )


def _as_text(reason: str | None) -> str | None:
    """A model's own code may raise an error of any length, or one that isn't valid Unicode."""
    if not reason:
        return None
    cut = reason[:_MAX_REASON_CHARACTERS] + "..." * (len(reason) > _MAX_REASON_CHARACTERS)
    return cut.encode(errors="backslashreplace").decode()


def _standing(status: Status, loads_on_demand: bool) -> Standing:
    if status.state in (State.READY, State.RELOADING):
        return Standing.READY
    if status.state is State.UNLOADING:
        return Standing.UNLOADING
    awaits_start = status.state is State.NEW and status.reason
    if awaits_start or status.state in (State.LOADING, State.SWAPPING):
        return Standing.LOADING
    if status.has_failed:
        return Standing.FAILED
    return Standing.ON_DEMAND if loads_on_demand else Standing.UNLOADED
