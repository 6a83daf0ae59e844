"""The TensorRT adapter's own behaviour. Most of it needs the double, to steer or to count."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.devices import ON_CUDA
from tests.support.harness import TRTSERVE, Server, run_command, tensor
from tests.support.paths import ROOT
from tests.support.plans import GRAPHS, allocated_bytes, configure, prebuild, repeat
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    WEIGHTS,
    assert_right,
    rows,
    send_mixed_traffic,
    two_layers,
)
from trtserve.errors import ConfigError, OutOfMemoryError, UnsupportedModelError
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy


@pytest.fixture
def device():
    return "double"


@pytest.mark.parametrize("device", ON_CUDA)
def test_a_plan_brings_its_signature_and_profiles(host, tmp_path):
    config = {"axes": {"x": ["rows", None]}, "profiles": [{"index": 1, "strategy": "static"}]}
    prebuild(host, tmp_path, config)
    model = host.start().model("m")
    assert [(spec.name, spec.wire_shape) for spec in model.signature.inputs] == [("x", [-1, 256])]
    assert model.signature.inputs[0].axes[0].name == "rows"
    assert [(each.name, each.strategy, each.describe("x")) for each in model.profiles] == [
        ("0", "user_managed", "[1..8, 256]"),
        ("1", "static", "[9..2048, 256]"),
    ]
    assert model.batching.enabled
    send_mixed_traffic(host, ["m"])

    for entry, message in [
        ({"index": 2}, "the plan has no profile 2. It has 2"),
        ({"dims": {"rows": 4}}, "a prebuilt plan brings its own ranges"),
        ({"name": "1"}, "two are named '1'"),
    ]:
        configure(host, {"profiles": [entry]})
        with pytest.raises(ConfigError, match=message):
            host.start()


@pytest.mark.parametrize("device", ON_CUDA)
def test_an_engine_file_with_a_json_prefix_loads_and_a_cut_one_is_refused(host, tmp_path):
    path = prebuild(host, tmp_path, suffix=".engine")
    plan, metadata = path.read_bytes(), json.dumps({"names": {"0": "é"}}).encode()
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + plan)
    repeat(host.start(), "m", 3, times=1)
    for content, message in [
        (plan[: len(plan) // 2], "can't load this plan. A plan loads only if it is whole"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            host.start()


def test_the_lean_runtime_serves_plans_and_says_that_it_cannot_build(host, tmp_path):
    prebuild(host, tmp_path)
    repeat(host.start(backend="tensorrt-lean"), "m", 3, times=1)
    host.add("source", two_layers())
    with pytest.raises(UnsupportedModelError, match=r"Serve the model as \.engine or \.plan"):
        host.start(backend="tensorrt-lean")


@pytest.mark.parametrize(
    ("knob", "value", "cause"),
    [
        ("version", "11.1.0.106", "not compatible with this version"),
        ("compute_capability", (9, 0), "incompatible device"),
    ],
)
def test_a_plan_from_elsewhere_says_how_to_rebuild(host, gpu, tmp_path, knob, value, cause):
    prebuild(host, tmp_path)
    setattr(gpu, knob, value)
    result = run_command("serve", host.folder, "--device", "cuda:0", "--port", "0")
    assert result.returncode == 2
    assert "Rebuild it here (`trtexec" in result.stderr
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_host_code_runs_only_where_the_config_allows_it(host, gpu, tmp_path):
    gpu.needs_host_code = True
    prebuild(host, tmp_path)
    with pytest.raises(UnsupportedModelError, match="put `allow_host_code: true` in its config"):
        host.start()
    configure(host, {"allow_host_code": True})
    repeat(host.start(), "m", 3, times=1)


def test_listed_plugins_are_loaded_before_the_plan(host, gpu, tmp_path):
    gpu.needs_plugin = "libmine.so"
    prebuild(host, tmp_path)
    with pytest.raises(UnsupportedModelError, match="List its library under `plugins:`"):
        host.start()
    configure(host, {"plugins": "libmine.so"})
    with pytest.raises(ConfigError, match=r"plugins: .*libmine\.so can't be read"):
        host.start()
    library = host.folder / "m" / "libmine.so"
    library.write_text("not a library")
    with pytest.raises(ConfigError, match=r"libmine\.so can't be loaded"):
        host.start()
    command = ["cc", "-shared", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=b"void getCreators(void) {}", check=True)
    repeat(host.start(), "m", 3, times=1)
    subprocess.run(command, input=b"void getCreators(void) {} int newer;", check=True)
    with pytest.raises(ConfigError, match=r"libmine\.so has changed since it was loaded"):
        host.repository.load("m").result()


def test_a_layout_that_is_not_linear_is_refused(host, gpu, tmp_path):
    gpu.vectorized = True
    prebuild(host, tmp_path)
    with pytest.raises(UnsupportedModelError, match="input 'x': is laid out as"):
        host.start()


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_contexts_get_their_real_strategy_and_the_ledger_equals_the_device(host, gpu, backend):
    profiles = [
        {"strategy": strategy, "dims": {"N": [4 * index + 1, 4 * index + 1, 4 * index + 4]}}
        for index, strategy in enumerate(Strategy)
    ]
    host.add("m", two_layers(), profiles=profiles, contexts=2)
    host.start(backend=backend)
    for count in (1, 5, 9):
        repeat(host, "m", count, times=1)
    made = gpu.contexts_by_strategy
    assert (made["STATIC"], made["ON_PROFILE_CHANGE"], gpu.live_contexts) == (2, 2, 6)
    device = host.memory()
    assert allocated_bytes(host) == gpu.used_bytes
    assert device.observed_bytes == gpu.cards[0].process_bytes
    assert 0 <= device.peak_committed_bytes - gpu.peak_bytes <= device.by_kind[Kind.OVERHEAD]
    assert device.pinned_host_bytes == gpu.pinned_bytes
    assert WEIGHTS.nbytes <= device.by_kind[Kind.WEIGHTS] < 2 * WEIGHTS.nbytes
    assert device.by_kind[Kind.CONTEXT] > 0
    host.close()
    assert (gpu.used_bytes, gpu.pinned_bytes, gpu.live_contexts, gpu.primary_refs) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    "switch", ["new_then_free", "free_then_new", "never_shrinks", "at_enqueue"]
)
def test_the_books_hold_however_tensorrt_switches_profiles(host, gpu, switch):
    """NVIDIA documents none of this, nor whether a first enqueue allocates."""
    gpu.switch, gpu.first_enqueue_bytes = switch, 100_000
    later_first = [{"strategy": "user_managed", "dims": {"N": 4096}}, *SMALL_AND_LARGE]
    host.add("m", two_layers(), strategy="on_profile_change", profiles=later_first)
    send_mixed_traffic(host.start(), ["m"])
    assert allocated_bytes(host) == gpu.used_bytes
    device = host.memory()
    assert 0 <= device.peak_committed_bytes - gpu.peak_bytes <= device.by_kind[Kind.OVERHEAD]
    assert host.memory("m").by_kind[Kind.ACTIVATION] > 0


@pytest.mark.parametrize("strategy", list(Strategy))
def test_an_allocation_that_nothing_was_reserved_for_is_refused_and_retried(host, gpu, strategy):
    host.add("m", two_layers(), strategy=strategy, profiles=SMALL_AND_LARGE)
    host.start(memory_budget="200MiB")
    gpu.first_enqueue_bytes = 5 << 20  # which the load hasn't seen
    repeat(host, "m", 3, times=1)
    assert host.memory("m").by_kind[Kind.CONTEXT] >= 5 << 20

    gpu.first_enqueue_bytes = 500 << 20
    host.start(memory_budget="2GiB")  # more than a load's slack
    repeat(host, "m", 3, times=1)
    assert allocated_bytes(host) == gpu.used_bytes


def test_without_nvml_the_driver_gives_the_gauges(host, gpu):
    gpu.has_nvml = False
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    device = host.start().memory()
    assert (device.total_bytes, device.observed_bytes) == (gpu.total_bytes, None)
    assert device.free_bytes == gpu.cards[0].free_bytes


@pytest.mark.parametrize("device", ON_CUDA)
def test_streamed_weights_leave_the_device(host, device):
    shares = {"whole": False, "none": True, "half": "50%"}
    for name, share in shares.items():
        host.add(name, two_layers(), weight_streaming=share, **GRAPHS)
    host.start()
    for name in shares:
        repeat(host, name, 3, times=6)
    whole, none, half = (host.memory(name).weights_bytes for name in shares)
    # A real TensorRT keeps whole tensors, and this model has one.
    assert none < half < whole if device == "double" else none <= half <= whole
    assert none <= whole - WEIGHTS.nbytes / 2
    assert [host.model(name).engine.replays for name in shares] == [True, False, False]


def test_each_recurring_shape_keeps_a_graph_in_a_context_of_its_own(host, gpu):
    gpu.fail_every = 0  # each failure costs a context, which this counts
    host.add("m", two_layers(), **GRAPHS)
    host.start(streams=1, graphs=2)
    host.infer("m", x=rows(2048))  # so that the stream's blocks stay put
    for _ in range(5):
        repeat(host, "m", 1, times=1)
        repeat(host, "m", 2, times=1)
    enqueues, allocations = gpu.enqueues, gpu.allocations
    for count in (1, 2, 1, 2):
        repeat(host, "m", count, times=2)
    assert (gpu.enqueues, gpu.allocations) == (enqueues, allocations)
    assert (gpu.captures, gpu.live_graphs, gpu.live_contexts) == (2, 2, 4)

    for count in [1, 2, 3, 4] * 10:  # more shapes than places: those that have one keep it
        repeat(host, "m", count, times=1)
    for count in [1, 2, 3, 3, 3] * 10:
        repeat(host, "m", count, times=1)
    assert (gpu.captures, gpu.allocations) == (2, allocations)

    for count in [2, 3] * 40:  # the one that is no longer used goes
        repeat(host, "m", count, times=1)
    assert (gpu.captures, gpu.live_graphs, gpu.live_contexts) == (3, 2, 4)
    launches = gpu.graph_launches
    repeat(host, "m", 2, times=1)
    repeat(host, "m", 1, times=1)
    assert gpu.graph_launches == launches + 1
    host.close()
    assert gpu.live_graphs == 0


@pytest.mark.parametrize("strategy", list(Strategy))
def test_a_graph_is_dropped_when_its_addresses_move(host, gpu, strategy):
    host.add("m", two_layers(), strategy=strategy, **GRAPHS)
    host.add("neighbour", two_layers(), profiles=SMALL_AND_LARGE)
    repeat(host.start(streams=1), "m", 4, times=6)
    assert gpu.captures == 1
    repeat(host, "neighbour", 2048, times=1)  # the stream's blocks are replaced
    repeat(host, "m", 4, times=4)
    assert (gpu.captures, gpu.live_graphs) == (2, 1)


def test_a_context_with_its_own_block_keeps_only_its_latest_graph(host, gpu):
    host.add("m", two_layers(), strategy="on_profile_change", contexts=1, **GRAPHS)
    host.start(streams=1)
    for count in (100, 4, 5, 100):
        repeat(host, "m", count, times=4)
    assert (gpu.captures, gpu.live_graphs, gpu.live_contexts) == (4, 1, 1)


def test_runs_go_on_without_graphs_when_capture_fails(host, gpu, caplog):
    gpu.fail_captures = True
    host.add("m", two_layers(), **GRAPHS)
    host.start(streams=1)
    for count in range(8, 3, -1):
        repeat(host, "m", count, times=6)
    assert (gpu.graph_launches, gpu.live_graphs) == (0, 0)
    assert caplog.text.count("runs without CUDA graphs") == 1


def test_graphs_are_off_unless_asked_for(host, gpu):
    host.add("m", two_layers(), strategy="static", profiles=SMALL_AND_LARGE)
    repeat(host.start(streams=1), "m", 4, times=8)
    assert gpu.captures == 0


def test_a_fatal_error_answers_its_caller_and_ends_the_server(host, gpu):
    gpu.fault_on_value = 666
    host.add("m", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    command = [*TRTSERVE, "serve", host.folder, "--device", "cuda:0", "--port", "0"]
    with subprocess.Popen(
        [*command, "--log-format", "json"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            server = Server(process)
            server.wait_for_log("ready")
            with server.http:
                assert server.post("m", tensor("x", "FP32", [0], [])).status_code == 400
                assert server.post("m", tensor("x", "FP32", [1], [1])).status_code == 200
                response = server.post("m", tensor("x", "FP32", [1], [666]))
            assert response.status_code == 503
            assert "CUDA_ERROR_ILLEGAL_ADDRESS" in response.json()["error"]
            assert process.wait(timeout=60) == 1
            assert "from which no process recovers" in process.stderr.read()
        finally:
            process.kill()


def test_auto_takes_the_gpu_unless_something_speaks_against_it(host, gpu, caplog):
    caplog.set_level("INFO")
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    assert host.start(device="auto").device.info.id == "cuda:0"
    assert "device auto: chose cuda:0" in caplog.text

    host.add("other", two_layers(), device="cpu")
    assert [each.info.id for each in host.start(device="auto").devices] == ["cuda:0", "cpu"]

    host.add("m", two_layers(), device="cpu")
    assert [each.info.id for each in host.start(device="auto").devices] == ["cpu"]

    shutil.rmtree(host.folder / "other")
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.close()
    gpu.has_driver = False
    assert host.start(device="auto").device.info.id == "cpu"
    assert "because there is no NVIDIA driver" in caplog.text
    for settings in ({"device": "cuda:0"}, {"device": "auto", "backend": "tensorrt-rtx"}):
        with pytest.raises(ConfigError, match="cuda:0 can't be used: there is no NVIDIA driver"):
            host.start(**settings)


def test_the_batching_check_sends_no_index_that_may_be_out_of_range(host, gpu):
    graph = "g (int64[N, 4] x) => (float[N, 4] y) <float[2] table = {5, 7}> {y = Gather(table, x)}"
    host.add("m", graph, profiles=[{"dims": {"N": [1, 2, 9]}}])
    assert host.start(cache_dir=host.folder / ".cache").model("m").batching.enabled
    assert gpu.undefined_runs == 0


def test_a_budget_for_one_large_block_is_shared_without_reallocating(host, gpu):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, batching={"enabled": False})
    host.start(streams=1).infer("m", x=rows(2048))
    host.start(streams=4, memory_budget=host.memory().committed_bytes * 5 // 4)
    allocations = gpu.allocations
    for answer in host.at_once([("m", {"x": rows(2048)})] * 40):
        assert_right(answer, rows(2048))
    assert gpu.allocations - allocations < 20


def test_a_request_that_was_refused_leaves_no_mark(host, gpu):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start(streams=1, memory_budget="100MiB").infer("m", x=rows(1))
    gpu.first_enqueue_bytes = 1 << 30
    with pytest.raises(OutOfMemoryError, match=r"needs at least 1\.0 GiB"):
        host.infer("m", x=rows(100))
    gpu.first_enqueue_bytes = 0
    repeat(host, "m", 100, times=1)
    allocations = gpu.allocations
    repeat(host, "m", 1, times=5)
    assert gpu.allocations == allocations
    assert host.model("m").needs.sizes[1].spare_bytes == 0


def test_a_model_does_not_stop_serving_to_build_its_successor(host):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, strategy="static", contexts=2)
    budget_bytes = host.start().memory().committed_bytes + (10 << 20)
    host.start(memory_budget=budget_bytes)
    host.add("m", two_layers(), profiles=[{"dims": {"N": [1, 2, 77]}}])
    with pytest.raises(OutOfMemoryError, match="compile it first"):
        host.repository.load("m").result()
    assert host.model("m").stats.loads == 1
    repeat(host, "m", 100, times=1)


def test_an_input_with_a_default_is_a_weight(host):
    host.add("m", "g (float[2] x, float[2] k = {1, 2}) => (float[2] y) {y = Mul(x, k)}")
    assert [spec.name for spec in host.start().model("m").signature.inputs] == ["x"]
    assert host.infer("m", x=np.float32([3, 3])).outputs["y"].tolist() == [3, 6]


def test_the_benchmark_runs_through(host, monkeypatch):
    """On the double its figures mean nothing, so they aren't looked at."""
    monkeypatch.setenv("FAKE_GPU", json.dumps({"fail_every": 0}))  # a bare loop doesn't retry
    path = host.add("m", two_layers())
    command = [sys.executable, "-m", "benchmarks.speed.bare_tensorrt", path]
    command += ["--seconds", "0.1", "--rounds", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "server, 8 connections" in result.stdout
