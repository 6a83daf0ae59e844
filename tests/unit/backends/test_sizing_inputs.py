"""Which inputs' values, and not only their shapes, can decide what a run needs."""

import onnx
import pytest

from tests.support.harness import parse_model, write_model
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.config import as_served
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig

HEAD = "g (float[N] x, int64[1] n, int64 k, bool b) => (float[M] y) <int64 c = {3}, bool t = {1}>"
BODY = "body = l (int64 i, bool go, int64[1] p, int64[1] q) => (bool on, int64[1] r, int64[1] s)"
BRANCHES = "then_branch = a () => (float[M] u) {{{}}}, else_branch = e () => (float[M] v) {{{}}}"
PLAIN = BRANCHES.format("u = Neg(x)", "v = Abs(x)")
CASES = {
    "y = Neg(x)": "",
    "s = Shape(x) y = Expand(x, s)": "",
    "s = Shape(x) o = ConstantOfShape(s) z = NonZero(o) y = Cast<to=1>(z)": "",
    "y = Gather(x, n)": "",
    "s = Shape(x) y = Pad(x, s, x)": "",
    "s = Shape(x) z = CastLike(s, n) y = Reshape(x, z)": "",
    "y = OneHot(n, c, x)": "",
    "y = com.microsoft.FastGelu(x)": "",
    "y = Expand(x, n)": "n",
    "y = Tile(x, n)": "n",
    "y = Reshape(x, n)": "n",
    "y = Pad(x, n)": "n",
    "y, i = TopK(x, n)": "n",
    "s = Shape(x) y = Slice(x, n, s)": "n",
    'y = Resize(c, "", x)': "x",
    "y = ConstantOfShape(n)": "n",
    "y = Tile(x, m) m = Abs(n)": "n",
    "m = ReduceSum(x) e = Cast<to=7>(m) r = Range(k, e, c) y = Cast<to=1>(r)": "x k",
    "z = NonZero(x) y = Cast<to=1>(z)": "x",
    "y = Unique(x)": "x",
    "y = Compress(x, b)": "b",
    "y = NonMaxSuppression(x, x, n)": "x n",
    "y = com.microsoft.BeamSearch(n, k)": "n k",
    f"y = If(b) <{PLAIN}>": "b",
    f"s = Size(x) w = Equal(s, c) y = If(w) <{PLAIN}>": "",
    f"y = If(t) <{BRANCHES.format('u = Neg(x)', 'v = Tile(x, n)')}>": "n",
    f"z = If(t) <{BRANCHES.format('u = Neg(c)', 'v = Abs(n)')}> y = Tile(x, z)": "n",
    f"y, z = Loop(c, t, n, n) <{BODY} {{on = Identity(go) r = Neg(p) s = Neg(q)}}>": "",
    f"y, z = Loop(k, t, n, n) <{BODY} {{on = Identity(go) r = Neg(p) s = Neg(q)}}>": "k",
    f"y, z = Loop(c, t, n, c) <{BODY} {{on = Less(p, c) r = Neg(p) s = Neg(q)}}>": "n",
    f"y, z = Loop(c, t, n, c) <{BODY} {{on = Less(q, c) r = Neg(p) s = Neg(q)}}>": "",
    # The value reaches the size only in the second turn.
    f"y, z = Loop(c, t, n, c) <{BODY} {{on = Identity(go) r = Tile(p, q) s = Neg(p)}}>": "n",
    "y = Scan(n) <num_scan_inputs = 1, body = l (int64 p) => (float[M] r) {r = Tile(x, p)}>": "n",
    "y = Scan(x) <num_scan_inputs = 1, body = l (float p) => (float r) {r = Neg(p)}>": "",
}
FUNCTIONS = """
<domain: "own", opset_import: ["": 21]> Repeat (a, b) => (r) {r = Tile(a, b)}
<domain: "own", opset_import: ["": 21]> Both (a, b) => (r, s) {r = Shape(a) s = Abs(b)}
<domain: "own", opset_import: ["own": 1]> NonZero (a, b) => (r) {r = own.Repeat(a, b)}
"""


def sizing_inputs(tmp_path, model):
    return " ".join(read_onnx_file(write_model(tmp_path, "m", model)).sizing_inputs)


@pytest.mark.parametrize(("nodes", "expected"), CASES.items(), ids=range(len(CASES)))
def test_values_are_followed_to_the_sizes_that_they_decide(tmp_path, nodes, expected):
    assert sizing_inputs(tmp_path, f"{HEAD} {{{nodes}}}") == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = own.NonZero(x, n)", "n"),
        ("r, s = own.Both(x, n) y = own.Repeat(x, r)", ""),
        ("r, s = own.Both(x, n) y = own.Repeat(x, s)", "n"),
    ],
)
def test_each_call_of_a_local_function_is_followed_apart(tmp_path, nodes, expected):
    assert sizing_inputs(tmp_path, f"{HEAD} {{{nodes}}} {FUNCTIONS}") == expected


def test_functions_that_call_each_other_twice_are_gone_through_once(tmp_path):
    model = parse_model(f"{HEAD} {{z = own.F60(x) y = Tile(x, n)}}")
    for level in range(61):
        calls = [onnx.helper.make_node(f"F{level - 1}", "a", each, domain="own") for each in "rs"]
        own = onnx.helper.make_function("own", f"F{level}", "a", "r", calls if level else [], [])
        model.functions.append(own)
    assert sizing_inputs(tmp_path, model) == "n"


def test_a_shape_tensor_that_the_profiles_bound_does_not_count(tmp_path):
    file = read_onnx_file(write_model(tmp_path, "m", f"{HEAD} {{z = Tile(x, n) y = Unique(z)}}"))
    values = {"n": {"min": [1], "opt": [2], "max": [4]}}
    config = ModelConfig.model_validate({"profiles": [{"values": values}]})
    assert file.sizing_inputs == ("x", "n")
    assert as_served(file, config, ServerConfig()).file.sizing_inputs == ("x",)
