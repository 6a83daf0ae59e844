"""`compile_model`: the one way from a model file and its config to something loadable."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trtserve.backends.contract import BuildSite, Capabilities, Compiler, MakeRoom, Recipe
from trtserve.backends.description import Description
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.runtime.cache import BuildCache, content_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompiledModel:
    recipe: Recipe
    folder: Path
    description: Description | None  # where the backend can tell it without loading the model
    was_cached: bool

    @property
    def paths(self) -> list[Path]:
        """The files that loading it reads."""
        return self.recipe.file.paths if self.recipe.file.is_prebuilt else [*self.folder.iterdir()]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


def compile_model(
    compiler: Compiler,
    cache: BuildCache,
    recipe: Recipe,
    apply_config: Callable[[Recipe, Description | None], Recipe],
    make_room: MakeRoom,
) -> CompiledModel:
    """`apply_config` names the axes and makes the profiles.

    An ONNX file needs them to be built. A prebuilt plan must be read first, and brings its own.
    """
    file, built = recipe.file, []
    if not file.is_prebuilt:
        recipe = apply_config(recipe, None)
    _check_support(compiler.capabilities, recipe)
    try:
        key = content_key(file.paths, compiler.build_key(recipe))
    except OSError as error:
        raise ConfigError(
            f"{file.path}: needs {error.filename}, which can't be read: {error.strerror}. "
            "Keep a model's external weights beside it"
        ) from None

    def build(folder: Path) -> None:
        compiler.compile(recipe, BuildSite(folder, cache.root, make_room))
        built.append(folder)

    folder = cache.folder(key, build)
    description = Description.read(folder)
    if file.is_prebuilt:
        assert description is not None
        described = replace(recipe, file=replace(file, signature=description.signature))
        recipe = apply_config(described, description)
    return CompiledModel(recipe, folder, description, was_cached=not built)


def check_file_type(capabilities: Capabilities, path: Path) -> None:
    if path.suffix.lower() not in capabilities.file_suffixes:
        raise UnsupportedModelError(
            f"{path}: the {capabilities.name} backend can't load this kind of file. Serve the "
            f"model as {' or '.join(sorted(capabilities.file_suffixes))}, or choose another "
            "--backend"
        )


def _check_support(capabilities: Capabilities, recipe: Recipe) -> None:
    path, config = recipe.file.path, recipe.config
    if config.device not in (None, capabilities.device_kind):
        raise UnsupportedModelError(
            f"{path}: its config says `device: {config.device}`, and a server has one device. "
            f"Serve it from a server with --device {config.device}"
        )
    if capabilities.device_kind == "cpu" and (keys := config.gpu_keys):
        logger.info("%s: these don't apply on the CPU: %s", path, ", ".join(keys))
    lacks = f"{path}: the {capabilities.name} backend lacks"
    for spec in (*recipe.signature.inputs, *recipe.signature.outputs):
        if spec.datatype not in capabilities.datatypes:
            raise UnsupportedModelError(
                f"{lacks} {spec.datatype}, which '{spec.name}' holds. Cast it inside the model"
            )
    for profile in recipe.profiles:
        if profile.strategy not in capabilities.strategies:
            raise UnsupportedModelError(
                f"{lacks} the strategy {profile.strategy}, which profile '{profile.name}' asks for"
            )
