"""The CUDA layer, on pycuda: the primary context, device memory, and each thread's stream.

pycuda holds the GIL while it allocates or frees, and a free waits for the whole device. So every
block and buffer here is reused, and only grows.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pycuda.driver as pycuda

from trtserve.backends.tensorrt import driver
from trtserve.backends.tensorrt.managed import ManagedRoom
from trtserve.errors import ConfigError, OutOfMemoryError, TrtserveError
from trtserve.tensors import Array
from trtserve.units import format_size

# Work on a blocking stream would wait for the default stream, and break other lanes' captures.
_STREAM_NON_BLOCKING = 1
_ATTACH_GLOBAL = 1  # any stream may use the managed memory
_STAGING_STEP_BYTES = 1 << 20


def _failure(action: str, error: pycuda.Error) -> TrtserveError:
    if isinstance(error, pycuda.MemoryError):
        return OutOfMemoryError(
            f"CUDA ran out of memory {action}, though the budget had room. Another process may "
            "have taken it: lower --memory-budget"
        )
    driver.raise_if_lost(f"{action}: {error}")
    return TrtserveError(f"CUDA failed {action}: {error}")


@contextmanager
def _translated(action: str) -> Iterator[None]:
    """The calls of every run use a plain `try`, which costs nothing."""
    try:
        yield
    except pycuda.Error as error:
        raise _failure(action, error) from None


class Stream:
    """A stream and its pinned staging buffer. Only the thread that opened it may use it."""

    def __init__(self) -> None:
        with _translated("creating a stream"):
            self._stream = pycuda.Stream(_STREAM_NON_BLOCKING)
            # Waiting on the stream itself would spin, and cost a core for each lane.
            self._done = pycuda.Event(
                pycuda.event_flags.BLOCKING_SYNC | pycuda.event_flags.DISABLE_TIMING
            )
        self.handle: int = self._stream.handle
        self.staging: Array = np.empty(0, np.uint8)  # a view of it is good until it grows
        self._pinned: pycuda.PagelockedHostAllocation | None = None

    def grow_staging(self, size_bytes: int) -> None:
        """If it has to grow, its content is lost."""
        if size_bytes > self.staging.size:
            # Each growth stalls every lane, so batches that creep up mustn't cause many.
            size_bytes = max(size_bytes, self.staging.size * 3 // 2)
            self.wait()
            self._free_staging()
            size_bytes = -(-size_bytes // _STAGING_STEP_BYTES) * _STAGING_STEP_BYTES
            with _translated(f"pinning {format_size(size_bytes)} of host memory"):
                staging: Array = pycuda.pagelocked_empty(size_bytes, np.uint8)
            assert isinstance(staging.base, pycuda.PagelockedHostAllocation)
            self.staging, self._pinned = staging, staging.base

    def upload(self, block_address: int, start: int, end: int) -> None:
        """Queues a copy of these bytes of the staging buffer to the same offsets in a block."""
        if end > start:
            try:
                pycuda.memcpy_htod_async(
                    block_address + start, self.staging[start:end], self._stream
                )
            except pycuda.Error as error:
                raise _failure("copying to the GPU", error) from None

    def download(self, block_address: int, start: int, end: int) -> None:
        if end > start:
            try:
                pycuda.memcpy_dtoh_async(
                    self.staging[start:end], block_address + start, self._stream
                )
            except pycuda.Error as error:
                raise _failure("copying from the GPU", error) from None

    def wait(self, action: str = "waiting for a run") -> None:
        try:
            self._done.record(self._stream)
            self._done.synchronize()
        except pycuda.Error as error:
            raise _failure(action, error) from None

    def close(self) -> None:
        """With nothing queued. pycuda destroys a stream or an event with its last reference."""
        self._free_staging()
        del self._done, self._stream

    def _free_staging(self) -> None:
        pinned, self._pinned, self.staging = self._pinned, None, np.empty(0, np.uint8)
        if pinned is not None:
            pinned.free()


def _allocate_managed(room: ManagedRoom, size_bytes: int) -> pycuda.DeviceAllocation:
    """The host never touches it: on some GPUs that is fatal while any kernel runs."""
    room.claim(size_bytes)
    try:
        array: Array = pycuda.managed_empty(size_bytes, np.uint8, "C", _ATTACH_GLOBAL)
    except BaseException:
        room.release(size_bytes)
        raise
    assert isinstance(array.base, pycuda.DeviceAllocation)
    return array.base


class _Thread(threading.local):
    current: "Cuda | None" = None  # whose context it pushed last


_thread = _Thread()


class Cuda:
    """One GPU's primary context, which TensorRT uses too. It is also the budget's allocator."""

    def __init__(self, gpu: driver.Gpu, *, is_managed: bool = False) -> None:
        if is_managed and not driver.has_managed_memory(gpu):
            raise ConfigError(
                f"device.enable_unified_memory: {gpu.name} has no managed memory. Turn it off"
            )
        with _translated(f"opening {gpu.name}"):
            pycuda.init()
            self._context = pycuda.Device(gpu.ordinal).retain_primary_context()
        self._managed = ManagedRoom(gpu) if is_managed else None
        self._allocations: dict[int, tuple[pycuda.DeviceAllocation, int]] = {}  # with its bytes
        self._streams: dict[int, Stream] = {}  # by thread

    @property
    def stream(self) -> Stream:
        """The calling thread's, inside `open_stream`."""
        return self._streams[threading.get_ident()]

    @property
    def pinned_bytes(self) -> int:
        return sum(stream.staging.size for stream in list(self._streams.values()))

    @contextmanager
    def open_stream(self) -> Iterator[None]:
        """These nest, across GPUs too. An inner one on the same GPU shares the outer's stream."""
        thread = threading.get_ident()
        with self._current():
            if thread in self._streams:
                yield
                return
            self._streams[thread] = Stream()
            try:
                yield
            finally:
                self._streams.pop(thread).close()

    def allocate(self, size_bytes: int) -> int:
        """From any thread, since TensorRT may call back on one of its own."""
        with self._current(), _translated(f"allocating {format_size(size_bytes)}"):
            if self._managed:
                allocation = _allocate_managed(self._managed, size_bytes)
            else:
                allocation = pycuda.mem_alloc(size_bytes)
        self._allocations[int(allocation)] = allocation, size_bytes
        return int(allocation)

    def free(self, address: int) -> None:
        allocation, size_bytes = self._allocations.pop(address)
        with self._current():
            allocation.free()
        if self._managed:
            self._managed.release(size_bytes)

    def close(self) -> None:
        """Last, on the thread that made it."""
        self._context.detach()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """pycuda aborts the process if a thread ends with a context still pushed."""
        if (outer := _thread.current) is self:
            yield
            return
        with _translated("making its context current"):
            self._context.push()
        _thread.current = self
        try:
            yield
        finally:
            _thread.current = outer
            with _translated("leaving its context"):
                pycuda.Context.pop()
