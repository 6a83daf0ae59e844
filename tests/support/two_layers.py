"""A model of two layers whose answers are exact, and traffic for it."""

import numpy as np
import onnx

from tests.support.harness import parse_model

WIDTH = 256
SMALL_AND_LARGE = [
    {"name": "small", "dims": {"N": [1, 4, 8]}},
    {"name": "large", "dims": {"N": [9, 512, 2048]}},
]
# Small integers, so that every kernel and precision gives exactly NumPy's answer.
WEIGHTS = np.random.default_rng(0).integers(-1, 2, (WIDTH, WIDTH)).astype(np.float32)


def two_layers():
    model = parse_model(f"""g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
        a = MatMul(x, w) b = Relu(a) y = MatMul(b, w)}}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-1, 2, (count, WIDTH)).astype(np.float32)


def assert_right(answer, x):
    assert not isinstance(answer, Exception), answer
    np.testing.assert_array_equal(answer.outputs["y"], np.maximum(x @ WEIGHTS, 0) @ WEIGHTS)


def send_mixed_traffic(host, names, count=30):
    sizes = np.random.default_rng(1).choice([1, 3, 8, 9, 200, 2048], count)
    requests = [(names[i % len(names)], {"x": rows(size, i)}) for i, size in enumerate(sizes)]
    for (_, inputs), answer in zip(requests, host.at_once(requests), strict=True):
        assert_right(answer, inputs["x"])
