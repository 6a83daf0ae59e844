"""The work of `trtserve tune`: it proposes profiles, and measures them beside the present ones."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from trtserve.backends.contract import Backend, Recipe
from trtserve.compiler import synthetic
from trtserve.compiler.compile import Runtime
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceFullError, OutOfMemoryError, TrtserveError, UnsupportedModelError
from trtserve.executor.limits import limits_of
from trtserve.repository.artifact import compile_source, longest_text, open_prober
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.planning import make_plans
from trtserve.repository.plans import ModelPlan, Plan, fits_together
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.prober import Prober
from trtserve.tuner.solver import Demand, Proposal, choose, shares
from trtserve.tuner.space import Costs, Point, Shapes, Space
from trtserve.tuner.subject import NoRangesError, Subject, device_for, sample_counts, solve

logger = logging.getLogger(__name__)

_MAX_ROUNDS = 3  # of proposing and measuring
_MARGIN = 1.02

Origin = Literal["measured", "from the builder", "estimated"]


class Traffic(NamedTuple):
    counts: list[ShapeCount]  # in the model's own shapes
    origin: str  # for the report


class NotTunedError(TrtserveError):
    """A model is left as it is. The message says why, and what to do."""


_Others = list[tuple[list[ModelSource], list[Plan]]]  # the models that aren't tuned
TrafficOf = Callable[[ModelSource, Prober], Traffic]  # it may raise NotTunedError


class ProfileFigures(NamedTuple):
    profile: Profile
    share: float  # of the requests
    block_bytes: int  # for a run of its largest shapes
    origin: Origin


@dataclass(frozen=True)
class Figures:
    """What one config of a model takes in activation memory."""

    recipe: Recipe
    profiles: list[ProfileFigures]
    held_bytes: int  # by its own contexts, between runs
    peak_bytes: int  # with every stream at its largest


@dataclass(eq=False)
class Tuned:
    versions: list[ModelSource]
    subject: Subject
    origin: str  # of its traffic
    present: Figures | str  # or why that can't be had
    proposal: Proposal = field(default_factory=lambda: Proposal([], {}))
    proposed: Figures | None = None

    @property
    def source(self) -> ModelSource:
        return self.versions[-1]

    def profile_of(self, point: Point) -> str | None:
        """Names the proposed profile that would run a request."""
        profiles, subject = [each.profile for each in self.proposal.choices], self.subject
        index = choose(profiles, subject.space, point, splits_rows=subject.splits_rows)
        return None if index is None else profiles[index].name

    @property
    def proposed_sources(self) -> list[ModelSource]:
        update: dict[str, object] = {"profiles": self.subject.profiles(self.proposal)}
        if (recipe := self.subject.prober.recipe).file.sizing_inputs:
            update["samples"] = recipe.config.samples  # or it would be measured on made-up values
        return [replace(x, config=x.config.model_copy(update=update)) for x in self.versions]


class _DroppedError(Exception):
    """A model turns out not to be tunable. The others go on without it."""

    def __init__(self, model: Tuned, reason: str) -> None:
        super().__init__()
        self.model = model
        self.reason = reason


@dataclass(frozen=True)
class Tuning:
    models: list[Tuned]
    skipped: dict[str, str]  # by name, with the reason
    plans: list[Plan]  # of all the models, with the proposals. None without a device.
    why_unplanned: str = ""

    @property
    def fits(self) -> bool | None:
        if not all(each.proposal.choices for each in self.models):
            return False
        return fits_together(self.plans) if self.plans else None


class Tuner:
    """Tunes some models for one budget. With no `backends`, there is only a builder."""

    def __init__(
        self,
        config: ServerConfig,
        backends: Sequence[Backend],
        runtime_for: Callable[[ModelSource], Runtime],
    ) -> None:
        self._config = config
        self._backends = backends
        self._runtime_for = runtime_for

    def tune(
        self, sources: Sequence[ModelSource], traffic_of: TrafficOf, samples: Path | None
    ) -> Tuning:
        """Proposes for each ONNX model. Probing takes its values from `samples`."""
        models, skipped, others = list[Tuned](), dict[str, str](), list[list[ModelSource]]()
        for name, group in groupby(sources, key=lambda each: each.name):
            versions = list(group)
            try:
                models.append(self._study(versions, traffic_of, samples))
            except (NotTunedError, UnsupportedModelError) as error:
                skipped[name] = str(error)
                others.append(versions)
        known: _Others = []
        while models:
            known += [(x, own) for x in others if (own := self._plans_of(x)) is not None]
            try:
                return Tuning(models, skipped, *self._settle(models, known))
            except _DroppedError as dropped:
                models.remove(dropped.model)
                skipped[dropped.model.source.name] = dropped.reason
                others = [dropped.model.versions]  # the rest have been measured
        return Tuning([], skipped, [])

    def _settle(self, models: list[Tuned], others: _Others) -> tuple[list[Plan], str]:
        """Proposes and measures, and again with what that has shown if something didn't fit."""
        staying = [source for versions, _ in others for source in versions]
        for rounds_left in reversed(range(_MAX_ROUNDS)):
            for kind in ("cuda", "cpu"):
                self._propose(kind, models, others)
            plans, why_unplanned = self._measure(models, staying)
            is_cut = any(each.proposal.left_out for each in models)
            if not (rounds_left and (is_cut or any(each.fits is False for each in plans))):
                break
            if not sum(self._correct(each, plans) for each in models):
                break
        return plans, why_unplanned

    def _study(
        self, versions: list[ModelSource], traffic_of: TrafficOf, samples: Path | None
    ) -> Tuned:
        source = versions[-1]
        prober = self._prober(source)
        traffic, kept = traffic_of(source, prober), list[Shapes]()
        if source.config.samples:  # a config is refused if its profiles take none of them
            kept += [each.inputs for each in sample_counts(prober, source.config.samples)]
        if not traffic.counts:  # so nothing says that its present ranges are too wide
            bounded = (x for x in prober.recipe.profiles if x.is_bounded(prober.template.sizes))
            specs = prober.recipe.signature.required_inputs
            kept += [synthetic.shapes_at(specs, each, "max") for each in bounded]
        counts = [*traffic.counts, *(ShapeCount(dict(each), 0) for each in kept)]
        if samples:
            config = prober.recipe.config.model_copy(update={"samples": samples})
            prober = Prober(replace(prober.recipe, config=config))
        logger.info("probing model '%s' on the CPU", source.name)
        try:
            subject = Subject.probed(prober, counts, longest_text(source), self._config)
        except UnsupportedModelError as error:
            raise NotTunedError(
                f"it can't be probed, since {error}. Give it requests that it runs, with --samples "
                "FILE, or take them from a server with --url"
            ) from None
        if any(each.count for each in counts) and not any(subject.points().values()):
            why = subject.why_refused(counts[0].inputs)
            raise NotTunedError(f"it runs none of its requests. Of the most frequent, {why}")
        subject = replace(subject, weights_bytes=subject.weights_bytes * len(versions))
        try:
            plans = make_plans(versions, self._config, self._backends) if self._backends else []
            if own := _own(plans, source.name):
                splits_rows = all(each.is_batched for each in own)
                subject = replace(
                    subject, weights_bytes=_weights_bytes(own), splits_rows=splits_rows
                )
            return Tuned(versions, subject, traffic.origin, self._figures(source, subject, plans))
        except TrtserveError as error:
            return Tuned(versions, subject, traffic.origin, str(error))

    def _prober(self, source: ModelSource) -> Prober:
        config = source.config
        if not config.is_engine:
            kind = "an ensemble" if config.ensemble else f"run by the {config.backend} backend"
            raise NotTunedError(f"it is {kind}, and only an engine has profiles")
        is_plan = str(source.location).lower().endswith((".plan", ".engine"))
        if is_plan or (prober := open_prober(source, self._runtime_for(source))) is None:
            raise NotTunedError(
                "it is a prebuilt plan, whose ranges were fixed when it was built. Tune the ONNX "
                "file that it came from, and serve that. `trtserve plan` compares its strategies"
            )
        if config.options.const_shape or any(x.is_shape for x in prober.recipe.signature.inputs):
            raise NotTunedError(
                "with `const_shape`, or an input that holds a shape, its profiles must be written "
                "by hand"
            )
        if config.preferred_profiles:
            raise NotTunedError(
                "its `preferred_profiles`, which a config.pbtxt gives as an instance group's "
                "`profile`, would point at other profiles. Remove that first"
            )
        if not prober.template.open_places:
            raise NotTunedError("all its input shapes are fixed, so there are no ranges to choose")
        return prober

    def _plans_of(self, versions: list[ModelSource]) -> list[Plan] | None:
        """Measures a model that isn't tuned, since it shares the budget. None: it can't serve."""
        if versions[0].config.ensemble or not self._backends:
            return []
        try:
            return make_plans(versions, self._config, self._backends)
        except TrtserveError as error:
            logger.warning("this leaves no room for a model that can't be measured: %s", error)
            return None

    def _propose(self, kind: str, models: list[Tuned], others: _Others) -> None:
        runtimes = [(each, self._runtime_for(each.source)) for each in models]
        if not (own := [x for x in runtimes if x[1].compiler.capabilities.device_kind == kind]):
            return
        backends = [each for each in self._backends if each.capabilities.device_kind == kind]
        limits = [limits_of(each, self._config, self._backends[0]) for each in backends]
        budget_bytes, pool_bytes = min(limits, default=(own[0][1].budget_bytes, None))
        device = replace(
            device_for(kind, budget_bytes or sys.maxsize, self._stream_count(own[0][0].source)),
            max_run_bytes=pool_bytes,
            # With several GPUs each model must fit one. The plan at the end places them.
            takes_turns=self._config.load == "on-demand" or len(backends) > 1,
        )
        fixed = [
            _fixed_demand(plan.models)
            for _, plans in others
            for plan in plans[:1]
            if plan.device.startswith(kind)
        ]
        subjects = [
            replace(x.subject, context_count=self._context_count(x.source) * len(x.versions))
            for x, _ in own
        ]
        try:
            solved = solve(subjects, device, fixed)
        except NoRangesError as error:
            (model,) = (each for each, _ in own if each.subject.prober is error.prober)
            raise _DroppedError(model, str(error)) from None
        for (model, _), found in zip(own, solved, strict=True):
            model.subject, model.proposal = found

    def _measure(self, models: list[Tuned], staying: list[ModelSource]) -> tuple[list[Plan], str]:
        """Builds each proposal, and runs it if there is a device."""
        proposed = [each for each in models if each.proposal.choices]
        for each in proposed:
            self._build(each)
        sources = [source for each in proposed for source in each.proposed_sources]
        plans, why_unplanned = [], ""
        if cramped := [repr(each.source.name) for each in models if each not in proposed]:
            why_unplanned = f"the budget has no room for a run of {', '.join(cramped)}"
        elif not self._backends:
            why_unplanned = "there is no GPU here to run it on"
        else:
            try:
                plans = make_plans([*sources, *staying], self._config, self._backends)
            except (OutOfMemoryError, DeviceFullError) as error:
                why_unplanned = f"the device has too little free to measure it: {error}"
        for each in models:
            each.proposed = None
            if each in proposed:
                each.proposed = self._figures(each.proposed_sources[-1], each.subject, plans)
        return plans, why_unplanned

    def _build(self, model: Tuned) -> None:
        """Builds a proposal for every version. Only the highest was probed, so the rest are run."""
        *earlier, _ = sources = model.proposed_sources
        for source in sources:
            try:
                recipe = compile_source(source, self._runtime_for(source)).recipe
            except TrtserveError as error:
                raise _DroppedError(model, f"it doesn't build: {error}") from None
            with suppress(UnsupportedModelError):
                if source in earlier and (faults := Prober(recipe).profile_faults()):
                    why = f"its versions share one config, and in version {source.version}"
                    raise _DroppedError(model, f"{why} the proposed {faults[0][1]}")

    def _correct(self, model: Tuned, plans: list[Plan]) -> bool:
        """Replaces a model's estimates by what was measured. Says whether that changes much."""
        old = model.subject
        if own := _own(plans, model.source.name):
            largest = max((x.activation_bytes or 0) + (x.io_bytes or 0) for x in own[-1].profiles)
            # The contexts' own state counts with the weights, and their blocks don't.
            held_bytes = model.proposed.held_bytes * len(own) if model.proposed else 0
            state_bytes = max(sum(each.contexts_bytes for each in own) - held_bytes, 0)
            model.subject = replace(old, weights_bytes=_weights_bytes(own) + state_bytes)
            is_made_up = own[-1].sizing_inputs and not old.prober.recipe.config.samples
            if largest and not is_made_up:
                factor = largest / model.proposal.run_bytes * _MARGIN
                model.subject = model.subject.rescaled(factor)
                return abs(factor - 1) > 0.05 or any(each.fits is False for each in plans)
        return False

    def _figures(self, source: ModelSource, subject: Subject, plans: list[Plan]) -> Figures:
        compiled = compile_source(source, self._runtime_for(source))
        recipe, points, space = compiled.recipe, subject.points(), subject.space
        origin: Origin = "from the builder"
        sizes = list(compiled.memory_plan.activation_bytes)
        if own := _own(plans, source.name):
            origin, sizes = "measured", [each.activation_bytes for each in own[-1].profiles]
        found, profiles = (
            shares(recipe.profiles, space, points, splits_rows=subject.splits_rows),
            [],
        )
        for index, (profile, size_bytes) in enumerate(zip(recipe.profiles, sizes, strict=True)):
            if size_bytes is None:  # it is open-ended, so its largest request decides
                taken = [x for x in points if choose(recipe.profiles, space, x) == index]
                if profile.is_bounded(space.offsets):  # unless only its run has failed
                    most = synthetic.shapes_at(recipe.signature.required_inputs, profile, "max")
                    taken = [space.nearest_point(most)]
                size_bytes = max(map(subject.run_bytes, taken), default=0)
            own_origin = "estimated" if sizes[index] is None else origin
            profiles.append(ProfileFigures(profile, found[index], size_bytes, own_origin))
        counts = self._context_count(source), self._stream_count(source)
        return Figures(recipe, profiles, *_held_and_peak_bytes(profiles, *counts))

    def _stream_count(self, source: ModelSource) -> int:
        compiler = self._runtime_for(source).compiler
        counts = (each.device.stream_count for each in self._backends if each is compiler)
        return next(counts, self._config.device.stream_count)

    def _context_count(self, source: ModelSource) -> int:
        return source.config.contexts or self._stream_count(source)


def _own(plans: Sequence[Plan], name: str) -> list[ModelPlan]:
    """Returns a model's versions on the first device that has it."""
    found = ([each for each in plan.models if each.model == name] for plan in plans)
    return next(filter(None, found), [])


def _weights_bytes(versions: Sequence[ModelPlan]) -> int:
    return sum(each.weights_bytes + each.overhead_bytes + each.declared_bytes for each in versions)


def _fixed_demand(versions: Sequence[ModelPlan]) -> Demand:
    """Describes a model that isn't tuned, as one with a single shape."""
    profiles = [each for version in versions for each in version.profiles]
    pooled = (x for x in profiles if x.strategy is not Strategy.STATIC)
    run_bytes = max((each.activation_bytes or 0 for each in pooled), default=0)
    run_bytes += max((each.io_bytes or 0 for each in profiles), default=0)
    return Demand(
        Space({}, ()),
        Costs.of([(1, run_bytes)]),
        {(): 0},
        _weights_bytes(versions) + sum(each.contexts_bytes for each in versions),
        is_pinned=versions[0].pinned,
    )


def _held_and_peak_bytes(
    profiles: Sequence[ProfileFigures], context_count: int, stream_count: int
) -> tuple[int, int]:
    blocks: Mapping[Strategy, list[int]] = {
        key: [x.block_bytes for x in profiles if x.profile.strategy is key] for key in Strategy
    }
    largest_bytes = max(each.block_bytes for each in profiles)
    static_bytes = context_count * largest_bytes * bool(blocks[Strategy.STATIC])
    switching = blocks[Strategy.ON_PROFILE_CHANGE] or [0]
    leases_bytes = min(context_count, stream_count) * max(blocks[Strategy.USER_MANAGED], default=0)
    held_bytes = static_bytes + context_count * switching[0]
    return held_bytes, static_bytes + context_count * max(switching) + leases_bytes
