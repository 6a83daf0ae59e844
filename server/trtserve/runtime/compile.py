"""`Runtime.compile_model`: the one way from a model file and its config to something loadable.

    source -> edits -> weight materializer, and its check -> the backend's build -> memory plan

Whatever can be refused quickly is refused before the first slow step.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trtserve.backends.contract import (
    BuildSite,
    Capabilities,
    Compiler,
    MakeRoom,
    ModelFile,
    Recipe,
)
from trtserve.backends.description import Description
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.runtime.accuracy import Check, Deviation
from trtserve.runtime.bounds import bound_profiles, with_ranks
from trtserve.runtime.cache import BuildCache, content_key
from trtserve.runtime.derived import Derivation
from trtserve.runtime.materializers import MATERIALIZERS
from trtserve.runtime.samples import read_samples
from trtserve.runtime.settling import (
    as_served,
    for_device,
    open_max_rows,
    require_options,
    with_defaults,
)
from trtserve.runtime.warmup_requests import check_warmup

logger = logging.getLogger(__name__)

# `adaptive` gives up no accuracy for less.
_WORTHWHILE_SAVING = 0.05


class MemoryPlan(NamedTuple):
    """What can be told without loading it. A load measures the rest."""

    weights_bytes: int  # an estimate
    activation_bytes: tuple[int | None, ...]  # for each profile, one run at its largest shapes


@dataclass(frozen=True)
class CompiledModel:
    recipe: Recipe  # its file is the one that was built, which may be derived from the source
    folder: Path
    description: Description | None  # where the backend can tell it without loading the model
    was_cached: bool = False
    source_paths: tuple[Path, ...] = ()  # the user's files that it was made from
    precision: str = "native"
    check: Check | None = None  # which its answers must pass on the device too

    @property
    def paths(self) -> list[Path]:
        """The files that loading it reads."""
        return self.recipe.file.paths if self.recipe.file.is_prebuilt else [*self.folder.iterdir()]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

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
    """A backend's compiler, with its catalog and its operators; the materializers; the cache."""

    compiler: Compiler
    cache: BuildCache
    server: ServerConfig
    make_room: MakeRoom

    def compile_model(
        self, file: ModelFile, config: ModelConfig, rejected: Collection[str] = ()
    ) -> CompiledModel:
        """`rejected` has the precisions that `adaptive` has seen fail on the device."""
        require_options(self.compiler.capabilities, file, config, self.server)
        config = for_device(self.compiler.capabilities, file, config)
        build_count = self.cache.build_count
        try:
            if file.is_prebuilt:
                compiled = self._read_plan(file, config)
            else:
                compiled = self._build_source(file, config, rejected)
        except OSError as error:
            raise ConfigError(
                f"{file.path}: needs {error.filename}, which can't be read: {error.strerror}. "
                "Keep a model's external weights beside it"
            ) from None
        paths = (*file.paths, *config.data_paths)
        recipe = replace(compiled.recipe, max_output_bytes=self.server.max_response_bytes)
        return replace(
            compiled,
            recipe=recipe,
            source_paths=paths,
            was_cached=build_count == self.cache.build_count,
        )

    def _read_plan(self, file: ModelFile, config: ModelConfig) -> CompiledModel:
        """A plan must be read first, since it brings its signature and its profiles."""
        compiled = self._build(Recipe(file, with_defaults(file, config, self.server)))
        recipe = as_served(file, config, self.server, compiled.description)
        read_samples(recipe, warns=True)
        check_warmup(recipe)
        return replace(compiled, recipe=recipe)

    def _build_source(
        self, file: ModelFile, config: ModelConfig, rejected: Collection[str]
    ) -> CompiledModel:
        capabilities, recipe = self.compiler.capabilities, as_served(file, config, self.server)
        _require_datatypes(capabilities, recipe)
        if capabilities.needs_ranges:
            recipe, rows = with_ranks(recipe), open_max_rows(config, self.server)
            recipe = replace(recipe, profiles=bound_profiles(recipe, rows))
        config, samples = recipe.config, read_samples(recipe, warns=True)
        check_warmup(recipe)
        materializer = MATERIALIZERS.get(config.precision or "")
        needs_samples = materializer.needs_samples if materializer else config.precision != "native"
        if needs_samples and not samples:
            text = (
                f"{config.precision} is calibrated and checked on real inputs. Name a file of them "
                "with `samples`, or use fp16 or mixed"
            )
            raise ConfigError.at((("precision",), text))

        derivation = Derivation(file, recipe, samples, self.compiler, self.cache, self.make_room)
        if config.precision == "adaptive":
            chosen = self._smallest(derivation, recipe, rejected)
        elif materializer:
            converted, deviation = derivation.converted(materializer)
            Check(derivation.cases, len(samples), deviation).require(materializer.name, config)
            assert converted is not None
            chosen = _Candidate(materializer.name, converted, deviation)
        else:
            chosen = _Candidate("native", derivation.exact, None)
        check = None
        if chosen.deviation or (config.options.graph_opt_level or 0) < 0:
            check = Check(derivation.cases, len(samples), chosen.deviation)
        compiled = self._build(replace(recipe, file=chosen.file))
        return replace(compiled, precision=chosen.precision, check=check)

    def _smallest(
        self, derivation: Derivation, recipe: Recipe, rejected: Collection[str]
    ) -> _Candidate:
        """By what is compiled, where that is quick: a CPU widens FP16 weights as it loads them."""

        def size_bytes(file: ModelFile) -> int:
            if self.compiler.capabilities.compiles_quickly:
                return self._build(replace(recipe, file=file)).size_bytes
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
        def build(folder: Path) -> None:
            self.compiler.compile(recipe, BuildSite(folder, self.cache.root, self.make_room))

        key = content_key(recipe.file.paths, self.compiler.build_key(recipe))
        folder = self.cache.folder(key, build)
        return CompiledModel(recipe, folder, Description.read(folder))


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
