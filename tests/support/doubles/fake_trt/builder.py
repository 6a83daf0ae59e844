"""The builder, which checks the profiles and packs them with the model."""

import os
import time

from fake_gpu import plans
from fake_gpu.device import Sealed, gpu

from fake_trt.calls import BUSY, CallError, Reporter, api, call_back
from fake_trt.interfaces import (
    BuilderFlag,
    ErrorCodeTRT,
    ILogger,
    MemoryPoolType,
    PreviewFeature,
    typed,
)
from fake_trt.model import Model
from fake_trt.parser import INetworkDefinition

TIMINGS = b"timings;"


def _ordered(bounds):
    same_rank = len({len(bound) for bound in bounds}) == 1
    return same_rank and all(low <= best <= high for low, best, high in zip(*bounds, strict=True))


class IOptimizationProfile(Sealed):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = [list(map(int, bound)) for bound in (min, opt, max)]

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = [list(map(int, bound)) for bound in (min, opt, max)]
        if not _ordered(self._values[input]):
            raise RuntimeError("the bounds of a shape tensor are inconsistent")


class ITimingCache(Sealed):
    def __init__(self, content):
        self._content = content if content.startswith(TIMINGS) else b""

    def serialize(self):
        return memoryview(self._content)


class IBuilderConfig(Sealed):
    progress_monitor = None
    builder_optimization_level = 3
    max_aux_streams = -1

    def __init__(self, builder):
        self._entered, self._report = builder._entered, builder._report
        self._profiles, self._flags, self._limits, self._previews = [], {"TF32"}, {}, {}
        self._cache = None

    @api(-1)
    def add_optimization_profile(self, profile):
        if not all(map(_ordered, profile._shapes.values())):
            raise CallError("An optimization profile must satisfy MIN<=OPT<=MAX.")
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_flag(self, flag):
        self._flags.add(typed(flag, BuilderFlag).name)

    def clear_flag(self, flag):
        self._flags.discard(typed(flag, BuilderFlag).name)

    @api()
    def set_memory_pool_limit(self, pool, pool_size):
        if typed(pool, MemoryPoolType) is MemoryPoolType.TACTIC_DRAM and pool_size.bit_count() != 1:
            raise CallError("The size of this pool must be a power of two.")
        self._limits[pool.name] = pool_size

    def set_preview_feature(self, feature, enable):
        self._previews[typed(feature, PreviewFeature).name] = enable

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(bytes(memoryview(serialized_timing_cache)))

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = typed(cache, ITimingCache)
        return True

    def get_timing_cache(self):
        return self._cache

    def _target(self):
        capabilities = [list(gpu.card.compute_capability)]
        return {"library": "tensorrt", "version": gpu.version, "compute_capabilities": capabilities}


def _resolve(profile, model):
    shapes, values = {}, {}
    for name, tensor in model.inputs.items():
        bounds = shapes[name] = profile._shapes.get(name, [list(tensor.shape)] * 3)
        for bound in bounds:
            if len(bound) != len(tensor.shape) or min(bound, default=0) < 0:
                raise CallError(f"Dynamic input {name} is missing dimensions in a profile.")
            if any(n not in (-1, size) for n, size in zip(tensor.shape, bound, strict=True)):
                raise CallError(f"A profile contradicts a fixed dimension of input {name}.")
        if tensor.is_shape:
            values[name] = profile._values.get(name, [[]])
            if len(values[name][0]) != max(tensor.shape, default=1):
                raise CallError(f"Shape input {name} is missing values in a profile.")
    model.check_labels({name: bounds[1] for name, bounds in shapes.items()})
    return {"shapes": shapes, "values": values}


def _output_factor(config, model):
    if config.builder_optimization_level == 0:
        return 1
    return (1 + gpu.output_error) * (1 + gpu.half_error * model.has_half_weights)


def _take_time(monitor):
    steps = max(1, round(gpu.build_delay_s / 0.05))
    if monitor is not None:
        call_back(monitor, "phase_start", "Building engine", None, steps)
    try:
        for step in range(steps):
            time.sleep(gpu.build_delay_s / steps)
            if monitor is not None and not call_back(
                monitor, "step_complete", "Building engine", step
            ):
                raise CallError("The build was cancelled by the progress monitor.")
    finally:
        if monitor is not None:
            call_back(monitor, "phase_finish", "Building engine")


class Builder(Reporter):
    _needs_driver = True
    _config_class = IBuilderConfig

    def __init__(self, logger):
        self._logger = typed(logger, ILogger)
        if self._needs_driver and not gpu.has_driver:
            call_back(logger, "log", ILogger.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")
        if gpu.is_shut_out:
            call_back(logger, "log", ILogger.ERROR, f"Cuda Runtime ({BUSY})")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags=0):
        return INetworkDefinition(int(flags))

    def create_builder_config(self):
        return self._config_class(self)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    @api()
    def build_serialized_network(self, network, config):
        if network._proto is None or not network._proto.graph.output:
            raise CallError("Network must have at least one output.")
        serialized = network._proto.SerializeToString()
        model = Model(serialized)
        dynamic = any(each.is_shape or -1 in each.shape for each in model.inputs.values())
        if dynamic and not config._profiles:
            raise CallError("The network is dynamic, but no optimization profile has been defined.")
        profiles = [_resolve(each, model) for each in config._profiles or [IOptimizationProfile()]]
        for value in network._proto.graph.output:
            if not value.type.tensor_type.HasField("shape"):  # An engine knows every rank.
                best = [{n: b[1] for n, b in part.items()} for part in profiles[0].values()]
                value.type.tensor_type.shape.SetInParent()
                for _ in model.output_shapes(*best)[value.name]:
                    value.type.tensor_type.shape.dim.add()
                serialized = network._proto.SerializeToString()
        _take_time(config.progress_monitor)
        if gpu.build_error:
            raise CallError(gpu.build_error, ErrorCodeTRT.UNSPECIFIED_ERROR)
        header = config._target() | {
            "profiles": profiles,
            "network_flags": network._flags,
            "flags": sorted(config._flags - {"TF32"}),
            "tf32": "TF32" in config._flags,
            "max_aux_streams": config.max_aux_streams,
            "preview_features": sorted(name for name, on in config._previews.items() if on),
            "memory_pool_limits": config._limits,
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "had_timing_cache": bool(config._cache and config._cache._content),
            "needs_host_code": gpu.needs_host_code,
            "needs_plugin": gpu.needs_plugin,
            "vectorized": gpu.vectorized,
            "optimization_level": config.builder_optimization_level,
            "output_factor": _output_factor(config, model),
        }
        if config._cache:
            config._cache._content += TIMINGS
        return memoryview(plans.pack(header, serialized))
