"""Takes one model onto one device: it compiles, loads, measures, admits, and creates contexts."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from trtserve import cancellation
from trtserve.backends.contract import Recipe
from trtserve.backends.hashed_files import FileChangedError, stamps
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import CompiledModel, Runtime
from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.resolve.io_mapping import label_faults
from trtserve.compiler.samples import read_samples
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, DeviceFullError, OutOfMemoryError
from trtserve.executor.instance import ModelInstance
from trtserve.executor.limits import MAX_TRIES
from trtserve.executor.stats import ModelStats
from trtserve.memory.budget import Block, Span
from trtserve.memory.ledger import Account, Kind
from trtserve.memory.pool import pool_refusal
from trtserve.profiler.engine import FirstRunCheck, LoadedEngine, load_engine
from trtserve.profiler.measured import Measured, measured_path, read_measured, write_measured
from trtserve.profiler.profile_run import measure, run_warmup, warm_up, with_timings
from trtserve.profiler.trials import TrialRunner
from trtserve.repository.admission import PATIENCE_AT_START_S, Claim
from trtserve.repository.artifact import Artifact, compile_source
from trtserve.repository.discovery.sources import ModelSource, checksum_paths, verify_checksums
from trtserve.repository.images.processor import preprocessing_paths
from trtserve.repository.overhead import OverheadGauge, taking_turns
from trtserve.repository.rooms import room_on
from trtserve.repository.text.files import tokenizer_paths
from trtserve.scheduler.footprint import Footprint, work_out_footprint
from trtserve.tuner.automatic import Learned, Site
from trtserve.tuner.room import Room
from trtserve.units import format_size

logger = logging.getLogger(__name__)

# A build can take minutes, and the models that have loaded must have room to run meanwhile.
_BUILD_SHARE_OF_FREE = 0.75
_REBUILD_SHARE_OF_FREE = 0.4  # which leaves room for evicted models to come back too
_TURN_PATIENCE_S = 2.0
_MAX_CONTEXTS = 1024  # each is made at load, however small the budget finds it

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
    """Carries out a load's steps on one device, inside `DeviceExecutor.loading`.

    If a step raises, nothing of it stays held.
    """

    def __init__(
        self,
        config: ServerConfig,
        cache: BuildCache,
        claim: Claim,
        room_of: Callable[[ModelSource], Room] | None = None,
    ) -> None:
        """`room_of` is for automatic profiles. By default it goes by the device and its models."""
        self._room_of = room_of or partial(room_on, claim.device, claim.servables, config)
        self._config = config
        self.device = claim.device
        self._ledger = claim.device.budget.ledger
        self._cache = cache
        self._claim = claim

    @_again_if_device_is_full
    def compile(self, source: ModelSource, learned: Learned | None = None) -> Artifact:
        """Compiles a source. What `adaptive` chooses on the CPU is then tried on the device."""
        logger.info("reading model '%s' from %s", source.name, source.location)
        rejected: list[str] = []
        while True:
            artifact = self._compile(source, rejected, learned)
            config, precision = artifact.compiled.recipe.config, artifact.compiled.precision
            if config.precision != "adaptive" or precision == "native":
                return artifact
            deviation = self._measured(artifact).deviation
            assert deviation is not None
            if deviation.is_within(config.tolerance):
                return artifact
            logger.info(
                "model '%s': not %s after all: on %s, %s",
                source.name,
                precision,
                self.device.info.id,
                deviation.detail,
            )
            rejected.append(precision)

    @_again_if_device_is_full
    def measure(self, artifact: Artifact) -> Measured:
        """Returns a model's sizes. If they aren't known yet, it is loaded for that and let go."""
        measured = self._measured(artifact)
        self._require_accuracy(artifact)
        return measured

    def load_engine(self, artifact: Artifact) -> LoadedEngine:
        cancellation.begin_step("loading its weights")
        return load_engine(
            self.device.backend,
            artifact.compiled,
            artifact.measured,
            artifact.first_run,
            self._ledger,
            self._claim.reserve,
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

    def require_room(self, versions: Sequence[Artifact]) -> None:
        """Raises unless these versions would fit if every evictable model went. It evicts none."""
        footprints = [self.footprint(self.measure(x), x.compiled.recipe) for x in versions]
        size_bytes = sum(each.kept_bytes for each in footprints)
        run_bytes = max(each.run_bytes for each in footprints)
        self._claim.require_room("holding it", size_bytes, run_bytes)

    @_again_if_device_is_full
    def load_all(
        self,
        versions: Sequence[Artifact],
        stats: Mapping[str, ModelStats],
        revisions: Mapping[str, int],
        *,
        warms_up: bool,
    ) -> dict[str, ModelInstance]:
        """Loads each version, and returns their instances. The mappings are by version too."""
        instances: dict[str, ModelInstance] = {}
        patience_s = PATIENCE_AT_START_S if self._claim.is_at_start else _TURN_PATIENCE_S
        with taking_turns(self.device, patience_s), ExitStack() as undo:
            for each in versions:
                version = each.source.version
                instances[version] = self._load(
                    each, stats[version], revisions[version], warms_up=warms_up
                )
                undo.callback(instances[version].close)
            self._admit(instances.values())
            undo.pop_all()
        for each, instance in zip(versions, instances.values(), strict=True):
            if each.compiled.recipe.config.options.fake_next_exec:
                self.device.preallocate(instance.footprint.lease_bytes, instance.footprint.io_bytes)
        return instances

    def set_aside(self, sizes: Sequence[int]) -> list[Block]:
        """Enters memory that a Python model's own code will allocate, as a block for each size."""
        cancellation.begin_step("waiting for memory")
        purpose, blocks = "the `memory` that it declares", []
        self._claim.make_room(purpose, sum(sizes), Span.KEPT)
        with ExitStack() as undo:
            for size_bytes in sizes:
                with self._claim.reserve(Account(self._ledger.device), purpose, size_bytes) as room:
                    blocks.append(undo.enter_context(room.adopt(size_bytes, Kind.DECLARED)))
            undo.pop_all()
        return blocks

    def _compile(
        self, source: ModelSource, rejected: Collection[str], learned: Learned | None
    ) -> Artifact:
        # Taken first: if the file is replaced meanwhile, the next load must see a change.
        early = stamps(source.local_paths)
        early |= stamps([*tokenizer_paths(source), *preprocessing_paths(source)])
        verified = stamps(checksum_paths(source))
        cancellation.begin_step("verifying its checksums")
        verify_checksums(source)
        backend, budget_bytes = self.device.backend, self.device.budget.limit_bytes
        make_room = partial(self._room_to_build, is_optional=learned is not None)
        runtime = Runtime(backend, self._cache, self._config, make_room, budget_bytes)
        site = Site(partial(self._room_of, source), self._activation_bytes, learned)
        try:
            compiled = compile_source(source, runtime, rejected, site)
        finally:
            self._claim.holds_unseen = False
        for file, stamp in stamps(verified).items():
            if stamp != verified[file]:
                raise FileChangedError.of(file)
        is_checked = compiled.recipe.config.options.var_sanity_check_first_run
        path = measured_path(compiled, self.device.info, self._config.device.batch_size)
        return Artifact(
            source,
            compiled,
            early | verified | compiled.source_stamps,
            FirstRunCheck(source.name, compiled.recipe.signature, is_due=is_checked),
            path,
            read_measured(path),
        )

    def _activation_bytes(self, compiled: CompiledModel) -> list[int | None]:
        """Loads a plan only to ask it, since a builder needn't report its sizes."""
        recipe, backend = compiled.recipe, self.device.backend
        first_run = FirstRunCheck("", recipe.signature, is_due=False)
        loaded = load_engine(backend, compiled, None, first_run, self._ledger, self._claim.reserve)
        with closing(loaded.engine) as engine:
            return [engine.activation_bytes(index) for index in range(len(recipe.profiles))]

    def _load(
        self, artifact: Artifact, stats: ModelStats, revision: int, *, warms_up: bool
    ) -> ModelInstance:
        source, recipe, measured = artifact.source, artifact.compiled.recipe, artifact.measured
        if measured:  # so that nothing is evicted for a model that can't serve
            self._require_accuracy(artifact)
            self._make_room(self.footprint(measured, recipe), with_weights=True)
        gauge = OverheadGauge(self.device)
        loaded = self.load_engine(artifact)
        with ExitStack() as undo:
            undo.callback(loaded.engine.close)
            if measured is None:
                measured = self._measure(artifact, loaded)
                self._require_accuracy(artifact)
            elif warms_up and not recipe.config.options.fake_next_exec:
                with self._trials(loaded) as trials:
                    warm_up(recipe, loaded.needs, read_samples(recipe), trials)
            if measured.timings is None:
                measured = self._measure(artifact, loaded)
            if warms_up or not artifact.has_been_loaded:
                if recipe.config.warmup:
                    with source.locating_faults(), self._trials(loaded) as trials:
                        run_warmup(source.name, recipe, trials)
                _log_findings(artifact, measured)
                artifact.has_been_loaded = True
            footprint = self.footprint(measured, recipe)
            self._make_room(footprint, with_weights=False)
            _require_few_contexts(source)
            instance = ModelInstance(
                source.name,
                source.version,
                revision,
                self.device.backend,
                loaded,
                measured,
                footprint,
                open_max_rows(recipe.config, self._config),
                stats,
            )
            instance.lineage = artifact.lineage
            undo.pop_all()
            undo.callback(instance.close)
            cancellation.begin_step("creating its contexts")
            instance.create_contexts(self._claim.reserve)
            skips_runs = recipe.config.options.fake_next_exec and not artifact.has_stopped_running
            if loaded.has_slow_setup and not skips_runs:
                with self._trials(loaded) as trials:
                    instance.run_contexts(trials, artifact.smallest_sample)
            loaded.engine.save_kernels()
            artifact.overhead_bytes = self._charge_overhead(instance, gauge)
            undo.pop_all()
        # Otherwise the warm-up would top the marks out before the first request.
        self._ledger.restart_marks([instance.account, *instance.profile_accounts])
        return instance

    def _trials(
        self, loaded: LoadedEngine, step: str = "its warm-up"
    ) -> AbstractContextManager[TrialRunner]:
        cancellation.begin_step(step)
        scheduler = self.device.scheduler
        return TrialRunner(
            loaded, self._ledger, self._claim.reserve, lambda: scheduler.is_short_of_memory
        )

    def _charge_overhead(self, instance: ModelInstance, gauge: OverheadGauge) -> int:
        """Enters what the load took outside the allocator. Only a sure figure can refuse it."""
        size_bytes, sure_bytes = gauge.growth()
        if size_bytes and not self._claim.could_keep(size_bytes, instance.footprint.run_bytes):
            size_bytes = sure_bytes
        if size_bytes:
            purpose = "what it takes outside the allocator"
            with self._claim.reserve(instance.account, purpose, size_bytes) as reservation:
                instance.charge_overhead(reservation, size_bytes)
        return size_bytes

    def _admit(self, instances: Collection[ModelInstance]) -> None:
        """Makes the last check of the room, on what the instances really hold."""
        run_bytes = max(instance.footprint.run_bytes for instance in instances)
        due_bytes = sum(
            max(instance.footprint.kept_bytes - instance.account.kept_committed.now, 0)
            for instance in instances
        )
        self._claim.make_room("serving it", due_bytes, Span.KEPT, run_bytes)

    def _require_accuracy(self, artifact: Artifact) -> None:
        if check := artifact.check:
            compiled = artifact.compiled
            with artifact.source.locating_faults():
                check.require(compiled.precision, compiled.recipe.config, self.device.info.id)

    def _make_room(self, footprint: Footprint, *, with_weights: bool) -> None:
        self._claim.footprint = footprint
        if footprint.least_pool_bytes > (
            limit_bytes := self.device.scheduler.memory.pool.limit_bytes
        ):
            raise pool_refusal("its largest run", footprint.least_pool_bytes, limit_bytes)
        purpose = f"holding {format_size(footprint.contexts_bytes)} of contexts"
        size_bytes = footprint.contexts_bytes
        if with_weights:
            purpose += f" and {format_size(footprint.weights_bytes)} of weights"
            size_bytes += footprint.weights_bytes
        self._claim.make_room(purpose, size_bytes, Span.KEPT, footprint.run_bytes)

    def _measured(self, artifact: Artifact) -> Measured:
        if artifact.measured:
            return artifact.measured
        loaded = self.load_engine(artifact)
        with closing(loaded.engine):
            return self._measure(artifact, loaded)

    def _measure(self, artifact: Artifact, loaded: LoadedEngine) -> Measured:
        capabilities, config = self.device.backend.capabilities, self._config
        with self._trials(loaded, "measuring and checking it") as trials:
            if artifact.measured:  # its file lacks the timings
                recipe, samples = loaded.recipe, read_samples(loaded.recipe)
                measured = with_timings(artifact.measured, recipe, samples, config, trials)
            else:
                measured = measure(loaded, artifact.compiled, capabilities, config, trials)
        if not trials.was_cut_short:
            write_measured(artifact.measured_path, measured)
        elif self.device.budget.withheld_bytes:  # then its findings are about the neighbour
            raise DeviceFullError("the device has too little memory left to check the model")
        artifact.measured = measured
        return measured

    @contextmanager
    def _room_to_build(
        self, least_bytes: int, takes_more: bool, *, is_optional: bool
    ) -> Iterator[int]:
        """Reserves for a build. On the CPU, `takes_more` means that its process needs more.

        One that `is_optional`, as a rebuild is, is refused rather than hold up any model's runs.
        """
        run_bytes, share = self._claim.largest_run_bytes, _BUILD_SHARE_OF_FREE
        if is_optional:
            share = _REBUILD_SHARE_OF_FREE
            self._claim.make_room("rebuilding it", least_bytes, Span.LONG_BUILD, run_bytes)
        room_bytes = self.device.room_bytes()
        wanted_bytes = int(room_bytes * share) if takes_more else 0
        if self.device.info.ordinal is not None:
            wanted_bytes = max(min(wanted_bytes, room_bytes - run_bytes), 0)
        if takes_more and self.device.info.ordinal is None:
            wanted_bytes, self._claim.holds_unseen = min(wanted_bytes, 2 * least_bytes), True
        span = Span.LONG_BUILD if takes_more else Span.BUILD
        try:
            reservation = self._claim.reserve(
                self._ledger.device, "compiling it", least_bytes, wanted_bytes, span
            )
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. Or compile it first, with `trtserve build`") from None
        with self.device.building(), reservation:
            yield reservation.left_bytes


def _require_few_contexts(source: ModelSource) -> None:
    """Refuses too many `contexts`. The budget can't, since a context may hold no memory."""
    if (count := source.config.contexts or 0) > _MAX_CONTEXTS:
        with source.locating_faults():
            raise ConfigError.at((("contexts",), f"got {count}, expected at most {_MAX_CONTEXTS}"))


def _log_findings(artifact: Artifact, measured: Measured) -> None:
    name, recipe = artifact.source.name, artifact.compiled.recipe
    faults = label_faults(recipe.view, recipe.config, recipe.signature.outputs)
    for warning in (*measured.warnings, *(text for _, text in faults)):
        logger.warning("model '%s': %s", name, warning)
    padding, is_declared = measured.padding, recipe.config.batching.pad
    if padding and not (padding.enabled or is_declared):
        logger.info("model '%s': only texts of one length share a run: %s", name, padding.reason)
    if (check := artifact.check) and check.deviation:
        logger.log(
            logging.INFO if check.sample_count else logging.WARNING,
            "model '%s': in %s precision, checked on %s, %s",
            name,
            artifact.compiled.precision,
            check.inputs,
            check.deviation.detail,
        )
