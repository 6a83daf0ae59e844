"""Two GPUs, and the CPU beside them. All of it is on the double."""

import json
import sys

import pytest

from tests.support.devices import available
from tests.support.harness import run_command, serving, write_model
from tests.support.plans import allocated_bytes
from tests.support.two_layers import WEIGHTS, assert_right, rows, two_layers
from trtserve.errors import ConfigError, OutOfMemoryError, UnavailableError, UnsupportedModelError

BOTH = {"enable_multi_gpu": True}
SMALL = {"profiles": [{"dims": {"N": [1, 1, 2]}}]}


@pytest.fixture
def device():
    return "double"


@pytest.fixture
def gpu(gpu):
    gpu.device_count = 2
    return gpu


@pytest.fixture
def one_each(host, gpu):
    """A budget in which a GPU holds one such model."""
    gpu.engine_overhead_bytes = 8 << 20  # so that sharing a granule doesn't make room for two
    host.add("a", two_layers(), **SMALL)
    return {"memory_budget": host.plans()[0].least_bytes + (16 << 10)}


def places(host):
    servables = host.repository.servables.values()
    return {each.name: [device.info.id for device in each.copies] for each in servables}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"device_id": 1}, ["cuda:1"]),
        (BOTH, ["cuda:0", "cuda:1"]),
        (BOTH | {"device_id": 1}, ["cuda:1", "cuda:0"]),
        (BOTH | {"preferred_gpu_ids": [1]}, ["cuda:1"]),
        (BOTH | {"preferred_gpu_ids": [1, 0]}, ["cuda:1", "cuda:0"]),
    ],
)
def test_a_model_goes_to_the_first_gpu(host, gpu, settings, expected):
    host.add("a", two_layers(), **SMALL)
    assert [each.info.id for each in host.start(device=settings).devices] == expected
    assert_right(host.infer("a", x=rows(2)), rows(2))
    first = int(expected[0][-1])
    assert gpu.used_bytes_on(first) == allocated_bytes(host) > 0
    assert gpu.used_bytes_on(1 - first) == gpu.enqueues_on(1 - first) == 0


def test_the_next_goes_where_there_is_room_as_planned(host, one_each):
    host.add("b", two_layers(), **SMALL)
    plans = host.plans(device=BOTH, **one_each)
    assert [(x.fits, [m.model for m in x.models]) for x in plans] == [(True, ["a"]), (True, ["b"])]
    assert places(host.start(device=BOTH, **one_each)) == {"a": ["cuda:0"], "b": ["cuda:1"]}
    assert_right(host.infer("b", x=rows(2)), rows(2))
    assert [each.scheduler.memory_refusals for each in host.devices] == [0, 0]

    host.add("c", two_layers(), **SMALL)
    with pytest.raises(OutOfMemoryError, match=r"(?s)on cuda:0, .*needs.*on cuda:1, .*needs"):
        host.repository.load("c").result()
    host.close()
    assert [each.fits for each in host.plans(device=BOTH, **one_each)] == [True, False]


def test_nothing_is_evicted_while_a_gpu_has_room_and_then_the_least_recent(host, one_each):
    for name in "bc":
        host.add(name, two_layers(), **SMALL)
    host.start(device=BOTH, load="on-demand", **one_each)
    for name in "aba":
        host.infer(name, x=rows(1))
    assert places(host) == {"a": ["cuda:0"], "b": ["cuda:1"], "c": []}
    assert_right(host.infer("c", x=rows(1)), rows(1))
    assert places(host) == {"a": ["cuda:0"], "b": [], "c": ["cuda:1"]}


def test_replicas_share_the_traffic_and_leave_together(host, gpu, one_each):
    host.add("a", two_layers(), replicas=2, batching={"enabled": False}, **SMALL)
    host.add("b", two_layers(), device="cuda:1", **SMALL)
    host.start(device=BOTH, load="on-demand", **one_each)
    requests = [("a", {"x": rows(2, seed)}) for seed in range(40)]
    for (_, inputs), answer in zip(requests, host.at_once(requests), strict=True):
        assert_right(answer, inputs["x"])
    runs = host.repository.servables["a"].stats["1"].runs
    assert sorted(device for device, _, _ in runs) == ["cuda:0", "cuda:1"]
    host.infer("b", x=rows(1))
    assert places(host) == {"a": [], "b": ["cuda:1"]}
    host.devices[0].trim()
    assert gpu.used_bytes_on(0) == 0


def test_a_replica_that_does_not_fit_leaves_none_behind(host, gpu, one_each):
    host.start(device=BOTH | {"preferred_gpu_ids": [1, 0]}, **one_each)
    host.add("b", two_layers(), replicas=2, **SMALL)
    with pytest.raises(OutOfMemoryError, match="on cuda:1, "):
        host.repository.load("b").result()
    assert gpu.used_bytes_on(0) == 0


def test_a_reload_moves_to_a_gpu_with_room_and_a_bad_one_changes_nothing(host, one_each):
    host.start(device=BOTH, **one_each)
    host.add("a", two_layers(), contexts=1, **SMALL)
    host.repository.load("a").result()
    assert places(host) == {"a": ["cuda:1"]}
    (host.folder / "a/1/model.onnx").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="is not an ONNX model"):
        host.repository.load("a").result()
    assert_right(host.infer("a", x=rows(2)), rows(2))


def test_gpus_of_different_models_each_get_a_plan(host, gpu, tmp_path):
    gpu.devices = [{}, {"name": "Another", "compute_capability": (8, 6)}]
    host.add("a", two_layers(), replicas=2, **SMALL)
    host.start(device=BOTH, cache_dir=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/*/*/files/model.plan"))) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [({"replicas": 2}, "replicas: got 2"), ({"device": "cuda:1"}, "device: got cuda:1")],
)
def test_a_gpu_that_the_server_does_not_use_is_named(host, gpu, config, message):
    host.add("a", two_layers(), **config)
    with pytest.raises(UnsupportedModelError, match=f":1: {message}, and the server uses only"):
        host.start()
    with pytest.raises(ConfigError, match="there is no GPU 5"):
        host.start(device=BOTH | {"preferred_gpu_ids": [0, 5]})


def test_a_server_on_two_gpus_and_the_cpu(tmp_path):
    write_model(tmp_path, "both", two_layers(), SMALL | {"replicas": 2})
    write_model(tmp_path, "host", two_layers(), {"device": "cpu"})
    (tmp_path / "s.yaml").write_text("sources: .\ndevice: {enable_multi_gpu: true}")
    arguments, devices = (
        ["--config", tmp_path / "s.yaml", "--device", "cuda"],
        ["cuda:0", "cuda:1", "cpu"],
    )
    with available("double"):
        sys.modules["fake_gpu"].gpu.device_count = 2
        plan = json.loads(run_command("plan", *arguments, "--json").stdout)
        with serving(*arguments) as server:
            for name in ("both", "host"):
                y = server.infer(name, {"x": rows(2)})[0]["y"]
                assert (y == (rows(2) @ WEIGHTS).clip(0) @ WEIGHTS).all()
            assert server.metadata("host")["platform"] == "onnxruntime_onnx"
            memory, catalog = server.memory(), server.http.get("/v2/capabilities").json()
            assert server.metric("runs_total", model="host", device="cpu") == 1
            assert server.metric("model_loads_total", model="both") == 1
            assert server.metric("model_memory_committed_bytes", device="cuda:1") > 0
            assert server.http.post("/v2/memory/trim").json()["freed_bytes"] > 0
    for report in (memory, plan):
        assert [each["device"] for each in report["devices"]] == devices
        assert [each["device"] for each in report["models"]] == devices
    assert plan["total_bytes"] == sum(each["total_bytes"] for each in plan["devices"])
    assert [each["devices"] for each in catalog["backends"]] == [devices[:2], ["cpu"]]


def test_a_reload_that_fits_nowhere_beside_the_old_copy_evicts_no_other(host, one_each):
    host.add("b", two_layers(), **SMALL)
    host.start(device=BOTH, load="on-demand", **one_each)
    for name in "ab":
        host.infer(name, x=rows(1))
    host.add("b", two_layers(), contexts=1, **SMALL)
    host.repository.load("b").result()
    assert places(host) == {"a": ["cuda:0"], "b": ["cuda:1"]}


def test_every_replica_comes_back_after_a_failed_reload(host, gpu, one_each):
    host.add("a", two_layers(), replicas=2, **SMALL)
    host.start(device=BOTH, **one_each)
    host.add("a", two_layers(), replicas=2, options={"fake_next_exec": True}, **SMALL)
    gpu.unwritten_output = "y"
    with pytest.raises(UnsupportedModelError, match="unwritten"):
        host.repository.load("a").result()
    assert host.repository.servables["a"].stats["1"].loads == 2
    assert places(host) == {"a": ["cuda:0", "cuda:1"]}


def test_nothing_is_evicted_for_one_replica_if_another_cannot_fit(host, one_each):
    host.add("b", two_layers(), pinned=True, **SMALL)
    host.add("c", two_layers(), replicas=2, **SMALL)
    host.start(device=BOTH, load="on-demand", **one_each)
    for name in "ab":
        host.infer(name, x=rows(1))
    with pytest.raises(UnavailableError, match="on cuda:1, holding it"):
        host.infer("c", x=rows(1))
    assert places(host) == {"a": ["cuda:0"], "b": ["cuda:1"], "c": []}


def test_a_model_comes_back_as_it_was_on_a_gpu_of_another_model(host, gpu, one_each):
    gpu.devices = [{}, {"name": "Another", "compute_capability": (8, 6)}]
    host.add("b", two_layers(), device="cuda:0", pinned=True, **SMALL)
    host.plans(device=BOTH, load="on-demand")
    host.start(device=BOTH, load="on-demand", **one_each).infer("a", x=rows(1))
    host.add("a", "g (float[N, 256] x) => (float[N, 256] y) {y = Neg(x)}", **SMALL)
    host.infer("b", x=rows(1))
    assert_right(host.infer("a", x=rows(2)), rows(2))
    assert places(host) == {"a": ["cuda:1"], "b": ["cuda:0"]}


def test_a_build_takes_the_gpu_with_most_room(host, gpu, tmp_path):
    gpu.devices = [{"total_bytes": 64 << 20}]
    host.add("a", two_layers(), **SMALL)
    host.start(device=BOTH, cache_dir=tmp_path / "cache")
    (plan,) = tmp_path.glob("cache/*/*/files/model.plan")
    assert sys.modules["fake_gpu"].read_header(plan)["visible_devices"] == "1"
    assert places(host) == {"a": ["cuda:0"]}


def test_a_plan_on_demand_keeps_pinned_models_apart_and_lets_the_rest_move(host, gpu, one_each):
    def planned(**settings):
        plans = host.plans(device=BOTH, **settings)
        return [(each.fits, [model.model for model in each.models]) for each in plans]

    assert planned(load="on-demand", **one_each) == [(True, ["a"]), (True, ["a"])]
    for name in "ab":
        host.add(name, two_layers(), pinned=True, **SMALL)
    assert planned(load="on-demand", **one_each) == [(True, ["a"]), (True, ["b"])]
    gpu.devices = [{"name": "Tiny", "total_bytes": 64 << 10}]
    assert planned() == [(True, ["a", "b"])]


def test_a_cpu_beside_a_large_gpu_keeps_within_the_host(host, gpu):
    host.add("a", two_layers(), **SMALL)
    host.add("b", two_layers(), device="cpu")
    gpu.total_bytes = 1 << 50
    _, cpu = host.start(memory_budget="500TiB", device={"memory_pool_size": "400TiB"}).devices
    assert cpu.budget.limit_bytes < cpu.backend.gauges().total_bytes
