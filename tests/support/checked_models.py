"""The checks at load, called directly on the double's model, which spares a build for each."""

import importlib
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.harness import parse_model
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.bounds import bound_profiles
from trtserve.compiler.resolve.config import as_served
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError
from trtserve.profiler.checks.batching import check_batching
from trtserve.profiler.checks.padding import check_padding

AS_TENSORRT = {"least_tolerance": 0, "checks_values": False, "has_tensor_cores": True}
KINDS = {"tf32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16}
MOST_ROWS = 32


def with_weights(graph, **weights):
    model = parse_model(graph)
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def on_tensor_cores(model, precision):
    """Each FP32 input and output passes through a product with 1, in that precision."""
    model = parse_model(model) if isinstance(model, str) else model
    graph, kind = model.graph, KINDS[precision]
    graph.initializer.append(helper.make_tensor("unit", kind, [1, 1], [1]))
    graph.initializer.append(numpy_helper.from_array(np.int64([-1]), "end"))

    def product(source, target):
        return [
            helper.make_node("Cast", [source], [f"{target}/a"], to=kind),
            helper.make_node("Unsqueeze", [f"{target}/a", "end"], [f"{target}/b"]),
            helper.make_node("MatMul", [f"{target}/b", "unit"], [f"{target}/c"]),
            helper.make_node("Squeeze", [f"{target}/c", "end"], [f"{target}/d"]),
            helper.make_node("Cast", [f"{target}/d"], [target], to=TensorProto.FLOAT),
        ]

    inputs, outputs = (
        [each.name for each in values if each.type.tensor_type.elem_type == TensorProto.FLOAT]
        for values in (graph.input, graph.output)
    )
    nodes = [node for name in inputs for node in product(name, f"{name}/inner")]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{x}/inner" if x in (*inputs, *outputs) else x for x in names]
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    nodes += [node for name in outputs for node in product(f"{name}/inner", name)]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


class Checked:
    """Made inside `doubled()`. As with a prebuilt plan, the checks don't get to see its graph."""

    def __init__(self, folder, model, tf32=True, **config):
        model = parse_model(model) if isinstance(model, str) else model
        onnx.save(model, folder / "model.onnx")
        file = read_onnx_file(folder / "model.onnx")
        recipe = as_served(file, ModelConfig.model_validate(config), ServerConfig())
        self.recipe = replace(
            recipe,
            file=replace(recipe.file, is_prebuilt=True, operators={}),
            profiles=bound_profiles(recipe, MOST_ROWS),
        )
        self._module = importlib.import_module("fake_trt.model")
        header = {"output_factor": 1, "tf32": tf32}
        self._model = self._module.Model(model.SerializeToString(), header)

    def run(self, profile, inputs):
        assert self.recipe.profiles[profile].admits(self.recipe.signature.shapes_of(inputs))
        try:
            return self._model.run({x: np.ascontiguousarray(inputs[x]) for x in inputs}, profile)
        except self._module.CallError as error:
            raise InvalidRequestError(str(error)) from None

    def batching(self, run=None, **options):
        return check_batching(self.recipe, [], MOST_ROWS, run or self.run, **AS_TENSORRT | options)

    def padding(self, run=None, **options):
        return check_padding(self.recipe, [], run or self.run, **AS_TENSORRT | options)
