"""Registers plugins, for the whole process. It comes before parsing or loading."""

import ctypes
import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path

from trtserve.backends.mappings import detach_mappings
from trtserve.backends.tensorrt.bindings import trt
from trtserve.errors import ConfigError, TrtserveError

# Each with the digest of its file. None is ever unloaded: an engine may point into one.
_libraries: dict[Path, tuple[ctypes.CDLL, bytes]] = {}
_lock = threading.Lock()  # several loads may be under way


def load_plugins(logger: trt.ILogger, paths: Sequence[Path]) -> None:
    """Registers the stock plugins, which the lean runtime lacks, and the listed libraries."""
    with _lock:
        _load_plugins(logger, paths)


def _load_plugins(logger: trt.ILogger, paths: Sequence[Path]) -> None:
    load_stock = getattr(trt, "init_libnvinfer_plugins", None)
    if load_stock and not load_stock(logger, ""):
        raise TrtserveError("TensorRT's stock plugins can't be registered")
    for path in map(Path.resolve, paths):
        if path not in _libraries:
            _libraries[path] = _load(path), _digest(path)
        elif path.exists() and _digest(path) != _libraries[path][1]:
            raise ConfigError(
                f"plugins: {path} has changed since it was loaded, and a library can't be loaded "
                "again. Restart the server"
            )


def plugin_names() -> set[str]:
    """Returns the names of all registered plugins, in any version and namespace."""
    registry: trt.IPluginRegistry = trt.get_plugin_registry()
    creators: list[trt.IPluginCreatorV3One] = registry.all_creators or []
    return {creator.name for creator in creators}


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _load(path: Path) -> ctypes.CDLL:
    """Loads a plugin library.

    Older libraries register themselves as they load. Newer ones export their creators.
    """
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ConfigError(f"plugins: {path} can't be loaded: {error}") from None
    detach_mappings(path)  # or a deployment that copies over it would end the process
    exports_creators = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    registry: trt.IPluginRegistry = trt.get_plugin_registry()
    if exports_creators and registry.load_library(str(path)) is None:
        raise ConfigError(
            f"plugins: TensorRT can't register {path}. It may be built for another version, or "
            "hold a plugin that another library has registered already"
        )
    return library
