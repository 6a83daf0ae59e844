"""Binds this process to one of NVIDIA's three TensorRT libraries, which have nearly one API.

The other modules import `trt` from here, so they can be imported only after `bind`.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtserve.errors import ConfigError

if TYPE_CHECKING:
    import tensorrt as trt

__all__ = [
    "LIBRARIES",
    "Library",
    "NoDriverError",
    "bind",
    "is_installed",
    "major_and_minor",
    "require",
    "trt",
]


class NoDriverError(ConfigError):
    """The machine has no NVIDIA driver at all."""


@dataclass(frozen=True)
class Library:
    name: str  # of the backend, and of the package
    extra: str  # which installs it for CUDA 13, and with "-cu12" for CUDA 12
    oldest_version: tuple[int, int]
    has_builder: bool = True

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt-rtx"

    @property
    def remedy(self) -> str:
        """How to install it, for a message where the driver's version isn't known."""
        return (
            f"In a clone of trtserve, run `pip install '.[{self.extra}]'`, or for a driver older "
            f"than 580 `pip install '.[{self.extra}-cu12]'`"
        )


# In the order in which `--device auto` tries them.
LIBRARIES = {
    each.name: each
    for each in (
        Library("tensorrt", "tensorrt", (10, 3)),
        Library("tensorrt-rtx", "rtx", (1, 7)),
        Library("tensorrt-lean", "lean", (10, 3), has_builder=False),
    )
}


def major_and_minor(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False


def require(module: str, remedy: str) -> None:
    if not is_installed(module.partition(".")[0]):
        raise ConfigError(f"{module.partition('.')[0]} is not installed. {remedy}")
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise ConfigError(f"{module} can't be imported: {error}. {remedy}") from None


def bind(library: Library) -> None:
    """Imports the library as `trt`.

    Importing is safe with no driver. Making a `trt.Runtime` is not: its first use crashes.
    """
    for name in (library.module, "cuda.bindings.driver", "pynvml"):
        require(name, library.remedy)
    module = importlib.import_module(library.module)
    version: str = module.__version__
    if major_and_minor(version) < library.oldest_version:
        raise ConfigError(f"{library.name} {version} is too old. {library.remedy}")
    bound = globals().setdefault("trt", module)
    assert bound is module, "a process uses one library"


def call_bound(library: Library, function: str, argument: object) -> object:
    """Binds the library, and then imports and calls "module:name". A child process starts here."""
    bind(library)
    resolved: Callable[[object], object] = pkgutil.resolve_name(function)
    return resolved(argument)
