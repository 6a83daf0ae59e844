"""From a model's source and config to a compiled model. It needs no device."""

from dataclasses import replace

from trtserve.backends.contract import Compiler, MakeRoom, ModelFile, Recipe
from trtserve.backends.description import Description
from trtserve.config.files import to_yaml
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, NeedsRangesError
from trtserve.repository.hub import HubFile
from trtserve.repository.sources import ModelSource
from trtserve.runtime.bounds import bound_profiles, suggest_profiles
from trtserve.runtime.cache import BuildCache
from trtserve.runtime.compile import CompiledModel, check_file_type, compile_model
from trtserve.runtime.ranges import adopt_profiles, name_axes, resolve_profiles
from trtserve.tensors import Signature


def compile_source(
    source: ModelSource,
    config: ServerConfig,
    compiler: Compiler,
    cache: BuildCache,
    make_room: MakeRoom,
) -> CompiledModel:
    file = _inspect(source, compiler)
    if isinstance(source.location, HubFile):
        for name in file.external_files:
            source.location.beside(name).fetch()

    def apply_config(recipe: Recipe, prebuilt: Description | None) -> Recipe:
        try:
            signature = name_axes(recipe.signature, source.config)
            if prebuilt:
                profiles = adopt_profiles(prebuilt.ranges, source.config, config.strategy)
            else:
                profiles = resolve_profiles(signature, source.config, config.strategy)
        except ConfigError as error:
            raise error.within(source.config_origin) from None
        if compiler.capabilities.needs_ranges:
            profiles = bound_profiles(signature, profiles, config.device.batch_size)
        return Recipe(replace(recipe.file, signature=signature), source.config, profiles)

    try:
        return compile_model(compiler, cache, Recipe(file, source.config), apply_config, make_room)
    except NeedsRangesError as error:
        raise _with_advice(error, source, file.signature, config) from None


def read_signature(source: ModelSource, compiler: Compiler) -> Signature | None:
    """Without compiling. None for a prebuilt plan, which tells it only when it is read whole."""
    file = _inspect(source, compiler)
    return None if file.is_prebuilt else name_axes(file.signature, source.config)


def _with_advice(
    error: NeedsRangesError, source: ModelSource, signature: Signature, config: ServerConfig
) -> NeedsRangesError:
    signature = name_axes(signature, source.config)
    profiles = resolve_profiles(signature, source.config, config.strategy)
    settings: dict[str, object] = {
        "profiles": suggest_profiles(
            signature, source.config, profiles, config.device.batch_size, error.shape_tensors
        )
    }
    where = source.config_path
    if where is None:
        settings = {"models": {source.name: settings}}
    return NeedsRangesError(
        f"{source.location}: {error}. Use --device cpu, or put this in "
        f"{where or 'a file that you give as --config FILE'}, with your own numbers. A range is "
        f"[min, opt, max]:\n\n{to_yaml(settings)}"
    )


def _inspect(source: ModelSource, compiler: Compiler) -> ModelFile:
    location = source.location
    path = location.fetch() if isinstance(location, HubFile) else location
    check_file_type(compiler.capabilities, path)
    return compiler.inspect(path)
