"""`Runtime.compile_model`: the one way from a model file and its config to something loadable.

    source -> edits -> weight materializer, and its check -> the backend's build -> memory plan

Whatever can be refused quickly is refused before the first slow step. The source is hashed once,
and each step works on a copy that has those digests, so a file may be replaced at any moment.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from trtserve.backends.contract import (
    BuildSite,
    Capabilities,
    Compiler,
    Description,
    Engine,
    MakeRoom,
    ModelFile,
    Recipe,
)
from trtserve.backends.hashed_files import FileChangedError, HashedFiles, Stamps, stamps
from trtserve.backends.onnx.file import store_graph
from trtserve.compiler.cache.store import BuildCache, CacheEntry, Staging, key_of
from trtserve.compiler.derived import Derivation, room_for
from trtserve.compiler.export.cached import Export
from trtserve.compiler.precision.accuracy import Check, Deviation
from trtserve.compiler.precision.materializers import MATERIALIZERS
from trtserve.compiler.resolve.bounds import bound_profiles, with_ranks
from trtserve.compiler.resolve.config import (
    as_served,
    for_device,
    open_max_rows,
    require_options,
    with_defaults,
)
from trtserve.compiler.samples import check_warmup, read_samples
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.spec.tensors import Sample

logger = logging.getLogger(__name__)

# `adaptive` gives up no accuracy for less.
_WORTHWHILE_SAVING = 0.05
_GRAPH_NAME = "graph.zlib"


class MemoryPlan(NamedTuple):
    """The memory that a model needs, as far as that is known before a load measures it."""

    weights_bytes: int  # an estimate
    activation_bytes: tuple[int | None, ...]  # for each profile, one run at its largest shapes


@dataclass(frozen=True)
class CompiledModel:
    recipe: Recipe  # its file is the one that was built, which may be derived from the source
    entry: CacheEntry
    description: Description | None  # where the backend can tell it without loading the model
    was_cached: bool = False
    source_stamps: Stamps = field(default_factory=dict)  # of the user's files, as they were read
    precision: str = "native"
    check: Check | None = None  # which its answers must pass on the device too
    other_entries: tuple[CacheEntry, ...] = ()  # held, since compiling it again would need them
    export: Export | None = None  # of a pretrained model: its graph, its tokenizer, or both
    sample_digests: tuple[bytes, ...] = ()
    # What its trials read: the samples, and the cases of its check.
    trial_files: HashedFiles = field(default_factory=lambda: HashedFiles({}, {}))

    @property
    def folder(self) -> Path:
        return self.entry.folder

    @property
    def files(self) -> HashedFiles:
        """The files that loading it reads."""
        file = self.recipe.file
        return file.hashed if file.is_prebuilt and file.hashed else self.entry.files

    @property
    def size_bytes(self) -> int:
        return self.files.size_bytes

    def load_unchanged(self, load: Callable[[], Engine]) -> Engine:
        """Calls `load`, and raises FileChangedError unless its files stayed as they were made."""
        with ExitStack() as undo:
            with self.files.reading():
                engine = load()
                undo.callback(engine.close)
            undo.pop_all()
        return engine

    @property
    def memory_plan(self) -> MemoryPlan:
        if (known := self.description) is None:
            return MemoryPlan(self.size_bytes, (None,) * len(self.recipe.profiles))
        return MemoryPlan(known.weights_bytes or self.size_bytes, known.activation_bytes)


class _Candidate(NamedTuple):
    precision: str
    file: ModelFile
    deviation: Deviation | None


@dataclass(frozen=True)
class Runtime:
    """Compiles models for one backend, through the build cache."""

    compiler: Compiler
    cache: BuildCache
    server: ServerConfig
    make_room: MakeRoom
    budget_bytes: int | None = None  # of the device that will serve, if that is known

    def compile_model(
        self, file: ModelFile, config: ModelConfig, rejected: Collection[str] = ()
    ) -> CompiledModel:
        """Compiles a model, or finds it in the cache.

        Raises FileChangedError if it must start again. `rejected` has the precisions that
        `adaptive` has seen fail on the device.
        """
        require_options(self.compiler.capabilities, file, config, self.server)
        config = for_device(self.compiler.capabilities, file, config)
        build_count = self.cache.build_count
        data_stamps = stamps([*config.data_paths, *config.plugins])
        file = self.hashed(file)
        with _needing_files(file):
            if file.is_prebuilt:
                compiled = self._read_plan(file, config)
            else:
                compiled = self._build_source(file, config, rejected)
        assert file.hashed is not None
        recipe = replace(compiled.recipe, max_output_bytes=self.server.max_response_bytes)
        return replace(
            compiled,
            recipe=recipe,
            source_stamps=data_stamps | file.hashed.stamps,
            was_cached=build_count == self.cache.build_count,
        )

    def hashed(self, file: ModelFile) -> ModelFile:
        with _needing_files(file):
            return file if file.hashed else file.with_digests()

    def exact_recipe(self, file: ModelFile, config: ModelConfig) -> Recipe:
        """Returns an ONNX model's recipe, with a file that has its edits and its own precision."""
        file = self.hashed(file)
        recipe = as_served(file, for_device(self.compiler.capabilities, file, config), self.server)
        no_samples = HashedFiles({}, {})
        derivation = Derivation(
            file, recipe, [], no_samples, self.compiler, self.cache, self.make_room
        )
        with _needing_files(file):
            return replace(recipe, file=derivation.exact)

    def _read_plan(self, file: ModelFile, config: ModelConfig) -> CompiledModel:
        """Reads a prebuilt plan, and then resolves its config, since it brings its own profiles."""
        compiled = self._build(Recipe(file, with_defaults(file, config, self.server)))
        recipe = as_served(file, config, self.server, compiled.description)
        _, samples_file = _hashed_samples(recipe)
        check_warmup(recipe)
        digests = tuple(samples_file.digests.values())
        return replace(compiled, recipe=recipe, sample_digests=digests, trial_files=samples_file)

    def _build_source(
        self, file: ModelFile, config: ModelConfig, rejected: Collection[str]
    ) -> CompiledModel:
        capabilities, recipe = self.compiler.capabilities, as_served(file, config, self.server)
        _require_datatypes(capabilities, recipe)
        if capabilities.needs_ranges:
            recipe, rows = with_ranks(recipe), open_max_rows(config, self.server)
            recipe = replace(recipe, profiles=bound_profiles(recipe, rows))
        config, (samples, samples_file) = recipe.config, _hashed_samples(recipe)
        check_warmup(recipe)
        materializer = MATERIALIZERS.get(config.precision or "")
        needs_samples = materializer.needs_samples if materializer else config.precision != "native"
        if needs_samples and not samples:
            text = (
                f"{config.precision} is calibrated and checked on real inputs. Name a file of them "
                "with `samples`, or use fp16 or mixed"
            )
            raise ConfigError.at((("precision",), text))

        derivation = Derivation(
            file, recipe, samples, samples_file, self.compiler, self.cache, self.make_room
        )
        if config.precision == "adaptive":
            chosen = self._smallest(derivation, recipe, rejected)
        elif materializer:
            converted, deviation = derivation.converted(materializer)
            cases = derivation.cases.folder
            Check(cases, len(samples), deviation).require(materializer.name, config)
            assert converted is not None
            chosen = _Candidate(materializer.name, converted, deviation)
        else:
            chosen = _Candidate("native", derivation.exact, None)
        check, trial_files = None, samples_file
        if chosen.deviation or (config.options.graph_opt_level or 0) < 0:
            check = Check(derivation.cases.folder, len(samples), chosen.deviation)
            trial_files |= derivation.cases.files
        compiled = self._build(replace(recipe, file=chosen.file))
        return replace(
            compiled,
            precision=chosen.precision,
            check=check,
            other_entries=tuple(derivation.entries),
            sample_digests=tuple(samples_file.digests.values()),
            trial_files=trial_files,
        )

    def _smallest(
        self, derivation: Derivation, recipe: Recipe, rejected: Collection[str]
    ) -> _Candidate:
        """Chooses the smallest precision that is within the tolerance, for `adaptive`.

        It compares what is compiled, where that is quick: a CPU widens FP16 weights as it loads
        them.
        """

        def size_bytes(file: ModelFile) -> int:
            if self.compiler.capabilities.compiles_quickly:
                compiled = self._build(replace(recipe, file=file))
                derivation.entries.append(compiled.entry)
                return compiled.size_bytes
            return file.size_bytes

        best = _Candidate("native", derivation.exact, None)
        most_bytes, notes = size_bytes(best.file) * (1 - _WORTHWHILE_SAVING), []
        for name, materializer in MATERIALIZERS.items():
            if name in rejected or (
                name == "mixed" and not self.server.device.enable_mixed_precision
            ):
                continue
            file, deviation = derivation.converted(materializer)
            if file is None or not deviation.is_within(recipe.config.tolerance):
                notes.append(f"not {name}: {deviation.detail}")
            elif (own_bytes := size_bytes(file)) < most_bytes:
                best, most_bytes = _Candidate(name, file, deviation), own_bytes
            else:
                notes.append(f"not {name}: it is no smaller")
        logger.info(
            "%s: adaptive precision chose %s", recipe.file.path, "; ".join([best.precision, *notes])
        )
        return best

    def _build(self, recipe: Recipe) -> CompiledModel:
        file, build_key = recipe.file, self.compiler.build_key(recipe)

        def build(staging: Staging) -> None:
            if staging.unverified and self.compiler.capabilities.compiles_quickly:
                # One that is too large to load is refused now.
                with self.make_room(staging.unverified.files.size_bytes, False):
                    logger.info("checking the cache's entry for %s against it", file.path)
            own = file  # a plan is read whole, and checked against its digest then
            if not file.is_prebuilt:
                own = file.copied_to(staging.scratch)
                store_graph(own, staging.folder.with_name(_GRAPH_NAME))
            make_room = room_for(staging, self.compiler, self.make_room)
            site = BuildSite(staging.folder, self.cache.root, make_room)
            self.compiler.compile(replace(recipe, file=own), site)
            if self.compiler.build_key(recipe) != build_key:  # it covers the plugins' content
                raise FileChangedError.of(recipe.config.plugins[0])

        # Where a build is quick, or only reads a plan, doing it again is the surer test.
        is_slow = not (self.compiler.capabilities.compiles_quickly or file.is_prebuilt)
        dated_by = [*file.paths, *recipe.config.plugins] if is_slow else []
        entry = self.cache.entry(key_of(file.digests, build_key), build, dated_by)
        with entry.files.reading():
            description = Description.read(entry.folder)
        file = replace(file, stored_graph=entry.folder.with_name(_GRAPH_NAME))
        return CompiledModel(replace(recipe, file=file), entry, description)


@contextmanager
def _needing_files(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"{file.path}: needs {error.filename}, which can't be read: {error.strerror}. "
            "Keep a model's external weights beside it"
        ) from None


def _hashed_samples(recipe: Recipe) -> tuple[list[Sample], HashedFiles]:
    before = stamps(filter(None, [recipe.config.samples]))
    samples = read_samples(recipe, warns=True)
    return samples, HashedFiles.of(before, before)


def check_file_type(capabilities: Capabilities, path: Path, suffix: str) -> None:
    if suffix not in capabilities.file_suffixes:
        raise UnsupportedModelError(
            f"{path}: the {capabilities.name} backend can't load this kind of file. Serve the "
            f"model as {' or '.join(sorted(capabilities.file_suffixes))}, or choose another "
            "--backend"
        )


def _require_datatypes(capabilities: Capabilities, recipe: Recipe) -> None:
    for spec in (*recipe.signature.inputs, *recipe.signature.outputs):
        if spec.datatype not in capabilities.datatypes:
            raise UnsupportedModelError(
                f"{recipe.file.path}: the {capabilities.name} backend lacks {spec.datatype}, which "
                f"'{spec.name}' holds. Cast it inside the model"
            )
