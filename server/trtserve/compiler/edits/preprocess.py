"""Carries out `fuse_preprocess`: changes what an input takes, and adds nodes to convert it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtserve.backends.onnx.file import ELEMENT_TYPES
from trtserve.backends.onnx.graph import all_graphs, opset_of
from trtserve.config.fields import suggest
from trtserve.config.options import Preprocess
from trtserve.errors import Fault, UnsupportedModelError
from trtserve.spec.tensors import DTYPES, FLOAT_DATATYPES, Array, Axis, Signature, TensorSpec

_IMAGE_CHANNELS = (1, 3, 4)
_FIRST_OPSET_WITH_BROADCASTING = 7
_FIRST_OPSET_WITH_PADS_AS_INPUT = 11


def with_preprocessing(
    signature: Signature, steps: Mapping[str, Preprocess], faults: list[Fault]
) -> Signature:
    """Returns the signature that clients see, once the steps are fused."""
    inputs = {spec.name: spec for spec in signature.inputs}
    for name, step in steps.items():
        if name not in inputs:
            fault: str | None = f"the model has no such input. {suggest(name, list(inputs))}"
        elif any(spec.name == name for spec in signature.outputs):
            fault = "that input is an output too, so it can't change its type"
        elif not (fault := _mismatch(inputs[name], step)):
            inputs[name] = _as_sent(inputs[name], step)
        if fault:
            faults.append((("options", "fuse_preprocess", name), fault))
    return Signature(tuple(inputs.values()), signature.outputs)


def add_nodes(model: onnx.ModelProto, spec: TensorSpec, step: Preprocess) -> None:
    """Puts the steps' nodes before an input.

    `spec` is the model's own input. It keeps its name, and its users get a new one.
    """
    opset = opset_of(model)
    if opset < _FIRST_OPSET_WITH_BROADCASTING:
        raise UnsupportedModelError(
            f"fuse_preprocess needs opset {_FIRST_OPSET_WITH_BROADCASTING} or later, and the model "
            f"has {opset}. Export it again"
        )
    graph, nodes, current = model.graph, [], spec.name
    for index, (operator, operand, attributes) in enumerate(_operations(spec, step, opset)):
        inputs, current = [current], f"{spec.name}/preprocess/{index}"
        if operand is not None:
            inputs.append(f"{current}/operand")
            value = numpy_helper.from_array(operand)
            nodes.append(helper.make_node("Constant", [], inputs[1:], inputs[1], value=value))
        nodes.append(helper.make_node(operator, inputs, [current], current))
        nodes[-1].attribute.extend(map(helper.make_attribute, attributes, attributes.values()))

    for each in all_graphs(graph):
        for node in each.node:
            node.input[:] = [current if name == spec.name else name for name in node.input]
        for value_info in (*each.output, *each.value_info):
            if value_info.name == spec.name:
                value_info.name = current
    for node in reversed(nodes):
        graph.node.insert(0, node)


def _operations(
    spec: TensorSpec, step: Preprocess, opset: int
) -> Iterator[tuple[str, Array | None, dict[str, object]]]:
    """Yields the steps as operators, in a client's order, so that they round alike."""
    working = "FP64" if spec.datatype == "FP64" else "FP32"

    def by_channel(values: Iterable[float]) -> Array:
        return np.array(values, DTYPES[working]).reshape(1, -1, 1, 1)

    # First: TensorRT does nothing with UINT8 but cast it.
    yield "Cast", None, {"to": ELEMENT_TYPES[working]}
    if step.layout == "nhwc":
        yield "Transpose", None, {"perm": [0, 3, 1, 2]}
    if step.scale != 1:
        yield "Mul", by_channel([step.scale]), {}
    if any(step.mean):
        yield "Sub", by_channel(step.mean), {}
    if set(step.std) != {1}:
        yield "Div", by_channel(step.std), {}
    own = _channel_axis(spec).size
    if own and (added := own - (_sent_channels(spec, step) or own)):
        pads = [0, 0, 0, 0, 0, added, 0, 0]
        if opset < _FIRST_OPSET_WITH_PADS_AS_INPUT:
            yield "Pad", None, {"pads": pads}
        else:
            yield "Pad", np.array(pads, np.int64), {}
    if spec.datatype != working:
        yield "Cast", None, {"to": ELEMENT_TYPES[spec.datatype]}


def _mismatch(spec: TensorSpec, step: Preprocess) -> str | None:
    if spec.datatype not in FLOAT_DATATYPES or len(spec.axes or ()) != 4 or spec.optional:
        return (
            f"that input is {'optional, ' * spec.optional}{spec.datatype} {spec.wire_shape}, "
            "expected a required one of floats with four axes, NCHW"
        )
    own, sent = _channel_axis(spec).size, _sent_channels(spec, step)
    is_said = step.channels or own == max(len(step.mean), len(step.std))
    if spec.wire_shape[3] in _IMAGE_CHANNELS and own not in _IMAGE_CHANNELS and not is_said:
        return (
            f"that input's shape is {spec.wire_shape}, which looks like NHWC, and only an NCHW "
            "input can be fused. If it is NCHW, give its `channels`"
        )
    if sent and own and sent > own:
        return f"got {sent} channels, and the input has {own}: its shape is {spec.wire_shape}"
    for key, values in (("mean", step.mean), ("std", step.std)):
        if len(values) not in (1, sent):
            return (
                f"{key} has {len(values)} numbers, expected one, or one for each of {sent} "
                f"channels: the input's shape is {spec.wire_shape}, read as NCHW. If clients send "
                "fewer channels than that, say so with `channels`"
            )
    return None


def _channel_axis(spec: TensorSpec) -> Axis:
    assert spec.axes is not None
    return spec.axes[1]


def _sent_channels(spec: TensorSpec, step: Preprocess) -> int | None:
    """Returns how many channels clients send, or None for any number."""
    longest = max(len(step.mean), len(step.std))
    return step.channels or _channel_axis(spec).size or (longest if longest > 1 else None)


def _as_sent(spec: TensorSpec, step: Preprocess) -> TensorSpec:
    assert spec.axes is not None
    rows, channels, height, width = spec.axes
    if count := _sent_channels(spec, step):
        channels = Axis(count)
    is_last = step.layout == "nhwc"
    axes = (rows, height, width, channels) if is_last else (rows, channels, height, width)
    return replace(spec, datatype=step.datatype.upper(), axes=axes)
