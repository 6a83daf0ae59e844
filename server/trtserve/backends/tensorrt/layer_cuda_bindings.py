"""The CUDA layer on cuda-bindings, which needs no compiler. Its calls release the GIL."""

import ctypes
import logging

import numpy as np
from cuda.bindings import driver

from trtserve.spec.tensors import Array

logger = logging.getLogger(__name__)


class StatusError(Exception):
    def __init__(self, status: driver.CUresult) -> None:
        super().__init__(status.name)
        self.status = int(status)


def _check(status: driver.CUresult) -> None:
    if status:
        raise StatusError(status)


def _note(status: driver.CUresult, action: str) -> None:
    if status:
        logger.warning("CUDA failed %s: %s", action, status.name)


class CudaBindingsStream:
    def __init__(self) -> None:
        status, self._stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        _check(status)
        flags = driver.CUevent_flags
        status, self._done = driver.cuEventCreate(
            flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
        )
        if status:
            driver.cuStreamDestroy(self._stream)
            raise StatusError(status)
        self.handle = int(self._stream)

    def upload(self, address: int, pinned: Array) -> None:
        _check(driver.cuMemcpyHtoDAsync(address, pinned, pinned.nbytes, self._stream)[0])

    def download(self, pinned: Array, address: int) -> None:
        _check(driver.cuMemcpyDtoHAsync(pinned, address, pinned.nbytes, self._stream)[0])

    def wait(self) -> None:
        _check(driver.cuEventRecord(self._done, self._stream)[0])
        _check(driver.cuEventSynchronize(self._done)[0])

    def close(self) -> None:
        _note(driver.cuEventDestroy(self._done)[0], "destroying an event")
        _note(driver.cuStreamDestroy(self._stream)[0], "destroying a stream")


class CudaBindingsLayer:
    name = "cuda-bindings"
    error_type: type[Exception] = StatusError

    def status_of(self, error: Exception) -> int | None:
        assert isinstance(error, StatusError)
        return error.status

    def open(self, ordinal: int) -> None:
        _check(driver.cuInit(0)[0])
        status, self._device = driver.cuDeviceGet(ordinal)
        _check(status)
        status, self._context = driver.cuDevicePrimaryCtxRetain(self._device)
        _check(status)

    def push(self) -> None:
        _check(driver.cuCtxPushCurrent(self._context)[0])

    def pop(self) -> None:
        _check(driver.cuCtxPopCurrent()[0])

    def allocate(self, size_bytes: int) -> int:
        status, address = driver.cuMemAlloc(size_bytes)
        _check(status)
        return int(address)

    def allocate_managed(self, size_bytes: int) -> int:
        attachment = driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
        status, address = driver.cuMemAllocManaged(size_bytes, attachment)
        _check(status)
        return int(address)

    def free(self, address: int) -> None:
        _note(driver.cuMemFree(address)[0], "freeing memory")

    def allocate_pinned(self, size_bytes: int) -> Array:
        address: int
        status, address = driver.cuMemHostAlloc(size_bytes, 0)
        _check(status)
        content = memoryview((ctypes.c_uint8 * size_bytes).from_address(address))
        return np.frombuffer(content, np.uint8)

    def free_pinned(self, pinned: Array) -> None:
        _note(driver.cuMemFreeHost(pinned.ctypes.data)[0], "freeing pinned memory")

    def create_stream(self) -> CudaBindingsStream:
        return CudaBindingsStream()

    def close(self) -> None:
        _note(driver.cuDevicePrimaryCtxRelease(self._device)[0], "releasing its context")
