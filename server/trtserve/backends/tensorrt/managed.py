"""Keeps managed memory within what a GPU has free.

The driver would hand out more and page it in and out, which can hang the device.
"""

import threading

from trtserve.backends.tensorrt import driver
from trtserve.errors import DeviceFullError
from trtserve.units import format_size


class ManagedRoom:
    """Any thread may call."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu = gpu
        # A page is resident only once it is touched, so the driver's figure misses some of ours.
        _, self._unclaimed_bytes = driver.total_and_free_bytes(gpu)
        self._lock = threading.RLock()  # collecting garbage may free something meanwhile

    def claim(self, size_bytes: int) -> None:
        _, free_bytes = driver.total_and_free_bytes(self._gpu)
        with self._lock:
            if size_bytes <= (free_bytes := min(free_bytes, self._unclaimed_bytes)):
                self._unclaimed_bytes -= size_bytes
                return
        raise DeviceFullError(
            f"{format_size(size_bytes)} of unified memory is needed, and {self._gpu.name} has "
            f"{format_size(free_bytes)} free, though the budget had room. Lower --memory-budget"
        )

    def release(self, size_bytes: int) -> None:
        with self._lock:
            self._unclaimed_bytes += size_bytes
