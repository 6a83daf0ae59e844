"""Calls the CUDA driver through cuda-bindings: finding GPUs, error codes, and CUDA graphs."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cuda.bindings import driver

from trtserve.backends.tensorrt.bindings import NoDriverError
from trtserve.errors import ConfigError, DeviceError, DeviceFullError, DeviceLostError

OUT_OF_MEMORY = 2
# After most of these, every CUDA call of the process fails. After an uncorrectable ECC error (214)
# or an unknown one (999), calls may succeed, but what the device holds can't be trusted.
_FATAL_CODES = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911, 999})
_MAX_NAME_BYTES = 256
_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3

# An allocator's callback may wait here while TensorRT holds a lock that the capture needs. It then
# goes ahead, and at worst the capture fails.
_MAX_WAIT_S = 1.0


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    uuid: str
    compute_capability: tuple[int, int]
    cuda_version: str  # the newest that the driver supports
    compute_mode: int = 0  # as `nvidia-smi --compute-mode` numbers them

    @property
    def is_exclusive(self) -> bool:
        """Whether only one process at a time can have a context on it."""
        return self.compute_mode == _EXCLUSIVE_PROCESS

    @property
    def is_prohibited(self) -> bool:
        return self.compute_mode == _PROHIBITED

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.compute_capability)


def require_gpu(ordinal: int) -> None:
    """Proves that CUDA works, without making a context. Raises ConfigError if it doesn't."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        if "cuGetProcAddress" in str(error):  # cuda-bindings 13 finds all else through its v2
            raise ConfigError(
                "the NVIDIA driver is older than CUDA 12. Upgrade it, to 580 or later"
            ) from None
        raise NoDriverError(
            "there is no NVIDIA driver. Install one, and start a container with `--gpus all`"
        ) from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ConfigError(
            f"the NVIDIA driver doesn't start: {status.name}. See what `nvidia-smi` says, and "
            "whether CUDA_VISIBLE_DEVICES hides every GPU"
        )
    if ordinal >= (count := gpu_count()):
        raise ConfigError(f"there is no GPU {ordinal}: CUDA sees {count}, numbered from 0")


def find_gpu(ordinal: int) -> Gpu:
    require_gpu(ordinal)
    device = _device(ordinal)
    status, name = driver.cuDeviceGetName(_MAX_NAME_BYTES, device)
    _check(status)
    status, identity = driver.cuDeviceGetUuid(device)
    _check(status)
    names = driver.CUdevice_attribute
    major = _attribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _attribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    status, version = driver.cuDriverGetVersion()
    _check(status)
    return Gpu(
        ordinal,
        name.partition(b"\0")[0].decode(),
        f"GPU-{uuid.UUID(bytes=identity.bytes)}",
        (major, minor),
        f"{version // 1000}.{version % 1000 // 10}",
        _attribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device),
    )


def gpu_count() -> int:
    """Counts the GPUs that CUDA sees. It needs the driver started, as `require_gpu` leaves it."""
    status, count = driver.cuDeviceGetCount()
    _check(status)
    return int(count)


def has_managed_memory(gpu: Gpu) -> bool:
    name = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
    return bool(_attribute(name, _device(gpu.ordinal)))


def total_and_free_bytes(gpu: Gpu) -> tuple[int, int]:
    """Asks the driver for a GPU's total and free memory. Any thread may call it."""
    device = _device(gpu.ordinal)
    status, context = driver.cuDevicePrimaryCtxRetain(device)
    _check(status)
    try:
        _check(driver.cuCtxPushCurrent(context)[0])
        status, free_bytes, total_bytes = driver.cuMemGetInfo()
        driver.cuCtxPopCurrent()
    finally:
        driver.cuDevicePrimaryCtxRelease(device)
    _check(status)
    return total_bytes, free_bytes


def fatal_status_in(message: str) -> int | None:
    """Returns the fatal code whose description, in the driver's words, ends the message."""
    for status in driver.CUresult.__members__.values():
        if status in _FATAL_CODES:
            words: bytes | None = driver.cuGetErrorString(status)[1]
            if words and message.endswith(f": {words.decode()}"):
                return int(status)
    return None


def raise_if_lost(failure: str, code: int | None = None) -> None:
    """Raises DeviceLostError if the device hasn't survived a failure. It doesn't wait for it.

    `code` is the failed call's own, where that is known.
    """
    status = driver.CUresult(code) if code and code in _FATAL_CODES else driver.cuStreamQuery(0)[0]
    if status in _FATAL_CODES:
        raise DeviceLostError(
            f"the GPU failed with {status.name}, from which no process recovers: {failure}"
        )


class Graph:
    """Work that was captured from a stream. It replays with the addresses that it had then."""

    def __init__(self, executable: driver.CUgraphExec) -> None:
        self._executable = executable

    @classmethod
    def capture(cls, stream_handle: int, enqueue: Callable[[], bool]) -> Graph | None:
        """Records what `enqueue` queues, without running it.

        Returns None if that can't be captured, and the stream is then as it was.
        """
        # In any other mode, another stream's allocation would break the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        if driver.cuStreamBeginCapture(stream_handle, mode)[0] != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            is_enqueued = enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(stream_handle)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        try:
            if not is_enqueued:
                return None
            status, executable = driver.cuGraphInstantiate(graph, 0)
            return cls(executable) if status == driver.CUresult.CUDA_SUCCESS else None
        finally:
            driver.cuGraphDestroy(graph)

    def launch(self, stream_handle: int) -> None:
        _check(driver.cuGraphLaunch(self._executable, stream_handle)[0], "launching a CUDA graph")

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._executable)


def _device(ordinal: int) -> driver.CUdevice:
    status, device = driver.cuDeviceGet(ordinal)
    _check(status)
    return device


def _attribute(name: driver.CUdevice_attribute, device: driver.CUdevice) -> int:
    status, value = driver.cuDeviceGetAttribute(name, device)
    _check(status)
    return int(value)


def _check(status: driver.CUresult, action: str = "a call to the CUDA driver") -> None:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceFullError("the GPU has no memory left. See who holds it with `nvidia-smi`")
    if status != driver.CUresult.CUDA_SUCCESS:
        kind = DeviceLostError if status in _FATAL_CODES else DeviceError
        raise kind(f"{action} failed with {status.name}")


class CaptureGate:
    """Keeps the capture of a CUDA graph apart from the calls that would break it.

    Those are allocating and freeing, and making or destroying an engine, a context or a stream, on
    any other thread. A capture never waits: it is put off until a later run. The other calls wait
    for the captures under way, each of which lasts one enqueue. Any thread may call. `disturbing`
    nests, inside a thread's own capture too.
    """

    def __init__(self) -> None:
        # Its lock is reentrant, since collecting garbage may free something while it is held.
        self._changed = threading.Condition()
        self._capturing: set[int] = set()  # threads
        self._disturbing_count = 0

    @contextmanager
    def capturing(self) -> Iterator[bool]:
        """Tells its block whether it may capture, and if so holds other threads' calls off."""
        thread = threading.get_ident()
        with self._changed:
            if may_capture := not self._disturbing_count:
                self._capturing.add(thread)
        try:
            yield may_capture
        finally:
            with self._changed:
                self._capturing.discard(thread)
                self._changed.notify_all()

    @contextmanager
    def disturbing(self) -> Iterator[None]:
        with self._changed:
            self._disturbing_count += 1
            if threading.get_ident() not in self._capturing:
                self._changed.wait_for(lambda: not self._capturing, _MAX_WAIT_S)
        try:
            yield
        finally:
            with self._changed:
                self._disturbing_count -= 1


GATE = CaptureGate()  # one for all GPUs: pinned memory and TensorRT's own state are the process's
