"""What can't be served as a text model's files say fails that model, and names the cause."""

import codecs
import json
import os
import random

import numpy as np
import pytest

from tests.support.harness import parse_model
from tests.support.text_models import (
    WIDTH,
    WORDS,
    module_files,
    text_model,
    tokenizer_json,
    write_files,
    write_text_model,
)
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.config import as_served
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog
from trtserve.repository.text.files import tokenizer_paths
from trtserve.repository.text.model import open_text
from trtserve.repository.text.settings import with_text_files

SENTENCE, MODULE = "config_sentence_transformers.json", "sentence_bert_config.json"
TOKENIZER = "tokenizer_config.json"
SIZES = {"in_features": WIDTH, "out_features": 2, "bias": False}
WEIGHTS = {"linear.weight": np.ones((2, WIDTH), "f")}
DENSE = ("Dense", SIZES, WEIGHTS)
BERT = {"model_type": "bert", "max_position_embeddings": 40}
ROBERTA = {"model_type": "roberta", "max_position_embeddings": 42, "pad_token_id": 1}
TO_32 = {"profiles": [{"dims": {"N": 1, "L": [1, 8, 32]}}]}


@pytest.fixture
def opened(tmp_path):
    """Reads a model as a load does, without compiling it."""

    def opened(files, model=None, config=None, **text):
        write_text_model(tmp_path, "m", model, config, **text)
        write_files(tmp_path / "m", files)
        (source,) = Catalog([str(tmp_path)], ServerConfig(), None).read_all()
        assert tmp_path / "m/modules.json" in tokenizer_paths(source)
        file = read_onnx_file(source.location)
        return open_text(source, as_served(file, with_text_files(source), ServerConfig()))

    return opened


def casting(inputs, output):
    return parse_model(
        f"g ({inputs}) => ({output}) {{{output.split()[-1]} = Cast<to = 1>(input_ids)}}"
    )


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (module_files("mean", "LSTM"), "modules.json: the module 'LSTM' isn't supported"),
        (module_files("mean", "Pooling"), "the module 'Pooling' isn't supported here"),
        (module_files("mean", package="custom_st"), "'custom_st.Transformer' isn't supported"),
        ({"modules.json": module_files("mean")["modules.json"][:1]}, "has no Pooling after it"),
        ({"modules.json": module_files("mean")["modules.json"]}, "1_Pooling/config.json, and"),
        ({"modules.json": [{"type": "x", "path": "../other"}]}, "a folder inside the model's"),
        ({"modules.json": {}}, "expected a list of 1 to 32 modules"),
        ({"2_Dense/config.json": SIZES}, "no modules.json to say where this Dense module comes"),
        (module_files("median"), "pooling_mode: got 'median', expected one or more of cls"),
        (module_files({"pooling_mode_gem": True}), "pooling_mode_gem: this setting of Pooling"),
        (module_files({"embedding_dimension": 7}), "has 6 values a token, and"),
        (module_files("mean", ("Dense", SIZES, None)), "A pytorch_model.bin isn't read"),
        (module_files("mean", ("Dense", SIZES | {"bias": True}, WEIGHTS)), "has the tensors"),
        (module_files("mean", DENSE, DENSE), "'Dense' takes vectors of 6 values, and gets 2"),
        (
            module_files("mean", ("Dense", SIZES | {"activation_function": "my.Tanh"}, WEIGHTS)),
            "activation_function: got 'my.Tanh'",
        ),
        (
            module_files("mean", ("Normalize", {"module_input_name": "token_embeddings"}, None)),
            "module_input_name: got 'token_embeddings'",
        ),
        (module_files("mean", DENSE) | {"2_Dense/model.safetensors": b"\xff" * 9}, "not a valid"),
        ({SENTENCE: {"model_type": "SparseEncoder"}}, "model_type: got 'SparseEncoder'"),
        ({SENTENCE: {"default_prompt_name": "x"}}, "expected the name of one of its prompts"),
        ({SENTENCE: {"prompts": {"x": "\ud800"}}}, "the prompt 'x' isn't valid Unicode"),
        ({SENTENCE: {"truncate_dim": 0}}, "truncate_dim: got 0, expected at least 1"),
        ({MODULE: {"modality_config": {"message": {}}}}, "message: a chat template"),
        ({MODULE: {"transformer_task": "fill-mask"}}, "transformer_task: got 'fill-mask'"),
        ({MODULE: {"query_length": 8}}, "query_length: this setting"),
        ({MODULE: {"processing_kwargs": {"text": {"stride": 1}}}}, "text.stride: this setting"),
        ({MODULE: {"max_seq_length": "8"}}, "max_seq_length: got '8', expected a number"),
        ({MODULE: b"{"}, "sentence_bert_config.json: is not valid JSON"),
        ({MODULE: b""}, "sentence_bert_config.json: is not valid JSON"),
        ({TOKENIZER: []}, "tokenizer_config.json: got [], expected an object"),
        ({TOKENIZER: b"[" * 100_000}, "tokenizer_config.json: is not valid JSON"),
        ({TOKENIZER: b" " * (17 << 20)}, "expected at most 16"),
        ({TOKENIZER: {"truncation_side": "both"}}, "expected left or right"),
        ({"config.json/inside": {}}, "config.json: is not a regular file"),
        (
            {TOKENIZER: {"add_eos_token": True}, "tokenizer.json": tokenizer_json(after=())},
            "add_eos_token is true, and",
        ),
        (
            {"tokenizer.json": tokenizer_json(["<s>", "<pad>", *WORDS[2:], "[UNK]"])},
            "'position_ids', and a tokenizer like RoBERTa's",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_step_that_cannot_be_applied_or_a_broken_file_is_named(opened, files, words):
    with pytest.raises(ConfigError) as caught:
        opened(files)
    assert words in str(caught.value)


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("gone")])
def test_a_file_that_cannot_be_read_is_not_taken_for_absent(opened, tmp_path, make):
    (tmp_path / "m").mkdir()
    make(tmp_path / "m/modules.json")
    with pytest.raises(ConfigError, match=r"modules\.json: (is not a regular|can't be read)"):
        opened({})


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "/////w=="}},  # it aborts
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="}},  # it panics
        {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["u", 0], ["a" * 300_000, -1]]}},
        {"model": {"type": "WordLevel", "unk_token": "u", "vocab": {"u": 4, "a": 4_000_000_000}}},
    ],
)
def test_a_tokenizer_that_would_crash_the_process_fails_only_its_model(opened, change):
    with pytest.raises(ConfigError, match=r"tokenizer\.json: is not a valid tokenizer\.json"):
        opened({"tokenizer.json": tokenizer_json() | change})


def test_any_value_in_any_file_is_taken_or_refused_with_a_message(opened):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    sound = module_files({"pooling_mode": ["mean"], "include_prompt": True}, DENSE) | {
        SENTENCE: {"prompts": {"q": "a "}, "default_prompt_name": "q", "truncate_dim": 1},
        MODULE: {"max_seq_length": 9, "processing_kwargs": {"text": {"max_length": 9}}},
        TOKENIZER: {"model_max_length": 9, "pad_token": {"content": "a"}, "padding_side": "left"},
        "config.json": ROBERTA | {"vocab_size": 16, "architectures": ["X"]},
    }
    weights = {name: sound.pop(name) for name in ["2_Dense/model.safetensors"]}
    odd = [
        None,
        True,
        -1,
        0,
        0.5,
        10**40,
        float("nan"),
        "",
        "\0",
        "\ud800",
        "x" * 300,
        [],
        [[]],
        {},
    ]
    generator, messages = random.Random(0), []
    for _ in range(250):
        files = json.loads(json.dumps(sound))
        holder, key = generator.choice(list(places(files)))
        holder[key] = generator.choice(odd)
        try:
            opened(files | weights)
        except ConfigError as error:
            messages.append(str(error).encode())
    assert 100 < len(messages) < 240
    assert all(b".json" in each or b".safetensors" in each for each in messages)


@pytest.mark.parametrize(
    ("files", "max_length", "origin"),
    [
        ({"config.json": BERT}, 40, "config.json"),
        ({"config.json": ROBERTA, TOKENIZER: {"model_max_length": 1e30}}, 40, "config.json"),
        ({"config.json": BERT, MODULE: {"max_seq_length": 99}}, 40, "config.json"),
        (
            {"config.json": BERT | {"model_type": "rotary"}, MODULE: {"max_seq_length": 99}},
            99,
            MODULE,
        ),
        ({MODULE: {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 9}}}, 9, MODULE),
        ({TOKENIZER: codecs.BOM_UTF8 + b'{"model_max_length": 9}'}, 9, TOKENIZER),
        ({TOKENIZER: '{"model_max_length": 9}'.encode("utf-16")}, 9, TOKENIZER),
    ],
)
def test_the_limit_is_the_librarys_and_says_where_it_is_from(opened, files, max_length, origin):
    model = opened(files)
    assert model.max_length == max_length
    assert model.facts["max_length"].origin.endswith(f"/m/{origin}")


def test_a_limit_past_the_models_positions_is_refused(opened):
    with pytest.raises(ConfigError, match="max_length: got 41, and the model has positions for 40"):
        opened({"config.json": ROBERTA}, max_length=41)


@pytest.mark.parametrize(
    ("files", "text"), [({}, {"max_length": 64}), ({MODULE: {"max_seq_length": 64}}, {})]
)
def test_text_is_never_cut_sooner_than_its_limit_for_want_of_a_profile(opened, files, text):
    with pytest.raises(ConfigError, match=r"to be cut at 64 tokens.* profiles end at 32"):
        opened(files, config=TO_32, truncate=True, **text)
    model = opened(files, config=TO_32, **text)
    assert (model.own_max_length, model.max_length) == (64, 32)


def test_padding_without_a_mask_is_refused(opened):
    with pytest.raises(
        ConfigError, match=r"2 tokens would be padded to 6.* no input 'attention_mask'"
    ):
        opened({}, casting("int64[N,6] input_ids", "float[N,6] y"))
    free = casting("int64[N,L] input_ids", "float[N,L] y")
    gaps = {"profiles": [{"dims": {"N": 1, "L": x}} for x in ([1, 4, 8], [12, 12, 16])]}
    with pytest.raises(ConfigError, match="9 tokens would be padded to 12"):
        opened({}, free, gaps)
    assert opened({}, free, gaps, max_length=8).max_length == 8


def test_a_model_that_pools_itself_is_not_padded_on_the_wrong_side(opened):
    left = {TOKENIZER: {"padding_side": "left"}}
    with pytest.raises(ConfigError, match="has a `padding_side` of left"):
        opened(left, text_model(1, length=8), task="rerank")
    assert opened(left, text_model(length=8)).max_length == 8


@pytest.mark.parametrize(
    ("files", "output", "words"),
    [
        (module_files("mean"), "pooler_output", "is not pooled as"),
        (module_files("mean", DENSE), "y", "'Dense' may or may not be in the graph"),
        (
            module_files({"include_prompt": False}) | {SENTENCE: {"prompts": {"q": "a"}}},
            "y",
            "a prompt can't be left out",
        ),
    ],
)
def test_steps_that_need_the_tokens_are_refused_without_them(opened, files, output, words):
    with pytest.raises(ConfigError, match=words):
        opened(files, casting("int64[N,L] input_ids", f"float[N,L] {output}"))


def test_a_cross_encoders_own_activation_and_token_types_are_read(opened):
    def reranker(files):
        return opened(files, text_model(1), task="rerank")

    old_key, identity = "sbert_ce_default_activation_function", "torch.nn.modules.linear.Identity"
    assert reranker({"config.json": {old_key: identity}}).uses_token_types
    assert not reranker({"config.json": {"type_vocab_size": 1}}).uses_token_types
    with pytest.raises(ConfigError, match=r"config\.json: the activation 'Tanh' isn't supported"):
        reranker({"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}})
    untyped = casting("int64[N,L] input_ids", "float[N,L] y")
    with pytest.raises(ConfigError, match="doesn't require an input 'token_type_ids'"):
        opened({"config.json": {"type_vocab_size": 2}}, untyped, task="rerank")
    with pytest.raises(ConfigError, match="'Pooling' isn't supported for `rerank`"):
        reranker(module_files("mean"))


def test_a_default_prompt_must_be_one_of_the_prompts(opened):
    with pytest.raises(ConfigError, match=r"text\.default_prompt: .*Did you mean 'query'"):
        opened({}, prompts={"query": "a "}, default_prompt="qeury")
