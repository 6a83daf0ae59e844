"""Finds what a load takes from a GPU outside our allocator, and keeps other loads out of that."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from trtserve import cancellation
from trtserve.executor.executor import DeviceExecutor

# With no figure for this process, what a neighbour takes during a load looks like the model's.
_MAX_UNSURE_BYTES = 256 << 20
# The driver rounds to 2 MiB, which is also done to the two blocks of a stream that grows meanwhile.
_ROUNDING_BYTES = 4 << 20


class Overhead(NamedTuple):
    size_bytes: int
    sure_bytes: int  # of those, what neither traffic nor another process can have caused


class OverheadGauge:
    """Measures what a load takes from a GPU outside our allocator: kernels, driver state, rounding.

    It is made before the load, and compares the device's figure with the ledger's, so what runs
    allocate meanwhile cancels out.
    """

    def __init__(self, device: DeviceExecutor) -> None:
        self._device = device
        # A CPU's resident memory moves with every request's body.
        is_gpu = device.backend.capabilities.device_kind == "cuda"
        self._builds, self._overlaps = device.builds.mark(), device.overlaps.mark()
        self._start = device.budget.committed_beside(device.backend.gauges) if is_gpu else None

    def growth(self) -> Overhead:
        if self._start is None:
            return Overhead(0, 0)
        old_bytes, old = self._start
        new_bytes, new = self._device.budget.committed_beside(self._device.backend.gauges)
        entered_bytes = new_bytes - old_bytes
        if old.observed_bytes is not None and new.observed_bytes is not None:
            size_bytes = new.observed_bytes - old.observed_bytes - entered_bytes
            # Otherwise some of it may be another load's.
            is_alone = self._device.overlaps.has_been_idle_since(self._overlaps)
            return Overhead(max(size_bytes, 0), max(size_bytes - _ROUNDING_BYTES, 0) * is_alone)
        if not self._device.builds.has_been_idle_since(self._builds):
            return Overhead(0, 0)  # the device's figure has another model's build in it
        size_bytes = old.free_bytes - new.free_bytes - entered_bytes
        return Overhead(min(max(size_bytes, 0), _MAX_UNSURE_BYTES), 0)


@contextmanager
def taking_turns(device: DeviceExecutor, patience_s: float) -> Iterator[None]:
    """Keeps loads on one GPU apart, since each would count the other's overhead as its own.

    It waits only that long, for the other may never end.
    """
    is_gpu, deadline_s = device.info.ordinal is not None, time.monotonic() + patience_s
    has_turn = is_gpu and device.load_turn.acquire(blocking=False)
    with cancellation.waiting(None):
        while is_gpu and not has_turn and time.monotonic() < deadline_s:
            cancellation.check()
            has_turn = device.load_turn.acquire(timeout=cancellation.POLL_S)
    try:
        with device.overlaps.under_way() if is_gpu and not has_turn else nullcontext():
            yield
    finally:
        if has_turn:
            device.load_turn.release()
