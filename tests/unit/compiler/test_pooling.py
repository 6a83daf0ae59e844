"""The model's side of `text:`: pooling in the graph, default padding, and fetching few outputs."""

import asyncio
import json
import logging
import shutil
from contextlib import closing

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.builds import RTX, build, real_rtx
from tests.support.devices import ON_ALL, Host
from tests.support.harness import parse_model, write_model
from tests.support.text_models import write_tokenizer
from trtserve.backends.contract import Description
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.edits.pooling import append_nodes, plan_embedding
from trtserve.compiler.precision.half import to_fp16, to_mixed
from trtserve.compiler.resolve.config import as_served
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, InvalidRequestError, UnsupportedModelError
from trtserve.spec.embedding import Embedding

WIDTH = 16
TABLE = np.random.default_rng(0).normal(size=(1024, WIDTH)).astype("f")
TABLE[3] = 0
IDS = np.array([[5, 9, 2, 7], [8, 1, 6, 6], [3, 3, 3, 3], [4, 5, 6, 7]])
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]])
TOKENS = {"input_ids": IDS, "attention_mask": MASK}
EMBED = {"task": "embed"}
PROFILES = [{"dims": {"N": [1, 2, 4], "L": [1, 8, 32]}}]
THREE_OUTPUTS = """g (float[N, 64] x) => (float[N, 64] a, float[N, 64] b, float[N, 64] c) {
    a = Neg(x) b = Abs(x) c = Add(x, x)}"""
ROWS = {"profiles": [{"dims": {"N": [1, 2, 4]}}]}
X = np.arange(-64, 64, dtype="f").reshape(2, 64)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def host(host):
    (host.folder / "m").mkdir()
    write_tokenizer(host.folder / "m" / "tokenizer.json")
    return host


def encoder(table=TABLE, opset=21, *, has_mask=True):
    """Its table has the name that the pooled output wants."""
    kind, mask = {"f": "float", "e": "float16"}[table.dtype.char], ", int64[N, L] attention_mask"
    model = parse_model(f"""g (int64[N, L] input_ids{mask * has_mask})
        => ({kind}[N, L, {WIDTH}] tokens) {{rows = Gather(embedding, input_ids) tokens = Neg(rows)}}
    """)
    model.opset_import[0].version = opset
    model.graph.initializer.append(onnx.numpy_helper.from_array(-table, "embedding"))
    return model


def mean(tokens, mask=MASK):
    return (tokens * mask[..., None]).sum(1) / np.maximum(mask.sum(1, keepdims=True), 1e-9)


def unit(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def assert_close(got, expected, tolerance=1e-5):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.fixture
def recipe_of(tmp_path):
    def recipe_of(model, **config):
        file = read_onnx_file(write_model(tmp_path, "m", model))
        return as_served(file, ModelConfig.model_validate(config), ServerConfig())

    return recipe_of


@pytest.fixture
def pooled(tmp_path):
    def pooled(model, **text):
        signature = read_onnx_file(write_model(tmp_path, "m", model)).signature
        config = ModelConfig.model_validate({"text": EMBED | text})
        append_nodes(model, plan_embedding(signature, config, is_plan=False)[1])
        onnx.checker.check_model(model, full_check=True)
        return model

    return pooled


def direct(model, inputs=TOKENS, output="embedding"):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run([output], {x.name: inputs[x.name] for x in session.get_inputs()})[0]


def ask(host, *requests, model="m"):
    """For each (inputs, names of outputs), its answer."""

    async def send():
        return await asyncio.gather(*(host.send(model, x, outputs=names) for x, names in requests))

    return asyncio.run(send())


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21])
def test_each_pooling_gives_numpys_answer_and_no_nan(pooled, opset):
    tokens = TABLE[IDS]
    for text, has_mask, expected in [
        ({}, True, unit(mean(tokens))),
        ({"normalize": False}, True, mean(tokens)),
        ({}, False, unit(tokens.mean(1))),
        ({"pooling": "cls"}, True, unit(tokens[:, 0])),
        ({"pooling": "first", "normalize": False}, True, tokens[:, 0]),
    ]:
        model = pooled(encoder(opset=opset, has_mask=has_mask), **text)
        assert_close(direct(model), expected)
        assert_close(direct(model, output="tokens"), tokens)


@pytest.mark.parametrize("opset", [12, 21])
def test_the_last_token_is_found_with_padding_on_either_side(pooled, opset):
    tokens, mask = TABLE[IDS], np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]])
    model = pooled(encoder(opset=opset), pooling="last")
    got = direct(model, TOKENS | {"attention_mask": mask})
    assert_close(got, unit(tokens[range(4), [3, 1, 0, 3]]))
    model = pooled(encoder(opset=opset, has_mask=False), pooling="last", normalize=False)
    assert_close(direct(model), tokens[:, -1])
    with pytest.raises(UnsupportedModelError, match="the last token needs opset 12"):
        pooled(encoder(opset=11), pooling="last")


@pytest.mark.parametrize("convert", [None, to_fp16, to_mixed])
def test_sums_beyond_fp16_do_not_overflow(pooled, tmp_path, convert):
    table = np.full_like(TABLE, 4096)
    model = pooled(encoder(table if convert else table.astype("e")))
    if convert:
        model = convert(model, [TOKENS], tmp_path)
    # A CPU may compute FP16 nodes in FP32, so the types are what tells.
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    sums = [node for node in graph.node if node.op_type in ("MatMul", "ReduceSum", "ReduceL2")]
    assert types["rows"] == onnx.TensorProto.FLOAT16
    assert [types[node.output[0]] for node in sums] == [onnx.TensorProto.FLOAT] * 4
    ones = np.ones((1, 64), np.int64)
    assert_close(direct(model, dict.fromkeys(TOKENS, ones)), np.full((1, WIDTH), 0.25))


def test_an_output_with_one_vector_a_text_is_only_normalised(pooled, recipe_of):
    graph = "g (float[N, 64] x) => (float[N, 64] y, float[N, 64] embedding) {"
    graph += "y = Neg(x) embedding = Abs(x)}"
    text = EMBED | {"output": "embedding"}
    assert recipe_of(graph, text=text).embedding == Embedding(
        "embedding_1", True, True, "embedding"
    )
    model = pooled(parse_model(graph), **text)
    assert_close(direct(model, {"x": X}, "embedding_1"), unit(abs(X)))
    plain = recipe_of(graph, text=text | {"normalize": False})
    assert plain.embedding == Embedding("embedding", True, False, "embedding")
    assert list(plain.view.outputs) == ["y", "embedding"]


@pytest.mark.parametrize(
    ("signature", "text", "message"),
    [
        ("float[N, 4] x) => (float[N, 4] y", {"output": "z"}, "text.output: .*Choose from: y"),
        ("float[N] x) => (float[N] y", {"task": "rerank", "output": "z"}, "Choose from: y"),
        ("float[N] x) => (float[N] y", {}, r"text.output: .*The model has 'y' FP32 \[-1\]"),
        ("int64[N, 4] x) => (int64[N, 4] y", {}, "isn't floats of the shape"),
        ("float[] x) => (float[] y", {}, r"axes: \{y: \[batch, tokens, width\]\}"),
        (
            "float[N, L, 4] x, bool[N, L, L] attention_mask) => (float[N, L, 4] y",
            {},
            r"text.pooling: .*\[-1, -1, -1\]. Use `first`",
        ),
    ],
)
def test_what_cannot_be_pooled_is_named(recipe_of, signature, text, message):
    with pytest.raises(ConfigError, match=message):
        recipe_of(f"g ({signature}) {{y = Neg(x)}}", text=EMBED | text)


def test_an_opset_without_broadcasting_is_refused(pooled):
    with pytest.raises(UnsupportedModelError, match="needs opset 7 or later"):
        pooled(encoder(opset=6))


def test_axes_give_an_undeclared_output_its_rank(recipe_of):
    graph = "g (float[N, L, 4] x) => (float[] y) {y = Neg(x)}"
    recipe = recipe_of(graph, text=EMBED, axes={"y": ["batch", "tokens", "width"]})
    assert recipe.view.outputs["embedding"].spec.wire_shape == [-1, -1]


def test_padding_is_the_default_only_for_text_of_a_free_length(recipe_of):
    assert recipe_of(encoder()).padding is None
    padding = recipe_of(encoder(), text={"task": "rerank"}).padding
    assert (padding.axis, padding.input_axes) == ("L", dict.fromkeys(TOKENS, (1,)))
    own = {"pad": {"axis": "L", "values": {"input_ids": 1}}}
    assert recipe_of(encoder(), text=EMBED, batching=own).padding.values["input_ids"] == 1
    fixed = recipe_of(encoder(), text=EMBED, profiles=PROFILES, options={"const_shape": True})
    assert fixed.padding is None


@pytest.mark.parametrize("device", ON_ALL)
def test_texts_share_a_padded_run_and_long_lists_are_split(host, device):
    tolerance = 1e-5 if device == "cpu" else 1e-3  # a GPU takes the masked sum in TF32
    full = {"max_delay": "600s"}
    path = host.add("m", model := encoder(), text=EMBED, profiles=PROFILES, batching=full)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    host.start()
    short = {name: array[:2, :3].copy() for name, array in TOKENS.items()}
    long = {"input_ids": IDS[2:], "attention_mask": MASK[[2, 0]]}
    one, other = ask(host, (short, ["embedding"]), (long, ["embedding"]))
    assert (one.batch_rows, list(one.outputs)) == (4, ["embedding"])
    assert_close(one.outputs["embedding"], unit(mean(TABLE[IDS[:2, :3]], MASK[:2, :3])), tolerance)
    assert_close(other.outputs["embedding"], unit(mean(TABLE[IDS[2:]], MASK[[2, 0]])), tolerance)

    _, unnamed = ask(host, (long, ["embedding"]), (short, []))
    assert_close(unnamed.outputs["tokens"], TABLE[IDS[:2, :3]])

    many = {name: np.tile(array, (3, 1)) for name, array in TOKENS.items()}
    (split,) = ask(host, (many, ["embedding"]))
    assert_close(split.outputs["embedding"], np.tile(unit(mean(TABLE[IDS])), (3, 1)), tolerance)


def test_only_what_changes_the_graph_is_built_again_and_a_hidden_output_serves(host):
    def start(text, **config):
        host.add("m", encoder(), text=EMBED | text, **config)
        return host.start().repository.servables["m"].artifact("1").compiled.folder

    first = start({})
    assert start({"normalize": False}, outputs={"embedding": {}}) != first
    assert list(host.infer("m", **TOKENS).outputs) == ["embedding"]
    same = {"max_length": 9, "truncate": True, "output": "tokens"}
    assert start(same, outputs={"tokens": {}}) == first

    (answer,), view = ask(host, (TOKENS, ["embedding"])), host.model("m").view
    assert_close(answer.outputs["embedding"], unit(mean(TABLE[IDS])))
    assert list(view.outputs) == ["tokens"]
    with pytest.raises(InvalidRequestError, match="output 'embedding', expected 'tokens'"):
        view.outputs_for_client(answer.outputs, ["embedding"])


def test_in_int8(host):
    np.savez(host.folder / "samples.npz", **TOKENS)
    host.add("m", encoder(), text=EMBED, precision="int8", samples="../samples.npz", tolerance=0.05)
    got = host.start().infer("m", **TOKENS).outputs["embedding"]
    assert_close(got, unit(mean(TABLE[IDS])), 0.05)
    assert abs(got - unit(mean(TABLE[IDS]))).max() > 1e-4


def test_default_padding_that_changes_answers_is_no_fault(host, caplog):
    graph = """g (int64[N, L] input_ids) => (float[N, 1] y) {x = Cast<to = 1>(input_ids)
        axes = Constant<value_ints = [1]>() y = ReduceMean(x, axes)}"""
    host.add("m", graph)
    host.start()  # what this load measures says nothing of padding
    host.add("m", graph, text={"task": "rerank"})
    with caplog.at_level(logging.INFO, "trtserve"):
        assert host.start().model("m").padding is None
    (record,) = (each for each in caplog.records if "padded" in each.getMessage())
    assert record.levelno == logging.INFO


@pytest.mark.parametrize("device", ["double"])
def test_a_plan_is_padded_and_left_to_be_pooled_on_the_host(host, tmp_path):
    model = encoder()
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim[:2]:
            dim.Clear()
    shapes = {key: {"min": [1, 8], "opt": [2, 8], "max": [4, 32]} for key in TOKENS}
    path = host.add("m", model, profiles=[{"shapes": shapes}])
    with closing(Host(host.folder, "cuda:0", tmp_path / "cache")) as builder:
        builder.start()
    path.unlink()
    shutil.move(next((tmp_path / "cache").rglob("model.plan")), path.with_suffix(".plan"))
    (host.folder / "m" / "config.yaml").write_text(json.dumps({"text": EMBED}))

    recipe = host.start().repository.servables["m"].artifact("1").compiled.recipe
    assert recipe.embedding == Embedding("tokens", False, False, "tokens")
    assert_close(host.infer("m", **TOKENS).outputs["tokens"], TABLE[IDS])  # 4 tokens, run as 8


@pytest.mark.parametrize("device", ["double"])
@pytest.mark.parametrize("option", ["cuda_graphs", "force_output_dynamic_alloc"])
def test_only_named_outputs_leave_the_gpu(host, gpu, option):
    host.add("m", THREE_OUTPUTS, **ROWS, options={option: True})
    host.start(streams=1)
    for turn, names in enumerate(["b", "ac", "", "bc", "a", "cab", "c", "ac", ""]):
        x, gpu.downloaded_bytes = X + turn, 0
        gpu.calls.clear()
        (answer,) = ask(host, ({"x": x}, list(names)))
        expected = {name: {"a": -x, "b": abs(x), "c": 2 * x}[name] for name in names or "abc"}
        np.testing.assert_equal(answer.outputs, expected)
        assert gpu.downloaded_bytes == len(expected) * x.nbytes
        if option == "cuda_graphs":
            assert gpu.calls["memcpy_dtoh_async"] == 1 + (names == "ac")
    assert gpu.calls["cuGraphLaunch"] == (option == "cuda_graphs")


def test_a_batch_fetches_what_any_of_it_names_in_the_same_memory(host):
    host.add("m", THREE_OUTPUTS, **ROWS, batching={"max_delay": "600s"})
    needs, shapes = host.start().model("m").needs, (("x", (4, 64)),)
    assert list(ask(host, ({"x": X}, ["c"]), ({"x": X}, []))[0].outputs) == ["a", "b", "c"]
    for_all = needs.seen(0, shapes)
    one, other = ask(host, ({"x": X}, ["c"]), ({"x": -X}, ["a"]))
    np.testing.assert_equal(one.outputs, {"a": -X, "c": 2 * X})
    np.testing.assert_equal(other.outputs, {"a": X, "c": -2 * X})
    assert for_all
    assert needs.seen(0, shapes) == for_all


def test_outputs_written_in_place_can_be_named(host):
    host.add("m", THREE_OUTPUTS, options={"force_output_use_user_specified_memory": True})
    host.start()
    x = np.tile(X, (3, 1))[:5]
    for name, expected in (("a", -x), ("c", 2 * x)):
        np.testing.assert_equal(ask(host, ({"x": x}, [name]))[0].outputs[name], expected)


def test_a_first_run_under_traffic_looks_at_every_output(host, caplog):
    graph = "g (float[N, 64] x) => (float[N, 64] a, float[N, 64] b) {a = Neg(x) b = Sqrt(x)}"
    host.add("m", graph)
    host.start().model("m").first_run.is_due = True
    caplog.clear()
    ask(host, ({"x": X}, ["a"]))
    assert "output 'b' has NaN or infinity in 64 of 128 values" in caplog.text


@real_rtx
@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_the_real_rtx_builds_it(tmp_path, cache, pooling):
    config = {"text": EMBED | {"pooling": pooling}, "profiles": PROFILES}
    write_model(tmp_path, "m", encoder(TABLE.astype("e")), config)
    assert build(tmp_path, *RTX)
    (plan,) = cache.glob("*/files/model.plan")
    outputs = {spec.name: spec for spec in Description.read(plan.parent).signature.outputs}
    assert (outputs["embedding"].datatype, outputs["embedding"].wire_shape) == ("FP32", [-1, WIDTH])
