"""The host as a device: its memory, its threads and its instruction sets."""

import contextlib
import mmap
import os
import platform
import sys
from collections.abc import Iterator

import numpy as np
import psutil

from trtserve.errors import OutOfMemoryError


class HostAllocator:
    """Allocates blocks of host memory.

    Each block is a mapping of its own, so freeing it gives the memory back to the system.
    """

    def __init__(self, *, is_lazy: bool = False) -> None:
        """With `is_lazy`, a block takes only the pages that are used. That is for no ledger."""
        self._is_lazy = is_lazy
        self._mappings: dict[int, mmap.mmap] = {}

    def allocate(self, size_bytes: int) -> int:
        try:
            mapping = _private_mapping(size_bytes)
        except OSError as error:
            raise OutOfMemoryError(
                f"the host refused {size_bytes} bytes of memory: {error.strerror}"
            ) from None
        # Touch every page: memory that is in the books is really held.
        pages = np.frombuffer(mapping, np.uint8)[:: mmap.PAGESIZE]
        if not self._is_lazy:
            pages[:] = 0
        address: int = pages.ctypes.data
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def mapping(self, address: int) -> mmap.mmap:
        return self._mappings[address]


def _private_mapping(size_bytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # fewer page faults, where the kernel offers them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


@contextlib.contextmanager
def as_compute_thread() -> Iterator[None]:
    """Tells Linux that the calling thread, when woken, shouldn't push another off its core.

    Its share of time stays the same. But on a shared core the event loop gets to queue all that
    has arrived before a stream takes any, so batches are fuller.
    """
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if sys.platform == "linux" and changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def instruction_sets() -> list[str]:
    simd = np.show_config(mode="dicts")["SIMD Extensions"]
    return [platform.machine(), *simd.get("baseline", ()), *simd.get("found", ())]


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
