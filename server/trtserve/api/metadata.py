"""The bodies that describe the server, a model, and the backends."""

from collections.abc import Iterable, Sequence

from trtserve import __version__
from trtserve.api import schemas
from trtserve.backends.support import Status
from trtserve.profiles import Strategy
from trtserve.repository.prepared import Prepared
from trtserve.repository.repository import Repository
from trtserve.runtime import materializers
from trtserve.runtime.batching_check import Batching
from trtserve.scheduling.device import Device
from trtserve.tensors import DTYPES
from trtserve.views import TensorView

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


def describe_server() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(name="trtserve", version=__version__, extensions=_EXTENSIONS)


async def describe_model(
    repository: Repository, name: str, version: str | None
) -> schemas.ModelMetadata:
    entry, source = repository.find_available(name, version)
    view, model = await repository.view(entry, source), entry.loaded(source.version)
    prepared = entry.any_prepared(source.version)
    batching = prepared.measured.batching if prepared and prepared.measured else _UNCHECKED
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
        batching=schemas.BatchingMetadata(**vars(model.batching if model else batching)),
        precision=_precision(requested, prepared),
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


def _precision(requested: str, prepared: Prepared | None) -> schemas.PrecisionMetadata:
    check = prepared.check if prepared else None
    return schemas.PrecisionMetadata(
        name=prepared.compiled.precision if prepared else requested,
        requested=requested,
        error=check.deviation.error if check and check.deviation else None,
        checked_on=check.inputs if check and check.deviation else None,
    )


def _tensors(tensors: Iterable[TensorView]) -> list[schemas.TensorMetadata]:
    return [
        schemas.TensorMetadata(name=spec.name, datatype=spec.datatype, shape=spec.wire_shape)
        for spec in (each.spec for each in tensors)
    ]
