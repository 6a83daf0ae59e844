"""Tells whether an installed library fits a driver and a GPU, and what to install if not.

The library isn't imported for this: a process can use only one, and one that doesn't fit may crash.
"""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.backends.tensorrt.bindings import LIBRARIES, Library, bind, major_and_minor
from trtserve.child import call_in_child
from trtserve.errors import ConfigError, TrtserveError

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu

Version = tuple[int, int]

# The first series of drivers for each version of CUDA that a library may need.
_DRIVER_SERIES = {(12, 0): 525, (12, 2): 535, (13, 0): 580}
_VOLTA, _TURING, _BLACKWELL = (7, 0), (7, 5), (10, 0)
_FIRST_WITHOUT_VOLTA, _FIRST_WITH_BLACKWELL = (10, 5), (10, 8)
# The members of its ComputeCapability. A later version is asked for its own.
_RTX_VERSION = (1, 7)
_RTX_CAPABILITIES = frozenset({(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)})
# Destroying a runtime that couldn't start CUDA crashes, so a child keeps these until it ends.
_runtimes: list[object] = []


@dataclass(frozen=True)
class Installation:
    library: Library
    version: str
    cuda_major: int | None  # None: it isn't from exactly one of NVIDIA's wheels
    refuses_driver: bool = False  # by its own account, where it had to be asked
    rtx_capabilities: frozenset[Version] = _RTX_CAPABILITIES

    def __str__(self) -> str:
        built_for = f" for CUDA {self.cuda_major}" if self.cuda_major else ""
        return f"{self.library.name} {self.version}{built_for}"

    @property
    def least_cuda(self) -> Version | None:
        """The CUDA version that the driver must support. An older minor version will mostly do."""
        if self.cuda_major == 12 and major_and_minor(self.version) >= (11, 0):
            return 12, 2
        return (self.cuda_major, 0) if self.cuda_major else None

    @property
    def least_capability(self) -> Version:
        is_old = not self.library.is_rtx and major_and_minor(self.version) < _FIRST_WITHOUT_VOLTA
        return _VOLTA if is_old else _TURING

    def describe_driver(self) -> str:
        if (least := self.least_cuda) is None:
            return "a driver for the CUDA that it was built with"
        series = _DRIVER_SERIES.get(least)
        return f"driver {series} or later" if series else f"a driver for CUDA {least[0]}"

    def describe_gpus(self) -> str:
        if self.library.is_rtx:
            *others, last = map(_dotted, sorted(self.rtx_capabilities))
            return f"compute capability {', '.join(others)} or {last}"
        return f"compute capability {_dotted(self.least_capability)} or higher"

    def lists(self, gpu: "Gpu") -> bool:
        """Tells whether it lists the GPU's architecture. Only TensorRT-RTX has such a list."""
        return not self.library.is_rtx or gpu.compute_capability in self.rtx_capabilities

    def objection(self, gpu: "Gpu", *, may_be_unlisted: bool = False) -> str:
        """Says why it can't work with this GPU and its driver, or returns "" if it can."""
        capability, version = gpu.compute_capability, major_and_minor(self.version)
        where = f"cuda:{gpu.ordinal} is {gpu}"
        if capability < self.least_capability or not (may_be_unlisted or self.lists(gpu)):
            return f"{self} needs {self.describe_gpus()}, and {where}"
        if not self.library.is_rtx and capability >= _BLACKWELL and version < _FIRST_WITH_BLACKWELL:
            return f"{self} is older than its first release for Blackwell, and {where}"
        if self.refuses_driver or major_and_minor(gpu.cuda_version) < (self.least_cuda or (0, 0)):
            return (
                f"{self} needs {self.describe_driver()}, and this driver goes only as far as CUDA "
                f"{gpu.cuda_version}"
            )
        return ""


def find_installation(library: Library) -> Installation:
    """Finds a library's version and needs from its wheels' names, or else by asking it in a child.

    Raises ConfigError.
    """
    pattern = re.compile(rf"{library.name}-cu(\d+)-libs")
    builds = [
        Installation(library, version, int(match[1]))
        for name, version in _wheels(library).items()
        if (match := pattern.fullmatch(name))
    ]
    # The wheels for CUDA 12 and 13 overwrite each other's files, and both stay listed.
    found = builds[0] if len(builds) == 1 else None
    if found and not (library.is_rtx and major_and_minor(found.version) > _RTX_VERSION):
        return found
    try:
        asked: Installation = call_in_child(
            f"{__name__}:ask_library",
            library,
            found and found.cuda_major,
            activity=f"trying {library.name}",
        )
    except TrtserveError as error:
        raise ConfigError(str(error)) from None
    return asked


def ask_library(library: Library, cuda_major: int | None) -> Installation:
    """Asks a library what its wheels' names don't tell. It is for a child, which must then end."""
    bind(library)
    from trtserve.backends.tensorrt.bindings import trt
    from trtserve.backends.tensorrt.diagnosis import NO_DRIVER
    from trtserve.backends.tensorrt.logs import LOGGER, collecting

    with collecting() as reports:
        _runtimes.append(runtime := trt.Runtime(LOGGER))
        if library.is_rtx and not reports:  # it mentions the driver only after some other error
            runtime.deserialize_cuda_engine(bytes(256))
    refuses_driver = any(NO_DRIVER.search(each.text) for each in reports)
    targets = getattr(trt, "ComputeCapability", None)  # only TensorRT-RTX has it
    names: list[str] = list(targets.__members__) if targets else []
    listed = frozenset(divmod(int(x[2:]), 10) for x in names if re.fullmatch(r"SM\d+", x))
    return Installation(library, str(trt.__version__), cuda_major, refuses_driver, listed)


def remedy(library: Library, gpu: "Gpu") -> str:
    """Says what to install for this GPU and driver: this library, unless the GPU rules it out."""
    capability, cuda = gpu.compute_capability, major_and_minor(gpu.cuda_version)
    if capability < _VOLTA:
        return "No release of TensorRT that trtserve supports runs on that GPU"
    if library.is_rtx and capability not in _RTX_CAPABILITIES:
        library = LIBRARIES["tensorrt"]
    if cuda < (12, 0):
        return "Upgrade the driver, to 580 or later"
    is_cu12 = cuda < (13, 0) or capability < _TURING
    line = f"pip install '.[{library.extra}{'-cu12' if is_cu12 else ''}]'"
    if capability < _TURING:
        line += f" '{library.name}-cu12<{_dotted(_FIRST_WITHOUT_VOLTA)}'"
    elif cuda < (12, 2) and not library.is_rtx:
        line += f" '{library.name}-cu12<11'"
    if in_the_way := sorted(_wheels(library)):
        line = f"pip uninstall -y {' '.join(in_the_way)} && {line}"
    return f"In a clone of trtserve, run `{line}`"


def _wheels(library: Library) -> dict[str, str]:
    """Returns the versions of a library's wheels that lie beside the module that would load."""
    spec = importlib.util.find_spec(library.module)
    if spec is None or spec.origin is None:
        return {}
    folder = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    pattern = re.compile(rf"({library.module}(?:_cu\d+(?:_libs|_bindings)?)?)-(\d.*)\.dist-info")
    matches = (pattern.fullmatch(path.name) for path in folder.glob(f"{library.module}*"))
    wheels = {match[1].replace("_", "-"): match[2] for match in matches if match}
    # Alone, the plain name is that of a system's own package, which pip mustn't remove.
    return {} if wheels.keys() == {library.name} else wheels


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)
