"""The names that all three TensorRT modules have."""
# ruff: noqa: F401

from fake_gpu import gpu as _gpu

from fake_trt.context import IExecutionContext
from fake_trt.engine import ICudaEngine, IRuntimeConfig, Runtime, get_plugin_registry
from fake_trt.interfaces import (
    BuilderFlag,
    DataType,
    Dims,
    ErrorCodeTRT,
    IErrorRecorder,
    IGpuAllocator,
    ILogger,
    IOutputAllocator,
    IProgressMonitor,
    Logger,
    MemoryPoolType,
    PreviewFeature,
    TensorIOMode,
    TensorLocation,
    nptype,
)
from fake_trt.interfaces import Strategy as ExecutionContextAllocationStrategy


def _version_from(knob):
    """A module's __getattr__, so that __version__ follows the knob."""

    def lookup(name):
        if name != "__version__":
            raise AttributeError(f"this TensorRT module has no attribute '{name}'")
        return getattr(_gpu, knob)

    return lookup
