"""Loading, evicting, swapping and unloading, on real servers."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.builds import held_build
from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.lookups import MIB, UP_TO_FOUR, X, control, lookup, write_lookups


def answer(server, name):
    return server.post(name, X).raise_for_status().json()["outputs"][0]["data"][0]


def loaded(server):
    return sorted(each["model"] for each in server.memory()["models"])


def index(server):
    rows = server.http.post("/v2/repository/index").raise_for_status().json()
    return [tuple(row.values()) for row in rows]


def device(server):
    return server.memory()["devices"][0]


@contextmanager
def steady_traffic(server, name):
    """Yields every answer so far. A request that fails, fails the test."""
    answers, stop = [], threading.Event()

    def send():
        while not stop.is_set() or not answers:
            answers.append(answer(server, name))

    with ThreadPoolExecutor(3) as threads:
        senders = [threads.submit(send) for _ in range(3)]
        try:
            yield answers
        finally:
            stop.set()
        for sender in senders:
            sender.result()


def test_on_demand_loads_once_and_evicts_the_least_recently_used(tmp_path):
    write_lookups(tmp_path, 4, _0={"pinned": True})
    with serving(tmp_path, "--load", "on-demand", "--memory-budget", "13MiB") as server:
        assert server.metadata("1")["inputs"][0]["name"] == "x"
        assert server.http.get("/v2/models/1/ready").status_code == 200
        assert (loaded(server), index(server)) == ([], [("0",), ("1",), ("2",), ("3",)])

        assert at_once(lambda name: answer(server, name), ["0"] * 12) == [0] * 12
        assert server.metric("model_loads_total", model="0") == 1
        assert [answer(server, name) for name in "1213"] == [1, 2, 1, 3]
        assert loaded(server) == ["0", "1", "3"]
        assert index(server)[2] == ("2", "1", "UNAVAILABLE", "evicted; its next request loads it")
        assert server.metric("model_evictions_total", model="2") == 1
        assert server.metric("runs_total", model="2") == 1
        assert not [
            each
            for each in server.samples()
            if "memory" in each.name and each.labels.get("model") == "2"
        ]
        assert 8 * MIB < device(server)["reclaimable_bytes"] < 9 * MIB

        names = list("0123") * 20
        assert at_once(lambda name: answer(server, name), names) == list(map(int, names))
        assert server.metric("model_evictions_total", model="0") == 0
        assert device(server)["peak_committed_bytes"] <= 13 * MIB
        assert server.http.get("/v2/health/ready").status_code == 200


def test_what_can_never_fit_evicts_nothing(tmp_path):
    large = {"strategy": "static", "contexts": 4, "profiles": [{"dims": {"N": [1, 1, MIB]}}]}
    write_lookups(tmp_path, 2, _1=large)
    assert run_command("plan", tmp_path).returncode == 0
    with serving(tmp_path, "--load", "on-demand", "--memory-budget", "13MiB") as server:
        assert answer(server, "0") == 0
        response = server.post("1", X)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        for words in ("needs at least", "can be freed", "budget of 13.0 MiB", "too little"):
            assert words in response.json()["error"]
        assert loaded(server) == ["0"]
        assert server.http.get("/v2/models/1/ready").status_code == 503
        assert server.http.get("/v2/health/ready").status_code == 200


def test_a_large_request_to_an_open_ended_model_evicts_to_make_room(tmp_path):
    write_lookups(tmp_path, 2)
    write_model(tmp_path, "open", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    with serving(tmp_path, "--load", "on-demand", "--memory-budget", "13MiB") as server:
        assert [answer(server, name) for name in "01"] == [0, 1]
        x = np.ones(MIB * 3 // 4, np.float32)  # 3 MiB in, and as much out
        assert (server.infer("open", {"x": x})[0]["y"] == -1).all()
        assert loaded(server) == ["1", "open"]
        with pytest.raises(InferenceServerException, match="needs at least"):
            server.infer("open", {"x": np.ones(4 * MIB, np.float32)})
        assert loaded(server) == ["1", "open"]


def test_a_load_holds_up_nothing_else_and_its_callers_can_time_out(tmp_path):
    cache = tmp_path / ".cache"
    slow = write_model(tmp_path, "slow", lookup(5), {"queue": {"max_size": 1}})
    with (
        held_build(slow, cache) as lock,
        ThreadPoolExecutor(1) as thread,
    ):
        write_model(tmp_path, "warm", lookup(6))
        with serving(tmp_path, "--load", "on-demand", "--cache-dir", cache) as server:
            assert answer(server, "warm") == 6
            response = server.post("slow", X, parameters={"timeout": 1000})
            assert "timeout expired" in response.json()["error"]
            patient = thread.submit(answer, server, "slow")
            while not any(each.value for each in server.samples() if "queue_depth" in each.name):
                assert not patient.done()
            assert "maximum queue size" in server.post("slow", X).json()["error"]
            assert answer(server, "warm") == 6
            assert server.metadata("slow")["outputs"][0]["name"] == "y"
            assert index(server)[0][2] == "LOADING"
            lock.release()
            assert patient.result() == 5


def test_an_unload_waits_for_a_request_that_needs_a_load_and_then_an_eviction(tmp_path):
    cache = tmp_path / ".cache"
    path = write_model(tmp_path, "open", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    flags = "--load", "on-demand", "--memory-budget", "13MiB", "--cache-dir", cache
    with held_build(path, cache) as lock, ThreadPoolExecutor(2) as threads:
        others = [write_model(tmp_path, str(each), lookup(each), UP_TO_FOUR) for each in range(2)]
        for other in others:
            run_command("build", other, "--cache-dir", cache)
        with serving(tmp_path, *flags) as server:
            assert [answer(server, name) for name in "01"] == [0, 1]
            request = threads.submit(server.infer, "open", {"x": np.ones(MIB * 3 // 4, "f")})
            while index(server)[2] == ("open",):
                assert not request.done()
            unload = threads.submit(control, server, "unload", "open")
            index(server)  # a round trip, so that the unload is very likely queued by now
            lock.release()
            assert (request.result()[0]["y"] == -1).all()
            assert (unload.result().status_code, loaded(server)) == (200, ["1"])


def test_a_failed_load_call_leaves_a_cold_model_as_it_was(tmp_path):
    write_model(tmp_path, "m", lookup(1))
    with serving(tmp_path, "--load", "on-demand") as server:
        write_model(tmp_path, "m", lookup(2), version=2).write_bytes(b"half written")
        assert control(server, "load", "m").status_code == 400
        assert answer(server, "m") == 1


def test_an_old_copy_that_could_not_be_brought_back_does_not_make_way(tmp_path):
    cache = tmp_path / ".cache"
    write_model(tmp_path, "m", lookup(1), UP_TO_FOUR)
    with serving(tmp_path, "--memory-budget", "14MiB", "--cache-dir", cache) as server:
        shutil.rmtree(cache)
        write_model(tmp_path, "m", lookup(2), version=2)
        response = control(server, "load", "m")
        assert (response.status_code, "`trtserve build`" in response.json()["error"]) == (503, True)
        assert answer(server, "m") == 1


def test_an_unload_does_not_sit_out_a_batch_that_waits_for_company(tmp_path):
    write_model(
        tmp_path,
        "m",
        "g (float[N] x) => (float[N] y) {y = Neg(x)}",
        {"batching": {"max_delay": "1h"}},
    )
    with serving(tmp_path) as server, ThreadPoolExecutor(1) as thread:
        request = thread.submit(server.post, "m", tensor("x", "FP32", [1], [2]))
        while not server.metric("queue_depth"):
            assert not request.done()
        assert control(server, "unload", "m").status_code == 200
        assert request.result().json()["outputs"][0]["data"] == [-2]


def test_a_broken_model_fails_only_its_own_requests(tmp_path):
    write_model(tmp_path, "good", lookup(1))
    path = write_model(tmp_path, "bad", lookup(2))
    path.write_bytes(path.read_bytes()[:MIB])
    with serving(tmp_path, "--load", "on-demand") as server:
        for _ in range(2):
            response = server.post("bad", X)
            assert (response.status_code, "cut short" in response.json()["error"]) == (503, True)
        assert answer(server, "good") == 1
        write_model(tmp_path, "bad", lookup(2))
        assert control(server, "load", "bad").status_code == 200
        assert answer(server, "bad") == 2


def test_idle_models_are_unloaded_unless_pinned(tmp_path):
    write_lookups(tmp_path, 2, _0={"pinned": True})
    with serving(tmp_path, "--load", "on-demand", "--idle-timeout", "50ms", wait=False) as server:
        server.wait_for_log("ready")
        assert [answer(server, name) for name in "01"] == [0, 1]
        server.wait_for_log("unloaded model '1'")
        assert answer(server, "1") == 1
        assert [server.metric("model_loads_total", model=name) for name in "01"] == [1, 2]
    assert "needs --load on-demand" in run_command("serve", tmp_path, "--idle-timeout", "1h").stderr


def test_an_evicted_model_comes_back_as_it_was_or_without_its_cache(tmp_path):
    path = write_model(tmp_path, "m", lookup(3))
    arguments = "--load", "on-demand", "--idle-timeout", "50ms", "--cache-dir", tmp_path / ".cache"
    with serving(tmp_path, *arguments, wait=False) as server:
        server.wait_for_log("ready")
        assert answer(server, "m") == 3
        server.wait_for_log("unloaded model")
        path.write_bytes(b"half written")
        assert control(server, "load", "m").status_code == 400
        assert answer(server, "m") == 3

        server.wait_for_log("unloaded model")
        write_model(tmp_path, "m", lookup(3))
        shutil.rmtree(tmp_path / ".cache")
        assert answer(server, "m") == 3


@pytest.mark.parametrize("mode", ["all", "on-demand", "explicit"])
def test_index_readiness_and_inference_agree_through_tritonclient(tmp_path, mode):
    for version in (2, 10):
        write_model(tmp_path, "m", lookup(version), {"versions": "all"}, version=version)
    with serving(tmp_path, "--load", mode) as server, server.client() as client:
        assert client.is_model_ready("m") == (mode != "explicit")
        for _ in range(2):
            client.load_model("m")
        assert server.metric("model_loads_total", version="10") == 1  # nothing had changed
        assert index(server) == [("m", "2", "READY"), ("m", "10", "READY")]
        assert server.metadata("m")["versions"] == ["2", "10"]
        assert [answer(server, name) for name in ("m", "m/versions/2")] == [10, 2]

        client.unload_model("m")
        assert client.get_model_repository_index() == [
            {"name": "m", "version": version, "state": "UNAVAILABLE", "reason": "unloaded"}
            for version in ("2", "10")
        ]
        assert not client.is_model_ready("m")
        assert not client.is_model_ready("m", "2")
        assert server.post("m", X).status_code == 404
        assert server.post("m/versions/2", X).status_code == 503
        assert server.http.post("/v2/repository/index", json={"ready": True}).json() == []
        assert device(server)["committed_bytes"] == 0
        assert client.is_server_ready()

        client.load_model("m")
        assert answer(server, "m") == 10


def test_load_finds_new_folders_whatever_state_the_others_are_in(tmp_path):
    with serving(tmp_path) as server:
        write_model(tmp_path, "new", lookup(4))
        write_model(tmp_path, "wrong", lookup(4), "stratgy: static")
        assert index(server) == [("new",), ("wrong",)]
        assert control(server, "load", "new").status_code == 200
        assert answer(server, "new") == 4
        for name, words in (("wrong", "Did you mean 'strategy'"), ("absent", "is not found")):
            response = control(server, "load", name)
            assert (response.status_code, words in response.json()["error"]) == (400, True)
        assert index(server)[1][:2] == ("wrong", "UNAVAILABLE")
        assert server.post("wrong", X).status_code == 404

        route = "/v2/repository/models/new/load"
        assert server.http.post(route, json={"parameters": {"file:1/m": ""}}).status_code == 501
        assert server.http.post(route, content="{").status_code == 400


@pytest.mark.parametrize("budget", ["100MiB", "7MiB"], ids=["both-copies", "one-copy"])
def test_a_reload_fails_no_request_and_a_bad_one_leaves_the_old_model(tmp_path, budget):
    write_lookups(tmp_path / "built", 4)
    models = tmp_path / "models"
    write_model(models, "m", lookup(0), UP_TO_FOUR)
    with serving(models, "--memory-budget", budget) as server, steady_traffic(server, "m") as seen:
        path = write_model(models, "m", lookup(1), UP_TO_FOUR)
        assert control(server, "load", "m").status_code == 200
        assert answer(server, "m") == 1

        path.write_bytes(path.read_bytes()[:MIB])
        response = control(server, "load", "m")
        assert (response.status_code, "cut short" in response.json()["error"]) == (400, True)
        assert (answer(server, "m"), index(server)[0][2]) == (1, "READY")

        # This one fails late: in the tight budget, after the old copy has made way for it.
        too_many = {"strategy": "static", "contexts": 10**5}
        write_model(models, "m", lookup(2), UP_TO_FOUR | too_many)
        assert control(server, "load", "m").status_code == 503
        assert answer(server, "m") == 1

        write_model(models, "m", lookup(3), UP_TO_FOUR, version=2)
        assert control(server, "load", "m").status_code == 200
        assert server.post("m", X).json()["model_version"] == "2"
        assert index(server) == [("m", "1", "UNAVAILABLE", "unloaded"), ("m", "2", "READY")]
        peak_bytes = device(server)["peak_committed_bytes"]
        assert (peak_bytes > 8 * MIB) == (budget == "100MiB")
    assert set(seen) <= {0, 1, 3}


def test_fifty_cycles_in_a_budget_for_one_model(tmp_path):
    write_lookups(tmp_path, 2)
    with serving(tmp_path, "--load", "explicit", "--memory-budget", "7MiB") as server:
        for cycle in range(50):
            name = str(cycle % 2)
            assert control(server, "load", name).status_code == 200
            assert answer(server, name) == cycle % 2
            assert control(server, "unload", name).status_code == 200
            assert device(server)["committed_bytes"] == 0
        mapped = server.core.memory_maps()
        assert not [each for each in mapped if each.path.endswith("weights.bin")]

        assert [control(server, "load", name).status_code for name in "01"] == [200, 503]
        assert loaded(server) == ["0"]


def test_a_model_is_refused_if_it_would_leave_no_room_for_another_models_largest_run(tmp_path):
    write_lookups(tmp_path, 2, _0={"profiles": [{"dims": {"N": [1, 1, MIB // 2]}}]})
    result = run_command("serve", tmp_path, "--port", 0, "--memory-budget", "12MiB")
    assert result.returncode == 1
    assert "model '1'" in result.stderr
    assert "room left for the largest run" in result.stderr


def test_status_and_trim(tmp_path):
    write_lookups(tmp_path, 2, _1={"pinned": True})
    with serving(tmp_path) as server:
        answer(server, "0")
        report = run_command("status", "--url", server.url).stdout
        for words in ("8.0 MiB held", "1 v1 (pinned)", "(idle pool)", "for model '0', profile '0'"):
            assert words in report
        before = device(server)
        freed_bytes = server.http.post("/v2/memory/trim").json()["freed_bytes"]
        assert freed_bytes == before["idle_pool_bytes"] + before["idle_io_bytes"] > 0
        assert device(server)["committed_bytes"] == before["committed_bytes"] - freed_bytes
        assert answer(server, "0") == 0
        stranger = run_command("status", "--url", f"{server.url}/elsewhere")
    assert (stranger.returncode, "Is trtserve running there" in stranger.stderr) == (1, True)
    assert "404: Not Found" in stranger.stderr  # a fleet's answer says where to ask instead
    assert run_command("status", "--url", "ftp://").returncode == 2


def plan(*arguments):
    result = run_command("plan", *arguments, "--json", "--streams", 2)
    report = json.loads(result.stdout)
    assert result.returncode == (1 if report["fits"] is False else 0)
    return report


def test_plan(tmp_path):
    wide = f"g (float[N, {MIB // 4}] x) => (float[N, {MIB // 4}] y) {{y = Neg(x)}}"
    for name in "abc":
        write_model(tmp_path, name, wide, {"profiles": [{"dims": {"N": [1, 1, 8]}}]})
    roomy = plan(tmp_path)
    (profile,) = roomy["models"][0]["profiles"]
    assert (profile["activation_bytes"] // MIB, profile["io_bytes"] // MIB) == (8, 8)
    assert {key: size // MIB for key, size in roomy["by_strategy"].items()} == {
        "static": 3 * 2 * 8 + 2 * 8 + 1,  # the last is the express stream's
        "on_profile_change": 3 * 2 * 8 + 2 * 8 + 1,
        "user_managed": 2 * 8 + 2 * 8 + 2,
    }
    assert (roomy["fits"], roomy["total_bytes"] // MIB, profile["optimal_batch_size"]) == (
        True,
        34,
        8,
    )

    static = plan(tmp_path, "--strategy", "static", "--memory-budget", "40MiB")
    assert static["fits"] is False
    assert "make every profile user_managed" in static["recommendation"]
    assert plan(
        tmp_path, "--strategy", "static", "--memory-budget", "40MiB", "--load", "on-demand"
    )["fits"]
    for budget, rows in (("11MiB", 5), ("1MiB", 0)):
        tight = plan(tmp_path, "--memory-budget", budget)
        assert tight["models"][0]["profiles"][0]["optimal_batch_size"] == rows

    text = run_command("plan", tmp_path, "--memory-budget", "1MiB").stdout
    for words in ("Measured on cpu", "none of 8", "####", "raise --memory-budget to 17MiB"):
        assert words in text


def test_plan_counts_versions_together_and_only_runs_that_can_overlap(tmp_path):
    for version in (1, 2, 3):
        write_model(tmp_path / "a", "m", lookup(1), UP_TO_FOUR | {"versions": "all"}, version)
    assert plan(tmp_path / "a", "--load", "on-demand")["least_bytes"] > 12 * MIB

    wide = f"g (float[N, {MIB // 4}] x) => (float[N, {MIB // 4}] y) {{y = Neg(x)}}"
    write_model(tmp_path / "b", "m", wide, UP_TO_FOUR | {"contexts": 1})
    total_bytes = plan(tmp_path / "b")["total_bytes"]
    with serving(tmp_path / "b", "--streams", 2) as server:
        at_once(lambda _: server.infer("m", {"x": np.ones((4, MIB // 4), "f")}), range(12))
        assert device(server)["peak_committed_bytes"] == total_bytes < 9 * MIB


def test_sizes_are_measured_once_and_damaged_ones_again(tmp_path):
    write_model(tmp_path, "m", lookup(1), UP_TO_FOUR)
    arguments = tmp_path, "--cache-dir", tmp_path / ".cache"
    first = plan(*arguments)["models"]
    (path,) = (tmp_path / ".cache").rglob("measured-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_bytes": 123}))
    assert plan(*arguments)["models"][0]["weights_bytes"] == 123
    path.write_text("{")
    assert plan(*arguments)["models"] == first
