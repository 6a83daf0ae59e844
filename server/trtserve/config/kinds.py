"""Which keys of a model's config belong to an engine, to a Python model and to an ensemble."""

from collections.abc import Iterator

from trtserve.config.model import ModelConfig
from trtserve.errors import Fault

_OF_ALL = {"versions", "pinned", "max_batch_size", "inputs", "outputs", "queue"}
_ONLY_OF_CODE = {"backend", "python", "instances", "memory_bytes", "parameters", "calls"}
_OF_CODE = _OF_ALL | _ONLY_OF_CODE
_OF_CODE |= {"filename", "device", "replicas", "gpus", "warmup", "batching", "decoupled"}
_OF_CODE |= {"sequences"}
_DEFAULTS = ModelConfig()


def kind_faults(config: ModelConfig, written: ModelConfig, *, has_folder: bool) -> Iterator[Fault]:
    """Yields a fault for each key that its kind of model can't honour.

    `written` has only the keys that were given in YAML. The rest come from a config.pbtxt, whose
    fields are shared by all kinds.
    """
    if config.backend and (config.source or not has_folder):
        text = "code runs only from a model's own folder, never from a `source` or a download"
        yield ("source" if config.source else "backend",), text
        return
    kind, known = "an engine", set(ModelConfig.model_fields) - _ONLY_OF_CODE
    if config.ensemble:
        kind, known = "an ensemble", _OF_ALL | {"ensemble"}
    elif config.backend:
        kind, known = f"the {config.backend} backend", _OF_CODE
    for name, field in ModelConfig.model_fields.items():
        if name not in known and getattr(written, name) != getattr(_DEFAULTS, name):
            yield (field.alias or name,), f"doesn't apply to {kind}. Leave it out"
    if config.backend and config.batching.pad:
        yield ("batching", "pad"), f"doesn't apply to {kind}. Leave it out"
    if config.backend == "python" or config.ensemble:
        return
    if config.backend and config.sequences:
        yield (
            ("sequences",),
            f"isn't supported by {kind}. Export it to ONNX, or call it from Python",
        )
    if config.decoupled:
        yield ("decoupled",), f"isn't supported by {kind}, which gives each request one answer"
    for name, tensor in config.inputs.items():
        if tensor.ragged:
            yield ("inputs", name, "ragged"), f"isn't supported by {kind}, only by Python models"
