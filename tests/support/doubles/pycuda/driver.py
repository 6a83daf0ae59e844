"""A double of pycuda's driver module."""
# ruff: noqa: N801

import functools
import math
import operator
import threading
from enum import IntEnum

import numpy as np
from cuda.bindings import driver as _bindings
from fake_gpu import memory as _memory
from fake_gpu import streams as _streams
from fake_gpu.device import CudaError, Sealed
from fake_gpu.device import gpu as _gpu

if not _gpu.has_driver:
    raise ImportError("libcuda.so.1: cannot open shared object file: No such file or directory")

_creators = set()  # Threads that retained the context; pycuda can clean up in them unasked.


class Error(Exception): ...


class MemoryError(Error): ...


class LogicError(Error): ...


class LaunchError(Error): ...


class RuntimeError(Error): ...


class event_flags(IntEnum):
    DEFAULT = 0
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


def _call(name, context=True):
    def decorate(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            _gpu.count_call(function.__qualname__)
            try:
                if context:
                    _gpu.need_context(name)
                    if ("pycuda", _gpu.card) not in _gpu.stack:
                        raise _gpu.misuse(f"{name} with no current context known to pycuda", 201)
                return function(*arguments, **keywords)
            except CudaError as error:
                kinds = {2: MemoryError, 100: RuntimeError, 702: LaunchError, 719: LaunchError}
                kind = Error if error.code == 999 else kinds.get(error.code, LogicError)
                text = _bindings._error_text(error.code) if error.code in (214, 999) else error
                raise kind(f"{name} failed: {text}") from None

        return call

    return decorate


@_call("cuInit", context=False)
def init(flags=0):
    if not _gpu.has_driver:
        raise CudaError(100, "no CUDA-capable device is detected")
    _gpu.initialised = True


class Device(Sealed):
    @_call("cuDeviceGet", context=False)
    def __init__(self, ordinal, /):
        if not _gpu.initialised:
            raise _gpu.misuse("a device was asked for before init", 3)
        self._card = _gpu.visible_card(ordinal)

    @_call("cuDevicePrimaryCtxRetain", context=False)
    def retain_primary_context(self):
        _bindings._need_access()
        self._card.count(primary_refs=1)
        _creators.add(threading.get_ident())
        return Context(self._card)


class Context(Sealed):
    def __init__(self, card):
        self._card, self._attached = card, True

    @_call("cuCtxPushCurrent", context=False)
    def push(self):
        if not self._attached:
            raise _gpu.misuse("push of a context that was released", 201)
        _gpu.push("pycuda", self._card)

    @staticmethod
    @_call("context::pop", context=False)
    def pop():
        _gpu.pop("pycuda")

    @_call("context::detach", context=False)
    def detach(self):
        if not self._attached:
            raise _gpu.misuse("the primary context was released twice", 201)
        self._attached = False
        self._card.release_primary()
        if not self._card.primary_refs:
            _gpu.stack[:] = [each for each in _gpu.stack if each != ("pycuda", self._card)]


class Stream(Sealed):
    _queue = None

    @_call("cuStreamCreate")
    def __init__(self, flags=0):
        _gpu.need_health()
        if flags != 1:
            _gpu.misuse("a blocking stream, which waits on the default stream")
        self._queue = _streams.Queue()

    handle = property(lambda self: self._queue.handle)

    @_call("cuStreamSynchronize")
    def synchronize(self):
        _queue_of(self).drain()

    def __del__(self):
        if self._queue and _gpu.watching:
            _streams.destroy(self._queue)


def _queue_of(stream):
    return _streams.find(0 if stream is None else stream.handle)


class Event(Sealed):
    _queue = _mark = _card = None

    @_call("cuEventCreate")
    def __init__(self, flags=0):
        _gpu.need_health()
        self._card = _gpu.card

    def __del__(self):
        if self._card and _gpu.watching:
            self._card.check_current("freeing an event")

    @_call("cuEventRecord")
    def record(self, stream=None):
        self._card.need_current("an event")
        self._queue, self._mark = _queue_of(stream), _streams.Work("event")
        self._queue.submit(self._mark)
        return self

    @_call("cuEventSynchronize")
    def synchronize(self):
        self._card.need_current("an event")
        _gpu.count(waits=1)
        if self._queue:
            self._queue.drain(self._mark)
        _gpu.need_health()
        return self


class _Allocation(Sealed):
    def __init__(self, block):
        self._block = block

    @_call("cuMemFree")
    def free(self):
        self._block.free()

    def __del__(self):
        if self._block.freed or not _gpu.watching:
            return
        if _gpu.stack or threading.get_ident() in _creators:
            self._block.free()
        else:
            _gpu.misuse("memory leaked: it was collected in a thread with no current context")


class DeviceAllocation(_Allocation):
    def __index__(self):
        return self._block.address


class ManagedAllocation(DeviceAllocation):
    """Its array has the right size, but doesn't show what the device sees."""

    __array_interface__ = property(lambda self: self._layout)


class PagelockedHostAllocation(_Allocation):
    __array_interface__ = property(lambda self: self._layout)


@_call("cuMemAlloc")
def mem_alloc(size, /):
    return DeviceAllocation(_memory.allocate(operator.index(size)))


@_call("cuMemAllocManaged")
def managed_empty(shape, dtype, order="C", mem_flags=0):
    if not _gpu.has_managed_memory:
        raise CudaError(801, "operation not supported")
    if mem_flags != 1:
        raise _gpu.misuse("managed memory that is not attached to every stream")
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    owner = ManagedAllocation(_memory.allocate(size, managed=True))
    owner._layout = owner._block.data.__array_interface__
    return np.asarray(owner)


@_call("cuMemHostAlloc")
def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
    shape, dtype = tuple(np.atleast_1d(shape).tolist()), np.dtype(dtype)
    owner = PagelockedHostAllocation(_memory.allocate_pinned(math.prod(shape) * dtype.itemsize))
    data = (owner._block.address, False)
    owner._layout = {"version": 3, "shape": shape, "typestr": dtype.str, "data": data}
    return np.asarray(owner)


def _copy(address, buffer, stream, to_device):
    queue, flat = _queue_of(stream), np.frombuffer(buffer, np.uint8)
    if not to_device and not flat.flags.writeable:
        raise ValueError("buffer source array is read-only")
    if flat.size:
        _bindings._copy(operator.index(address), flat, flat.size, queue, to_device)


@_call("cuMemcpyHtoDAsync")
def memcpy_htod_async(dest, src, stream=None):
    _copy(dest, src, stream, to_device=True)


@_call("cuMemcpyDtoHAsync")
def memcpy_dtoh_async(dest, src, stream=None):
    _copy(src, dest, stream, to_device=False)
