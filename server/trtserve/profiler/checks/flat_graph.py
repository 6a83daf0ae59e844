"""Lays an ONNX graph and the bodies of its If, Loop and Scan nodes out as one list of nodes.

Both branches of an If are kept, and a loop's body once, so the list is the same for every input.
Nodes of the domain `JOINS` stand where values enter or leave a body.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import helper

JOINS = "trtserve.joins"
# The inputs of each kind of join. Any of them may be "".
IF = "If"  # the condition, and what the two branches give
CARRY = "Carry"  # what a loop starts with, and what its body gives for the next turn
LOOP = "Loop"  # those two, then the count of turns and the conditions
OPAQUE = "Scan"  # everything that the value may come from


class FlatGraph:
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
