"""What clients see of a model with a config.pbtxt, through one real server."""

import ast

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, serving, tensor, write_model
from tests.support.pbtxt_cases import (
    MODELS,
    PAIRS,
)
from tests.support.triton_models import NEGATE, add

ULTRALYTICS = {"names": "{0: 'cat', 1: \"o'brien\"}", "imgsz": "[64, 64]", "stride": "32"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (model, pbtxt) in MODELS.items():
        add(folder, name, model, pbtxt)
    (folder / "image" / "labels.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\nd\r\n\r\nf\r\n")
    view = {"dims": [-1, 4], "reshape": [-1, 2, 2]}
    config = {"max_batch_size": 4, "inputs": {"x": view}, "outputs": {"y": view}}
    write_model(folder, "pairs_in_yaml", PAIRS, config)
    detector = parse_model(NEGATE)
    onnx.helper.set_model_props(detector, ULTRALYTICS | {"task": "detect"})
    write_model(folder, "detector", detector)
    with serving(folder) as server:
        yield server


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def send(server, model, *shape, **fields):
    x = tensor("x", "FP32", list(shape), counting(*shape).ravel().tolist())
    return server.post(model, x, **fields)


def config_of(server, model):
    return server.http.get(f"/v2/models/{model}/config").raise_for_status().json()


@pytest.mark.parametrize(
    ("model", "max_batch_size", "dims", "reshape", "sent"),
    [
        ("empty", 32, [4], None, (40, 4)),
        ("limited", 2, [4], None, (2, 4)),
        ("implied", 32, [4], None, (3, 4)),
        ("unbatched", 0, [-1, 4], None, (40, 4)),
        ("narrow", 2, [3], None, (2, 3)),
        ("wide", 2, [-1], None, (2, 4)),
        ("any_rank", 2, [4], None, (2, 4)),
        ("lengths", 4, [1], {"shape": []}, (3, 1)),
        ("lengths_completed", 32, [1], {"shape": []}, (3, 1)),
        ("pairs", 4, [-1, 4], {"shape": [-1, 2, 2]}, (2, 5, 4)),
        ("pairs_in_yaml", 4, [-1, 4], {"shape": [-1, 2, 2]}, (2, 5, 4)),
        ("hidden", 32, [4], None, (2, 4)),
        ("hidden_total", 4, [4], None, (2, 4)),
    ],
)
def test_config_metadata_and_answers_agree(server, model, max_batch_size, dims, reshape, sent):
    config, metadata = config_of(server, model), server.metadata(model)
    assert config["max_batch_size"] == max_batch_size
    for role in ("input", "output"):
        assert [(each["dims"], each.get("reshape")) for each in config[role]] == [(dims, reshape)]
        assert [each["shape"] for each in metadata[f"{role}s"]] == [
            [-1] * bool(max_batch_size) + dims
        ]
    answers, _ = server.infer(model, {"x": counting(*sent)})
    assert list(answers) == ["y"]
    np.testing.assert_array_equal(answers["y"], -counting(*sent), strict=True)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        ("limited", (3, 4), "batch-size must be <= 2"),
        ("limited", (4,), "got [4], expected [-1, 4]"),
        ("narrow", (1, 4), "got [1, 4], expected [-1, 3]"),
        ("wide", (1, 5), "got [1, 5], expected [-1, 4]"),
        ("image", (1, 2, 3), "got [1, 2, 3], expected [2, 3]"),
        ("lengths", (3,), "got [3], expected [-1, 1]"),
        ("pairs_in_yaml", (5, 1, 4), "batch-size must be <= 4"),
        ("defaults", (1, 4), "input 'b' is missing"),
    ],
)
def test_a_request_outside_the_config_is_refused(server, model, shape, message):
    response = send(server, model, *shape)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_only_a_model_with_a_batch_axis_merges_requests(server):
    for model, merges in [("implied", True), ("lengths", True), ("unbatched", False)]:
        assert server.metadata(model)["batching"]["enabled"] is merges
        assert ("dynamic_batching" in config_of(server, model)) is merges


def test_a_reshape_without_batches_and_its_labels(server):
    answers, _ = server.infer("image", {"x": counting(2, 3)})
    np.testing.assert_array_equal(answers["y"], counting(6), strict=True)
    wanted = [{"name": "y", "parameters": {"classification": 6}}]
    (classes,) = send(server, "image", 2, 3, outputs=wanted).json()["outputs"]
    assert classes["data"][:2] == ["5.000000:5:f", "4.000000:4"]
    assert classes["data"][-1] == "0.000000:0:a"
    config = config_of(server, "image")
    assert config["input"][0]["format"] == "FORMAT_NCHW"
    assert config["output"][0]["label_filename"] == "labels.txt"


@pytest.mark.parametrize("model", ["scalars", "scalars_completed"])
def test_a_scalar_has_one_axis_of_one(server, model):
    answers, _ = server.infer(model, {"x": counting(2, 4), "k": np.float32([3])})
    np.testing.assert_array_equal(answers["y"], 3 * counting(2, 4))
    np.testing.assert_array_equal(answers["z"], np.float32([-3]), strict=True)
    assert config_of(server, model)["input"][1]["dims"] == [1]


def test_an_optional_input_may_be_left_out(server):
    inputs = {"x": np.zeros((1, 4), np.float32), "b": np.float32([10])}
    assert server.infer("defaults", inputs)[0]["y"][0, 0] == 17
    assert server.infer("defaults", inputs | {"a": np.float32([100])})[0]["y"][0, 0] == 115
    listed = {each["name"]: each["optional"] for each in config_of(server, "defaults")["input"]}
    assert listed == {"x": False, "a": True, "b": False}


def test_an_unlisted_output_cannot_be_asked_for(server):
    response = send(server, "hidden", 1, 4, outputs=[{"name": "z"}])
    assert response.status_code == 400
    assert "unexpected inference output" in response.json()["error"]


def test_an_output_that_belies_its_reshape_is_the_servers_fault(server):
    assert send(server, "misdeclared", 2, 2).json()["outputs"][0]["shape"] == [4]
    response = send(server, "misdeclared", 1, 4)
    assert response.status_code == 500
    assert "its config reshapes it from [2, 2]" in response.json()["error"]


def test_config_echoes_the_file_and_says_where_it_really_runs(server):
    config = config_of(server, "tuned")
    assert config["parameters"] == {"owner": {"string_value": "vision"}}
    assert config["optimization"]["cuda"]["graphs"] is True
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    (group,) = config["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_CPU", 2, [])
    dynamic = config["dynamic_batching"]
    assert (dynamic["preferred_batch_size"], dynamic["default_priority_level"]) == ([8], 1)
    assert dynamic["default_queue_policy"]["default_timeout_microseconds"] == 90_000_000
    assert send(server, "tuned", 2, 4).status_code == 200


def test_an_onnx_file_alone_publishes_its_ultralytics_metadata(server):
    text = config_of(server, "detector")["parameters"]["metadata"]["string_value"]
    assert ast.literal_eval(text) == {
        "names": {0: "cat", 1: "o'brien"},
        "imgsz": [64, 64],
        "stride": 32,
        "task": "detect",
    }
    assert config_of(server, "empty")["parameters"] == {}
