"""Opens the backend for the device that was asked for."""

import logging

from trtserve.backends.contract import Backend
from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
from trtserve.config.server import DeviceSettings
from trtserve.errors import ConfigError

logger = logging.getLogger(__name__)


def open_backend(settings: DeviceSettings) -> Backend:
    if settings.kind == "cuda":
        raise ConfigError(
            f"device cuda:{settings.device_id} needs a TensorRT backend, which this version of "
            "trtserve doesn't have. Use --device cpu"
        )
    if settings.kind == "auto":
        logger.info("device auto: chose the CPU, because ONNX Runtime is the only backend")
    return OnnxRuntimeBackend(settings.stream_count)
