"""The network, and the ONNX parser that fills it."""

from pathlib import Path

import onnx
from fake_gpu.device import Sealed

from fake_trt.calls import call_back
from fake_trt.interfaces import Dims, ILogger, typed
from fake_trt.model import TYPES, find_inputs


class ITensor(Sealed):
    def __init__(self, tensor):
        self._tensor = tensor

    name = property(lambda self: self._tensor.name)
    dtype = property(lambda self: self._tensor.kind)
    shape = property(lambda self: Dims(self._tensor.shape))
    is_shape_tensor = property(lambda self: self._tensor.is_shape)


class INetworkDefinition(Sealed):
    def __init__(self, flags):
        self._flags, self._proto, self._inputs = flags, None, []

    num_inputs = property(lambda self: len(self._inputs))

    def get_input(self, index):
        return self._inputs[index] if 0 <= index < len(self._inputs) else None


class ParserError(Sealed):
    def __init__(self, text, index, node):
        self._text, self._index, self._node = text, index, node or onnx.NodeProto()

    def desc(self):
        return self._text

    def node(self):
        return self._index

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class OnnxParser(Sealed):
    _lacks = ()

    def __init__(self, network, logger):
        self._network, self._logger, self._errors = network, typed(logger, ILogger), []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def supports_operator(self, op_name):
        """As the real one may, it admits to those that it then fails on."""
        return onnx.defs.has(typed(op_name, str))

    def _fail(self, text, index=-1, node=None):
        self._errors.append(ParserError(text, index, node))
        call_back(self._logger, "log", ILogger.ERROR, text)
        return False

    def parse(self, model, path=None):
        try:
            proto = onnx.load_from_string(bytes(model))
            onnx.load_external_data_for_model(proto, str(Path(typed(path or "", str)).parent))
            proto = onnx.shape_inference.infer_shapes(proto)
        except Exception as error:
            return self._fail(f"Failed to parse the ONNX model: {error}")
        graph = proto.graph
        proto.ir_version = max(proto.ir_version, 4)  # From 4 on, weights need not be inputs.
        weights = {tensor.name for tensor in graph.initializer}
        for value in [value for value in graph.input if value.name in weights]:
            graph.input.remove(value)
        functions = {function.name for function in proto.functions}
        for index, node in enumerate(graph.node):
            known = onnx.defs.has(node.op_type) or node.op_type in functions
            if not known or node.op_type in self._lacks:
                return self._fail("Plugin not found for this operator", index, node)
        for value in [*graph.input, *graph.output]:
            if value.type.tensor_type.elem_type not in TYPES:
                return self._fail(f"Failed to convert the type of {value.name} to a TensorRT type")
        inputs = find_inputs(graph)
        self._network._proto = proto
        self._network._inputs = [ITensor(inputs[value.name]) for value in graph.input]
        return True
