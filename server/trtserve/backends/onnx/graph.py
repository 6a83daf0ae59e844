"""Walks an ONNX graph, and rewrites it node by node with the types and constants in scope."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trtserve.spec.tensors import Array

# Larger constants are weights, which no edit reads or makes.
MAX_CONSTANT_ELEMENTS = 1 << 20
_CONSTANT_TYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


class Scope(NamedTuple):
    """What a node can see: its own graph so far, and those around it."""

    opset: int
    types: MutableMapping[str, onnx.TypeProto]
    sources: MutableMapping[str, NodeProto | TensorProto | None]  # None: a graph's input

    def element_type(self, name: str) -> int:
        """Returns a tensor's element type, or 0 if it isn't known."""
        if isinstance(source := self.sources.get(name), TensorProto):
            return source.data_type
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def shape(self, name: str) -> list[int | None] | None:
        """Returns a tensor's shape with None for each unknown size, or None for any rank."""
        if isinstance(source := self.sources.get(name), TensorProto):
            return list(source.dims)
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        dims = self.types[name].tensor_type.shape.dim
        return [each.dim_value if each.HasField("dim_value") else None for each in dims]

    def producer(self, name: str) -> NodeProto | None:
        source = self.sources.get(name)
        return source if isinstance(source, NodeProto) else None

    def constant(self, name: str) -> Array | None:
        """Returns a tensor's value if it is a small constant, and otherwise None."""
        source = self.sources.get(name)
        if isinstance(source, NodeProto) and source.op_type == "Constant" and source.attribute:
            value = source.attribute[0]
            if value.name in _CONSTANT_TYPES:
                return np.array(helper.get_attribute_value(value), _CONSTANT_TYPES[value.name])
            source = value.t if value.name == "value" else None
        if isinstance(source, TensorProto) and is_small(source):
            return numpy_helper.to_array(source)
        return None


# Gives the nodes that take a node's place, or None to keep it.
Rule = Callable[[NodeProto, Scope], list[NodeProto] | None]


def rewrite(model: onnx.ModelProto, rule: Rule) -> bool:
    """Applies the rule to each node in order, in subgraphs too. Returns whether any changed."""
    return _rewrite(model.graph, Scope(opset_of(model), {}, {}), rule)


def _rewrite(graph: onnx.GraphProto, outer: Scope, rule: Rule) -> bool:
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type for value in values if value.type.WhichOneof("value")}
    sources: dict[str, NodeProto | TensorProto | None] = {x.name: None for x in graph.input}
    sources |= {tensor.name: tensor for tensor in graph.initializer}
    scope = Scope(outer.opset, ChainMap(types, outer.types), ChainMap(sources, outer.sources))
    nodes: list[NodeProto] = []
    is_changed = is_changed_inside = False
    for node in graph.node:
        if (replacement := rule(node, scope)) is None:
            for inner in subgraphs(node):
                is_changed_inside |= _rewrite(inner, scope, rule)
        is_changed |= replacement is not None
        for each in [node] if replacement is None else replacement:
            nodes.append(each)
            sources |= dict.fromkeys(filter(None, each.output), each)
    if is_changed:
        replace_nodes(graph, nodes)
    return is_changed or is_changed_inside


def replace_nodes(graph: onnx.GraphProto, nodes: list[NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)  # some are the graph's own, and about to go
    graph.ClearField("node")
    graph.node.extend(copies.node)


def opset_of(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    return max(versions, default=0)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Lists the graph, and the bodies of all its branches and loops."""
    attributes = (each for node in all_nodes(graph.node) for each in node.attribute)
    return [graph, *(each.g for each in attributes if each.HasField("g"))]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, and those inside their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def names_read(node: NodeProto) -> Iterator[str]:
    """Yields a node's inputs, and every name that its branches or its body read."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from names_read(inner)


def renamed(node: NodeProto, rename: Callable[[str], str]) -> NodeProto:
    """Returns a copy in which each tensor, in its subgraphs too, has its new name."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [name and rename(name) for name in node.input]
    copy.output[:] = [name and rename(name) for name in node.output]
    for graph in subgraphs(copy):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = rename(value.name)
        for tensor in graph.initializer:
            tensor.name = rename(tensor.name)
        replace_nodes(graph, [renamed(inner, rename) for inner in graph.node])
    return copy


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def constant_node(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def is_small(tensor: TensorProto) -> bool:
    is_inline = tensor.data_location != TensorProto.EXTERNAL
    return is_inline and math.prod(tensor.dims) <= MAX_CONSTANT_ELEMENTS


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")
