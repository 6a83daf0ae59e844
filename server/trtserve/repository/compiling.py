"""From a model's source and config to a compiled model. It needs no device."""

from collections.abc import Collection

from trtserve.backends.contract import Compiler, ModelFile, Recipe
from trtserve.backends.hashed_files import again_if_changed
from trtserve.compiler.compile import CompiledModel, Runtime, check_file_type
from trtserve.compiler.resolve.bounds import suggest_profiles, with_ranks
from trtserve.compiler.resolve.config import as_served, for_device, open_max_rows
from trtserve.config.files import to_yaml
from trtserve.config.server import ServerConfig
from trtserve.errors import NeedsRangesError
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.images.processor import with_preprocessing
from trtserve.repository.text.settings import with_text_files


def compile_source(
    source: ModelSource, runtime: Runtime, rejected: Collection[str] = ()
) -> CompiledModel:
    """Compiles the source as it is at one moment, or finds that in the cache."""
    return again_if_changed(lambda: _compile(source, runtime, rejected))


def _compile(source: ModelSource, runtime: Runtime, rejected: Collection[str]) -> CompiledModel:
    file = _inspect(source, runtime.compiler)
    source = with_preprocessing(source)
    if isinstance(source.location, HubFile):
        for name in file.external_files:
            source.location.beside(name).fetch()
    try:
        with source.locating_faults():
            return runtime.compile_model(file, with_text_files(source), rejected)
    except NeedsRangesError as error:
        raise _with_advice(error, source, file, runtime) from None


def read_recipe(source: ModelSource, compiler: Compiler, config: ServerConfig) -> Recipe | None:
    """Without compiling. None for a prebuilt plan, which tells it only when it is read whole."""
    file = again_if_changed(lambda: _inspect(source, compiler))
    source = with_preprocessing(source)
    with source.locating_faults():
        if file.is_prebuilt:
            return None
        own = for_device(compiler.capabilities, file, with_text_files(source))
        return as_served(file, own, config)


def _with_advice(
    error: NeedsRangesError, source: ModelSource, file: ModelFile, runtime: Runtime
) -> NeedsRangesError:
    own = for_device(runtime.compiler.capabilities, file, source.config)
    served = with_ranks(as_served(file, own, runtime.server))
    rows = open_max_rows(own, runtime.server)
    settings: dict[str, object] = {"profiles": suggest_profiles(served, rows, error.shape_tensors)}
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
    suffix = source.suffix_of(path)
    check_file_type(compiler.capabilities, path, suffix)
    return compiler.inspect(path, suffix)
