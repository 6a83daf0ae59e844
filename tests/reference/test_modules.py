"""Tiny random models, saved by sentence-transformers with each kind of step, against it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.reference_texts import TEXTS

WIDTH = 16
AXES = {0: torch.export.Dim("batch_size"), 1: torch.export.Dim("sequence_length")}
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 66,
    "initializer_range": 0.5,  # so that a wrong position or token shows
}
# For each architecture: whose tokenizer it has, that one's settings, and its own.
BASES = {
    "bert": ("google-bert/bert-base-cased", {}, {}),
    "roberta": ("FacebookAI/roberta-base", {}, {"type_vocab_size": 1}),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {}, {}),
    "qwen3": (
        "openai-community/gpt2",
        {"padding_side": "left", "pad_token": "<|endoftext|>"},
        {"num_key_value_heads": 2, "head_dim": 8},
    ),
}
PROMPTS = {"prompts": {"query": "Find the Passage: ", "document": "Passage: "}}
BY_DEFAULT = PROMPTS | {"default_prompt_name": "query"}
ALL_MODES = modules.Pooling.POOLING_MODES
ACTIVATIONS = ("Tanh", "Identity", "ReLU", "GELU", "Sigmoid", "SiLU")


def pooling(mode="mean", **settings):
    return modules.Pooling(WIDTH, mode, **settings)


def dense(width, activation, **settings):
    return modules.Dense(WIDTH, width, True, getattr(torch.nn, activation)(), **settings)


def layer_norm(width):
    module = modules.LayerNorm(width)
    for each in module.parameters():
        torch.nn.init.normal_(each)
    return module


torch.manual_seed(0)
OLD_POOLING = {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True}
# For each: its architecture, its modules after the Transformer, its settings, and edits to files.
MODELS = {
    **{mode: ("bert", [pooling(mode)], {}, {}) for mode in ALL_MODES},
    **{name: ("bert", [pooling(), dense(8, name)], {}, {}) for name in ACTIVATIONS},
    "normalised": ("bert", [pooling("cls"), modules.Normalize()], {}, {}),
    "layers": (
        "bert",
        [
            *(pooling(), dense(WIDTH, "Tanh", use_residual=True), modules.Dropout()),
            *(dense(8, "GELU", use_residual=True), layer_norm(8), modules.Normalize()),
        ],
        {},
        {},
    ),
    "truncate_dim": ("bert", [pooling(), modules.Normalize()], {"truncate_dim": 5}, {}),
    "prompts": ("bert", [pooling()], BY_DEFAULT, {}),
    "without-prompt": ("bert", [pooling(ALL_MODES, include_prompt=False)], BY_DEFAULT, {}),
    "old-format": (
        "bert",
        [pooling()],
        {},
        {
            "1_Pooling/config.json": OLD_POOLING | {"pooling_mode_max_tokens": True},
            "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        },
    ),
    "tokenizer-config": (
        "bert",
        [pooling()],
        {},
        {
            "tokenizer_config.json": {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": True,
                "strip_accents": False,
                "tokenize_chinese_chars": False,
                "truncation_side": "left",
                "model_max_length": 30,
            }
        },
    ),
    "roberta": ("roberta", [pooling()], {}, {}),
    "prefix-space": (
        "roberta",
        [pooling()],
        {},
        {"tokenizer_config.json": {"add_prefix_space": True, "model_max_length": 64}},
    ),
    "mpnet": ("mpnet", [pooling(), modules.Normalize()], {}, {}),
    "decoder": ("qwen3", [pooling("lasttoken"), modules.Normalize()], BY_DEFAULT, {}),
}
INPUTS = [*TEXTS.values(), "a <pad> in the middle"]


class WithPositions(torch.nn.Module):
    """Leaves the positions to the caller, as some exporters do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, **types}
        return self.model(input_ids, **inputs)[0]


def write_base(folder, name, kind=transformers.AutoModel, output="last_hidden_state", **own):
    source, tokenizer_settings, settings = BASES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, model_max_length=64, **tokenizer_settings
    )
    config = transformers.AutoConfig.for_model(
        name, vocab_size=len(tokenizer), use_cache=False, **SIZES, **settings, **own
    )
    model = kind.from_config(config)
    for each in (tokenizer, model):
        each.save_pretrained(folder)
    names = ["input_ids", "attention_mask", "position_ids", *["token_type_ids"] * (name == "bert")]
    inputs = {each: torch.ones(2, 5, dtype=torch.int64) for each in names}
    torch.onnx.export(
        WithPositions(model).eval(),
        kwargs=inputs,
        f=folder / "model.onnx",
        dynamic_shapes=dict.fromkeys(inputs, AXES),
        output_names=[output],
        external_data=False,
        verbose=False,
    )


def add_graph(folder, base, task):
    (folder / "onnx").mkdir()
    shutil.copy(base / "model.onnx", folder / "onnx")
    config = {"source": "onnx/model.onnx", "text": {"task": task, "truncate": True}}
    (folder / "config.yaml").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    bases, folder = map(tmp_path_factory.mktemp, ("bases", "models"))
    for name in BASES:
        write_base(bases / name, name)
    for name, (base, later, settings, files) in MODELS.items():
        steps = [modules.Transformer(str(bases / base)), *later]
        model = SentenceTransformer(modules=steps, device="cpu", **settings)
        model.save(str(folder / name), create_model_card=False)
        for path, content in files.items():
            (folder / name / path).write_text(json.dumps(content))
        add_graph(folder / name, bases / base, "embed")
    classifier = transformers.AutoModelForSequenceClassification
    for name in ("bert", "roberta"):
        write_base(base := bases / f"{name}-pairs", name, classifier, "logits", num_labels=1)
        model = CrossEncoder(str(base), device="cpu", **BY_DEFAULT)
        model.save(str(folder / base.name), create_model_card=False)
        add_graph(folder / base.name, base, "rerank")
    return folder


@pytest.fixture(scope="module")
def server(serve, folder):
    with serve(folder) as server:
        yield server


def embed(server, name, **fields):
    response = server.http.post("/v1/embeddings", json={"model": name, "input": INPUTS, **fields})
    return np.array([each["embedding"] for each in response.raise_for_status().json()["data"]])


def assert_same(got, expected, note_worst):
    assert got.shape == expected.shape
    lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(expected.astype(np.float64), axis=1)
    note_worst("tiny models: 1 - cosine", 1 - (np.sum(got * expected, axis=1) / lengths).min())
    note_worst("tiny models: difference in a component", np.abs(got - expected).max())
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_the_vectors_of_sentence_transformers(server, folder, note_worst, name):
    reference = SentenceTransformer(str(folder / name), device="cpu")
    assert_same(embed(server, name), reference.encode(INPUTS, batch_size=1), note_worst)


@pytest.mark.parametrize("name", ["prompts", "without-prompt", "decoder"])
def test_so_do_its_other_prompts(server, folder, note_worst, name):
    reference = SentenceTransformer(str(folder / name), device="cpu")
    for fields, expected in [
        ({"prompt_name": "document"}, reference.encode(INPUTS, prompt_name="document")),
        ({"prompt": "Any other"}, reference.encode(INPUTS, prompt="Any other")),
        ({"input_type": "search_document"}, reference.encode_document(INPUTS)),
    ]:
        assert_same(embed(server, name, **fields), expected, note_worst)


@pytest.mark.parametrize("name", ["bert-pairs", "roberta-pairs"])
@pytest.mark.parametrize("query", ["short", "over-256-tokens"])
def test_a_folder_gives_the_scores_of_a_cross_encoder(server, folder, note_worst, name, query):
    body = {"model": name, "query": TEXTS[query], "documents": INPUTS}
    results = server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    got = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    reference = CrossEncoder(str(folder / name), device="cpu")
    expected = reference.predict([(TEXTS[query], each) for each in INPUTS])
    note_worst("tiny rerankers: difference in a score", np.abs(got - expected).max())
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(got, expected, atol=1e-4)
