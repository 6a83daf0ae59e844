"""Snapshots that describe a model, the repository's index and the backends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import chain, repeat
from typing import NamedTuple

from pydantic import BaseModel, Field

from trtserve.backends.contract import Recipe
from trtserve.backends.support import Status
from trtserve.compiler.precision import materializers
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.executor.declared import declared_batching
from trtserve.executor.executor import DeviceExecutor
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.checks.padding import PaddingVerdict
from trtserve.repository import servable as servables
from trtserve.repository.artifact import Artifact
from trtserve.repository.discovery.hub import SCHEME, HubFile
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import compilers_for
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Servable
from trtserve.spec.classes import Activation, Classes
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import DTYPES
from trtserve.spec.views import ImageInput, TensorView, View

_UNCHECKED = Batching(False, "it is checked when the model first loads")


class State(StrEnum):
    """A model's state in the repository's index, in Triton's words."""

    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"


_INDEX_STATES = {
    servables.State.LOADING: State.LOADING,
    servables.State.READY: State.READY,
    servables.State.RELOADING: State.READY,
    servables.State.UNLOADING: State.UNLOADING,
}


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(json_schema_extra={"enum": list(DTYPES)})
    shape: list[int] = Field(description="-1 is a dynamic axis.")


class BatchingMetadata(BaseModel):
    enabled: bool
    reason: str


class PrecisionMetadata(BaseModel):
    name: str = Field(description="What `adaptive` has chosen, once the model is compiled.")
    requested: str
    error: float | None = Field(None, description="Against the original, if it was checked.")
    checked_on: str | None = None


class InputRanges(BaseModel):
    """The shapes that a profile takes for one input, as clients send it.

    -1 is an open-ended axis, and an input of any rank has no ranges.
    """

    axes: list[str] | None = Field(None, description="Their names, each empty if it has none.")
    min: list[int] | None = None
    opt: list[int] | None = None
    max: list[int] | None = None
    holds_shape: bool = Field(description="The ranges bound its values, which are a shape.")


class ProfileMetadata(BaseModel):
    name: str
    strategy: Strategy
    inputs: dict[str, InputRanges]


class ImageMetadata(BaseModel):
    size: list[int] = Field(
        description="The tensor's height and width. -1: it follows the picture."
    )
    resize: str
    max_pixels: int


class ClassesMetadata(BaseModel):
    labels: list[str] = Field(description="In the order of `probs`. Empty if it names none.")
    activation: Activation | None = Field(description="None: softmax, or a lone class's sigmoid.")


class TaskModel(NamedTuple):
    """A model that can be called under /v1."""

    name: str
    task: str
    hub_name: str | None


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    optional_inputs: list[TensorMetadata] = Field(description="A request may leave these out.")
    outputs: list[TensorMetadata]
    batching: BatchingMetadata
    padding: BatchingMetadata | None = Field(None, description="With `batching.pad`, or `text`.")
    images: dict[str, ImageMetadata] | None = Field(
        None, description="The inputs that also take JPEG, PNG and WebP files, if there are any."
    )
    classes: ClassesMetadata | None = Field(None, description="For `/v1/classify`.")
    commit: str | None = Field(
        None, description="For a model from the hub: the commit that it is pinned to."
    )
    precision: PrecisionMetadata | None = Field(None, description="Only an engine has one.")
    profiles: list[ProfileMetadata]


class OptionSupport(BaseModel):
    status: Status
    reason: str


class BackendCapabilities(BaseModel):
    name: str
    version: str
    devices: list[str]
    datatypes: list[str]
    strategies: list[Strategy]
    materializers: list[str]
    options: dict[str, OptionSupport] = Field(description="Each device setting and engine option.")


class Capabilities(BaseModel):
    backends: list[BackendCapabilities]


class IndexRow(BaseModel):
    """One row of the repository's index. A model that has never been loaded has only its name."""

    name: str
    version: str | None = None
    state: State | None = None
    reason: str | None = None


def index_rows(repository: Repository) -> Iterator[IndexRow]:
    for name in repository.names():
        servable = repository.servables.get(name)
        if servable is None or (status := servable.status).state is servables.State.NEW:
            yield IndexRow(name=name)
            continue
        sources, stats = servable.sources, servable.stats
        for version in stats or [None]:
            if version is None or version in sources:
                state = _INDEX_STATES.get(status.state, State.UNAVAILABLE)
                reason = status.reason or None
                if state is State.READY and (fault := repository.why_not_serving(servable)):
                    state, reason = State.UNAVAILABLE, fault
            else:
                state, reason = State.UNAVAILABLE, "unloaded"
                if not stats[version].loads:  # a new one, which has failed
                    reason = status.reason or reason
            yield IndexRow(name=name, version=version, state=state, reason=reason)


def task_models(repository: Repository) -> Iterator[TaskModel]:
    for name in sorted(repository.servables):
        with suppress(TrtserveError):
            source = repository.find_available(name, None)[1]
            if task := source.config.task:
                yield TaskModel(name, task, source.hub_name)


def name_under_v1(repository: Repository, name: str) -> str:
    """Returns the name that a model is served under, given that or its full name on the hub."""
    if "/" not in name:
        return name
    sources = (x for each in repository.servables.values() for x in each.sources.values())
    names = sorted({each.name for each in sources if each.hub_name == name})
    if len(names) > 1:
        raise InvalidRequestError(
            f"{name} is served as {' and as '.join(names)}. Name one of those"
        )
    # One that couldn't be read has no source, and its caller should still hear why.
    failed = repository.servables.get(name.partition("/")[2])
    if not names and failed and not failed.sources and f"{SCHEME}{name}" in failed.status.reason:
        return failed.name
    return names[0] if names else name


def describe_model(
    repository: Repository,
    servable: Servable,
    source: ModelSource,
    recipe: Recipe,
    version: str | None,
) -> ModelMetadata:
    backend = compilers_for(source, [each.backend for each in repository.devices])[0]
    view, model = recipe.view, servable.loaded(source.version)
    artifact = servable.artifact(source.version)
    measured = artifact.measured if artifact else None
    batching = model.batching if model else measured.batching if measured else _UNCHECKED
    padding = (measured and measured.padding) or _UNCHECKED
    requested = source.config.precision or repository.config.device.precision_mode
    if artifact:  # it may be the one for GPUs
        requested = artifact.compiled.recipe.config.precision or requested
    return ModelMetadata(
        name=servable.name,
        versions=[version] if version else list(servable.sources),
        platform=backend.capabilities.platform,
        inputs=_tensors(view.listed_inputs),
        optional_inputs=_tensors(each for each in view.inputs.values() if each.spec.optional),
        outputs=_tensors(view.outputs.values()),
        batching=_finding(batching),
        padding=_finding(padding) if recipe.padding else None,
        images={name: _image(each) for name, each in view.images.items()} or None,
        classes=_classes(view.classes) if view.classes else None,
        commit=source.location.commit if isinstance(source.location, HubFile) else None,
        precision=_precision(requested, artifact),
        profiles=[_profile(each, view) for each in recipe.profiles],
    )


def describe_declared(
    servable: Servable, source: ModelSource, view: View, version: str | None
) -> ModelMetadata:
    """Describes a Python model or an ensemble."""
    described = servable.described.get(source.version)
    config = described.completed.config if described else source.config
    return ModelMetadata(
        name=servable.name,
        versions=[version] if version else list(servable.sources),
        platform=config.own_platform,
        inputs=_tensors(view.listed_inputs),
        optional_inputs=_tensors(each for each in view.inputs.values() if each.spec.optional),
        outputs=_tensors(view.outputs.values()),
        batching=_finding(declared_batching(config, view)),
        padding=None,
        images=None,
        classes=None,
        commit=None,
        precision=None,
        profiles=[],
    )


def describe_backends(devices: Sequence[DeviceExecutor]) -> Capabilities:
    backends = {each.backend.capabilities.name: each.backend.capabilities for each in devices}
    return Capabilities(
        backends=[
            BackendCapabilities(
                name=name,
                version=backend.version,
                devices=[x.info.id for x in devices if x.backend.capabilities.name == name],
                datatypes=[each for each in DTYPES if each in backend.datatypes],
                strategies=[each for each in Strategy if each in backend.strategies],
                materializers=materializers.names(
                    with_lossy=backend.options["precision_mode"].status is Status.APPLIED
                ),
                options={
                    key: OptionSupport(status=each.status, reason=each.reason)
                    for key, each in sorted(backend.options.items())
                },
            )
            for name, backend in backends.items()
        ]
    )


def _finding(found: Batching | PaddingVerdict) -> BatchingMetadata:
    return BatchingMetadata(enabled=found.enabled, reason=found.reason)


def _image(image: ImageInput) -> ImageMetadata:
    size = [image.height, image.width]
    return ImageMetadata(size=size, resize=image.resize, max_pixels=image.max_pixels)


def _classes(classes: Classes) -> ClassesMetadata:
    return ClassesMetadata(labels=list(classes.labels), activation=classes.activation)


def _precision(requested: str, artifact: Artifact | None) -> PrecisionMetadata:
    check = artifact.check if artifact else None
    return PrecisionMetadata(
        name=artifact.compiled.precision if artifact else requested,
        requested=requested,
        error=check.deviation.error if check and check.deviation else None,
        checked_on=check.inputs if check and check.deviation else None,
    )


def _profile(profile: Profile, view: View) -> ProfileMetadata:
    inputs = {name: _ranges(tensor, profile.ranges[name]) for name, tensor in view.inputs.items()}
    return ProfileMetadata(name=profile.name, strategy=profile.strategy, inputs=inputs)


def _ranges(tensor: TensorView, own: Sequence[AxisRange | None] | None) -> InputRanges:
    spec = tensor.spec
    if spec.axes is not None and not spec.is_shape:
        own = _as_sent(tensor, own)
    points = {
        point: [getattr(bounds, point) if bounds else -1 for bounds in own]
        for point in AxisRange._fields
        if own is not None
    }
    names = None if spec.axes is None else [axis.name or "" for axis in spec.axes]
    return InputRanges(axes=names, holds_shape=spec.is_shape, **points)


def _as_sent(tensor: TensorView, own: Sequence[AxisRange | None] | None) -> list[AxisRange | None]:
    """Returns an input's ranges as clients send it: a config may reshape it, or fix an axis."""
    sent = tensor.spec.wire_shape
    if tensor.model_shape is None:
        pairs = zip(sent, chain(own or (), repeat(None)), strict=False)
        return [_narrowed(bounds, size) for size, bounds in pairs]
    pairs = zip(tensor.model_shape, own or (), strict=False)
    dynamic = (bounds for size, bounds in pairs if size == -1)
    return [next(dynamic, None) if size == -1 else AxisRange(size, size, size) for size in sent]


def _narrowed(bounds: AxisRange | None, size: int) -> AxisRange | None:
    if size == -1 or (bounds and not bounds.min <= size <= bounds.max):
        return bounds
    return AxisRange(size, size, size)


def _tensors(tensors: Iterable[TensorView]) -> list[TensorMetadata]:
    return [
        TensorMetadata(name=spec.name, datatype=spec.datatype, shape=spec.wire_shape)
        for spec in (each.spec for each in tensors)
    ]
