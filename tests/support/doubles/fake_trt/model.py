"""What TensorRT would work out about an ONNX model, and its answers, from ONNX Runtime."""

import itertools
import math
import os
from dataclasses import dataclass

import numpy as np
import onnx
from fake_gpu.device import gpu
from onnx import TensorProto, numpy_helper

from fake_trt import noise
from fake_trt.calls import CallError
from fake_trt.interfaces import DataType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TYPES = {
    TensorProto.FLOAT: DataType.FLOAT,
    TensorProto.DOUBLE: DataType.FLOAT,  # The parser narrows it without complaint.
    TensorProto.FLOAT16: DataType.HALF,
    TensorProto.BFLOAT16: DataType.BF16,
    TensorProto.FLOAT8E4M3FN: DataType.FP8,
    TensorProto.INT8: DataType.INT8,
    TensorProto.UINT8: DataType.UINT8,
    TensorProto.INT32: DataType.INT32,
    TensorProto.INT64: DataType.INT64,
    TensorProto.BOOL: DataType.BOOL,
}
AS_FLOAT = (TensorProto.BFLOAT16, TensorProto.DOUBLE)
DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique"}
SHAPE_OPERANDS = {
    "ConstantOfShape": [0],
    "Range": [0, 1, 2],
    "Resize": [3],
    "Slice": [1, 2, 3, 4],
} | {operator: [1] for operator in ("Expand", "OneHot", "Pad", "Reshape", "Tile", "TopK")}


@dataclass
class Tensor:
    name: str
    kind: DataType
    dtype: np.dtype
    shape: tuple
    labels: list
    is_shape: bool = False
    data_dependent: bool = False

    @classmethod
    def of(cls, value):
        declared = value.type.tensor_type
        code = TensorProto.FLOAT if declared.elem_type == TensorProto.DOUBLE else declared.elem_type
        dims = declared.shape.dim
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in dims)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        return cls(value.name, TYPES[code], dtype, shape, [dim.dim_param for dim in dims])

    def nbytes(self, shape):
        return math.prod(shape) * self.dtype.itemsize


def find_inputs(graph):
    sizing = set()
    for node in reversed(graph.node):
        operands = SHAPE_OPERANDS.get(node.op_type, ())
        sizing.update(name for index, name in enumerate(node.input) if index in operands)
        if node.op_type not in {"Shape", "Size", *DATA_DEPENDENT} and sizing & set(node.output):
            sizing.update(node.input)
    inputs = [Tensor.of(value) for value in graph.input]
    for tensor in inputs:
        small = len(tensor.shape) <= 1 and -1 not in tensor.shape
        integer = tensor.kind in (DataType.INT32, DataType.INT64)
        tensor.is_shape = tensor.name in sizing and small and integer
    return {tensor.name: tensor for tensor in inputs}


def _compute_in_float(graph):
    """ONNX Runtime has few BF16 kernels, and TensorRT has no FP64 ones."""
    tensors = list(graph.initializer)
    del graph.value_info[:]
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type in AS_FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i in AS_FLOAT:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.HasField("g"):
                _compute_in_float(attribute.g)
    for tensor in tensors:
        if tensor.data_type in AS_FLOAT:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


class Model:
    def __init__(self, serialized, header=None):
        import onnxruntime

        proto = onnx.load_from_string(serialized)
        graph = proto.graph
        self.inputs = find_inputs(graph)
        self.outputs = {value.name: Tensor.of(value) for value in graph.output}
        self.tensors = self.inputs | self.outputs
        self.weights_bytes = sum(numpy_helper.to_array(each).nbytes for each in graph.initializer)
        constants = [each.t for node in graph.node for each in node.attribute]
        kinds = {each.data_type for each in (*graph.initializer, *constants)}
        self.has_half_weights = TensorProto.FLOAT16 in kinds
        self._output_factor = header["output_factor"] if header else 1
        operators = {node.op_type for node in graph.node}
        self.data_dependent = bool(operators & DATA_DEPENDENT)
        self.capturable = not operators & {"If", "Loop", "Scan", *DATA_DEPENDENT}
        self._labels = {label for each in self.inputs.values() for label in each.labels if label}
        downstream = set()
        for node in graph.node:
            if node.op_type in DATA_DEPENDENT or downstream.intersection(node.input):
                downstream.update(node.output)
        for name in downstream.intersection(self.outputs):
            self.outputs[name].data_dependent = True
        self._known_shapes = {}
        self._run_numbers = itertools.count()

        _compute_in_float(graph)
        self._is_noisy = bool(header) and noise.add_noise(proto, header["tf32"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            raise CallError(f"Could not find any implementation for the network: {error}") from None

    def run(self, arrays, profile=None):
        feed = {
            name: array.astype(np.float32) if self.inputs[name].kind is DataType.BF16 else array
            for name, array in arrays.items()
        }
        if self._is_noisy:
            feed |= noise.factors(gpu.noise, profile, arrays, next(self._run_numbers))
        try:
            results = self._session.run(None, feed)
        except Exception as error:
            raise CallError(f"Shape calculation failed: {error}") from None
        if self._output_factor != 1:
            results = [
                each * self._output_factor if each.dtype.kind == "f" else each for each in results
            ]
        pairs = zip(self.outputs.values(), results, strict=True)
        return {tensor.name: result.astype(tensor.dtype) for tensor, result in pairs}

    def check_labels(self, shapes):
        sizes = {}
        for name, tensor in self.inputs.items():
            for label, size in zip(tensor.labels, shapes[name], strict=True):
                if label and sizes.setdefault(label, size) != size:
                    raise CallError(f"Dimensions with name {label} must be equal.")

    def output_shapes(self, shapes, values):
        """Found by a trial run. A size that depends on the data is -1."""
        key = repr((shapes, values))
        if key not in self._known_shapes:
            self.check_labels(shapes)
            try:
                results = self._trial(shapes, values, 1)
            except CallError:  # One is a safe divisor, but zero is the safe index.
                results = self._trial(shapes, values, 0)
            self._known_shapes[key] = {
                name: self._foreseeable(self.outputs[name], result.shape)
                for name, result in results.items()
            }
        return self._known_shapes[key]

    def _trial(self, shapes, values, fill):
        arrays = {n: np.full(shapes[n], fill, each.dtype) for n, each in self.inputs.items()}
        for name, numbers in values.items():
            arrays[name].flat = numbers
        return self.run(arrays)

    def _foreseeable(self, tensor, shape):
        if not tensor.data_dependent:
            return shape
        if len(shape) != len(tensor.shape):
            return (-1,) * len(shape)
        dims = zip(shape, tensor.shape, tensor.labels, strict=True)
        return tuple(size if label in self._labels else fixed for size, fixed, label in dims)

    def activation_bytes(self, shapes, values):
        """Made up: three times an estimate of the input and output bytes, and an odd remainder."""
        sizes, total = {}, 0
        for name, tensor in self.inputs.items():
            total += tensor.nbytes(shapes[name])
            for label, size in zip(tensor.labels, shapes[name], strict=True):
                sizes[label] = max(size, sizes.get(label, 0)) if label else 1
        for tensor in self.outputs.values():
            dims = zip(tensor.shape, tensor.labels, strict=True)
            total += tensor.nbytes([sizes.get(label, 1) if n < 0 else n for n, label in dims])
        total += sum(4 * math.prod(max(n, 1) for n in numbers) for numbers in values.values())
        return 3 * total + 1000
