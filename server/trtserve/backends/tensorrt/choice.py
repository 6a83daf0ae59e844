"""Finds a library and a GPU that work together, or says what is missing."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtserve.backends.contract import Backend, Compiler
from trtserve.backends.tensorrt import bindings
from trtserve.backends.tensorrt.bindings import LIBRARIES, PYCUDA_REMEDY, Library
from trtserve.config.device import DeviceSettings
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu


@dataclass(frozen=True)
class Choice:
    """Its imports are late, since they need the library bound."""

    library: Library
    gpu: "Gpu | None"

    def open_backend(self, settings: DeviceSettings) -> Backend:
        from trtserve.backends.tensorrt.backend import TensorRtBackend

        assert self.gpu is not None
        return TensorRtBackend(self.library, self.gpu, settings)

    def open_compiler(self, settings: DeviceSettings) -> Compiler:
        from trtserve.backends.tensorrt.compiler import TensorRtCompiler

        return TensorRtCompiler(self.library, self.gpu, settings)


def choose_gpu(config: ServerConfig, *, needs_gpu: bool, needs_pycuda: bool) -> Choice:
    """Raises ConfigError. Only TensorRT-RTX can do without a GPU, and only to build."""
    installed = (each for each in LIBRARIES.values() if bindings.is_installed(each.module))
    library = LIBRARIES[config.backend] if config.backend else next(installed, None)
    if library is None or not bindings.is_installed(library.module):
        library = library or LIBRARIES["tensorrt"]
        raise ConfigError(f"{library.name} is not installed. {library.remedy}")
    # The cheap questions first, so that a server which ends up on the CPU never loads TensorRT.
    bindings.require("cuda.bindings.driver", library.remedy)
    from trtserve.backends.tensorrt.driver import find_gpu

    try:
        gpu = find_gpu(config.device.device_id)
    except ConfigError:
        if needs_gpu or not library.is_rtx:
            raise
        gpu = None
    if needs_pycuda:
        bindings.require("pycuda.driver", PYCUDA_REMEDY)
    bindings.bind(library)
    return Choice(library, gpu)
