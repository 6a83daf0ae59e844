"""Lower precision, its check, and the samples that the check runs on."""

import json

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, run_command, serving, tensor, write_model
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler import rewriting
from trtserve.compiler.precision import half
from trtserve.compiler.precision.accuracy import measure_deviation, write_case
from trtserve.compiler.precision.materializers import MATERIALIZERS
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    OutOfMemoryError,
    UnsupportedModelError,
)

WIDTH = 256
RANDOM = np.random.default_rng(0)
UP, DOWN = (RANDOM.normal(size=(WIDTH, WIDTH)).astype("f") / 16 for _ in range(2))
X = RANDOM.normal(size=(16, WIDTH)).astype("f")
SAMPLES = {"samples": "../samples.npz"}
# It takes only indexes from 1000 to 1999, so no made-up input runs.
PICKY = """g (int64[N, T] ids) => (float[N, T] y) {
    low = Constant<value_int = 1000>() high = Constant<value_int = 2000>()
    one = Constant<value_int = 1>()
    table = Range(low, high, one) far = Constant<value_int = 5000>()
    small = Less(ids, low) places = Sub(ids, low) at = Where(small, far, places)
    found = Gather(table, at) y = Cast<to = 1>(found)}"""


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def _samples(host):
    np.savez(host.folder / "samples.npz", x=X.astype(float))


def network():
    model = parse_model(f"""g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
        a = MatMul(x, up) b = Softmax(a) c = Add(a, b) y = MatMul(c, down)}}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (UP, DOWN), ("up", "down")))
    return model


def error_of(y):
    a = X @ UP
    expected = (a + np.exp(a) / np.exp(a).sum(1, keepdims=True)) @ DOWN
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def chosen(host, name="m"):
    return host.repository.servables[name].artifact("1").compiled.precision


def write_lines(path, *bodies):
    path.write_text("".join(f"{json.dumps({'inputs': inputs})}\n" for inputs in bodies))


def test_each_precision_serves_and_says_how_it_was_checked(tmp_path):
    np.savez(tmp_path / "samples.npz", x=X)
    for name, config in {
        "native": {"precision": "FP32"},
        "fp16": {},
        "mixed": {"precision": "mixed", **SAMPLES},
        "int8": {"precision": "int8", "tolerance": "5%", **SAMPLES},
        "adaptive": {"precision": "adaptive", "tolerance": 0.05, **SAMPLES},
    }.items():
        write_model(tmp_path, name, network(), config)
    (tmp_path / "s.yaml").write_text("device: {precision_mode: fp16}")
    with serving(tmp_path, "--config", tmp_path / "s.yaml") as server:
        names = ("native", "fp16", "mixed", "int8", "adaptive")
        said = {name: server.metadata(name)["precision"] for name in names}
        errors = {name: error_of(server.infer(name, {"x": X})[0]["y"]) for name in names}
        weights = {name: server.memory(name)["weights_bytes"] for name in names}
        assert all(server.metadata(name)["batching"]["enabled"] for name in names)
        log = "".join(server.log)
    assert said["native"] == {"name": "native", "requested": "native"}
    assert errors["native"] < 1e-5 < errors["mixed"] < 2e-3 < errors["int8"] < 0.05
    assert 1e-5 < errors["fp16"] < 2e-3
    assert errors["int8"] <= said["int8"]["error"] < 2 * errors["int8"]
    assert weights["int8"] < 0.3 * weights["native"]
    assert said["fp16"]["checked_on"] == "synthetic input only"
    assert "model 'fp16': in fp16 precision, checked on synthetic input only" in log
    assert said["adaptive"] == said["int8"] | {"requested": "adaptive"}
    assert said["int8"]["checked_on"] == "16 samples"
    assert "adaptive precision chose int8" in log


@pytest.mark.usefixtures("_samples")
def test_a_model_outside_its_tolerance_is_refused_with_its_error(host, caplog):
    host.add("m", network(), precision="int8", tolerance=0.001, **SAMPLES)
    message = r"config.yaml:1: precision: int8 is refused: output 'y' has a relative error of 0\.0"
    with pytest.raises(UnsupportedModelError, match=message):
        host.start()
    (model,) = json.loads(run_command("check", host.folder, "--json").stdout)["models"]
    assert (model["status"], "`tolerance`, which is 0.001" in model["error"]) == (
        "unsupported",
        True,
    )

    caplog.set_level("INFO")
    host.add("m", network(), precision="int8", tolerance=0.05, **SAMPLES)
    assert chosen(host.start()) == "int8"
    assert "converting" not in caplog.text

    np.savez(host.folder / "samples.npz", x=X * 2)
    host.repository.load("m").result()
    assert "converting" in caplog.text


@pytest.mark.parametrize("precision", ["int8", "adaptive"])
def test_without_samples_some_are_refused(host, precision):
    host.add("m", network(), precision=precision)
    with pytest.raises(ConfigError, match=f"precision: {precision} is calibrated.*`samples`"):
        host.start()


@pytest.mark.usefixtures("_samples")
def test_adaptive_stays_native_where_nothing_smaller_passes(host, caplog):
    caplog.set_level("INFO")
    host.add("m", network(), precision="adaptive", **SAMPLES)
    assert chosen(host.start()) == "native"  # ONNX Runtime widens FP16 weights again
    assert "not fp16: it is no smaller; not int8: output 'y' has a relative error" in caplog.text


@pytest.mark.parametrize("device", ["double"])
@pytest.mark.parametrize(("considers_mixed", "expected"), [(True, "mixed"), (False, "native")])
def test_adaptive_takes_mixed_where_fp16_overflows(host, considers_mixed, expected):
    model = parse_model(f"""g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
        a = MatMul(x, up) huge = Constant<value_float = 1e7>() y = Mul(a, huge)}}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(UP, "up"))
    np.savez(host.folder / "samples.npz", x=X)
    host.add("m", model, precision="adaptive", tolerance=0.005, **SAMPLES)
    assert chosen(host.start(device={"enable_mixed_precision": considers_mixed})) == expected


@pytest.mark.parametrize("device", ["double"])
@pytest.mark.usefixtures("_samples")
def test_what_passes_on_the_cpu_is_checked_again_on_the_device(host, gpu, tmp_path, caplog):
    caplog.set_level("INFO")
    gpu.half_error, settings = 0.1, {"cache_dir": tmp_path / "cache"}
    host.add("m", network(), precision="fp16", **SAMPLES)
    for _ in ("measured", "remembered"):
        with pytest.raises(UnsupportedModelError, match=r"fp16 is refused.*0\.1 \(on cuda:0"):
            host.start(**settings)
    host.add("m", network(), precision="adaptive", **SAMPLES)
    assert chosen(host.start(**settings, device={"enable_mixed_precision": False})) == "native"
    assert "not fp16 after all: on cuda:0" in caplog.text
    assert error_of(host.infer("m", x=X).outputs["y"]) < 1e-3  # it multiplies in TF32


def test_a_model_that_cannot_be_converted_or_checked_says_why(host):
    host.add("m", PICKY, precision="fp16")
    with pytest.raises(UnsupportedModelError, match=r"fails on synthetic input.*Give it `samples`"):
        host.start()
    np.savez(host.folder / "samples.npz", ids=[[1001, 1002]])
    host.add("m", PICKY, precision="int8", **SAMPLES)
    with pytest.raises(UnsupportedModelError, match=r"int8 is refused.*nothing to quantise"):
        host.start()


@pytest.mark.parametrize(
    ("expected", "got", "error"),
    [
        ([[3.0, 4.0], [3.0, 4.0]], [[3.0, 4.0], [3.0, 4.5]], 0.1),
        ([[0.01], [1.0], [1.0]], [[0.11], [1.0], [1.0]], 0.1),
        ([[1e4], [1.0], [1.0]], [[1e4], [0.0], [0.0]], 1),
        ([[np.nan]], [[np.nan]], None),
        ([[np.nan, 1.0]], [[7.0, 1.0]], 0),
        ([[1, 2], [3, 4]], [[1, 2], [3, 900]], 0.25),
        ([[1.0, 1.0]], [[1.0, np.inf]], None),
        ([[0.0]], [[0.1]], None),
        ([[1.0]], [[1.0, 1.0]], None),
    ],
    ids=[
        "worst",
        "near-zero",
        "loud",
        "all-nan",
        "old-nan",
        "classes",
        "new-infinity",
        "zeros",
        "shape",
    ],
)
def test_the_measure(tmp_path, expected, got, error):
    for index, values in enumerate(expected):
        write_case(tmp_path, index, {"i": np.array(index)}, {"y": np.array(values)})
    deviation = measure_deviation(tmp_path, lambda inputs: {"y": np.array(got[inputs["i"]])})
    assert deviation.error == (error and pytest.approx(error))
    assert deviation.is_within(1e9) == (error is not None)


def test_samples_serve_the_warm_up_and_the_batching_check(host, caplog):
    profiles = [{"dims": {"N": [1, 1, 8], "T": [1, 2, 16]}}]
    host.add("bare", PICKY, profiles=profiles)
    host.add("m", PICKY, profiles=profiles, samples="../samples.jsonl")
    shapes = ([1, 2], [2, 2], [1, 99])
    bodies = [
        [tensor("ids", "INT64", s, [*range(1000 + s[0] * 9, 2000)][: s[0] * s[1]])] for s in shapes
    ]
    write_lines(host.folder / "samples.jsonl", *bodies)
    host.start()
    assert "model 'bare': profile '0' fails on made-up input" in caplog.text
    assert not host.model("bare").batching.enabled
    assert "model 'm': profile" not in caplog.text
    assert host.model("m").batching.enabled
    assert host.memory("m").profiles[0].activation_bytes
    assert "1 of the samples are left out. The first is" in caplog.text
    with pytest.raises(InvalidRequestError):
        host.infer("m", ids=np.array([[1]]))


def test_samples_catch_rows_that_interact_only_on_real_values(host):
    # Each large value is added to the row after it, so every tensor has the batch's rows.
    graph = """g (float[N, 2] x) => (float[N, 2] y) <int64[4] pads = {1, 0, -1, 0}> {
        large = ThresholdedRelu<alpha = 5000.0>(x) moved = Pad(large, pads) y = Add(x, moved)}"""
    np.savez(host.folder / "samples.npz", x=[[1e4, 1e3], [2e4, 1e3], [3e4, 1e3]])
    host.add("bare", graph)
    host.add("m", graph, **SAMPLES)
    assert host.start().model("bare").batching.enabled
    assert "output 'y' changes in a batch" in host.model("m").batching.reason


GOOD = json.dumps({"inputs": [tensor("x", "FP32", [1, 2], [1, 2])]})
PAIR = "g (float[N, 2] x) => (float[N, 2] y) {y = Neg(x)}"


@pytest.mark.parametrize(
    "content",
    [
        f"{GOOD}\r\n\r\n{GOOD}".encode("utf-8-sig"),
        f"{GOOD}\n{GOOD}\n".encode("utf-16"),
        json.dumps(json.loads(GOOD), indent=2).encode(),
        {"x": np.ones((3, 2))},
        {"x": np.ones((3, 5, 2), np.float16)},
    ],
    ids=["bom-crlf", "utf-16", "indented", "rows", "stacked"],
)
def test_samples_as_people_save_them(host, content):
    save_samples(host, content)
    assert host.start().memory("m")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"config.yaml:1: samples: .*can't be read: No such file"),
        (b"\n", "holds no samples"),
        (
            f"{GOOD}\nnot JSON\n{GOOD.replace('FP32', 'INT8')}".encode(),
            r"(?s):2: .*JSON.*:3: .*INT8",
        ),
        (f"[\n{GOOD}\n]".encode(), "is a JSON list, expected one request body on each line"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK, and no more", "is not an .npz"),
        ({"xx": np.ones((1, 2))}, "no input 'xx'. Did you mean 'x'"),
        ({"x": np.full((1, 2), 1e300)}, "values that don't fit its datatype, FP32"),
        ({"x": np.array([None])}, "is not an .npz of numbers or text"),
        ({"x": np.ones((1, 3))}, r"sample 0: unexpected shape for input 'x': got \[1, 3\]"),
    ],
)
def test_bad_samples_are_named(host, content, message):
    save_samples(host, content)
    with pytest.raises(ConfigError, match=message):
        host.start()


def test_a_damaged_archive_is_named(host):
    host.add("m", PAIR, **SAMPLES)
    np.savez_compressed(path := host.folder / "samples.npz", x=X[:, :2])
    content = path.read_bytes()
    path.write_bytes(content[:55] + b"\xff" * 20 + content[75:])
    with pytest.raises(ConfigError, match=r"samples\.npz: is not an \.npz"):
        host.start()


def test_rows_are_cut_into_batches_and_other_shapes_are_left_out(host, caplog):
    np.savez(host.folder / "samples.npz", x=np.ones((10, 2)))
    host.add("rows", PAIR, profiles=[{"dims": {"N": [4, 4, 8]}}], **SAMPLES)
    bodies = ([tensor("x", "FP32", [count, 2], [0] * 2 * count)] for count in (1, 2))
    write_lines(host.folder / "samples.jsonl", *bodies)
    fixed = {"profiles": [{"dims": {"N": [1, 2, 8]}}], "options": {"const_shape": True}}
    host.add("fixed", PAIR, samples="../samples.jsonl", **fixed)
    host.start()
    assert caplog.text.count("1 of the samples are left out") == caplog.text.count("left out") == 1


def test_a_fault_in_the_servers_default_is_found_in_its_file(tmp_path):
    write_model(tmp_path, "m", network(), {"pinned": True})
    write_model(tmp_path, "n", network(), {"precision": "native"})
    server = "sources: .\ndevice:\n  precision_mode: int8\noptions:\n  const_shape: true"
    (tmp_path / "s.yaml").write_text(server)
    assert "s.yaml:5: options.const_shape: " in run_command("check", tmp_path / "s.yaml").stdout
    (tmp_path / "s.yaml").write_text(server.replace("true", "false"))
    assert "s.yaml:3: device.precision_mode: " in run_command("check", tmp_path / "s.yaml").stdout


def test_build_and_check_give_the_error(tmp_path):
    np.savez(tmp_path / "samples.npz", x=X, scale=np.array(["2.5"]))
    model = network()
    more = parse_model("g (string[1] scale) => (float[1] z) {z = Cast<to = 1>(scale)}").graph
    for field in ("input", "output", "node"):
        getattr(model.graph, field).extend(getattr(more, field))
    write_model(tmp_path, "m", model, {"precision": "adaptive", "tolerance": 0.05, **SAMPLES})
    said = run_command("build", tmp_path).stdout
    assert "m version 1: built with" in said
    assert "precision int8: on the CPU, checked on 1 sample, output 'y' has a relative" in said
    (model,) = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]
    assert 0.001 < model["precision"].pop("error") < 0.05
    assert model["precision"] == {"name": "int8", "checked_on": "1 sample"}


def test_a_conversion_that_runs_out_of_memory_is_no_verdict(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("std::bad_alloc")

    monkeypatch.setattr(half, "to_fp16", fail)
    file = read_onnx_file(write_model(tmp_path, "m", network()))
    with pytest.raises(OutOfMemoryError, match="the host ran out of memory"):
        rewriting.convert(file, MATERIALIZERS["fp16"].converter, tmp_path, tmp_path / "half.onnx")


def save_samples(host, content):
    host.add("m", PAIR, samples="samples")
    if content is not None:
        with (host.folder / "m/samples").open("wb") as file:
            np.savez(file, **content) if isinstance(content, dict) else file.write(content)


@pytest.mark.parametrize("device", ["double"])
def test_a_load_on_demand_says_once_that_its_check_was_synthetic(host, gpu, caplog):
    gpu.device_count = 2  # so it is measured before it is placed
    host.add("m", network(), precision="fp16")
    host.start(load="on-demand", device={"enable_multi_gpu": True}).infer("m", x=X)
    host.repository.manager.admission.evict(host.repository.servables["m"], "evicted")
    host.infer("m", x=X)
    assert caplog.text.count("checked on synthetic input only") == 1
