"""Reading a config.pbtxt: its translation, its faults, the YAML over it, and `check`."""

import codecs
import json
import os
import re
from pathlib import Path

import pytest

from tests.support.devices import available
from tests.support.harness import write_model
from tests.support.triton_models import (
    NEGATE,
    SEQUENCES,
    accelerator,
    add,
    declare,
    parameter,
    warmup,
)
from trtserve.cli.build import build
from trtserve.cli.check import check
from trtserve.cli.plan import plan
from trtserve.config.flags import load_server_config
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.repository.catalog import Catalog

STRATEGY = "execution_context_allocation_strategy"
BATCHED = "max_batch_size: 8\n" + declare("input", "x", [4]) + declare("output", "y", [4])


@pytest.fixture
def read(tmp_path):
    """The versions of the model "m" with this config.pbtxt."""

    def read(pbtxt, config=None, **settings):
        add(tmp_path, "m", NEGATE, pbtxt, config)
        return Catalog([str(tmp_path)], ServerConfig(**settings), None).read_all()

    return read


@pytest.fixture
def checked(capsys):
    def checked(target, device="cpu", as_json=True):
        is_valid = check(str(target), {"device": device, "cache_dir": None}, os.environ, as_json)
        printed = capsys.readouterr().out
        assert not as_json or json.loads(printed)["valid"] is is_valid
        return json.loads(printed) if as_json else printed

    return checked


@pytest.mark.parametrize(
    ("pbtxt", "expected"),
    [
        ("", {"max_batch_size": "auto", "gpus": "all", "contexts": None, "versions": "latest"}),
        ('backend: "tensorrt"', {"platform": "tensorrt_plan"}),
        ("max_batch_size: 0x10;", {"max_batch_size": 16}),
        ("instance_group [{count: 2}, {count: 1}]", {"contexts": 3, "gpus": "all"}),
        (
            "instance_group [{count: 2, gpus: [1]}, {count: 3, gpus: [0]}]",
            {"contexts": 3, "gpus": (1, 0)},
        ),
        ("instance_group {kind: KIND_CPU count: 2}", {"device": "cpu", "contexts": 2}),
        ("instance_group [{kind: KIND_CPU count: 4}, {count: 1}]", {"device": None, "contexts": 1}),
        ("instance_group [{count: 5 passive: true}, {count: 1}]", {"contexts": 1}),
        ('instance_group [{profile: ["2", "0"]}, {profile: "2"}]', {"preferred_profiles": (2, 0)}),
        (parameter(STRATEGY, "STATIC"), {"strategy": "static"}),
        (parameter(STRATEGY, "ON_PROFILE_CHANGE"), {"strategy": "on_profile_change"}),
        (parameter(STRATEGY, "USER_MANAGED"), {"strategy": "user_managed"}),
        (accelerator("FP16"), {"gpu_precision": "fp16", "precision": None}),
        (accelerator("FP32"), {"gpu_precision": "native"}),
        (warmup([4], batch_size=0), {"warmup": ()}),
    ],
)
def test_fields_become_keys(read, pbtxt, expected):
    (source,) = read(pbtxt)
    assert {key: getattr(source.config, key) for key in expected} == expected


def test_dynamic_batching_becomes_batching_and_a_queue(read):
    (source,) = read("""max_batch_size: 8 dynamic_batching {
        preferred_batch_size: [2, 8] max_queue_delay_microseconds: 150
        priority_levels: 3 default_priority_level: 2
        default_queue_policy { max_queue_size: 5 default_timeout_microseconds: 7 }
        priority_queue_policy { key: 1 value { timeout_action: DELAY } } }""")
    batching, queue = source.config.batching, source.config.queue
    assert (batching.enabled, batching.preferred_sizes) == ("by_graph", (2, 8))
    assert batching.max_delay_ns == 150_000
    assert [queue.level_of(priority) for priority in range(5)] == [2, 1, 2, 3, 2]
    # A level's policy replaces the default one whole.
    assert [(x.max_size, x.timeout_ns, x.on_timeout) for x in map(queue.policy, (1, 2))] == [
        (1024, 0, "delay"),
        (5, 7000, "reject"),
    ]


def test_priorities_mean_nothing_without_levels(read):
    (source,) = read("""dynamic_batching { default_priority_level: 2
        priority_queue_policy { key: 2 value { max_queue_size: 1 } } }""")
    queue = source.config.queue
    assert {queue.level_of(priority) for priority in range(4)} == {1}
    assert source.triton.ignored == [
        "dynamic_batching.default_priority_level",
        "dynamic_batching.priority_queue_policy",
    ]


@pytest.mark.parametrize(
    ("pbtxt", "field"),
    [
        ("sequence_batching {iterative_sequence: true}", "sequence_batching.iterative_sequence"),
        ('backend: "fil"', "backend 'fil'"),
        ('platform: "tensorflow_savedmodel"', "platform 'tensorflow_savedmodel'"),
        ('runtime: "model.py"', "runtime 'model.py'"),
        (declare("input", "x", [4], "allow_ragged_batch: true"), "input.x.allow_ragged_batch:"),
        ('batch_input { target_name: "x" }', "batch_input"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled:"),
        (
            "max_batch_size: 2 " + declare("input", "x", [4], "is_shape_tensor: true"),
            "input.is_shape_tensor",
        ),
    ],
)
def test_a_field_that_changes_meaning_is_refused_by_name(read, pbtxt, field):
    with pytest.raises(UnsupportedModelError, match=f"m/config.pbtxt: {field} isn't supported"):
        read(pbtxt)


@pytest.mark.parametrize(
    ("pbtxt", "message"),
    [
        ("\nmax_batchsize: 4", r":2: .*unknown field 'max_batchsize'. Did you mean 'max_batch_si"),
        ("input { dim: 4 }", "Did you mean 'dims'"),
        ("// a comment", "Comments start with #"),
        ("max_batch_size: 1 max_batch_size: 2", "multiple"),
        ("max_batch_size: -1", "max_batch_size: got -1"),
        ('name: "other"', "name is 'other', expected 'm'"),
        ('backend: "tensorrt" platform: "onnxruntime_onnx"', "isn't that of backend"),
        (declare("input", "x", [4]) * 2, "each input needs a name of its own"),
        (declare("input", "x", [0]), r"input.x.dims\[0\]: got 0"),
        (declare("output", "y", [4], "reshape {shape: [3]}"), "output.y.reshape: got"),
        (declare("input", "x", [-1, 4], "reshape {shape: [4]}"), "as many elements and -1s"),
        (declare("output", "y", [4], r'label_filename: "a\0b"'), "isn't a file's name"),
        ("max_batch_size: 2 dynamic_batching {preferred_batch_size: 4}", "<= max_batch_size"),
        (
            "dynamic_batching {preferred_batch_size: 0}",
            r"dynamic_batching.preferred_batch_size\[0\]: got 0",
        ),
        (
            "dynamic_batching {priority_levels: 2 default_priority_level: 3}",
            "dynamic_batching.default_priority_level: got 3",
        ),
        ('instance_group {profile: "fast"}', "instance_group.profile.*got 'fast'"),
        ("instance_group {count: -1}", "instance_group.count: got -1"),
        (parameter(STRATEGY, "LAZY"), f"parameters.{STRATEGY}: got 'lazy'"),
        (accelerator("FP4"), "precision_mode: got 'fp4'"),
        ('default_model_filename: "net.onnx"', "net.onnx: doesn't exist.*holds model.onnx"),
        ("version_policy {specific {versions: 7}}", "there is no version 7, only 1"),
    ],
)
def test_a_fault_names_its_field(read, pbtxt, message):
    with pytest.raises(ConfigError, match=message):
        read(pbtxt)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.encode("cp1252"),
    ],
    ids=["bom", "utf-16", "cr", "pasted", "comment-not-utf-8"],
)
def test_files_as_people_save_them(read, tmp_path, saved):
    text = f"# modèle\n{BATCHED}"
    (plain,) = read(text)
    (tmp_path / "m" / "config.pbtxt").write_bytes(saved(text))
    (source,) = Catalog([str(tmp_path)], ServerConfig(), None).read_all()
    assert source.config == plain.config
    assert source.config.max_batch_size == 8


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("", ["10"]),
        ("version_policy {latest {num_versions: 2}}", ["2", "10"]),
        ("version_policy {latest {num_versions: 9}}", ["0", "1", "2", "10"]),
        ("version_policy {all {}}", ["0", "1", "2", "10"]),
        ("version_policy {specific {versions: [10, 1]}}", ["1", "10"]),
        ("version_policy {specific {versions: [2, 3]}}", ["2"]),
    ],
)
def test_version_policy(read, tmp_path, policy, expected):
    for version in ("0", "2", "10", "011", "old"):
        write_model(tmp_path, "m", NEGATE, version=version)
    assert [source.version for source in read(policy)] == expected


@pytest.mark.parametrize(
    ("pbtxt", "others", "expected"),
    [
        ("", ["model.plan"], "model.plan"),
        ('backend: "onnxruntime"', ["model.plan"], "model.onnx"),
        ('backend: "tensorrt"', [], "model.onnx"),
        ('backend: "tensorrt"', ["model.engine"], "model.engine"),
        ('default_model_filename: "net.onnx"', ["net.onnx"], "net.onnx"),
        ('default_model_filename: "big.onnx"', ["big.onnx/model.onnx"], "big.onnx/model.onnx"),
    ],
)
def test_which_file_serves(read, tmp_path, pbtxt, others, expected):
    folder = tmp_path / "m" / "1"
    for name in others:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert read(pbtxt)[0].location == folder / expected


def test_a_named_config_replaces_the_usual_one(read, tmp_path):
    (tmp_path / "m" / "configs").mkdir(parents=True)
    (tmp_path / "m" / "configs" / "large.pbtxt").write_text("max_batch_size: 64")
    sizes = [read(BATCHED, triton_config_name=x)[0].config.max_batch_size for x in ("large", "no")]
    assert sizes == [64, 8]


def test_yaml_and_the_server_config_lie_over_it(tmp_path):
    pbtxt = f"""{BATCHED} {parameter(STRATEGY, "STATIC")} instance_group {{kind: KIND_CPU count: 3}}
        dynamic_batching {{max_queue_delay_microseconds: 9 preferred_batch_size: 4}}"""
    own = {"strategy": "user_managed", "batching": {"max_delay": "1ms"}, "device": "cuda"}
    add(tmp_path / "models", "m", NEGATE, pbtxt, own | {"outputs": {"y": {"labels": "l.txt"}}})
    path = tmp_path / "server.yaml"
    path.write_text("sources: [models]\nmodels: {m: {max_batch_size: 4}}")
    (source,) = Catalog([], load_server_config(path, {}, {}), path).read_all()
    config, output = source.config, source.config.outputs["y"]
    assert (config.strategy, config.device, config.contexts) == ("user_managed", "cuda", 3)
    assert (config.batching.max_delay_ns, config.batching.preferred_sizes) == (1_000_000, (4,))
    assert (output.dims, output.labels) == ((4,), tmp_path / "models" / "m" / "l.txt")
    assert config.max_batch_size == 4


@pytest.mark.parametrize(
    ("pbtxt", "config", "message"),
    [
        (declare("input", "X", [4]), None, "config.pbtxt: input.X: .*Did you mean 'x'"),
        (
            declare("input", "x", [4], datatype="FP16"),
            None,
            "config.pbtxt: input.x.data_type: got FP16, and the model has FP32",
        ),
        (
            "max_batch_size: 8 " + declare("input", "x", [-1, 4]),
            None,
            r"input.x.dims: got \[-1, -1, 4\], with the batch axis, and the model has \[-1, 4\]",
        ),
        (
            declare("output", "y", [4], 'label_filename: "no.txt"'),
            None,
            "config.pbtxt: output.y.label_filename: .*no.txt: can't be read",
        ),
        (BATCHED, "\ninputs: {x: {dims: [5]}}", r"config.yaml:2: inputs.x.dims: got \[-1, 5\]"),
        (
            declare("output", "y", [5]),
            "outputs: {y: {datatype: FP32}}",
            r"config.pbtxt: output.y.dims: got \[-1, 5\]",
        ),
        (
            declare("input", "x", [2, 2], "reshape {shape: [4]}"),
            "inputs: {x: {dims: [5]}}",
            r"input.x.reshape: got \[4\], expected as many elements",
        ),
        (declare("input", "x", [1 << 62, 4]), None, "input.x.dims: is larger than any tensor"),
        (BATCHED + warmup([5]), None, r"model_warmup\[0\]: 'first' fails: unexpected shape"),
        (BATCHED + warmup([4], batch_size=9), None, "batch-size must be <= 8"),
        (BATCHED + warmup([4], name="z"), None, "unexpected inference input"),
        (BATCHED + warmup([4], datatype="INT32"), None, "unexpected datatype"),
        (BATCHED + warmup([1 << 40]), None, "too large"),
        (BATCHED + warmup([4], 'input_data_file: "no"'), None, "warmup/no can't be read"),
    ],
)
def test_a_config_that_does_not_suit_its_model(tmp_path, checked, pbtxt, config, message):
    add(tmp_path, "m", NEGATE, pbtxt, config)
    (model,) = checked(tmp_path)["models"]
    assert model["status"] == "invalid"
    assert re.search(message, model["error"]), model["error"]


def test_max_batch_size_needs_a_batch_axis(tmp_path, checked):
    for size in (1, 2):
        add(tmp_path, f"m{size}", NEGATE.replace("N,", "1,"), f"max_batch_size: {size}")
    one, two = checked(tmp_path)["models"]
    assert (one["status"], one["triton_config"]["input"][0]["dims"]) == ("serves", [4])
    assert "max_batch_size: got 2, but 'x' has the shape [1, 4]" in two["error"]


def test_check_says_of_each_model_whether_it_serves(tmp_path, checked):
    add(tmp_path, "narrowed", SEQUENCES, BATCHED + "response_cache {enable: true}")
    add(tmp_path, "open", SEQUENCES, "max_batch_size: 6")
    add(tmp_path, "stateful", NEGATE, "sequence_batching {iterative_sequence: true}")
    (tmp_path / "vino" / "1").mkdir(parents=True)
    (tmp_path / "vino" / "1" / "model.xml").touch()
    (tmp_path / "vino" / "config.pbtxt").write_text("max_batch_size: 4")
    with available("double") as device:
        narrowed, unbounded, stateful, vino = checked(tmp_path, device)["models"]
        assert (narrowed["status"], narrowed["ignored"]) == ("serves", ["response_cache.enable"])
        assert narrowed["profiles"][0]["ranges"] == {"x": [[1, 8, 8], [4, 4, 4]]}
        assert narrowed["inputs"][0]["axes"] == ["N", None]
        assert (stateful["status"], vino["status"]) == ("unsupported", "unsupported")
        assert "model.xml" in vino["error"]

        assert unbounded["profiles"][0]["ranges"]["x"][0][2] <= 6  # its ranges are probed
        (tmp_path / "open" / "config.yaml").write_text("profiles: [{name: mine}]")
        unbounded = checked(tmp_path, device)["models"][1]
        assert unbounded["status"] == "needs ranges"
        (tmp_path / "open" / "config.yaml").write_text(unbounded["error"].partition("\n\n")[2])
        (mended,) = checked(tmp_path / "open", device)["models"]
        assert mended["profiles"][0]["ranges"] == {"x": [[1, 4, 6], [1, 2048, 4096]]}
    text = checked(tmp_path, as_json=False)
    assert "without effect here: response_cache.enable" in text
    assert "stateful: unsupported" in text


def test_check_of_a_lone_file_has_tritons_keys_and_the_ignored_fields(tmp_path, checked):
    path = tmp_path / "config.pbtxt"
    path.write_text(f"""name: "m" {BATCHED} {accelerator("FP16")} {parameter("threads", "2")}
        dynamic_batching {{ preserve_ordering: true max_queue_delay_microseconds: 100 }}
        model_transaction_policy {{ decoupled: false }}""")
    report = checked(path)
    assert (report["valid"], report["name"], report["max_batch_size"]) == (True, "m", 8)
    assert (report["input"][0]["data_type"], report["input"][0]["dims"]) == ("TYPE_FP32", [4])
    assert report["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert "sequence_batching" not in report
    assert report["ignored"] == [
        "dynamic_batching.preserve_ordering",
        "optimization.execution_accelerators.gpu_execution_accelerator.tensorrt."
        "max_workspace_size_bytes",
        "parameters.threads",
    ]

    # What it prints is a config.yaml that means the same.
    (tmp_path / "same.yaml").write_text(checked(path, as_json=False))
    assert checked(tmp_path / "same.yaml")["config"]["inputs"]["x"]["dims"] == [4]

    path.write_text("sequence_batching {iterative_sequence: true}")
    assert "iterative_sequence isn't supported" in checked(path)["error"]


def test_check_of_a_file_beside_its_model_completes_it(tmp_path, checked, monkeypatch):
    add(tmp_path, "m", NEGATE, "max_batch_size: 8")
    monkeypatch.chdir(tmp_path / "m")
    report = checked(Path("config.pbtxt"))
    assert (report["name"], report["backend"], report["ignored"]) == ("m", "onnxruntime", [])
    assert [(each["name"], each["dims"]) for each in report["output"]] == [("y", [4])]


def test_build_goes_on_past_a_refused_model_and_plan_counts_its_rows(tmp_path, capsys):
    add(tmp_path / "models", "a", NEGATE, 'backend: "fil"')
    add(tmp_path / "models", "b", SEQUENCES, BATCHED + "instance_group {count: 1}")
    with available("double") as device:
        config = load_server_config(None, {"device": device, "cache_dir": None}, os.environ)
        found = Catalog([str(tmp_path / "models")], config, None).read_each()
        assert build(found, config, is_forced=False) == 2
        assert "[1..8, 4]" in capsys.readouterr().out
        assert plan(found["b"], config, as_json=True)
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["profiles"][0]["max_batch_size"] == 8
