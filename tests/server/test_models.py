"""Odd models that serve with no config, and the choice among profiles."""

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, serving, tensor, write_model
from trtserve.backends.onnx.file import read_onnx_file

NEGATE = "g (float[N, L] x) => (float[N, L] y) {y = Neg(x)}"
WEIGHTS = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
GRAPHS = {
    "image": "g (float[3, 8, 8] x) => (float[3, 8, 8] y) {y = Neg(x)}",
    "scalar": "g (float x) => (float y) {y = Neg(x)}",
    "any_rank": "g (float[] x) => (float[] y) {y = Neg(x)}",
    "no_input": "g () => (int64[2] y) {y = Constant<value_ints=[4, 2]>()}",
    "reshape": "g (float[N] x, int64[R] shape) => (float[] y) {y = Reshape(x, shape)}",
    "detector": """g (float[N, 1, H, W] x) => (float[N, 1024, h, w] y) {
        y = SpaceToDepth<blocksize=32>(x)}""",
    "default": """g (float[N] x, float[1] gain) => (float[N] y) <float[1] gain = {2}> {
        y = Mul(x, gain)}""",
    "optional": """g (optional(float[1]) x) => (bool y) {y = OptionalHasElement(x)}""",
    "branch": """g (float[N] x, bool flip) => (float[N] y) {y = If(flip)<
        then_branch = a () => (float[N] p) {p = Neg(x)},
        else_branch = b () => (float[N] q) {k = Constant<value_float=3.0>() q = Mul(x, k)}>}""",
    "divide": "g (int32[N] a, int32[N] b) => (int32[N] y) {y = Div(a, b)}",
}


def matmul(weights):
    model = parse_model("g (float[N, 64] x) => (float[N, 64] y) {y = MatMul(x, w)}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def save_with_external_weights(folder, weights):
    folder.mkdir(parents=True)
    onnx.save(matmul(weights), folder / "model.onnx", save_as_external_data=True, location="w.data")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, graph in GRAPHS.items():
        write_model(repository, name, graph)
    save_with_external_weights(repository / "external", WEIGHTS)
    save_with_external_weights(repository / "external_twin", -WEIGHTS)

    # As the hub's cache lays a model out: links, into a folder of files named by their hashes.
    blobs = tmp_path_factory.mktemp("hub") / "blobs"
    save_with_external_weights(blobs, 2 * WEIGHTS)
    (repository / "linked").mkdir()
    for index, name in enumerate(("model.onnx", "w.data")):
        (repository / "linked" / name).symlink_to((blobs / name).rename(blobs / str(index)))

    constant = matmul(WEIGHTS)
    value = constant.graph.initializer.pop()
    constant.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    write_model(repository, "constant", constant)

    loose = parse_model("g (float[A, B] x, float[C, D] z) => (float[] y) {y = MatMul(x, z)}")
    (a, b), (c, d) = (each.type.tensor_type.shape.dim for each in loose.graph.input)
    a.dim_param = b.dim_param = "?"
    c.dim_value = -1
    d.ClearField("dim_param")
    loose.graph.output[0].ClearField("type")
    write_model(repository, "loose", loose)

    exact = [{"name": str(size), "dims": {"N": [1, 1, 4], "L": size}} for size in (64, 128)]
    write_model(repository, "exact", NEGATE, {"profiles": exact})
    overlapping = [
        {"name": "catch_all"},
        {"name": "wide", "dims": {"N": 1, "L": [1, 10, 9000]}},
        {"name": "slim", "shapes": {"x": {"min": [1, 1], "opt": [1, 10], "max": [1, 100]}}},
        {"name": "far", "dims": {"N": 1, "L": [1, 80, 100]}},
    ]
    write_model(repository, "overlapping", NEGATE, {"profiles": overlapping})
    named = {"axes": {"x": ["rows"]}, "profiles": [{"dims": {"rows": [1, 2, 3]}}]}
    write_model(repository, "named", GRAPHS["any_rank"], named)
    ranged = {"profiles": [{"dims": {"N": 1, "H": [32, 32, 100], "W": 32}}], "strategy": "static"}
    write_model(repository, "unmeasurable", GRAPHS["detector"], ranged)
    with serving(repository) as server:
        yield server


def answer(server, model, **arrays):
    return server.infer(model, arrays)[0]["y"]


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_fixed_shape_is_not_taken_for_a_batch(server):
    metadata = server.metadata("image")
    assert metadata["inputs"][0]["shape"] == [3, 8, 8]
    assert not metadata["batching"]["enabled"]
    assert answer(server, "image", x=ones(3, 8, 8)).shape == (3, 8, 8)
    assert server.post("image", tensor("x", "FP32", [1, 8, 8], [1] * 64)).status_code == 400


@pytest.mark.parametrize("data", [[2], 2])
def test_scalars(server, data):
    outputs = server.post("scalar", tensor("x", "FP32", [], data)).json()["outputs"]
    assert outputs == [tensor("y", "FP32", [], [-2])]


@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 2), (1, 2, 3, 4)])
def test_any_rank(server, shape):
    np.testing.assert_array_equal(
        answer(server, "any_rank", x=ones(*shape)), -ones(*shape), strict=True
    )


def test_no_input(server):
    assert server.post("no_input").json()["outputs"][0]["data"] == [4, 2]


def test_models_that_fail_on_made_up_input_still_serve(server):
    assert answer(server, "reshape", x=ones(6), shape=np.array([2, 3])).shape == (2, 3)
    assert answer(server, "detector", x=ones(1, 1, 64, 32)).shape == (1, 1024, 2, 1)
    batching = server.metadata("reshape")["batching"]
    assert not batching["enabled"]
    assert "made-up input" in batching["reason"]
    assert server.metadata("detector")["batching"]["enabled"]  # it takes multiples of 32


def test_an_output_shape_that_no_array_can_have(server):
    inputs = tensor("x", "FP32", [1], [1]), tensor("shape", "INT64", [70], [1] * 70)
    response = server.post("reshape", *inputs)
    assert (response.status_code, "output 'y'" in response.text) == (400, True)


def test_a_kernel_that_allocates_in_a_parallel_loop_may_outgrow_its_block(tmp_path):
    """With one stream there is a core to spare, which intra-op threads would take."""
    model = parse_model(
        "g (float16[N, 2, S, 8] x) => (float16[N, 2, S, 8] y) {y = Attention(x, x, x)}"
    )
    model.opset_import[0].version = 23
    write_model(tmp_path, "m", model)
    with serving(tmp_path, "--streams", 1) as server:
        for length in range(40, 480, 8):
            x = np.ones((1, 2, length, 8), np.float16)
            np.testing.assert_allclose(answer(server, "m", x=x), x, atol=0.01)


def test_a_profile_that_cannot_be_measured_has_no_figure_and_still_serves(server):
    assert answer(server, "unmeasurable", x=ones(1, 1, 96, 32)).shape == (1, 1024, 3, 1)
    assert "activation_bytes" not in server.memory("unmeasurable")["profiles"]["0"]
    assert any("learned from traffic" in line for line in server.log)


def test_optional_inputs(server):
    metadata = server.metadata("default")
    assert [each["name"] for each in metadata["inputs"]] == ["x"]
    assert [each["name"] for each in metadata["optional_inputs"]] == ["gain"]
    assert answer(server, "default", x=ones(1)).tolist() == [2]
    assert answer(server, "default", x=ones(1), gain=5 * ones(1)).tolist() == [5]
    assert answer(server, "optional", x=ones(1)).tolist() is True
    assert server.post("optional").json()["outputs"][0]["data"] == [False]


def test_a_network_inside_an_if(server):
    assert answer(server, "branch", x=ones(2), flip=np.array(True)).tolist() == [-1, -1]
    assert answer(server, "branch", x=ones(2), flip=np.array(False)).tolist() == [3, 3]


def test_integer_division_by_zero_fails_only_its_request(server):
    a = tensor("a", "INT32", [1], [6])
    assert server.post("divide", a, tensor("b", "INT32", [1], [0])).status_code == 400
    assert server.post("divide", a, tensor("b", "INT32", [1], [3])).json()["outputs"][0][
        "data"
    ] == [2]


@pytest.mark.parametrize(
    ("name", "factor"), [("external", 1), ("external_twin", -1), ("linked", 2), ("constant", 1)]
)
def test_weights_wherever_they_are_kept(server, name, factor):
    np.testing.assert_array_equal(
        answer(server, name, x=np.eye(64, dtype=np.float32)), factor * WEIGHTS
    )
    assert WEIGHTS.nbytes <= server.memory(name)["weights_bytes"] < 1.1 * WEIGHTS.nbytes


def test_both_halves_of_a_sparse_weight_count_as_external_files(tmp_path):
    model = parse_model(NEGATE)
    sparse = model.graph.sparse_initializer.add()
    for half, name in ((sparse.values, "values.data"), (sparse.indices, "indices.data")):
        half.data_location = onnx.TensorProto.EXTERNAL
        half.external_data.add(key="location", value=name)
    file = read_onnx_file(write_model(tmp_path, "m", model))
    assert file.external_files == ("indices.data", "values.data")


def test_axes_without_useful_names_are_never_tied(server):
    assert [each["shape"] for each in server.metadata("loose")["inputs"]] == [[-1, -1]] * 2
    assert answer(server, "loose", x=ones(2, 3), z=ones(3, 5)).tolist() == [[3] * 5] * 2


def test_a_shape_between_profiles_is_refused_with_the_ranges(server):
    assert server.infer("exact", {"x": ones(1, 128)})[1]["profile"] == "128"
    response = server.post("exact", tensor("x", "FP32", [1, 100], [0] * 100))
    assert response.status_code == 400
    for fragment in ("model 'exact'", "'x' [1, 100]", "[1..4, 64]", "[1..4, 128]"):
        assert fragment in response.json()["error"]


@pytest.mark.parametrize(
    ("length", "profile"), [(10, "slim"), (60, "far"), (101, "wide"), (9001, "catch_all")]
)
def test_the_nearest_profile_then_the_smallest(server, length, profile):
    assert server.infer("overlapping", {"x": ones(1, length)})[1]["profile"] == profile


def test_axes_named_in_the_config(server):
    assert answer(server, "named", x=ones(3)).shape == (3,)
    assert "[1..3]" in server.post("named", tensor("x", "FP32", [0], [])).json()["error"]


def test_a_string_that_the_model_would_copy_past_the_limit_is_refused(tmp_path):
    graph = """g (string[1] x, int64[1] count) => (int64 y) {
        copies = Expand(x, count) same = Equal(copies, x) ones = Cast<to=7>(same)
        y = ReduceSum<keepdims=0>(ones)}"""
    write_model(tmp_path, "m", graph)
    (tmp_path / "server.yaml").write_text("max_response_size: 16MiB")
    with serving(tmp_path / "m", "--config", tmp_path / "server.yaml") as server:

        def post(length, count):
            text = tensor("x", "BYTES", [1], ["a" * length])
            return server.post("m", text, tensor("count", "INT64", [1], [count]))

        assert post(10, 100_000).json()["outputs"][0]["data"] == [100_000]
        assert post(10_000, 1000).json()["outputs"][0]["data"] == [1000]
        refused = post(10_000, 20_000)
        assert (refused.status_code, "copies" in refused.text) == (400, True)


LOOKUPS = {
    "Gather": 'table = Constant<value_strings = ["a", "{0}"]>() words = Gather(table, ids)',
    "LabelEncoder": "words = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], "
    'values_strings = ["a", "{0}"]>(ids)',
    "CategoryMapper": "words = ai.onnx.ml.CategoryMapper<cats_int64s = [0, 1], "
    'cats_strings = ["a", "{0}"]>(ids)',
}


def looking_up(lookup, first="ids = Identity(x)"):
    """Counts the words that are "a"."""
    model = parse_model(f"""g (int64[1, N] x) => (int64 y) {{ {first} {lookup.format("b" * 70_000)}
        a = Constant<value_string = "a">() same = Equal(words, a) ones = Cast<to=7>(same)
        y = ReduceSum<keepdims=0>(ones)}}""")
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    return model


def test_a_models_own_string_is_not_copied_past_the_limit_but_a_label_is_given(tmp_path):
    for name, lookup in LOOKUPS.items():
        write_model(tmp_path / "models", name, looking_up(lookup))
    choosing = "doubled = Add(x, x) ids = ArgMin<axis = 1>(doubled)"
    write_model(tmp_path / "models", "classifier", looking_up(LOOKUPS["Gather"], choosing))
    (tmp_path / "server.yaml").write_text("max_response_size: 16MiB")
    with serving(tmp_path / "models", "--config", tmp_path / "server.yaml") as server:

        def post(name, count):
            return server.post(name, tensor("x", "INT64", [1, count], [0] + [1] * (count - 1)))

        for name in LOOKUPS:
            assert post(name, 50).json()["outputs"][0]["data"] == [1]
            refused = post(name, 5000)
            assert (refused.status_code, "copies" in refused.text) == (400, True)
        assert post("classifier", 5000).json()["outputs"][0]["data"] == [1]
