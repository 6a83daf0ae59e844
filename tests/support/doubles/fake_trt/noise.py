"""Rounding noise of a tensor core's size, inside the graph.

TF32 and FP16 products keep 11 bits of each operand, and which of two close answers comes out
depends on the kernel. So each computed operand of a product is moved by its own rounding error,
times a factor that stands for the kernel. Operands that need no rounding, such as small integers,
and graphs with no product stay exact. So do the bodies of If, Loop and Scan.

The knob `noise` says what the kernels depend on:

    True          the profile and the inputs' shapes
    "by_profile"  the profile alone
    "atomics"     those, and the run: no two give quite the same answer
    False         nothing: there is no noise
"""

import zlib

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
FACTORS = [f"noise/factor{index}" for index in range(8)]  # the products take them in turn
# Multiplying by 2**n + 1 and subtracting twice drops n of FP32's 24 bits (Veltkamp's splitting).
# An FP16 operand has been rounded to 11 already, so its last bit is the one in doubt.
SPLITTERS = {TensorProto.FLOAT: 2**13 + 1, TensorProto.FLOAT16: 2**14 + 1}
LIMIT = 1e30  # that the splitter doesn't overflow


def add_noise(model, has_tf32):
    """Returns whether it has any, in which case a run must be fed `factors`."""
    graph = model.graph
    if not any(node.op_type in PRODUCTS for node in graph.node):
        return False
    editor = _Editor(model)
    noisy_kinds = {TensorProto.FLOAT16, *[TensorProto.FLOAT] * has_tf32}
    for node in graph.node:
        if node.op_type in PRODUCTS and editor.kinds.get(node.input[0]) in noisy_kinds:
            editor.add_product(node)
        else:
            editor.nodes.append(node)
    if not editor.moved:
        return False
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in editor.nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.input.extend(helper.make_tensor_value_info(x, TensorProto.FLOAT, []) for x in FACTORS)
    return True


def factors(knob, profile, arrays, run_number):
    """They never depend on the values, so a row's answer doesn't depend on its batch-mates'."""
    if not knob or profile is None:
        return dict.fromkeys(FACTORS, np.zeros((), np.float32))
    shapes = sorted((name, array.shape) for name, array in arrays.items())
    kernels = [profile] if knob == "by_profile" else [profile, shapes]
    if knob == "atomics":
        kernels.append(run_number)
    drawn = np.random.default_rng(zlib.crc32(repr(kernels).encode())).uniform(-1.5, 1.5, 8)
    return {name: np.array(each, np.float32) for name, each in zip(FACTORS, drawn, strict=True)}


class _Editor:
    def __init__(self, model):
        graph = model.graph
        self.nodes, self.moved = [], {}
        self.kinds = _element_types(model)
        self._has_clip_inputs = any(
            each.domain in ("", "ai.onnx") and each.version >= 11 for each in model.opset_import
        )
        # Weights are rounded alike by every kernel, and quantised products are exact.
        self._steady = {tensor.name for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "DequantizeLinear" or self._steady.issuperset(node.input):
                self._steady.update(node.output)

    def add_product(self, node):
        """In FP32, as a tensor core accumulates."""
        kind = self.kinds[node.input[0]]
        for index, name in enumerate(node.input):
            if index < 2 and name not in self._steady:
                node.input[index] = self._moved(name, kind)
            elif name:
                node.input[index] = self._widened(name, kind)
        self.nodes.append(node)
        if kind == TensorProto.FLOAT16:
            result, node.output[0] = node.output[0], f"noise/wide/{node.output[0]}"
            self.nodes.append(helper.make_node("Cast", node.output, [result], to=kind))

    def _moved(self, name, kind):
        if name not in self.moved:
            operand = self._widened(name, kind)
            if self._has_clip_inputs:
                value = self._add("Clip", operand, self._constant(-LIMIT), self._constant(LIMIT))
            else:
                value = self._add("Clip", operand, min=-LIMIT, max=LIMIT)
            scaled = self._add("Mul", value, self._constant(SPLITTERS[kind]))
            rounded = self._add("Sub", scaled, self._add("Sub", scaled, value))
            factor = FACTORS[len(self.moved) % len(FACTORS)]
            error = self._add("Mul", self._add("Sub", rounded, value), factor)
            self.moved[name] = self._add("Add", operand, error)
        return self.moved[name]

    def _widened(self, name, kind):
        return name if kind == TensorProto.FLOAT else self._add("Cast", name, to=TensorProto.FLOAT)

    def _constant(self, value):
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _add(self, operator, *inputs, **attributes):
        name = f"noise/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name


def _element_types(model):
    """By tensor. They are inferred without the weights, which would be copied twice."""
    graph = model.graph
    inputs = {
        x.name: helper.make_tensor_value_info(x.name, x.data_type, None) for x in graph.initializer
    }
    inputs |= {value.name: value for value in graph.input}
    bare = helper.make_graph(graph.node, "bare", list(inputs.values()), [])
    typed = onnx.shape_inference.infer_shapes(
        helper.make_model(bare, opset_imports=model.opset_import, functions=model.functions)
    ).graph
    return {x.name: x.type.tensor_type.elem_type for x in (*typed.input, *typed.value_info)}
