"""Models with a config.pbtxt, one for each way to declare a tensor."""

from tests.support.harness import parse_model
from tests.support.triton_models import NEGATE, SEQUENCES, declare, parameter

IMAGE = "g (float[1, 2, 3] x) => (float[1, 6, 1] y) <int64[3] s = {1, 6, 1}> {y = Reshape(x, s)}"
LENGTHS = "g (float[N] x) => (float[N] y) {y = Neg(x)}"
PAIRS = "g (float[N, L, 2, 2] x) => (float[N, L, 2, 2] y) {y = Neg(x)}"
SCALED = "g (float[N, 4] x, float k) => (float[N, 4] y, float z) {y = Mul(x, k) z = Neg(k)}"
DEFAULTS = """g (float[N, 4] x, float[1] a, float[1] b, float[1] c) => (float[N, 4] y)
    <float[1] a = {2}, float[1] b = {3}, float[1] c = {5}> {y = Sum(x, a, b, c)}"""
TWO = "g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {y = Neg(x) z = Abs(x)}"
WITH_TOTAL = """g (float[N, 4] x) => (float[N, 4] y, float z) {
    y = Neg(x) z = ReduceSum<keepdims = 0>(x)}"""


def both(dims, more=""):
    return declare("input", "x", dims, more) + declare("output", "y", dims, more)


def any_rank():
    model = parse_model(NEGATE)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model


MODELS = {
    "empty": (NEGATE, ""),
    "limited": (NEGATE, "max_batch_size: 2"),
    "implied": (NEGATE, both([4])),
    "unbatched": (NEGATE, "max_batch_size: 0 " + both([-1, 4])),
    "narrow": (SEQUENCES, "max_batch_size: 2 " + both([3])),
    "wide": (NEGATE, "max_batch_size: 2 " + both([-1])),
    "any_rank": (any_rank(), "max_batch_size: 2 " + both([4])),
    "image": (
        IMAGE,
        declare("input", "x", [2, 3], "format: FORMAT_NCHW reshape {shape: [1, 2, 3]}")
        + declare("output", "y", [6], 'reshape {shape: [1, 6, 1]} label_filename: "labels.txt"'),
    ),
    "lengths": (LENGTHS, "max_batch_size: 4 " + both([1], "reshape {}")),
    "lengths_completed": (LENGTHS, ""),
    "pairs": (PAIRS, "max_batch_size: 4 " + both([-1, 4], "reshape {shape: [-1, 2, 2]}")),
    "scalars": (SCALED, both([-1, 4]) + declare("input", "k", [1]) + declare("output", "z", [1])),
    "scalars_completed": (SCALED, ""),
    "defaults": (
        DEFAULTS,
        both([-1, 4]) + declare("input", "a", [1], "optional: true") + declare("input", "b", [1]),
    ),
    "hidden": (TWO, both([4])),
    "hidden_total": (WITH_TOTAL, "max_batch_size: 4 " + both([4])),
    "misdeclared": (SEQUENCES, declare("output", "y", [4], "reshape {shape: [2, 2]}")),
    "tuned": (
        NEGATE,
        parameter("owner", "vision")
        + """max_batch_size: 8 instance_group {name: "g" kind: KIND_GPU count: 2 gpus: 3}
        dynamic_batching {priority_levels: 2 default_priority_level: 1
            default_queue_policy {max_queue_size: 9 default_timeout_microseconds: 90000000}}
        optimization {cuda {graphs: true}}""",
    ),
}
