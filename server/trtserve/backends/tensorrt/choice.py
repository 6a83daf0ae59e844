"""Finds a library and GPUs that work together, or says what is missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtserve.backends.contract import Backend, Compiler
from trtserve.backends.tensorrt import bindings
from trtserve.backends.tensorrt.bindings import LIBRARIES, Library
from trtserve.config.device import DeviceSettings
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu


@dataclass(frozen=True)
class Choice:
    """Its imports are late, since they need the library bound."""

    library: Library
    gpus: "list[Gpu]"  # in the order of preference

    def open_backends(self, settings: DeviceSettings) -> Iterator[Backend]:
        from trtserve.backends.tensorrt.backend import TensorRtBackend

        return (TensorRtBackend(self.library, gpu, settings) for gpu in self.gpus)

    def open_compilers(self, settings: DeviceSettings) -> Iterator[Compiler]:
        """One for each model of GPU, since those share their plans."""
        from trtserve.backends.tensorrt.compiler import TensorRtCompiler

        gpus: list[Gpu | None] = [*{gpu.name: gpu for gpu in self.gpus}.values()]
        return (TensorRtCompiler(self.library, gpu, settings) for gpu in gpus or [None])


def choose_gpus(config: ServerConfig, *, needs_gpu: bool) -> Choice:
    """Raises ConfigError. Only TensorRT-RTX can do without a GPU, and only to build."""
    installed = (each for each in LIBRARIES.values() if bindings.is_installed(each.module))
    library = LIBRARIES[config.backend] if config.backend else next(installed, None)
    if library is None or not bindings.is_installed(library.module):
        library = library or LIBRARIES["tensorrt"]
        raise ConfigError(f"{library.name} is not installed. {library.remedy}")
    # The cheap questions first, so that a server which ends up on the CPU never loads TensorRT.
    bindings.require("cuda.bindings.driver", library.remedy)
    try:
        gpus = _find_gpus(config.device)
    except ConfigError:
        if needs_gpu or not library.is_rtx:
            raise
        gpus = []
    bindings.bind(library)
    return Choice(library, gpus)


def _find_gpus(settings: DeviceSettings) -> "list[Gpu]":
    from trtserve.backends.tensorrt.driver import find_gpu, gpu_count

    if settings.enable_multi_gpu and settings.preferred_gpu_ids:
        return list(map(find_gpu, settings.preferred_gpu_ids))
    first = find_gpu(settings.device_id)
    count = gpu_count() if settings.enable_multi_gpu else 0
    return [first, *(find_gpu(each) for each in range(count) if each != first.ordinal)]
