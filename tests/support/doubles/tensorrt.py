"""A double of full TensorRT."""
# ruff: noqa: F401, F403

from fake_trt.builder import Builder, IBuilderConfig, IOptimizationProfile, ITimingCache
from fake_trt.engine import init_libnvinfer_plugins
from fake_trt.exports import *
from fake_trt.exports import _version_from
from fake_trt.interfaces import NetworkDefinitionCreationFlag
from fake_trt.parser import INetworkDefinition, ITensor, OnnxParser, ParserError

__getattr__ = _version_from("version")
