"""Which of NVIDIA's three libraries this process uses. They have nearly the same API.

The other modules import `trt` from here, so they can be imported only after `bind`.
"""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtserve.errors import ConfigError

if TYPE_CHECKING:
    import tensorrt as trt

__all__ = ["LIBRARIES", "Library", "bind", "is_installed", "require", "trt"]


@dataclass(frozen=True)
class Library:
    name: str  # of the backend, and of the package
    oldest_version: tuple[int, int]
    next_major: int  # the first that isn't known to work
    has_builder: bool = True

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt-rtx"

    @property
    def remedy(self) -> str:
        oldest = ".".join(map(str, self.oldest_version))
        wanted = f"{self.name}>={oldest},<{self.next_major}"
        return f"Run `pip install '{wanted}' cuda-bindings nvidia-ml-py`"


# In the order in which `--device auto` tries them.
LIBRARIES = {
    each.name: each
    for each in (
        Library("tensorrt", (10, 3), 12),
        Library("tensorrt-rtx", (1, 7), 2),
        Library("tensorrt-lean", (10, 3), 12, has_builder=False),
    )
}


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
    """Importing is safe with no driver. Making a `trt.Runtime` is not: its first use crashes."""
    for name in (library.module, "cuda.bindings.driver", "pynvml"):
        require(name, library.remedy)
    module = importlib.import_module(library.module)
    version: str = module.__version__
    if tuple(map(int, version.split(".")[:2])) < library.oldest_version:
        raise ConfigError(f"{library.name} {version} is too old. {library.remedy}")
    bound = globals().setdefault("trt", module)
    assert bound is module, "a process uses one library"
