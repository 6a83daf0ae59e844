"""The lossy converters, on small models that ONNX Runtime runs before and after."""

import logging
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from trtserve.compiler.precision.half import to_fp16, to_mixed
from trtserve.compiler.precision.int8 import to_int8
from trtserve.errors import UnsupportedModelError

TOLERANCES = {to_fp16: 0.003, to_mixed: 0.003, to_int8: 0.04}
ROWS = "(float[n, 32] x) => (float[n, 32] y)"
every_converter = pytest.mark.parametrize("converter", TOLERANCES)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def parse(text, opset=17, ir_version=8, functions="", **weights):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for seed, (name, value) in enumerate(weights.items(), 100):
        array = normal(*value, seed=seed) / 4 if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def rows(**others):
    return [{"x": normal(count, 32, seed=count), **others} for count in (3, 64)]


def dense():
    return parse(ROWS + "{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }", w=(32, 64), v=(64, 32))


def conv_net():
    text = """(float[n, 3, 8, 8] x) => (float[n, 10] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, ones, bias, bias, ones)
        c = Relu(b)
        d = Conv<pads = [1, 1, 1, 1]>(c, w2, bias)
        e = Conv(c, w3)
        f = Add(d, e)
        g = Flatten(f)
        y = Gemm<transB = 1>(g, w4, last)
    }"""
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 1, 1), "w4": (10, 512)}
    model = parse(text, ones=np.ones(8, np.float32), bias=(8,), last=(10,), **weights)
    return model, [{"x": normal(count, 3, 8, 8, seed=count)} for count in (2, 16)]


def embedding():
    text = "(int64[n] ids) => (float[n, 32] y) { a = Gather(table, ids) y = Tanh(a) }"
    return parse(text, table=(500, 32)), [{"ids": np.arange(0, 500, 7)}]


def in_constant_nodes():
    model = dense()
    nodes = [
        onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        for tensor in model.graph.initializer
    ]
    for node in nodes:
        model.graph.node.insert(0, node)
    model.graph.ClearField("initializer")
    return model, rows()


def with_branches():
    text = """(float[n, 32] x, bool flag) => (float[n, 32] y) {
        a = MatMul(x, w)
        b = If(flag) <
            then_branch = yes () => (float[n, 32] c) { c = Add(a, x) },
            else_branch = no () => (float[n, 32] d) { d = MatMul(a, w) }
        >
        y = MatMul(b, v)
    }"""
    samples = rows(flag=np.array(True)) + rows(flag=np.array(False))
    return parse(text, w=(32, 32), v=(32, 32)), samples


def with_loop():
    text = """(float[n, 32] x) => (float[n, 32] y) <int64 turns = {3}> {
        a = MatMul(x, w)
        y = Loop(turns, , x) <
            body = turn (int64 i, bool go, float[n, 32] sum) => (bool again, float[n, 32] next) {
                again = Identity(go)
                next = Add(sum, a)
            }
        >
    }"""
    return parse(text, w=(32, 32)), rows()


def with_default():
    text = """(float[n, 32] x, float[32, 32] w) => (float[n, 32] y) {
        a = MatMul(x, w) y = MatMul(a, v)
    }"""
    return parse(text, w=(32, 32), v=(32, 32)), rows() + rows(w=normal(32, 32) / 4)


def with_reused_outputs():
    text = """(float[n, 32] x) => (float[n, 32] y, float[n, 32] x, float[other, 32] a) {
        a = MatMul(x, w) y = MatMul(a, v)
    }"""
    return parse(text, w=(32, 32), v=(32, 32)), rows()


def with_function():
    function = '<domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    return parse(ROWS + "{ y = local.Dense(x, w) }", functions=function, w=(32, 32)), rows()


def with_resize():
    text = """(float[n, 2, 10, 10] x) => (float[n, 2, 7, 7] y) {
        a = Conv(x, w) y = Resize(a, , scales)
    }"""
    scales = np.array([1, 1, 0.7001, 0.7001], np.float32)
    return parse(text, w=(2, 2, 1, 1), scales=scales), [{"x": normal(4, 2, 10, 10)}]


def with_scaled_gemm():
    text = ROWS + "{ y = Gemm<alpha = 0.5, beta = 8.0>(x, w, b) }"
    return parse(text, w=(32, 32), b=(1, 32)), rows()


def with_shared_values():
    text = """(int64[n] ids) => (float[n, 32] y, float[n, 32] x) {
        x = Gather(table, ids)
        a = MatMul(x, w) b = MatMul(x, w) c = MatMul(x, v) d = MatMul(x, v)
        tied = Gather(u, ids) e = MatMul(tied, u)
        y = Sum(a, b, c, d, e, x)
    }"""
    model = parse(text, table=(32, 32), w=(32, 32), v=(32, 32), u=(32, 32))
    return model, [{"ids": np.arange(32)}]


def old_opset():
    text = ROWS + "{ a = MatMul(x, w) y = Softmax(a) }"
    return parse(text, opset=9, ir_version=4, w=(32, 32)), rows()


def convert(converter, model, samples, scratch):
    return converter(onnx.load_from_string(model.SerializeToString()), samples, scratch)


def session(model, saved=""):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def error(original, converted, feed, runner=session):
    with np.errstate(all="ignore"):
        pairs = zip(
            session(original).run(None, feed), runner(converted).run(None, feed), strict=True
        )
        return np.max([np.linalg.norm(new - old) / np.linalg.norm(old) for old, new in pairs])


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def optimized(model, scratch):
    session(model, scratch / "optimized.onnx")
    return onnx.load(scratch / "optimized.onnx")


@every_converter
@pytest.mark.parametrize(
    "make",
    [
        conv_net,
        embedding,
        in_constant_nodes,
        old_opset,
        with_branches,
        with_default,
        with_function,
        with_loop,
        with_resize,
        with_reused_outputs,
        with_scaled_gemm,
        with_shared_values,
    ],
)
def test_conversion_keeps_signature_and_answers(converter, make, tmp_path, caplog, capfd):
    model, samples = make()
    with caplog.at_level(logging.WARNING):
        converted = convert(converter, model, samples, tmp_path)
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")

    onnx.checker.check_model(converted, full_check=True)
    assert converted.graph.input == model.graph.input
    assert converted.graph.output == model.graph.output
    wanted = TensorProto.INT8 if converter is to_int8 else TensorProto.FLOAT16
    assert any(each.data_type == wanted and each.dims for each in converted.graph.initializer)
    for feed in samples:
        assert 0 < error(model, converted, feed) < TOLERANCES[converter]
    assert convert(converter, model, samples, tmp_path) == converted


@every_converter
def test_nodes_may_share_a_name(converter, tmp_path):
    model = dense()
    for node in model.graph.node:
        node.name = "same"
    converted = converter(model, rows(), tmp_path)
    assert 0 < error(dense(), converted, rows()[1]) < TOLERANCES[converter]


@every_converter
def test_weights_that_old_files_list_as_inputs_are_converted(converter, tmp_path):
    text = "(float[n, 32] x, float[32, 32] w) => (float[n, 32] y) { y = MatMul(x, w) }"
    model = parse(text, opset=8, ir_version=3, w=(32, 32))
    converted = convert(converter, model, rows(), tmp_path)
    assert [value.name for value in converted.graph.input] == ["x"]
    assert converted.ByteSize() < 0.7 * model.ByteSize()


@every_converter
@pytest.mark.parametrize("kind", ["int32", "float16"])
def test_model_without_fp32_is_refused(converter, kind, tmp_path):
    text = f"({kind}[n, 4] x) => ({kind}[n, 4] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=np.eye(4, dtype=kind))
    with pytest.raises(UnsupportedModelError, match="fp32"):
        converter(model, [{"x": np.ones((1, 4), kind)}], tmp_path)


# ONNX's reference evaluator really computes in fp16, where ONNX Runtime's CPU kernels use fp32.
def test_mixed_survives_a_variance_that_the_samples_never_showed(tmp_path):
    text = """<float two = {2}, float epsilon = {1e-12}> {
        a = MatMul(x, w)
        squares = Pow(a, two)
        variance = ReduceMean<axes = [-1]>(squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        y = Div(a, deviation)
    }"""
    model = parse(ROWS + text, w=(32, 32))
    feed = {"x": 1000 * normal(4, 32)}
    fp16, mixed = (convert(each, model, rows(), tmp_path) for each in (to_fp16, to_mixed))
    assert not error(model, fp16, feed, ReferenceEvaluator) < 0.5
    assert error(model, mixed, feed, ReferenceEvaluator) < 0.003


def test_mixed_keeps_a_mask_that_the_samples_never_used(tmp_path):
    text = """(float[n, 32] x, float[n, 32] hidden) => (float[n, 32] y) <float low = {-3.4e38}> {
        scores = MatMul(x, w)
        mask = Mul(hidden, low)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    model = parse(text, w=np.eye(32, dtype=np.float32))
    samples = [{"x": normal(2, 32), "hidden": np.zeros((2, 32), np.float32)}]
    feed = {"x": normal(2, 32) - 100, "hidden": np.ones((2, 32), np.float32)}
    fp16, mixed = (convert(each, model, samples, tmp_path) for each in (to_fp16, to_mixed))
    assert np.isnan(error(model, fp16, feed, ReferenceEvaluator))
    assert error(model, mixed, feed, ReferenceEvaluator) < 0.003


def test_mixed_keeps_what_overflows_on_the_samples(tmp_path):
    text = ROWS + "{ a = MatMul(x, up) b = MatMul(a, down) y = MatMul(b, w) }"
    model = parse(text, up=1e4 * normal(32, 32), down=normal(32, 32) / 1e4, w=(32, 32))
    fp16, mixed = (convert(each, model, rows(), tmp_path) for each in (to_fp16, to_mixed))
    assert not error(model, fp16, rows()[1], ReferenceEvaluator) < 0.5
    assert error(model, mixed, rows()[1], ReferenceEvaluator) < 0.003


def test_fp16_keeps_sizes_exact(tmp_path):
    text = """(float[n] x) => (float[n] y, int64[1] size) <float one = {1}> {
        y = Mul(x, one) shape = Shape(y)
        real = Cast<to = 1>(shape) scaled = Mul(real, one) size = Cast<to = 7>(scaled)
    }"""
    feed = {"x": normal(2049)}
    converted = to_fp16(parse(text), [feed], tmp_path)
    assert ReferenceEvaluator(converted).run(["size"], feed)[0] == 2049


def test_int8_has_the_form_that_tensorrt_takes(tmp_path):
    converted = to_int8(*conv_net(), tmp_path)
    weights = {each.name: numpy_helper.to_array(each) for each in converted.graph.initializer}
    nodes = [node for node in converted.graph.node if node.op_type == "DequantizeLinear"]
    assert all(weights[node.input[2]].dtype == np.int8 for node in nodes)
    assert not any(weights[node.input[2]].any() for node in nodes)
    scales = [weights[node.input[1]].size for node in nodes if node.input[0] in weights]
    assert sorted(scales) == [8, 8, 8, 10]


def test_int8_runs_on_integer_kernels(tmp_path):
    found = operators(optimized(to_int8(*conv_net(), tmp_path), tmp_path))
    assert (found["QLinearConv"], found["QGemm"]) == (3, 1)


def test_int8_table_is_not_dequantised_whole(tmp_path):
    graph = optimized(to_int8(*embedding(), tmp_path), tmp_path).graph
    assert graph.node[0].op_type == "Gather"


def test_int8_kernels_do_not_saturate(tmp_path):
    model = parse(ROWS + "{ y = MatMul(x, w) }", w=np.ones((32, 32), np.float32))
    feed = {"x": np.ones((4, 32), np.float32)}
    assert error(model, convert(to_int8, model, [feed], tmp_path), feed) < 1e-4


def test_int8_leaves_an_input_with_outliers_unrounded(tmp_path):
    model = parse(ROWS + "{ y = MatMul(x, w) }", w=(32, 32))
    samples = rows()
    assert operators(convert(to_int8, model, samples, tmp_path))["QuantizeLinear"] == 1
    samples[1]["x"][0, 0] = 500
    converted = convert(to_int8, model, samples, tmp_path)
    assert operators(converted) == {"DequantizeLinear": 1, "MatMul": 1}

    runner = session(converted)
    together, alone = (runner.run(None, {"x": samples[1]["x"][at:]})[0] for at in (0, 1))
    np.testing.assert_allclose(together[1:], alone, atol=1e-5)


def test_int8_leaves_a_residual_connection_exact(tmp_path):
    model = parse(ROWS + "{ a = MatMul(x, w) y = Add(a, x) }", w=normal(32, 32) / 1e5)
    assert error(model, convert(to_int8, model, rows(), tmp_path), rows()[1]) < 1e-5


def test_int8_refuses_a_quantised_model(tmp_path):
    with pytest.raises(UnsupportedModelError, match="already quantised"):
        to_int8(to_int8(dense(), rows(), tmp_path), rows(), tmp_path)


def test_int8_refuses_samples_without_a_finite_range(tmp_path):
    with pytest.raises(UnsupportedModelError, match="no finite range"):
        to_int8(dense(), [{"x": np.full((1, 32), np.inf, np.float32)}], tmp_path)
