"""The body of GET /v2/status: all that the status page shows, at one instant.

Counts are since the server's start. A reader gets rates from the difference between two reports.
"""

import time
import uuid
from dataclasses import dataclass
from enum import StrEnum

from trtserve import __version__
from trtserve.observability.memory_report import MemoryReport, memory_report
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry, State
from trtserve.scheduler.stats import BOUNDS_NS, ModelStats
from trtserve.spec.profiles import Strategy

_INSTANCE = uuid.uuid4().hex


class Standing(StrEnum):
    """Triton's UNAVAILABLE would say the same of a broken model and of one that is evicted."""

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


@dataclass(frozen=True, kw_only=True)
class StatusReport:
    schema_version: int
    version: str
    instance: str  # counts and clocks compare only within one
    clock_ns: int
    why_not_ready: str | None = None
    latency_bounds_ns: tuple[int, ...]
    devices: list[DeviceStatus]
    models: list[ModelStatus]
    memory: MemoryReport


def status_report(repository: Repository) -> StatusReport:
    """Any thread may call it."""
    return StatusReport(
        schema_version=1,
        version=__version__,
        instance=_INSTANCE,
        clock_ns=time.monotonic_ns(),
        why_not_ready=repository.why_not_ready,
        latency_bounds_ns=BOUNDS_NS,
        devices=[
            DeviceStatus(
                each.info.id, each.info.name, each.backend.capabilities.name, each.info.stream_count
            )
            for each in repository.devices
        ],
        models=[
            _model_status(entry, version)
            for entry in repository.entries.values()
            for version in entry.sources or [None]
        ],
        memory=memory_report(repository),
    )


def _model_status(entry: Entry, version: str | None) -> ModelStatus:
    stats = entry.stats_of(version) if version else ModelStats()
    prepared = entry.any_prepared(version) if version else None
    profiles = prepared.compiled.recipe.profiles if prepared else ()
    standing, reason = _standing(entry), entry.reason
    if standing is Standing.READY and not entry.has_failed:
        reason = ""  # an eviction may have begun between the two reads
    return ModelStatus(
        model=entry.name,
        version=version,
        state=standing,
        reason=reason or None,
        strategies={each.name: each.strategy for each in profiles},
        queue_depth=entry.queue_depths()[version] if version else 0,
        requests=stats.outcomes.copy(),
        latency_counts=stats.request_ns.counts.copy(),
        latency_total_ns=stats.request_ns.total,
    )


def _standing(entry: Entry) -> Standing:
    state, is_swapping = entry.state, entry.is_swapping
    if state and state is not State.UNAVAILABLE:
        return Standing[state.name]
    if is_swapping:  # its old copy has gone first, to make room
        return Standing.LOADING
    if entry.has_failed:
        return Standing.FAILED
    if state is None and entry.reason:  # it waits for its turn at start-up
        return Standing.LOADING
    return Standing.ON_DEMAND if entry.loads_on_demand else Standing.UNLOADED
