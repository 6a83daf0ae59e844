"""Lays `batching.pad` over a model's signature, or the default of a model that takes text."""

from collections.abc import Iterable

from trtserve.config.fields import suggest
from trtserve.config.queue import PadConfig
from trtserve.errors import Fault, InvalidRequestError
from trtserve.protocol import json_data
from trtserve.spec.padding import Axes, Padding
from trtserve.spec.tensors import Array, Signature, TensorSpec

_KEY = ("batching", "pad")
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def resolve_padding(signature: Signature, config: PadConfig, faults: list[Fault]) -> Padding:
    """Returns the padding that the config declares.

    Its output axes are those of that name, and the check at load finds the real ones.
    """
    specs = {spec.name: spec for spec in signature.required_inputs if not spec.is_shape}
    input_axes = _axes_named(config.axis, specs.values())
    if not input_axes:
        names = {x.name for spec in specs.values() for x in (spec.axes or ())[1:] if x.size is None}
        known = sorted(filter(None, names))
        remedy = suggest(config.axis, known) if known else "Name the axes under `axes`"
        if all(spec.axes is not None and -1 not in spec.wire_shape for spec in specs.values()):
            remedy = "Every size is fixed, by the model or by `const_shape`, so remove `pad`"
        faults.append(((*_KEY, "axis"), f"no input has a dynamic axis of that name. {remedy}"))
    elif first := [name for name, axes in input_axes.items() if 0 in axes]:
        text = f"it is axis 0 of input '{first[0]}', where requests are joined. Name another"
        faults.append(((*_KEY, "axis"), text))
    for name in config.values if input_axes else ():
        if name not in input_axes:
            text = f"no such input has the axis '{config.axis}'. {suggest(name, [*input_axes])}"
            faults.append(((*_KEY, "values", name), text))
    values = {}
    for name in input_axes:
        try:
            values[name] = _scalar(specs[name].datatype, config.values.get(name))
        except InvalidRequestError as error:
            faults.append(((*_KEY, "values", name), str(error).replace("value 0 is", "got", 1)))
    return Padding(config.axis, input_axes, values, _axes_named(config.axis, signature.outputs))


def token_padding(signature: Signature) -> Padding | None:
    """Returns zero padding for axis 1 of the token inputs, or None unless that is dynamic."""
    specs = [spec for spec in signature.required_inputs if spec.name in _TOKEN_INPUTS]
    if not specs or any(spec.wire_shape[1:2] != [-1] for spec in specs):
        return None
    name = next((x.name for spec in specs for x in (spec.axes or ())[1:2] if x.name), "axis 1")
    by_token = (x for x in signature.outputs if len(x.wire_shape) == 3 and x.wire_shape[1] == -1)
    return Padding(
        name,
        {spec.name: (1,) for spec in specs},
        {spec.name: _scalar(spec.datatype, None) for spec in specs},
        {**{spec.name: (1,) for spec in by_token}, **_axes_named(name, signature.outputs)},
    )


def _axes_named(name: str, specs: Iterable[TensorSpec]) -> Axes:
    found = {
        spec.name: tuple(
            index
            for index, axis in enumerate(spec.axes or ())
            if axis.name == name and axis.size is None
        )
        for spec in specs
    }
    return {tensor: axes for tensor, axes in found.items() if axes}


def _scalar(datatype: str, value: object) -> Array:
    """Converts a pad value as a request's would be, except that 0 and 1 do for a BOOL."""
    if datatype == "BYTES":
        value = "" if value is None else str(value)
    elif value is None:
        value = 0
    elif isinstance(value, str):  # a number in quotes
        value = _number(value)
    if datatype == "BOOL" and value in (0, 1):
        value = bool(value)
    return json_data.decode([value], datatype, 1).reshape(())


def _number(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
