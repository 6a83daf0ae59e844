"""Reads from an ONNX graph whether the rows of a batch can affect each other.

Trials see only the values that they try, but the graph holds every path. Follow the tensors that
depend on the inputs' values, not just on their shapes, and that reach an output. Where rows are
independent, each has a number of elements in proportion to the rows. One that doesn't has mixed
them, as a maximum over the batch has, or a slice of its first four rows.

It can't see every kind of mixing, so the trials stay.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from trtserve.backends.contract import Recipe
from trtserve.backends.onnx_file import all_graphs, opset_of
from trtserve.backends.onnx_skim import read_without_weights
from trtserve.profiles import Profile
from trtserve.runtime import made_up
from trtserve.runtime.graph_shapes import GraphShapes, attributes_of
from trtserve.tensors import Shape

TIME_LIMIT_S = 20.0

_MAX_ROWS = 1 << 16  # so that no count of elements overflows
_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13
_SOFTMAXES = {"Hardmax", "LogSoftmax", "Softmax"}
# These take only the shape and the type of their input.
_MEASURING = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}


class RowMixing(NamedTuple):
    mixing: str | None  # where it mixes them, if that shows
    is_complete: bool  # every tensor that matters has been judged


@dataclass(frozen=True)
class _Tensor:
    """One that depends on the inputs' values."""

    operator: str
    sources: list[str]  # the others of its kind that it is computed from
    shape: Shape | None
    spanned: int | None  # how many values each of its own is made from, along axes that it keeps
    is_steered: bool  # values choose its branch, or when its loop ends
    is_opaque: bool  # it comes from a body that hasn't been looked into


def read_row_mixing(model: Recipe, profile: Profile, rows: range) -> RowMixing:
    """Compares the graph at a few rows and at the most. A prebuilt plan has none to read."""
    unknown = RowMixing(None, is_complete=False)
    if model.file.is_prebuilt:
        return unknown
    most = min(rows[-1], _MAX_ROWS * rows.start)
    # Not one row if that can be helped, since a Squeeze or a broadcast may treat it differently.
    few = 2 * rows.start if most > 2 * rows.start else rows.start
    try:
        proto = onnx.ModelProto.FromString(read_without_weights(model.file.path))
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError):
        return unknown
    deadline_s = time.monotonic() + TIME_LIMIT_S
    for shapes in made_up.shape_choices(model.signature.required_inputs, profile):
        small, large = (
            _Trace(proto, {name: (count, *x[1:]) for name, x in shapes.items()}, deadline_s)
            for count in (few, most)
        )
        verdict = _compare(small, large, few, most)
        if verdict != unknown:
            return verdict
    return unknown


def _compare(small: "_Trace", large: "_Trace", few: int, most: int) -> RowMixing:
    is_complete = small.is_finished and large.is_finished
    for name, other in large.reaching_outputs().items():
        subject = f"'{name}', from {other.operator},"
        if other.is_steered:
            return RowMixing(f"{subject} is steered by the values of the whole batch", True)
        one = small.tensors.get(name)
        if one is None or one.shape is None or other.shape is None:
            is_complete = False
            continue
        if math.prod(one.shape) * most != math.prod(other.shape) * few:
            shapes = f"{list(one.shape)} for {few} rows and {list(other.shape)} for {most}"
            return RowMixing(f"{subject} has the shape {shapes}", True)
        if one.spanned and other.spanned and one.spanned != other.spanned:
            return RowMixing(f"{subject} is computed along the axis of the rows", True)
        is_complete &= not other.is_opaque
    return RowMixing(None, is_complete)


class _Trace:
    """A graph's tensors that depend on the inputs' values, for one set of input shapes."""

    def __init__(
        self, model: onnx.ModelProto, input_shapes: Mapping[str, Shape], deadline_s: float
    ) -> None:
        self._shapes = GraphShapes(model, input_shapes)
        self._opset = opset_of(model)
        self._outputs = [value.name for value in model.graph.output]
        self._deadline_s = deadline_s
        self.tensors = {
            name: _Tensor("an input", [], shape, None, False, False)
            for name, shape in input_shapes.items()
        }
        self.is_finished = True
        self._add_nodes(model.graph.node)

    def reaching_outputs(self) -> dict[str, _Tensor]:
        """In the order in which they are computed."""
        reaching = set(self._outputs)
        for name, tensor in reversed(self.tensors.items()):
            if name in reaching:
                reaching.update(tensor.sources)
        return {name: tensor for name, tensor in self.tensors.items() if name in reaching}

    def _add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            if time.monotonic() > self._deadline_s:
                self.is_finished = False
                return
            has_body = any(each.HasField("g") for each in node.attribute)
            condition = self._shapes.value(node.input[0]) if node.op_type == "If" else None
            if condition is not None:
                branch = attributes_of(node)["then_branch" if condition.all() else "else_branch"]
                self._add_branch(node, branch)
                continue
            if not has_body:
                self._shapes.add_node(node)
            # A shape that can't be worked out may have come from values.
            is_settled = (
                node.op_type in _MEASURING and self._shapes.shape(node.input[0]) is not None
            )
            sources = [] if is_settled else [x for x in _values_read(node) if x in self.tensors]
            if not sources:
                continue
            is_steered = has_body and _is_steered(node, set(sources))
            for name in filter(None, node.output):
                shape, spanned = self._shapes.shape(name), self._spanned(node)
                self.tensors[name] = _Tensor(
                    node.op_type, sources, shape, spanned, is_steered, has_body
                )

    def _add_branch(self, node: onnx.NodeProto, branch: onnx.GraphProto) -> None:
        self._shapes.add_weights(branch)
        self._add_nodes(branch.node)
        for name, result in zip(node.output, branch.output, strict=True):
            self._shapes.alias(name, result.name)
            if result.name in self.tensors and name != result.name:
                shape = self._shapes.shape(name)
                self.tensors[name] = _Tensor("If", [result.name], shape, None, False, False)

    def _spanned(self, node: onnx.NodeProto) -> int | None:
        """For an operator that combines values along some axes and keeps their sizes."""
        operator = node.op_type
        if not (shape := self._shapes.shape(node.input[0]) if node.input else None):
            return None
        axis = next((each.i for each in node.attribute if each.name == "axis"), None)
        if operator in _SOFTMAXES and self._opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
            return math.prod(shape[1 if axis is None else axis :])
        if operator in ("LayerNormalization", "RMSNormalization"):
            return math.prod(shape[-1 if axis is None else axis :])
        if operator in _SOFTMAXES or operator in ("LpNormalization", "TopK"):
            return shape[(-1 if axis is None else axis) % len(shape)]
        if operator == "CumSum" and (given := self._shapes.value(node.input[1])) is not None:
            return shape[int(given.item()) % len(shape)]
        return None


def _values_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its bodies take from around them."""
    names = list(node.input[:1] if node.op_type == "CastLike" else node.input)
    for body in (each.g for each in node.attribute if each.HasField("g")):
        for graph in all_graphs(body):
            names += [name for inner in graph.node for name in inner.input]
            names += [value.name for value in graph.output]
    return names


def _is_steered(node: onnx.NodeProto, tainted: set[str]) -> bool:
    """Whether any of these tensors decides a branch or the end of a loop, here or further in."""
    deciding = {"If": node.input[:1], "Loop": node.input[:2]}.get(node.op_type, [])
    if tainted.intersection(deciding):
        return True
    for body in (each.g for each in node.attribute if each.HasField("g")):
        inputs, outputs = ([x.name for x in values] for values in (body.input, body.output))
        inside = tainted | {x for x, y in zip(inputs, node.input, strict=False) if y in tainted}
        # A Loop's outputs are the next turn's inputs, after the turn's number.
        carried = list(zip(inputs[1:], outputs, strict=False)) if node.op_type == "Loop" else []
        count = -1
        while count < len(inside):
            count = len(inside)
            for inner in body.node:
                if inner.op_type not in _MEASURING and inside.intersection(_values_read(inner)):
                    inside.update(inner.output)
            inside.update(name for name, result in carried if result in inside)
        if node.op_type == "Loop" and outputs[0] in inside:
            return True
        if any(_is_steered(inner, inside) for inner in body.node):
            return True
    return False
