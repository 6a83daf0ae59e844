"""Opens a backend for each device that was asked for.

Only a plain install's imports happen here. NVIDIA's libraries load when one of them is chosen.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from trtserve.backends.contract import Backend, Capabilities, Compiler
from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
from trtserve.backends.support import review
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.choice import Choice

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Compiler)


def open_backends(
    config: ServerConfig, models: Sequence[ModelConfig] = ()
) -> AbstractContextManager[list[Backend]]:
    """The GPUs in the order of preference, and then the CPU if there is none, or a model asks."""
    choice = _choose(config, models, will_run=True)
    gpus = choice.open_backends(config.device) if choice else ()
    return _kept_open(chain(gpus, _cpu(config, models, choice)), config)


def open_compilers(
    config: ServerConfig, models: Sequence[ModelConfig]
) -> AbstractContextManager[list[Compiler]]:
    """Those of the backends which would serve. TensorRT-RTX needs no GPU for it."""
    choice = _choose(config, models, will_run=False)
    gpus = choice.open_compilers(config.device) if choice else ()
    return _kept_open(chain(gpus, _cpu(config, models, choice)), config)


def _cpu(
    config: ServerConfig, models: Sequence[ModelConfig], choice: "Choice | None"
) -> Iterator[Backend]:
    if choice is None or config.open_cpu or any(each.device == "cpu" for each in models):
        yield OnnxRuntimeBackend(config.device)


@contextmanager
def _kept_open(opening: Iterable[C], config: ServerConfig) -> Iterator[list[C]]:
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(each)) for each in opening]
        first, last = opened[0].capabilities, opened[-1].capabilities
        _require_settings(first, config)
        if last.name != first.name:
            found = review(last.options, {"options": config.options})
            if keys := [*found.refused, *found.not_applicable]:
                logger.info("these don't apply to the models on the CPU: %s", ", ".join(keys))
        yield opened


def _require_settings(capabilities: Capabilities, config: ServerConfig) -> None:
    name = capabilities.name
    found = review(capabilities.options, {"device": config.device, "options": config.options})
    if found.refused:
        raise ConfigError.at(*found.faults(name))
    if found.not_applicable:
        where = "the CPU" if capabilities.device_kind == "cpu" else name
        logger.info("these don't apply on %s: %s", where, ", ".join(found.not_applicable))
    if found.automatic:
        logger.info("%s decides these itself: %s", name, ", ".join(found.automatic))


def _choose(
    config: ServerConfig, models: Sequence[ModelConfig], *, will_run: bool
) -> "Choice | None":
    """None: ONNX Runtime. Only `auto` with no backend named ever falls back to it."""
    kind, name, device = config.device.kind, config.backend, f"cuda:{config.device.device_id}"
    if name and kind == ("cuda" if name == "onnxruntime" else "cpu"):
        raise ConfigError(
            f"the {name} backend doesn't run on {'the CPU' if kind == 'cpu' else 'a GPU'}. "
            "Leave out --backend or --device"
        )
    if kind == "cpu" or name == "onnxruntime":
        return None
    from trtserve.backends.tensorrt.choice import choose_gpus

    if kind == "cuda" or name:
        try:
            return choose_gpus(config, needs_gpu=will_run or kind == "cuda")
        except ConfigError as error:
            raise ConfigError(
                f"device {device} can't be used: {error}. Use --device cpu for "
                "ONNX Runtime on the CPU"
            ) from None
    if {each.device for each in models} == {"cpu"} and not config.open_cpu:
        logger.info("device auto: chose the CPU, because every model asks for it")
        return None
    try:
        choice = choose_gpus(config, needs_gpu=True)
    except ConfigError as error:
        logger.info("device auto: chose the CPU, because %s", error)
        return None
    for gpu in choice.gpus:
        logger.info(
            "device auto: chose cuda:%d, %s, with %s", gpu.ordinal, gpu, choice.library.name
        )
    return choice
