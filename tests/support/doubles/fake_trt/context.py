"""The execution context: its state, and the rules for changing it."""

import ctypes
import math
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from fake_gpu import memory, streams
from fake_gpu.device import CudaError, gpu

from fake_trt.calls import ENQUEUE_ERRORS, CallError, Reporter, api
from fake_trt.interfaces import Dims, IOutputAllocator, Strategy, typed
from fake_trt.run import Run

PERSISTENT_BYTES = 2560


def _within(numbers, bounds):
    low, _, high = bounds
    same_rank = len(numbers) == len(low)
    return same_rank and all(a <= n <= b for a, n, b in zip(low, numbers, high, strict=True))


def _fail_if_due():
    with gpu.lock:
        gpu.count(tried_enqueues=1)
        is_due = gpu.fail_every and gpu.tried_enqueues % gpu.fail_every == 0
    is_short = gpu.enqueue_needs_bytes > gpu.card.free_bytes
    if kind := gpu.enqueue_error or (is_due and "launch") or (is_short and "memory"):
        gpu.count(failed_enqueues=1)
        raise CallError(*ENQUEUE_ERRORS[kind])


def _on_own_thread(work):
    pushed = list(gpu.stack)

    def in_same_context():
        gpu.stack.extend(pushed)
        try:
            return work()
        finally:
            gpu.stack.clear()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_same_context).result()


class IExecutionContext(Reporter):
    temporary_allocator = None

    def __init__(self, engine, strategy, borrowed):
        self._engine, self._model = engine, engine._model
        self._strategy, self._borrowed = strategy, borrowed
        self._logger, self.error_recorder = engine._logger, engine.error_recorder
        self._user = threading.RLock()
        self._profile, self._shapes, self._addresses, self._output_allocators = 0, {}, {}, {}
        self._epoch = 0  # Counts changes of profile, shape and shape value.
        self._warm = None  # The epoch and the shape values of the last plain enqueue.
        self._selection = self._resized = self._activation = None
        self._given = (0, 0)
        self._sized_for = None  # The shapes and values of the last update, on this profile.
        self._is_given_since_update = True
        self._persistent, self._outside_bytes, self._has_run = [], 0, False
        streams.break_captures()
        self._take_outside()
        self._persistent.append(engine._hold(PERSISTENT_BYTES))
        if strategy is Strategy.STATIC:
            self._activation = engine._hold(engine.device_memory_size_v2)
        elif strategy is Strategy.ON_PROFILE_CHANGE and gpu.switch != "at_enqueue":
            self._fit_activation(0)
        with gpu.lock:
            engine._contexts.add(id(self))
            gpu.live_contexts += 1
            gpu.contexts_by_strategy[strategy.name] += 1

    def __del__(self):
        if not gpu.watching:
            return
        if id(self) in self._engine._contexts:
            self._engine._contexts.remove(id(self))
            gpu.count(live_contexts=-1)
            self._engine._card.check_current("freeing an execution context")
            self._engine._runtime._check_release("an execution context")
            self._check_borrowed()
        streams.break_captures()
        self._engine._card.take_outside(-self._outside_bytes)
        for held in filter(None, [self._activation, *self._persistent]):
            held.release()

    def _take_outside(self):
        self._engine._card.take_outside(half := gpu.context_overhead_bytes // 2)
        self._outside_bytes += half

    def _check_borrowed(self):
        if any(reference() is None for reference in self._borrowed):
            gpu.misuse("a runtime config or its cache did not outlive the context")

    @contextmanager
    def _entered(self, name):
        self._engine._entered(name)
        self._check_borrowed()
        if not self._user.acquire(blocking=False):
            raise gpu.misuse("one context was used by two threads at once")
        try:
            yield
        finally:
            self._user.release()

    def _fit_activation(self, profile):
        size, old = self._engine._profile_bytes(profile), self._activation
        if old and (old.size == size or (old.size > size and gpu.switch == "never_shrinks")):
            return
        if old and gpu.switch == "free_then_new":
            old.release()
            old = self._activation = None
        self._activation = self._engine._hold(size)
        if old:
            old.release()

    @api(RuntimeError)
    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._engine._profile(profile_index)
        queue, copies = streams.find(int(stream_handle)), streams.Work("profile change")
        if self._strategy is Strategy.ON_PROFILE_CHANGE and gpu.switch != "at_enqueue":
            self._fit_activation(profile_index)
        queue.submit(copies)
        self._profile, self._selection = profile_index, copies
        # The headers don't say that addresses outlast a switch, so here they don't.
        self._shapes, self._addresses = {}, {}
        self._resized = self._sized_for = None
        self._epoch += 1
        return True

    @api(False)
    def set_input_shape(self, name, shape):
        shape = tuple(Dims(typed(shape, tuple, list, Dims)))
        bounds = self._engine._profile(self._profile)["shapes"].get(name)
        if not bounds:
            raise CallError(f"{name} is not an input.")
        if not _within(shape, bounds):
            raise CallError(
                f"Set dimension {list(shape)} for tensor {name} does not satisfy any optimization "
                f"profiles. Valid range for profile {self._profile}: {bounds[0]}..{bounds[2]}."
            )
        self._epoch += shape != self._input_shapes()[name]
        self._shapes[name] = shape
        return True

    @api(False)
    def set_tensor_address(self, name, memory):
        address, tensor = int(memory), self._engine._tensor(name)
        if address % (tensor.dtype.itemsize if tensor.is_shape else 256):
            raise gpu.misuse(f"the address of {name} is misaligned")
        self._addresses[name] = address
        return True

    @api(False)
    def set_output_allocator(self, name, output_allocator):
        if name not in self._model.outputs:
            raise CallError(f"{name} is not an output.")
        self._output_allocators[name] = typed(output_allocator, IOutputAllocator, type(None))
        return True

    def _input_shapes(self):
        return {n: self._shapes.get(n, each.shape) for n, each in self._model.inputs.items()}

    def _unspecified(self):
        return [
            name
            for name, shape in self._input_shapes().items()
            if -1 in shape or (self._model.inputs[name].is_shape and not self._addresses.get(name))
        ]

    def _specified(self):
        """The input shapes, and the values that the shape tensors hold at this moment."""
        if missing := self._unspecified():
            raise gpu.misuse(f"the shapes of {missing} were not set after the profile")
        values = {}
        for name, bounds in self._engine._profile(self._profile)["values"].items():
            tensor, address = self._model.inputs[name], self._addresses[name]
            if address >= memory.DEVICE_BASE:
                raise gpu.misuse(f"the shape tensor {name} needs a host address")
            raw = ctypes.string_at(address, tensor.nbytes(tensor.shape))
            values[name] = np.frombuffer(raw, tensor.dtype).tolist()
            if not _within(values[name], bounds):
                raise CallError(f"The values {values[name]} of {name} are outside the profile.")
        return self._input_shapes(), values

    def _output_shapes(self):
        return self._model.output_shapes(*self._specified())

    @api(RuntimeError)
    def infer_shapes(self):
        missing = self._unspecified()
        if not missing:
            self._output_shapes()
        return missing

    @api(Dims(None))
    def get_tensor_shape(self, name):
        tensor = self._engine._tensor(name)
        if name in self._model.inputs or self._unspecified():
            return Dims(self._shapes.get(name, tensor.shape))
        return Dims(self._output_shapes()[name])

    @api(-1)
    def get_max_output_size(self, name):
        if name not in self._model.outputs or self._unspecified():
            raise CallError(f"{name} is not an output, or the input shapes are not all set.")
        most = max(map(math.prod, self._input_shapes().values()), default=1)
        shape = [most if size < 0 else size for size in self._output_shapes()[name]]
        return -(-self._model.outputs[name].nbytes(shape) // 512) * 512

    def _need_user_managed(self, call):
        if self._strategy is not Strategy.USER_MANAGED:
            raise gpu.misuse(f"{call} on a context that is not user-managed")

    @api(0)
    def update_device_memory_size_for_shapes(self):
        self._need_user_managed("update_device_memory_size_for_shapes")
        self._resized = None
        self._output_shapes()
        self._sized_for, self._is_given_since_update = self._specified(), False
        self._resized = self._engine._activation_bytes(*self._sized_for)
        if not gpu.resizes_activations:
            self._resized = self._engine._profile_bytes(self._profile)
        return self._resized

    def _check_size(self, size, need=0):
        """The block is laid out for the whole profile, unless an update covers the shapes."""
        covered = self._resized is not None and need <= self._resized
        required = self._resized if covered else self._engine._profile_bytes(self._profile)
        if size < required:
            raise gpu.misuse(f"the activation block is too small: {size} < {required} bytes")
        return required

    @api()
    def set_device_memory(self, memory, size):
        self._need_user_managed("set_device_memory")
        if not int(memory) or int(memory) % 512:
            raise gpu.misuse("the activation block is null or misaligned")
        self._check_size(size)
        self._given, self._is_given_since_update = (int(memory), size), True

    def _check_partition(self):
        """An update divides the block anew. Nothing says that less than NVIDIA's order works."""
        if self._sized_for not in (None, self._specified()):
            raise gpu.misuse("the activation block is divided for other shapes")
        if not self._is_given_since_update:
            raise gpu.misuse("the activation block was not given again after an update")

    def _activation_span(self, need):
        if self._strategy is Strategy.USER_MANAGED:
            address, size = self._given
            required = self._check_size(size, need)
            self._check_partition()
            span = memory.find(address, size, "the activation block")
            return span._replace(stop=span.start + required)
        if self._strategy is Strategy.ON_PROFILE_CHANGE and gpu.switch == "at_enqueue":
            self._fit_activation(self._profile)
        if not self._activation:
            raise gpu.misuse("an enqueue after a failed profile change left no activation block")
        span = self._activation.span
        return span._replace(stop=span.start + need)

    def _capturable(self):
        return self._model.capturable and not self._engine._streaming

    def _fingerprint(self):
        """Everything that a graph captured now would take for granted."""
        tensors = self._model.tensors
        addresses = [self._addresses.get(n) for n in tensors if not tensors[n].is_shape]
        values = None if self._unspecified() else self._specified()[1]
        return self._epoch, values, addresses, self._given[0]

    def _staleness(self):
        reference, captured = weakref.ref(self), self._fingerprint()

        def is_stale():
            if (context := reference()) is None:
                return "its context was destroyed"
            try:
                same = context._fingerprint() == captured
            except CallError:
                same = False
            return not same and "the profile, a shape, a shape value or an address has changed"

        return is_stale

    @api(False)
    def execute_async_v3(self, stream_handle):
        gpu.need_health()
        queue = streams.find(int(stream_handle))
        try:
            self._enqueue(queue)
        except (CallError, CudaError):
            if queue.capture:
                queue.capture.valid = False
            raise
        return True

    def _set_up(self):
        """What an enqueue does only the first time, or after a change."""
        if gpu.first_enqueue_bytes and len(self._persistent) == 1:
            hold = partial(self._engine._hold, gpu.first_enqueue_bytes)
            self._persistent.append(_on_own_thread(hold) if gpu.allocates_on_own_thread else hold())
        if not self._has_run:
            self._take_outside()
            self._has_run = True
            gpu.count(first_enqueues=1)
            time.sleep(gpu.first_enqueue_s)
        elif self._warm and self._warm[0] != self._epoch:
            gpu.count(shape_changes=1)

    def _enqueue(self, queue):
        shapes, values = self._specified()
        if self._selection in streams.unfinished(but=queue):
            raise gpu.misuse("the profile was selected on another stream that was not waited for")
        if queue.capture:
            if self._warm != (self._epoch, values):
                raise gpu.misuse("a capture with no plain enqueue since the last change")
            if gpu.fail_captures or not self._capturable():
                raise CallError("operation not permitted when stream is capturing")
            if gpu.during_capture:
                gpu.during_capture()
        else:
            _fail_if_due()
            self._set_up()
        run = Run(
            self._model, self._profile, shapes, values, self._addresses, self._output_allocators
        )
        if gpu.fail_on_value is not None and not queue.capture:
            queue.drain()
            if run.first_value() == gpu.fail_on_value:
                raise CallError(*ENQUEUE_ERRORS["usage"])
        activation = self._activation_span(self._engine._activation_bytes(shapes, values))
        if self._model.data_dependent:
            allocator = self.temporary_allocator
            run.compute_now(
                queue, self._engine._runtime._allocator if allocator is None else allocator
            )
        weights = [self._engine._weights.span] if self._engine._weights else []
        work = run.bind(queue, activation, weights, [held.span for held in self._persistent])
        if queue.capture:
            work.is_stale = self._staleness()
        queue.submit(work)
        if not queue.capture:
            self._epoch += bool(self._warm and self._warm[1] != values)
            self._warm = (self._epoch, values)
            self._engine._card.count(enqueues=1)
            if self._engine._streaming:
                queue.drain()
