"""Device settings and engine options that the shared code or ONNX Runtime applies.

TensorRT's own are in tests/tensorrt, and those for precision in test_precision.py.
"""

import json
import os
import platform
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

from tests.support.devices import ON_ALL, ON_CUDA
from tests.support.harness import parse_model, run_command, serving, write_model
from tests.support.plans import prebuild
from tests.support.two_layers import SMALL_AND_LARGE, assert_right, rows, two_layers
from trtserve.backends.mappings import detach_mappings
from trtserve.backends.onnxruntime.engine import OnnxRuntimeEngine
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    OutOfMemoryError,
    UnsupportedModelError,
)
from trtserve.memory.ledger import Kind

MIB = 1 << 20
on_all = pytest.mark.parametrize("device", ON_ALL)


@pytest.fixture
def device():
    return "cpu"


def compiled_operators(host, name="m"):
    folder = host.repository.servables[name].artifact("1").compiled.folder
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    return [f"{node.domain}.{node.op_type}".lstrip(".") for node in graph.node]


def convolution():
    model = parse_model("""g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
        same = Identity(x) a = Conv<pads = [1, 1, 1, 1]>(same, w) y = Relu(a)}""")
    weights = np.random.default_rng(0).normal(size=(16, 16, 3, 3)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def test_the_catalog_gives_every_setting_a_status(tmp_path):
    write_model(tmp_path, "m", two_layers())
    with serving(tmp_path) as server:
        (backend,) = server.http.get("/v2/capabilities").json()["backends"]
    assert (backend["name"], backend["devices"]) == ("onnxruntime", ["cpu"])
    assert {"BYTES", "FP32"} < set(backend["datatypes"])
    assert backend["strategies"] == ["static", "on_profile_change", "user_managed"]
    assert set(backend["materializers"]) == {"identity", "fp16", "mixed", "int8", "adaptive"}
    assert len(backend["options"]) == 36
    assert all(each["reason"] for each in backend["options"].values())
    names = ("const_shape", "no_profiling_on_shape_change", "jit_level", "device_id")
    statuses = [backend["options"][name]["status"] for name in names]
    assert statuses == ["applied", "automatic", "unavailable", "not_applicable"]


def test_what_is_unavailable_is_refused_with_its_line_and_an_alternative(tmp_path):
    config = "options:\n  jit_level: 1\n  enable_nchw44: 0\n  enable_nchw4: 1\naxes: {z: [a]}"
    write_model(tmp_path, "m", two_layers(), config)
    (model,) = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]
    assert model["status"] == "unsupported"
    first, second, third = sorted(model["error"].splitlines())
    assert "config.yaml:2: options.jit_level: is unavailable on onnxruntime" in first
    assert "config.yaml:4: options.enable_nchw4" in second
    assert "Use `precision: int8`" in second
    assert "config.yaml:5: axes.z" in third

    (tmp_path / "s.yaml").write_text(
        "device:\n  enable_memory_compression: true\noptions: {async_exec_level: 1}"
    )
    result = run_command("serve", tmp_path, "--config", tmp_path / "s.yaml", "--port", 0)
    assert result.returncode == 2
    assert "s.yaml:2: device.enable_memory_compression: is unavailable" in result.stderr
    assert "s.yaml:3: options.async_exec_level: is unavailable" in result.stderr


@pytest.mark.parametrize("device", ON_CUDA)
def test_what_tensorrt_lacks_is_refused_before_any_build(host, tmp_path):
    host.add("m", two_layers(), options={"comp_node_seq_record_level": 2})
    with pytest.raises(UnsupportedModelError, match=r"record_level: is unavailable.*Use 1"):
        host.start(cache_dir=tmp_path / "empty")
    assert not (tmp_path / "empty").exists()
    with pytest.raises(ConfigError, match=r"enable_peer_access: is unavailable.*`replicas`"):
        host.start(device={"enable_peer_access": True})


@pytest.mark.parametrize("device", ON_CUDA)
def test_a_prebuilt_plan_refuses_its_own_build_options_and_logs_the_servers(host, tmp_path, caplog):
    caplog.set_level("INFO")
    prebuild(host, tmp_path)
    host.start(options={"const_shape": True}, device={"precision_mode": "fp16"})
    assert_right(host.infer("m", x=rows(3)), rows(3))
    assert "options.const_shape, device.precision_mode can't change a plan" in caplog.text
    (host.folder / "m/config.yaml").write_text("precision: fp16\noptions: {graph_opt_level: 0}")
    with pytest.raises(
        UnsupportedModelError, match=r"(?s):2: options.graph.*:1: precision: a plan"
    ):
        host.start()


def test_a_gpu_setting_gets_one_line_on_the_cpu_and_a_presets_gets_none(host, caplog):
    caplog.set_level("INFO")
    host.add("m", two_layers())
    host.start(graphs=None, preset="high_performance")
    assert "don't apply" not in caplog.text
    host.add("other", two_layers(), replicas=2, options={"cuda_graphs": True})
    settings = {"enable_multi_gpu": True, "enable_peer_access": True}
    host.start(graphs=None, device=settings, options={"no_profiling_on_shape_change": 1})
    assert caplog.text.count("don't apply on the CPU") == 2
    assert "device.enable_multi_gpu, device.enable_peer_access" in caplog.text
    assert "options.comp_node_seq_record_level, replicas" in caplog.text
    assert "decides these itself: options.no_profiling_on_shape_change" in caplog.text


def test_all_faults_against_the_model_are_reported_with_their_lines(tmp_path):
    config = "axes:\n  z: [a]\nprofiles:\n  - dims:\n      M: 4\n    shapes:\n      x: "
    write_model(tmp_path / "r", "m", two_layers(), config + "{min: [1], opt: [1], max: [1]}")
    said = run_command("check", tmp_path / "r").stdout
    assert "config.yaml:2: axes.z: the model has no such tensor" in said
    assert "config.yaml:5: profiles[0].dims.M: no input has an axis of that name" in said
    assert "config.yaml:7: profiles[0].shapes.x: got 1 axes, expected 2" in said

    (tmp_path / "s.yaml").write_text("sources: r\nmodels:\n  m:\n    profiles: [{dims: {NN: 4}}]")
    said = run_command("check", tmp_path / "s.yaml").stdout
    assert "s.yaml:4: models.m.profiles[0].dims.NN: no input has an axis" in said
    assert "Did you mean 'N'?" in said
    assert "config.yaml:2: axes.z" in said


@on_all
@pytest.mark.parametrize("precision", ["native", "fp16"])
def test_an_unknown_operator_is_named_with_its_node_before_any_conversion(host, precision, caplog):
    caplog.set_level("INFO")
    graph = "g (float[2] x) => (float[2] y) {a = Neg(x) [odd] y = NoSuchOp(a)}"
    host.add("m", graph, precision=precision)
    with pytest.raises(UnsupportedModelError, match="node 'odd'") as raised:
        host.start()
    assert "NoSuchOp" in str(raised.value)
    assert "converting" not in caplog.text


@pytest.mark.parametrize(
    ("preset", "streams", "strategy", "most_rows"),
    [
        ("default", 4, "user_managed", 32),
        ("high_performance", 8, "static", 64),
        ("memory_optimized", 1, "user_managed", 16),
        ("debug", 1, "static", 1),
    ],
)
@on_all
def test_a_preset_sets_streams_strategy_and_batch(
    host, device, preset, streams, strategy, most_rows
):
    host.add("m", two_layers())
    model = host.start(streams=None, preset=preset).model("m")
    cores = len(os.sched_getaffinity(0)) if device == "cpu" else streams
    assert host.device.info.stream_count <= min(streams, cores)
    assert device == "cpu" or host.device.info.stream_count == streams
    assert model.fitter.fit({"x": rows(1)}).max_rows == most_rows
    assert host.infer("m", x=rows(1)).profile.strategy == strategy
    assert model.engine.replays == (preset == "high_performance" and device != "cpu")


def test_a_stream_count_that_is_given_is_not_cut_to_the_cores(host):
    host.add("m", two_layers())
    streams = len(os.sched_getaffinity(0)) + 1
    assert host.start(streams=min(streams, 256), preset="debug").device.info.stream_count == streams


def test_an_idle_pool_is_given_back(host):
    host.add("m", two_layers())
    host.start(device={"pool_idle_timeout": "1h"}).infer("m", x=rows(8))
    host.device.trim_if_idle(3600 * 10**9)
    assert host.memory().pool_bytes
    host.start(preset="memory_optimized").infer("m", x=rows(8))
    while host.memory().pool_bytes:  # until the suite's time limit
        time.sleep(0.05)
    assert_right(host.infer("m", x=rows(8)), rows(8))


@on_all
def test_the_pool_keeps_within_its_size(host):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    (free,) = host.plans(3)
    limit = {"memory_pool_size": free.least_pool_bytes}
    (limited,) = host.plans(3, device=limit)
    assert limited.total_bytes == free.total_bytes - 2 * free.least_pool_bytes
    requests = [("m", {"x": rows(2048, seed)}) for seed in range(9)]
    answers = host.start(streams=3, device=limit).at_once(requests)
    for (_, inputs), answer in zip(requests, answers, strict=True):
        assert_right(answer, inputs["x"])
    assert host.device.scheduler.memory.pool.account.kept_committed.mark <= free.least_pool_bytes

    (small,) = host.plans(device={"memory_pool_size": "1MiB"})
    assert small.fits is False
    assert 8 < small.models[0].profiles[1].optimal_batch_size < 2048
    with pytest.raises(OutOfMemoryError, match=r"largest run needs.*of the pool.*1.0 MiB"):
        host.start(device={"memory_pool_size": "1MiB"})
    with pytest.raises(ConfigError, match="memory_pool_size: got 100TiB, above the budget"):
        host.start(device={"memory_pool_size": "100TiB"})


def test_a_request_too_large_for_the_pool_evicts_nothing(host):
    host.add("m", two_layers())
    host.add("other", two_layers())
    host.start(load="on-demand", device={"memory_pool_size": "1MiB"}).infer("other", x=rows(1))
    with pytest.raises(OutOfMemoryError, match="memory_pool_size"):
        host.infer("m", x=rows(2048))
    assert host.model("other")


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_batch_that_the_pool_cannot_hold_is_halved_or_taken_apart(host, shrinks):
    host.add("m", two_layers(), batching={"max_delay": "1s"})  # the eighth request fills it
    settings = {"batch_size": 1024, "memory_pool_size": "1200KiB", "dynamic_batch_sizing": shrinks}
    requests = [("m", {"x": rows(128, seed)}) for seed in range(8)]
    answers = host.start(streams=1, device=settings).at_once(requests)
    assert [each.batch_rows for each in answers] == [512 if shrinks else 128] * 8


@on_all
def test_force_dynamic_alloc_keeps_no_activation_memory(host):
    options = {"force_dynamic_alloc": True}
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, options=options)
    host.add("plain", two_layers(), profiles=SMALL_AND_LARGE, strategy="user_managed")
    host.start(strategy="static")
    assert_right(host.infer("m", x=rows(2048)), rows(2048))
    assert host.memory().by_kind[Kind.ACTIVATION] == 0
    figures = host.memory("m")
    assert figures.peak_committed_bytes > figures.persisting_committed_bytes + 2 * MIB
    host.infer("plain", x=rows(2048))
    assert host.memory().by_kind[Kind.ACTIVATION] > 2 * MIB

    host.add("m", two_layers(), strategy="static", options=options)
    with pytest.raises(
        ConfigError, match="force_dynamic_alloc: conflicts with the strategy static"
    ):
        host.start()


@on_all
def test_const_shape_fixes_every_axis_at_opt(host, device):
    graph = "g (float[N, 4] x) => (float[N, 4] y) {s = Shape(x) a = Reshape(x, s) y = Neg(a)}"
    profiles = [{"dims": {"N": [1, 2, 8]}}]
    host.add("m", graph, profiles=profiles, options={"const_shape": True})
    host.add("free", graph, profiles=profiles)
    assert host.start().model("m").signature.inputs[0].wire_shape == [2, 4]
    assert (host.infer("m", x=np.ones((2, 4), "f")).outputs["y"] == -1).all()
    with pytest.raises(InvalidRequestError, match=r"got \[3, 4\], expected \[2, 4\]"):
        host.infer("m", x=np.ones((3, 4), "f"))
    if device == "cpu":
        assert "Shape" in compiled_operators(host, "free")
        assert "Shape" not in compiled_operators(host)
    else:
        built = host.repository.servables["m"].artifact("1").compiled.description
        assert built.ranges == ({"x": ((2, 2, 2), (4, 4, 4))},)


@pytest.mark.parametrize(
    ("profiles", "message"), [([], r"'x' takes \[any, 256\]"), (SMALL_AND_LARGE, "there are 2")]
)
def test_const_shape_needs_one_shape(host, profiles, message):
    host.add("m", two_layers(), profiles=profiles, options={"const_shape": True})
    with pytest.raises(ConfigError, match=f"options.const_shape: .*{message}"):
        host.start()


@pytest.mark.parametrize("device", ["cpu", "double"])
def test_fake_next_exec_sets_up_without_computing(host, device, monkeypatch, tmp_path):
    runs, real_run = [], OnnxRuntimeEngine.run
    monkeypatch.setattr(OnnxRuntimeEngine, "run", lambda *x: runs.append(1) or real_run(*x))

    def runs_to_load(is_faked):
        def count():
            return len(runs) if device == "cpu" else sys.modules["fake_gpu"].gpu.enqueues

        before = count()
        host.start(cache_dir=tmp_path / "cache", options={"fake_next_exec": is_faked})
        return count() - before

    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, batching={"enabled": False})
    assert runs_to_load(False) >= 2
    measured = host.model("m").footprint
    assert runs_to_load(False) >= 2
    assert host.memory().pool_bytes == 0
    assert bool(runs_to_load(True)) == (device == "cpu")  # which has to measure it once
    assert runs_to_load(True) == 0
    footprint, held_bytes = host.model("m").footprint, host.memory().committed_bytes
    assert (footprint.lease_bytes, footprint.io_bytes) == (measured.lease_bytes, measured.io_bytes)
    assert host.memory().pool_bytes == measured.lease_bytes
    assert_right(host.infer("m", x=rows(2048)), rows(2048))
    assert host.memory().committed_bytes == held_bytes


@on_all
@pytest.mark.parametrize("is_on", [True, False])
def test_the_first_run_is_checked_once(host, caplog, is_on):
    graph = "g (float[2] x) => (float[2] y) {a = Neg(x) y = Log(a)}"
    host.add("m", graph, options={} if is_on else {"var_sanity_check_first_run": False})
    host.start().infer("m", x=np.ones(2, "f"))
    assert caplog.text.count("output 'y' has NaN or infinity in 2 of 2 values") == is_on


def test_a_first_run_under_traffic_is_checked_and_a_wrong_shape_still_serves(host, caplog):
    graph = "g (float[3, N] x, int64[K] to) => (float[2, 3] y) {y = Reshape(x, to)}"
    host.add("m", graph)
    host.start()
    assert "first run" not in caplog.text
    for _ in range(2):
        answer = host.infer("m", x=np.ones((3, 2), "f"), to=np.array([6, 1]))
    assert answer.outputs["y"].shape == (6, 1)
    assert caplog.text.count("output 'y' has the shape [6, 1], and declares [2, 3]") == 1


@pytest.mark.parametrize("device", ["double"])
def test_an_unwritten_output_fails_the_load(host):
    sys.modules["fake_gpu"].gpu.unwritten_output = "y"
    host.add("m", two_layers())
    with pytest.raises(UnsupportedModelError, match="left output 'y' unwritten"):
        host.start()
    assert host.start(options={"var_sanity_check_first_run": False}).model("m")


@pytest.mark.parametrize(
    ("settings", "options", "operators"),
    [
        ({"optimization_level": "debug"}, {}, ["Identity", "Conv", "Relu"]),
        ({"optimization_level": "extreme"}, {"graph_opt_level": 0}, ["Identity", "Conv", "Relu"]),
        ({"optimization_level": "debug"}, {"graph_opt_level": 1}, ["Conv", "Relu"]),
        ({}, {"graph_opt_level": -2}, ["com.microsoft.FusedConv"]),
        ({}, {"enable_nchw88": False}, ["com.microsoft.FusedConv"]),
    ],
)
def test_how_far_onnx_runtime_optimises(host, settings, options, operators):
    host.add("m", convolution(), options=options)
    assert compiled_operators(host.start(device=settings)) == operators


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the layout is for x86")
def test_channels_are_blocked_by_default(host):
    host.add("m", convolution())
    assert "com.microsoft.nchwc.Conv" in compiled_operators(host.start())


def test_a_models_option_beats_the_servers(host):
    host.add("m", convolution(), options={"enable_nchw88": False})
    host.add("own", convolution(), options={"graph_opt_level": 1})
    host.start(options={"graph_opt_level": 0})
    assert compiled_operators(host)[0] == "Identity"
    assert compiled_operators(host, "own")[0] == "Conv"


@pytest.mark.parametrize("device", ["double"])
def test_a_negative_level_is_checked_against_the_unoptimised_model(host, tmp_path):
    sys.modules["fake_gpu"].gpu.output_error = 0.1
    host.add("m", two_layers(), options={"graph_opt_level": 2})
    host.start(cache_dir=tmp_path / "cache")
    host.add("m", two_layers(), options={"graph_opt_level": -2})
    with pytest.raises(
        UnsupportedModelError, match=r"graph_opt_level: .*error of 0\.1 \(on cuda:0"
    ):
        host.start(cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("prepacks", [True, False])
def test_weights_stay_as_the_file_has_them_unless_they_are_prepacked(host, monkeypatch, prepacks):
    kept = []  # whether the session still had its file's pages, once it was made

    def detach(path):
        kept.append(str(path) in [each.path for each in psutil.Process().memory_maps()])
        detach_mappings(path)

    monkeypatch.setattr("trtserve.backends.onnxruntime.backend.detach_mappings", detach)
    host.add("m", two_layers(), options={"weight_preprocess": prepacks})
    host.start()
    assert kept == [not prepacks]
    assert_right(host.infer("m", x=rows(8)), rows(8))


@pytest.mark.parametrize("is_on", [True, False])
def test_outputs_are_written_into_the_servers_arrays(host, is_on):
    graph = "g (float[N, 256] x) => (float[N, 256] y) {y = Neg(x)}"
    host.add("m", graph, options={"force_output_use_user_specified_memory": is_on})
    host.start(streams=1).infer("m", x=rows(4096))
    host.device.trim()
    answers = [host.infer("m", x=rows(4096, seed)) for seed in range(3)]
    for seed, answer in enumerate(answers):
        np.testing.assert_array_equal(answer.outputs["y"], -rows(4096, seed))
    host.device.trim()
    host.infer("m", x=rows(4096))
    assert (host.memory().pool_bytes < MIB) == is_on


def test_supplied_outputs_give_way_where_their_shapes_depend_on_the_data(host, caplog):
    graph = """g (float[N] x, int64[1] i) => (int64[1, M] y, float[1] z, float[N] same) {
        y = NonZero(x) z = Gather(x, i) same = Identity(x)}"""
    host.add("m", graph, options={"force_output_use_user_specified_memory": True})
    host.start()
    for values in ([1, 0, 1], [0, 2, 3]):
        answer = host.infer("m", x=np.array(values, "f"), i=np.array([2]))
    assert (answer.outputs["z"], answer.outputs["same"].tolist()) == (3, [0, 2, 3])
    with pytest.raises(InvalidRequestError, match="out of data bounds"):
        host.infer("m", x=np.ones(3, "f"), i=np.array([9]))
    assert "depend on the data" not in caplog.text
    assert host.infer("m", x=np.ones(3, "f"), i=np.array([0])).outputs["y"].tolist() == [[0, 1, 2]]
    assert "depend on the data" in caplog.text


def test_blocks_that_are_set_up_ahead_keep_to_the_plan_and_the_pool(host, monkeypatch):
    monkeypatch.setattr("trtserve.repository.pacing.load_width", lambda: 1)
    for name in "ab":
        host.add(name, two_layers(), profiles=SMALL_AND_LARGE, options={"fake_next_exec": True})
    (plan,) = host.plans(1)
    assert host.start(1, cache_dir=host.folder / ".cache", memory_budget="1GiB")
    assert host.memory().peak_committed_bytes <= plan.total_bytes

    host.add("a", two_layers(), options={"fake_next_exec": True})
    host.add("b", two_layers(), profiles=SMALL_AND_LARGE, options={"force_dynamic_alloc": True})
    limit = {"memory_pool_size": "8KiB"}
    assert host.start(device=limit).memory().pool_bytes <= 8 << 10
    assert host.plans(device=limit)[0].models[1].profiles[1].optimal_batch_size == 2048
