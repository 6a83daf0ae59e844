"""Works out the shape of every tensor in an ONNX graph for given inputs, without running it.

ONNX infers one node's output shapes from its inputs' shapes and from those of their values that are
known. Exports compute sizes inside the graph, so the small tensors that follow from shapes alone
are computed here as well. Neither the weights nor any activation is ever held.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtserve.backends.onnx.graph import attributes_of
from trtserve.spec.tensors import Array, Shape

JOINS = "trtserve.joins"
# The inputs of each kind of join. Any of them may be "".
IF = "If"  # the condition, and what the two branches give
CARRY = "Carry"  # what a loop starts with, and what its body gives for the next turn
LOOP = "Loop"  # those two, then the count of turns and the conditions
OPAQUE = "Scan"  # everything that the value may come from

_MAX_COMPUTED_ELEMENTS = 256
_FLOAT_TYPES = {getattr(onnx.TensorProto, x) for x in ("BFLOAT16", "DOUBLE", "FLOAT", "FLOAT16")}
# Their result is their first input, in the shape and the type that were inferred.
_RESHAPING = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class FlatGraph:
    """A graph and the bodies of its If, Loop and Scan nodes, laid out as one list of nodes.

    Both branches of an If are kept, and a loop's body once, so the list is the same for every
    input. Nodes of the domain `JOINS` stand where values enter or leave a body.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights = list(graph.initializer)
        self.outputs = [value.name for value in graph.output]
        self._numbers = itertools.count()
        self._add_nodes(graph.node, {})

    def _add_nodes(self, nodes: Iterable[onnx.NodeProto], scope: Mapping[str, str]) -> None:
        for node in nodes:
            for names in (node.input, node.output) if scope else ():
                names[:] = [scope.get(name, name) for name in names]
            bodies = {each.name: each.g for each in node.attribute if each.HasField("g")}
            if not bodies:
                self.nodes.append(node)
            elif node.op_type == "If":
                self._add_if(node, [bodies["then_branch"], bodies["else_branch"]], scope)
            elif node.op_type == "Loop":
                self._add_loop(node, bodies["body"], scope)
            else:
                self._add_opaque(node, bodies.values(), scope)

    def _add_if(
        self, node: onnx.NodeProto, branches: list[onnx.GraphProto], scope: Mapping[str, str]
    ) -> None:
        results = []
        for branch in branches:
            inner = self._enter(branch, scope)
            self._add_nodes(branch.node, inner)
            results.append(_names(branch.output, inner))
        for name, *given in zip(node.output, *results, strict=True):
            self._join(IF, [node.input[0], *given], name)

    def _add_loop(
        self, node: onnx.NodeProto, body: onnx.GraphProto, scope: Mapping[str, str]
    ) -> None:
        inner = self._enter(body, scope)
        count, *starts = node.input  # the condition is the first of the values that are carried
        results = _names(body.output, inner)
        for name, start, result in zip(
            _names(body.input, inner)[1:], starts, results, strict=False
        ):
            self._join(CARRY, [start, result], name)
        self._add_nodes(body.node, inner)
        for name, start, result in itertools.zip_longest(node.output, starts[1:], results[1:]):
            self._join(LOOP, [start or "", result, count, starts[0], results[0]], name)

    def _add_opaque(
        self, node: onnx.NodeProto, bodies: Iterable[onnx.GraphProto], scope: Mapping[str, str]
    ) -> None:
        results = []
        for body in bodies:
            inner = self._enter(body, scope)
            for name in _names(body.input, inner):
                self._join(OPAQUE, node.input, name)
            self._add_nodes(body.node, inner)
            results += _names(body.output, inner)
        for name in node.output:
            self._join(OPAQUE, [*node.input, *results], name)

    def _enter(self, body: onnx.GraphProto, scope: Mapping[str, str]) -> dict[str, str]:
        """Gives a body's own tensors names that no other body has, and takes in its weights."""
        own = [each.name for values in (body.input, body.initializer) for each in values]
        own += [name for node in body.node for name in node.output if name]
        number = next(self._numbers)
        inner = {**scope, **{name: f"{name}\0{number}" for name in own}}
        for tensor in body.initializer:
            tensor.name = inner[tensor.name]
        self.weights += body.initializer
        return inner

    def _join(self, kind: str, inputs: Sequence[str], output: str | None) -> None:
        if output:
            self.nodes.append(helper.make_node(kind, inputs, [output], domain=JOINS))


def name_in_file(name: str) -> str:
    return name.partition("\0")[0]


def _names(values: Iterable[onnx.ValueInfoProto], scope: Mapping[str, str]) -> list[str]:
    return [scope.get(value.name, value.name) for value in values]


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
    """Infers what can be known of each tensor, as it is given a flat graph's nodes in order."""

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
        if node.domain == JOINS:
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
        if node.op_type == IF:
            condition, *sources = node.input
            if (choice := self.value(condition)) is not None:
                sources = [sources[0 if choice.all() else 1]]
                value = self.value(sources[0])
        elif node.op_type == CARRY:
            sources = sources[:1]
        elif node.op_type == OPAQUE:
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
