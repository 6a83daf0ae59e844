"""The bodies that describe a model, and the backends."""

from collections.abc import Iterable, Sequence

from trtserve.api import schemas
from trtserve.backends.support import Status
from trtserve.profiles import Strategy
from trtserve.repository.prepared import Prepared
from trtserve.repository.repository import Repository
from trtserve.runtime import materializers
from trtserve.runtime.batching_check import Batching
from trtserve.scheduling.device import Device
from trtserve.tensors import DTYPES, TensorSpec

_UNCHECKED = Batching(False, "it is checked when the model first loads")


async def describe_model(
    repository: Repository, name: str, version: str | None
) -> schemas.ModelMetadata:
    entry = repository.find(name)
    source = entry.source(version)
    entry.require_available(version)
    model = entry.loaded(source.version)
    signature = model.signature if model else await repository.signature(entry, source)
    prepared = entry.any_prepared(source.version)
    batching = prepared.measured.batching if prepared and prepared.measured else _UNCHECKED
    requested = source.config.precision or repository.config.device.precision_mode
    return schemas.ModelMetadata(
        name=name,
        versions=list(entry.sources),
        platform=repository.backend_for(source).capabilities.platform,
        inputs=_tensors(signature.required_inputs),
        optional_inputs=_tensors(spec for spec in signature.inputs if spec.optional),
        outputs=_tensors(signature.outputs),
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


def _tensors(specs: Iterable[TensorSpec]) -> list[schemas.TensorMetadata]:
    return [
        schemas.TensorMetadata(name=spec.name, datatype=spec.datatype, shape=spec.wire_shape)
        for spec in specs
    ]
