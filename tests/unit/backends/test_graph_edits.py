"""The edits that let TensorRT build a graph. On ONNX Runtime, each keeps the answers."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.support.edit_cases import EDITED
from tests.support.harness import parse_model
from tests.support.node_cases import as_array, fits_the_protocol, run_directly
from trtserve.backends.onnx.edits import Editor
from trtserve.backends.onnx.file import name_nodes
from trtserve.backends.onnx.graph import all_graphs

SQUEEZE_IF_ONE = """(float[N, T] x) => (float[] y) {
    s = Shape<start=1>(x) one = Constant<value_ints=[1]>() is_one = Equal(s, one)
    y = If(is_one) <then_branch = a () => (float[] t) {u = Squeeze(x, one) t = Neg(u)},
                    else_branch = b () => (float[] t) {u = NonZero(x) t = Cast<to=1>(u)}>}"""


def edited(model, sizes=None, operators=None):
    """After every edit that its operators allow. None if there is none."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    name_nodes(copy)
    editor = Editor(copy, sizes or {})
    is_changed = editor.simplify() | editor.replace(operators or operators_in(model))
    return onnx.ModelProto.FromString(editor.serialized()) if is_changed else None


def operators_in(model):
    return {node.op_type for graph in all_graphs(model.graph) for node in graph.node}


def answers(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return run_directly(onnxruntime.InferenceSession(model.SerializeToString(), options), inputs)


def assert_same_answers(model, after, x):
    for got, expected in zip(answers(after, {"x": x}), answers(model, {"x": x}), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def rows(count, width=6):
    return np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)


@pytest.mark.parametrize(("graph", "gone"), EDITED.values(), ids=EDITED)
def test_an_edit_keeps_the_answers_for_any_rows(graph, gone):
    model = parse_model(f"g {graph}")
    after = edited(model)
    assert gone not in operators_in(after)
    for count in (1, 3):
        assert_same_answers(model, after, rows(count))


def test_a_branch_is_taken_for_good_only_if_the_profiles_fix_its_condition():
    model = parse_model(f"g {SQUEEZE_IF_ONE}")
    assert edited(model, {"x": [None, None]}) is None
    for width, kept in ((1, "Squeeze"), (3, "NonZero")):
        after = edited(model, {"x": [None, width]})
        assert operators_in(after) & {"If", "Squeeze", "NonZero"} == {kept}
        assert_same_answers(model, after, rows(2, width))


def test_attention_keeps_its_answers_at_any_length():
    model = parse_model("""g (float[N, T, 6] x) => (float[] y)
        {y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(x, x, x)}""")
    model.opset_import[0].version = 23
    after = edited(model)
    assert "Attention" not in operators_in(after)
    for count, length in ((1, 1), (3, 7)):
        inputs = {"x": rows(count * length).reshape(count, length, 6)}
        np.testing.assert_allclose(answers(after, inputs), answers(model, inputs), atol=1e-5)


def test_only_outputs_that_nothing_reads_are_dropped():
    model = parse_model("""g (float[N, 6] x) => (float[] y) <float[6] s = {1, 2, 3, 4, 5, 6}> {
        a, mean, unread = LayerNormalization(x, s) b, m, r = LayerNormalization(a, s)
        y = Add(b, mean)}""")
    after = edited(model, operators={"none"})
    assert [len(node.output) for node in after.graph.node] == [3, 1, 1]
    assert_same_answers(model, after, rows(2))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "c = Softmax<axis=1>(w)"),
        (11, "c = Hardmax<axis=1>(w)"),
        (17, "c = ConvTranspose<group=2>(w, w)"),
        (
            17,
            "b = Constant<value_ints=[-1]>() far = Constant<value_ints=[-9]>()"
            "end = Add(far, far) c = Slice(w, far, end, b, b)",
        ),
    ],
)
def test_a_constant_is_folded_to_what_the_cpu_gives(opset, nodes):
    model = parse_model(f"g (float[1] x) => (float[] y) {{{nodes} y = Add(x, c)}}")
    model.opset_import[0].version = opset
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows(6).reshape(2, 2, 3, 3), "w"))
    after = edited(model)
    assert operators_in(after) == {"Constant", "Add"}
    assert_same_answers(model, after, np.float32([0]))


@pytest.mark.parametrize(
    ("side", "node"),
    [
        (5, "MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"),
        (10, "Resize(x, , scales)"),
    ],
)
def test_a_size_that_onnx_rounds_differently_is_not_folded(side, node):
    model = parse_model(f"""g (float[1, 1, {side}, {side}] x) => (float[] y)
        <float[4] scales = {{1, 1, 0.7, 2.1}}> {{p = {node} q = Neg(p) n = Size(q) own = Size(x)
        both = Add(n, own) y = Cast<to=1>(both)}}""")
    model.opset_import[0].version = 17
    after = edited(model)
    assert [each.op_type for each in after.graph.node].count("Size") == 1
    assert_same_answers(model, after, rows(side, side)[None, None])


def test_a_stale_declared_shape_is_not_folded():
    model = parse_model("""g (float[N, 6] x) => (float[] y) <float[1, 6] a>
        {a = Neg(x) n = Size(a) y = Cast<to=1>(n) unread = Abs(x)}""")
    assert answers(edited(model), {"x": rows(3)}) == [18]


def test_chance_quantisation_and_large_results_are_not_folded():
    model = parse_model("""g (float[1] x) => (float[] y, float[] z, float[] w)
        <float[1] k = {1}, int8[1] q = {3}, float s = {2}, int64[2] huge = {100000, 100000}> {
        y = RandomUniformLike(k) z = DequantizeLinear(q, s) w = Expand(k, huge)}""")
    assert edited(model) is None


def test_weights_functions_and_defaults_come_through(tmp_path):
    model = parse_model("""g (float[N, 6] x, float[1] k = {3}) => (float[] y)
        {a = MatMul(x, large) b = MatMul(a, apart) c = Add(b, sparse) y = local.Scale(c, k)}
        <domain: "local", opset_import: ["": 21]> Scale (a, k) => (b) {b = Mul(a, k)}""")
    model.opset_import.add(domain="local", version=1)
    tensor = onnx.numpy_helper.from_array
    model.graph.initializer.append(tensor(rows(6, 200_000), "large"))
    model.graph.initializer.append(apart := tensor(rows(200_000, 2), "apart"))
    parts = tensor(np.float32([5]), "sparse"), tensor(np.int64([[0, 1]]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [1, 2]))
    expected = answers(model, {"x": rows(2)})

    (tmp_path / "weights").write_bytes(apart.raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[-1], "weights")
    model.graph.initializer[-1].ClearField("raw_data")
    after = edited(model)
    assert (len(after.functions), len(after.graph.sparse_initializer)) == (0, 0)
    assert [value.name for value in after.graph.input] == ["x"]
    onnx.load_external_data_for_model(after, str(tmp_path))
    np.testing.assert_array_equal(answers(after, {"x": rows(2)}), expected)


def test_edited_node_cases_keep_their_answers():
    """Each has every edit that could ever be made to it, whether or not TensorRT needs that."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    compared, wrong = set(), {}
    for case in cases:
        graph = case.model.graph
        if "_expanded" in case.name or not all(
            map(fits_the_protocol, [*graph.input, *graph.output])
        ):
            continue
        if "Dropout" in operators_in(case.model) or "Bernoulli" in operators_in(case.model):
            continue  # their answers are random
        if (after := edited(case.model)) is None:
            continue
        pairs = zip(graph.input, case.data_sets[0][0], strict=True)
        inputs = {each.name: as_array(value) for each, value in pairs if value is not None}
        try:
            expected = answers(case.model, inputs)
        except Exception:
            continue
        try:
            for got, own in zip(answers(after, inputs), expected, strict=True):
                assert (got.dtype, got.shape) == (own.dtype, own.shape)
                error = {2: 2e-2, 4: 1e-5}.get(own.itemsize, 1e-9) * (own.dtype.kind not in "iub")
                # A masked score is minus infinity in one, and the lowest float in the other.
                got, own = (np.maximum(np.float64(each), -1e38) for each in (got, own))
                np.testing.assert_allclose(got, own, error, error)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            continue  # it lacks a kernel for one of the simpler operators, in this type
        except Exception as error:
            wrong[case.name] = str(error)[:300]
        compared |= operators_in(case.model)
    assert wrong == {}
    assert compared >= {"Attention", "Celu", "Clip", "MatMul", "Mod", "ReduceMax", "ReduceMin"}
    assert compared >= {"AffineGrid", "LayerNormalization", "SoftmaxCrossEntropyLoss"}
