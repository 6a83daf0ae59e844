"""Callers' shared memory with workers. The supervisor holds the regions, so they outlast a core.

A worker gets each region's descriptor at its first use, and makes its own copies in and out.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from trtserve.api.shared_memory.region import Region
from trtserve.api.shared_memory.registry import RegionStatus, Registry
from trtserve.processes.link import Descriptors, Link


class RegionLoans:
    """The regions that one worker has, in the supervisor. Each goes by its serial number."""

    def __init__(self, registry: Registry, descriptors: Descriptors) -> None:
        self._registry, self._descriptors = registry, descriptors
        self._sent: dict[int, Region] = {}
        self._uses: Counter[int] = Counter()

    @property
    def services(self) -> dict[str, Callable[..., Any]]:
        registry = self._registry
        own = registry.register, registry.unregister, registry.status, self.acquire, self.lend
        return {each.__name__: each for each in own}

    def acquire(self, name: str) -> int:
        region = self._registry.acquire(name)
        self._sent[region.serial] = region
        self._uses[region.serial] += 1
        return region.serial

    def lend(self, serial: int) -> tuple[int, tuple[str, str, int, int]]:
        region = self._sent[serial]
        place = region.name, region.key, region.offset, region.size_bytes
        return self._descriptors.send(region.descriptor), place

    def release(self, serials: Iterable[int]) -> None:
        self._uses -= (released := Counter(serials))
        self._registry.release([self._sent[each] for each in released.elements()])

    def release_all(self) -> None:
        self.release(list(self._uses.elements()))

    def recall(self, region: Region) -> bool:
        """Forgets a region that has been closed. Returns whether the worker may have it open."""
        return self._sent.pop(region.serial, None) is not None


class RemoteRegistry(Registry):
    """A worker's. Only its event loop uses it."""

    link: Link

    def __init__(self, descriptors: Descriptors, *, is_on: bool) -> None:
        super().__init__(is_on=is_on)
        self._descriptors = descriptors
        self._mapped: dict[int, Region] = {}

    def register(self, name: str, key: str, offset: int, size_bytes: int) -> None:
        self.link.call("register", name, key, offset, size_bytes)

    def unregister(self, name: str) -> None:
        self.link.call("unregister", name)

    def status(self, name: str) -> list[RegionStatus]:
        found: list[RegionStatus] = self.link.call("status", name)
        return found

    def acquire(self, name: str) -> Region:
        if (serial := self.link.call("acquire", name)) not in self._mapped:
            try:
                number, place = self.link.call("lend", serial)
                self._mapped[serial] = Region(*place, descriptor=self._descriptors.take(number))
            except BaseException:
                self.link.tell("release", [serial])
                raise
            self._mapped[serial].serial = serial
        return self._mapped[serial]

    def release(self, regions: Iterable[Region]) -> None:
        self.link.tell("release", [each.serial for each in regions])
        self.link.flush()  # before the answer, after which its caller may unregister them

    def drop(self, serial: int) -> None:
        if region := self._mapped.pop(serial, None):
            self._close(region)
