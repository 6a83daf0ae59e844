"""Clean-ups of a graph, before and after it is converted."""

from graphlib import TopologicalSorter

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from trtserve.backends.onnx.graph import subgraphs
from trtserve.errors import UnsupportedModelError


def captures(node: onnx.NodeProto) -> list[str]:
    """Returns the values that the node's bodies read from outside."""
    names = set()
    for body in subgraphs(node):
        read = {name for inner in body.node for name in [*inner.input, *captures(inner)] if name}
        local = {name for inner in body.node for name in inner.output}
        local |= {value.name for value in body.input} | {each.name for each in body.initializer}
        names |= read - local
    return sorted(names)


def float_names(graph: onnx.GraphProto) -> set[str]:
    values = [*graph.input, *graph.output, *graph.value_info]
    return {
        each.name for each in values if each.type.tensor_type.elem_type == TensorProto.FLOAT
    } | {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}


def tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines functions, makes weights initializers, names nodes uniquely and infers types."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    if model.ir_version < 4:
        # Such files had to list every weight as an input.
        inputs = [value for value in graph.input if value.name not in weights]
        graph.ClearField("input")
        graph.input.extend(inputs)
        model.ir_version = 4

    outputs = {value.name for value in graph.output}
    taken = set()
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}#{index}"
        taken.add(node.name)
        if node.op_type == "Constant" and node.output[0] not in outputs:
            value = helper.get_attribute_value(node.attribute[0])
            if node.attribute[0].name in ("value_float", "value_floats"):
                value = numpy_helper.from_array(np.array(value, np.float32))
            if isinstance(value, TensorProto):
                graph.initializer.append(value)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]

    graph.ClearField("value_info")
    # Inference would also rename the outputs' axes, so only its inner findings are taken.
    graph.value_info.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    return model


def finished(model: onnx.ModelProto) -> onnx.ModelProto:
    """Sorts a graph, drops what is unused, and checks it.

    ONNX Runtime's own sort overlooks bodies.
    """
    graph = model.graph
    nodes = list(graph.node)
    reads = [[name for name in [*node.input, *captures(node)] if name] for node in nodes]
    writers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {
        index: [writers[name] for name in names if name in writers]
        for index, names in enumerate(reads)
    }
    used = {value.name for value in [*graph.input, *graph.output]}
    live = []
    for index in reversed(list(TopologicalSorter(needs).static_order())):
        if not used.isdisjoint(nodes[index].output):
            used.update(reads[index])
            live.append(nodes[index])
    graph.ClearField("node")
    graph.node.extend(reversed(live))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    graph.ClearField("value_info")
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedModelError(f"the converted graph isn't valid: {error}") from error
    return model
