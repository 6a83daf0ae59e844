"""Whether rows mix is read from a model's graph, where trials by value would miss it."""

import numpy as np
import onnx
import pytest

from tests.support.batching_cases import PICKY
from tests.support.harness import parse_model
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.config import as_served
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.profiler.checks import row_mixing

CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] eight = {8}, int64 first = {0},
    float half = {0.5}, bool go = {1}, int64 three = {3}"""
BRANCHES = """<then_branch = a () => (float[N, 4] p) {{p = {}}},
    else_branch = b () => (float[N, 4] q) {{q = Neg(x)}}>"""
LOOP = """y = Loop(three, go, x)<body = b (int64 i, bool c, float[N, 4] a)
    => (bool more, float[N, 4] next) {{next = Mul(a, a) {}}}>"""
HAS_ROWS = "n = Shape<end=1>(x) many = Greater(n, zero)"
NUMBERS = """s = Shape(x) n = Gather(s, first) step = Squeeze(one) r = Range(first, n, step)
    c = Unsqueeze(r, one)"""
# By name: nodes from `x` to `y`, and what is said of them.
MIXING = {
    "scale": ("m = ReduceMax(x) y = Div(x, m)", "'m', from ReduceMax, has the shape [1, 1]"),
    "attention": ("t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x)", "[32, 32] for 32"),
    "first_row": ("r = Gather(x, first) y = Sub(x, r)", "from Gather"),
    "traced_at_eight": (
        "part = Slice(x, zero, eight) s = Shape(x) y = Resize(part, , , s)",
        "[2, 4] for 2 rows and [8, 4] for 32",
    ),
    "behind_computed_sizes": (
        """s = Shape(x) n = Slice(s, zero, one) w = Gather(s, one) all = Mul(n, w)
        flat = Reshape(x, all) m = ReduceMean(flat) y = Sub(x, m)""",
        "from ReduceMean",
    ),
    "after_an_unknown_shape": (
        "i = NonZero(x) f = Cast<to=1>(i) m = ReduceSum(f) y = Add(x, m)",
        "from ReduceSum",
    ),
    "softmax": ("t = Transpose(x) s = Softmax(t) y = Transpose(s)", "along the axis of the rows"),
    "running_sum": ("y = CumSum(x, first)", "along the axis of the rows"),
    "sorted": ("n = Shape<end=1>(x) y, i = TopK<axis=0>(x, n)", "along the axis of the rows"),
    "branch_on_values": (
        "m = ReduceMax(x) c = Greater(m, half) y = If(c)" + BRANCHES.format("Abs(x)"),
        "from ReduceMax",
    ),
    "inside_a_branch": (
        f"{HAS_ROWS} y = If(many)" + BRANCHES.format("Softmax<axis=0>(x)"),
        "from Softmax",
    ),
    "loop_until_small": (
        LOOP.format("m = ReduceMax<keepdims=0>(next) more = Greater(m, half)"),
        "from ReduceMax",
    ),
    "loop_counted_by_a_plugin": (
        "n = custom.Mine(x) " + LOOP.format("more = Identity(c)").replace("three", "n"),
        "from Loop, is steered",
    ),
    "inside_a_loop": (
        LOOP.format("more = Identity(c)").replace("Mul(a, a)", "Softmax<axis=0>(a)"),
        "'next', from Softmax",
    ),
    "after_a_loop": (
        LOOP.format("more = Identity(c)").replace("y", "g", 1) + " m = ReduceMax(g) y = Div(g, m)",
        "from ReduceMax",
    ),
    "after_a_plugin": ("g = custom.Mine(x) m = ReduceMax(g) y = Div(g, m)", "from ReduceMax"),
    "in_the_branch_not_taken": (
        "w = Shape<start=1>(x) long = Greater(w, eight) y = If(long)"
        + BRANCHES.format("Softmax<axis=0>(x)"),
        "from Softmax",
    ),
    "under_a_name_that_the_other_branch_has": (
        f"{HAS_ROWS} y = If(many)" + BRANCHES.format("Softmax<axis=0>(x)").replace("q", "p"),
        "'p', from Softmax",
    ),
    "summed_by_a_product": (
        """n = Shape<end=1>(x) s = Concat<axis=0>(n, n)
        ones = ConstantOfShape<value=float[1] {1}>(s) y = MatMul(ones, x)""",
        "from MatMul, is computed along",
    ),
    "summed_by_einsum": ('y = Einsum<equation="ab,cb->ab">(x, x)', "from Einsum"),
    "reversed": (
        "b = Neg(one) end = Constant<value_ints=[-99]>() y = Slice(x, b, end, zero, b)",
        "from Slice, is computed along",
    ),
    "as_time": (
        """u = Unsqueeze(x, one) size = Constant<value_ints=[1, 4, 4]>() w = Expand(half, size)
        h = RNN<hidden_size=4>(u, w, w) s = Shape(x) y = Reshape(h, s)""",
        "from RNN",
    ),
    "in_training": (
        """w = Shape<start=1>(x) c = Expand(half, w)
        y, m, v = BatchNormalization<training_mode=1>(x, c, c, c, c)""",
        "from BatchNormalization",
    ),
    "zeroed_past_the_third": (f"{NUMBERS} k = Less(c, three) y = Where(k, x, half)", "row's place"),
    "coded_by_place": (
        """size = Constant<value_ints=[99, 4]>() codes = Expand(half, size) n = Shape<end=1>(x)
        own = Slice(codes, zero, n) y = Add(x, own)""",
        "row's place",
    ),
    "divided_by_the_rows": (
        "n = Shape<end=1>(x) f = Cast<to=1>(n) y = Div(x, f)",
        "number of rows",
    ),
}
INDEPENDENT = {
    "along_its_own_axis": "m = ReduceMax(x, one) d = Sub(x, m) y = Softmax(d)",
    "flattened": "b = Neg(one) f = Reshape(x, b) t = Tanh(f) s = Shape(x) y = Reshape(t, s)",
    "only_measured": "r = Gather(x, first) w = Size(r) f = Cast<to=1>(w) y = Div(x, f)",
    "only_its_type": "h = CastLike(three, x) y = Mul(x, h)",
    "with_a_mask_picked_by_number": f"""{NUMBERS} all = Expand(half, s)
        mask = GatherND(all, c) y = Mul(x, mask)""",
    "unused": "m = ReduceMax(x) y = Neg(x)",
    "branch_on_shape": f"{HAS_ROWS} y = If(many)" + BRANCHES.format("Abs(x)"),
}
UNKNOWN = {
    "counted_loop": LOOP.format("more = Identity(c)"),
    "sized_by_values": "i = NonZero(x) t = Transpose(i) v = GatherND(x, t) y = ScatterND(x, t, v)",
    "along_its_own_axis_after_a_plugin": "g = custom.Mine(x) m = ReduceMax(g, one) y = Div(g, m)",
    "picked_by_number": f"{NUMBERS} y = GatherND(x, c)",
    "transposed_and_reshaped": "t = Transpose(x) s = Shape(x) y = Reshape(t, s)",
    "plugin": "y = custom.Mine(x)",
}


@pytest.fixture
def device():
    return "cpu"


def graph_of(nodes):
    return f"g (float[N, 4] x) => (float[N, 4] y) <{CONSTANTS}> {{{nodes}}}"


def read(folder, graph, most_rows=32):
    onnx.save(parse_model(graph), folder / "model.onnx")
    recipe = as_served(read_onnx_file(folder / "model.onnx"), ModelConfig(), ServerConfig())
    return row_mixing.read_row_mixing(recipe, recipe.profiles[0], range(1, most_rows + 1))


@pytest.mark.parametrize("name", MIXING)
def test_the_place_where_rows_mix_is_named(tmp_path, name):
    nodes, text = MIXING[name]
    assert text in read(tmp_path, graph_of(nodes)).mixing


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_pass(tmp_path, name):
    assert read(tmp_path, graph_of(INDEPENDENT[name])) == (None, True)


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_it_cannot_prove_is_left_to_the_trials(tmp_path, name):
    assert read(tmp_path, graph_of(UNKNOWN[name])) == (None, False)


def test_a_graph_that_is_right_up_to_the_most_rows_passes(tmp_path):
    assert read(tmp_path, graph_of(MIXING["traced_at_eight"][0]), most_rows=8) == (None, True)


def test_a_function_is_looked_into(tmp_path):
    function = """<domain: "own", opset_import: ["": 21]>
        Scale (a) => (b) {m = ReduceMax(a) b = Div(a, m)}"""
    assert "from ReduceMax" in read(tmp_path, graph_of("y = own.Scale(x)") + function).mixing


def test_it_holds_no_large_tensor_and_keeps_to_its_time(tmp_path, monkeypatch):
    graph = graph_of("""s = Constant<value_ints=[1000000, 1000000, 1, 1]>() big = ConstantOfShape(s)
        three_axes = Constant<value_ints=[1, 2, 3]>() tall = Unsqueeze(x, three_axes)
        wide = Add(tall, big) y = ReduceMax<keepdims=0>(wide, three_axes)""")
    assert read(tmp_path, graph) == (None, True)
    monkeypatch.setattr(row_mixing, "TIME_LIMIT_S", -1)
    assert read(tmp_path, graph) == (None, False)


@pytest.mark.parametrize("device", ["cpu", "double"])
def test_rows_that_mix_only_on_values_that_no_trial_has_are_not_merged(host):
    graph = """g (int64[N, 4] position_ids) => (float[N, 4] y)
        <int64 limit = {4096}, float short = {1}, float long = {0.25}> {
        most = ReduceMax(position_ids) is_long = GreaterOrEqual(most, limit)
        frequency = Where(is_long, long, short) places = Cast<to=1>(position_ids)
        y = Mul(places, frequency)}"""
    host.add("m", graph, batching={"enabled": True})
    assert "its graph mixes rows: 'most'" in host.start().model("m").batching.reason
    sent = [np.full((1, 4), value) for value in (8, 8192) * 4]
    answers = host.at_once([("m", {"position_ids": each}) for each in sent])
    assert [each.outputs["y"][0, 0] for each in answers] == [8, 2048] * 4


def test_a_model_that_no_trial_can_run_is_judged_by_its_graph(host):
    host.add("apart", PICKY, batching={"enabled": True})
    mixing = PICKY.replace("y = Gather(table, j)", "v = Gather(table, j) y = Softmax(v)")
    host.add("mixing", mixing, batching={"enabled": True})
    host.start()
    apart, mixing = (host.model(name).batching for name in ("apart", "mixing"))
    assert (apart.enabled, mixing.enabled) == (True, False)
    assert "its graph keeps rows apart" in apart.reason


def test_sizes_that_are_multiples_of_32_are_tried(host):
    graph = """g (float[N, 1, H, W] x) => (float[N, 1, H, W] y) {
        deep = SpaceToDepth<blocksize=32>(x) y = DepthToSpace<blocksize=32>(deep)}"""
    host.add("m", graph)
    assert host.start().model("m").batching.enabled


def test_large_rows_are_tried_past_the_first_few(host):
    graph = """g (float[N, 400000] x) => (float[N, 1] y)
        <int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64[1] axis = {1}> {
        shape = Shape(x) count = Gather(shape, zero) places = Range(zero, count, one)
        is_kept = Less(places, four) kept = Cast<to=1>(is_kept) column = Unsqueeze(kept, axis)
        top = ReduceMax(x, axis) y = Mul(top, column)}"""
    # It numbers the rows in a way that the graph check doesn't follow, so only a trial can tell.
    graph = graph.replace("kept = Cast<to=1>(is_kept)", "kept = Cast<to=7>(is_kept)").replace(
        "y = Mul(top, column)", "whole = Cast<to=7>(top) z = Mul(whole, column) y = Cast<to=1>(z)"
    )
    host.add("m", graph)
    host.add("sound", graph.replace("{4}", "{8}"))
    assert "changes in a batch" in host.start().model("m").batching.reason
    assert host.model("sound").batching.max_rows == 8

    host.add("sound", graph.replace("{4}", "{8}"), batching={"max_delay": "200ms"})
    host.start(streams=1)
    requests = [("sound", {"x": np.full((1, 400000), each + 1, np.float32)}) for each in range(12)]
    answers = host.at_once(requests)
    assert [each.outputs["y"].item() for each in answers] == list(range(1, 13))
    assert 1 < max(each.batch_rows for each in answers) <= 8


def test_a_model_that_finds_nothing_in_synthetic_input_is_tried_on_louder_input(host):
    graph = """g (float[N, 4] x) => (float[N, 4] y) <float limit = {50}> {
        above = Sub(x, limit) y = Relu(above)}"""
    host.add("m", graph)
    assert "answers are the same alone and in a batch" in host.start().model("m").batching.reason


@pytest.mark.parametrize("config", ["by_graph", True])
def test_only_true_vouches_for_a_model_that_nothing_can_judge(host, config):
    opaque = PICKY.replace("y = Gather(table, j)", "v = Gather(table, j) y = Concat<axis=0>(v)")
    host.add("m", opaque, batching={"enabled": config})
    host.add("clear", PICKY, batching={"enabled": config})
    batching = host.start().model("m").batching
    assert batching.enabled is (config is True)
    assert ("Give it `samples`" in batching.reason) is (config is not True)
    assert host.model("clear").batching.enabled
