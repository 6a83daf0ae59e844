"""The kit's own calls to the CUDA driver, which share no code with the server's."""

import ctypes
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from cuda.bindings import driver

PTX_VARIABLE = "STAND_IN_PTX"
_THREADS, _MOST_BLOCKS = 256, 1024


class CudaError(Exception):
    def __init__(self, function, status):
        super().__init__(f"{function.__name__} failed with {status.name}")
        self.is_out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(function, *arguments):
    """Its result, or a list if it has several."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(function, status)
    return results[0] if len(results) == 1 else results


@cache
def _primary_context():
    """Kept for the life of the process, as the CUDA runtime keeps it."""
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0))


@contextmanager
def current():
    """Makes the first GPU's primary context current, unless this thread has one."""
    call(driver.cuInit, 0)
    if int(call(driver.cuCtxGetCurrent)):
        yield
        return
    call(driver.cuCtxPushCurrent, _primary_context())
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def allocate(size_bytes):
    return int(call(driver.cuMemAlloc, size_bytes))


def free(address):
    call(driver.cuMemFree, address)


def free_bytes():
    return call(driver.cuMemGetInfo)[0]


@contextmanager
def open_stream():
    """Yields the handle of a stream that doesn't wait for the default one."""
    stream = call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        driver.cuStreamDestroy(stream)


def wait(stream):
    call(driver.cuStreamSynchronize, stream)


def is_capturing(stream):
    status = call(driver.cuStreamIsCapturing, stream)
    return status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def read_count(address, stream):
    """A 32-bit number, once the stream's work has ended."""
    count = np.zeros(1, np.uint32)
    call(driver.cuMemcpyDtoHAsync, count.ctypes.data, address, count.nbytes, stream)
    wait(stream)
    return int(count[0])


class Kernels:
    """A loaded copy of stand_in/kernels.cu."""

    NAMES = ("fill", "spread", "rest", "gather", "compact", "copy")

    def __init__(self):
        text = np.frombuffer(Path(os.environ[PTX_VARIABLE]).read_bytes() + b"\0", np.uint8)
        self._module = call(driver.cuModuleLoadData, text.ctypes.data)
        self._functions = {
            name: call(driver.cuModuleGetFunction, self._module, name.encode())
            for name in self.NAMES
        }

    def launch(self, name, stream, element_count, *parameters):
        grid = (min(max(-(-element_count // _THREADS), 1), _MOST_BLOCKS), 1, 1)
        typed = (parameters, (ctypes.c_ulonglong,) * len(parameters))
        function = self._functions[name]
        call(driver.cuLaunchKernel, function, *grid, _THREADS, 1, 1, 0, stream, typed, 0)

    def close(self):
        driver.cuModuleUnload(self._module)
