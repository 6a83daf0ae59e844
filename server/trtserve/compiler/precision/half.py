"""Half precision, through ONNX Runtime's float16 converter."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, numpy_helper
from onnxruntime.transformers import float16

from trtserve.backends.onnx.graph import opset_of, subgraphs
from trtserve.compiler.edits.pooling import NODE_PREFIX
from trtserve.compiler.precision.calibration import measure_statistics
from trtserve.compiler.precision.graphs import captures, finished, float_names, tidied
from trtserve.errors import UnsupportedModelError
from trtserve.spec.tensors import Array

_FP16 = np.finfo(np.float16)
# Real traffic will exceed what the samples show.
_SAFE_PEAK = float(_FP16.max) / 4

# Large inside, but with results of an ordinary size.
_SUMMING = {
    *("Softmax", "LogSoftmax", "Softplus", "Log", "ReduceMean", "ReduceL2", "ReduceLogSum"),
    *("ReduceLogSumExp", "LayerNormalization", "RMSNormalization", "GroupNormalization"),
    *("InstanceNormalization", "MeanVarianceNormalization", "LpNormalization", "LRN"),
}
# With results of any size.
_GROWING = {
    *("Pow", "Exp", "Sinh", "Cosh", "Reciprocal", "CumSum"),
    *("ReduceSum", "ReduceSumSquare", "ReduceProd", "ReduceL1"),
}
# With results as extreme as their inputs.
_PASSING = {
    *("Add", "Sub", "Mul", "Neg", "Sum", "Sqrt", "ReduceMean", "Where", "Trilu", "Cast"),
    *("Identity", "Expand", "Tile", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice"),
    "Concat",
}
# Their weights are most of a model, so only a value that was seen keeps them in fp32.
_WEIGHTY = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
# Their schemas may allow fp16, but it changes their meaning or has no kernel.
_FP32_ONLY = {"Range", "BitCast", "EyeLike"}


def to_fp16(
    model: onnx.ModelProto, samples: Sequence[Mapping[str, Array]], scratch: Path
) -> onnx.ModelProto:
    """Converts a model to fp16. Constants beyond fp16's range are clamped to it."""
    return _convert(tidied(model), set())


def to_mixed(
    model: onnx.ModelProto, samples: Sequence[Mapping[str, Array]], scratch: Path
) -> onnx.ModelProto:
    """Converts a model to fp16, except for what is prone to overflow or nears it on the samples."""
    model = tidied(model)
    floats = float_names(model.graph)
    written = [name for node in model.graph.node for name in node.output]
    names = [name for name in [*samples[0], *written] if name in floats]
    statistics = measure_statistics(model, names, samples, scratch)
    large = {name for name, stats in statistics.items() if stats.peak > _SAFE_PEAK}
    kept = {node.name for node in model.graph.node if large & {*node.input, *node.output}}
    return _convert(model, kept | _prone_nodes(model.graph, floats))


def _prone_nodes(graph: onnx.GraphProto, floats: set[str]) -> set[str]:
    """Finds the nodes prone to overflow from the graph, as samples may reach no extreme."""
    extreme = {tensor.name for tensor in graph.initializer if _is_extreme(tensor)}
    prone = set()
    for node in graph.node:
        fed = node.op_type not in _WEIGHTY and not extreme.isdisjoint(node.input)
        grows = (
            node.op_type in _GROWING
            or (node.op_type == "Mul" and node.input[0] == node.input[1])
            or any(_is_extreme(attribute.t) for attribute in node.attribute)
        )
        if fed or grows or node.op_type in _SUMMING:
            prone.add(node.name)
        if grows or (fed and node.op_type in _PASSING):
            extreme.update(floats.intersection(node.output))
    return prone


def _is_extreme(tensor: TensorProto) -> bool:
    """Tells whether a constant is beyond fp16, as a mask's -3.4e38 or an epsilon of 1e-12 is."""
    if tensor.data_type != TensorProto.FLOAT:
        return False
    values = np.abs(numpy_helper.to_array(tensor))
    peak = float(values.max(initial=0, where=np.isfinite(values)))
    return peak > float(_FP16.max) or (values.size == 1 and 0 < peak < float(_FP16.tiny))


def _convert(model: onnx.ModelProto, kept: set[str]) -> onnx.ModelProto:
    graph = model.graph
    floats = float_names(graph)
    own_nodes = {node.name for node in graph.node}
    kept = kept | _fp32_only_nodes(model, floats)
    kept |= {name for name in own_nodes if name.startswith(NODE_PREFIX)}
    if not any(
        node.name not in kept and node.op_type != "Cast" and floats & {*node.input, *node.output}
        for node in graph.node
    ):
        raise UnsupportedModelError(
            "the model has no fp32 operation that can be done in fp16, outside the bodies of If, "
            "Loop and Scan, which stay as they are"
        )

    # The converter would give an output that is also an input a second producer.
    outputs = list(graph.output)
    inputs = {value.name for value in graph.input}
    graph.ClearField("output")
    graph.output.extend(value for value in outputs if value.name not in inputs)
    # It can't put casts inside a body, so what a body reads from outside poses as an input.
    captured = {node.name: captures(node) for node in graph.node}
    for node in graph.node:
        node.input.extend(captured[node.name])
    _copy_shared_weights(graph, kept)

    float16.convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, op_block_list=[], node_block_list=kept
    )

    graph.ClearField("output")
    graph.output.extend(outputs)
    _skip_round_trips(graph, own_nodes)
    for node in graph.node:
        if names := captured.get(node.name):
            _rename_in_bodies(node, dict(zip(names, node.input[-len(names) :], strict=True)))
            del node.input[-len(names) :]
    return finished(model)


def _fp32_only_nodes(model: onnx.ModelProto, floats: set[str]) -> set[str]:
    """Finds the nodes that have bodies, compute sizes or indices, or have no fp16 form."""
    opset = opset_of(model)
    names = set()
    # fp16 holds whole numbers only up to 2048, and a scale's rounding can change a shape.
    exact: set[str] = set()
    weights = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        from_shapes = node.op_type in ("Shape", "Size") or (
            not exact.isdisjoint(node.input)
            and all(name in exact or name in weights for name in node.input if name)
            and node.op_type not in _WEIGHTY | {"Gather", "Slice", "Expand", "ConstantOfShape"}
        )
        if from_shapes or (node.op_type in ("Gather", "Slice") and node.input[0] in exact):
            exact.update(node.output)
            if node.op_type not in ("Shape", "Size"):
                names.add(node.name)
        if any(subgraphs(node)) or not _takes_fp16(node, opset, floats):
            names.add(node.name)
    return names


def _takes_fp16(node: onnx.NodeProto, opset: int, floats: set[str]) -> bool:
    if node.domain not in ("", "ai.onnx"):
        return node.domain == "com.microsoft"
    if node.op_type in _FP32_ONLY or "Sequence" in node.op_type or "Optional" in node.op_type:
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    places = [
        *zip(node.input, schema.inputs, strict=False),
        *zip(node.output, schema.outputs, strict=False),
    ]
    return all("tensor(float16)" in place.types for name, place in places if name in floats)


def _copy_shared_weights(graph: onnx.GraphProto, kept: set[str]) -> None:
    """Gives the fp32 nodes their own copies of shared weights.

    The converter rounds a weight for all its readers if one of them is in fp16.
    """
    rounded = {name for node in graph.node if node.name not in kept for name in node.input}
    read_whole = {name for node in graph.node if node.name in kept for name in node.input}
    inputs = {value.name for value in graph.input}
    copies = {}
    for tensor in list(graph.initializer):
        shared = tensor.name in rounded and tensor.name in read_whole
        if shared and tensor.data_type == TensorProto.FLOAT and tensor.name not in inputs:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = copies[tensor.name] = f"{tensor.name}_kept_in_fp32"
    for node in graph.node:
        if node.name in kept:
            node.input[:] = [copies.get(name, name) for name in node.input]


def _skip_round_trips(graph: onnx.GraphProto, own_nodes: set[str]) -> None:
    """Removes the casts to fp16 and back between two fp32 nodes, which would overflow."""
    casts = [node for node in graph.node if node.name not in own_nodes]
    sources = {
        cast.output[0]: cast.input[0]
        for cast in casts
        if cast.attribute[0].i == TensorProto.FLOAT16
    }
    skipped = {}
    for cast in casts:
        if cast.attribute[0].i == TensorProto.FLOAT and cast.input[0] in sources:
            # The Identity is dropped later, unless it writes an output.
            cast.op_type = "Identity"
            cast.ClearField("attribute")
            cast.input[0] = skipped[cast.output[0]] = sources[cast.input[0]]
    for node in graph.node:
        node.input[:] = [skipped.get(name, name) for name in node.input]


def _rename_in_bodies(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for body in subgraphs(node):
        for inner in body.node:
            inner.input[:] = [names.get(name, name) for name in inner.input]
            _rename_in_bodies(inner, names)
