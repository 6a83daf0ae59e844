"""What is worked out of a pretrained model's files, and which are refused."""

import importlib.util
import json
import os
import time

import pytest

from tests.support import pretrained
from tests.support.harness import run_command
from tests.support.pretrained import embedder, picture_classifier, text_files, with_weights, without
from tests.support.text_models import module_files, write_files
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.catalog import Catalog

GRAPH = "onnx/model.onnx"
SCORER = "BertForSequenceClassification"
TIMM = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {"crop_pct": 0.9}}
CROSS_ENCODER = {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}}
CROSS_ENCODER |= {"modules.json": module_files("mean")["modules.json"][:1]}


@pytest.fixture
def read(tmp_path):
    def read(files, config=None):
        write_files(tmp_path / "m", files | ({"config.yaml": config} if config else {}))
        (source,) = Catalog([str(tmp_path / "m")], ServerConfig(), None).read_all()
        return source

    return read


@pytest.mark.parametrize(
    ("files", "task"),
    [
        (embedder(), "embed"),
        (text_files("BertModel"), "embed"),
        (text_files("MPNetForMaskedLM") | module_files("mean"), "embed"),
        (text_files("Qwen3ForCausalLM") | module_files("lasttoken"), "embed"),
        (pretrained.reranker(), "rerank"),
        (text_files(SCORER, num_labels=1), "rerank"),
        (text_files(SCORER, id2label={"0": "relevance"}) | CROSS_ENCODER, "rerank"),
        (pretrained.text_classifier() | CROSS_ENCODER, "classify"),
        (pretrained.text_classifier(["toxic"]), "classify"),
        (text_files(SCORER), "classify"),
        (picture_classifier(), "classify pictures"),
        ({"config.json": TIMM, "model.safetensors": b""}, "classify pictures"),
    ],
)
def test_the_task_comes_from_the_files(read, files, task):
    source = read(files)
    assert (source.name, source.pretrained.task) == ("m", task)
    assert source.config.learns_profiles


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (text_files("GPT2LMHeadModel"), "is a GPT2LMHeadModel, for text generation.*name its file"),
        (with_weights(text_files("BertForMaskedLM")), "masked words.*`text: {task: embed}`"),
        (text_files("BertForTokenClassification"), "labelling each token"),
        (text_files("T5Model", is_encoder_decoder=True), "is a T5Model. The tasks that are served"),
        (picture_classifier(architectures=["CLIPModel"]), "is a CLIPModel"),
        (picture_classifier(architectures=None), "doesn't say what it is for"),
        ({"config.json": TIMM | {"num_classes": 0}, "model.safetensors": b""}, "no classes"),
        (embedder() | {"model_head.pkl": b""}, "SetFit"),
        (embedder() | {"config_sentence_transformers.json": {"model_type": "Sparse"}}, "a Sparse"),
        (without(embedder(), "config.json"), "has no config.json"),
        (without(embedder(), GRAPH), "has no weights"),
        (without(embedder(), "tokenizer.json"), "no tokenizer.json, and no vocabulary"),
        (with_weights(embedder(), "pytorch_model.bin"), "only in pytorch_model.bin.*can run code"),
        (with_weights(embedder(), "onnx/model_int8.onnx"), "full precision: onnx/model_int8.onnx"),
        (with_weights(text_files("BertModel", auto_map={"AutoModel": "a.B"})), "trust_remote_code"),
        (
            with_weights(embedder()) | {"tokenizer_config.json": {"auto_map": ["a.B"]}},
            "tokenizer_config.json: auto_map",
        ),
        (with_weights(text_files("BertModel", quantization_config={"a": 1})), "quantised"),
        (
            with_weights(embedder()) | {"sentence_bert_config.json": {"config_args": {"a": 1}}},
            "config_args.a: can't be followed",
        ),
        (embedder() | {"modules.json": [{"path": "", "type": "my.Own"}]}, "code is never run"),
        (text_files(SCORER, id2label={"1": "a", "2": "b"}), "id2label.*counted from 0"),
        (embedder() | {"config.json": b"{"}, "config.json: is not valid JSON"),
    ],
)
def test_a_refusal_gives_its_reason(read, files, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        read(files)
    assert refusal.value.is_of_pretrained


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["onnx/model_O4.onnx", GRAPH, "onnx/model_qint8_arm64.onnx", "model.safetensors"], GRAPH),
        (["onnx/bert.onnx", "onnx/bert_fp16.onnx", "onnx/bert-q4.onnx"], "onnx/bert.onnx"),
        (["onnx/model_quantized.onnx", "model.safetensors"], None),
        (["onnx/part.onnx", "model.safetensors"], None),
    ],
)
def test_the_graph_in_full_precision_is_taken_or_else_exported(read, tmp_path, names, chosen):
    source = read(without(embedder(), GRAPH) | dict.fromkeys(names, b""))
    assert (source.location, source.is_exported) == (tmp_path / "m" / (chosen or ""), not chosen)


def test_an_export_is_given_only_settings_safetensors_and_the_vocabulary(read):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    taken = ["config.json", "model.safetensors.index.json", *shards, "vocab.txt"]
    others = ["modeling.py", "pytorch_model.bin", "adapter_config.json", "training_args.bin"]
    files = dict.fromkeys([*taken, *others], b"") | without(embedder(), GRAPH, "tokenizer.json")
    assert read(files).pretrained.export_files == (*taken, "tokenizer_config.json")


def test_a_graph_of_its_own_needs_none_of_the_repositorys_code(read):
    assert read(text_files("NomicBertModel", auto_map={"AutoModel": "a.B"})).config.task == "embed"


def test_a_config_overrides_what_was_worked_out(read):
    files = text_files("BertForMaskedLM") | {"model.safetensors": b""}
    config = {"text": {"task": "embed", "truncate": False}, "profiles": [{"name": "mine"}]}
    source = read(files, config)
    assert source.pretrained.task_origin == "the config"
    assert (source.config.text.truncate, source.config.profile_names) == (False, ["mine"])
    assert source.is_exported, "its own graph gives the logits of words"


def test_another_models_text_section_needs_its_task(read):
    with pytest.raises(ConfigError, match=r"config.yaml:1: text: needs a `task`"):
        read({"model.onnx": b""}, {"text": {"pooling": "cls"}})


def at_the_top(files):
    return without(files, GRAPH) | {"model.onnx": files[GRAPH]}


@pytest.mark.parametrize(
    ("files", "config", "task"),
    [
        (embedder(), None, "embed"),
        (embedder(), {"profiles": [{"name": "tuned"}]}, "embed"),
        (picture_classifier(), None, "classify"),
        (embedder(), {"outputs": {"hidden": {}}}, None),
        (embedder(), {"source": "model.onnx"}, None),
        (text_files("GPT2LMHeadModel"), None, None),
        (without(embedder(), "tokenizer.json") | {"vocab.txt": b""}, None, None),
        (embedder() | module_files("mean", "LSTM"), None, None),
        (embedder() | {GRAPH: picture_classifier()[GRAPH]}, None, None),
        (picture_classifier() | {"preprocessor_config.json": {"auto_map": ["a"]}}, None, None),
        (picture_classifier() | {GRAPH: embedder()[GRAPH]}, None, None),
        (pretrained.reranker() | {GRAPH: embedder()[GRAPH]}, None, None),
        (embedder() | {"tokenizer.json": b"{}"}, None, None),
        (text_files("BertModel") | {"README.md": b"---\nbase_model: a/b\n---"}, None, None),
    ],
)
def test_a_folder_with_its_own_model_file_serves_tensors_if_it_can_do_no_more(
    read, tmp_path, files, config, task
):
    source = read(at_the_top(files), config)
    assert (source.location, source.config.task) == (tmp_path / "m/model.onnx", task)


def test_such_a_folder_takes_the_shapes_that_its_graph_does(tmp_path):
    write_files(tmp_path, at_the_top(picture_classifier()))
    (report,) = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]
    assert (report["inputs"][0]["shape"], "classes" in report) == ([-1] * 4, True)


def test_weights_that_were_saved_over_a_download_beat_its_graph(read, tmp_path):
    assert not read(embedder() | {"model.safetensors": b""}).is_exported
    os.utime(tmp_path / "m" / GRAPH, (0, time.time() - 3600))
    assert read({}).is_exported


def test_a_script_in_a_download_is_no_python_model(read):
    source = read(embedder() | {"1/model.py": b"class TritonPythonModel: pass"})
    assert (source.config.backend, source.config.task) == (None, "embed")


def test_a_training_runs_checkpoints_are_no_models_but_a_repositorys_folders_are(tmp_path):
    for folder in ("run", "run/checkpoint-500", "models/a", "models/b"):
        write_files(tmp_path / folder, with_weights(embedder()))
    catalog = Catalog([str(tmp_path / "run"), str(tmp_path / "models")], ServerConfig(), None)
    assert [each.name for each in catalog.read_all()] == ["run", "a", "b"]


def test_check_says_what_came_from_which_file(tmp_path):
    write_files(tmp_path / "text", pretrained.text_classifier(problem_type="regression"))
    write_files(
        tmp_path / "pictures", picture_classifier() | {"config.yaml": b"images: {x: {std: 2}}"}
    )
    pictures, text = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]

    def facts(report, section):
        own = report[section]["facts"].items()
        return {key: (x["value"], x["origin"].removeprefix(f"{tmp_path}/")) for key, x in own}

    assert facts(text, "model")["graph"] == ("its own", "text/onnx/model.onnx")
    assert facts(text, "text") == {"max_length": ("12", "text/tokenizer_config.json")}
    assert facts(text, "classes") == {
        "labels": ("3 names", "text/config.json: id2label"),
        "activation": ("none", "text/config.json: problem_type"),
    }
    assert facts(pictures, "model")["task"] == (
        "classify pictures",
        "pictures/config.json: architectures",
    )
    steps = facts(pictures, "images.pixel_values")
    assert steps["mean"] == ("0.4, 0.5, 0.6", "pictures/preprocessor_config.json: image_mean")
    assert steps["std"] == ("2", "the config")


@pytest.mark.skipif(importlib.util.find_spec("transformers") is not None, reason="it is installed")
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (with_weights(embedder()), "so it must be exported"),
        (without(embedder(), "tokenizer.json") | {"vocab.txt": b""}, "made of its vocabulary"),
    ],
)
def test_without_the_extra_it_gives_the_line_to_run(tmp_path, files, cause):
    write_files(tmp_path, files)
    result = run_command("build", tmp_path, "--device", "cpu")
    assert result.returncode == 2
    assert cause in result.stderr
    assert "run `pip install '.[export]'`" in result.stderr
