"""The bodies that describe the server, a model, and the backends."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from trtserve import __version__
from trtserve.api.http import schemas
from trtserve.backends.support import Status
from trtserve.compiler.precision import materializers
from trtserve.executor.executor import Device
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.checks.padding import PaddingVerdict
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.prepared import Prepared
from trtserve.repository.repository import Repository
from trtserve.spec.profiles import AxisRange, Profile, Strategy
from trtserve.spec.tensors import DTYPES
from trtserve.spec.views import ImageInput, TensorView, View

_UNCHECKED = Batching(False, "it is checked when the model first loads")
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]


def describe_server(name: str) -> schemas.ServerMetadata:
    return schemas.ServerMetadata(name=name, version=__version__, extensions=_EXTENSIONS)


async def describe_model(
    repository: Repository, name: str, version: str | None
) -> schemas.ModelMetadata:
    entry, source = repository.find_available(name, version)
    recipe = await repository.recipe(entry, source)
    view, model = recipe.view, entry.loaded(source.version)
    prepared = entry.any_prepared(source.version)
    measured = prepared.measured if prepared else None
    batching = model.batching if model else measured.batching if measured else _UNCHECKED
    padding = (measured and measured.padding) or _UNCHECKED
    requested = source.config.precision or repository.config.device.precision_mode
    if prepared:  # it may be the one for GPUs
        requested = prepared.compiled.recipe.config.precision or requested
    return schemas.ModelMetadata(
        name=name,
        versions=[version] if version else list(entry.sources),
        platform=repository.backend_for(source).capabilities.platform,
        inputs=_tensors(view.listed_inputs),
        optional_inputs=_tensors(each for each in view.inputs.values() if each.spec.optional),
        outputs=_tensors(view.outputs.values()),
        batching=_finding(batching),
        padding=_finding(padding) if recipe.padding else None,
        images={name: _image(each) for name, each in view.images.items()} or None,
        commit=source.location.commit if isinstance(source.location, HubFile) else None,
        precision=_precision(requested, prepared),
        profiles=[_profile(each, view) for each in recipe.profiles],
    )


def describe_backends(devices: Sequence[Device]) -> schemas.Capabilities:
    backends = {each.backend.capabilities.name: each.backend.capabilities for each in devices}
    return schemas.Capabilities(
        backends=[
            schemas.BackendCapabilities(
                name=name,
                version=backend.version,
                devices=[x.info.id for x in devices if x.backend.capabilities.name == name],
                datatypes=[each for each in DTYPES if each in backend.datatypes],
                strategies=[each for each in Strategy if each in backend.strategies],
                materializers=materializers.names(
                    with_lossy=backend.options["precision_mode"].status is Status.APPLIED
                ),
                options={
                    key: schemas.OptionSupport(status=each.status, reason=each.reason)
                    for key, each in sorted(backend.options.items())
                },
            )
            for name, backend in backends.items()
        ]
    )


def _finding(found: Batching | PaddingVerdict) -> schemas.BatchingMetadata:
    return schemas.BatchingMetadata(enabled=found.enabled, reason=found.reason)


def _image(image: ImageInput) -> schemas.ImageMetadata:
    size = [image.height, image.width]
    return schemas.ImageMetadata(size=size, resize=image.resize, max_pixels=image.max_pixels)


def _precision(requested: str, prepared: Prepared | None) -> schemas.PrecisionMetadata:
    check = prepared.check if prepared else None
    return schemas.PrecisionMetadata(
        name=prepared.compiled.precision if prepared else requested,
        requested=requested,
        error=check.deviation.error if check and check.deviation else None,
        checked_on=check.inputs if check and check.deviation else None,
    )


def _profile(profile: Profile, view: View) -> schemas.ProfileMetadata:
    inputs = {name: _ranges(tensor, profile.ranges[name]) for name, tensor in view.inputs.items()}
    return schemas.ProfileMetadata(name=profile.name, strategy=profile.strategy, inputs=inputs)


def _ranges(tensor: TensorView, own: Sequence[AxisRange | None] | None) -> schemas.InputRanges:
    spec = tensor.spec
    if spec.axes is not None and not spec.is_shape:
        own = _as_sent(tensor, own)
    points = {
        point: [getattr(bounds, point) if bounds else -1 for bounds in own]
        for point in AxisRange._fields
        if own is not None
    }
    names = None if spec.axes is None else [axis.name or "" for axis in spec.axes]
    return schemas.InputRanges(axes=names, holds_shape=spec.is_shape, **points)


def _as_sent(tensor: TensorView, own: Sequence[AxisRange | None] | None) -> list[AxisRange | None]:
    """A config may reshape an input, or fix an axis that the model leaves dynamic."""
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


def _tensors(tensors: Iterable[TensorView]) -> list[schemas.TensorMetadata]:
    return [
        schemas.TensorMetadata(name=spec.name, datatype=spec.datatype, shape=spec.wire_shape)
        for spec in (each.spec for each in tensors)
    ]
