"""A double of cuda-bindings' driver module. Every call returns a tuple led by its status."""
# ruff: noqa: N802, N803, N801

import functools
import threading
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
from fake_gpu import memory as _memory
from fake_gpu import streams as _streams
from fake_gpu.device import CudaError, Sealed
from fake_gpu.device import gpu as _gpu

_ERRORS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "DEVICE_UNAVAILABLE": 46,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_CONTEXT": 201,
    "ECC_UNCORRECTABLE": 214,
    "CONTAINED": 226,
    "INVALID_HANDLE": 400,
    "ILLEGAL_STATE": 401,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "LAUNCH_TIMEOUT": 702,
    "HARDWARE_STACK_ERROR": 714,
    "ILLEGAL_INSTRUCTION": 715,
    "MISALIGNED_ADDRESS": 716,
    "INVALID_ADDRESS_SPACE": 717,
    "INVALID_PC": 718,
    "LAUNCH_FAILED": 719,
    "TENSOR_MEMORY_LEAK": 721,
    "NOT_SUPPORTED": 801,
    "MPS_CLIENT_TERMINATED": 810,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "STREAM_CAPTURE_WRONG_THREAD": 908,
    "EXTERNAL_DEVICE": 911,
    "UNKNOWN": 999,
}
CUresult = IntEnum(
    "CUresult", {"CUDA_SUCCESS": 0} | {f"CUDA_ERROR_{name}": n for name, n in _ERRORS.items()}
)


def _error_text(code):
    known = {214: "uncorrectable ECC error encountered", 999: "unknown error"}
    return known.get(code, f"error {int(code)}")


class CUdevice_attribute(IntEnum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY = 83


class CUstreamCaptureMode(IntEnum):
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2


class CUstream_flags(IntEnum):
    CU_STREAM_DEFAULT = 0
    CU_STREAM_NON_BLOCKING = 1


class CUevent_flags(IntEnum):
    CU_EVENT_BLOCKING_SYNC = 1
    CU_EVENT_DISABLE_TIMING = 2


class CUmemAttach_flags(IntEnum):
    CU_MEM_ATTACH_GLOBAL = 1
    CU_MEM_ATTACH_HOST = 2


class CUstream(Sealed):
    def __init__(self, handle):
        self._handle = handle

    def __int__(self):
        return self._handle


class CUevent(Sealed):
    def __init__(self):
        self._card, self._queue, self._mark = _gpu.card, None, None

    def _need_live(self):
        if self._card is None:
            raise _gpu.misuse("an event that was destroyed", 400)
        self._card.need_current("an event")


class CUcontext(Sealed):
    def __init__(self, card):
        self._card = card


class _Graph(Sealed):
    def __init__(self, work):
        self._work, self._card = work, _gpu.card
        self._outside_bytes = _gpu.graph_overhead_bytes if isinstance(self, CUgraphExec) else 0
        self._card.take_outside(self._outside_bytes)
        _gpu.count(live_graphs=1)


class CUgraph(_Graph): ...


class CUgraphExec(_Graph): ...


def _work_of(graph, kind):
    if not isinstance(graph, kind) or graph._work is None:
        raise _gpu.misuse(f"not a live {kind.__name__}: never made, or already freed")
    graph._card.need_current("a graph")
    return graph._work


def _destroy(graph, kind):
    _work_of(graph, kind)
    graph._work = None
    graph._card.take_outside(-graph._outside_bytes)
    _gpu.count(live_graphs=-1)
    _gpu.need_health()


def _call(results=0, context=False):
    def decorate(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            name = function.__name__
            _gpu.count_call(name)
            if not _gpu.has_driver:
                raise RuntimeError("the NVIDIA driver library libcuda.so.1 was not found")
            try:
                if not _gpu.initialised and name not in ("cuInit", "cuDriverGetVersion"):
                    raise _gpu.misuse(f"{name} before cuInit", 3)
                if context:
                    _gpu.need_context(name)
                value = function(*arguments, **keywords)
            except CudaError as error:
                return (CUresult(error.code), *[None] * results)
            return (CUresult.CUDA_SUCCESS, *(value if results > 1 else [value] * results))

        return call

    return decorate


def _need_access():
    if _gpu.is_shut_out or _gpu.compute_mode == 2:
        raise CudaError(46, "CUDA-capable device(s) is/are busy or unavailable")


def _card(dev):
    return _gpu.visible_card(int(dev))


@_call()
def cuInit(Flags):
    if not _gpu.visible_cards:
        raise CudaError(100, "no CUDA-capable device is detected")
    _gpu.initialised = True


@_call(1)
def cuDriverGetVersion():
    return _gpu.driver_version


@_call(1)
def cuGetErrorString(error):
    return _error_text(error).encode()


@_call(1)
def cuDeviceGetCount():
    return len(_gpu.visible_cards)


@_call(1)
def cuDeviceGet(ordinal):
    _card(ordinal)
    return ordinal


@_call(1)
def cuDeviceGetName(length, dev):
    # The whole buffer comes back, padding and all.
    return f"{_card(dev).name}\0".encode().ljust(length)[:length]


@_call(1)
def cuDeviceGetUuid(dev):
    return SimpleNamespace(bytes=_card(dev).uuid)  # as in version 12, a MIG slice has its card's


@_call(1)
def cuDeviceGetAttribute(attrib, dev):
    major, minor = _card(dev).compute_capability
    mode = _gpu.compute_mode
    return {20: mode, 75: major, 76: minor, 83: int(_gpu.has_managed_memory)}[attrib.value]


@_call(1)
def cuDevicePrimaryCtxRetain(dev):
    _need_access()
    _card(dev).count(primary_refs=1)
    return CUcontext(_card(dev))


@_call()
def cuDevicePrimaryCtxRelease(dev):
    _card(dev).release_primary()


@_call()
def cuCtxPushCurrent(ctx):
    if not isinstance(ctx, CUcontext):
        raise _gpu.misuse("push of something that is not a context", 201)
    _gpu.push("cuda-bindings", ctx._card)


@_call(1)
def cuCtxPopCurrent():
    return CUcontext(_gpu.pop("cuda-bindings"))


@_call(2, context=True)
def cuMemGetInfo():
    _gpu.need_health()
    return _gpu.card.free_bytes, _gpu.card.total_bytes


def _free(address, pinned):
    span = _memory.find(int(address), 0, "what is freed", pinned)
    if span.start:
        raise _gpu.misuse("a free of an address inside an allocation")
    span.block.free()
    _gpu.need_health()


def _copy(address, buffer, size, queue, to_device):
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    host = _memory.find(start, size, "a copy's host side", pinned=True)
    device = _memory.find(address, size, "a copy's device side")
    source, target = (host, device) if to_device else (device, host)
    name = "upload" if to_device else "download"
    _gpu.downloaded_bytes += 0 if to_device else size
    queue.submit(_streams.Work(name, lambda: target.write(source.read()), [source], [target]))


@_call(1, context=True)
def cuMemAlloc(bytesize):
    return _memory.allocate(bytesize).address


@_call(1, context=True)
def cuMemAllocManaged(bytesize, flags):
    if not _gpu.has_managed_memory:
        raise CudaError(801, "operation not supported")
    if flags != 1:
        raise _gpu.misuse("managed memory that is not attached to every stream")
    return _memory.allocate(bytesize, managed=True).address


@_call(context=True)
def cuMemFree(dptr):
    _free(dptr, pinned=False)


@_call(1, context=True)
def cuMemHostAlloc(bytesize, Flags):
    return _memory.allocate_pinned(bytesize).address


@_call(context=True)
def cuMemFreeHost(p):
    _free(p, pinned=True)


@_call(context=True)
def cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, hStream):
    _copy(int(dstDevice), srcHost, ByteCount, _streams.find(int(hStream)), to_device=True)


@_call(context=True)
def cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, hStream):
    _copy(int(srcDevice), dstHost, ByteCount, _streams.find(int(hStream)), to_device=False)


@_call(1, context=True)
def cuStreamCreate(Flags):
    _gpu.need_health()
    if Flags != 1:
        _gpu.misuse("a blocking stream, which waits on the default stream")
    return CUstream(_streams.Queue().handle)


@_call(context=True)
def cuStreamDestroy(hStream):
    _streams.destroy(_streams.find(int(hStream)))


@_call(1, context=True)
def cuEventCreate(Flags):
    _gpu.need_health()
    return CUevent()


@_call(context=True)
def cuEventDestroy(hEvent):
    hEvent._need_live()
    hEvent._card = None


@_call(context=True)
def cuEventRecord(hEvent, hStream):
    hEvent._need_live()
    hEvent._queue, hEvent._mark = _streams.find(int(hStream)), _streams.Work("event")
    hEvent._queue.submit(hEvent._mark)


@_call(context=True)
def cuEventSynchronize(hEvent):
    hEvent._need_live()
    _gpu.count(waits=1)
    if hEvent._queue:
        hEvent._queue.drain(hEvent._mark)
    _gpu.need_health()


@_call(context=True)
def cuStreamQuery(hStream):
    _gpu.need_health()
    if int(hStream):
        queue = _streams.find(int(hStream))
        if queue.capture:
            queue.capture.valid = False
            raise CudaError(900, "the stream is being captured")
        if queue.pending:
            raise CudaError(600, "device not ready")


@_call(context=True)
def cuStreamBeginCapture(hStream, mode):
    _gpu.need_health()
    queue = _streams.find(int(hStream))
    if queue.capture:
        raise _gpu.misuse("a capture was begun inside another", 401)
    queue.capture = _streams.Capture(mode.value)


@_call(1, context=True)
def cuStreamEndCapture(hStream):
    queue = _streams.find(int(hStream))
    capture, queue.capture = queue.capture, None
    _gpu.need_health()
    if not capture:
        raise _gpu.misuse("the end of a capture that was not begun", 401)
    if capture.mode <= _streams.THREAD_LOCAL and capture.thread != threading.get_ident():
        raise _gpu.misuse("a capture was ended by another thread", 908)
    if not capture.valid or _gpu.fail_captures:
        raise CudaError(901, "the capture was invalidated")
    _gpu.count(captures=1)
    return CUgraph(capture.work)


@_call(1, context=True)
def cuGraphInstantiate(hGraph, flags):
    _gpu.need_health()
    return CUgraphExec(_work_of(hGraph, CUgraph))


@_call(context=True)
def cuGraphLaunch(hGraphExec, hStream):
    _gpu.need_health()
    queue, steps = _streams.find(int(hStream)), _work_of(hGraphExec, CUgraphExec)
    for work in steps:
        if any(span.block.freed for span in work.spans):
            raise _gpu.misuse("a stale graph: memory that it uses was freed")
        if reason := work.is_stale():
            raise _gpu.misuse(f"a stale graph: {reason}")
    for work in steps:
        queue.submit(work)
    _gpu.count(graph_launches=1)


@_call(context=True)
def cuGraphDestroy(hGraph):
    _destroy(hGraph, CUgraph)


@_call(context=True)
def cuGraphExecDestroy(hGraphExec):
    _destroy(hGraphExec, CUgraphExec)
