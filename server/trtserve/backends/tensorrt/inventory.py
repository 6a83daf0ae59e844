"""What this machine has of all that the TensorRT backends need."""

import importlib
import importlib.metadata
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from trtserve.backends.tensorrt.bindings import LIBRARIES, is_installed
from trtserve.backends.tensorrt.layer import PYCUDA_REMEDY
from trtserve.child import call_in_child
from trtserve.errors import ConfigError, TrtserveError


class Finding(NamedTuple):
    subject: str
    state: str


def take_inventory() -> Iterator[Finding]:
    """Each in a process of its own: one that is broken may crash, or spoil the next."""
    packages = [(each.name, each.module, each.remedy) for each in LIBRARIES.values()]
    packages += [
        ("pycuda", "pycuda", f"Serving on a GPU needs it; building doesn't. {PYCUDA_REMEDY}"),
        ("cuda-bindings", "cuda.bindings", "Run `pip install cuda-bindings`"),
        ("nvidia-ml-py", "pynvml", "Run `pip install nvidia-ml-py`"),
    ]
    for name, module, remedy in packages:
        if not is_installed(module):
            yield Finding(name, f"missing. {remedy}")
            continue
        try:
            yield Finding(name, _ask("version_of", name, module))
        except TrtserveError as error:
            yield Finding(name, f"broken: {error}. {remedy}")
    if not (is_installed("cuda.bindings") and is_installed("pynvml")):
        yield Finding("GPU", "not looked for: that needs cuda-bindings and nvidia-ml-py")
        return
    try:
        yield Finding("GPU", _ask("describe_first_gpu"))
    except TrtserveError as error:
        yield Finding("GPU", f"none: {error}")


def _ask(function: str, *arguments: str) -> str:
    return str(call_in_child(f"{__name__}:{function}", *arguments, activity="importing it"))


def version_of(name: str, module: str) -> str:
    try:
        version = getattr(importlib.import_module(module), "__version__", None)
    except Exception as error:
        raise ConfigError(str(error)) from None
    try:
        return str(version or importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return "installed"


def describe_first_gpu() -> str:
    from trtserve.backends.tensorrt.driver import find_gpu
    from trtserve.backends.tensorrt.gauges import Gauges

    gpu = find_gpu(0)
    with closing(Gauges(gpu)) as gauges:
        return f"{gpu}, driver {gauges.driver_version or 'unknown'}, CUDA {gpu.cuda_version}"
