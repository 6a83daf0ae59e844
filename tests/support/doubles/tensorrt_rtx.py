"""A double of TensorRT-RTX."""
# ruff: noqa: F401, F403

from fake_trt.builder import IOptimizationProfile, ITimingCache
from fake_trt.engine import init_libnvinfer_plugins
from fake_trt.exports import *
from fake_trt.exports import _version_from
from fake_trt.interfaces import ComputeCapability, NetworkDefinitionCreationFlag
from fake_trt.interfaces import Specialization as DynamicShapesKernelSpecializationStrategy
from fake_trt.parser import INetworkDefinition, ITensor, ParserError
from fake_trt.rtx import (
    Builder,
    IBuilderConfig,
    ICudaEngine,
    IExecutionContext,
    IRuntimeCache,
    IRuntimeConfig,
    OnnxParser,
    Runtime,
)

__getattr__ = _version_from("rtx_version")
