"""Chooses the backend for the device that was asked for.

Only a plain install's imports happen here. NVIDIA's libraries load when one of them is chosen.
"""

import logging
from typing import TYPE_CHECKING

from trtserve.backends.contract import Backend, Compiler
from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.choice import Choice

logger = logging.getLogger(__name__)


def open_backend(config: ServerConfig, cpu_model: str | None = None) -> Backend:
    """`cpu_model` names a model whose config asks for the CPU, if there is one."""
    if (choice := _choose(config, cpu_model, will_run=True)) is None:
        return OnnxRuntimeBackend(config.device)
    return choice.open_backend(config.device)


def open_compiler(config: ServerConfig, cpu_model: str | None = None) -> Compiler:
    """That of the backend which would serve. It needs no pycuda, and TensorRT-RTX no GPU."""
    if (choice := _choose(config, cpu_model, will_run=False)) is None:
        return OnnxRuntimeBackend(config.device)
    return choice.open_compiler(config.device)


def _choose(config: ServerConfig, cpu_model: str | None, *, will_run: bool) -> "Choice | None":
    """None: ONNX Runtime. Only `auto` with no backend named ever falls back to it."""
    kind, name, device = config.device.kind, config.backend, f"cuda:{config.device.device_id}"
    if name and kind == ("cuda" if name == "onnxruntime" else "cpu"):
        raise ConfigError(
            f"the {name} backend doesn't run on {'the CPU' if kind == 'cpu' else 'a GPU'}. "
            "Leave out --backend or --device"
        )
    if kind == "cpu" or name == "onnxruntime":
        return None
    from trtserve.backends.tensorrt.choice import choose_gpu

    if kind == "cuda" or name:
        try:
            return choose_gpu(config, needs_gpu=will_run or kind == "cuda", needs_pycuda=will_run)
        except ConfigError as error:
            raise ConfigError(
                f"device {device} can't be used: {error}. Use --device cpu for "
                "ONNX Runtime on the CPU"
            ) from None
    if cpu_model:
        logger.info("device auto: chose the CPU, because model '%s' asks for it", cpu_model)
        return None
    try:
        choice = choose_gpu(config, needs_gpu=True, needs_pycuda=True)
    except ConfigError as error:
        logger.info("device auto: chose the CPU, because %s", error)
        return None
    logger.info("device auto: chose %s, %s, with %s", device, choice.gpu, choice.library.name)
    return choice
