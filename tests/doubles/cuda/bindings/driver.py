"""A double of cuda-bindings' driver module. Every call returns a tuple led by its status."""
# ruff: noqa: N802, N803, N801

import functools
import threading
from enum import IntEnum
from types import SimpleNamespace

from fake_gpu import streams as _streams
from fake_gpu.device import CudaError, Sealed
from fake_gpu.device import gpu as _gpu

_ERRORS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_CONTEXT": 201,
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
    "MPS_CLIENT_TERMINATED": 810,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "STREAM_CAPTURE_WRONG_THREAD": 908,
    "EXTERNAL_DEVICE": 911,
}
CUresult = IntEnum(
    "CUresult", {"CUDA_SUCCESS": 0} | {f"CUDA_ERROR_{name}": n for name, n in _ERRORS.items()}
)


class CUdevice_attribute(IntEnum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY = 83


class CUstreamCaptureMode(IntEnum):
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2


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
    return SimpleNamespace(bytes=_card(dev).uuid)


@_call(1)
def cuDeviceGetAttribute(attrib, dev):
    major, minor = _card(dev).compute_capability
    mode = getattr(_gpu, "compute_mode", 0)
    return {20: mode, 75: major, 76: minor, 83: int(_gpu.has_managed_memory)}[attrib.value]


@_call(1)
def cuDevicePrimaryCtxRetain(dev):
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
