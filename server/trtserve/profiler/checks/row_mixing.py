"""Reads from an ONNX graph whether the rows of a batch can affect each other.

Trials see only the values that they try, but the graph holds every path. Follow the tensors that
depend on the inputs' values, not just on their shapes, and that reach an output. Where rows are
independent, each has a number of elements in proportion to the rows. One that doesn't has mixed
them, as a maximum over the batch has, or a slice of its first four rows.

Finding no mixing is no proof, so the trials stay. It is one only for a plain graph, in which the
rows stay on axis 0 and no operator could move values along it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from trtserve.backends.contract import Recipe
from trtserve.backends.onnx.file import read_graph
from trtserve.backends.onnx.graph import attributes_of
from trtserve.compiler import synthetic
from trtserve.profiler.checks import graph_shapes
from trtserve.profiler.checks.graph_shapes import FlatGraph, GraphShapes
from trtserve.spec.profiles import Profile
from trtserve.spec.tensors import Shape

TIME_LIMIT_S = 20.0

_MAX_ROWS = 1 << 16  # so that no count of elements overflows

# These take only the shape and the type of their input.
_MEASURING = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}
_SIZED_BY_VALUES = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# Every input of these goes into the result. None is an index or a size.
_ARITHMETIC = {"Add", "Concat", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum", "Where"}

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


class RowMixing(NamedTuple):
    mixing: str | None  # where it mixes them, if that shows
    is_proven: bool = False  # to keep them apart


def read_row_mixing(model: Recipe, profile: Profile, rows: range) -> RowMixing:
    """Looks for mixing, by comparing the graph at a few rows and at the most.

    A prebuilt plan has no graph to read.
    """
    if model.file.is_prebuilt:
        return RowMixing(None)
    most = min(rows[-1], _MAX_ROWS * rows.start)
    # Not one row if that can be helped, since a Squeeze or a broadcast may treat it differently.
    few = 2 * rows.start if most > 2 * rows.start else rows.start
    try:
        proto = onnx.ModelProto.FromString(read_graph(model.file))
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError):
        return RowMixing(None)
    specs, deadline_s = model.signature.required_inputs, time.monotonic() + TIME_LIMIT_S
    graph = FlatGraph(proto.graph)
    flow = _ValueFlow(graph, [spec.name for spec in specs])

    def trace(shapes: Mapping[str, Shape], count: int) -> GraphShapes:
        sizes = {name: (count, *shape[1:]) for name, shape in shapes.items()}
        traced = GraphShapes(proto, graph.weights, sizes)
        for node in graph.nodes:
            if time.monotonic() < deadline_s:
                traced.add_node(node)
        return traced

    # The sizes that the model refuses leave shapes unknown, so the choice with the fewest is taken.
    readings = []
    for shapes in synthetic.shape_choices(specs, profile):
        readings.append(_Reading(flow, trace(shapes, few), trace(shapes, most), few, most))
        if not readings[-1].unknown_count:
            break
    return min(readings, key=lambda each: each.unknown_count).verdict()


class _ValueFlow:
    """Which of a graph's tensors depend on the inputs' values."""

    def __init__(self, graph: FlatGraph, inputs: Sequence[str]) -> None:
        self.graph = graph
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in filter(None, node.input[:1] if node.op_type == "CastLike" else node.input):
                self._readers[name].append(node)
        direct = self.downstream(inputs, lambda node: node.op_type not in _MEASURING)
        # Past one of these, a shape tells of values too.
        sizing = (x for x in graph.nodes if x.op_type in _SIZED_BY_VALUES)
        sized = [name for node in sizing for name in node.output if name in direct]
        self.valued = direct | self.downstream(sized, lambda _: True)

        makers = {name: node for node in graph.nodes for name in node.output}
        reaching, waiting = set(), list(graph.outputs)
        while waiting:
            if (name := waiting.pop()) in self.valued and name not in reaching:
                reaching.add(name)
                waiting += makers[name].input if name in makers else ()
        # Those that reach an output, in the order in which they are computed.
        self.tensors = [(name, node) for name, node in makers.items() if name in reaching]

    def downstream(
        self, names: Iterable[str], passes: Callable[[onnx.NodeProto], bool]
    ) -> set[str]:
        """Returns these tensors, and all computed from them by nodes that `passes` lets by."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) and name not in found:
                found.add(name)
                waiting += [x for node in self._readers[name] if passes(node) for x in node.output]
        return found


class _Reading:
    """Compares a graph's tensors between a few rows and the most."""

    def __init__(
        self, flow: _ValueFlow, small: GraphShapes, large: GraphShapes, few: int, most: int
    ) -> None:
        self._flow, self._small, self._large, self._few, self._most = flow, small, large, few, most
        self.unknown_count = sum(self._shapes(name) is None for name, _ in flow.tensors)

        def keeps_numbers(node: onnx.NodeProto) -> bool:
            is_valued = flow.valued.intersection(node.output)
            return not is_valued and _passes_numbers_on(node, small, large)

        numbering = (x for x in flow.graph.nodes if _numbers_rows(x, small, large))
        starts = [node.output[0] for node in numbering if node.output[0] not in flow.valued]
        self._numbered = flow.downstream(starts, keeps_numbers)  # these differ from row to row

    def verdict(self) -> RowMixing:
        for name, node in self._flow.tensors:
            if how := self._mixing(name, node):
                return RowMixing(f"'{graph_shapes.name_in_file(name)}', from {node.op_type}, {how}")
        return RowMixing(None, all(self._is_plain(*each) for each in self._flow.tensors))

    def _mixing(self, name: str, node: onnx.NodeProto) -> str | None:
        small, large, few, most = self._small, self._large, self._few, self._most
        if node.domain == graph_shapes.JOINS:
            deciding = {graph_shapes.IF: node.input[:1], graph_shapes.LOOP: node.input[2:]}
            if self._flow.valued.intersection(deciding.get(node.op_type, ())):
                return "is steered by the values of the whole batch"
        if (shapes := self._shapes(name)) is None:
            is_along_rows = self._shapes(node.input[0]) is None
            is_along_rows &= _works_along_axis_0(node, large)
            return "is computed along the axis of the rows" if is_along_rows else None
        if math.prod(shapes[0]) * most != math.prod(shapes[1]) * few:
            return (
                f"has the shape {list(shapes[0])} for {few} rows and {list(shapes[1])} for {most}"
            )
        spans = {_span(node, each) for each in (small, large)}
        if len(spans) > 1 and None not in spans:
            return "is computed along the axis of the rows"
        is_arithmetic = node.op_type in _ARITHMETIC and large.is_float(name)
        if is_arithmetic and any(map(self._tells_of_the_batch, node.input)):
            return "depends on a row's place in the batch, or on the number of rows"
        return None

    def _is_plain(self, name: str, node: onnx.NodeProto) -> bool:
        shapes = self._shapes(name)
        if (
            shapes is None
            or shapes[0][1:] != shapes[1][1:]
            or self._numbered.intersection(node.input)
        ):
            return False
        if node.domain == graph_shapes.JOINS:
            return node.op_type == graph_shapes.IF
        if node.op_type in _ARITHMETIC and any(map(self._tells_of_the_batch, node.input)):
            return False
        has_rows_first = node.input[0] in self._flow.valued or node.op_type == "Concat"
        return not (has_rows_first and _may_move_rows(node, self._large))

    def _tells_of_the_batch(self, name: str) -> bool:
        """Tells whether a tensor holds each row's number, or something made from their count."""
        one, other = self._small.value(name), self._large.value(name)
        if one is None or other is None or one.shape != other.shape:
            return name in self._numbered
        return not np.array_equal(one, other, equal_nan=one.dtype.kind == "f")

    def _shapes(self, name: str) -> tuple[Shape, Shape] | None:
        one, other = self._small.shape(name), self._large.shape(name)
        return None if one is None or other is None else (one, other)


def _span(node: onnx.NodeProto, shapes: GraphShapes) -> int | None:
    """Counts the values that an operator combines into each of its own, or returns None.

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


def _works_along_axis_0(node: onnx.NodeProto, shapes: GraphShapes) -> bool:
    """Tells whether a node works along axis 0, where a tensor of unknown shape has its rows."""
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


def _may_move_rows(node: onnx.NodeProto, shapes: GraphShapes) -> bool:
    """Tells whether a node could put values of one row of its first input into another."""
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


def _numbers_rows(node: onnx.NodeProto, small: GraphShapes, large: GraphShapes) -> bool:
    """Tells whether a node gives each row a value of its own, whatever the inputs' values are."""
    if node.op_type == "CumSum":
        return _span(node, small) != _span(node, large)
    if node.op_type not in ("EyeLike", "Range", "Slice"):
        return False
    if node.op_type == "Slice" and small.shape(node.input[0]) != large.shape(node.input[0]):
        return False
    return small.shape(node.output[0]) != large.shape(node.output[0])


def _passes_numbers_on(node: onnx.NodeProto, small: GraphShapes, large: GraphShapes) -> bool:
    """Tells whether a node's result differs from row to row if an input does.

    Exporters use the rows' numbers to pick each row's own part of a tensor that has rows.
    """
    if node.op_type.startswith("Gather"):
        return small.shape(node.input[0]) == large.shape(node.input[0])
    return node.op_type not in _MEASURING


def _argument(node: onnx.NodeProto, place: int, name: str, shapes: GraphShapes) -> list[int] | None:
    """Reads integers that newer opsets give as an input, and older ones as an attribute."""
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
