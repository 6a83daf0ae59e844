"""The stand-in, under the name that the server imports."""
# ruff: noqa: F401

from gpu_kit.stand_in.engine import ICudaEngine, IExecutionContext, Runtime

from tests.support.doubles.fake_trt.interfaces import (
    DataType,
    Dims,
    ErrorCodeTRT,
    IErrorRecorder,
    IGpuAllocator,
    ILogger,
    IOutputAllocator,
    TensorIOMode,
    TensorLocation,
)
from tests.support.doubles.fake_trt.interfaces import Strategy as ExecutionContextAllocationStrategy

__version__ = "11.4.0+stand-in"


def get_plugin_registry():
    raise NotImplementedError("the stand-in has no plugins")
