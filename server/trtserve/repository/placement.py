"""Chooses the devices for a model, and loads it on them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn, TypeVar

from trtserve.backends.contract import Compiler
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import HostFullError, OutOfMemoryError, UnsupportedModelError
from trtserve.executor.executor import DeviceExecutor
from trtserve.memory.budget import Block
from trtserve.repository.admission import Ticket
from trtserve.repository.artifact import Artifact
from trtserve.repository.described import Described
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.loader import Loader
from trtserve.repository.servable import Artifacts, Copies, State
from trtserve.tuner.automatic import Learned

C = TypeVar("C", bound=Compiler)


def compilers_for(source: ModelSource, compilers: Sequence[C]) -> list[C]:
    """Returns those that suit a model: of the first one's kind, unless it asks for the CPU."""
    kind = "cpu" if source.config.device == "cpu" else compilers[0].capabilities.device_kind
    if suited := [each for each in compilers if each.capabilities.device_kind == kind]:
        return suited
    text = (
        "the CPU is opened only for a model that asks for it at start-up. "
        "Restart the server, or set `open_cpu`"
    )
    with source.locating_faults():
        raise UnsupportedModelError.at((("device",), text))


def devices_for(
    source: ModelSource, devices: Sequence[DeviceExecutor]
) -> tuple[list[DeviceExecutor], int]:
    """Returns the devices that suit a model, the preferred first, and how many it is loaded on."""
    config = source.config
    if config.ensemble or (config.backend and config.device == "cpu" and not config.memory_bytes):
        # It takes nothing of any budget, so the CPU needn't be open.
        return [devices[-1] if devices[-1].info.ordinal is None else devices[0]], 1
    backends = compilers_for(source, [each.backend for each in devices])
    suited = [each for each in devices if each.backend in backends]
    if backends[0].capabilities.device_kind == "cpu":
        return suited, 1
    if config.gpus and config.device is None and "replicas" not in config.model_fields_set:
        ids = (
            [each.info.id for each in suited]
            if config.gpus == "all"
            else [f"cuda:{each}" for each in config.gpus]
        )
        if listed := [each for each in suited if each.info.id in ids]:
            return listed, len(listed)
        _refuse(source, "gpus", list(config.gpus), suited)
    named = [each for each in suited if config.device in (None, "cuda", each.info.id)]
    if len(named) >= config.replicas:
        return named, config.replicas
    key, value = ("replicas", config.replicas) if named else ("device", config.device)
    return _refuse(source, key, value, suited)


def _refuse(
    source: ModelSource, key: str, value: object, suited: Sequence[DeviceExecutor]
) -> NoReturn:
    text = (
        f"got {value}, and the server uses only {', '.join(each.info.id for each in suited)}. "
        "See `enable_multi_gpu` and `preferred_gpu_ids` under `device` in its config"
    )
    with source.locating_faults():
        raise UnsupportedModelError.at(((key,), text))


class Placer:
    """Compiles one model for its devices, and loads it on as many as it asks for.

    It is for one try at one load. `devices` are in the order of preference.
    """

    def __init__(
        self,
        config: ServerConfig,
        cache: BuildCache,
        ticket: Ticket,
        devices: Sequence[DeviceExecutor],
        rebuilt: Artifacts | None = None,
    ) -> None:
        """`rebuilt` are to take the place of the model's own artifacts."""
        self.artifacts: Artifacts = {}
        self._rebuilt = rebuilt or {}
        self._config = config
        self._cache = cache
        self._ticket = ticket
        self._servable = ticket.servable
        self._devices = devices
        self._refusals: dict[DeviceExecutor, OutOfMemoryError] = {}

    def compile(self, sources: Sequence[ModelSource], *, is_demanded: bool) -> None:
        """Compiles for every model of GPU at once, so that all answer from the same file.

        Each uses its roomiest GPU, since a cramped build gives a slow plan. Where there is a
        choice of device it is measured too, so that the choice needs no trying.
        """
        try:
            for device in sorted(self._devices, key=DeviceExecutor.room_bytes, reverse=True):
                if (device.info.name, sources[0].version) not in self.artifacts:
                    self._compile_on(device, sources, is_demanded)
        finally:
            self._cache.trim()  # only now that every version's entries are held
        if not self.artifacts:
            raise self._refusal()

    def rebuild(self, source: ModelSource, learned: Learned) -> None:
        """Compiles one version with other profiles, for every model of GPU. It serves meanwhile."""
        try:
            for device in sorted(self._devices, key=DeviceExecutor.room_bytes, reverse=True):
                if (key := (device.info.name, source.version)) not in self.artifacts:
                    with device.loading():
                        claim = self._ticket.claim(device, may_evict=True)
                        loader = Loader(self._config, self._cache, claim)
                        self.artifacts[key] = loader.compile(source, learned)
        finally:
            self._cache.trim()

    def load(self, count: int, *, warms_up: bool) -> Copies:
        """Loads that many replicas. If it raises, nothing of it stays held."""
        devices = [each for each in self._devices if self._artifacts_for(each)]
        if count > 1:  # so that nothing is evicted for one replica if another can't fit
            devices = list(filter(self._could_hold, devices))
        revisions = {version: each.revision for (_, version), each in self.artifacts.items()}
        copies: Copies = {}
        with ExitStack() as undo:
            for device, may_evict in self._attempts(devices, count):
                if device in copies:
                    continue
                with self._trying(device, may_evict=may_evict, keeps=True) as loader:
                    versions, stats = self._artifacts_for(device), self._servable.stats
                    copies[device] = {
                        **loader.load_all(versions, stats, revisions, warms_up=warms_up)
                    }
                    for instance in copies[device].values():
                        undo.callback(instance.close)
                if len(copies) == count:
                    undo.pop_all()
                    return copies
        raise self._refusal()

    def set_aside(self, count: int, sizes: Sequence[int]) -> dict[DeviceExecutor, list[Block]]:
        """Enters blocks of those sizes on that many devices, each in an account of its own."""
        blocks: dict[DeviceExecutor, list[Block]] = {}
        with ExitStack() as undo:
            for device, may_evict in self._attempts(list(self._devices), count):
                if device in blocks:
                    continue
                with self._trying(device, may_evict=may_evict, keeps=True) as loader:
                    blocks[device] = [undo.enter_context(x) for x in loader.set_aside(sizes)]
                if len(blocks) == count:
                    undo.pop_all()
                    return blocks
        raise self._refusal()

    def _compile_on(
        self, device: DeviceExecutor, sources: Sequence[ModelSource], is_demanded: bool
    ) -> None:
        """Compiles each version, or reuses its artifact. Only a load call looks for changes."""
        name, own = device.info.name, []
        is_usable = Artifact.can_come_back if is_demanded else Artifact.is_current
        with self._trying(device, may_evict=True) as loader:
            for source in sources:
                known = (self._servable.artifacts | self._rebuilt).get((name, source.version))
                is_known = known and known.source == source and is_usable(known)
                own.append(known if known and is_known else loader.compile(source))
            for each in own if len(self._devices) > 1 else ():
                loader.measure(each)
            self.artifacts |= {(name, each.source.version): each for each in own}

    def _attempts(
        self, devices: list[DeviceExecutor], count: int
    ) -> Iterator[tuple[DeviceExecutor, bool]]:
        """Yields each device to try, with whether models may be evicted there.

        Nothing is evicted while another device has room. After that, a reload stays where it is,
        and any other load goes where the least recently used model is.
        """
        if len(devices) > count:
            yield from ((device, False) for device in devices)
            others = [each for each in self._ticket.admission.servables() if each.is_evictable]

            def least_used_ns(device: DeviceExecutor) -> float:
                there = (x for each in others for x in each.copies.get(device, {}).values())
                return min((instance.used_ns for instance in there), default=math.inf)

            devices.sort(key=lambda x: (x not in self._servable.copies, least_used_ns(x)))
        if len(devices) >= count:
            yield from ((device, True) for device in devices)

    def _could_hold(self, device: DeviceExecutor) -> bool:
        with self._trying(device, may_evict=True) as loader:
            loader.require_room(self._artifacts_for(device))
        return device not in self._refusals

    @contextmanager
    def _trying(
        self, device: DeviceExecutor, *, may_evict: bool, keeps: bool = False
    ) -> Iterator[Loader]:
        """Gives a loader. If it finds no room, that is noted, and the caller tries the next."""
        servable = self._servable
        # An old copy makes way only if it can be brought back.
        is_swap = servable.status.state is State.RELOADING
        old: list[Artifact | Described] = [
            *servable.artifacts.values(),
            *servable.described.values(),
        ]
        replaces = is_swap and all(each.is_loadable() for each in old)
        claim = self._ticket.claim(device, may_evict=may_evict, replaces=replaces)
        self._refusals.pop(device, None)
        try:
            with device.loading():
                yield Loader(self._config, self._cache, claim)
        except OutOfMemoryError as error:
            if isinstance(error, HostFullError):
                raise
            self._refusals[device], keeps = error.with_traceback(None), False
        if not keeps:
            claim.forget_promise()

    def _artifacts_for(self, device: DeviceExecutor) -> list[Artifact]:
        return [each for (name, _), each in self.artifacts.items() if name == device.info.name]

    def _refusal(self) -> OutOfMemoryError:
        if len(self._devices) == 1:
            return self._refusals[self._devices[0]]
        refused = (each for each in self._devices if each in self._refusals)
        return OutOfMemoryError("\n".join(f"on {x.info.id}, {self._refusals[x]}" for x in refused))
