"""The models, their fixed requests, and ONNX Runtime's own answers to those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import minilm, throughput
from benchmarks.speed.peers.hosted.runner import open_session

IMAGE_MODEL = """
<ir_version: 9, opset_import: ["": 19]>
image (float[batch, 3, 224, 224] x) => (float[batch, 3] y) <int64[2] axes = {2, 3}> {
    y = ReduceMean<keepdims = 0>(x, axes)
}"""
POOLING = """
pooling (float[batch_size, sequence_length, 384] last_hidden_state,
         int64[batch_size, sequence_length] attention_mask)
    => (float[batch_size, 384] y) <float pool_least = {1e-9}> {
    pool_mask = Cast<to = 1>(attention_mask)
    pool_weights = Unsqueeze<axes = [2]>(pool_mask)
    pool_kept = Mul(last_hidden_state, pool_weights)
    pool_sum = ReduceSum<axes = [1], keepdims = 0>(pool_kept)
    pool_count = ReduceSum<axes = [1], keepdims = 0>(pool_weights)
    pool_divisor = Max(pool_count, pool_least)
    y = Div(pool_sum, pool_divisor)
}"""


@dataclass(frozen=True, eq=False)
class Workload:
    """Every model has one output, `y`."""

    model: Path
    requests: list[dict[str, np.ndarray]]
    answers: list[np.ndarray]
    # For Python models, in place of a file: it is given a folder, and a contender's settings.
    write_repository: Callable | None = None

    @property
    def route(self):
        return f"/v2/models/{self.model.stem}/infer"


def tiny(folder):
    return _of_floats(folder / "tiny.onnx", throughput.MODEL, (1, 16), count=64)


def image(folder):
    return _of_floats(folder / "image.onnx", IMAGE_MODEL, (1, 3, 224, 224), count=8)


def mixed_lengths(folder):
    """Of 200 requests, 8 in each 10 have 8 to 32 tokens, and 2 have 64 to 256."""
    random, lengths = np.random.default_rng(0), []
    for _ in range(20):
        ten = [*random.integers(8, 33, 8), *random.integers(64, 257, 2)]
        lengths += random.permutation(ten).tolist()
    return of_tokens(folder, lengths)


def one_length(folder):
    return of_tokens(folder, [32] * 64)


def _of_floats(path, text, shape, count):
    onnx.save(onnx.parser.parse_model(text), path)
    random = np.random.default_rng(0)
    return _answered(path, [{"x": random.standard_normal(shape, np.float32)} for _ in range(count)])


def of_tokens(folder, lengths):
    random = np.random.default_rng(0)
    requests = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for ids in (random.integers(1000, 30000, (1, length)) for length in lengths)
    ]
    return _answered(_pooled_minilm(folder), requests)


@cache
def _pooled_minilm(folder):
    model, pooling = onnx.load(minilm.original()), onnx.parser.parse_graph(POOLING)
    model.graph.node.extend(pooling.node)
    model.graph.initializer.extend(pooling.initializer)
    del model.graph.output[:]
    model.graph.output.extend(pooling.output)
    onnx.save(model, path := folder / "minilm.onnx")
    return path


def _answered(path, requests):
    session = open_session(path)
    return Workload(path, requests, [session.run(None, each)[0] for each in requests])
