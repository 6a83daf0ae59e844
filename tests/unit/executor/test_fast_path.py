"""The ways by which a small or recurring request saves work give the same answers."""

import asyncio
import json
import threading

import numpy as np
import pytest

from tests.support.harness import write_model
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.errors import InvalidRequestError
from trtserve.executor import run
from trtserve.protocol.heads import KnownHeads
from trtserve.protocol.request import decode_request

NEGATE = "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}"
FILL = """g (int64[1] n) => (float y) {
    ones = ConstantOfShape<value=float[1] {1}>(n) y = ReduceSum<keepdims=0>(ones)}"""
PICK = "g (int64[1] n) => (int64[1] y) <int64[2] known = {7, 8}> {y = Gather(known, n)}"
COUNT = """g (int64 n) => (int64 y) <bool on = {1}, int64 one = {1}> {
    y = Loop(n, on, one) <body = b (int64 i, bool go, int64 a) => (bool more, int64 sum) {
        more = Identity(go) sum = Add(a, one)}>}"""


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def send(host, monkeypatch):
    """Sends as a lone request. Gives its output, and whether each of its runs was on the loop."""
    runs, execute = [], run.execute

    def noting(*arguments):
        runs.append(threading.current_thread() is threading.main_thread())
        return execute(*arguments)

    async def call(name, is_alone, inputs):
        return await host.send(name, inputs, is_alone=is_alone)

    def send(name, is_alone=True, **inputs):
        runs.clear()
        return asyncio.run(call(name, is_alone, inputs)).outputs["y"].tolist(), list(runs)

    monkeypatch.setattr(run, "execute", noting)
    monkeypatch.setattr(run, "_MAX_SHORT_RUN_NS", 10**12)  # so that no timing decides
    return send


def test_a_lone_request_like_the_last_short_one_runs_on_the_loop(host, send):
    host.add("m", NEGATE)
    host.start(streams=1)
    x = np.float32([[1, 2]])
    assert send("m", x=x) == ([[-1, -2]], [False])
    assert send("m", x=2 * x) == ([[-2, -4]], [True])
    assert send("m", x=x, is_alone=False)[1] == [False]
    assert send("m", x=x.T)[1] == [False]
    assert sum(host.model("m").stats.runs.values()) == 4


@pytest.mark.parametrize(
    ("graph", "config", "inputs"),
    [
        (NEGATE, {}, {"x": np.ones((1, 1 << 14), "f")}),
        (NEGATE, {"strategy": "static"}, {"x": np.ones((1, 1), "f")}),
        (NEGATE, {"batching": {"max_delay": "1ms"}}, {"x": np.ones((1, 1), "f")}),
        (COUNT, {}, {"n": np.array(1)}),
        (FILL, {}, {"n": np.int64([2])}),
        (
            "g (string[1] x) => (string[1] y) {y = Identity(x)}",
            {},
            {"x": np.array([b"a"], object)},
        ),
    ],
)
def test_a_run_that_could_take_long_or_must_wait_is_left_to_a_stream(
    host, send, graph, config, inputs
):
    host.add("m", graph, **config)
    host.start(streams=1)
    assert not any(each for _ in range(3) for each in send("m", **inputs)[1])


def test_a_slow_run_is_not_repeated_on_the_loop(host, send, monkeypatch):
    monkeypatch.setattr(run, "_MAX_SHORT_RUN_NS", 0)
    host.add("m", NEGATE)
    host.start(streams=1)
    assert [send("m", x=np.ones((1, 1), "f"))[1] for _ in range(2)] == [[False]] * 2


def test_a_run_that_fails_on_the_loop_is_answered_and_the_next_goes_to_a_stream(host, send):
    host.add("m", PICK)
    host.start(streams=1)
    assert [send("m", n=np.int64([1])) for _ in range(2)] == [([8], [False]), ([8], [True])]
    with pytest.raises(InvalidRequestError, match="the run failed"):
        send("m", n=np.int64([2]))
    assert send("m", n=np.int64([0])) == ([7], [False])


@pytest.mark.parametrize(
    ("nodes", "is_timed"),
    [
        ("s = Shape(x) t = Mul(s, two) y = Expand(x, t)", True),
        ("y = Reshape(x, two)", True),
        ("y = Gather(x, n)", True),
        ("y = Reshape(x, n)", False),
        ("y = Tile(x, default)", False),
        ("s = Shape(x) t = Mul(s, n) y = ConstantOfShape(t)", False),
        ("y = Expand(x, t) t = Abs(n)", False),
        ("i = NonZero(x) y = Gather(x, i)", False),
        ("y = RoiAlign(x, x, two)", False),
        ("y = other.Neg(x)", False),
        ("y = Relu(x)", False),
        (
            "y = If(n) <then_branch = a () => (float[N] z) {z = Neg(x)},"
            " else_branch = b () => (float[N] z) {z = Abs(x)}>",
            False,
        ),
    ],
)
def test_a_models_time_follows_from_shapes_only_if_no_value_can_steer_it(tmp_path, nodes, is_timed):
    graph = f"""g (float[N] x, int64[1] n, int64[1] default) => (float[M] y)
        <int64[1] two = {{2}}, int64[1] default = {{2}}> {{{nodes}}}
        <domain: ""> Relu (a) => (b) {{b = NonZero(a)}}"""
    assert read_onnx_file(write_model(tmp_path, "m", graph)).is_timed_by_shapes == is_timed


def binary(*tensors, **fields):
    inputs = [
        {"name": name, "datatype": datatype, "shape": shape}
        | ({"parameters": {"binary_data_size": len(x)}} if isinstance(x, bytes) else {"data": x})
        for name, datatype, shape, x in tensors
    ]
    head = json.dumps({"inputs": inputs, **fields}).encode()
    return head + b"".join(x for *_, x in tensors if isinstance(x, bytes)), b"%d" % len(head)


def remembering(*body):
    heads = KnownHeads()
    heads.remember(*body, decode_request(*body))
    return heads


def test_a_known_head_gives_the_new_bodys_values_and_the_same_options():
    def body(fill):
        tensors = (
            ("a", "INT16", [2, 1], fill * 4),
            ("e", "FP32", [0], b""),
            ("b", "BF16", [], fill * 2),
        )
        outputs = [{"name": "y", "parameters": {"classification": 2}}]
        return binary(*tensors, outputs=outputs, parameters={"timeout": 5, "priority": 2})

    heads = remembering(*body(b"\1"))
    got, expected = heads.decode(*body(b"\2")), decode_request(*body(b"\2"))
    assert list(got.inputs) == list(expected.inputs)
    for name, array in expected.inputs.items():
        np.testing.assert_array_equal(got.inputs.pop(name), array, strict=True)
    expected.inputs.clear()
    assert got == expected
    content, length = body(b"\2")
    assert heads.decode(content + b"\0", length) is None
    assert heads.decode(content.replace(b": 5", b": 6"), length) is None


@pytest.mark.parametrize(
    "body",
    [
        binary(("a", "BOOL", [1], b"\1")),
        binary(("a", "BYTES", [1], b"\4\0\0\0abcd")),
        binary(("a", "UINT8", [1], [7]), ("b", "UINT8", [1], b"\1")),
        binary(("a", "UINT8", [1], b"\1"), id="7"),
        binary(("a" * 3000, "UINT8", [1], b"\1")),
    ],
)
def test_a_head_is_not_remembered_where_that_would_be_wrong_or_of_no_use(body):
    assert remembering(*body).decode(*body) is None


@pytest.mark.parametrize("size", [True, 1.0, [1]])
def test_a_shape_that_only_equals_a_known_one_is_still_refused(size):
    decode_request(*binary(("a", "UINT8", [1], [7])))
    with pytest.raises(InvalidRequestError, match="expected whole numbers"):
        decode_request(*binary(("a", "UINT8", [size], [7])))
