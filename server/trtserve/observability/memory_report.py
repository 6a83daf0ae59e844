"""The ledger at one instant, by device, model and profile: the body of GET /v2/memory.

The metrics and the start-up summary are drawn from it too. A figure that can't be given is None,
and absent on the wire.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trtserve.executor.declared import DeclaredInstance
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.memory.ledger import Account, Figures, Kind, Statement
from trtserve.observability.turns import Turns
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Instance, Servable
from trtserve.scheduler.scheduler import Growth
from trtserve.spec.profiles import Strategy


@dataclass(frozen=True, kw_only=True)
class ProfileMemory(Figures):
    profile: str
    strategy: Strategy
    activation_bytes: int | None = None  # one run at the profile's largest shapes


@dataclass(frozen=True)
class ProcessMemory:
    """What a Python model's process really uses. None of it is in the ledger."""

    process: str
    pid: int
    resident_bytes: int
    private_bytes: int  # of those, what no file or other process shares
    device_bytes: int | None = None  # on a GPU that can attribute it


@dataclass(frozen=True, kw_only=True)
class ModelMemory(Figures):
    model: str
    version: str
    device: str
    weights_bytes: int
    by_kind: dict[Kind, int]
    pinned: bool
    in_flight: int
    last_used: float | None = None
    profiles: list[ProfileMemory]
    processes: list[ProcessMemory] | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceMemory(Figures):
    device: str
    budget_bytes: int
    total_bytes: int
    free_bytes: int
    observed_bytes: int | None = None
    pinned_host_bytes: int | None = None
    pool_bytes: int
    reclaimable_bytes: int
    idle_pool_bytes: int
    idle_io_bytes: int
    in_transit_bytes: int  # of models that are being loaded or unloaded
    by_kind: dict[Kind, int]
    pool_grown_by: Growth | None = None


@dataclass(frozen=True)
class SequenceMemory:
    """A model's sequences. Their states are in host memory, and stay while it is evicted."""

    model: str
    version: str
    open: int
    waiting: int  # for a slot
    slots: int
    state_bytes: int


@dataclass(frozen=True)
class MemoryReport:
    schema_version: int
    devices: list[DeviceMemory]
    models: list[ModelMemory]
    sequences: list[SequenceMemory]


def memory_report(repository: Repository, turns: Turns | None = None) -> MemoryReport:
    """Reads the ledger. Any thread may call it. `turns` are those of the report that it is for."""
    turns, servables = turns or Turns(), list(repository.servables.values())
    report = MemoryReport(schema_version=1, devices=[], models=[], sequences=[])
    for device in repository.devices:
        whole, models = _device_memory(device, servables, turns)
        report.devices.append(whole)
        report.models.extend(models)
    for servable in turns.over(servables):
        report.sequences.extend(_sequences(servable))
    return report


def _sequences(servable: Servable) -> Iterator[SequenceMemory]:
    name, batchers = servable.name, servable.sequences
    for version, source in servable.sources.items():
        if source.config.sequences and version not in batchers:
            yield SequenceMemory(name, version, 0, 0, source.config.slot_count, 0)
    for version, each in batchers.items():
        if each.limits and (each or version in servable.sources):
            counts = each.open_count, each.backlog_count, each.limits.slot_count
            yield SequenceMemory(name, version, *counts, each.state_bytes)


def _device_memory(
    device: DeviceExecutor, servables: Iterable[Servable], turns: Turns
) -> tuple[DeviceMemory, list[ModelMemory]]:
    ledger, memory = device.budget.ledger, device.scheduler.memory
    loaded = [
        (each, servable)
        for servable in turns.over(servables)
        for each in servable.copies.get(device, {}).values()
    ]
    models = [model for model, _ in loaded]
    accounts = [ledger.device, memory.pool.account, memory.buffers.account]
    for model in turns.over(models):
        accounts += [model.account, *model.profile_accounts]
    statements = dict(turns.over(ledger.statements(accounts)))

    whole, pool, buffers = (statements[account] for account in accounts[:3])
    held_bytes = {x: statements[x.account].figures.committed_bytes for x in turns.over(models)}
    idle_bytes = pool.figures.committed_bytes + buffers.figures.committed_bytes
    evictable = (
        model
        for model, servable in turns.over(loaded)
        if servable.is_evictable and not model.in_flight
    )
    gauges = device.backend.gauges()
    device_memory = DeviceMemory(
        **vars(whole.figures),
        device=device.info.id,
        budget_bytes=device.budget.limit_bytes,
        total_bytes=gauges.total_bytes,
        free_bytes=gauges.free_bytes,
        observed_bytes=gauges.observed_bytes,
        pinned_host_bytes=gauges.pinned_host_bytes,
        pool_bytes=pool.kept_bytes,
        reclaimable_bytes=pool.figures.committed_bytes
        + sum(held_bytes[each] for each in evictable),
        idle_pool_bytes=pool.figures.committed_bytes,
        idle_io_bytes=buffers.figures.committed_bytes,
        in_transit_bytes=whole.figures.committed_bytes - idle_bytes - sum(held_bytes.values()),
        by_kind=whole.by_kind,
        pool_grown_by=device.scheduler.pool_grown_by,
    )
    return device_memory, [_model_memory(device, *each, statements) for each in turns.over(loaded)]


def _model_memory(
    device: DeviceExecutor,
    model: Instance,
    servable: Servable,
    statements: dict[Account, Statement],
) -> ModelMemory:
    statement, is_engine = statements[model.account], isinstance(model, ModelInstance)
    return ModelMemory(
        **vars(statement.figures),
        model=model.name,
        version=model.version,
        device=model.device_info.id,
        weights_bytes=statement.by_kind[Kind.WEIGHTS],
        by_kind=statement.by_kind,
        pinned=model.pinned,
        in_flight=model.in_flight if is_engine else model.in_flight + servable.open_count,
        last_used=model.last_used_s,
        profiles=_profiles(model, statements) if isinstance(model, ModelInstance) else [],
        processes=None if isinstance(model, ModelInstance) else _processes(device, model),
    )


def _profiles(model: ModelInstance, statements: dict[Account, Statement]) -> list[ProfileMemory]:
    return [
        ProfileMemory(
            **vars(statements[model.profile_accounts[index]].figures),
            profile=profile.name,
            strategy=profile.strategy,
            activation_bytes=model.needs.sizes[index].at_max_bytes,
        )
        for index, profile in enumerate(model.profiles)
    ]


def _processes(device: DeviceExecutor, model: DeclaredInstance) -> list[ProcessMemory]:
    found = []
    for name, pid in model.processes:
        with suppress(psutil.Error):  # it has just ended
            used = psutil.Process(pid).memory_info()
            private_bytes = used.rss - getattr(used, "shared", 0)
            device_bytes = device.backend.observed_bytes_of(pid)
            found.append(ProcessMemory(name, pid, used.rss, private_bytes, device_bytes))
    return found
