"""The runtime, its plugin registry and the engines that it loads."""

from contextlib import nullcontext
from pathlib import Path

from fake_gpu import plans, streams
from fake_gpu.device import CudaError, Sealed, gpu

from fake_trt.calls import BUSY, CallError, Held, Reporter, api
from fake_trt.context import IExecutionContext
from fake_trt.interfaces import (
    Dims,
    ErrorCodeTRT,
    IGpuAllocator,
    ILogger,
    Strategy,
    TensorIOMode,
    TensorLocation,
    typed,
)
from fake_trt.model import Model


class IPluginCreatorV3One(Sealed):
    def __init__(self, name):
        self._name = name

    name = property(lambda self: self._name)


class IPluginRegistry(Sealed):
    """A library holds one plugin, named as its file: `libMine.so` has `Mine`."""

    @property
    def all_creators(self):
        return [IPluginCreatorV3One(Path(each).stem.removeprefix("lib")) for each in gpu.plugins]

    def load_library(self, plugin_path):
        path = Path(typed(plugin_path, str))
        if not path.is_file():
            return None
        gpu.plugins.add(path.name)
        return object()


def get_plugin_registry():
    return IPluginRegistry()


def init_libnvinfer_plugins(logger, namespace):
    return True


class IRuntimeConfig(Sealed):
    _strategy = Strategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy=Strategy.STATIC):
        self._strategy = typed(strategy, Strategy)

    def _borrowed(self):
        """Weak references to what must outlive a context made from this."""
        return []


class ICudaEngine(Reporter):
    _config_class, _context_class = IRuntimeConfig, IExecutionContext
    _weights, _outside_bytes = None, 0

    def __init__(self, runtime, header, model):
        self._runtime, self._header, self._model = runtime, header, model
        self._logger, self.error_recorder = runtime._logger, runtime.error_recorder
        self._contexts, self._card = set(), gpu.card
        self._streamable = model.weights_bytes if "WEIGHT_STREAMING" in header["flags"] else 0
        self._budget = self._streamable
        gpu.count(engine_loads=1)
        streams.break_captures()
        self._card.take_outside(gpu.engine_overhead_bytes)
        self._outside_bytes = gpu.engine_overhead_bytes
        if not self._streamable:
            self._place_weights(model.weights_bytes)

    def __del__(self):
        if not gpu.watching:
            return
        self._card.check_current("freeing an engine")
        streams.break_captures()
        self._card.take_outside(-self._outside_bytes)
        if self._weights:
            self._runtime._check_release("an engine")
            self._weights.release()

    def _entered(self, name):
        self._card.need_current("an engine or its execution context")
        return self._runtime._entered(name)

    def _hold(self, size):
        return Held(self._runtime._allocator, size)

    def _place_weights(self, size):
        if self._weights:
            self._weights.release()
            self._weights = None
        if size:
            self._weights = self._hold(size)

    def _tensor(self, name):
        if typed(name, str) not in self._model.tensors:
            raise CallError(f"Given invalid tensor name: {name}.")
        return self._model.tensors[name]

    def _profile(self, index):
        if not 0 <= typed(index, int) < len(self._header["profiles"]):
            raise CallError(f"There is no profile {index}.")
        return self._header["profiles"][index]

    @property
    def _streaming(self):
        return self._budget < self._streamable

    def _activation_bytes(self, shapes, values):
        scratch = self._streamable // 8 + 512 if self._streaming else 0
        return self._model.activation_bytes(shapes, values) + scratch

    def _profile_bytes(self, index):
        parts = self._profile(index).values()
        return self._activation_bytes(*[{n: b[2] for n, b in part.items()} for part in parts])

    num_io_tensors = property(lambda self: len(self._model.tensors))
    num_optimization_profiles = property(lambda self: len(self._header["profiles"]))
    num_aux_streams = property(lambda self: max(self._header["max_aux_streams"], 0))
    streamable_weights_size = property(lambda self: self._streamable)

    @property
    def device_memory_size_v2(self):
        return max(map(self._profile_bytes, range(self.num_optimization_profiles)))

    @api(0)
    def get_device_memory_size_for_profile_v2(self, profile_index):
        return self._profile_bytes(profile_index)

    @property
    def weight_streaming_budget_v2(self):
        return self._budget

    @weight_streaming_budget_v2.setter
    @api()
    def weight_streaming_budget_v2(self, budget):
        if self._contexts:
            raise gpu.misuse("the streaming budget was changed while contexts exist")
        if "WEIGHT_STREAMING" not in self._header["flags"] or budget < 0:
            raise CallError("A budget needs kWEIGHT_STREAMING and cannot be negative.")
        self._place_weights(min(budget, self._streamable))
        self._budget = min(budget, self._streamable)

    @api()
    def get_tensor_name(self, index):
        return list(self._model.tensors)[index]

    @api(TensorIOMode.NONE)
    def get_tensor_mode(self, name):
        is_input = self._tensor(name).name in self._model.inputs
        return TensorIOMode.INPUT if is_input else TensorIOMode.OUTPUT

    @api(Dims(None))
    def get_tensor_shape(self, name):
        return Dims(self._tensor(name).shape)

    @api()
    def get_tensor_dtype(self, name):
        return self._tensor(name).kind

    @api(TensorLocation.DEVICE)
    def get_tensor_location(self, name):
        return TensorLocation.HOST if self._tensor(name).is_shape else TensorLocation.DEVICE

    @api(False)
    def is_shape_inference_io(self, name):
        return self._tensor(name).is_shape

    @api("")
    def get_tensor_format_desc(self, name, profile_index=0):
        self._profile(profile_index)
        kind = self._tensor(name).kind.name
        kind = {"FLOAT": "FP32", "HALF": "FP16"}.get(kind, kind)
        if self._header["vectorized"]:
            return f"Four wide channel vectorized row major {kind} format (kCHW4)"
        return f"Row major linear {kind} format (kLINEAR)"

    @api(-1)
    def get_tensor_vectorized_dim(self, name, profile_index=0):
        self._profile(profile_index)
        rank = len(self._tensor(name).shape)
        return max(rank - 3, 0) if self._header["vectorized"] else -1

    @api([Dims(None)] * 3)
    def get_tensor_profile_shape(self, name, profile_index):
        shapes = self._profile(profile_index)["shapes"]
        if name not in shapes:
            raise CallError(f"{name} is not an input.")
        return [Dims(bound) for bound in shapes[name]]

    @api(RuntimeError)
    def get_tensor_profile_values(self, name, profile_index):
        index, tensor = name, profile_index  # The real binding has these labels swapped too.
        values = self._profile(index)["values"]
        if tensor not in values:
            raise CallError(f"{tensor} is not an input shape tensor.")
        return [list(bound) for bound in values[tensor]]

    def create_runtime_config(self):
        return self._config_class()

    @api()
    def create_execution_context(self, strategy=Strategy.STATIC, *, runtime_config=None):
        choice = typed(runtime_config or strategy, Strategy, IRuntimeConfig)
        if self._budget and not self._weights:
            self._place_weights(self._budget)
        if isinstance(choice, Strategy):
            return self._context_class(self, choice, [])
        return self._context_class(self, choice._strategy, choice._borrowed())


class Runtime(Reporter):
    _library, _version_knob, _engine_class = "tensorrt", "version", ICudaEngine
    _allocator = None
    engine_host_code_allowed = False

    def __init__(self, logger):
        self._logger = typed(logger, ILogger)
        if not gpu.has_driver:
            gpu.misuse("a Runtime was made with no driver; its first use would crash the process")

    def _set_allocator(self, allocator):
        self._allocator = typed(allocator, IGpuAllocator, type(None))

    gpu_allocator = property(fset=_set_allocator)

    def _entered(self, name):
        if self._allocator is not None:  # Otherwise the CUDA runtime finds a context by itself.
            gpu.need_context(name)
        return nullcontext()

    def _check_release(self, what):
        if self._allocator is not None and not gpu.stack:
            gpu.misuse(f"{what} was destroyed in a thread with no current context")

    @api()
    def deserialize_cuda_engine(self, serialized_engine):
        gpu.need_health()
        if gpu.is_shut_out:
            raise CudaError(46, BUSY)
        try:
            header, model = plans.unpack(bytes(memoryview(serialized_engine)))
        except ValueError as error:
            text = f"Serialization assertion failed: {error}"
            raise CallError(text, ErrorCodeTRT.UNSPECIFIED_ERROR) from None
        if problem := self._find_problem(header):
            raise CallError(problem, ErrorCodeTRT.FAILED_INITIALIZATION)
        return self._engine_class(self, header, Model(model, header))

    def _find_problem(self, header):
        version, plugin = getattr(gpu, self._version_knob), header["needs_plugin"]
        if not gpu.has_driver:
            return "CUDA initialization failure with error: 35"
        if (header["library"], header["version"]) != (self._library, version):
            return f"The plan is not compatible with this version of TensorRT, {version}."
        if list(gpu.card.compute_capability) not in header["compute_capabilities"]:
            return "The plan was generated on an incompatible device."
        if header["needs_host_code"] and not self.engine_host_code_allowed:
            return "The plan holds host code, but getEngineHostCodeAllowed() is false."
        if plugin and plugin not in gpu.plugins:
            return f"Cannot find plugin: {Path(plugin).stem}, version: 1."
        return None
