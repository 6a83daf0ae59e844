"""Which of the server's devices a model may go to."""

from collections.abc import Sequence
from typing import NoReturn, TypeVar

from trtserve.backends.contract import Compiler
from trtserve.errors import UnsupportedModelError
from trtserve.executor.executor import Device
from trtserve.repository.discovery.sources import ModelSource

C = TypeVar("C", bound=Compiler)


def compilers_for(source: ModelSource, compilers: Sequence[C]) -> list[C]:
    """Those of the first one's kind, unless the model asks for the CPU beside them."""
    kind = "cpu" if source.config.device == "cpu" else compilers[0].capabilities.device_kind
    if suited := [each for each in compilers if each.capabilities.device_kind == kind]:
        return suited
    text = (
        "the CPU is opened only for a model that asks for it at start-up. "
        "Restart the server, or set `open_cpu`"
    )
    with source.locating_faults():
        raise UnsupportedModelError.at((("device",), text))


def devices_for(source: ModelSource, devices: Sequence[Device]) -> tuple[list[Device], int]:
    """In the order of preference, and how many of them it is loaded on."""
    config, backends = source.config, compilers_for(source, [each.backend for each in devices])
    suited = [each for each in devices if each.backend in backends]
    if backends[0].capabilities.device_kind == "cpu":
        return suited, 1
    if config.gpus and config.device is None and "replicas" not in config.model_fields_set:
        ids = (
            [each.info.id for each in suited]
            if config.gpus == "all"
            else [f"cuda:{each}" for each in config.gpus]
        )
        if listed := [each for each in suited if each.info.id in ids]:
            return listed, len(listed)
        _refuse(source, "gpus", list(config.gpus), suited)
    named = [each for each in suited if config.device in (None, "cuda", each.info.id)]
    if len(named) >= config.replicas:
        return named, config.replicas
    key, value = ("replicas", config.replicas) if named else ("device", config.device)
    return _refuse(source, key, value, suited)


def _refuse(source: ModelSource, key: str, value: object, suited: Sequence[Device]) -> NoReturn:
    text = (
        f"got {value}, and the server uses only {', '.join(each.info.id for each in suited)}. "
        "See `enable_multi_gpu` and `preferred_gpu_ids` under `device` in its config"
    )
    with source.locating_faults():
        raise UnsupportedModelError.at(((key,), text))
