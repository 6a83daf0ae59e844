"""Measures what a load takes from a GPU outside our allocator: kernels, driver state, rounding."""

from typing import NamedTuple

from trtserve.executor.executor import Device

# With no figure for this process, what a neighbour takes during a load looks like the model's.
_MAX_UNSURE_BYTES = 256 << 20
# The driver rounds to 2 MiB, which is also done to the two blocks of a stream that grows meanwhile.
_ROUNDING_BYTES = 4 << 20


class Overhead(NamedTuple):
    size_bytes: int
    sure_bytes: int  # of those, what neither traffic nor another process can have caused


class OverheadGauge:
    """Made before a load, and read after it.

    It compares the device's figure with the ledger's, so what runs allocate meanwhile cancels out.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        # A CPU's resident memory moves with every request's body.
        is_gpu = device.backend.capabilities.device_kind == "cuda"
        self._start = device.budget.committed_beside(device.backend.gauges) if is_gpu else None

    def growth(self) -> Overhead:
        if self._start is None:
            return Overhead(0, 0)
        old_bytes, old = self._start
        new_bytes, new = self._device.budget.committed_beside(self._device.backend.gauges)
        entered_bytes = new_bytes - old_bytes
        if old.observed_bytes is not None and new.observed_bytes is not None:
            size_bytes = new.observed_bytes - old.observed_bytes - entered_bytes
            return Overhead(max(size_bytes, 0), max(size_bytes - _ROUNDING_BYTES, 0))
        size_bytes = old.free_bytes - new.free_bytes - entered_bytes
        return Overhead(min(max(size_bytes, 0), _MAX_UNSURE_BYTES), 0)
