"""The CUDA layer on pycuda. It holds the GIL while it allocates or frees."""

import numpy as np
import pycuda.driver as pycuda

from trtserve.backends.tensorrt import driver
from trtserve.spec.tensors import Array

_STREAM_NON_BLOCKING = 1
_ATTACH_GLOBAL = 1


class PycudaStream:
    def __init__(self) -> None:
        self._stream = pycuda.Stream(_STREAM_NON_BLOCKING)
        self._done = pycuda.Event(
            pycuda.event_flags.BLOCKING_SYNC | pycuda.event_flags.DISABLE_TIMING
        )
        self.handle: int = self._stream.handle

    def upload(self, address: int, pinned: Array) -> None:
        pycuda.memcpy_htod_async(address, pinned, self._stream)

    def download(self, pinned: Array, address: int) -> None:
        pycuda.memcpy_dtoh_async(pinned, address, self._stream)

    def wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()

    def close(self) -> None:
        del self._done, self._stream  # pycuda destroys each with its last reference


class PycudaLayer:
    name = "pycuda"
    error_type: type[Exception] = pycuda.Error

    def __init__(self) -> None:
        self._allocations: dict[int, pycuda.DeviceAllocation] = {}  # by address

    def status_of(self, error: Exception) -> int | None:
        """Works out CUDA's code for an error.

        pycuda keeps no code, but its message has the driver's words for it.
        """
        if isinstance(error, pycuda.MemoryError):
            return driver.OUT_OF_MEMORY
        return driver.fatal_status_in(str(error))

    def open(self, ordinal: int) -> None:
        pycuda.init()
        self._context = pycuda.Device(ordinal).retain_primary_context()

    def push(self) -> None:
        self._context.push()

    def pop(self) -> None:
        pycuda.Context.pop()

    def allocate(self, size_bytes: int) -> int:
        return self._hold(pycuda.mem_alloc(size_bytes))

    def allocate_managed(self, size_bytes: int) -> int:
        array: Array = pycuda.managed_empty(size_bytes, np.uint8, "C", _ATTACH_GLOBAL)
        owner: object = array.base
        assert isinstance(owner, pycuda.DeviceAllocation)
        return self._hold(owner)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def allocate_pinned(self, size_bytes: int) -> Array:
        pinned: Array = pycuda.pagelocked_empty(size_bytes, np.uint8)
        return pinned

    def free_pinned(self, pinned: Array) -> None:
        owner: object = pinned.base
        assert isinstance(owner, pycuda.PagelockedHostAllocation)
        owner.free()

    def create_stream(self) -> PycudaStream:
        return PycudaStream()

    def close(self) -> None:
        self._context.detach()

    def _hold(self, allocation: pycuda.DeviceAllocation) -> int:
        self._allocations[int(allocation)] = allocation
        return int(allocation)
