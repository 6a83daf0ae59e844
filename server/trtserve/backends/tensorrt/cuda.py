"""A GPU's primary context, its memory, and each thread's stream, on either CUDA layer.

A free waits for the whole device, and under pycuda holds the GIL meanwhile. So streams and their
buffers are reused, and a buffer only grows.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from trtserve.backends.tensorrt import driver
from trtserve.backends.tensorrt.driver import GATE
from trtserve.backends.tensorrt.layer import Layer, create_layer
from trtserve.errors import ConfigError, DeviceError, DeviceFullError, TrtserveError
from trtserve.spec.tensors import Array
from trtserve.units import format_size

_STAGING_STEP_BYTES = 1 << 20
_MAX_SPARE_STAGING_BYTES = 64 << 20  # in all the streams that no thread has open


class ManagedRoom:
    """Keeps managed memory within what a GPU has free.

    The driver would hand out more and page it in and out, which can hang the device. Any thread may
    call.
    """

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


def _failure(layer: Layer, action: str, error: Exception) -> TrtserveError:
    if (status := layer.status_of(error)) == driver.OUT_OF_MEMORY:
        return DeviceFullError(
            f"CUDA ran out of memory {action}, though the budget had room. Another process may "
            "have taken it: lower --memory-budget"
        )
    driver.raise_if_lost(f"{action}: {error}", status)
    return DeviceError(f"CUDA failed {action}: {error}")


@contextmanager
def _translated(layer: Layer, action: str) -> Iterator[None]:
    """Turns the layer's errors into ours.

    The calls of every run use a plain `try`, which costs nothing.
    """
    try:
        yield
    except layer.error_type as error:
        raise _failure(layer, action, error) from None


class Stream:
    """A stream and its pinned staging buffer. Only the thread that has it open may use it."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        with _translated(layer, "creating a stream"), GATE.disturbing():
            self._stream = layer.create_stream()
        self.handle = self._stream.handle
        self.staging: Array = np.empty(0, np.uint8)  # a view of it is good until it grows

    def grow_staging(self, size_bytes: int) -> None:
        """Makes the staging buffer at least this large. If it has to grow, its content is lost."""
        if size_bytes > self.staging.size:
            # Each growth stalls every stream, so batches that creep up mustn't cause many.
            size_bytes = max(size_bytes, self.staging.size * 3 // 2)
            self.wait()
            self.free_staging()
            size_bytes = -(-size_bytes // _STAGING_STEP_BYTES) * _STAGING_STEP_BYTES
            action = f"pinning {format_size(size_bytes)} of host memory"
            with _translated(self._layer, action), GATE.disturbing():
                self.staging = self._layer.allocate_pinned(size_bytes)

    def free_staging(self) -> None:
        """Frees the staging buffer. Nothing may be queued."""
        pinned, self.staging = self.staging, np.empty(0, np.uint8)
        if pinned.size:
            with GATE.disturbing():
                self._layer.free_pinned(pinned)

    def upload(self, block_address: int, start: int, end: int) -> None:
        """Queues a copy of these bytes of the staging buffer to the same offsets in a block."""
        if end > start:
            try:
                self._stream.upload(block_address + start, self.staging[start:end])
            except self._layer.error_type as error:
                raise _failure(self._layer, "copying to the GPU", error) from None

    def download(self, block_address: int, start: int, end: int) -> None:
        if end > start:
            try:
                self._stream.download(self.staging[start:end], block_address + start)
            except self._layer.error_type as error:
                raise _failure(self._layer, "copying from the GPU", error) from None

    def wait(self, action: str = "waiting for a run") -> None:
        try:
            self._stream.wait()
        except self._layer.error_type as error:
            raise _failure(self._layer, action, error) from None

    def close(self) -> None:
        """Frees the buffer and destroys the stream. Nothing may be queued."""
        self.free_staging()
        with GATE.disturbing():
            self._stream.close()


class _Thread(threading.local):
    current: "Cuda | None" = None  # whose context it pushed last


_thread = _Thread()


class Cuda:
    """One GPU's primary context, which TensorRT uses too. It is also the budget's allocator."""

    def __init__(self, gpu: driver.Gpu, *, is_managed: bool = False, layer: str = "auto") -> None:
        if is_managed and not driver.has_managed_memory(gpu):
            raise ConfigError(
                f"device.enable_unified_memory: {gpu.name} has no managed memory. Turn it off"
            )
        self._layer = create_layer(layer)
        self.layer_name = self._layer.name
        try:
            self._layer.open(gpu.ordinal)
        except self._layer.error_type as error:  # with no context, there is none to ask after
            is_full = self._layer.status_of(error) == driver.OUT_OF_MEMORY
            raise (DeviceFullError if is_full else DeviceError)(
                f"CUDA failed opening {gpu.name}: {error}. See who holds it with `nvidia-smi`"
            ) from None
        self._managed = ManagedRoom(gpu) if is_managed else None
        self._managed_bytes: dict[int, int] = {}  # by address
        self._streams: dict[int, Stream] = {}  # by thread
        self._spares: list[Stream] = []
        # For those two. It is never held in a call to CUDA. Collecting garbage may reenter it.
        self._lock = threading.RLock()

    @property
    def stream(self) -> Stream:
        """The calling thread's stream, inside `open_stream`."""
        return self._streams[threading.get_ident()]

    @property
    def pinned_bytes(self) -> int:
        with self._lock:
            return _staging_bytes([*self._streams.values(), *self._spares])

    @contextmanager
    def open_stream(self) -> Iterator[None]:
        """Makes the context current, and gives this thread a stream.

        These nest, across GPUs too. An inner one on the same GPU shares the outer's stream.
        """
        thread = threading.get_ident()
        with self._current():
            if thread in self._streams:
                yield
                return
            self._take_stream(thread)
            try:
                yield
            finally:
                self._put_stream_back(thread)

    def allocate(self, size_bytes: int) -> int:
        """Allocates device memory.

        Any thread may call, since TensorRT may call back on one of its own.
        """
        action = f"allocating {format_size(size_bytes)}"
        with self._current(), _translated(self._layer, action), GATE.disturbing():
            if self._managed is None:
                return self._layer.allocate(size_bytes)
            self._managed.claim(size_bytes)
            try:
                address = self._layer.allocate_managed(size_bytes)
            except BaseException:
                self._managed.release(size_bytes)
                raise
        self._managed_bytes[address] = size_bytes
        return address

    def free(self, address: int) -> None:
        # First, since another thread may be given this address before the free has returned.
        managed_bytes = self._managed_bytes.pop(address, 0)
        with self._current(), GATE.disturbing():
            self._layer.free(address)
        if self._managed:
            self._managed.release(managed_bytes)

    def close(self) -> None:
        """Destroys the streams and releases the context.

        Call it last, on the thread that made it.
        """
        try:
            if self._spares:
                with self._current():
                    while self._spares:
                        self._spares.pop().close()
        finally:
            self._layer.close()

    def _take_stream(self, thread: int) -> None:
        with self._lock:
            if self._spares:
                self._spares.sort(key=lambda stream: stream.staging.size)
                self._streams[thread] = self._spares.pop()
                return
        stream = Stream(self._layer)
        with self._lock:
            self._streams[thread] = stream

    def _put_stream_back(self, thread: int) -> None:
        stream = self._streams[thread]
        while True:
            with self._lock:
                if _staging_bytes([stream, *self._spares]) <= _MAX_SPARE_STAGING_BYTES:
                    self._spares.append(self._streams.pop(thread))
                    return
            stream.free_staging()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes the context current for a block.

        pycuda aborts the process if a thread ends with a context still pushed.
        """
        if (outer := _thread.current) is self:
            yield
            return
        with _translated(self._layer, "making its context current"):
            self._layer.push()
        _thread.current = self
        try:
            yield
        finally:
            _thread.current = outer
            with _translated(self._layer, "leaving its context"):
                self._layer.pop()


def _staging_bytes(streams: list[Stream]) -> int:
    return sum(stream.staging.size for stream in streams)
