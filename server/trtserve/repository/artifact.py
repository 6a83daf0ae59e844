"""Compiles a model's source, with no device, and keeps all that loading it needs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from weakref import ref

from trtserve import cancellation
from trtserve.backends.contract import Compiler, ModelFile, Recipe
from trtserve.backends.hashed_files import Stamps, again_if_changed, stamps
from trtserve.compiler.cache.store import key_of
from trtserve.compiler.compile import CompiledModel, Runtime, check_file_type
from trtserve.compiler.export.cached import Export
from trtserve.compiler.precision.accuracy import Check
from trtserve.compiler.resolve.bounds import suggest_profiles, with_ranks
from trtserve.compiler.resolve.config import as_served, for_device, open_max_rows
from trtserve.compiler.samples import read_samples
from trtserve.config.files import to_yaml
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import NeedsRangesError, TrtserveError
from trtserve.profiler.engine import FirstRunCheck
from trtserve.profiler.measured import Measured
from trtserve.repository.classes import with_classes
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.images.processor import with_preprocessing
from trtserve.repository.pretrained.exporting import export_of, fitted_to_graph
from trtserve.repository.text.files import tokenizer_paths
from trtserve.repository.text.model import TextModel
from trtserve.repository.text.settings import settle_text, with_text_files
from trtserve.spec.tensors import Sample
from trtserve.tuner.automatic import (
    AutoModel,
    Site,
    compile_automatic,
    first_ranges,
    is_automatic,
)
from trtserve.tuner.prober import Prober
from trtserve.tuner.room import Room


@dataclass(eq=False)
class Artifact:
    """A compiled model with its measurements, so that loading it again reads none of its files."""

    source: ModelSource
    compiled: CompiledModel
    source_stamps: Stamps
    first_run: FirstRunCheck
    measured_path: Path
    measured: Measured | None
    has_been_loaded: bool = False
    has_stopped_running: bool = False  # once, so no later load may skip its runs
    overhead_bytes: int = 0  # at its last load. It depends on the process, so it isn't stored.
    text: ref[TextModel] | None = None  # it lives while it is loaded, or a call holds it

    @cached_property
    def revision(self) -> int:
        """A number that is equal for artifacts of the same files, config and profiles."""
        learned = self.compiled.learned.profiles if isinstance(self.compiled, AutoModel) else ()
        return hash((self.lineage, repr(learned)))

    @cached_property
    def lineage(self) -> int:
        """The same, whatever profiles have been learned, since they change no answer."""
        source = self.source
        return hash((source.version, repr(source.config), frozenset(self.source_stamps.items())))

    @property
    def check(self) -> Check | None:
        """Its accuracy check, with the device's own deviation once that has been measured."""
        check = self.compiled.check
        return (
            replace(check, deviation=self.measured.deviation) if check and self.measured else check
        )

    @cached_property
    def smallest_sample(self) -> Sample | None:
        """Its smallest sample. An evicted model comes back without reading that file again."""
        samples = read_samples(self.compiled.recipe)
        return min(samples, key=lambda each: each.size_bytes, default=None)

    def is_loadable(self) -> bool:
        """Says whether its compiled files have their content, even if written again."""
        return self.compiled.files.are_intact()

    def can_come_back(self) -> bool:
        """Says whether it can be loaded as it was, which a changed tokenizer rules out."""
        if self.measured is None:  # its checks will read the source's files
            return self.is_current()
        return self.is_loadable() and (
            bool(self.text and self.text())
            or stamps(tokenizer_paths(self.source)).items() <= self.source_stamps.items()
        )

    def is_current(self) -> bool:
        return self.is_loadable() and stamps(self.source_stamps) == self.source_stamps


def compile_source(
    source: ModelSource,
    runtime: Runtime,
    rejected: Collection[str] = (),
    site: Site | None = None,
) -> CompiledModel:
    """Compiles the source as it is at one moment, or finds that in the cache.

    The `site` matters only if its profiles are `auto`. By default it has the device to itself.
    """
    own_site = site or Site(lambda: Room(runtime.budget_bytes))
    return again_if_changed(lambda: _compile(source, runtime, rejected, own_site))


def open_prober(source: ModelSource, runtime: Runtime) -> Prober | None:
    """Prepares to run a model on the CPU, as its config has it. None for a plan."""
    file, source, _ = _fetch(source, runtime)
    with source.locating_faults():
        if file.is_prebuilt:
            return None
        return Prober(runtime.exact_recipe(file, with_text_files(source)))


def longest_text(source: ModelSource) -> int | None:
    with source.locating_faults():
        return settle_text(source).max_length.value if source.config.text else None


def _compile(
    source: ModelSource, runtime: Runtime, rejected: Collection[str], site: Site
) -> CompiledModel:
    def build(file: ModelFile, config: ModelConfig) -> CompiledModel:
        cancellation.begin_step("compiling it")
        return replace(runtime.compile_model(file, config, rejected), export=export)

    file, source, export = _fetch(source, runtime)
    try:
        with source.locating_faults():
            if not is_automatic(file, config := with_text_files(source), runtime):
                return _with_safe_lengths(build(file, config), runtime)
            length = longest_text(source)
            return compile_automatic(source.name, file, config, length, runtime, build, site)
    except NeedsRangesError as error:
        raise _with_advice(error, source, file, runtime) from None


def _with_safe_lengths(model: CompiledModel, runtime: Runtime) -> CompiledModel:
    """Tries written profiles on the CPU, once, if they could outgrow a table with no error."""
    recipe, file = model.recipe, model.recipe.file
    if runtime.compiler.capabilities.checks_values or "Gather" not in file.operators:
        return model
    specs = recipe.signature.required_inputs
    takes_ids = any(x.datatype in ("INT32", "INT64") and -1 in x.wire_shape[1:] for x in specs)
    if not takes_ids:
        return model
    # An empty entry records that they have passed.
    key = key_of([], f"lengths {model.entry.key}")
    passed = runtime.cache.entry(key, lambda _: Prober(recipe).require_indexes_in_range())
    return replace(model, other_entries=(*model.other_entries, passed))


def _fetch(source: ModelSource, runtime: Runtime) -> tuple[ModelFile, ModelSource, Export | None]:
    """Gets a model's files onto this machine. Returns the source with what they add to it."""
    cancellation.begin_step("downloading or reading it")
    source = with_preprocessing(source)
    export = export_of(source, runtime)
    if export and export.graph:
        file = export.entry.inspect(export.graph, runtime.compiler)
    else:
        file = _inspect(source, runtime.compiler)
        if isinstance(source.location, HubFile):
            for name in file.external_files:
                source.location.beside(name).fetch()
    return file, with_classes(fitted_to_graph(source, file), export), export


def read_recipe(source: ModelSource, compiler: Compiler, config: ServerConfig) -> Recipe | None:
    """Reads a model's recipe without compiling it. A plan or an export has none until then."""
    if source.is_exported:
        return None
    file = again_if_changed(lambda: _inspect(source, compiler))
    source = with_classes(fitted_to_graph(with_preprocessing(source), file), None)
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
    probed = None
    with suppress(TrtserveError):
        probed = first_ranges(file, with_text_files(source), runtime)
    profiles = suggest_profiles(served, rows, error.shape_tensors, probed)
    settings: dict[str, object] = {"profiles": profiles}
    numbers = "It ran at these ranges' ends on the CPU" if probed else "The numbers are examples"
    if probed and error.shape_tensors:
        numbers = "The numbers under `values` are examples"
    where = source.config_path
    if where is None:
        settings = {"models": {source.name: settings}}
    return NeedsRangesError(
        f"{source.location}: {error}. Use --device cpu, or put this in "
        f"{where or 'a file that you give as --config FILE'}. {numbers}. A range is "
        f"[min, opt, max]:\n\n{to_yaml(settings)}"
    )


def _inspect(source: ModelSource, compiler: Compiler) -> ModelFile:
    location = source.location
    path = location.fetch() if isinstance(location, HubFile) else location
    suffix = source.suffix_of(path)
    check_file_type(compiler.capabilities, path, suffix)
    return compiler.inspect(path, suffix)
