"""/v1/classify, for text and pictures."""

import numpy as np
import pytest

from tests.support import pictures, pretrained, text_models
from tests.support.harness import run_command, serving, tensor, write_model
from tests.support.pretrained import (
    COLOURS,
    LABELS,
    data_url,
    picture_classifier,
    picture_graph,
    picture_logits,
    sigmoid,
    softmax,
    text_classifier,
    text_logits,
)
from tests.support.text_models import text_model, write_files, write_text_model

TEXTS = ["a b", "", "c d e f g", "l"]
SHADES = [(200, 40, 10), (0, 255, 30), (10, 10, 250)]
URLS = [data_url(pictures.plain(each, (30, 20))) for each in SHADES]
PLAIN = {"size": 8, "mean": pretrained.MEAN, "std": pretrained.STD}
SIGMOID = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}
PRETRAINED = {
    "weather": text_classifier(),
    "several": text_classifier(problem_type="multi_label_classification"),
    "stars": text_classifier(problem_type="regression"),
    "toxic": text_classifier(["toxic"]),
    "encoder": text_classifier(**SIGMOID),
    "overridden": text_classifier()
    | {"config.yaml": b"text: {labels: [no, 1.50, yes], activation: sigmoid}"},
    "colours": picture_classifier(),
    "other-input": picture_classifier("x"),
    "finished": picture_classifier("pixel_values", "Softmax"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, files in PRETRAINED.items():
        write_files(folder / name, files)
    write_text_model(folder, "listed", text_model(3), task="classify", labels="labels.txt")
    (folder / "listed/labels.txt").write_bytes("\ufeffcold\r\nmild\r\nhot\r\n\r\n".encode())
    write_text_model(folder, "numbered", text_model(3, rows=4), task="classify")
    write_text_model(folder, "embedder")
    images = {"x": PLAIN | {"task": "classify", "labels": COLOURS}}
    profiles = [{"dims": {"N": [1, 1, 2], "C": 3, "H": 8, "W": 8}}]
    write_model(folder, "two-rows", picture_graph("x"), {"images": images, "profiles": profiles})
    write_model(folder, "no-task", pictures.echo(), {"images": {"x": {}}})
    with serving(folder, "--load", "on-demand") as server:
        yield server


def post(server, name, given, **fields):
    return server.http.post("/v1/classify", json={"model": name, "input": given, **fields})


def assert_answers(answer, logits, activation, labels):
    data = answer.raise_for_status().json()["data"]
    assert [each["index"] for each in data] == list(range(len(logits)))
    assert [each["label"] for each in data] == [labels[each.argmax()] for each in logits]
    expected = list(map(activation, logits))
    np.testing.assert_allclose([each["probs"] for each in data], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "activation", "labels"),
    [
        ("weather", softmax, LABELS),
        ("several", sigmoid, LABELS),
        ("stars", np.array, LABELS),
        ("toxic", sigmoid, ["toxic"]),
        ("encoder", sigmoid, LABELS),
        ("overridden", sigmoid, ["no", "1.50", "yes"]),
        ("listed", softmax, LABELS),
        ("numbered", softmax, ["LABEL_0", "LABEL_1", "LABEL_2"]),
    ],
)
def test_texts_get_the_models_own_activation_and_labels(server, name, activation, labels):
    logits = [text_logits(each, len(labels)) for each in TEXTS]
    assert_answers(post(server, name, TEXTS), logits, activation, labels)


def test_text_is_padded_with_the_id_by_which_a_decoder_finds_its_end(tmp_path):
    graph = """g (int64[N,6] input_ids, int64[N,6] attention_mask) => (float[N,6] logits) {
        logits = Cast<to = 1>(input_ids)}"""
    write_model(tmp_path, "m", graph, {"text": {"task": "classify", "activation": "none"}})
    files = {"config.json": {"pad_token_id": 9}, "tokenizer.json": text_models.tokenizer_json()}
    write_files(tmp_path / "m", files)
    with serving(tmp_path) as server:
        assert post(server, "m", "a").json()["data"][0]["probs"] == [2, 4, 3, 9, 9, 9]


def test_a_load_call_takes_a_folders_own_config_back(server):
    given = {"parameters": {"config": server.http.get("/v2/models/toxic/config").text}}
    server.http.post("/v2/repository/models/toxic/load", json=given).raise_for_status()
    assert post(server, "toxic", "a").json()["data"][0]["label"] == "toxic"


def test_the_answer_has_vllms_form(server):
    answer = post(server, "weather", "a b").json()
    assert answer["id"].startswith("classify-")
    assert (answer["object"], answer["model"]) == ("list", "weather")
    assert (answer["usage"]["prompt_tokens"], answer["data"][0]["num_classes"]) == (4, 3)


def test_a_pretrained_model_cuts_a_long_text_unless_the_call_says_otherwise(server):
    text = "a b c d e f g h i j"
    assert_answers(post(server, "weather", f"{text} k l"), [text_logits(text)], softmax, LABELS)
    assert post(server, "weather", f"{text} k", truncate=False).status_code == 400


@pytest.mark.parametrize("name", ["colours", "other-input", "finished", "two-rows"])
def test_pictures_get_the_models_own_preprocessing_and_one_softmax(server, name):
    logits = list(map(picture_logits, SHADES))
    assert_answers(post(server, name, URLS), logits, softmax, COLOURS)
    assert_answers(post(server, name, URLS[1]), logits[1:2], softmax, COLOURS)


def test_a_picture_that_is_longer_than_any_text_is_read_whole(server):
    picture = pictures.noise(800, 800)
    url = data_url(pictures.encoded(picture))
    assert len(url) > 2 << 20
    logits = picture_logits(np.mean(picture.resize((8, 8), 2), axis=(0, 1)))
    assert_answers(post(server, "colours", [url]), [logits], softmax, COLOURS)


def test_a_call_can_ask_for_logits(server):
    for name, given, logits, labels in [
        ("weather", "a", text_logits("a"), LABELS),
        ("colours", URLS[0], picture_logits(SHADES[0]), COLOURS),
    ]:
        assert_answers(post(server, name, given, use_activation=False), [logits], np.array, labels)


@pytest.mark.parametrize(
    ("name", "given", "fields", "message"),
    [
        ("colours", "a cat", {}, "input[0]: got 'a cat', expected a picture as a data: URL"),
        ("colours", [URLS[0], "http://127.0.0.1:1/a.png"], {}, "No other URL is ever fetched"),
        ("colours", [1, 2], {}, "expected a picture"),
        ("colours", "data:é", {}, "expected a picture"),
        ("colours", [URLS[0], data_url(b"GIF89a and so on")], {}, "image 1 is not a JPEG, PNG"),
        ("colours", URLS[0][:-40], {}, "image 0 is"),
        ("colours", URLS, {"prompt": "a"}, "no prompt"),
        ("colours", [], {}, "expected at least one text or picture"),
        ("weather", [["a", "b"]], {}, "a pair of texts isn't supported"),
        ("weather", "a", {"candidate_labels": ["a"]}, "isn't supported"),
        ("weather", "a", {"dimensions": 2}, "isn't supported"),
        ("embedder", "a", {}, "its task is embed. Call /v1/embeddings"),
        ("no-task", URLS, {}, "needs `task: classify` under `images.x`"),
    ],
)
def test_a_wrong_call_is_told_why(server, name, given, fields, message):
    answer = post(server, name, given, **fields)
    assert answer.status_code == 400
    assert message in answer.json()["error"]["message"]


@pytest.mark.parametrize("name", ["weather", "colours"])
def test_the_other_routes_point_here(server, name):
    answer = server.http.post("/v1/embeddings", json={"model": name, "input": "a"})
    assert "Call /v1/classify" in answer.json()["error"]["message"]


def test_classifiers_are_listed_and_their_metadata_has_the_labels(server):
    tasks = {each["id"]: each["task"] for each in server.http.get("/v1/models").json()["data"]}
    assert (tasks["weather"], tasks["colours"], "no-task" in tasks) == (
        "classify",
        "classify",
        False,
    )
    assert server.metadata("several")["classes"] == {"labels": LABELS, "activation": "sigmoid"}


def test_tritons_classification_has_the_labels_too(server):
    best = [{"name": "logits", "parameters": {"classification": 1}}]
    answer = server.post("colours", tensor("pixel_values", "BYTES", [1], URLS[2:]), outputs=best)
    assert answer.json()["outputs"][0]["data"][0].endswith(":2:blue")


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        (text_model(3), {"labels": ["a", "b"]}, "there are 2 labels, and 'logits' has 3 classes"),
        (text_model(3), {"labels": "absent.txt"}, "absent.txt"),
        (text_model(3), {"labels": {"a": 1}}, "expected a list of names, or a file"),
        (text_model(), {}, "`classify` needs one score a class"),
        (text_model(), {"task": "embed", "labels": ["a"]}, "needs `task: classify`"),
    ],
)
def test_a_config_that_cant_be_right_is_refused(tmp_path, model, text, message):
    text_models.write_text_model(tmp_path, "m", model, **{"task": "classify"} | text)
    result = run_command("check", tmp_path)
    assert result.returncode == 1
    assert message in result.stdout
