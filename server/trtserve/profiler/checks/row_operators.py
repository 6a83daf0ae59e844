"""What each ONNX operator does along the axes of its input, as far as the rows of a batch care."""

import math
from typing import Any

import onnx

from trtserve.profiler.checks.graph_shapes import GraphShapes, attributes_of
from trtserve.spec.tensors import Shape

# These take only the shape and the type of their input.
MEASURING = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}
SIZED_BY_VALUES = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# Every input of these goes into the result. None is an index or a size.
ARITHMETIC = {"Add", "Concat", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum", "Where"}

_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13
_SOFTMAXES = {"Hardmax", "LogSoftmax", "Softmax"}
_ALONG_LAST_AXIS = {*_SOFTMAXES, "LpNormalization", "TopK"}  # unless `axis` says otherwise
_WITHIN_ONE_ITEM = {
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "GroupNormalization",
    "InstanceNormalization",
    "LpPool",
    "LRN",
    "MaxPool",
}
_PICKING_ALONG_AN_AXIS = {"Concat", "Gather", "GatherElements", "ScatterElements", "Split"}
_PICKING_ANYWHERE = {"Compress", "MaxRoiPool", "ReverseSequence", "RoiAlign", "ScatterND", "Trilu"}


def span(node: onnx.NodeProto, shapes: GraphShapes) -> int | None:
    """How many values an operator combines into each of its own. None if it doesn't, or unknown.

    It is for those whose output can keep the size of the axes that they work along.
    """
    operator = node.op_type
    if not (shape := shapes.shape(node.input[0]) if node.input else None):
        return None
    attributes = attributes_of(node)
    axis = attributes.get("axis")
    if operator in _SOFTMAXES and shapes.opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
        return math.prod(shape[1 if axis is None else axis :])
    if operator in _ALONG_LAST_AXIS:
        return _size_of(shape, [-1 if axis is None else axis])
    if operator in _WITHIN_ONE_ITEM:
        return math.prod(shape[1:])
    match operator:
        case "LayerNormalization" | "RMSNormalization":
            return math.prod(shape[-1 if axis is None else axis :])
        case "BatchNormalization" if attributes.get("training_mode") or any(node.output[1:]):
            return math.prod(shape)
        case "MeanVarianceNormalization":
            return _size_of(shape, attributes.get("axes", [0, 2, 3]))
        case "CumSum":
            return _size_of(shape, _argument(node, 1, "axis", shapes))
        case "MatMul" | "MatMulInteger":
            return shape[-1]
        case "Gemm":
            return shape[0 if attributes.get("transA") else -1]
        case "GRU" | "LSTM" | "RNN":
            return _size_of(shape, [attributes.get("layout", 0)])
        case "Einsum":
            return _summed_size(node, attributes["equation"].decode(), shapes)
        case "Slice":
            steps = _argument(node, 4, "steps", shapes) or []
            axes = _argument(node, 3, "axes", shapes) or range(len(steps))
            return _size_of(shape, [x for x, step in zip(axes, steps, strict=False) if step < 0])
    return None


def works_along_axis_0(node: onnx.NodeProto, shapes: GraphShapes) -> bool:
    """For a tensor of unknown shape, whose rows are taken to lie where the inputs' do."""
    operator = node.op_type
    if operator.startswith("Reduce"):
        attributes = attributes_of(node)
        if any(node.input[1:]) or "axes" in attributes:
            return 0 in (_argument(node, 1, "axes", shapes) or [])
        return not attributes.get("noop_with_empty_axes")
    if operator == "CumSum":
        return _argument(node, 1, "axis", shapes) == [0]
    if operator in ("ArgMax", "ArgMin"):
        return not attributes_of(node).get("axis")
    return operator in _ALONG_LAST_AXIS and attributes_of(node).get("axis") == 0


def may_move_rows(node: onnx.NodeProto, shapes: GraphShapes) -> bool:
    """Whether it could put values of one row of its first input into another, along axis 0."""
    operator, attributes = node.op_type, attributes_of(node)
    before, after = shapes.shape(node.input[0]), shapes.shape(node.output[0])
    if not (before and after) or operator in _PICKING_ANYWHERE:
        return True
    if operator in _PICKING_ALONG_AN_AXIS:
        return not attributes.get("axis", 0) % len(before)
    if operator == "GatherND":
        return not attributes.get("batch_dims")
    if operator == "Pad" and min(_argument(node, 1, "pads", shapes) or [-1]) < 0:
        return True
    return operator in ("Pad", "Resize", "Slice", "Tile") and before[0] != after[0]


def numbers_rows(node: onnx.NodeProto, small: GraphShapes, large: GraphShapes) -> bool:
    """Whether it gives each row a value of its own, with no regard to the inputs' values."""
    if node.op_type == "CumSum":
        return span(node, small) != span(node, large)
    if node.op_type not in ("EyeLike", "Range", "Slice"):
        return False
    if node.op_type == "Slice" and small.shape(node.input[0]) != large.shape(node.input[0]):
        return False
    return small.shape(node.output[0]) != large.shape(node.output[0])


def passes_numbers_on(node: onnx.NodeProto, small: GraphShapes, large: GraphShapes) -> bool:
    """Whether its result differs from row to row if an input does.

    Exporters use the rows' numbers to pick each row's own part of a tensor that has rows.
    """
    if node.op_type.startswith("Gather"):
        return small.shape(node.input[0]) == large.shape(node.input[0])
    return node.op_type not in MEASURING


def _argument(node: onnx.NodeProto, place: int, name: str, shapes: GraphShapes) -> list[int] | None:
    """Integers that newer opsets give as an input, and older ones as an attribute."""
    if len(node.input) > place and node.input[place]:
        value = shapes.value(node.input[place])
        return None if value is None else [int(each) for each in value.ravel()]
    given: Any = attributes_of(node).get(name)
    return None if given is None else list(given)


def _size_of(shape: Shape, axes: list[int] | None) -> int | None:
    return None if axes is None else math.prod(shape[axis % len(shape)] for axis in axes)


def _summed_size(node: onnx.NodeProto, equation: str, shapes: GraphShapes) -> int:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, name in zip(terms.split(","), node.input, strict=False):
        shape = shapes.shape(name) or ()
        head, _, tail = term.partition("...")
        sizes |= zip(head, shape, strict=False)
        sizes |= zip(reversed(tail), reversed(shape), strict=False)
    kept = result if arrow else [letter for letter in sizes if terms.count(letter) == 1]
    return math.prod(size for letter, size in sizes.items() if letter not in kept)
