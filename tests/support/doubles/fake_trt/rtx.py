"""Where TensorRT-RTX differs from full TensorRT."""

import json
import time
import weakref

from fake_gpu import streams
from fake_gpu.device import Sealed, gpu

from fake_trt import builder, context, engine, parser
from fake_trt.calls import CallError, api
from fake_trt.interfaces import ComputeCapability, Specialization, Strategy, typed


class OnnxParser(parser.OnnxParser):
    _lacks = ("NonZero",)


class IBuilderConfig(builder.IBuilderConfig):
    num_compute_capabilities = 0
    _capabilities = ()

    @api(False)
    def set_compute_capability(self, compute_capability, index):
        if not 0 <= index < self.num_compute_capabilities:
            raise CallError("There is no compute capability at this index.")
        self._capabilities += (typed(compute_capability, ComputeCapability),)
        return True

    def _target(self):
        if ComputeCapability.CURRENT in self._capabilities and not gpu.has_driver:
            raise CallError("CUDA initialization failure with error: 35")
        chosen = self._capabilities or [each for each in ComputeCapability if each.value >= 80]
        capabilities = [
            gpu.card.compute_capability
            if each is ComputeCapability.CURRENT
            else divmod(each.value, 10)
            for each in chosen
        ]
        version = gpu.rtx_version
        return {"library": "tensorrt_rtx", "version": version, "compute_capabilities": capabilities}


class Builder(builder.Builder):
    _needs_driver = False
    _config_class = IBuilderConfig


class IRuntimeCache(Sealed):
    """It holds the checksums of the models whose kernels have been compiled."""

    def __init__(self):
        self._compiled = set()

    def serialize(self):
        return memoryview(json.dumps([gpu.card.name, *sorted(self._compiled)]).encode())

    def deserialize(self, blob):
        gpu.need_context("deserializing a runtime cache")
        name, *compiled = json.loads(bytes(blob))
        if name == gpu.card.name:
            self._compiled.update(compiled)
        return name == gpu.card.name


class IRuntimeConfig(engine.IRuntimeConfig):
    dynamic_shapes_kernel_specialization_strategy = Specialization.LAZY
    _cache = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache=None):
        self._cache = cache and weakref.ref(typed(cache, IRuntimeCache))
        return True

    def _borrowed(self):
        return [weakref.ref(self), *filter(None, [self._cache])]


class IExecutionContext(context.IExecutionContext):
    def __init__(self, engine, strategy, borrowed):
        super().__init__(engine, strategy, borrowed)
        compiled = borrowed[1]()._compiled if len(borrowed) > 1 else set()
        if engine._header["checksum"] not in compiled:
            compiled.add(engine._header["checksum"])
            gpu.count(kernel_compiles=1)
            time.sleep(gpu.first_enqueue_s)

    @api(False)
    def is_stream_capturable(self, stream):
        streams.find(int(stream))
        return self._capturable()


class ICudaEngine(engine.ICudaEngine):
    _config_class, _context_class = IRuntimeConfig, IExecutionContext

    def create_execution_context(self, strategy=Strategy.STATIC, *, runtime_config=None):
        config = runtime_config or strategy
        config = config if isinstance(config, IRuntimeConfig) else IRuntimeConfig()
        with gpu.lock:
            gpu.specializations[config.dynamic_shapes_kernel_specialization_strategy.name] += 1
        return super().create_execution_context(strategy, runtime_config=runtime_config)


class Runtime(engine.Runtime):
    _library, _version_knob, _engine_class = "tensorrt_rtx", "rtx_version", ICudaEngine
