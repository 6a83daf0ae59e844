"""The body of GET /v2/status/models/NAME: a model's shapes against its profiles, and its steps.

It reads only what the server already has in memory, so asking never loads or compiles a model.
"""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from trtserve.backends.contract import Recipe
from trtserve.compiler.resolve.config import open_max_rows
from trtserve.compiler.validation import Fitter, Leeway
from trtserve.errors import InvalidRequestError, OutsideProfilesError
from trtserve.executor.instance import ModelInstance
from trtserve.observability.turns import Turns
from trtserve.repository.artifact import Artifact
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES, Shape
from trtserve.spec.traffic import ShapeCount

_LISTED_SHAPES = 12  # of those that fit, and as many again of those that don't


class Fate(StrEnum):
    """What the present profiles make of a request of some shapes, if it comes alone."""

    FITS = "fits"
    PADDED = "padded"  # up to where a profile starts
    SPLIT = "split"  # into runs of fewer rows
    OUTSIDE = "outside"  # no profile takes it
    INVALID = "invalid"  # the model's own inputs don't take it


@dataclass(frozen=True, kw_only=True)
class ShapeUse:
    inputs: dict[str, Shape]
    least: dict[str, Shape] | None = None  # if shapes were merged. `inputs` are then the largest.
    count: int
    refused: int  # of those, the ones that got no answer
    fate: Fate | None = None  # absent if it has no profiles yet, or shapes alone don't tell
    profile: str | None = None


@dataclass(frozen=True)
class ProfileUse:
    profile: str
    strategy: Strategy
    ranges: dict[str, str]  # by input, such as "[1..8, 17..64]"
    requests: int  # of those so far, the ones that it would take


@dataclass(frozen=True, kw_only=True)
class StepWiring:
    step: int
    model: str
    version: str | None = None  # by default, the highest
    takes: list[str]  # the ensemble's tensors
    gives: list[str]


@dataclass(frozen=True, kw_only=True)
class TuneCommand:
    """What to give `trtserve tune`, beside --url. It names files, and never the way to them."""

    arguments: list[str]
    beside: str | None = None  # it is run from the folder that holds this
    omits_server_config: bool  # the model has an entry there, which this doesn't read
    can_write: bool  # its profiles come from a config.yaml, which --write can edit


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """It is of the highest version. The shapes are those of all versions' requests."""

    model: str
    requests: int  # whose shapes were counted
    outside_requests: int  # of those, the ones that no profile would take
    shapes: list[ShapeUse]  # the most frequent first
    unlisted_shapes: int
    profiles: list[ProfileUse]  # none until it has been compiled
    learns_profiles: bool
    steps: list[StepWiring]
    tune: TuneCommand | None = None
    why_not_tuned: str | None = None


def model_report(repository: Repository, name: str) -> ModelReport:
    """Describes one model. Call it off the event loop, since it pauses."""
    servable = repository.find(name)
    source = next(reversed(servable.sources.values()), None)
    artifact = servable.artifact(source.version) if source else None
    recipe = artifact.compiled.recipe if artifact else None
    fitter = _fitter(repository, servable, artifact) if artifact else None
    uses = [_use(each, recipe, fitter) for each in Turns().over(servable.shapes.counts())]
    taken = Counter[str | None]()
    for each in uses:
        taken[each.profile] += each.count
    misfits = [each for each in uses if each.fate in (Fate.OUTSIDE, Fate.INVALID)]
    others = [each for each in uses if each.fate not in (Fate.OUTSIDE, Fate.INVALID)]
    listed = sorted(others[:_LISTED_SHAPES] + misfits[:_LISTED_SHAPES], key=lambda x: -x.count)
    why_not_tuned = _why_not_tuned(source, recipe, uses)
    return ModelReport(
        model=name,
        requests=taken.total(),
        outside_requests=sum(each.count for each in misfits if each.fate is Fate.OUTSIDE),
        shapes=listed,
        unlisted_shapes=len(uses) - len(listed),
        profiles=_profiles(recipe, taken) if recipe else [],
        learns_profiles=servable.learns_profiles,
        steps=_steps(source) if source else [],
        tune=_tune_command(repository, source) if source and not why_not_tuned else None,
        why_not_tuned=why_not_tuned,
    )


def _fitter(repository: Repository, servable: Servable, artifact: Artifact) -> Fitter:
    """Returns the loaded model's own, or else one that decides as its last load did."""
    if isinstance(instance := servable.loaded(artifact.source.version), ModelInstance):
        return instance.fitter
    recipe, leeway = artifact.compiled.recipe, Leeway()
    if measured := artifact.measured:
        declared, verdict, batching = recipe.padding, measured.padding, measured.batching
        padding = verdict.apply(declared) if declared and verdict else None
        leeway = Leeway(padding, batching.enabled, tried_rows=batching.max_rows)
    rows, sizes = open_max_rows(recipe.config, repository.config), [0] * len(recipe.profiles)
    return Fitter(recipe.signature, recipe.profiles, sizes, rows, recipe.view, leeway)


def _use(seen: ShapeCount, recipe: Recipe | None, fitter: Fitter | None) -> ShapeUse:
    fate = profile = None
    if recipe and fitter and not any(each.is_shape for each in recipe.signature.inputs):
        fate, profile = _fate(seen.inputs, recipe, fitter)
    return ShapeUse(**vars(seen), fate=fate, profile=profile)


def _fate(shapes: Mapping[str, Shape], recipe: Recipe, fitter: Fitter) -> tuple[Fate, str | None]:
    known = recipe.view.all_inputs
    if not shapes.keys() <= known.keys():
        return Fate.INVALID, None
    try:
        fit = fitter.fit(
            {
                name: np.broadcast_to(np.empty((), DTYPES[known[name].spec.datatype]), shape)
                for name, shape in shapes.items()
            }
        )
    except OutsideProfilesError:
        return Fate.OUTSIDE, None
    except (InvalidRequestError, ValueError):  # merged shapes may be too large even for a view
        return Fate.INVALID, None
    fate = Fate.PADDED if fit.run_length > fit.length else Fate.FITS
    if fit.piece_rows:
        fate, fit = Fate.SPLIT, fitter.piece(fit, fit.rows)
    index = fitter.choose_profile(fit.shapes)
    return fate, None if index is None else recipe.profiles[index].name


def _profiles(recipe: Recipe, taken: Counter[str | None]) -> list[ProfileUse]:
    names = [each.name for each in recipe.signature.required_inputs]
    return [
        ProfileUse(each.name, each.strategy, {x: each.describe(x) for x in names}, taken[each.name])
        for each in recipe.profiles
    ]


def _steps(source: ModelSource) -> list[StepWiring]:
    ensemble = source.config.ensemble
    return [
        StepWiring(
            step=number,
            model=each.model,
            version=None if each.version is None else str(each.version),
            takes=list(each.inputs.values()),
            gives=list(each.outputs.values()),
        )
        for number, each in enumerate(ensemble.steps if ensemble else (), 1)
    ]


def _why_not_tuned(
    source: ModelSource | None, recipe: Recipe | None, uses: list[ShapeUse]
) -> str | None:
    """Gives what `tune` would refuse it for, as far as that is known without probing it."""
    if source is None:
        return "its config can't be read"
    config = source.config
    if not config.is_engine:
        kind = "an ensemble" if config.ensemble else f"run by the {config.backend} backend"
        return f"it is {kind}, and only an engine has profiles"
    if all(each.fate is Fate.INVALID for each in uses):
        return f"it has had no {'valid ' * bool(uses)}requests yet"
    if recipe is None:
        return "it hasn't been compiled"
    if recipe.file.is_prebuilt:
        return "it is a prebuilt plan, whose ranges were fixed when it was built"
    if config.options.const_shape or any(each.is_shape for each in recipe.signature.inputs):
        return "with `const_shape`, or an input that holds a shape, profiles are written by hand"
    if config.preferred_profiles:
        return "its `preferred_profiles` would point at other profiles"
    if all(x.axes is not None and -1 not in x.wire_shape for x in recipe.signature.required_inputs):
        return "all its input shapes are fixed"
    return None


def _tune_command(repository: Repository, source: ModelSource) -> TuneCommand:
    backend = repository.devices[0].backend.capabilities
    flags = ["--device=cpu"] if backend.device_kind == "cpu" else [f"--backend={backend.name}"]
    if backend.name == "tensorrt-lean":  # which can't build a proposal
        flags = []
    overlay, config_path = source.overlay, source.server_config_path
    entries = repository.config.models.values()
    # Without the server's command line, its config can be read only if it names every source.
    if overlay and config_path and all(each.source or each.ensemble for each in entries):
        return TuneCommand(
            arguments=[*flags, "--config", f"./{config_path.name}"],
            beside=config_path.name,
            omits_server_config=False,
            can_write=False,
        )

    place = source.pretrained.root if source.pretrained else source.location
    if source.folder and not (overlay and overlay.config.source):
        place = source.folder
    if isinstance(place, HubFile):
        beside, given, own_name = None, str(place), place.repo
    else:
        path = Path(os.path.abspath(place))  # noqa: PTH100, since a link keeps its own name
        beside, given = path.name, f"./{path.name}"
        own_name = path.name if source.folder or source.pretrained else path.stem
    if own_name != source.name:
        given = f"{source.name}={given}"
    return TuneCommand(
        arguments=[*flags, *["--"] * given.startswith("-"), given],
        beside=beside,
        omits_server_config=bool(overlay),
        can_write=place == source.folder and source.config_path is not None,
    )
