"""Lays `sequences` over a model's view, and takes controls and states out of clients' sight."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from trtserve.compiler.resolve.ranges import noting
from trtserve.config.document import KeyPath, read_bytes
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.config.sequences import ControlConfig, SequenceConfig, StateConfig
from trtserve.errors import ConfigError, Fault, InvalidRequestError
from trtserve.protocol import binary_data
from trtserve.spec.sequences import Control, SequenceTensors, State
from trtserve.spec.tensors import DTYPES, MAX_RANK, Array, Shape, Signature, TensorSpec, axes_of
from trtserve.spec.views import View
from trtserve.units import format_size

_ID_DATATYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


def with_sequences(
    view: View, config: ModelConfig, signature: Signature | None, faults: list[Fault]
) -> View:
    """`signature` is an engine's own. A Python model has none, so its config says it all."""
    if (own := config.sequences) is None:
        return view
    faults += _conflicts(config, own)
    lead, controls, states = (-1,) * bool(view.max_batch_size), [], []
    for name, control in own.controls.items():
        with noting(faults):
            keys = "sequences", "controls", name
            spec = _input(keys, control.datatype, (*lead, 1), signature)
            controls.append(_control(keys, control, spec))
    for name, state in own.states.items():
        with noting(faults):
            keys = "sequences", "states", name
            spec = _input(keys, state.datatype, state.dims and (*lead, *state.dims), signature)
            _require_output(keys, state, spec, signature)
            initial = _initial(keys, state, spec, len(lead), own.max_state_bytes)
            states.append(State(spec, state.output, initial))
    tensors = SequenceTensors(tuple(controls), tuple(states))
    hidden = set(tensors.outputs) - set(config.outputs)
    return replace(
        view,
        inputs={name: x for name, x in view.inputs.items() if name not in tensors.inputs},
        outputs={name: x for name, x in view.outputs.items() if name not in hidden},
        sequence=tensors,
    )


def _conflicts(config: ModelConfig, own: SequenceConfig) -> list[Fault]:
    faults: list[Fault] = []
    for what, values in (
        ("inputs have the name", [*own.controls, *own.states]),
        ("controls have the kind", [each.kind for each in own.controls.values()]),
        ("states have the output", [each.output for each in own.states.values()]),
    ):
        repeated = (value for value, count in Counter(values).items() if count > 1)
        faults += [(("sequences",), f"two of its {what} '{each}'") for each in repeated]
    if config.task:
        faults.append((("sequences",), "can't go with a `task`, whose calls name no sequence"))
    if config.batching.pad:
        faults.append((("batching", "pad"), "can't go with `sequences`: it would reach the states"))
    if config.decoupled and own.states:
        faults.append((("sequences", "states"), "a decoupled model must keep its own"))
    return faults


def _input(
    keys: KeyPath, datatype: str | None, shape: Shape | None, signature: Signature | None
) -> TensorSpec:
    name = str(keys[-1])
    if signature is None:
        if datatype is None or shape is None:
            key = "datatype" if datatype is None else "dims"
            raise ConfigError.at(
                ((*keys, key), "is missing, and the model has no file that gives it")
            )
        return TensorSpec(name, datatype, axes_of(shape))
    specs = {spec.name: spec for spec in signature.inputs}
    if (spec := specs.get(name)) is None:
        raise ConfigError.at((keys, f"the model has no such input. {suggest(name, list(specs))}"))
    if datatype not in (None, spec.datatype):
        raise ConfigError.at(
            ((*keys, "datatype"), f"got {datatype}, and the model has {spec.datatype}")
        )
    return replace(spec, axes=axes_of(shape)) if spec.axes is None and shape else spec


def _control(keys: KeyPath, config: ControlConfig, spec: TensorSpec) -> Control:
    shape = tuple(abs(size) for size in spec.wire_shape)
    if math.prod(shape) != 1:
        text = (
            f"the model's input has the shape {spec.wire_shape}, and a control is one value a row"
        )
        raise ConfigError.at((keys, text))
    if config.kind == "id":
        if spec.datatype not in _ID_DATATYPES:
            text = f"an id is one of {', '.join(_ID_DATATYPES)}, and this input is {spec.datatype}"
            raise ConfigError.at((keys, text))
        return Control(spec, config.kind, shape, ())
    with np.errstate(all="ignore"):
        values = np.array(config.values).astype(DTYPES[spec.datatype])
    if spec.datatype == "BYTES" or not np.allclose(values.astype(float), config.values):
        raise ConfigError.at(
            ((*keys, "values"), f"{spec.datatype} can't hold {list(config.values)}")
        )
    return Control(spec, config.kind, shape, tuple(np.full(shape, x) for x in values))


def _require_output(
    keys: KeyPath, config: StateConfig, spec: TensorSpec, signature: Signature | None
) -> None:
    if signature is None:
        return
    outputs = {each.name: each for each in signature.outputs}
    if (output := outputs.get(config.output)) is None:
        text = f"the model has no such output. {suggest(config.output, list(outputs))}"
        raise ConfigError.at(((*keys, "output"), text))
    if output.datatype != spec.datatype:
        text = f"it is {output.datatype}, and the input that it is to become is {spec.datatype}"
        raise ConfigError.at(((*keys, "output"), text))


def _initial(
    keys: KeyPath, config: StateConfig, spec: TensorSpec, lead_count: int, max_bytes: int
) -> Array:
    """Returns a state's first value, with one row. All sequences share it, so it is read-only."""
    dims = config.dims if config.initial_dims is None else config.initial_dims
    if dims is None and spec.axes is None:
        raise ConfigError.at(((*keys, "dims"), "is missing, and the model doesn't give it"))
    shape = tuple(map(abs, spec.wire_shape if dims is None else dims))
    # As in Triton, a config without a max_batch_size may leave the batch axis out or not.
    shape = (1,) * min(len(spec.wire_shape) - len(shape), 1) + shape
    if len(shape) >= MAX_RANK or not spec.admits(shape) or shape[:lead_count] not in ((), (1,)):
        text = f"its first shape would be {list(shape)}, and the input has {spec.wire_shape}"
        raise ConfigError.at((keys, text))
    dtype = DTYPES[spec.datatype]
    if (size_bytes := math.prod(size or 1 for size in shape) * dtype.itemsize) > max_bytes:
        text = f"it takes {format_size(size_bytes)}, which is over max_state_size"
        raise ConfigError.at((keys, text))
    if config.initial_file is None:
        return np.broadcast_to(np.full(shape, b"" if dtype.hasobject else 0, dtype), shape)
    try:
        content = memoryview(read_bytes(config.initial_file, max_bytes))
        # As in Triton, the file may have more than is needed.
        own = content if dtype.hasobject else content[: math.prod(shape) * dtype.itemsize]
        values = binary_data.decode(own, spec.datatype, math.prod(shape))
    except (ConfigError, InvalidRequestError) as error:
        raise ConfigError.at(((*keys, "initial_file"), str(error))) from None
    return np.broadcast_to(values.reshape(shape), shape)
