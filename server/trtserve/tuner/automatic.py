"""`profiles: auto`: what has been learned of a model, and the file that keeps it over a restart."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from trtserve.backends.contract import ModelFile
from trtserve.compiler.cache.store import key_of
from trtserve.compiler.compile import CompiledModel, Runtime
from trtserve.compiler.resolve.bounds import bound_profiles, with_ranks
from trtserve.compiler.resolve.config import as_served, open_max_rows
from trtserve.config.model import ModelConfig, ProfileConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, NeedsRangesError, OutOfMemoryError, UnsupportedModelError
from trtserve.locks import replace_if_writable
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.tensors import Shape
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.prober import Prober
from trtserve.tuner.search import Survey
from trtserve.tuner.solver import Device, Proposal, choose, propose
from trtserve.tuner.space import Point, Shapes, Space, elements, hull
from trtserve.tuner.subject import Subject, device_for, own_shapes, sample_counts, solve
from trtserve.units import format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")

FOLDER_NAME = "profiles-v1"
_HEADROOM = 1.5  # more than `tune` gives, since outgrowing it costs a rebuild
# Of the room beside its weights, what a run may take at first: on a guess, or if its config tells
# of shapes that it must serve.
_FIRST_SHARE = 0.25
_FIRST_SHARE_IF_TOLD = 0.8
_MAX_BUILDS_TO_FIT = 3
_SCALE_MARGIN = 1.05
_LEAST_CALIBRATED_BYTES = 8 << 20  # in a smaller run, a library's fixed overhead would be scaled
_MAX_FILES_OF_MODEL = 8
_MAX_STORED_SHAPES = 256
_WEIGHT_OF_PAST = 250  # in requests, so that what comes now soon counts for more
# Traffic has moved if new profiles would bring this share of it near an `opt`.
_MOVED_SHARE = 0.4
_NEAR_FACTOR = 2


@dataclass(frozen=True)
class Learned:
    """A model's profiles, and what they were made from. An unreadable file is passed over."""

    profiles: tuple[ProfileConfig, ...]
    survey: Survey
    traffic: tuple[ShapeCount, ...]
    corners: tuple[dict[str, Shape], ...]  # each profile's largest shapes
    run_bytes: int  # the largest run's
    kept_bytes: int  # in blocks that contexts keep

    def covers(self, shapes: Shapes) -> bool:
        space = self.survey.space
        if (point := space.point_of(shapes)) is None or not space.allows(point):
            return False
        return any(hull([point, most]) == most for most in map(space.nearest_point, self.corners))

    @property
    def past(self) -> list[ShapeCount]:
        """What later profiles must cover too, so that no request that is served now fails then."""
        total = max(sum(each.count for each in self.traffic), _WEIGHT_OF_PAST)
        counts = ((x, x.count * _WEIGHT_OF_PAST // total) for x in self.traffic)
        faded = [ShapeCount(each.inputs, count) for each, count in counts if count]
        return [*faded, *(ShapeCount(each, 0) for each in self.corners)]


@dataclass(frozen=True, kw_only=True)
class AutoModel(CompiledModel):
    """A compiled model whose profiles the server has chosen."""

    subject: Subject
    learned: Learned
    learned_path: Path

    @property
    def built_bytes(self) -> int:
        """The largest run, by the builder's figures where it gives any."""
        learned, sizes = self.learned, self.memory_plan.activation_bytes
        io_ratio = learned.survey.costs.io_bytes_per_element
        pairs = zip(sizes, learned.corners, strict=True)
        return max(
            learned.run_bytes if size is None else size + int(elements(corner) * io_ratio)
            for size, corner in pairs
        )

    def save(self) -> None:
        learned, folder = self.learned, self.learned_path.parent
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for path in _newest_first(folder)[_MAX_FILES_OF_MODEL - 1 :]:
                path.unlink()
        replace_if_writable(self.learned_path, _LEARNED.dump_json(learned))
        if not self.learned_path.exists():
            logger.warning("%s can't be written, so a restart forgets these profiles", folder)

    def has_moved(self, recent: Sequence[ShapeCount], device: Device) -> bool:
        """Says whether new profiles would suit this traffic clearly better. Nothing is run."""
        subject = replace(self.subject, traffic=[*recent, *self.learned.past])
        points = replace(subject, traffic=list(recent)).points()
        (proposal,) = propose([subject.demand(device.max_run_bytes or device.budget_bytes)], device)
        now = _share_near_opt(self.recipe.profiles, subject.space, points)
        then = _share_near_opt([each.profile for each in proposal.choices], subject.space, points)
        return then - now >= _MOVED_SHARE


_LEARNED = TypeAdapter(Learned)


def is_automatic(file: ModelFile, config: ModelConfig, runtime: Runtime) -> bool:
    """Says whether the server is to choose its profiles: it is asked to, or nothing gives them."""
    is_given = config.profiles or (config.gpu_profiles and not config.learns_profiles)
    if is_given or file.is_prebuilt or not runtime.compiler.capabilities.needs_ranges:
        return False
    try:
        recipe = with_ranks(as_served(file, config, runtime.server))
        if config.learns_profiles:
            return not recipe.profiles[0].is_bounded(recipe.profiles[0].ranges)
        bound_profiles(recipe, 1)
    except ConfigError as error:  # compiling it reports any other
        return isinstance(error, NeedsRangesError)
    return False


def device_of(
    server: ServerConfig, subject: Subject, room_bytes: int, max_run_bytes: int | None = None
) -> Device:
    """Describes a GPU on which this one model has `room_bytes` besides its weights."""
    room_bytes = max(room_bytes, max_run_bytes or 0)
    device = device_for("cuda", subject.weights_bytes + room_bytes, server.device.stream_count)
    return replace(device, max_run_bytes=max_run_bytes, headroom=_HEADROOM)


def compile_automatic(
    name: str,
    file: ModelFile,
    config: ModelConfig,
    text_length: int | None,
    runtime: Runtime,
    build: Callable[[ModelFile, ModelConfig], CompiledModel],
    learned: Learned | None,
) -> AutoModel:
    """Builds for what is given, or was stored, or else for ranges that are probed now."""
    file, server = runtime.hashed(file), runtime.server
    prober = Prober(with_ranks(runtime.exact_recipe(file, config)))
    path = _path_of(name, prober, text_length, runtime)
    room_bytes = (runtime.budget_bytes or sys.maxsize) - file.size_bytes

    def compiled(learned: Learned) -> AutoModel:
        profiles = learned.profiles
        if config.strategy or server.strategy is not Strategy.USER_MANAGED:
            profiles = tuple(each.model_copy(update={"strategy": None}) for each in profiles)
        model = build(file, config.model_copy(update={"profiles": profiles}))
        subject = Subject.of(prober, learned.survey, list(learned.traffic), text_length, server)
        model = AutoModel(**vars(model), subject=subject, learned=learned, learned_path=path)
        return _calibrated(model)

    if learned:
        return compiled(learned)
    if (stored := _read(path)) and stored.run_bytes + stored.kept_bytes <= room_bytes:
        return compiled(stored)
    # Another version of the model, or a larger budget, has still shown what callers send.
    stored = stored or next(filter(None, map(_read, _newest_first(path.parent))), None)
    logger.info("model '%s' has no ranges, so it is probed on the CPU", name)
    traffic = _doubted(stored.past if stored else ())
    traffic += sample_counts(prober, config.samples) if config.samples else []
    try:
        subject = Subject.probed(prober, traffic, text_length, server)
    except UnsupportedModelError as error:
        raise NeedsRangesError(
            f"TensorRT needs ranges, and none could be probed, since {error}"
        ) from None
    subject = replace(subject, why_pooled="other models may need the room")
    is_told = config.samples or own_shapes(prober, text_length)
    run_bytes = int(room_bytes * (_FIRST_SHARE_IF_TOLD if is_told else _FIRST_SHARE))
    model = fitted(
        subject, device_of(server, subject, room_bytes, run_bytes), compiled, lambda x: x
    )
    model.save()
    return model


def first_ranges(file: ModelFile, config: ModelConfig, runtime: Runtime) -> Profile | None:
    """Probes a model whose config lacks some ranges, to offer them. Raises if it can't be run."""
    prober = Prober(with_ranks(runtime.exact_recipe(file, config)))
    subject = Subject.probed(prober, [], None, runtime.server)
    room_bytes = (runtime.budget_bytes or sys.maxsize) - subject.weights_bytes
    ((_, proposal),) = solve([subject], device_of(runtime.server, subject, room_bytes))
    largest = max(proposal.choices, key=lambda each: each.run_bytes, default=None)
    return largest.profile if largest else None


def fitted(
    subject: Subject,
    device: Device,
    build: Callable[[Learned], T],
    model_of: Callable[[T], AutoModel],
) -> T:
    """Builds for a proposal, and for a smaller one if the builder's figures are over the limit."""
    room_bytes = device.max_run_bytes or device.budget_bytes - subject.weights_bytes
    for _ in range(_MAX_BUILDS_TO_FIT):
        ((subject, proposal),) = solve([subject], device)
        if not proposal.choices and subject.traffic:  # all of it is too large
            ((subject, proposal),) = solve([replace(subject, traffic=[])], device)
        if not proposal.choices:
            break
        model = model_of(built := build(_learned(subject, proposal)))
        if model.built_bytes <= room_bytes:
            return built
        subject = subject.rescaled(model.built_bytes / proposal.run_bytes * _SCALE_MARGIN)
    raise OutOfMemoryError(
        f"no ranges were found whose runs fit in the {format_size(max(room_bytes, 0))} that the "
        "memory budget leaves beside its weights. Raise --memory-budget"
    )


def _learned(subject: Subject, proposal: Proposal) -> Learned:
    space, points = subject.space, subject.points()
    covered = (x for x in points if points[x] and x not in proposal.left_out)
    frequent = sorted(covered, key=lambda each: -points[each])[:_MAX_STORED_SHAPES]
    return Learned(
        subject.profiles(proposal),
        replace(subject.survey, failures=()),
        tuple(ShapeCount(space.shapes_at(each), points[each]) for each in frequent),
        tuple(space.shapes_at(each.most) for each in proposal.choices),
        proposal.run_bytes,
        proposal.kept_bytes * subject.context_count,
    )


def _calibrated(model: AutoModel) -> AutoModel:
    """Scales the estimates from the CPU to what the builder has reported."""
    if (run_bytes := model.learned.run_bytes) < _LEAST_CALIBRATED_BYTES:
        return model
    subject = model.subject.rescaled(model.built_bytes / run_bytes)
    learned = replace(model.learned, survey=subject.survey, run_bytes=model.built_bytes)
    return replace(model, subject=subject, learned=learned)


def _doubted(counts: Iterable[ShapeCount]) -> list[ShapeCount]:
    return [replace(each, refused=each.count) for each in counts]


def _share_near_opt(
    profiles: Sequence[Profile], space: Space, points: Mapping[Point, int]
) -> float:
    opts = [
        {name: tuple(x.opt for x in own or () if x) for name, own in each.ranges.items()}
        for each in profiles
    ]
    sizes = [space.elements_of_row(space.nearest_point(each)) for each in opts]
    near = 0
    for point, count in points.items():
        if (index := choose(profiles, space, point)) is not None:
            small, large = sorted((sizes[index], space.elements_of_row(point)))
            near += count * (large <= _NEAR_FACTOR * small)
    return near / (sum(points.values()) or 1)


def _path_of(name: str, prober: Prober, text_length: int | None, runtime: Runtime) -> Path:
    """Returns a file for this content, in a folder for all versions with that name and inputs."""
    recipe = prober.recipe
    folder = key_of([], repr((name, prober.template.sizes, runtime.compiler.capabilities.name)))
    terms = (
        prober.template,
        own_shapes(prober, text_length),
        recipe.config.samples and sample_counts(prober, recipe.config.samples),
        open_max_rows(recipe.config, runtime.server),
        recipe.config.batching.enabled,
        recipe.config.options.force_dynamic_alloc,
    )
    file = key_of(recipe.file.digests, repr(terms))
    return runtime.server.cache_dir / FOLDER_NAME / folder / f"{file}.json"


def _newest_first(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob("*.json"), key=lambda each: -each.stat().st_mtime_ns)
    return []


def _read(path: Path) -> Learned | None:
    try:
        return _LEARNED.validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
