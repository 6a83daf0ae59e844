"""Models that take much memory to run, and the calls that run them."""

import numpy as np
import onnx

from tests.support.harness import parse_model, tensor

WIDTH = 65536  # a row of the hidden layer is 256 KiB
# Its need depends on the value that it is sent: 4 bytes for each.
FILL = """g (int64[1] n) => (float y) {
    ones = ConstantOfShape<value=float[1] {1}>(n) y = ReduceMax<keepdims=0>(ones)}"""


def wide_model():
    """y is each row's sum, by way of a wide hidden layer."""
    model = parse_model(
        """g (float[N, 4] x) => (float[N, 1] y) <int64[1] axis = {1}> {
        hidden = MatMul(x, w) y = ReduceMax(hidden, axis)}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((4, WIDTH), "f"), "w"))
    return model


def config(strategy, contexts=1, large_strategy=None):
    small = {"name": "small", "dims": {"N": [1, 1, 4]}}
    large = {"name": "large", "dims": {"N": [5, 64, 128]}, "strategy": large_strategy}
    return {"strategy": strategy, "contexts": contexts, "profiles": [small, large]}


def run(server, model, rows, value=1):
    outputs, explanation = server.infer(model, {"x": np.full((rows, 4), value, np.float32)})
    assert outputs["y"].tolist() == [[4 * value]] * rows
    return explanation


def fill(server, size_bytes):
    return server.post("fill", tensor("n", "INT64", [1], [size_bytes // 4]))


def lookup_model(offset=0, size_bytes=1 << 20):
    """Its weights take that much, and y is x plus the offset."""
    model = parse_model("g (int64[N] x) => (float[N] y) {y = Gather(table, x)}")
    table = np.arange(size_bytes // 4, dtype=np.float32) + offset
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model
