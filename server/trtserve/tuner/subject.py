"""One model as it is tuned: its traffic in the solver's terms, and the proposal in a config's."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.samples import read_samples
from trtserve.config.model import ProfileConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import UnsupportedModelError
from trtserve.spec.profiles import AxisRange, Profile
from trtserve.spec.tensors import Shape, missing_batch_axis
from trtserve.spec.traffic import ShapeCount, ShapeHistogram
from trtserve.tuner.prober import Prober, brief, describe_shapes
from trtserve.tuner.search import Survey
from trtserve.tuner.solver import Demand, Device, Proposal, propose
from trtserve.tuner.space import Point, Shapes, Space, Variable

# With no traffic, ranges end where one row takes this much, or has this many elements.
_FIRST_RUN_BYTES = 256 << 20
_FIRST_SHARE_OF_ROOM = 4  # so that a few rows fit, and the load can check them for batching
_FIRST_ELEMENTS = 1 << 22
_FIRST_SIZE = 4096
_FIRST_SIZES_PER_LEAST = 512  # a model whose least is large counts something small, such as audio
# A CPU gains from batches only while a run stays near its caches. Both figures are judgements.
_CPU_BATCH_BYTES = 8 << 20
_GPU_BATCH_BYTES = 256 << 20
_MAX_RETREATS = 4
_RETREAT = 0.8
_RETREAT_STEPS = 16


class NoRangesError(UnsupportedModelError):
    """A profile around one model's traffic would end at shapes on which it fails."""

    prober: Prober | None = None  # that model's

    @classmethod
    def at_corner(cls, prober: Prober, why: str) -> Self:
        error = cls(
            f"no ranges were found at whose ends it runs{why}. Write its `profiles` by hand"
        )
        error.prober = prober
        return error


@dataclass(frozen=True)
class Subject:
    """A model that has been probed, with the shapes that its profiles are to cover."""

    prober: Prober
    survey: Survey
    traffic: list[ShapeCount]  # in the model's own shapes. One with a count of 0 must be covered.
    text_length: int | None  # the longest that the text routes send
    # These are as in Demand.
    weights_bytes: int
    context_count: int
    batch_rows: int
    why_pooled: str
    splits_rows: bool = False
    guesses: bool = False  # it also covers what it would with no traffic

    @classmethod
    def of(
        cls,
        prober: Prober,
        survey: Survey,
        traffic: list[ShapeCount],
        text_length: int | None,
        server: ServerConfig,
    ) -> Self:
        recipe, config, why_pooled = prober.recipe, prober.recipe.config, ""
        if config.options.force_dynamic_alloc:
            why_pooled = "`force_dynamic_alloc` is on"
        elif recipe.file.sizing_inputs:
            why_pooled = "its memory depends on its inputs' values"
        has_rows = prober.template.rows and not missing_batch_axis(recipe.signature)
        return cls(
            prober,
            survey,
            traffic,
            text_length,
            recipe.file.size_bytes,
            config.contexts or server.device.stream_count,
            open_max_rows(config, server) if has_rows and config.batching.enabled else 1,
            why_pooled,
        )

    @classmethod
    def probed(
        cls,
        prober: Prober,
        traffic: Iterable[ShapeCount],
        text_length: int | None,
        server: ServerConfig,
    ) -> Self:
        """Probes a model as far as its traffic reaches. Raises UnsupportedModelError."""
        usable = [each for each in traffic if prober.template.fits(each.inputs)]
        answered = [
            x for each in usable if each.was_answered for x in (each.inputs, each.least) if x
        ]
        doubtful = own_shapes(prober, text_length)
        doubtful += [each.inputs for each in usable if not each.was_answered]
        return cls.of(prober, prober.survey(answered, doubtful), usable, text_length, server)

    @property
    def space(self) -> Space:
        return self.survey.space

    def rescaled(self, factor: float) -> Self:
        return replace(self, survey=replace(self.survey, costs=self.survey.costs.scaled(factor)))

    def after_trying(self, shapes: Sequence[Shapes]) -> Self:
        """Runs those that its limits allow, since they don't show one on a product of axes."""
        if not (allowed := [dict(each) for each in shapes if not self.why_refused(each)]):
            return self
        pairs = zip(allowed, self.prober.failures(allowed), strict=True)
        failures = (*self.survey.failures, *(each for each in pairs if each[1]))
        return replace(self, survey=replace(self.survey, failures=failures))

    def run_bytes(self, point: Point) -> int:
        return self.survey.costs.run_bytes(self.space, point)

    def is_past_limit(self, shapes: Shapes) -> bool:
        """Says whether a size lies beyond one at which the model was seen to fail."""
        pairs = zip(self.space.variables, self.space.nearest_point(shapes), strict=True)
        is_past = any(x.step and x.most and size >= x.most + x.step for x, size in pairs)
        return is_past and self.space.point_of(shapes) is not None

    def why_refused(self, shapes: Shapes) -> str:
        """Says why the model can't run these shapes, as far as probing has shown that."""
        for failed, failure in self.survey.failures:
            if failed == shapes:
                return f"the model fails on it: {brief(failure)}"
        if (point := self.space.point_of(shapes)) is None:
            return "the model doesn't run it"
        if self.space.is_too_wide(point):
            return "the model limits the product of its axes"
        odd = (x for x, size in zip(self.space.variables, point, strict=True) if not x.allows(size))
        return next((f"the model's {each.name} is {each.describe()}" for each in odd), "")

    def points(self) -> dict[Point, int]:
        """Returns the traffic that the model can run, by its sizes."""
        counts: Counter[Point] = Counter()
        for each in self.traffic:
            is_broadcast = each.was_answered and self.space.point_of(each.inputs) is None
            if is_broadcast or not self.why_refused(each.inputs):
                counts[self.space.nearest_point(each.inputs)] += each.count
            elif each.least and self.space.point_of(each.least):  # some of that range may run
                counts[self._allowed(self.space.nearest_point(each.inputs))] += 0
        return dict(counts)

    def demand(self, room_bytes: int) -> Demand:
        """`room_bytes` bounds the shapes that are covered though no request has had them."""
        points, config = self.points(), self.prober.recipe.config
        for shapes in own_shapes(self.prober, self.text_length):
            wanted = self._allowed(self.space.nearest_point(shapes))
            points.setdefault(self._within(wanted, room_bytes), 0)
        if self.guesses or not points:
            first_bytes = min(_FIRST_RUN_BYTES, room_bytes // _FIRST_SHARE_OF_ROOM)
            points.setdefault(self._within(self._widest(), first_bytes), 0)
        return Demand(
            self.space,
            self.survey.costs,
            points,
            self.weights_bytes,
            self.context_count,
            self.batch_rows,
            config.pinned,
            self.why_pooled,
            self.splits_rows,
        )

    def retreated(self, proposal: Proposal) -> Self | None:
        """Runs a proposal's corners. If one fails, returns a copy with narrower limits.

        Limits are found an axis at a time, and a model may also limit their product.
        """
        space = self.space
        if self.survey.why_unprobed or not space.variables:
            return None
        corners = [space.least, *(space.with_rows(each.most, 1) for each in proposal.choices)]
        failures = self.prober.failures([space.shapes_at(each) for each in corners])
        answered = [space.nearest_point(x.inputs) for x in self.traffic if x.was_answered]
        ran = {space.with_rows(each, 1) for each in answered}
        failed = [(x, y) for x, y in zip(corners, failures, strict=True) if y and x not in ran]
        if not failed:
            return None
        corner, failure = min(failed, key=lambda each: space.elements_of_row(each[0]))
        if corner == space.least:
            known = zip(space.usual, *answered, strict=True)
            narrower = replace(space, variables=tuple(map(_with_least, space.variables, known)))
        else:
            narrower = replace(space, max_row_elements=self._most_elements_below(corner))
        if narrower == space:
            why = f": it fails on {describe_shapes(space.shapes_at(corner))}: {brief(failure)}"
            raise NoRangesError.at_corner(self.prober, why)
        return replace(self, survey=replace(self.survey, space=narrower))

    def entries(self, proposal: Proposal) -> list[dict[str, Any]]:
        """Returns a proposal as a config's `profiles`."""
        profiles = (each.profile for each in proposal.choices)
        return [
            {"name": each.name, "strategy": each.strategy.value, **self._written(each)}
            for each in profiles
        ]

    def profiles(self, proposal: Proposal) -> tuple[ProfileConfig, ...]:
        return tuple(map(ProfileConfig.model_validate, self.entries(proposal)))

    def _written(self, profile: Profile) -> dict[str, Any]:
        """Writes ranges by their axes' names where those say it all, and otherwise by input."""
        signature, dims, shapes = self.prober.recipe.signature, dict[str, AxisRange](), {}
        for spec in signature.required_inputs:
            ranges = [each for each in profile.ranges[spec.name] or () if each]
            axes = zip(spec.axes or (), ranges, strict=False)
            dynamic = [(axis.name, bounds) for axis, bounds in axes if axis.size is None]
            own = dims | {name: x for name, x in reversed(dynamic) if name and name not in dims}
            if spec.axes is not None and all(own.get(name or "") == x for name, x in dynamic):
                dims = dims | {name: own[name] for name, _ in dynamic if name}
            else:
                ends = zip(AxisRange._fields, map(list, zip(*ranges, strict=True)), strict=False)
                shapes[spec.name] = dict(ends)
        by_name = {name: x.min if x.min == x.max else list(x) for name, x in dims.items()}
        return {key: value for key, value in (("dims", by_name), ("shapes", shapes)) if value}

    def _most_elements_below(self, corner: Point) -> int | None:
        """Returns the size of the largest row that runs, among its traffic and smaller corners."""
        space, size = self.space, self.space.elements_of_row
        asked = {space.with_rows(each, 1) for each in self.points()}
        tries = sorted((x for x in asked if size(x) < size(corner)), key=size)[-_RETREAT_STEPS:]
        for count in range(1, _RETREAT_STEPS + 1):
            tries.append(self._allowed(tuple(int(each * _RETREAT**count) for each in corner)))
        failures = self.prober.failures([space.shapes_at(each) for each in tries])
        running = (size(x) for x, failure in zip(tries, failures, strict=True) if not failure)
        return max(running, default=space.max_row_elements)

    def _allowed(self, point: Point) -> Point:
        return tuple(map(Variable.at_most, self.space.variables, point))

    def _widest(self) -> Point:
        def widest(variable: Variable) -> int:
            if variable.is_rows:
                return variable.least
            return variable.most or max(_FIRST_SIZE, _FIRST_SIZES_PER_LEAST * variable.least)

        point = tuple(map(widest, self.space.variables))
        return self._shrunk(point, lambda x: self.space.elements_of_row(x) <= _FIRST_ELEMENTS)

    def _within(self, point: Point, size_bytes: int) -> Point:
        return self._shrunk(point, lambda each: self.run_bytes(each) <= size_bytes)

    def _shrunk(self, point: Point, is_small: Callable[[Point], bool]) -> Point:
        """Lowers a point's largest sizes, by round numbers, until it is small or can't shrink."""
        limit = max(point, default=0)
        point = self._allowed(point)
        while limit > 1 and (self.space.is_too_wide(point) or not is_small(point)):
            unit = 1 << max(limit.bit_length() - 3, 0)
            limit = (limit - 1) // unit * unit
            point = self._allowed(tuple(min(size, limit) for size in point))
        return point


def device_for(kind: str, budget_bytes: int, stream_count: int) -> Device:
    if kind == "cpu":
        return Device(budget_bytes, stream_count, _CPU_BATCH_BYTES, least_saving_bytes=1 << 16)
    return Device(budget_bytes, stream_count, _GPU_BATCH_BYTES, least_saving_bytes=1 << 20)


def solve(
    subjects: Sequence[Subject], device: Device, others: Sequence[Demand] = ()
) -> list[tuple[Subject, Proposal]]:
    """Proposes profiles for these beside the `others`, and runs the corners of each on the CPU."""
    subjects, checked = list(subjects), dict[int, list[Point]]()
    for _ in range(_MAX_RETREATS):
        kept = [each.weights_bytes for each in subjects] + [each.weights_bytes for each in others]
        room_bytes = device.budget_bytes - (max(kept) if device.takes_turns else sum(kept))
        room_bytes = min(room_bytes, device.max_run_bytes or room_bytes)
        proposals = propose([*(each.demand(room_bytes) for each in subjects), *others], device)
        pairs, unsettled = list(zip(subjects, proposals, strict=False)), None
        for index, (subject, proposal) in enumerate(pairs):
            if checked.get(index) == (corners := [each.most for each in proposal.choices]):
                continue
            if narrower := subject.retreated(proposal):
                subjects[index] = unsettled = narrower
            else:
                checked[index] = corners
        if unsettled is None:
            return pairs
    assert unsettled is not None
    raise NoRangesError.at_corner(unsettled.prober, "")


def in_model_shapes(prober: Prober, counts: Iterable[ShapeCount]) -> list[ShapeCount]:
    """Translates shapes as clients send them. It drops those of the wrong inputs or ranks."""
    inputs, required = prober.recipe.view.all_inputs, prober.template.sizes

    def translated(sent: Mapping[str, Shape]) -> dict[str, Shape] | None:
        if not all(name in sent and inputs[name].spec.admits(sent[name]) for name in required):
            return None
        shapes = {name: inputs[name].shape_for_model(sent[name]) for name in required}
        return shapes if sent.keys() <= inputs.keys() and prober.template.fits(shapes) else None

    return [
        replace(each, inputs=shapes, least=each.least and translated(each.least))
        for each in counts
        if (shapes := translated(each.inputs)) is not None
    ]


def sample_counts(prober: Prober, path: Path) -> list[ShapeCount]:
    """Counts the shapes in a samples file. None is taken for answered, since none has been."""
    recipe, histogram = prober.recipe, ShapeHistogram()
    config = recipe.config.model_copy(update={"samples": path})
    for sample in read_samples(replace(recipe, config=config, profiles=(prober.open_profile,))):
        histogram.record({name: sample.inputs[name] for name in prober.template.sizes}, True)
    return histogram.counts()


def own_shapes(prober: Prober, text_length: int | None) -> list[Shapes]:
    """Returns the shapes that the server itself may make, of text or pictures, or for a warm-up."""
    recipe, template, found = prober.recipe, prober.template, list[Shapes]()

    def filled(given: Mapping[str, Sequence[int]]) -> Shapes:
        return {
            name: tuple(
                size or max(given.get(name, [1] * len(own))[axis], 1)
                for axis, size in enumerate(own)
            )
            for name, own in template.sizes.items()
        }

    if text_length and all(len(each) == 2 for each in template.sizes.values()):
        found.append(filled(dict.fromkeys(template.sizes, (1, text_length))))
    pictures = {
        name: recipe.view.inputs[name].shape_for_model((1,) * each.has_rows + each.row_shape)
        for name, each in recipe.view.images.items()
        if -1 not in each.row_shape
    }
    if pictures:
        found.append(filled(pictures))
    for request in recipe.config.warmup:
        rows = (request.batch_size,) if recipe.view.max_batch_size else ()
        sent = {name: (*rows, *each.dims) for name, each in request.inputs.items()}
        found += [each.inputs for each in in_model_shapes(prober, [ShapeCount(sent, 0)])]
    return found


def _with_least(variable: Variable, known: Sequence[int]) -> Variable:
    return variable if variable.is_rows else replace(variable, least=min(known))
