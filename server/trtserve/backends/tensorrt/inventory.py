"""Lists what is installed for the TensorRT backends, and what is missing, for `doctor`."""

import importlib
import importlib.metadata
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from trtserve.backends.tensorrt.bindings import LIBRARIES, NoDriverError, bind, is_installed
from trtserve.backends.tensorrt.choice import choose_gpus, installed_libraries
from trtserve.backends.tensorrt.compatibility import find_installation
from trtserve.child import call_in_child
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError


class Finding(NamedTuple):
    subject: str
    state: str


def take_inventory() -> Iterator[Finding]:
    """Yields the state of each package, and the GPUs.

    Each is asked in a process of its own: one that is broken may crash, or spoil the next.
    """
    one_will_do = " (one of the three libraries is enough)"
    has_library = any(is_installed(each.module) for each in LIBRARIES.values())
    packages = [(x.name, x.module, one_will_do if has_library else "") for x in LIBRARIES.values()]
    packages += [
        ("cuda-bindings", "cuda.bindings", ""),
        ("nvidia-ml-py", "pynvml", ""),
        ("pycuda", "pycuda", " (optional: cuda-bindings does its work)"),
    ]
    for name, module, note in packages:
        if is_installed(module):
            yield Finding(name, _ask("version_of", name, module, if_failed="broken: "))
        else:
            yield Finding(name, f"not installed{note}")
    if is_installed("cuda.bindings") and is_installed("pynvml"):
        for line in _ask("describe_gpus", if_failed="none: ").splitlines():
            yield Finding("GPU", line)
    else:
        yield Finding("GPU", "not looked for: that needs cuda-bindings and nvidia-ml-py")


def what_is_missing(config: ServerConfig) -> str:
    """Says what serving on a GPU lacks, with the config's backend and GPU if it names them."""
    return _ask("judge", config, if_failed="")


def _ask(function: str, *arguments: object, if_failed: str) -> str:
    try:
        return str(call_in_child(f"{__name__}:{function}", *arguments, activity="importing it"))
    except TrtserveError as error:
        return f"{if_failed}{error}"


def version_of(name: str, module: str) -> str:
    try:
        version = getattr(importlib.import_module(module), "__version__", None)
    except Exception as error:
        raise ConfigError(str(error)) from None
    if name in LIBRARIES:
        return str(find_installation(LIBRARIES[name])).removeprefix(f"{name} ")
    try:
        return str(version or importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return "installed"


def describe_gpus() -> str:
    from trtserve.backends.tensorrt.driver import find_gpu, gpu_count
    from trtserve.backends.tensorrt.gauges import Gauges

    first = find_gpu(0)
    with closing(Gauges(first)) as gauges:
        driver = f"driver {gauges.driver_version or 'unknown'}, CUDA {first.cuda_version}"
    return "\n".join(f"cuda:{each}, {find_gpu(each)}, {driver}" for each in range(gpu_count()))


def judge(config: ServerConfig) -> str:
    if config.backend == "onnxruntime":
        config = config.model_copy(update={"backend": None})
    try:
        choice = choose_gpus(config, needs_gpu=True, will_run=True)
    except NoDriverError:
        library = installed_libraries(config)[0]
        bind(library)
        installed = find_installation(library)
        return (
            f"The NVIDIA driver is all that is missing. {installed} needs "
            f"{installed.describe_driver()}, and a GPU of {installed.describe_gpus()}"
        )
    fit = f"{choice.title} fits cuda:{choice.gpus[0].ordinal}"
    if choice.library.has_builder:
        return f"Nothing is missing: {fit}"
    return f"Nothing is missing for plans: {fit}. ONNX models need a builder. {choice.advice}"
