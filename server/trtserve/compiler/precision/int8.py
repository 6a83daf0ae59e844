"""Static int8, through ONNX Runtime's quantiser, in a form that TensorRT takes too."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime import quantization

from trtserve.backends.onnx.graph import opset_of
from trtserve.compiler.precision.calibration import Statistics, measure_statistics, open_session
from trtserve.compiler.precision.graphs import finished, tidied
from trtserve.errors import UnsupportedModelError
from trtserve.spec.tensors import Array

_PER_CHANNEL_OPSET = 13
_PRODUCTS = ("MatMul", "Gemm")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_QUANTISED = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits"),
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
}
# Rounding adds noise of peak / 440, so at this ratio of peak to root mean square it adds 3.4%.
# A transformer's outliers go far beyond it, and clipping them is worse than rounding them.
_MAX_PEAK_RATIO = 15
# A table has one scale, since only then can ONNX Runtime look rows up without dequantising it
# all. That is coarse, and worth it only for a table with this share of the weights.
_MIN_TABLE_SHARE = 0.05


def to_int8(
    model: onnx.ModelProto, samples: Sequence[Mapping[str, Array]], scratch: Path
) -> onnx.ModelProto:
    """Quantises convolutions, products with a weight, and large embedding tables.

    A product whose input has outliers gets int8 weights alone. What is in a body stays as it is.
    """
    model = tidied(model)
    _require_fp32(model.graph)
    model = _folded(_upgraded(model), scratch)
    graph = model.graph
    nodes = _nodes_with_weights(graph)
    if not nodes:
        raise UnsupportedModelError(
            "the model has nothing to quantise: no MatMul, Gemm, Conv, ConvTranspose or Gather "
            "outside If, Loop and Scan has constant fp32 weights of its own"
        )
    names = [node.input[0] for node in nodes if node.op_type != "Gather"]
    names += [node.output[0] for node in nodes if node.op_type == "Conv"]
    statistics = measure_statistics(model, list(dict.fromkeys(names)), samples, scratch)
    for name, stats in statistics.items():
        if not math.isfinite(stats.peak + stats.rms):
            raise UnsupportedModelError(f"the samples give {name!r} no finite range to calibrate")
    whole = {node.name for node in nodes if _suits_int8(node, statistics)}
    _split_biases(graph, whole)

    # The quantiser would round any output that a quantised node reads or writes. A table's rows
    # are rounded already, and a constant must be seen to be needed.
    outputs = list(graph.output)
    shown = {node.output[0] for node in nodes if node.op_type == "Gather"}
    shown |= {tensor.name for tensor in graph.initializer}
    graph.value_info.extend(outputs)
    graph.ClearField("output")
    graph.output.extend(value for value in outputs if value.name in shown)
    with _silence():
        quantizer = _quantizer(model, whole, statistics)
        for node in nodes:
            if node.name not in whole:
                quantizer.quantize_weight_tensor_per_channel(node.input[1], _channel_axis(node))
        quantizer.quantize_model()
    graph.ClearField("output")
    graph.output.extend(outputs)

    _spare_other_readers(graph, whole)
    _steer_onnxruntime(graph)
    return finished(model)


def _require_fp32(graph: onnx.GraphProto) -> None:
    if found := sorted(_QUANTISED.intersection(node.op_type for node in graph.node)):
        raise UnsupportedModelError(f"the model is already quantised: it has {found[0]} nodes")
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT16 and len(tensor.dims) > 1:
            raise UnsupportedModelError(f"int8 needs fp32 weights, but {tensor.name!r} is fp16")


def _suits_int8(node: onnx.NodeProto, statistics: Mapping[str, Statistics]) -> bool:
    """Tells whether a node's activations can be quantised, as well as its weights."""
    if node.op_type == "Gather":
        return True
    # The quantiser would lose this factor.
    if any(each.name == "beta" and each.f != 1 for each in node.attribute):
        return False
    # A tensor that was always zero has no known scale.
    peak, rms = statistics[node.input[0]]
    if peak == 0 or (node.op_type == "Conv" and statistics[node.output[0]].peak == 0):
        return False
    return node.op_type in _CONVOLUTIONS or peak <= _MAX_PEAK_RATIO * rms


def _split_biases(graph: onnx.GraphProto, quantised: set[str]) -> None:
    """Moves a Gemm's bias into an Add.

    ONNX Runtime's integer Gemm takes only an int32 bias, which TensorRT refuses.
    """
    for node in list(graph.node):
        if node.name in quantised and node.op_type == "Gemm" and any(node.input[2:]):
            product = f"{node.output[0]}#product"
            inputs = [product, node.input.pop()]
            graph.node.append(helper.make_node("Add", inputs, node.output, product))
            node.output[0] = product


def _spare_other_readers(graph: onnx.GraphProto, quantised: set[str]) -> None:
    """Gives other readers of a tensor, such as a residual connection, its value before rounding."""
    writers = {name: node for node in graph.node for name in node.output}
    integral = {
        node.output[0]
        for node in graph.node
        if node.name in quantised and node.op_type in ("Conv", "Gather")
    }
    exact = {
        node.output[0]: writers[node.input[0]].input[0]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in writers
    }
    exact = {name: source for name, source in exact.items() if source not in integral}
    for node in graph.node:
        if node.name not in quantised:
            node.input[:] = [exact.get(name, name) for name in node.input]


def _steer_onnxruntime(graph: onnx.GraphProto) -> None:
    """Makes two edits that change no value, but decide which kernels ONNX Runtime picks on x86.

    It rewrites as uint8 each QuantizeLinear that feeds one DequantizeLinear and nothing else.
    """
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    gathers = [node for node in graph.node if node.op_type == "Gather"]
    rows = {node.output[0] for node in gathers if node.input[0] in dequantised}
    twins: Counter[str] = Counter()
    for node in [node for node in graph.node if node.op_type == "QuantizeLinear"]:
        source, result = node.input[0], node.output[0]
        # Its integer kernels need that rewrite, which merging twins would prevent. An axis tells
        # them apart, and means nothing where there is one scale.
        if twins[source]:
            node.attribute.append(helper.make_attribute("axis", -twins[source]))
        twins[source] += 1
        # A table's rows must escape it: in uint8 they wouldn't match the table, and every run
        # would dequantise all of that. TensorRT refuses a Gather straight from int8 weights.
        if source in rows:
            node.output[0], shape = f"{result}#rows", f"{result}#shape"
            graph.node.append(helper.make_node("Shape", node.output, [shape]))
            graph.node.append(helper.make_node("Reshape", [node.output[0], shape], [result]))


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = opset_of(model)
    if not 0 < opset < _PER_CHANNEL_OPSET:
        return model
    try:
        upgraded = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedModelError(
            f"int8 needs opset {_PER_CHANNEL_OPSET}, and upgrading from {opset} failed: {error}"
        ) from error
    _copy_signature(model.graph, upgraded.graph)
    return upgraded


def _folded(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Folds batch normalisation and constants, such as a weight's Transpose, into the weights."""
    options = onnxruntime.SessionOptions()
    # Higher levels bring in operators that only ONNX Runtime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch / "folded.onnx")
    open_session(model, scratch, options)
    folded = onnx.load(scratch / "folded.onnx")
    folded.ClearField("opset_import")
    folded.opset_import.extend(model.opset_import)
    _copy_signature(model.graph, folded.graph)
    return tidied(folded)


def _copy_signature(source: onnx.GraphProto, target: onnx.GraphProto) -> None:
    """Undoes what shape inference made of the axes' names."""
    target.ClearField("input")
    target.input.extend(source.input)
    target.ClearField("output")
    target.output.extend(source.output)


def _nodes_with_weights(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Finds the nodes to quantise.

    A weight counts if it is constant and all of its readers want the same scales.
    """
    exposed = {value.name for value in [*graph.input, *graph.output]}
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in exposed}
    sizes = {name: math.prod(tensor.dims) for name, tensor in weights.items()}
    min_table_size = _MIN_TABLE_SHARE * sum(sizes.values())
    readers = defaultdict(list)
    for node in graph.node:
        for place, name in enumerate(node.input):
            readers[name].append((node, place))

    def use(node: onnx.NodeProto, place: int) -> int | str | None:
        name = node.input[place]
        is_matrix = len(weights[name].dims) == 2
        if node.op_type == "Gather" and is_matrix and sizes[name] >= min_table_size:
            return "table"
        fits = node.op_type in _CONVOLUTIONS or (node.op_type in _PRODUCTS and is_matrix)
        return _channel_axis(node) if fits and place == 1 and node.input[0] not in weights else None

    nodes = []
    for name, tensor in weights.items():
        uses = {use(node, place) for node, place in readers[name]}
        if tensor.data_type == onnx.TensorProto.FLOAT and len(uses) == 1 and None not in uses:
            nodes += [node for node, _ in readers[name]]
    return nodes


def _channel_axis(node: onnx.NodeProto) -> int:
    transposed = any(each.name == "transB" and each.i for each in node.attribute)
    return 0 if node.op_type == "Conv" or transposed else 1


def _quantizer(
    model: onnx.ModelProto, chosen: set[str], statistics: Mapping[str, Statistics]
) -> quantization.QDQQuantizer:
    ranges = {
        name: (np.array(-peak, np.float32), np.array(peak, np.float32))
        for name, (peak, _) in statistics.items()
    }
    # On x86 without VNNI, the integer kernels saturate unless weights stay within 64 either way.
    overrides = {
        node.input[1]: [{"axis": _channel_axis(node), "reduce_range": True}]
        for node in model.graph.node
        if node.name in chosen and node.op_type != "Gather"
    }
    # Without this mark, the quantiser infers types again, through copies in the system's folder.
    quantization.quant_utils.add_infer_metadata(model)
    return quantization.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QInt8,
        tensors_range=quantization.TensorsData(quantization.CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[],
        nodes_to_exclude=[node.name for node in model.graph.node if node.name not in chosen],
        op_types_to_quantize=[*_PRODUCTS, *_CONVOLUTIONS, "Gather"],
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "DedicatedQDQPair": True,
            "TensorQuantOverrides": overrides,
            # ONNX Runtime's integer convolution needs an int8 output. Its products don't.
            "OpTypesToExcludeOutputQuantization": [*_PRODUCTS, "ConvTranspose"],
        },
    )


@contextmanager
def _silence() -> Iterator[None]:
    """Mutes warnings, since the quantiser gives its advice through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
