"""`profiles: auto`: what has been learned of a model, and the file that keeps it over a restart."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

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
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Shape
from trtserve.spec.traffic import ShapeCount
from trtserve.tuner.prober import Prober
from trtserve.tuner.room import Room, forced_strategy
from trtserve.tuner.search import Survey
from trtserve.tuner.solver import Device, Proposal, choose, propose
from trtserve.tuner.space import Point, Shapes, Space, elements, hull
from trtserve.tuner.subject import Subject, device_for, own_shapes, sample_counts, solve
from trtserve.units import format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FOLDER_NAME = "profiles-v1"
_HEADROOM = 1.5  # more than `tune` gives, since outgrowing it costs a rebuild
_SHARE_ON_A_GUESS = 0.25  # of the room, for ranges that no traffic has asked for
_STORED_SLACK = 1.2  # the default budget follows what is free, so it differs from start to start
_MAX_BUILDS_TO_FIT = 4
_SCALE_MARGIN = 1.05
_LEAST_CALIBRATED_BYTES = 2 << 20  # in a smaller run, a library's fixed overhead would be scaled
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
    file_name: str  # a start in a smaller room begins a file of its own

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
        return [*faded, *(ShapeCount(each, 0) for each in self.ends)]

    @property
    def ends(self) -> list[dict[str, Shape]]:
        space = self.survey.space
        return [space.shapes_at(space.least), *self.corners]


@dataclass(frozen=True, kw_only=True)
class AutoModel(CompiledModel):
    """A compiled model whose profiles the server has chosen."""

    subject: Subject
    learned: Learned
    room: Room
    learned_folder: Path

    def save(self) -> None:
        folder, path = self.learned_folder, self.learned_folder / self.learned.file_name
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for old in _newest_first(folder)[_MAX_FILES_OF_MODEL - 1 :]:
                old.unlink()
        replace_if_writable(path, _LEARNED.dump_json(self.learned))
        if not path.exists():
            logger.warning("%s can't be written, so a restart forgets these profiles", folder)

    def device(self, server: ServerConfig, subject: Subject, room: Room | None = None) -> Device:
        """Describes what its next profiles may take, which is never less than these have."""
        corners = map(subject.space.nearest_point, self.learned.corners)
        present_bytes = max(self.learned.run_bytes, *map(subject.run_bytes, corners))
        room, config = room or self.room, subject.prober.recipe.config
        run_bytes = room.max_run_bytes(subject.weights_bytes, config, server, is_told=False)
        return _device(server, subject, room, max(run_bytes, present_bytes))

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


class Site(NamedTuple):
    """Where a model with automatic profiles is compiled."""

    room: Callable[[], Room]
    # It gives a compiled model's activation bytes by profile, where the builder has not.
    measure: Callable[[CompiledModel], Sequence[int | None]] | None = None
    learned: Learned | None = None  # for a rebuild


def compile_automatic(
    name: str,
    file: ModelFile,
    config: ModelConfig,
    text_length: int | None,
    runtime: Runtime,
    build: Callable[[ModelFile, ModelConfig], CompiledModel],
    site: Site,
) -> AutoModel:
    """Builds for what is given, or was stored, or else for ranges that are probed now."""
    file, server, room = runtime.hashed(file), runtime.server, site.room()
    prober = Prober(with_ranks(runtime.exact_recipe(file, config)))
    folder, key = _place_of(name, prober, text_length, runtime)

    def compiled(learned: Learned, *, is_new: bool = True) -> AutoModel:
        profiles = learned.profiles
        if forced_strategy(config, server):
            profiles = tuple(each.model_copy(update={"strategy": None}) for each in profiles)
        model = build(file, config.model_copy(update={"profiles": profiles}))
        if is_new:
            sizes: Sequence[int | None] = model.memory_plan.activation_bytes
            learned = _calibrated(
                learned, site.measure(model) if None in sizes and site.measure else sizes
            )
        subject = Subject.of(prober, learned.survey, list(learned.traffic), text_length, server)
        return AutoModel(
            **vars(model), subject=subject, learned=learned, room=room, learned_folder=folder
        )

    if site.learned:
        return compiled(site.learned)
    is_told = bool(config.samples or own_shapes(prober, text_length))
    run_bytes = room.max_run_bytes(file.size_bytes, config, server, is_told=is_told)
    stored = list(filter(None, map(_read, _newest_first(folder))))
    fitting = [
        x
        for x in stored
        if x.file_name.startswith(key) and x.run_bytes <= run_bytes * _STORED_SLACK
    ]
    if fitting := [x for x in fitting if x.run_bytes <= (room.pool_bytes or x.run_bytes)]:
        return compiled(max(fitting, key=lambda each: each.run_bytes), is_new=False)

    logger.info("model '%s' has no ranges, so it is probed on the CPU", name)
    # Another version of the model, or a larger budget, has still shown what callers send.
    traffic = _doubted(stored[0].past) if stored and stored[0].traffic else []
    traffic += sample_counts(prober, config.samples) if config.samples else []
    try:
        subject = Subject.probed(prober, traffic, text_length, server)
    except UnsupportedModelError as error:
        raise NeedsRangesError(
            f"TensorRT needs ranges, and none could be probed, since {error}"
        ) from None
    # The guess stands in for whatever of the past this room is too small for.
    guesses = bool(stored and stored[0].traffic)
    subject = replace(subject, why_pooled="other models may need the room", guesses=guesses)
    if not (traffic or is_told):
        run_bytes = min(run_bytes, int(room.free_bytes(file.size_bytes) * _SHARE_ON_A_GUESS))
    device = _device(server, subject, room, max(run_bytes, 1))
    model = fitted(subject, device, f"{key}-{run_bytes}.json", compiled, lambda each: each)
    model.save()
    return model


def first_ranges(file: ModelFile, config: ModelConfig, runtime: Runtime) -> Profile | None:
    """Probes a model whose config lacks some ranges, to offer them. Raises if it can't be run."""
    prober, room = (
        Prober(with_ranks(runtime.exact_recipe(file, config))),
        Room(runtime.budget_bytes),
    )
    subject = Subject.probed(prober, [], None, runtime.server)
    run_bytes = int(room.free_bytes(subject.weights_bytes) * _SHARE_ON_A_GUESS)
    ((_, proposal),) = solve([subject], _device(runtime.server, subject, room, max(run_bytes, 1)))
    largest = max(proposal.choices, key=lambda each: each.run_bytes, default=None)
    return largest.profile if largest else None


def fitted(
    subject: Subject,
    device: Device,
    file_name: str,
    build: Callable[[Learned], T],
    model_of: Callable[[T], AutoModel],
) -> T:
    """Builds for a proposal, and for a smaller one if the device's figures are over the limit."""
    assert device.max_run_bytes is not None
    for _ in range(_MAX_BUILDS_TO_FIT):
        ((subject, proposal),) = solve([subject], device)
        if not proposal.choices and subject.traffic:  # all of it is too large
            ((subject, proposal),) = solve([replace(subject, traffic=[])], device)
        if not proposal.choices:
            break
        built = build(_learned(subject, proposal, file_name))
        if (run_bytes := model_of(built).learned.run_bytes) <= device.max_run_bytes:
            return built
        subject = subject.rescaled(run_bytes / proposal.run_bytes * _SCALE_MARGIN)
    raise OutOfMemoryError(
        f"no ranges were found whose runs fit in {format_size(device.max_run_bytes)}, which is its "
        "share of the memory budget. Raise --memory-budget, or write its `profiles`"
    )


def _device(server: ServerConfig, subject: Subject, room: Room, run_bytes: int) -> Device:
    free_bytes = max(room.free_bytes(subject.weights_bytes), run_bytes)
    device = device_for("cuda", subject.weights_bytes + free_bytes, server.device.stream_count)
    return replace(device, max_run_bytes=run_bytes, headroom=_HEADROOM)


def _learned(subject: Subject, proposal: Proposal, file_name: str) -> Learned:
    space, points = subject.space, subject.points()
    covered = (x for x in points if points[x] and x not in proposal.left_out)
    frequent = sorted(covered, key=lambda each: -points[each])[:_MAX_STORED_SHAPES]
    return Learned(
        subject.profiles(proposal),
        replace(subject.survey, failures=()),
        tuple(ShapeCount(space.shapes_at(each), points[each]) for each in frequent),
        tuple(space.shapes_at(each.most) for each in proposal.choices),
        proposal.run_bytes,
        file_name,
    )


def _calibrated(learned: Learned, activation_bytes: Sequence[int | None]) -> Learned:
    """Replaces the estimate from the CPU by TensorRT's figure, and scales the costs to match."""
    survey, pairs = learned.survey, zip(activation_bytes, learned.corners, strict=True)
    io_ratio = survey.costs.io_bytes_per_element
    run_bytes = max(
        learned.run_bytes if size is None else size + int(elements(corner) * io_ratio)
        for size, corner in pairs
    )
    if learned.run_bytes >= _LEAST_CALIBRATED_BYTES:
        survey = replace(survey, costs=survey.costs.scaled(run_bytes / learned.run_bytes))
    return replace(learned, survey=survey, run_bytes=run_bytes)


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


def _place_of(
    name: str, prober: Prober, text_length: int | None, runtime: Runtime
) -> tuple[Path, str]:
    """Returns the folder of all versions with that name and inputs, and a key for this one."""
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
    return runtime.server.cache_dir / _FOLDER_NAME / folder, key_of(
        recipe.file.digests, repr(terms)
    )


def _newest_first(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob("*.json"), key=lambda each: -each.stat().st_mtime_ns)
    return []


def _read(path: Path) -> Learned | None:
    try:
        return _LEARNED.validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
