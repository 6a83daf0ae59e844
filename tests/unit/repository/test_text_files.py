"""A model's own files decide its vectors. tests/reference compares them with the real library."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.callers import listening
from tests.support.harness import parse_model, serving, write_model
from tests.support.local_hub import forget_hub, local_hub
from tests.support.text_models import (
    CLS,
    PLACES,
    SEP,
    TABLE,
    TYPES,
    WIDTH,
    WORDS,
    embedding,
    hidden,
    module_files,
    sentences,
    text_model,
    tokenizer_json,
    tokens,
    unit,
    write_files,
    write_text_model,
)
from tests.support.triton_tools import until

TEXTS = sentences(12, most_words=8)
RANDOM = np.random.default_rng(0)
WEIGHT, SHORTCUT = RANDOM.normal(size=(2, 4, WIDTH)).astype("f")
BIAS, GAIN = RANDOM.normal(size=(2, 4)).astype("f")
SIZES = {"in_features": WIDTH, "out_features": 4}
DENSE = ("Dense", SIZES, {"linear.weight": WEIGHT, "linear.bias": BIAS})
RESIDUAL = (
    "Dense",
    SIZES | {"bias": False, "use_residual": True, "activation_function": "torch.nn.ReLU"},
    {"linear.weight": WEIGHT, "residual.weight": SHORTCUT},
)
LAYER_NORM = ("LayerNorm", {"dimension": 4}, {"norm.weight": GAIN, "norm.bias": BIAS})
OLD_CLS = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
SENTENCE = "config_sentence_transformers.json"
PROMPTS = {SENTENCE: {"prompts": {"query": "k l ", "none": ""}, "default_prompt_name": "query"}}


def layer_norm(vector):
    return (vector - vector.mean()) / np.sqrt(vector.var() + 1e-5) * GAIN + BIAS


def weighted(rows):
    return np.average(rows, axis=0, weights=np.arange(1, len(rows) + 1))


# For each model: its files, the keys of its `text` section, and a text's vector.
MODELS = {
    "cls": (module_files(OLD_CLS, "Normalize"), {}, lambda x: unit(tokens(x)[0])),
    "last": (module_files("lasttoken", "Normalize"), {}, lambda x: unit(tokens(x)[-1])),
    "unnormalised": (module_files("mean", "Dropout"), {}, lambda x: tokens(x).mean(0)),
    "joined": (
        module_files(["weightedmean", "max", "mean_sqrt_len_tokens"]),
        {},
        lambda x: np.concatenate(
            [weighted(rows := tokens(x)), rows.max(0), rows.sum(0) / len(rows) ** 0.5]
        ),
    ),
    "joined-in-the-old-order": (
        module_files({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}),
        {},
        lambda x: tokens(x)[[0, -1]].ravel(),
    ),
    "dense": (
        module_files("mean", DENSE, "Normalize", package="sentence_transformers.base.modules.x"),
        {},
        lambda x: unit(np.tanh(WEIGHT @ tokens(x).mean(0) + BIAS)),
    ),
    "layers": (
        module_files("mean", "Normalize", RESIDUAL, LAYER_NORM),
        {},
        lambda x: layer_norm(np.maximum(WEIGHT @ embedding(x), 0) + SHORTCUT @ embedding(x)),
    ),
    "shortened": (
        module_files("mean", "Normalize") | {SENTENCE: {"truncate_dim": 3}},
        {},
        lambda x: embedding(x)[:3],
    ),
    "prompted": (module_files("mean", "Normalize") | PROMPTS, {}, lambda x: embedding(f"k l {x}")),
    "prompt-left-out": (
        module_files({"pooling_mode": "mean", "include_prompt": False}) | PROMPTS,
        {},
        lambda x: tokens(f"k l {x}")[3:].mean(0),
    ),
    "overridden": (
        module_files("cls") | PROMPTS,
        {"pooling": "last", "normalize": True, "prompts": {"own": "j "}, "default_prompt": "own"},
        lambda x: unit(tokens(f"j {x}")[-1]),
    ),
    "only-pooling": ({"1_Pooling/config.json": OLD_CLS}, {}, lambda x: unit(tokens(x)[0])),
    "causal": (
        {"config.json": {"architectures": ["Qwen3ForCausalLM"]}},
        {},
        lambda x: unit(tokens(x)[-1]),
    ),
    "cut-left": (
        {"tokenizer_config.json": {"model_max_length": 5, "truncation_side": "left"}},
        {"truncate": True},
        lambda x: embedding(" ".join(x.split()[-3:])),
    ),
}
OTHERS = {
    "lower-cased": {"sentence_bert_config.json": {"do_lower_case": True}},
    "roberta": {"config.json": {"model_type": "roberta", "pad_token_id": 0}},
    "mpnet": {"config.json": {"model_type": "mpnet", "pad_token_id": 0}},
    "small-vocabulary": {"config.json": {"vocab_size": 6}},
}


def finished_model():
    """Its second output stands for a vector that has been through modules of its own."""
    model = text_model()
    extra = parse_model(f"""g () => (float[N,{WIDTH}] sentence_embedding) {{
        first = Constant<value_int = 0>() row = Gather<axis = 1>(hidden, first)
        sentence_embedding = Neg(row)}}""")
    model.graph.node.extend(extra.graph.node)
    model.graph.output.extend(extra.graph.output)
    return model


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (files, text, _) in MODELS.items():
        write_text_model(folder, name, **text)
        write_files(folder / name, files)
    for name, files in OTHERS.items():
        write_text_model(folder, name)
        write_files(folder / name, files)
    write_text_model(folder, "finished", finished_model())
    write_text_model(folder, "finished-raw", finished_model(), normalize=False)
    write_text_model(folder, "finished-causal", finished_model())
    write_files(folder / "finished-causal", MODELS["causal"][0])
    write_text_model(folder, "e5", prompts={"search_query": "k ", "passage": "l "})
    write_files(folder / "e5", {SENTENCE: {"prompts": {"query": "", "document": ""}}})
    write_text_model(folder, "custom", finished_model(), output="sentence_embedding")
    write_files(folder / "custom", module_files("mean", "LSTM"))

    # A clone of a hub repository, from an early release, whose config lies elsewhere.
    clone = tmp_path_factory.mktemp("clone")
    files = module_files(OLD_CLS, "Normalize")
    files["modules.json"][0]["path"] = "0_BERT"
    files |= {"0_BERT/tokenizer.json": tokenizer_json(), "onnx/tokenizer.json": b"never read"}
    write_files(clone, files | {"0_BERT/sentence_roberta_config.json": {"max_seq_length": 9}})
    onnx.save(text_model(), clone / "onnx/model.onnx")
    config = {"source": str(clone / "onnx/model.onnx"), "text": {"task": "embed"}}
    write_files(folder / "clone", {"config.yaml": config})
    with serving(folder) as server:
        yield server


def post(server, model, texts, **fields):
    return server.http.post("/v1/embeddings", json={"model": model, "input": texts, **fields})


def assert_vectors(response, expected):
    vectors = [each["embedding"] for each in response.raise_for_status().json()["data"]]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_vector_has_every_step_that_the_files_declare(server, name):
    assert_vectors(post(server, name, TEXTS), list(map(MODELS[name][2], TEXTS)))


def test_a_request_picks_another_prompt_or_none(server):
    assert_vectors(post(server, "prompted", "a", prompt_name="none"), [embedding("a")])
    assert_vectors(post(server, "prompted", "a", prompt="b "), [embedding("b a")])
    assert_vectors(post(server, "prompt-left-out", "a", prompt=""), [tokens("a").mean(0)])


def test_dimensions_override_the_models_own_cut(server):
    assert_vectors(post(server, "shortened", "a", dimensions=4), [unit(embedding("a")[:4])])
    assert_vectors(post(server, "shortened", "a", normalize=True), [unit(embedding("a")[:3])])


def test_a_vector_that_the_host_finishes_is_not_offered_as_a_tensor(server):
    def outputs(name):
        return [each["name"] for each in server.metadata(name)["outputs"]]

    assert (outputs("cls"), outputs("dense")) == (["hidden", "embedding"], ["hidden", "pooled"])


def test_text_is_lower_cased_only_if_the_files_say_so(server):
    assert_vectors(post(server, "lower-cased", "A B"), [embedding("a b")])
    assert_vectors(post(server, "roberta", "A"), [unit(positioned([CLS, 1, SEP], [1, 2, 3]))])


def positioned(ids, positions):
    return (TABLE[ids] + TYPES[0] + PLACES[positions]).mean(0)


def test_positions_count_on_from_the_padding_token_and_skip_it(server):
    expected = positioned([CLS, 4, 0, 5, SEP], [1, 2, 0, 3, 4])
    assert_vectors(post(server, "roberta", "a [PAD] b"), [unit(expected)])
    assert_vectors(post(server, "mpnet", "a"), [unit(positioned([CLS, 4, SEP], [2, 3, 4]))])


def test_a_token_that_the_model_has_no_row_for_is_refused(server):
    assert_vectors(post(server, "small-vocabulary", "a b"), [embedding("a b")])
    assert "has the token id 6" in post(server, "small-vocabulary", "c").json()["error"]["message"]


def test_a_graphs_own_sentence_embedding_is_used(server):
    assert_vectors(post(server, "finished", "a"), [unit(-hidden([CLS])[0])])
    assert_vectors(post(server, "finished-causal", "a"), [unit(-hidden([CLS])[0])])
    assert_vectors(post(server, "finished-raw", "a"), -hidden([CLS]))
    assert_vectors(post(server, "custom", "a"), -hidden([CLS]))


def test_the_empty_prompts_that_the_library_saves_do_not_hide_the_configs(server):
    assert_vectors(post(server, "e5", "a", input_type="query"), [embedding("k a")])
    assert_vectors(post(server, "e5", "a", input_type="document"), [embedding("l a")])


@pytest.mark.parametrize("key", ["task_type", "dimensionality", "truncate_input_tokens"])
def test_another_services_key_is_not_ignored(server, key):
    assert "Send it as" in post(server, "e5", "a", **{key: 2}).json()["error"]["message"]


def test_the_files_are_found_above_an_onnx_folder_and_in_the_first_modules(server):
    assert_vectors(post(server, "clone", "a"), [unit(tokens("a")[0])])
    assert "the limit is 9 tokens" in post(server, "clone", "a " * 8).text


def test_a_version_has_its_own_files_and_a_poll_follows_them(host):
    write_text_model(host.folder, "m")
    write_files(host.folder / "m", module_files("cls", "Normalize"))
    write_files(host.folder / "m/1", module_files("mean", DENSE))
    with listening(host, poll_interval="20ms") as server:
        servable = host.repository.servables["m"]
        assert_vectors(post(server, "m", "a"), [np.tanh(WEIGHT @ tokens("a").mean(0) + BIAS)])
        old = servable.text
        weights = {"linear.weight": SHORTCUT, "linear.bias": GAIN}
        name = "2_Dense/model.safetensors"
        write_files(host.folder / "m/1", {name: module_files("mean", (*DENSE[:2], weights))[name]})
        until(lambda: servable.text not in (None, old))
        assert_vectors(post(server, "m", "a"), [np.tanh(SHORTCUT @ tokens("a").mean(0) + GAIN)])


def test_a_hub_models_files_are_read_and_one_that_cannot_be_fetched_fails_the_load(
    host, tmp_path, monkeypatch
):
    files = module_files("cls", "Normalize") | {"tokenizer.json": tokenizer_json(WORDS)}
    write_files(tmp_path / "repo", files | {"sentence_bert_config.json": {"max_seq_length": 9}})
    write_model(tmp_path, "repo", text_model(), version="onnx")
    paths = filter(lambda path: path.is_file(), (tmp_path / "repo").rglob("*"))
    config = {"source": "hf://owner/repo/onnx/model.onnx", "text": {"task": "embed"}}
    write_files(host.folder / "m", {"config.yaml": config})
    with local_hub(monkeypatch, tmp_path / "hf") as hub:
        hub.push({str(path.relative_to(tmp_path / "repo")): path.read_bytes() for path in paths})
        hub.broken_paths = {"sentence_bert_config.json"}
        with listening(host, load="on-demand") as server:
            assert "sentence_bert_config.json: can't be downloaded" in post(server, "m", "a").text
            hub.broken_paths = set()
            host.repository.load("m").result()
    forget_hub(monkeypatch)  # and the hub has gone
    with listening(host) as server:
        assert_vectors(post(server, "m", "a"), [unit(tokens("a")[0])])
        assert "the limit is 9 tokens" in post(server, "m", "a " * 8).text


@pytest.mark.parametrize(
    ("export", "weights", "is_its_own"),
    [
        ("onnx/int8", {}, True),
        ("onnx-fp16", {}, True),
        ("export", {"model.safetensors": b""}, True),
        ("another-model", {}, False),
    ],
)
def test_an_export_follows_the_saved_model_that_it_lies_in(
    host, tmp_path, export, weights, is_its_own
):
    files = module_files("cls", "Normalize") | weights
    write_files(tmp_path / "saved", files | {f"{export}/tokenizer.json": tokenizer_json()})
    onnx.save(text_model(), path := tmp_path / "saved" / export / "model.onnx")
    write_files(
        host.folder / "m", {"config.yaml": {"source": str(path), "text": {"task": "embed"}}}
    )
    with listening(host) as server:
        expected = unit(tokens("a")[0]) if is_its_own else embedding("a")
        assert_vectors(post(server, "m", "a"), [expected])


@pytest.mark.parametrize("linked", ["folder", "file", "file in the hub's cache"])
def test_a_link_leads_to_the_saved_model(host, tmp_path, linked):
    files = module_files("cls", "Normalize") | {"onnx/tokenizer.json": tokenizer_json()}
    write_files(tmp_path / "saved", files)
    onnx.save(text_model(), path := tmp_path / "saved/onnx/model.onnx")
    write_files(host.folder / "m", {"config.yaml": {"text": {"task": "embed"}}})
    if linked == "folder":
        (host.folder / "m/1").symlink_to(path.parent)
    else:
        (host.folder / "m/model.onnx").symlink_to(path)
    if "cache" in linked:
        path.symlink_to(path.rename(tmp_path / "blob"))
    with listening(host) as server:
        assert_vectors(post(server, "m", "a"), [unit(tokens("a")[0])])


def test_a_borrowed_tokenizer_brings_its_models_steps_only_when_told_to(host, tmp_path):
    files = module_files("cls", "Normalize") | {"tokenizer.json": tokenizer_json()}
    write_files(tmp_path / "other", files)
    borrowed = {"tokenizer": str(tmp_path / "other")}
    for name, is_used in {"unsaid": None, "used": True, "unused": False, "own": None}.items():
        write_text_model(host.folder, name, **borrowed, use_model_files=is_used)
    write_files(host.folder / "own", module_files("lasttoken", "Normalize"))
    with listening(host, load="on-demand") as server:
        message = post(server, "unsaid", "a").json()["error"]["message"]
        assert ("pooling: first" in message, "use_model_files: true" in message) == (True, True)
        assert_vectors(post(server, "used", "a"), [unit(tokens("a")[0])])
        assert_vectors(post(server, "unused", "a"), [embedding("a")])
        assert_vectors(post(server, "own", "a"), [unit(tokens("a")[-1])])


def test_an_offline_cache_that_lacks_the_files_says_what_to_do(host, tmp_path, monkeypatch):
    """As an earlier release left it, which asked for only the graph and the tokenizer."""
    config = {"source": "hf://owner/repo/onnx/model.onnx"}
    text = {"task": "embed", "pooling": "last", "use_model_files": False}
    write_files(host.folder / "given", {"config.yaml": config | {"text": text}})
    with local_hub(monkeypatch, tmp_path / "hf") as hub:
        graph = text_model().SerializeToString()
        hub.push(
            {"onnx/model.onnx": graph, "tokenizer.json": json.dumps(tokenizer_json()).encode()}
        )
        for name in ("onnx/model.onnx", "tokenizer.json"):
            code = f"import huggingface_hub as hub; hub.hf_hub_download('owner/repo', {name!r})"
            subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    forget_hub(monkeypatch)
    write_files(host.folder / "unknown", {"config.yaml": config | {"text": {"task": "embed"}}})
    with listening(host, load="on-demand") as server:
        assert "`text.use_model_files: false`" in post(server, "unknown", "a").text
        assert_vectors(post(server, "given", "a"), [unit(tokens("a")[-1])])
