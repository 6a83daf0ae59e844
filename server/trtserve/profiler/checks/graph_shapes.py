"""Works out the shape of every tensor in an ONNX graph for given inputs, without running it.

ONNX infers one node's output shapes from its inputs' shapes and from those of their values that are
known. Exports compute sizes inside the graph, so the small tensors that follow from shapes alone
are computed here as well. Neither the weights nor any activation is ever held.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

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


class _Tensor(NamedTuple):
    """What is known of one tensor."""

    type: onnx.TypeProto
    shape: Shape | None  # if every size is known
    value: Array | None  # if it is small, and follows from the inputs' shapes
    key: Hashable  # equal only for tensors of which the same is known


def _tensor(declared: onnx.TypeProto, value: Array | None = None) -> _Tensor:
    content = None if value is None else (value.dtype, value.shape, value.tobytes())
    return _Tensor(declared, _shape_of(declared), value, (declared.SerializeToString(), content))


def _shape_of(declared: onnx.TypeProto) -> Shape | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    dims = declared.tensor_type.shape.dim
    sizes = tuple([dim.dim_value if dim.HasField("dim_value") else -1 for dim in dims])
    return None if min(sizes, default=0) < 0 else sizes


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
        self._tensors: dict[str, _Tensor] = {}
        # A network repeats its layers, so most nodes are like an earlier one in all but names.
        self._inferred: dict[Hashable, list[_Tensor | None]] = {}
        for tensor in weights:
            self._add_constant(tensor.name, tensor)
        for value in model.graph.input:
            if value.name in input_shapes:
                element_type, shape = value.type.tensor_type.elem_type, input_shapes[value.name]
                declared = helper.make_tensor_type_proto(element_type, shape)
                self._tensors[value.name] = _tensor(declared)

    def shape(self, name: str) -> Shape | None:
        """Returns a tensor's shape, or None unless every size is known."""
        return self._tensors[name].shape if name in self._tensors else None

    def value(self, name: str) -> Array | None:
        """Returns a tensor's value, or None unless it is small and follows from shapes alone."""
        return self._tensors[name].value if name in self._tensors else None

    def is_float(self, name: str) -> bool:
        tensor = self._tensors.get(name)
        return tensor is not None and tensor.type.tensor_type.elem_type in _FLOAT_TYPES

    def add_node(self, node: onnx.NodeProto) -> None:
        """Infers a node's outputs. They stay unknown if ONNX lacks the operator, or refuses it."""
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._add_constant(node.output[0], node.attribute[0].t)
            return
        if node.domain == flat_graph.JOINS:
            self._add_join(node)
            return
        inputs, outputs, domain = node.input[:], node.output[:], _domain(node.domain)
        if domain not in self._versions or not all(x in self._tensors for x in inputs if x):
            return
        key = (
            domain,
            node.op_type,
            tuple([each.SerializeToString() for each in node.attribute]),
            tuple([name and self._tensors[name].key for name in inputs]),
            tuple(map(bool, outputs)),
        )
        if key not in self._inferred:
            self._inferred[key] = self._infer(node, domain)
        for name, tensor in zip(outputs, self._inferred[key], strict=False):
            if tensor:
                self._tensors[name] = tensor

    def _infer(self, node: onnx.NodeProto, domain: str) -> list[_Tensor | None]:
        inputs = {name: self._tensors[name] for name in node.input if name}
        values = {name: each.value for name, each in inputs.items() if each.value is not None}
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._versions[domain], domain),
                node,
                {name: each.type for name, each in inputs.items()},
                {name: numpy_helper.from_array(value) for name, value in values.items()},
                opset_imports=self._opsets,
            )
        except Exception:  # its C++ raises many kinds, with no base of their own
            return []
        outputs = [_tensor(types[name]) if name in types else None for name in node.output]
        if domain or not outputs or (first := outputs[0]) is None or first.shape is None:
            return outputs
        if math.prod(first.shape) > _MAX_COMPUTED_ELEMENTS:
            return outputs
        with (
            suppress(ArithmeticError, LookupError, TypeError, ValueError),
            np.errstate(all="raise"),
        ):
            if (result := self._compute(node, first.shape)) is not None:
                dtype = helper.tensor_dtype_to_np_dtype(first.type.tensor_type.elem_type)
                value = np.asarray(result).astype(dtype).reshape(first.shape)
                outputs[0] = _tensor(first.type, value)
        return outputs

    def _add_join(self, node: onnx.NodeProto) -> None:
        """Passes a shape into or out of a body. A loop's body gets those of its first turn."""
        sources, value = list(node.input[:2]), None
        if node.op_type == flat_graph.IF:
            condition, *sources = node.input
            if (choice := self.value(condition)) is not None:
                sources = [sources[0 if choice.all() else 1]]
                value = self.value(sources[0])
        elif node.op_type == flat_graph.CARRY:
            sources = sources[:1]
        elif node.op_type == flat_graph.OPAQUE:
            return
        if len(set(map(self.shape, sources))) == 1 and sources[0] in self._tensors:
            self._tensors[node.output[0]] = _tensor(self._tensors[sources[0]].type, value)

    def _add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        value, is_here = None, tensor.data_location != onnx.TensorProto.EXTERNAL
        if is_here and math.prod(tensor.dims) <= _MAX_COMPUTED_ELEMENTS:
            with suppress(KeyError, TypeError, ValueError):
                value = numpy_helper.to_array(tensor)
        declared = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self._tensors[name] = _tensor(declared, value)

    def _compute(self, node: onnx.NodeProto, shape: Shape) -> Any:
        """Returns the value of the node's first output, or None if that isn't known."""
        operator, attributes = node.op_type, attributes_of(node)
        if operator in ("Shape", "Size"):
            if (sizes := self.shape(node.input[0])) is None:
                return None
            part = sizes[attributes.get("start") : attributes.get("end")]
            return part if operator == "Shape" else math.prod(sizes)
        needed = node.input[:1] if operator in _RESHAPING else node.input
        if any(self.value(name) is None for name in needed if name):
            return None
        return _result(operator, list(map(self.value, needed)), attributes, shape)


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
