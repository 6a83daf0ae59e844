"""Measures each model in turn, and works out what they take of each device's budget."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from trtserve.backends.contract import Backend, Need, Recipe
from trtserve.compiler import synthetic
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.samples import read_samples
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    InvalidRequestError,
    OutOfMemoryError,
    TrtserveError,
    UnsupportedModelError,
)
from trtserve.executor.executor import DeviceExecutor, open_devices
from trtserve.executor.limits import limits_of
from trtserve.executor.stats import ModelStats
from trtserve.memory.budget import whole_pages
from trtserve.profiler.measured import Measured
from trtserve.profiler.profile_run import is_sized_by_values, run_synthetic, warm_up
from trtserve.profiler.trials import TrialRunner
from trtserve.repository.admission import Admission, Claim, Ticket
from trtserve.repository.artifact import Artifact
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.loader import Loader
from trtserve.repository.pipelines import Pipeline, find_pipelines
from trtserve.repository.placement import devices_for
from trtserve.repository.plans import (
    ModelPlan,
    PipelinePlan,
    Plan,
    ProfilePlan,
    Unknown,
    unknowns_of,
)
from trtserve.repository.rooms import room_among
from trtserve.repository.servable import Servable
from trtserve.scheduler.footprint import Footprint, max_express_bytes
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import missing_batch_axis
from trtserve.tuner.prober import Prober, describe_nearest
from trtserve.units import format_apart, format_whole_mib

# Loads that overlap on a GPU charge each other's passing contexts and rounding as overhead.
_OVERLAP_BYTES = 16 << 20


class Totals(NamedTuple):
    least_bytes: int  # the smallest budget that admits them
    most_bytes: int  # what the ledger can reach if the budget doesn't stop it
    least_pool_bytes: int


class Planned(NamedTuple):
    """One model in a plan, with the footprint of each of its versions."""

    versions: Sequence[Footprint]
    is_pinned: bool
    is_provided: bool = False  # its load leaves a stream with blocks for its largest run

    @property
    def kept_bytes(self) -> int:
        return sum(each.kept_bytes for each in self.versions)

    @property
    def run_bytes(self) -> int:
        return max(each.run_bytes for each in self.versions)


def add_up(
    models: Sequence[Planned],
    stream_count: int,
    pool_limit_bytes: int | None,
    *,
    on_demand: bool,
    has_express: bool = False,
) -> Totals:
    """Works out what a set of models will take of a budget, from their footprints."""
    footprints = [each for model in models for each in model.versions]
    kept_bytes = load_peak_bytes = 0
    for each in footprints:  # in the order in which they load
        load_peak_bytes = max(load_peak_bytes, kept_bytes + each.weights_bytes + each.warm_up_bytes)
        kept_bytes += each.kept_bytes
    # A block serves any run, so each of those in use at once can grow to the largest.
    lease_count = min(stream_count, sum(each.lease_count for each in footprints))
    run_count = min(stream_count, sum(each.run_count for each in footprints))
    most_bytes = sum(x.kept_bytes - x.contexts_bytes + x.most_contexts_bytes for x in footprints)
    least_pool_bytes = max(each.least_pool_bytes for each in footprints)
    # The express stream runs only what finds every other stream taken by other models.
    run_counts = sorted(each.run_count for each in footprints if each.run_count)
    express_bytes = 0
    if has_express and sum(run_counts[1:]) >= stream_count:
        express_bytes = max_express_bytes(max(each.warm_up_bytes for each in footprints))
    lease_bytes = max(each.lease_bytes for each in footprints)
    pool_bytes = lease_count * lease_bytes + min(lease_bytes, express_bytes)
    most_bytes += min(pool_bytes, max(pool_limit_bytes or pool_bytes, least_pool_bytes))
    for name in ("io_bytes", "spare_bytes", "switch_bytes"):
        size_bytes = max(getattr(each, name) for each in footprints)
        most_bytes += run_count * size_bytes + min(size_bytes, express_bytes)
    # Such blocks stay while the next model loads, unless it needs their room.
    provided = [each for model in models[:-1] if model.is_provided for each in model.versions]
    provided_bytes = sum(
        max((getattr(each, name) for each in provided), default=0)
        for name in ("lease_bytes", "io_bytes")
    )
    most_bytes = max(most_bytes, load_peak_bytes + provided_bytes)
    if not on_demand:
        least_bytes = kept_bytes + max(each.run_bytes for each in footprints)
        return Totals(max(least_bytes, load_peak_bytes), most_bytes, least_pool_bytes)

    pinned = [model for model in models if model.is_pinned]
    least_bytes = max(_beside(pinned, [] if each.is_pinned else [each]) for each in models)
    return Totals(least_bytes, most_bytes, least_pool_bytes)


def least_for_pipelines(pipelines: Sequence[Pipeline], planned: Mapping[str, Planned]) -> int:
    """Returns the least from which on they always answer, beside the models that are pinned.

    Every model that calls another may be waiting for its answer at once, and can't be evicted then.
    """
    chains = [chain for each in pipelines for chain in each.chains]
    callers = {name for chain in chains for name in chain[:-1]}
    pinned = [model for model in planned.values() if model.is_pinned]
    evictable = planned.keys() - {name for name, model in planned.items() if model.is_pinned}
    together = ({*chain, *callers} if len(chain) > 1 else {*chain} for chain in chains)
    return max(
        (_beside(pinned, [planned[x] for x in own & evictable]) for own in together), default=0
    )


def _beside(pinned: Sequence[Planned], others: Sequence[Planned]) -> int:
    """Returns what these models keep together, with room for the largest run of any."""
    models = [*pinned, *others]
    return sum(x.kept_bytes for x in models) + max((x.run_bytes for x in models), default=0)


def make_plans(
    sources: Sequence[ModelSource], config: ServerConfig, backends: Sequence[Backend]
) -> list[Plan]:
    """Makes a plan for each device that gets a model, placing them as `serve` would."""
    limits = [limits_of(backend, config, backends[0]) for backend in backends]
    # It measures in all that a device has, so that it can say by how much a model is too large.
    settings = config.device.model_copy(update={"memory_pool_size": None})
    roomy = config.model_copy(update={"memory_budget": None, "device": settings})
    cache = BuildCache(config.cache_dir, config.max_cache_bytes)
    pipelines = find_pipelines(sources)
    with open_devices(backends, roomy) as devices, closing(cache):
        nobody = Servable("", {}, {}, lambda *_: None, loads_on_demand=False)
        planners, ticket = {}, Ticket(Admission(devices, list), nobody, is_at_start=False)
        for device, limit in zip(devices, limits, strict=True):
            claim = ticket.claim(device, may_evict=True)
            room_of = partial(
                room_among, sources, config=config, budget_bytes=limit[0], pool_bytes=limit[1]
            )
            loader = Loader(roomy, cache, claim, room_of)
            free_bytes = device.backend.gauges().free_bytes
            planners[device] = _Planner([], [], config, *limit, free_bytes, loader, device, claim)
        held = (each for each in sources if not each.config.ensemble)
        groups = [list(group) for _, group in groupby(held, key=lambda source: source.name)]
        groups.sort(key=lambda versions: not versions[0].config.is_engine)  # as they load
        on_demand = config.load == "on-demand"
        if on_demand and len(devices) > 1:  # the others have to fit beside those that stay
            groups.sort(key=lambda versions: not versions[0].config.pinned)
        for versions in groups:
            with _naming(versions[0]):
                suited, count = devices_for(versions[0], devices)
                may_move = on_demand and not versions[0].config.pinned
                for place, device in enumerate(suited):
                    if count > 0 or may_move:
                        is_needed = len(suited) - place == count
                        count -= planners[device].add(versions, even_if_full=is_needed)
        return [each.plan(pipelines) for each in planners.values() if each.models or each.python]


def _failures(recipe: Recipe, measured: Measured) -> list[str | None]:
    """Returns how each profile fails at its largest shapes, with the nearest shapes that run."""
    failures = [measured.coverage_of(index).failure for index in range(len(recipe.profiles))]
    if any(failures) and not (recipe.file.is_prebuilt or recipe.file.sizing_inputs):
        with suppress(UnsupportedModelError):
            for index, refusal in enumerate(Prober(recipe).refusals()):
                if refusal and (failure := failures[index]):
                    failures[index] = f"{failure.rstrip('. ')}. {describe_nearest(refusal)}"
    return failures


@contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except TrtserveError as error:
        raise error.within(f"model '{source.name}'") from None


@dataclass(frozen=True)
class _Planner:
    models: list[Artifact]
    python: list[ModelSource]
    config: ServerConfig
    budget_bytes: int
    pool_bytes: int | None
    device_free_bytes: int  # before any model was loaded
    loader: Loader
    device: DeviceExecutor
    claim: Claim
    varying: set[Artifact] = field(default_factory=set)  # seen to be sized by their data

    def add(self, versions: Sequence[ModelSource], *, even_if_full: bool) -> bool:
        if not versions[0].config.is_engine:
            self.python.extend(versions)
            if not (is_added := even_if_full or self._fits()):
                del self.python[-len(versions) :]
            return is_added
        try:
            with self.device.loading():
                artifacts = [self.loader.compile(source) for source in versions]
                for each in artifacts:
                    self.loader.measure(each)
                    self._measure_overhead(each)
                    self._run_if_unseen(each)
        except OutOfMemoryError:
            if even_if_full:
                raise
            return False
        self.models.extend(artifacts)
        if not (is_added := even_if_full or self._fits()):
            del self.models[-len(versions) :]
        return is_added

    def plan(self, pipelines: Sequence[Pipeline]) -> Plan:
        totals, info = self._totals_with(pipelines, None), self.device.info
        by_strategy = {strategy: self._totals_with(pipelines, strategy) for strategy in Strategy}
        planned, on_demand = self._planned(None), self.config.load == "on-demand"
        staying = {name for name, each in planned.items() if each.is_pinned or not on_demand}
        free_bytes = self.budget_bytes - sum(planned[name].kept_bytes for name in staying)
        models = []
        for each in self.models:
            own_bytes = 0 if each.source.name in staying else planned[each.source.name].kept_bytes
            models.append(
                self._model_plan(each, self._footprint(each, None), free_bytes - own_bytes)
            )
        for source in self.python:
            name, pinned, size_bytes = source.name, source.config.pinned, source.config.memory_bytes
            models.append(
                ModelPlan(
                    name, source.version, info.id, "native", pinned, 0, 0, 0, [], size_bytes or 0
                )
            )
        plans = [plan for each in pipelines if (plan := self._pipeline_plan(each, planned))]
        margin_bytes = _OVERLAP_BYTES * (sum(x.overhead_bytes > 0 for x in self.models) > 1)
        unknowns = [*self._unknowns(models, totals, margin_bytes)]
        total_bytes, fits = max(totals.most_bytes, totals.least_bytes), None
        if not self._admits(totals):
            fits = False
        elif not unknowns:
            fits = True
        if fits is not False:
            # Whatever runs outside the figures may take all that the budget leaves.
            may_grow = any(
                each.open_inputs or each.failure or each.unmeasured_inputs or model.sizing_inputs
                for model in models
                for each in model.profiles
            )
            total_bytes = min(
                self.budget_bytes if may_grow else totals.most_bytes, self.budget_bytes
            )
        # That option refuses any strategy that keeps a block.
        may_keep = not any(
            x.compiled.recipe.config.options.force_dynamic_alloc for x in self.models
        )
        allowed = list(Strategy) if may_keep else [Strategy.USER_MANAGED]
        if_on_demand = replace(self, config=self.config.model_copy(update={"load": "on-demand"}))
        capabilities = self.device.backend.capabilities
        return Plan(
            fits=fits,
            device=info.id,
            device_name=info.name,
            backend=f"{capabilities.name} {capabilities.version}",
            lanes=info.stream_count,
            load=self.config.load,
            budget_bytes=self.budget_bytes,
            total_bytes=total_bytes,
            least_bytes=totals.least_bytes,
            pool_limit_bytes=self.pool_bytes,
            least_pool_bytes=totals.least_pool_bytes,
            unconstrained_bytes=totals.most_bytes,
            is_bounded=not any(each.open_inputs for model in models for each in model.profiles),
            by_strategy={key: each.most_bytes for key, each in by_strategy.items()},
            least_by_strategy={key: each.least_bytes for key, each in by_strategy.items()},
            admitting_strategies=[
                each for each in allowed if self._admits(by_strategy[each], margin_bytes)
            ],
            least_on_demand_bytes=if_on_demand._totals_with(pipelines, None).least_bytes,
            margin_bytes=margin_bytes,
            unknowns=unknowns,
            models=models,
            pipelines=plans,
        )

    def _unknowns(
        self, models: Sequence[ModelPlan], totals: Totals, margin_bytes: int
    ) -> Iterator[Unknown]:
        for model in models:
            yield from unknowns_of(model)
        # On the CPU, what such a process takes never costs the other models any of their budget.
        for each in self.python if self.device.info.ordinal is not None else ():
            if each.config.memory_bytes is None and each.config.device != "cpu":
                reason = "it may use the GPU, and declares no `memory`"
                yield Unknown("undeclared", each.name, each.version, None, reason)
        if self.device_free_bytes < totals.least_bytes:
            least, free = format_apart(totals.least_bytes, self.device_free_bytes)
            reason = f"the models need at least {least}, and it has only {free} free now"
            yield Unknown("device_full", None, None, None, reason)
        if 0 <= self.budget_bytes - totals.least_bytes < margin_bytes:
            reason = (
                "where loads overlap, their overhead can come out higher than was measured. "
                f"{format_whole_mib(totals.least_bytes + margin_bytes)} would allow for that"
            )
            yield Unknown("overhead", None, None, None, reason)

    def _pipeline_plan(
        self, pipeline: Pipeline, planned: dict[str, Planned]
    ) -> PipelinePlan | None:
        if not (here := [name for name in pipeline.models if name in planned]):
            return None
        own, count = {name: planned[name] for name in here}, self.device.info.stream_count
        resident = add_up(list(own.values()), count, self.pool_bytes, on_demand=False)
        least_bytes = least_for_pipelines([pipeline], own)
        return PipelinePlan(
            pipeline.name, pipeline.version, here, least_bytes, resident.least_bytes
        )

    def _totals_with(self, pipelines: Sequence[Pipeline], strategy: Strategy | None) -> Totals:
        totals, planned = self._totals(strategy), self._planned(strategy)
        least_bytes = max(totals.least_bytes, least_for_pipelines(pipelines, planned))
        return totals._replace(least_bytes=least_bytes)

    def _measure_overhead(self, model: Artifact) -> None:
        """Loads a model whole, to see its overhead. One that doesn't fit is too large anyway."""
        if self.device.backend.capabilities.device_kind == "cuda":
            with suppress(OutOfMemoryError):
                stats, revisions = {model.source.version: ModelStats()}, {model.source.version: 0}
                loaded = self.loader.load_all([model], stats, revisions, warms_up=False)
                for each in loaded.values():
                    each.close()
            self.device.trim()

    def _run_if_unseen(self, model: Artifact) -> None:
        """Runs a model on a GPU, where what a load has stored leaves its need in doubt.

        With `fake_next_exec` a load only asks for sizes, which shows neither a failure nor what the
        library allocates in a run. And only a run shows whether a plan is sized by its data.
        """
        recipe, measured = model.compiled.recipe, self.loader.measure(model)
        options, is_told = recipe.config.options, self.device.backend.capabilities.knows_needs
        if not (is_told and (options.fake_next_exec or recipe.file.is_prebuilt)):
            return
        update = {"options": options.model_copy(update={"fake_next_exec": False})}
        recipe = replace(recipe, config=recipe.config.model_copy(update=update))
        loaded, ledger = self.loader.load_engine(model), self.device.budget.ledger
        with closing(loaded.engine), TrialRunner(loaded, ledger, self.claim.reserve) as trials:
            needs, is_new = loaded.needs, options.fake_next_exec
            found = warm_up(recipe, needs, read_samples(recipe), trials, measures=is_new)
            if is_new:
                state_bytes = max(measured.state_bytes, loaded.engine.context_state_bytes)
                model.measured = replace(
                    measured, state_bytes=state_bytes, profiles=needs.sizes, coverage=found.coverage
                )
        if any(is_sized_by_values(recipe, needs, x) for x in range(len(recipe.profiles))):
            self.varying.add(model)

    def _fits(self) -> bool:
        """Says whether the server would admit them, whatever their requests then need."""
        return self._admits(self._totals(None))

    def _admits(self, totals: Totals, margin_bytes: int = 0) -> bool:
        return (
            totals.least_bytes + margin_bytes <= self.budget_bytes
            and totals.least_pool_bytes <= (self.pool_bytes or math.inf)
        )

    def _planned(self, strategy: Strategy | None) -> dict[str, Planned]:
        planned = {}
        for name, group in groupby(self.models, key=lambda each: each.source.name):
            versions = list(group)
            footprints = [self._footprint(each, strategy) for each in versions]
            config = versions[0].compiled.recipe.config
            planned[name] = Planned(footprints, config.pinned, config.options.fake_next_exec)
        for name, sources in groupby(self.python, key=lambda each: each.name):
            configs = [each.config for each in sources]
            footprints = [Footprint.declared(each.memory_bytes or 0) for each in configs]
            planned[name] = Planned(footprints, configs[0].pinned)
        return planned

    def _footprint(self, model: Artifact, strategy: Strategy | None) -> Footprint:
        """Returns its footprint as configured, or with that strategy for every profile."""
        recipe = model.compiled.recipe
        profiles = (replace(each, strategy=strategy or each.strategy) for each in recipe.profiles)
        footprint = self.loader.footprint(
            self.loader.measure(model), replace(recipe, profiles=tuple(profiles))
        )
        return replace(footprint, overhead_bytes=model.overhead_bytes)

    def _totals(self, strategy: Strategy | None) -> Totals:
        footprints = [self._footprint(each, strategy) for each in self.models]
        totals = add_up(
            list(self._planned(strategy).values()),
            self.device.info.stream_count,
            self.pool_bytes,
            has_express=self.device.scheduler.express_stream is not None,
            on_demand=self.config.load == "on-demand",
        )
        graph_states = [
            self.loader.measure(model).state_bytes
            for model, footprint in zip(self.models, footprints, strict=True)
            if model.compiled.recipe.config.options.cuda_graphs and footprint.lease_bytes
        ]
        graphs_bytes = self.config.device.kernel_cache_size * max(graph_states, default=0)
        return totals._replace(most_bytes=totals.most_bytes + graphs_bytes)

    def _model_plan(self, model: Artifact, footprint: Footprint, free_bytes: int) -> ModelPlan:
        recipe, source, profiles = model.compiled.recipe, model.source, []
        names = [spec.name for spec in recipe.signature.required_inputs]
        measured, inputs = self.loader.measure(model), recipe.signature.inputs
        failures = _failures(recipe, measured)
        sizing = list(recipe.file.sizing_inputs or (names if model in self.varying else ()))
        for index, profile in enumerate(recipe.profiles):
            sizes, coverage = measured.profiles[index], measured.coverage_of(index)
            io_bytes = most_rows = best_rows = None
            if sizes.at_max_bytes is not None and coverage.failure is None:
                io_bytes = whole_pages(sizes.io_bytes)
                if not missing_batch_axis(recipe.signature):
                    rows = profile.row_range(names, self.config.device.batch_size)
                    if recipe.view.limits_rows and (limit := recipe.view.max_batch_size):
                        rows = range(rows.start, min(rows.stop, limit + 1))
                    most_rows = best_rows = rows.stop - 1
                    need = Need(sizes.at_max_bytes, io_bytes)
                    has_room = self._has_room(recipe, index, need, free_bytes)
                    if sizing and not (has_room and coverage.measured_count):
                        best_rows = None  # runs on made-up values would prove nothing
                    elif not has_room:
                        with _naming(source), self.device.loading():
                            best_rows = self._most_rows_within(model, index, rows, free_bytes)
            profiles.append(
                ProfilePlan(
                    profile.name,
                    profile.strategy,
                    sizes.at_max_bytes,
                    io_bytes,
                    most_rows,
                    best_rows,
                    failures[index],
                    [x.name for x in inputs if not profile.is_bounded([x.name])],
                    [
                        x.name
                        for x in inputs
                        if x.optional and x.name not in coverage.optional_inputs
                    ],
                    coverage.sample_count,
                    coverage.measured_count,
                    coverage.has_largest_sample,
                )
            )
        return ModelPlan(
            source.name,
            source.version,
            self.device.info.id,
            model.compiled.precision,
            source.config.pinned,
            footprint.weights_bytes,
            footprint.contexts_bytes,
            footprint.overhead_bytes,
            profiles,
            sizing_inputs=sizing,
            is_batched=measured.batching.enabled,
        )

    def _has_room(self, recipe: Recipe, index: int, need: Need, free_bytes: int) -> bool:
        """Says whether a run fits. A context with its own block needs room only for its I/O."""
        lease_bytes = need.block_bytes * (recipe.profiles[index].strategy is Strategy.USER_MANAGED)
        pool_bytes = None if recipe.config.options.force_dynamic_alloc else self.pool_bytes
        fits_pool = lease_bytes <= (pool_bytes or math.inf)
        return fits_pool and whole_pages(need.io_bytes) + lease_bytes <= free_bytes

    def _most_rows_within(self, model: Artifact, index: int, rows: range, free_bytes: int) -> int:
        """Finds the most rows that fit, by real runs with every other axis at its largest."""
        if free_bytes <= 0:
            return 0
        recipe, loaded = model.compiled.recipe, self.loader.load_engine(model)
        profile = recipe.profiles[index]
        largest = synthetic.shapes_at(recipe.signature.required_inputs, profile, "max")
        ledger, sample = self.device.budget.ledger, next(iter(read_samples(recipe)), None)
        with closing(loaded.engine), TrialRunner(loaded, ledger, self.claim.reserve) as trials:

            def is_too_large(count: int) -> bool:
                shapes = {name: (count, *shape[1:]) for name, shape in largest.items()}
                try:
                    run_synthetic(recipe, trials, index, shapes, sample)
                except InvalidRequestError:
                    return True
                need, _ = loaded.needs.expect(index, tuple(shapes.items()), Need())
                return not self._has_room(recipe, index, need, free_bytes)

            fitting = bisect_right(rows, False, key=is_too_large)
        return rows[fitting - 1] if fitting else 0
