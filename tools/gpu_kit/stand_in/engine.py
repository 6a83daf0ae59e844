"""The stand-in's runtime, engine and execution context.

Like the library that they stand for, they fail by a report and a return value, take their memory
from the allocator that they are given, and give it back when their last reference goes.
"""

import functools
import math
import sys
from contextlib import ExitStack, suppress

from gpu_kit import device
from gpu_kit.stand_in.plan import Counts, Plan
from tests.support.doubles.fake_trt.interfaces import (
    DataType,
    Dims,
    ErrorCodeTRT,
    Strategy,
    TensorIOMode,
    TensorLocation,
)

_ALIGNMENT_BYTES = 256
_CONTEXT_STATE_BYTES = 4096
_TEMPORARY_BYTES_PER_RESULT = 1024
_counts = Counts()


class _CallError(Exception):
    def __init__(self, text, code=ErrorCodeTRT.INVALID_ARGUMENT):
        super().__init__(text)
        self.code = code


def _reporting(failure=None):
    """On a failure the method reports it, and returns `failure`, or raises it if it is a class."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            try:
                return method(self, *arguments)
            except _CallError as error:
                code, text = error.code, str(error)
            except device.CudaError as error:
                code, text = ErrorCodeTRT.UNSPECIFIED_ERROR, str(error)
                if error.is_out_of_memory:
                    text = f"Cuda Runtime (out of memory): {text}"
            self.error_recorder.report_error(code, f"{method.__name__}: {text}")
            if isinstance(failure, type):
                raise failure(text)
            return failure

        return call

    return decorate


def _take(allocator, size_bytes, until):
    """An address that is good until the ExitStack closes. With no allocator, the driver's."""
    if allocator is None:
        address = device.allocate(size_bytes)
        until.callback(device.free, address)
    elif address := allocator.allocate(size_bytes, _ALIGNMENT_BYTES, 0):
        until.callback(allocator.deallocate, address)
    else:
        text = f"OutOfMemory (Requested size was {size_bytes} bytes.)"
        raise _CallError(text, ErrorCodeTRT.FAILED_ALLOCATION)
    return address


class _Owner:
    def __init__(self, error_recorder):
        self.error_recorder = error_recorder
        self._owned = ExitStack()

    def __del__(self):
        if not sys.is_finalizing():
            with suppress(device.CudaError), device.current():
                self._owned.close()


class Runtime:
    gpu_allocator = error_recorder = None
    engine_host_code_allowed = False

    def __init__(self, logger):
        self._logger = logger

    @_reporting()
    def deserialize_cuda_engine(self, content):
        try:
            plan = Plan.parse(content)
        except (ValueError, TypeError):
            raise _CallError("this is not a plan of the stand-in's") from None
        with device.current():
            return ICudaEngine(self, plan)


class ICudaEngine(_Owner):
    num_io_tensors = 2
    num_aux_streams = streamable_weights_size = 0

    def __init__(self, runtime, plan):
        super().__init__(runtime.error_recorder)
        self.plan, self.allocator = plan, runtime.gpu_allocator
        self.num_optimization_profiles = len(plan.profiles)
        self.device_memory_size_v2 = max(plan.activation_bytes(each[2]) for each in plan.profiles)
        self.kernels = device.Kernels()
        self._owned.callback(self.kernels.close)
        if plan.hidden_bytes:
            _take(None, plan.hidden_bytes, self._owned)
        self.weights = _take(self.allocator, plan.weights_bytes, self._owned)
        with device.open_stream() as stream:
            parameters = (self.weights, plan.stride, plan.width, plan.seed)
            self.kernels.launch("fill", stream, plan.width, *parameters)
            device.wait(stream)

    def get_device_memory_size_for_profile_v2(self, profile):
        return self.plan.activation_bytes(self.plan.profiles[profile][2])

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "x" else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return Dims([-1] if name == "y" and self.plan.is_selective else [-1, -1])

    def get_tensor_profile_shape(self, name, profile):
        return [Dims(shape) for shape in self.plan.profiles[profile]]

    def get_tensor_dtype(self, name):
        return DataType.INT32

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_format_desc(self, name, profile):
        return "Row major linear INT32 format (kLINEAR)"

    def get_tensor_vectorized_dim(self, name, profile):
        return -1

    @_reporting()
    def create_execution_context(self, strategy):
        return IExecutionContext(self, strategy)


class IExecutionContext(_Owner):
    temporary_allocator = None

    def __init__(self, engine, strategy):
        super().__init__(engine.error_recorder)
        self._engine, self._plan, self._strategy = engine, engine.plan, strategy
        self._profile, self._shape, self._addresses = 0, None, {}
        self._output_allocator = None
        self._block, self._block_owner = (0, 0), ExitStack()
        self._owned.callback(self._block_owner.close)
        self._state = _take(engine.allocator, _CONTEXT_STATE_BYTES, self._owned)
        if strategy is Strategy.STATIC:
            self._replace_block(engine.device_memory_size_v2)
        elif strategy is Strategy.ON_PROFILE_CHANGE:
            self._replace_block(engine.get_device_memory_size_for_profile_v2(0))
        _counts.add("contexts")

    def _replace_block(self, size_bytes):
        """The new one comes before the old one goes, which is the costlier order."""
        with ExitStack() as new:
            self._block = _take(self._engine.allocator, size_bytes, new), size_bytes
            self._block_owner.close()
            self._block_owner.push(new.pop_all())

    @_reporting(RuntimeError)
    def set_optimization_profile_async(self, profile, stream):
        if self._strategy is Strategy.ON_PROFILE_CHANGE:
            self._replace_block(self._engine.get_device_memory_size_for_profile_v2(profile))
        self._profile, self._shape, self._addresses = profile, None, {}
        return True

    @_reporting(False)
    def set_input_shape(self, name, shape):
        least, _, most = self._plan.profiles[self._profile]
        if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
            raise _CallError(f"{list(shape)} is outside profile {self._profile}")
        self._shape = tuple(shape)
        return True

    def infer_shapes(self):
        return [] if self._shape else ["x"]

    def get_tensor_shape(self, name):
        if not self._shape or (name == "y" and self._plan.is_selective):
            return self._engine.get_tensor_shape(name)
        return Dims(self._shape)

    def get_max_output_size(self, name):
        return math.prod(self._shape) * 4

    def update_device_memory_size_for_shapes(self):
        return self._plan.activation_bytes(self._shape)

    def set_device_memory(self, address, size_bytes):
        self._block = address, size_bytes

    @_reporting(False)
    def set_tensor_address(self, name, address):
        if address % _ALIGNMENT_BYTES:
            raise _CallError(f"the address of {name} is misaligned")
        self._addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self._output_allocator = allocator
        return True

    @_reporting(False)
    def execute_async_v3(self, stream):
        needed = {"x"} if self._output_allocator else {"x", "y"}
        if not (self._shape and needed <= self._addresses.keys()):
            raise _CallError("a shape or an address is not set")
        if self._block[1] < self._plan.activation_bytes(self._shape):
            raise _CallError(f"an activation block of {self._block[1]} bytes is too small")
        _counts.add("captures" if device.is_capturing(stream) else "enqueues")
        if self._plan.is_selective:
            self._select(stream)
        else:
            self._compute(self._place_output(self._shape, stream), stream)
        return True

    def _compute(self, y, stream):
        plan, launch, weights = self._plan, self._engine.kernels.launch, self._engine.weights
        x, hidden, count = self._addresses["x"], self._block[0], math.prod(self._shape)
        parameters = (hidden, x, count, weights, plan.stride, plan.width)
        launch("spread", stream, count * plan.width, *parameters)
        if plan.rest_us:
            launch("rest", stream, 1, plan.rest_us * 1000)
        launch("gather", stream, count, y, hidden, count, plan.width)

    def _select(self, stream):
        """As NonZero does: it waits for a count, and then takes memory in proportion to it."""
        allocator = self.temporary_allocator or self._engine.allocator
        launch, count = self._engine.kernels.launch, math.prod(self._shape)
        with ExitStack() as temporaries:
            values = _take(allocator, count * 4, temporaries)
            self._compute(values, stream)
            launch("compact", stream, 1, values, self._addresses["x"], count, self._state)
            kept = device.read_count(self._state, stream)
            scratch = _take(allocator, (kept + 1) * _TEMPORARY_BYTES_PER_RESULT, temporaries)
            y = self._place_output((kept,), stream)
            launch("copy", stream, kept, scratch, values, kept)
            launch("copy", stream, kept, y, scratch, kept)

    def _place_output(self, shape, stream):
        if (allocator := self._output_allocator) is None:
            return self._addresses["y"]
        size_bytes = max(math.prod(shape) * 4, 1)
        address = allocator.reallocate_output_async("y", 0, size_bytes, _ALIGNMENT_BYTES, stream)
        if not address:
            raise _CallError("no memory for the output y", ErrorCodeTRT.FAILED_ALLOCATION)
        allocator.notify_shape("y", Dims(shape))
        return address
