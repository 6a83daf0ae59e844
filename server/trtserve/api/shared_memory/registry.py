"""The regions that callers have registered, by name. Only the event loop uses it.

Whoever calls it has checked the caller's rights. Its messages begin with Triton's words.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

from pydantic import BaseModel

from trtserve.api.shared_memory.region import Region
from trtserve.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    NotFoundError,
    UnsupportedRequestError,
)
from trtserve.protocol.json_data import show

MAX_REGIONS = 1024
MAX_MAPPED_BYTES = 1 << 40  # sparse objects could otherwise take all the server's address space
_MAX_NAME_LENGTH = 255


class RegionStatus(BaseModel):
    name: str
    key: str
    offset: int
    byte_size: int


def _close_in_a_thread(region: Region) -> None:
    asyncio.get_running_loop().run_in_executor(None, region.close)


class Registry:
    def __init__(
        self, *, is_on: bool, close: Callable[[Region], object] = _close_in_a_thread
    ) -> None:
        self.is_on = is_on
        self._close = close
        self._named: dict[str, Region] = {}
        self._open: set[Region] = set()  # with those in use whose names have been taken over
        self._leaving: set[Region] = set()  # unregistered, and still in use
        self._uses: Counter[Region] = Counter()

    def require_on(self) -> None:
        if not self.is_on:
            raise UnsupportedRequestError(
                "Client shared memory is disabled. Start the server with --allow-client-shm"
            )

    def register(self, name: str, key: str, offset: int, size_bytes: int) -> None:
        self.require_on()
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InvalidRequestError(
                f"the region's name is {show(name)}, expected 1 to {_MAX_NAME_LENGTH} characters"
            )
        if name in self._named and self._named[name] not in self._leaving:
            raise AlreadyExistsError(f"shared memory region '{name}' already in manager")
        region = Region(name, key, offset, size_bytes)
        mapped_bytes = size_bytes + sum(each.size_bytes for each in self._open)
        if len(self._open) >= MAX_REGIONS or mapped_bytes > MAX_MAPPED_BYTES:
            region.close()
            raise InvalidRequestError(
                f"failed to register shared memory region '{name}': there may be {MAX_REGIONS} "
                f"regions, of {MAX_MAPPED_BYTES} bytes in all. Unregister some"
            )
        self._named[name] = region
        self._open.add(region)

    def unregister(self, name: str) -> None:
        """Unregisters a region, or all for an empty name. An unknown one is no error.

        As in Triton, one that is in use stays until no request uses it.
        """
        self.require_on()
        for region in [each for each in self._named.values() if name in ("", each.name)]:
            self._leaving.add(region)
            self._close_if_left(region)

    def status(self, name: str) -> list[RegionStatus]:
        """Describes a region, or all for an empty name."""
        if name and name not in self._named:
            raise NotFoundError(f"Unable to find system shared memory region: {show(name)}")
        return [
            RegionStatus(name=x.name, key=x.key, offset=x.offset, byte_size=x.size_bytes)
            for x in ([self._named[name]] if name else self._named.values())
        ]

    def acquire(self, name: str) -> Region:
        """Returns a region, which stays open until it is released."""
        if (region := self._named.get(name)) is None:
            raise NotFoundError(f"Unable to find shared memory region: {show(name)}")
        self._uses[region] += 1
        return region

    def release(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self._uses[region] -= 1
            self._close_if_left(region)

    def close_all(self) -> None:
        """Closes the copies that a fork has of them."""
        while self._open:
            self._open.pop().close()

    def _close_if_left(self, region: Region) -> None:
        if region not in self._leaving or self._uses[region]:
            return
        self._leaving.remove(region)
        self._open.remove(region)
        del self._uses[region]
        if self._named.get(region.name) is region:
            del self._named[region.name]
        self._close(region)


def refuse_cuda() -> NoReturn:
    raise UnsupportedRequestError(
        "CUDA shared memory isn't supported. Use system shared memory, with --allow-client-shm, or "
        "send the tensors in the request"
    )


def cuda_status(name: str) -> list[None]:
    if name:
        raise NotFoundError(f"Unable to find cuda shared memory region: {show(name)}")
    return []
