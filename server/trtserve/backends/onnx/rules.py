"""The rewrites of single ONNX nodes. Each keeps the model's answers.

A rule is given a node and its scope, and returns the nodes that take its place, or None.
"""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trtserve.backends.onnx.graph import (
    MAX_CONSTANT_ELEMENTS,
    Rule,
    Scope,
    attributes_of,
    constant_node,
    is_standard,
    renamed,
    subgraphs,
)
from trtserve.spec.tensors import Array

# Chance must stay in each run, and TensorRT chooses its INT8 kernels by the quantising nodes.
_NEVER_FOLDED = frozenset(
    {"Constant", "QuantizeLinear", "DequantizeLinear", "Dropout", "Bernoulli", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# By operator: the types that TensorRT refuses it, each with a type that holds all their values.
_WIDER_TYPES: Mapping[str, Mapping[int, int]] = {
    "Clip": {TensorProto.INT8: TensorProto.INT32},
    "Mod": {TensorProto.INT8: TensorProto.INT32},
    "ReduceMax": {TensorProto.BOOL: TensorProto.INT32},
    "ReduceMin": {TensorProto.BOOL: TensorProto.INT32},
    "Celu": dict.fromkeys((TensorProto.FLOAT16, TensorProto.BFLOAT16), TensorProto.FLOAT),
}
_FIRST_OPSET_WITH_AXES_INPUTS = 13
_FATAL = 4  # ONNX Runtime's highest level of logging


def fold_constant(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Computes a node whose result is the same in every run."""
    if not is_standard(node) or node.op_type in _NEVER_FOLDED or subgraphs(node):
        return None
    if node.op_type in ("Shape", "Size"):
        return _fold_shape(node, scope)
    inputs = {}
    for name in filter(None, node.input):
        if (value := scope.constant(name)) is None:
            return None
        inputs[name] = value
    # A few numbers can ask for gigabytes. NonZero's result has no known size, but a bound.
    sizes = [scope.shape(name) for name in filter(None, node.output)]
    if node.op_type != "NonZero" and not all(map(_is_small, sizes)):
        return None
    names = list(filter(None, node.output))
    try:
        results = _evaluate(node, inputs, scope.opset)
        return [constant_node(name, result) for name, result in zip(names, results, strict=True)]
    except Exception:  # its errors have no base of their own. The node is then left to TensorRT.
        return None


def _evaluate(node: NodeProto, inputs: Mapping[str, Array], opset: int) -> list[Array]:
    """Runs one node on ONNX Runtime, which gives the model's answers on the CPU too.

    ONNX's own evaluator differs from it on several operators, such as Softmax before opset 13.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when the library loads
    import onnxruntime  # which only a graph that needs folding should wait for

    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    constants = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model_gen_version(
        helper.make_graph([node], "constant", [], outputs, constants), opset_imports=opsets
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results: list[Array] = session.run(None, {})
    return results


def _fold_shape(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    if (shape := scope.shape(node.input[0])) is None:
        return None
    given = attributes_of(node)
    shape = shape[given.get("start") : given.get("end")]
    if len(sizes := [size for size in shape if size is not None]) < len(shape):
        return None
    value = sizes if node.op_type == "Shape" else math.prod(sizes)
    return [constant_node(node.output[0], np.array(value, np.int64))]


def _is_small(shape: list[int | None] | None) -> bool:
    if shape is None or None in shape:
        return False
    return math.prod(size or 0 for size in shape) <= MAX_CONSTANT_ELEMENTS


def inline_branch(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Replaces an If whose condition is constant by the branch that it takes."""
    if node.op_type != "If" or (condition := scope.constant(node.input[0])) is None:
        return None
    branch: onnx.GraphProto = attributes_of(node)[
        "then_branch" if condition.all() else "else_branch"
    ]
    nodes = [helper.make_node("Constant", [], [x.name], value=x) for x in branch.initializer]
    nodes += branch.node
    # Another branch, or the graph around it, may use the same names.
    own = {name: f"{node.output[0]}/{name}" for each in nodes for name in each.output}
    nodes = [renamed(each, lambda name: own.get(name, name)) for each in nodes]
    pairs = zip(branch.output, node.output, strict=True)
    return nodes + [_identity(own.get(value.name, value.name), name) for value, name in pairs]


def make_bounds_scalar(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Gives a Range the scalars that it needs. AffineGrid's definition gives it lists of one."""
    if node.op_type != "Range" or all(scope.shape(name) != [1] for name in node.input):
        return None
    steps = _Steps(node, scope)
    bounds = [steps.add("Reshape", name, steps.constant([])) for name in node.input]
    return steps.ending(steps.add("Range", *bounds))


def resolve_sequence(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Takes tensors from where a sequence got them. TensorRT has no sequences."""
    if node.op_type == "ConcatFromSequence" and (items := _items(node.input[0], scope)):
        given, steps = attributes_of(node), _Steps(node, scope)
        if given.get("new_axis"):
            items = [steps.on_axis("Unsqueeze", item, given["axis"]) for item in items]
        return steps.ending(steps.add("Concat", *items, axis=given["axis"]))
    if node.op_type == "SequenceLength" and (items := _items(node.input[0], scope)) is not None:
        return [constant_node(node.output[0], np.array(len(items), np.int64))]
    if node.op_type != "SequenceAt" or (position := scope.constant(node.input[1])) is None:
        return None
    index = int(position.item())
    if (items := _items(node.input[0], scope)) is not None:
        is_inside = -len(items) <= index < len(items)
        return [_identity(items[index], node.output[0])] if is_inside else None
    split = scope.producer(node.input[0])
    return (
        _piece(node, split, index, scope) if split and split.op_type == "SplitToSequence" else None
    )


def _items(sequence: str, scope: Scope) -> list[str] | None:
    """Lists the tensors of a sequence that is made by appending, or else returns None."""
    appended: list[str] = []
    while (node := scope.producer(sequence)) is not None:
        if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
            return [*node.input, *reversed(appended)]
        if node.op_type != "SequenceInsert" or any(node.input[2:]):
            break
        sequence = node.input[0]
        appended.append(node.input[1])
    return None


def _piece(node: NodeProto, split: NodeProto, index: int, scope: Scope) -> list[NodeProto] | None:
    given, steps, whole = attributes_of(split), _Steps(node, scope), split.input[0]
    axis: int = given.get("axis", 0)
    if not any(split.input[1:]):
        position = steps.constant([index] if given.get("keepdims", 1) else index)
        return steps.ending(steps.add("Gather", whole, position, axis=axis))
    if (lengths := scope.constant(split.input[1])) is None:
        return None
    if lengths.ndim and -len(lengths) <= index < len(lengths):
        start, length = int(lengths[: index % len(lengths)].sum()), int(lengths[index])
    elif not lengths.ndim and index >= 0:
        start, length = index * int(lengths), int(lengths)
    else:
        return None
    bounds = (steps.constant([each]) for each in (start, start + length, axis))
    return steps.ending(steps.add("Slice", whole, *bounds))


def restate(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Rewrites a node that TensorRT refuses with other operators, or in a wider type."""
    if not (is_standard(node) and node.input):
        return None
    steps, first = _Steps(node, scope), node.input[0]
    element_type = scope.element_type(first)
    if wider := _WIDER_TYPES.get(node.op_type, {}).get(element_type):
        inputs = [
            steps.add("Cast", name, to=wider) if scope.element_type(name) == element_type else name
            for name in node.input
        ]
        result = steps.add(node.op_type, *inputs, **attributes_of(node))
        return steps.ending(steps.add("Cast", result, to=element_type))
    if node.op_type == "MatMul":
        left, right = (len(scope.shape(name) or ()) for name in node.input)
        if left == 1 and right > 2:
            product = steps.add("MatMul", steps.on_axis("Unsqueeze", first, 0), node.input[1])
            return steps.ending(steps.on_axis("Squeeze", product, -2))
    return None


def expand_definition(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
    """Replaces an operator by the simpler ones in which the ONNX standard defines it."""
    if not is_standard(node) or not onnx.defs.has(node.op_type, scope.opset):
        return None
    if node.op_type == "Range":  # which is defined as a loop over single elements
        return None
    schema = onnx.defs.get_schema(node.op_type, scope.opset)
    call = NodeProto()
    call.CopyFrom(node)
    given = {each.name for each in node.attribute}
    defaults = (each.default_value for each in schema.attributes.values())
    call.attribute.extend(each for each in defaults if each.name and each.name not in given)
    if (function := _definition(schema, call, scope)) is None or not function.node:
        return None
    return _called(function, call)


def _definition(schema: Any, call: NodeProto, scope: Scope) -> onnx.FunctionProto | None:
    """Returns the function that defines an operator, or None.

    `schema` is an OpSchema, whose type stubs lack these members.
    """

    def usable(opsets: Iterable[int]) -> int:
        return max((each for each in opsets if each <= scope.opset), default=0)

    if opset := usable(schema.function_opset_versions):
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(opset))
    if not (opset := usable(schema.context_dependent_function_opset_versions)):
        return None
    if not all(map(scope.element_type, filter(None, call.input))):
        return None
    types = [
        helper.make_tensor_type_proto(scope.element_type(name), scope.shape(name))
        if name
        else onnx.TypeProto()
        for name in call.input
    ]
    content = schema.get_context_dependent_function_with_opset_version(
        opset, call.SerializeToString(), [each.SerializeToString() for each in types]
    )
    return onnx.FunctionProto.FromString(content)


def _called(function: onnx.FunctionProto, call: NodeProto) -> list[NodeProto]:
    prefix = next(filter(None, call.output))
    names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    names |= {own: name for own, name in zip(function.output, call.output, strict=False) if name}
    nodes = [renamed(x, lambda name: names.get(name, f"{prefix}/{name}")) for x in function.node]
    _bind(nodes, {each.name: each for each in call.attribute})
    return nodes


def _bind(nodes: Iterable[NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Fills in the attributes of a function's nodes that refer to those of its call."""
    for node in nodes:
        for each in [each for each in node.attribute if each.ref_attr_name]:
            if each.ref_attr_name in given:
                name = each.name
                each.CopyFrom(given[each.ref_attr_name])
                each.name = name
            else:
                node.attribute.remove(each)
        for graph in subgraphs(node):
            _bind(graph.node, given)


def first_of(*rules: Rule) -> Rule:
    def rule(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
        results = (each(node, scope) for each in rules)
        return next((nodes for nodes in results if nodes is not None), None)

    return rule


def _identity(source: str, target: str) -> NodeProto:
    return helper.make_node("Identity", [source], [target])


class _Steps:
    """Collects the nodes that take the place of one with a single output."""

    def __init__(self, node: NodeProto, scope: Scope) -> None:
        self._output = node.output[0]
        self._opset = scope.opset
        self._nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, **given: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [self._next_name], **given))
        return self._nodes[-1].output[0]

    def constant(self, value: int | list[int]) -> str:
        self._nodes.append(constant_node(self._next_name, np.array(value, np.int64)))
        return self._nodes[-1].output[0]

    def on_axis(self, operator: str, name: str, axis: int) -> str:
        if self._opset < _FIRST_OPSET_WITH_AXES_INPUTS:
            return self.add(operator, name, axes=[axis])
        return self.add(operator, name, self.constant([axis]))

    def ending(self, result: str) -> list[NodeProto]:
        return [*self._nodes, _identity(result, self._output)]

    @property
    def _next_name(self) -> str:
        return f"{self._output}/{len(self._nodes)}"
