"""Loading a model with a config.pbtxt: devices, plans, warm-ups and samples. GPUs are doubles."""

import ast
import json
import logging
import shutil

import numpy as np
import pytest

from tests.support.harness import tensor
from tests.support.pbtxt_cases import MODELS, PAIRS
from tests.support.triton_models import (
    NEGATE,
    SEQUENCES,
    accelerator,
    add,
    config_of,
    declare,
    parameter,
    warmup,
)
from trtserve.backends.ultralytics import as_literal
from trtserve.compiler.samples import read_samples
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.profiler import profile_run

ON_CPU = pytest.mark.parametrize("device", ["cpu"])
BATCHED = "max_batch_size: 8\n" + declare("input", "x", [4])
LOOK_UP = "g (int64[N, 1] x) => (float[N, 1] y) <float[2] t = {5, 6}> {y = Gather(t, x)}"
WEIGHTED = "g (float[N, 4] x) => (float[N, 4] y) <float[4] w = {1, 2, 3, 4}> {y = Mul(x, w)}"


@pytest.fixture
def device():
    return "double"


def ones(*shape):
    return np.ones(shape, np.float32)


def places(host, name):
    return [device.info.id for device in host.repository.servables[name].copies]


@pytest.fixture
def plan(host, tmp_path):
    """The bytes of a plan with two profiles, which overlap. Its model "m" has no file yet."""
    profiles = [{"dims": {"N": [1, 1, 8]}}, {"dims": {"N": [1, 4, 4]}}]
    host.add("source", NEGATE, profiles=profiles)
    host.plans(cache_dir=tmp_path / "cache")
    shutil.rmtree(host.folder / "source")
    (host.folder / "m" / "1").mkdir(parents=True)
    return next((tmp_path / "cache").rglob("model.plan")).read_bytes()


def test_instance_groups_place_models(host, gpu):
    gpu.device_count = 2
    groups = {
        "everywhere": "",
        "second": "instance_group {kind: KIND_GPU count: 3 gpus: 1}",
        "beside": "instance_group {kind: KIND_CPU}",
    }
    for name, group in groups.items():
        add(host.folder, name, NEGATE, BATCHED + group)
    host.start(device={"enable_multi_gpu": True})
    assert [places(host, name) for name in groups] == [["cuda:0", "cuda:1"], ["cuda:1"], ["cpu"]]
    (group,) = config_of(host, "second")["instance_group"]
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_GPU", 3, [1])
    assert config_of(host, "beside")["backend"] == "onnxruntime"
    for name in groups:
        np.testing.assert_array_equal(host.infer(name, x=ones(2, 4)).outputs["y"], -ones(2, 4))

    with pytest.raises(UnsupportedModelError, match=r"instance_group.gpus: got \[1\].*only cuda:0"):
        host.start()


def test_count_and_strategy_decide_the_contexts(host, gpu):
    static = parameter("execution_context_allocation_strategy", "STATIC")
    add(host.folder, "m", NEGATE, BATCHED + static + "instance_group {count: 3}")
    host.start(streams=4)
    assert gpu.live_contexts == 3
    assert host.infer("m", x=ones(1, 4)).profile.strategy == "static"


def test_cuda_graphs_are_replayed(host, gpu):
    add(host.folder, "m", NEGATE, BATCHED + "optimization {cuda {graphs: true}}")
    host.start(streams=1)
    for _ in range(5):
        host.infer("m", x=ones(2, 4))
    assert gpu.graph_launches > 0


@pytest.mark.parametrize(("device", "expected"), [("cpu", "native"), ("double", "fp16")])
def test_the_accelerators_precision_is_for_a_gpu(host, expected):
    add(host.folder, "m", WEIGHTED, BATCHED + accelerator("FP16"))
    add(host.folder, "own", NEGATE, BATCHED + accelerator("FP16"), {"precision": "native"})
    servables = host.start().repository.servables
    precisions = [servables[name].artifact("1").compiled.precision for name in ("m", "own")]
    assert precisions == [expected, "native"]


def test_int8_says_that_it_needs_samples(host):
    add(host.folder, "m", WEIGHTED, BATCHED + accelerator("INT8"))
    with pytest.raises(ConfigError, match=r"config.pbtxt: precision_mode: int8 .*`samples`"):
        host.start()


def test_a_reshaped_model_on_a_gpu_takes_its_ranges_from_the_yaml(host):
    add(host.folder, "m", *MODELS["pairs"], {"profiles": [{"dims": {"L": [1, 2, 5]}}]})
    model = host.start().model("m")
    assert model.profiles[0].describe("x") == "[1..4, 1..5, 2, 2]"
    outputs = model.view.outputs_for_client(host.infer("m", x=ones(4, 5, 4)).outputs, ())
    np.testing.assert_array_equal(outputs["y"], -ones(4, 5, 4), strict=True)


def test_a_plan_by_any_name_has_its_metadata_and_runs_on_the_listed_profile(host, plan):
    prefix = json.dumps({"names": {0: "é"}, "imgsz": [64, 64], "args": "exit()"}).encode()
    content = len(prefix).to_bytes(4, "little") + prefix + plan
    (host.folder / "m" / "1" / "model.trt").write_bytes(content)
    path = host.folder / "m" / "config.pbtxt"
    lead = 'platform: "tensorrt_plan" default_model_filename: "model.trt"\n'
    path.write_text(lead + 'instance_group {profile: "1"}')
    host.start()
    assert [host.infer("m", x=ones(rows, 4)).profile.name for rows in (1, 8)] == ["1", "0"]
    config = config_of(host, "m")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [4])
    assert config["default_model_filename"] == "model.trt"
    text = config["parameters"]["metadata"]["string_value"]
    assert ast.literal_eval(text) == {"names": {0: "é"}, "imgsz": [64, 64]}

    path.write_text(lead + 'instance_group {profile: "2"}')
    with pytest.raises(ConfigError, match=r"instance_group.profile: the plan has no profile 2"):
        host.start()


@pytest.mark.parametrize(
    "text",
    ["exit()", "'exit()'", "[1e999]", "{1, 2}", "b'x'", "[" * 500, "{[]: 1}", "1\0", "9" * 5000],
    ids=lambda text: ascii(text[:10]),
)
def test_metadata_passes_on_nothing_that_a_client_would_evaluate(text):
    literal = as_literal({"names": "['a']", "imgsz": text, "description": text})
    assert ast.literal_eval(literal) == {"names": ["a"], "description": text}


@ON_CPU
def test_warmups_run_as_they_are_written(host, monkeypatch):
    runs, run_warmup = [], profile_run.run_warmup

    def watched(name, recipe, trials):
        run = trials.run
        trials.run = lambda profile, inputs: runs.append(inputs["x"]) or run(profile, inputs)
        run_warmup(name, recipe, trials)

    monkeypatch.setattr("trtserve.repository.loader.run_warmup", watched)
    pbtxt = MODELS["pairs"][1] + warmup([3, 4], batch_size=2, count=2)
    pbtxt += warmup([1, 4], "random_data: true") + warmup([1, 4], 'input_data_file: "row"', 3)
    add(host.folder, "m", PAIRS, pbtxt)
    (host.folder / "m" / "warmup").mkdir()
    np.float32([1, 2, 3, 4]).tofile(host.folder / "m" / "warmup" / "row")
    host.start()
    zero, again, random, from_file = runs
    assert zero.shape == again.shape == (2, 3, 2, 2)
    assert not zero.any()
    assert len(set(random.ravel())) == 4
    assert from_file.tolist() == [[[[1, 2], [3, 4]]]] * 3


@ON_CPU
@pytest.mark.parametrize(
    ("content", "message"),
    [(np.int64(7).tobytes(), "out of data bounds"), (b"abc", "input 'x'")],
    ids=["refused", "short"],
)
def test_a_warmup_that_fails_fails_the_load(host, content, message):
    add(host.folder, "m", LOOK_UP, warmup([1], 'input_data_file: "row"', datatype="INT64"))
    (host.folder / "m" / "warmup").mkdir()
    (host.folder / "m" / "warmup" / "row").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"model_warmup\[0\]: 'first' fails: .*{message}"):
        host.start()


@ON_CPU
def test_a_warmup_in_yaml_alone(host):
    host.add("m", SEQUENCES, warmup=[{"batch_size": 2, "inputs": {"x": {"dims": [3]}}}])
    assert host.start().infer("m", x=ones(1, 2)).outputs["y"].shape == (1, 2)
    host.add("m", SEQUENCES, warmup=[{"inputs": {"x": {"dims": [3, 3]}}}])
    with pytest.raises(ConfigError, match=r"config.yaml:1: warmup\[0\]: unexpected shape"):
        host.start()


@ON_CPU
@pytest.mark.parametrize(
    ("name", "shape"), [("s.jsonl", (1, 3, 4)), ("s.npz", (2, 3, 4)), ("s.npz", (2, 1, 3, 4))]
)
def test_samples_are_written_as_clients_send_them(host, name, shape):
    add(host.folder, "m", *MODELS["pairs"], {"samples": name})
    body = json.dumps({"inputs": [tensor("x", "FP32", [1, 3, 4], [1] * 12)]})
    (host.folder / "m" / "s.jsonl").write_text(f"{body}\n{body}")
    np.savez(host.folder / "m" / "s.npz", x=ones(*shape))
    recipe = host.start().repository.servables["m"].artifact("1").compiled.recipe
    assert [each.inputs["x"].shape for each in read_samples(recipe)] == [(1, 3, 2, 2)] * 2


@ON_CPU
def test_ignored_fields_are_logged_once(host, caplog):
    pbtxt = "version_policy {specific {versions: [1, 2, 3]}} optimization {graph {}}"
    for version in (1, 2):
        add(host.folder, "m", NEGATE, pbtxt, version=version)
    with caplog.at_level(logging.INFO):
        host.start().repository.load("m").result()
    assert caplog.text.count("no effect here: optimization.graph") == 1
    assert caplog.text.count("there is no version 3") == 1


@ON_CPU
def test_config_shows_what_the_yaml_has_changed(host):
    pbtxt = """dynamic_batching {priority_levels: 2 default_priority_level: 2
        default_queue_policy {max_queue_size: 9 default_timeout_microseconds: 5}}"""
    queue = {"timeout": "0s", "max_size": 1024, "priority_levels": 3}
    add(host.folder, "m", NEGATE, BATCHED + pbtxt, {"max_batch_size": 2, "queue": queue})
    config = config_of(host.start(), "m")
    assert (config["max_batch_size"], config["dynamic_batching"]["priority_levels"]) == (2, 3)
    policy = config["dynamic_batching"]["default_queue_policy"]
    assert (policy["max_queue_size"], policy["default_timeout_microseconds"]) == (1024, 0)


@ON_CPU
@pytest.mark.parametrize("name", ["empty", "lengths_completed", "scalars_completed", "defaults"])
def test_a_served_config_can_be_loaded_back(host, name):
    add(host.folder, name, *MODELS[name])
    config = config_of(host.start(), name)
    host.repository.load(name, json.dumps(config)).result()
    assert config_of(host, name) == config


@ON_CPU
def test_the_memory_plan_keeps_to_max_batch_size(host):
    add(host.folder, "m", NEGATE, BATCHED, {"profiles": [{"dims": {"N": [1, 8, 16]}}]})
    (plan,) = host.plans()
    assert plan.models[0].profiles[0].max_batch_size == 8
