"""Edits an ONNX graph that TensorRT has refused, in ways that keep its answers."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx.inliner
from onnx import NodeProto, helper, numpy_helper

from trtserve.backends.onnx.file import name_nodes
from trtserve.backends.onnx.graph import (
    Scope,
    all_graphs,
    is_small,
    is_standard,
    names_read,
    opset_of,
    replace_nodes,
    rewrite,
    subgraphs,
)
from trtserve.backends.onnx.rules import (
    expand_definition,
    first_of,
    fold_constant,
    inline_branch,
    make_bounds_scalar,
    resolve_sequence,
    restate,
)

# Each pass can tell more shapes, from the constants that the last one made.
_MAX_PASSES = 32
# Their further outputs change nothing in the first. BatchNormalization's, for one, do.
_WITH_SPARE_OUTPUTS = frozenset({"Attention", "Dropout", "LayerNormalization", "MaxPool"})
_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4
_HIDDEN = "trtserve.hidden"  # a domain that shape inference knows nothing of


class Editor:
    """Owns a model, and edits it step by step. Weights are set aside meanwhile, and never read."""

    def __init__(self, model: onnx.ModelProto, sizes: Mapping[str, Sequence[int | None]]) -> None:
        """Prepares a model for editing, with its weights set aside.

        `sizes` has, by input, the size of each axis that never varies.
        """
        graph = model.graph
        self._is_simplified = False
        self._is_changed = bool(graph.sparse_initializer or model.functions)
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        defaults = {tensor.name for tensor in graph.initializer}
        self._inputs = [_copy(value) for value in graph.input if value.name not in defaults]
        self._outputs = list(map(_copy, graph.output))
        for value in self._inputs:
            pairs = zip(value.type.tensor_type.shape.dim, sizes.get(value.name, ()), strict=False)
            for dim, size in pairs:
                if size is not None and not dim.HasField("dim_value"):
                    dim.dim_value, self._is_changed = size, True
        self._weights = [tensor for tensor in graph.initializer if not is_small(tensor)]
        stand_ins = [
            helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in self._weights
        ]
        self._model = onnx.ModelProto(
            ir_version=max(model.ir_version, _FIRST_IR_WITH_UNLISTED_WEIGHTS),
            opset_import=model.opset_import,
            functions=model.functions,
            graph=onnx.GraphProto(
                name=graph.name,
                node=graph.node,
                input=self._inputs + stand_ins,
                output=graph.output,
                initializer=[tensor for tensor in graph.initializer if is_small(tensor)],
            ),
        )
        # A plugin's results can't be inferred, so the parser goes by what the file declares.
        self._declared = list(map(_copy, graph.value_info))
        # By the name of each node that `replace` has made, the file's own that it stands for.
        self.origins: dict[str, NodeProto] = {}

    @property
    def model(self) -> onnx.ModelProto:
        """The graph so far, with inferred types, and with inputs in the place of its weights."""
        return self._model

    def simplify(self) -> bool:
        """Makes the edits that suit any graph, once. Returns whether that changed anything.

        They inline functions and constant branches, fold constants, resolve sequences, and drop
        what no output needs.
        """
        if self._is_simplified:
            return False
        self._is_simplified = True
        if self._model.functions:
            with suppress(RuntimeError):  # their opsets differ, so the parser must do it
                self._model = onnx.inliner.inline_local_functions(self._model)
        return self._settle() or self._is_changed

    def replace(self, operators: Collection[str]) -> bool:
        """Restates or expands the nodes of these operators. Returns whether any could be."""

        def rule(node: NodeProto, scope: Scope) -> list[NodeProto] | None:
            if node.op_type not in operators:
                return None
            origin = self.origins.get(node.name)
            if origin is not None and origin.op_type == node.op_type:
                return None  # it has been restated already
            if (nodes := first_of(restate, expand_definition)(node, scope)) is not None:
                if origin is None:
                    origin = NodeProto()
                    origin.CopyFrom(node)
                inner = (x for each in nodes for g in subgraphs(each) for x in _nodes_of(g))
                for each in (*nodes, *inner):
                    each.name = f"{origin.name or origin.op_type}/edit_{len(self.origins)}_"
                    self.origins[each.name] = origin
            return nodes

        self._infer()
        if is_changed := rewrite(self._model, rule):
            self._settle()
        return is_changed

    def serialized(self) -> bytes:
        """Serializes the whole model, with external weights left where they are."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        for field in ("input", "output", "value_info"):
            graph.ClearField(field)
        graph.input.extend(self._inputs)
        graph.output.extend(self._outputs)
        graph.value_info.extend(self._declared)
        read = {name for node in graph.node for name in names_read(node)}
        read |= {value.name for value in graph.output}
        graph.initializer.extend(each for each in self._weights if each.name in read)
        content: bytes = model.SerializeToString()
        return content

    def _settle(self) -> bool:
        rule = first_of(fold_constant, inline_branch, resolve_sequence, make_bounds_scalar)
        is_changed = False
        for _ in range(_MAX_PASSES):
            is_pruned = _prune(self._model.graph)
            self._infer()
            if not (rewrite(self._model, rule) or is_pruned):
                break
            is_changed = True
        name_nodes(self._model)
        return is_changed

    def _infer(self) -> None:
        """Infers shapes from the inputs alone: those that a file declares are often stale."""
        for graph in all_graphs(self._model.graph):
            graph.ClearField("value_info")
            own_inputs = () if graph is self._model.graph else graph.input
            for value in (*own_inputs, *graph.output):
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")
        if opset_of(self._model):
            with suppress(onnx.shape_inference.InferenceError):
                self._model = _with_inferred_shapes(self._model)


def _with_inferred_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Infers shapes as ONNX does, except for sizes that it rounds differently from the runtimes.

    Those nodes are hidden from a second pass, so that nothing is derived from their sizes.
    """
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graphs = list(all_graphs(inferred.graph))
    if not any(_has_rounded_sizes(node) for graph in graphs for node in graph.node):
        return inferred
    for graph in graphs:
        hidden = [node for node in graph.node if _has_rounded_sizes(node)]
        rounded = {name: node for node in hidden for name in node.output}
        made = {name for node in graph.node for name in node.output}
        for value in (*graph.value_info, *graph.output):
            if value.name in rounded:
                is_pool = rounded[value.name].op_type.endswith("Pool")
                for dim in value.type.tensor_type.shape.dim[2 if is_pool else 0 :]:
                    dim.Clear()
            elif value.name in made and value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for node in hidden:
            node.domain = _HIDDEN
    inferred.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
    inferred = onnx.shape_inference.infer_shapes(inferred, data_prop=True)
    del inferred.opset_import[-1]
    for node in _nodes_of(inferred.graph):
        if node.domain == _HIDDEN:
            node.domain = ""
    return inferred


def _has_rounded_sizes(node: NodeProto) -> bool:
    """Tells whether a node is a pool that rounds up, or a resize by scales."""
    if node.op_type in ("Resize", "Upsample"):
        return is_standard(node) and not any(node.input[3:])
    return is_standard(node) and any(x.name == "ceil_mode" and x.i for x in node.attribute)


def _prune(graph: onnx.GraphProto) -> bool:
    """Drops the nodes and the spare outputs that nothing reads. Returns whether there were any."""
    is_changed = False
    for inner in (each for node in graph.node for each in subgraphs(node)):
        is_changed |= _prune(inner)
    places = {name: place for place, node in enumerate(graph.node) for name in node.output}
    needed: set[str] = set()
    kept: set[int] = set()
    pending = [value.name for value in graph.output]
    while pending:
        needed.add(name := pending.pop())
        if name in places and places[name] not in kept:
            kept.add(places[name])
            pending += names_read(graph.node[places[name]])
    for node in graph.node:
        if is_standard(node) and node.op_type in _WITH_SPARE_OUTPUTS:
            # Attention's past and present come in pairs.
            has_past = node.op_type == "Attention" and any(node.input[4:6])
            if len(node.output) > 1 and needed.isdisjoint(node.output[1:]) and not has_past:
                del node.output[1:]
                is_changed = True
    if len(kept) < len(graph.node):
        replace_nodes(graph, [graph.node[place] for place in sorted(kept)])
        is_changed = True
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in needed:
            del graph.initializer[place]
    return is_changed


def _nodes_of(graph: onnx.GraphProto) -> list[NodeProto]:
    return [node for each in all_graphs(graph) for node in each.node]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indexes = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(sparse.dims, values.dtype)
    if indexes.ndim == 1:
        array.flat[indexes] = values
    else:
        array[tuple(indexes.T)] = values
    return numpy_helper.from_array(array, sparse.values.name)


def _copy(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=value.name, type=value.type)
