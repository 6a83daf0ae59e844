"""Works out the shape of every tensor in an ONNX graph for given inputs, without running it.

ONNX infers one node's output shapes from its inputs' shapes and from those of their values that are
known. Exports compute sizes inside the graph, so the small tensors that follow from shapes alone
are computed here as well. Neither the weights nor any activation is ever held.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtserve.profiler.checks import flat_graph
from trtserve.spec.tensors import Array, Shape

_MAX_COMPUTED_ELEMENTS = 256
_FLOAT_TYPES = {getattr(onnx.TensorProto, x) for x in ("BFLOAT16", "DOUBLE", "FLOAT", "FLOAT16")}


def _divide(one: Array, other: Array) -> Array:
    return one / other if one.dtype.kind == "f" else (one - np.fmod(one, other)) // other


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
# Their result is their first input, in the shape and the type that were inferred.
_RESHAPING = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class GraphShapes:
    """What is known of each tensor so far. It is given a flat graph's nodes in order."""

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Iterable[onnx.TensorProto],
        input_shapes: Mapping[str, Shape],
    ) -> None:
        self._opsets = list(model.opset_import)
        self._versions = {_domain(each.domain): each.version for each in self._opsets}
        self.opset = self._versions.get("", 0)
        self._types: dict[str, onnx.TypeProto] = {}
        self._values: dict[str, Array] = {}
        for tensor in weights:
            self._add_tensor(tensor.name, tensor)
        for value in model.graph.input:
            if value.name in input_shapes:
                self._values.pop(value.name, None)
                self._types[value.name] = helper.make_tensor_type_proto(
                    value.type.tensor_type.elem_type, input_shapes[value.name]
                )

    def shape(self, name: str) -> Shape | None:
        """None unless every size is known."""
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return None
        dims = self._types[name].tensor_type.shape.dim
        if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
            return None
        return tuple(dim.dim_value for dim in dims)

    def value(self, name: str) -> Array | None:
        """None unless it is small, and follows from the inputs' shapes."""
        return self._values.get(name)

    def is_float(self, name: str) -> bool:
        return name in self._types and self._types[name].tensor_type.elem_type in _FLOAT_TYPES

    def add_node(self, node: onnx.NodeProto) -> None:
        """Its outputs stay unknown if ONNX doesn't know the operator, or refuses its inputs."""
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._add_tensor(node.output[0], node.attribute[0].t)
            return
        if node.domain == flat_graph.JOINS:
            self._add_join(node)
            return
        names, domain = list(filter(None, node.input)), _domain(node.domain)
        if domain not in self._versions or not all(name in self._types for name in names):
            return
        try:
            self._types |= onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._versions[domain], domain),
                node,
                {name: self._types[name] for name in names},
                {x: numpy_helper.from_array(self._values[x]) for x in names if x in self._values},
                opset_imports=self._opsets,
            )
        except Exception:  # its C++ raises many kinds, with no base of their own
            return
        name = node.output[0] if node.output else ""
        shape = self.shape(name)
        if domain or shape is None or math.prod(shape) > _MAX_COMPUTED_ELEMENTS:
            return
        with (
            suppress(ArithmeticError, LookupError, TypeError, ValueError),
            np.errstate(all="raise"),
        ):
            if (result := self._compute(node, shape)) is not None:
                dtype = helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)
                self._values[name] = np.asarray(result).astype(dtype).reshape(shape)

    def _add_join(self, node: onnx.NodeProto) -> None:
        """A loop's body is given the shapes of its first turn."""
        name, sources = node.output[0], list(node.input[:2])
        if node.op_type == flat_graph.IF:
            condition, *sources = node.input
            if (value := self.value(condition)) is not None:
                sources = [sources[0 if value.all() else 1]]
                if sources[0] in self._values:
                    self._values[name] = self._values[sources[0]]
        elif node.op_type == flat_graph.CARRY:
            sources = sources[:1]
        elif node.op_type == flat_graph.OPAQUE:
            return
        if len(set(map(self.shape, sources))) == 1 and sources[0] in self._types:
            self._types[name] = self._types[sources[0]]

    def _add_tensor(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        is_here = tensor.data_location != onnx.TensorProto.EXTERNAL
        if is_here and math.prod(tensor.dims) <= _MAX_COMPUTED_ELEMENTS:
            with suppress(KeyError, TypeError, ValueError):
                self._values[name] = numpy_helper.to_array(tensor)

    def _compute(self, node: onnx.NodeProto, shape: Shape) -> Any:
        """The value of its first output, or None."""
        operator, attributes = node.op_type, attributes_of(node)
        if operator in ("Shape", "Size"):
            if (sizes := self.shape(node.input[0])) is None:
                return None
            part = sizes[attributes.get("start") : attributes.get("end")]
            return part if operator == "Shape" else math.prod(sizes)
        needed = node.input[:1] if operator in _RESHAPING else node.input
        if not all(name in self._values for name in needed if name):
            return None
        return _result(operator, [self._values.get(name) for name in needed], attributes, shape)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _result(operator: str, inputs: Sequence[Any], attributes: dict[str, Any], shape: Shape) -> Any:
    if operator in _ELEMENTWISE:
        return _ELEMENTWISE[operator](*inputs)
    if operator in _RESHAPING:
        return inputs[0]
    match operator:
        case "Constant":
            return next(iter(attributes.values()))
        case "ConstantOfShape":
            fill = attributes.get("value")
            return np.full(shape, 0 if fill is None else numpy_helper.to_array(fill).item())
        case "Concat":
            return np.concatenate(inputs, attributes["axis"])
        case "Expand":
            return np.broadcast_to(inputs[0], shape)
        case "Gather":
            return np.take(inputs[0], inputs[1], attributes.get("axis", 0))
        case "Mod":
            return np.fmod(*inputs) if attributes.get("fmod") else np.mod(*inputs)
        case "Range":
            return inputs[0] + inputs[2] * np.arange(shape[0])
        case "ReduceProd" if math.prod(shape) == 1:
            return np.prod(inputs[0])
        case "Slice":
            older = [attributes.get(name) for name in ("starts", "ends", "axes")]
            return _slice(inputs[0], *(inputs[1:] or older))
        case "Transpose":
            return np.transpose(inputs[0], attributes.get("perm"))
    return None


def _slice(array: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    slices = [slice(None)] * array.ndim
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        step = 1 if steps is None else int(steps[index])
        slices[index if axes is None else int(axes[index])] = slice(int(start), int(end), step)
    return array[tuple(slices)]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
