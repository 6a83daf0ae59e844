"""Takes one model from its source to serving: compile, load, measure, admit, create contexts."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from trtserve.backends.contract import Recipe
from trtserve.backends.hashed_files import FileChangedError, stamps
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import Runtime
from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.resolve.io_mapping import label_faults
from trtserve.compiler.samples import read_samples
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, DeviceFullError, OutOfMemoryError
from trtserve.executor.executor import Device
from trtserve.executor.instance import Model
from trtserve.executor.pressure import MAX_TRIES
from trtserve.memory.budget import Span
from trtserve.memory.pool import pool_refusal
from trtserve.profiler.engine import FirstRunCheck, LoadedEngine, load_engine
from trtserve.profiler.measured import Measured, measured_path, read_measured, write_measured
from trtserve.profiler.profile_run import measure, run_warmup, warm_up, with_timings
from trtserve.profiler.trials import TrialRunner
from trtserve.repository.admission import Room
from trtserve.repository.compiling import compile_source
from trtserve.repository.discovery.sources import ModelSource, checksum_paths, verify_checksums
from trtserve.repository.images.processor import preprocessing_paths
from trtserve.repository.overhead import OverheadGauge
from trtserve.repository.prepared import Prepared
from trtserve.repository.text.files import tokenizer_paths
from trtserve.scheduler.footprint import Footprint, work_out_footprint
from trtserve.scheduler.stats import ModelStats
from trtserve.units import format_size

logger = logging.getLogger(__name__)

# A build can take minutes, and the models that have loaded must have room to run meanwhile.
_BUILD_SHARE_OF_FREE = 0.75
_MAX_CONTEXTS = 1024  # each is made at load, while other models' loads wait

P = ParamSpec("P")
T = TypeVar("T")


def _again_if_device_is_full(
    step: Callable[Concatenate["Loader", P], T],
) -> Callable[Concatenate["Loader", P], T]:
    """Repeats a step in a budget that has shrunk to what the device has, so that it evicts."""

    def repeated(loader: "Loader", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        for earlier_tries in range(MAX_TRIES):
            try:
                return step(loader, *arguments, **keywords)
            except DeviceFullError as error:
                cause = str(error)
            logger.warning("%s. Making room, to try again", cause)
            loader.device.note_full(earlier_tries)
        loader.device.pressure.give_up()
        raise OutOfMemoryError(cause)

    return repeated


class Loader:
    """Used inside `Device.loading`. If a call raises, nothing of it stays held."""

    def __init__(self, config: ServerConfig, device: Device, cache: BuildCache, room: Room) -> None:
        self._config = config
        self.device = device
        self._ledger = device.budget.ledger
        self._cache = cache
        self._room = room

    @_again_if_device_is_full
    def prepare(self, source: ModelSource) -> Prepared:
        """What `adaptive` chooses on the CPU may fail on the device, so that is tried here."""
        logger.info("reading model '%s' from %s", source.name, source.location)
        rejected: list[str] = []
        while True:
            prepared = self._compile(source, rejected)
            config, precision = prepared.compiled.recipe.config, prepared.compiled.precision
            if config.precision != "adaptive" or precision == "native":
                return prepared
            deviation = self._measured(prepared).deviation
            assert deviation is not None
            if deviation.is_within(config.tolerance):
                return prepared
            logger.info(
                "model '%s': not %s after all: on %s, %s",
                source.name,
                precision,
                self.device.info.id,
                deviation.detail,
            )
            rejected.append(precision)

    @_again_if_device_is_full
    def measure(self, prepared: Prepared) -> Measured:
        """If its sizes aren't known yet, it is loaded for that and let go."""
        measured = self._measured(prepared)
        self._require_accuracy(prepared)
        return measured

    def load_engine(self, prepared: Prepared) -> LoadedEngine:
        return load_engine(
            self.device.backend,
            prepared.compiled,
            prepared.measured,
            prepared.first_run,
            self._ledger,
            self._room.reserve,
        )

    def footprint(self, measured: Measured, recipe: Recipe) -> Footprint:
        stream_count, capabilities = self.device.info.stream_count, self.device.backend.capabilities
        return work_out_footprint(
            measured,
            recipe.profiles,
            recipe.config.contexts or stream_count,
            stream_count,
            switch_holds_both=capabilities.switch_holds_both,
            frees_leases=recipe.config.options.force_dynamic_alloc,
            has_slow_setup=capabilities.has_slow_setup,
        )

    def require_room(self, versions: Sequence[Prepared]) -> None:
        """That they would fit, once all had gone that may. It evicts nothing."""
        footprints = [self.footprint(self.measure(x), x.compiled.recipe) for x in versions]
        size_bytes = sum(each.kept_bytes for each in footprints)
        run_bytes = max(each.run_bytes for each in footprints)
        self._room.find_victims("holding it", size_bytes, Span.KEPT, run_bytes)

    @_again_if_device_is_full
    def load_all(
        self, versions: Sequence[Prepared], stats: Mapping[str, ModelStats], *, warms_up: bool
    ) -> dict[str, Model]:
        models: dict[str, Model] = {}
        with ExitStack() as undo:
            for each in versions:
                version = each.source.version
                models[version] = self._load(each, stats[version], warms_up=warms_up)
                undo.callback(models[version].close)
            self._admit(models.values())
            undo.pop_all()
        for each, model in zip(versions, models.values(), strict=True):
            if each.compiled.recipe.config.options.fake_next_exec:
                self.device.provide(model.footprint.lease_bytes, model.footprint.io_bytes)
        return models

    def _compile(self, source: ModelSource, rejected: Collection[str]) -> Prepared:
        # Taken first: if the file is replaced meanwhile, the next load must see a change.
        early = stamps([source.location] if isinstance(source.location, Path) else [])
        early |= stamps([*tokenizer_paths(source), *preprocessing_paths(source)])
        verified = stamps(checksum_paths(source))
        verify_checksums(source)
        runtime = Runtime(self.device.backend, self._cache, self._config, self._room_to_build)
        compiled = compile_source(source, runtime, rejected)
        for file, stamp in stamps(verified).items():
            if stamp != verified[file]:
                raise FileChangedError.of(file)
        is_checked = compiled.recipe.config.options.var_sanity_check_first_run
        path = measured_path(compiled, self.device.info, self._config.device.batch_size)
        return Prepared(
            source,
            compiled,
            early | verified | compiled.source_stamps,
            FirstRunCheck(source.name, compiled.recipe.signature, is_due=is_checked),
            path,
            read_measured(path),
        )

    def _load(self, prepared: Prepared, stats: ModelStats, *, warms_up: bool) -> Model:
        source, recipe, measured = prepared.source, prepared.compiled.recipe, prepared.measured
        if measured:  # so that nothing is evicted for a model that can't serve
            self._require_accuracy(prepared)
            self._make_room(self.footprint(measured, recipe), with_weights=True)
        gauge = OverheadGauge(self.device)
        loaded = self.load_engine(prepared)
        with ExitStack() as undo:
            undo.callback(loaded.engine.close)
            if measured is None:
                measured = self._measure(prepared, loaded)
                self._require_accuracy(prepared)
            elif warms_up and not recipe.config.options.fake_next_exec:
                with self._trials(loaded) as trials:
                    warm_up(recipe, loaded.needs, read_samples(recipe), trials)
            if measured.timings is None:
                measured = self._measure(prepared, loaded)
            if warms_up or not prepared.has_been_loaded:
                if recipe.config.warmup:
                    with source.locating_faults(), self._trials(loaded) as trials:
                        run_warmup(source.name, recipe, trials)
                _log_findings(prepared, measured)
                prepared.has_been_loaded = True
            footprint = self.footprint(measured, recipe)
            self._make_room(footprint, with_weights=False)
            _require_few_contexts(source)
            model = Model(
                source.name,
                source.version,
                self.device,
                loaded,
                measured,
                footprint,
                open_max_rows(recipe.config, self._config),
                stats,
            )
            undo.pop_all()
            undo.callback(model.close)
            model.create_contexts(self._room.reserve)
            skips_runs = recipe.config.options.fake_next_exec and not prepared.has_stopped_running
            if loaded.has_slow_setup and not skips_runs:
                with self._trials(loaded) as trials:
                    model.run_contexts(trials, prepared.smallest_sample)
            loaded.engine.save_kernels()
            prepared.overhead_bytes = self._charge_overhead(model, gauge)
            undo.pop_all()
        # Otherwise the warm-up would top the marks out before the first request.
        self._ledger.restart_marks([model.account, *model.profile_accounts])
        return model

    def _trials(self, loaded: LoadedEngine) -> AbstractContextManager[TrialRunner]:
        dispatcher = self.device.dispatcher
        return TrialRunner(
            loaded, self._ledger, self._room.reserve, lambda: dispatcher.is_short_of_memory
        )

    def _charge_overhead(self, model: Model, gauge: OverheadGauge) -> int:
        """A model is refused only for what it has surely taken."""
        size_bytes, sure_bytes = gauge.growth()
        if size_bytes and not self._room.could_keep(size_bytes, model.footprint.run_bytes):
            size_bytes = sure_bytes
        if size_bytes:
            purpose = "what it takes outside the allocator"
            with self._room.reserve(model.account, purpose, size_bytes) as reservation:
                model.charge_overhead(reservation, size_bytes)
        return size_bytes

    def _admit(self, models: Collection[Model]) -> None:
        """The last word, on what they really hold."""
        run_bytes = max(model.footprint.run_bytes for model in models)
        due_bytes = sum(
            max(model.footprint.kept_bytes - model.account.kept_committed.now, 0)
            for model in models
        )
        self._room.make("serving it", due_bytes, Span.KEPT, run_bytes)

    def _require_accuracy(self, prepared: Prepared) -> None:
        if check := prepared.check:
            compiled = prepared.compiled
            with prepared.source.locating_faults():
                check.require(compiled.precision, compiled.recipe.config, self.device.info.id)

    def _make_room(self, footprint: Footprint, *, with_weights: bool) -> None:
        if footprint.least_pool_bytes > (limit_bytes := self.device.dispatcher.pool.limit_bytes):
            raise pool_refusal("its largest run", footprint.least_pool_bytes, limit_bytes)
        purpose = f"holding {format_size(footprint.contexts_bytes)} of contexts"
        size_bytes = footprint.contexts_bytes
        if with_weights:
            purpose += f" and {format_size(footprint.weights_bytes)} of weights"
            size_bytes += footprint.weights_bytes
        self._room.make(purpose, size_bytes, Span.KEPT, footprint.run_bytes)

    def _measured(self, prepared: Prepared) -> Measured:
        if prepared.measured:
            return prepared.measured
        loaded = self.load_engine(prepared)
        with closing(loaded.engine):
            return self._measure(prepared, loaded)

    def _measure(self, prepared: Prepared, loaded: LoadedEngine) -> Measured:
        capabilities, config = self.device.backend.capabilities, self._config
        with self._trials(loaded) as trials:
            if prepared.measured:  # its file lacks the timings
                recipe, samples = loaded.recipe, read_samples(loaded.recipe)
                measured = with_timings(prepared.measured, recipe, samples, config, trials)
            else:
                measured = measure(loaded, prepared.compiled, capabilities, config, trials)
        if not trials.was_cut_short:
            write_measured(prepared.measured_path, measured)
        elif self.device.budget.withheld_bytes:  # then its findings are about the neighbour
            raise DeviceFullError("the device has too little memory left to check the model")
        prepared.measured = measured
        return measured

    @contextmanager
    def _room_to_build(self, least_bytes: int, takes_more: bool) -> Iterator[int]:
        wanted_bytes = int(self.device.room_bytes() * _BUILD_SHARE_OF_FREE) if takes_more else 0
        span = Span.LONG_BUILD if takes_more else Span.BUILD
        try:
            reservation = self._room.reserve(
                self._ledger.device, "compiling it", least_bytes, wanted_bytes, span
            )
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. Or compile it first, with `trtserve build`") from None
        with reservation:
            yield reservation.left_bytes


def _require_few_contexts(source: ModelSource) -> None:
    """Refuses a count that the budget doesn't, since a context may hold none of it."""
    if (count := source.config.contexts or 0) > _MAX_CONTEXTS:
        with source.locating_faults():
            raise ConfigError.at((("contexts",), f"got {count}, expected at most {_MAX_CONTEXTS}"))


def _log_findings(prepared: Prepared, measured: Measured) -> None:
    name = prepared.source.name
    for warning in (*measured.warnings, *(x for _, x in label_faults(prepared.compiled.recipe))):
        logger.warning("model '%s': %s", name, warning)
    padding, is_declared = measured.padding, prepared.compiled.recipe.config.batching.pad
    if padding and not (padding.enabled or is_declared):
        logger.info("model '%s': only texts of one length share a run: %s", name, padding.reason)
    if (check := prepared.check) and check.deviation:
        logger.log(
            logging.INFO if check.sample_count else logging.WARNING,
            "model '%s': in %s precision, checked on %s, %s",
            name,
            prepared.compiled.precision,
            check.inputs,
            check.deviation.detail,
        )
