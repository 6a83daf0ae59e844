"""Compiles one model for its devices, and loads it on as many as it asks for."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import OutOfMemoryError
from trtserve.executor.executor import Device
from trtserve.repository.admission import Room, is_evictable
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.loader import Loader
from trtserve.repository.prepared import Prepared
from trtserve.repository.servable import Copies, Entry


class Placer:
    """For one load, on the loader's thread. `devices` are in the order of preference."""

    def __init__(
        self,
        config: ServerConfig,
        cache: BuildCache,
        entries: Callable[[], Iterable[Entry]],
        entry: Entry,
        devices: Sequence[Device],
    ) -> None:
        self.prepared: dict[tuple[str, str], Prepared] = {}  # as in Entry
        self._config = config
        self._cache = cache
        self._entries = entries
        self._entry = entry
        self._devices = devices
        self._refusals: dict[Device, OutOfMemoryError] = {}

    def prepare(self, sources: Sequence[ModelSource], *, is_demanded: bool) -> None:
        """For every model of GPU at once, so that all answer from the same file.

        Each uses its roomiest GPU, since a cramped build gives a slow plan. Where there is a
        choice of device it is measured too, so that the choice needs no trying.
        """
        try:
            self._prepare(sources, is_demanded=is_demanded)
        finally:
            self._cache.trim()  # only now that every version's entries are held

    def _prepare(self, sources: Sequence[ModelSource], *, is_demanded: bool) -> None:
        for device in sorted(self._devices, key=Device.room_bytes, reverse=True):
            name = device.info.name
            if (name, sources[0].version) in self.prepared:
                continue
            with self._trying(device, is_last_resort=True) as loader:
                own = [self._prepared(each, loader, is_demanded=is_demanded) for each in sources]
                for each in own if len(self._devices) > 1 else ():
                    loader.measure(each)
                self.prepared |= {(name, each.source.version): each for each in own}
        if not self.prepared:
            raise self._refusal()

    def load(self, count: int, *, warms_up: bool) -> Copies:
        """If it raises, nothing of it stays held."""
        devices = [each for each in self._devices if self._prepared_for(each)]
        if count > 1:  # so that nothing is evicted for one replica if another can't fit
            devices = list(filter(self._could_hold, devices))
        copies: Copies = {}
        with ExitStack() as undo:
            for device, is_last_resort in self._attempts(devices, count):
                if device in copies:
                    continue
                with self._trying(device, is_last_resort=is_last_resort) as loader:
                    versions = self._prepared_for(device)
                    copies[device] = loader.load_all(versions, self._entry.stats, warms_up=warms_up)
                    for model in copies[device].values():
                        undo.callback(model.close)
                if len(copies) == count:
                    undo.pop_all()
                    return copies
        raise self._refusal()

    def _attempts(self, devices: list[Device], count: int) -> Iterator[tuple[Device, bool]]:
        """Each device, with whether models may be evicted there.

        Nothing is evicted while another device has room. After that, a reload stays where it is,
        and any other load goes where the least recently used model is.
        """
        if len(devices) > count:
            yield from ((device, False) for device in devices)
            used_ns = dict.fromkeys(devices, math.inf)
            for other in filter(is_evictable, self._entries()):
                for model in other.models:
                    used_ns[model.device] = min(model.used_ns, used_ns.get(model.device, math.inf))
            devices.sort(key=lambda each: (each not in self._entry.copies, used_ns[each]))
        if len(devices) >= count:
            yield from ((device, True) for device in devices)

    def _could_hold(self, device: Device) -> bool:
        with self._trying(device, is_last_resort=True) as loader:
            loader.require_room(self._prepared_for(device))
        return device not in self._refusals

    @contextmanager
    def _trying(self, device: Device, *, is_last_resort: bool) -> Iterator[Loader]:
        """If there is no room, that is noted, and the caller goes on to the next device."""
        entry = self._entry
        # An old copy makes way only if it can be brought back.
        may_go = entry.is_swapping and all(each.is_loadable() for each in entry.prepared.values())
        room = Room(device, self._entries, entry, is_swap=may_go, is_last_resort=is_last_resort)
        self._refusals.pop(device, None)
        try:
            with device.loading():
                yield Loader(self._config, device, self._cache, room)
        except OutOfMemoryError as error:
            self._refusals[device] = error.with_traceback(None)

    def _prepared(self, source: ModelSource, loader: Loader, *, is_demanded: bool) -> Prepared:
        """An evicted model comes back as it was: only a load call looks for changes."""
        known = self._entry.prepared.get((loader.device.info.name, source.version))
        is_usable = Prepared.can_come_back if is_demanded else Prepared.is_current
        if known and known.source == source and is_usable(known):
            return known
        return loader.prepare(source)

    def _prepared_for(self, device: Device) -> list[Prepared]:
        return [each for (name, _), each in self.prepared.items() if name == device.info.name]

    def _refusal(self) -> OutOfMemoryError:
        if len(self._devices) == 1:
            return self._refusals[self._devices[0]]
        refused = (each for each in self._devices if each in self._refusals)
        return OutOfMemoryError("\n".join(f"on {x.info.id}, {self._refusals[x]}" for x in refused))
