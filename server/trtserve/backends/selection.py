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
    config: ServerConfig, models: Sequence[ModelConfig] = (), *, needs_builder: bool = False
) -> AbstractContextManager[list[Backend]]:
    """Opens the GPUs in the order of preference, then the CPU if there is none or a model asks.

    `needs_builder` says that no model is a plan, so that `auto` passes over the lean runtime.
    """
    choice = _choose(config, models, will_run=True, needs_builder=needs_builder)
    gpus = choice.open_backends(config.device) if choice else ()
    return _kept_open(chain(gpus, _cpu(config, models, choice)), config)


def open_compilers(
    config: ServerConfig, models: Sequence[ModelConfig], *, needs_builder: bool = False
) -> AbstractContextManager[list[Compiler]]:
    """Opens the compilers of the backends that would serve. TensorRT-RTX needs no GPU for it."""
    choice = _choose(config, models, will_run=False, needs_builder=needs_builder)
    gpus = choice.open_compilers(config.device) if choice else ()
    return _kept_open(chain(gpus, _cpu(config, models, choice)), config)


def builder_for_absent_gpus(config: ServerConfig) -> ServerConfig | None:
    """Returns a config that builds for GPUs elsewhere, if `auto` finds TensorRT-RTX and no GPU."""
    from trtserve.backends.tensorrt.bindings import is_installed
    from trtserve.backends.tensorrt.choice import has_gpu

    if config.device.kind != "auto" or config.backend or not is_installed("tensorrt_rtx"):
        return None
    return None if has_gpu() else config.model_copy(update={"backend": "tensorrt-rtx"})


def is_for_absent_gpu(config: ServerConfig) -> bool:
    """Says whether it names TensorRT-RTX where there is no GPU, so that it can only build."""
    from trtserve.backends.tensorrt.choice import has_gpu

    return config.backend == "tensorrt-rtx" and not has_gpu()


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
    config: ServerConfig, models: Sequence[ModelConfig], *, will_run: bool, needs_builder: bool
) -> "Choice | None":
    """Chooses a TensorRT library and its GPUs, or returns None for ONNX Runtime.

    Only `auto` with no backend named ever falls back to that.
    """
    kind, name, device = config.device.kind, config.backend, f"cuda:{config.device.device_id}"
    if name and kind == ("cuda" if name == "onnxruntime" else "cpu"):
        raise ConfigError(
            f"the {name} backend doesn't run on {'the CPU' if kind == 'cpu' else 'a GPU'}. "
            "Leave out --backend or --device"
        )
    if kind == "cpu" or name == "onnxruntime":
        return None
    from trtserve.backends.tensorrt.choice import UnfitGpuError, choose_gpus

    if kind == "cuda" or name:
        try:
            choice = choose_gpus(config, needs_gpu=will_run or kind == "cuda", will_run=will_run)
        except ConfigError as error:
            raise ConfigError(
                f"device {device} can't be used: {error}. Use --device cpu for "
                "ONNX Runtime on the CPU"
            ) from None
    elif {each.device for each in models} == {"cpu"} and not config.open_cpu:
        logger.info("device auto: chose the CPU, because every model asks for it")
        return None
    else:
        try:
            choice = choose_gpus(config, needs_gpu=True, will_run=will_run)
        except ConfigError as error:
            level = logging.WARNING if isinstance(error, UnfitGpuError) else logging.INFO
            logger.log(level, "device auto: chose the CPU, because %s", error)
            return None
        if needs_builder and not choice.library.has_builder:
            why = f"the models are ONNX files, which {choice.title} can't build"
            reasons = "; ".join([why, *choice.caveats])
            logger.warning("device auto: chose the CPU, because %s. %s", reasons, choice.advice)
            return None
    _explain(choice, config, will_run=will_run)
    return choice


def _explain(choice: "Choice", config: ServerConfig, *, will_run: bool) -> None:
    from trtserve.backends.tensorrt.layer import choose_layer

    for caveat in choice.caveats:
        logger.warning("device %s: %s", config.device.kind, caveat)
    through = ""
    if will_run:
        layer, failure = choose_layer(config.device.cuda_layer)
        through = f" through {layer},"
        if failure:
            logger.warning("%s takes the place of pycuda, because %s", layer, failure)
    why = "as --backend asks" if config.backend else "the first installed library that fits"
    if not choice.library.has_builder:
        why += ". It loads plans, and can't build ONNX models"
    for gpu in choice.gpus:
        text = "device %s: chose cuda:%d, %s,%s with %s, %s"
        logger.info(text, config.device.kind, gpu.ordinal, gpu, through, choice.title, why)
