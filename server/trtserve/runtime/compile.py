"""`compile_model`: the one way from a model file and its config to something loadable."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from trtserve.backends.contract import Backend, Capabilities, ModelFile
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.profiles import Profile
from trtserve.runtime.cache import BuildCache, content_key
from trtserve.tensors import Signature

# Building holds the parsed file, the optimised graph and what it writes. An estimate: weights
# that grow when constants are folded can take more.
_BUILD_BYTES_PER_SOURCE_BYTE = 3


@dataclass(frozen=True)
class CompiledModel:
    folder: Path
    signature: Signature
    profiles: tuple[Profile, ...]
    operators: frozenset[str]
    size_bytes: int


def compile_model(
    backend: Backend,
    cache: BuildCache,
    file: ModelFile,
    profiles: tuple[Profile, ...],
    make_room: Callable[[int], AbstractContextManager[object]],
) -> CompiledModel:
    """`make_room` holds that many bytes of the budget while a build runs."""
    _check_support(backend.capabilities, file, profiles)
    try:
        key = content_key(file.paths, backend.build_key(profiles))
    except OSError as error:
        raise ConfigError(
            f"{file.path}: needs {error.filename}, which can't be read: {error.strerror}. "
            "Keep a model's external weights beside it"
        ) from None

    def build(folder: Path) -> None:
        source_bytes = sum(path.stat().st_size for path in file.paths)
        with make_room(source_bytes * _BUILD_BYTES_PER_SOURCE_BYTE):
            backend.compile(file, profiles, folder)

    folder = cache.folder(key, build)
    size_bytes = sum(path.stat().st_size for path in folder.iterdir())
    return CompiledModel(folder, file.signature, profiles, file.operators, size_bytes)


def check_file_type(capabilities: Capabilities, path: Path) -> None:
    if path.suffix.lower() not in capabilities.file_suffixes:
        raise UnsupportedModelError(
            f"{path}: the {capabilities.name} backend can't load this kind of file. Serve the "
            f"model as {' or '.join(sorted(capabilities.file_suffixes))}"
        )


def _check_support(
    capabilities: Capabilities, file: ModelFile, profiles: tuple[Profile, ...]
) -> None:
    lacks = f"{file.path}: the {capabilities.name} backend lacks"
    for spec in (*file.signature.inputs, *file.signature.outputs):
        if spec.datatype not in capabilities.datatypes:
            raise UnsupportedModelError(f"{lacks} {spec.datatype}, which '{spec.name}' holds")
    for profile in profiles:
        if profile.strategy not in capabilities.strategies:
            raise UnsupportedModelError(
                f"{lacks} the strategy {profile.strategy}, which profile '{profile.name}' asks for"
            )
