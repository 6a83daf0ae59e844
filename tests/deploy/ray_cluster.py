"""A real Ray cluster. test_ray.py runs these, in order, on a network that has only loopback."""

import gzip
import ipaddress
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import httpx
import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from onnx import numpy_helper
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML
from tritonclient.utils import InferenceServerException

from tests.support.harness import at_once, parse_model, tensor, write_model
from tests.support.paths import ROOT
from tests.support.python_models import each_request, write_python
from tests.support.ray_clusters import interfaces, local_cluster
from tests.support.text_models import embedding, logits, text_model, write_text_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

WIDTH = 1024  # so each has 4 MiB of weights
WEIGHTS = {
    f"m{seed}": np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)).astype(np.float32)
    for seed in range(6)
}
BUDGET = "22MiB"
ADDRESS = "127.0.0.1:8000"  # the example's. Nothing else is on this network.
RANKS = (0, 1)
EXAMPLE = ROOT / "deploy/ray/serve.yaml"
# It goes round as often as its value says.
LOOP = """g (float[1] x) => (float[1] y) {
    most = ReduceMax<keepdims=0>(x) count = Cast<to=7>(most) go = Constant<value=bool {1}>()
    y = Loop(count, go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c) w = Identity(v)}>}"""
# It streams x[0] zeros. If it finds the file `hold`, it takes that, and waits to be cancelled.
WAITER = each_request("""
    sender = request.get_response_sender()
    if os.path.exists(HOLD):
        os.remove(HOLD)
        while not request.is_cancelled():
            time.sleep(0.02)
        open(HOLD + ".cancelled", "w").close()
    for _ in range(int(x[0])):
        sender.send(answer([0]))
    sender.send(flags=FINAL)
""")
WAITER += "def finalize(self):\n    open(HOLD + f'.finalized.{os.getpid()}', 'w').close()"


def wait_until(condition):
    deadline_s = time.monotonic() + 120
    while True:
        with suppress(httpx.HTTPError):
            if result := condition():
                return result
        assert time.monotonic() < deadline_s, "it didn't happen in time"
        time.sleep(0.1)


def write_fleet(folder):
    """The example, on our models."""
    for name, weights in WEIGHTS.items():
        signature = f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y)"
        model = parse_model(f"g {signature} {{y = MatMul(x, w)}}")
        model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
        write_model(folder / "models", name, model)
    write_text_model(folder / "models", "embed")
    write_text_model(folder / "models", "rank", text_model(1), task="rerank")
    write_model(folder / "models", "loop", LOOP)
    waiter = WAITER.replace("HOLD", repr(str(folder / "hold")))
    write_python(folder / "models", "waiter", waiter, decoupled=True)
    config = YAML().load(EXAMPLE)
    (fleet,) = config["applications"]
    args = {"sources": [str(folder / "models")], "cpus": 0, "memory_budget": BUDGET}
    fleet["args"].update(args, allow_remote_admin=True, max_request_size="1MiB", watchdog="2s")
    fleet["args"]["allowed_hosts"] = ["one.example", "two.example"]
    fleet["deployments"] = [{"name": "Server", "graceful_shutdown_wait_loop_s": 0.1}]
    YAML().dump(config, folder / "serve.yaml")
    return folder / "serve.yaml"


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # short, for its sockets
        yield Path(name)


@pytest.fixture(scope="module", autouse=True)
def http(folder):
    # Other tests' memory is no reason to kill a replica.
    with local_cluster(folder, RAY_memory_monitor_refresh_ms="0") as cluster:
        command = [Path(sys.executable).with_name("serve"), "run", write_fleet(folder)]
        command += ["--non-blocking", "--address", cluster.address_info["gcs_address"]]
        subprocess.run(command, check=True, timeout=180)
        with httpx.Client(base_url=f"http://{ADDRESS}", timeout=60) as http:
            wait_until(lambda: all(http.get(f"/replicas/{x}/v2").is_success for x in RANKS))
            yield http


def infer(name, seed=0, rows=1):
    x = np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype(np.float32)
    with triton.InferenceServerClient(ADDRESS, network_timeout=120) as client:
        inputs = [triton.InferInput("x", [rows, WIDTH], "FP32").set_data_from_numpy(x)]
        y = client.infer(name, inputs).as_numpy("y")
    np.testing.assert_allclose(y, x @ WEIGHTS[name], atol=1e-3)


def held(http, rank):
    report = http.get(f"/replicas/{rank}/v2/memory").raise_for_status().json()
    return {each["model"] for each in report["models"]}


def counts(http, metric):
    """By model, over the fleet."""
    totals = Counter()
    for rank in RANKS:
        text = http.get(f"/replicas/{rank}/metrics").raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == f"trtserve_{metric}":
                    totals[sample.labels["model"]] += int(sample.value)
    return +totals


def replica_process(http, rank):
    """It is the parent of its Python model's process."""
    stream(http, 1, f"/replicas/{rank}")
    report = http.get(f"/replicas/{rank}/v2/memory").json()
    (waiter,) = [each for each in report["models"] if each["model"] == "waiter"]
    model = psutil.Process(waiter["processes"][0]["pid"])
    return model.parent(), model


def stream(http, count, lead="", **options):
    path = f"{lead}/v2/models/waiter/generate_stream"
    answer = http.post(path, json={"x": [count]}, **options).raise_for_status()
    assert answer.text.count('"y":') == count


def test_a_fleet_holds_more_models_than_a_replica_and_each_once(http):
    at_once(infer, [name for name in WEIGHTS for _ in range(8)])  # all of them are cold
    for seed in range(5):
        at_once(lambda name, seed=seed: infer(name, seed), list(WEIGHTS))
    holdings, loads = [held(http, rank) for rank in RANKS], counts(http, "model_loads_total")
    print(f"\nheld: {[sorted(each) for each in holdings]}; loads: {dict(loads)}")
    assert holdings[0] | holdings[1] == set(WEIGHTS)
    assert loads.total() <= len(WEIGHTS) + 1
    (device,) = http.get("/replicas/0/v2/memory").json()["devices"]
    assert device["budget_bytes"] < sum(each.nbytes for each in WEIGHTS.values())


def test_a_body_that_goes_through_rays_object_store_arrives_whole():
    infer("m0", rows=64)


def test_text_is_routed_by_the_model_in_its_body(http):
    def call(seed):
        body = json.dumps({"model": "embed", "input": "a b c"}).encode()
        packed = {"content": gzip.compress(body), "headers": {"content-encoding": "gzip"}}
        answer = http.post("/v1/embeddings", **(packed if seed % 2 else {"content": body}))
        vector = answer.raise_for_status().json()["data"][0]["embedding"]
        np.testing.assert_allclose(vector, embedding("a b c"), atol=1e-5)
        fields = {"model": "rank", "query": "a", "documents": ["b", "c d", "e"]}
        results = http.post("/v1/rerank", json=fields).raise_for_status().json()["results"]
        best = np.argmax([logits("a", each)[0] for each in fields["documents"]])
        assert results[0]["index"] == best

    at_once(call, range(16))
    loads = counts(http, "model_loads_total")
    assert (loads["embed"], loads["rank"]) == (1, 1)


def test_bad_requests_get_the_servers_own_errors(http):
    with (
        triton.InferenceServerClient(ADDRESS) as client,
        pytest.raises(InferenceServerException, match="unknown model: 'made up' is not found"),
    ):
        client.get_model_metadata("made up")
    for body in (b"{", b"[]", b'{"model": ["embed"], "input": "a"}'):
        answer = http.post("/v1/embeddings", content=body)
        assert answer.status_code == 400
        assert answer.json()["error"]["type"] == "invalid_request_error"
    assert http.post("/v2/models/m0/infer", content=bytes(2 << 20)).status_code == 413


def test_what_each_replica_has_of_its_own_is_under_its_number(http):
    answer = http.get("/metrics")
    assert (answer.status_code, "/replicas/0/metrics" in answer.text) == (404, True)
    assert http.get("/").headers["location"] == "/replicas/0/"
    fleet = http.get("/v2/fleet").json()["replicas"]
    assert [each["replica"] for each in fleet] == ["0", "1"]
    for rank, each in enumerate(fleet):
        assert {model["model"] for model in each["memory"]["models"]} == held(http, rank)
        assert each["events"]
    assert http.get("/replicas/7/metrics").json() == {"error": "replica 7 isn't running"}


def test_the_index_and_admin_calls_cover_every_replica(http):
    assert http.post("/v2/memory/trim").json()["freed_bytes"] > 0
    assert http.post("/v2/memory/trim", headers={"origin": "http://other.test"}).status_code == 403
    with triton.InferenceServerClient(ADDRESS, network_timeout=120) as client:
        rows = [(row["name"], row.get("state")) for row in client.get_model_repository_index()]
        ready = [(name, "READY") for name in [*WEIGHTS, "embed", "rank"]]
        assert rows == sorted([*ready, ("loop", None), ("waiter", None)])
        client.load_model("loop")
        assert sorted("loop" in held(http, rank) for rank in RANKS) == [False, True]
        for rank in RANKS:
            http.post(f"/replicas/{rank}/v2/repository/models/embed/load").raise_for_status()
        client.unload_model("embed")
        assert ["embed" in held(http, rank) for rank in RANKS] == [False, False]
        assert not client.is_model_ready("embed")


def test_the_front_answers_no_foreign_host_or_origin(http):
    for path in ("/", "/v2", "/replicas/0/metrics", "/v2/models/m0/infer"):
        for headers in ({"host": "other.example"}, {"origin": "http://other.example"}):
            answer = http.get(path, headers=headers)
            assert (answer.status_code, "--allowed-hosts" in answer.text) == (403, True)
    for name in ("one.example", "two.example:8000"):
        own = {"host": name, "origin": f"http://{name}"}
        assert http.post("/v2/memory/trim", headers=own).status_code == 200


def test_a_python_model_streams_and_learns_that_its_caller_has_left(http, folder):
    stream(http, 100)
    (folder / "hold").touch()
    with pytest.raises(httpx.ReadTimeout):
        stream(http, 1, timeout=0.5)
    wait_until((folder / "hold.cancelled").exists)


def test_every_listener_is_on_loopback_or_needs_the_token():
    listeners = [x for x in psutil.net_connections("tcp") if x.status == psutil.CONN_LISTEN]
    unbound = [x for x in listeners if not is_loopback(x.laddr.ip)]
    # Serve's one port in each replica takes every interface, and here there is no other.
    owners = [psutil.Process(each.pid).cmdline()[0] for each in unbound]
    assert all(name.startswith("ray::ServeReplica:") for name in owners), owners
    assert len({each.pid for each in unbound}) == len(unbound)
    assert interfaces() == ["lo"]
    assert unbound
    for each in unbound:
        with grpc.insecure_channel(f"127.0.0.1:{each.laddr.port}") as channel:
            call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(
                b"", timeout=60
            )
            assert call.code() is grpc.StatusCode.UNAUTHENTICATED


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@contextmanager
def steady_callers():
    """None of their requests may fail. It gives a wait for an answer from every model."""
    answers, is_over = [], threading.Event()  # when each began, and its model

    def call(name):
        while not is_over.wait(0.25):
            began_s = time.monotonic()
            infer(name)
            answers.append((began_s, name))

    def have_answered(since_s):
        for each in callers:
            if each.done():
                each.result()  # raises what it has met
        return {name for began_s, name in answers if began_s > since_s} == set(WEIGHTS)

    def await_answers():
        since_s = time.monotonic()
        wait_until(lambda: have_answered(since_s))
        return time.monotonic() - since_s

    with ThreadPoolExecutor(len(WEIGHTS)) as threads:
        callers = [threads.submit(call, name) for name in WEIGHTS]
        try:
            await_answers()
            yield await_answers
        finally:
            is_over.set()
    assert [each.exception() for each in callers] == [None] * len(WEIGHTS)
    print(f"none of {len(answers)} requests failed")


def test_replicas_that_are_killed_or_lose_their_device_are_replaced(http, folder):
    """One follows the other at once, so for a while there may be none."""
    (first,) = [each for each in RANKS if "waiter" in held(http, each)]
    killed, model = replica_process(http, first)
    (survivor,) = {x for x in psutil.process_iter() if is_replica(x)} - {killed}
    (folder / "hold").touch()
    with steady_callers() as await_answers, ThreadPoolExecutor(1) as thread:
        under_way = thread.submit(stream, http, 3)
        wait_until(lambda: not (folder / "hold").exists())
        killed.kill()
        print(f"\nkilled a replica: all models answered within {await_answers():.1f} s")
        under_way.result()
        wait_until(lambda: has_ended(model))

        # To the watchdog, a run that never ends is a device that has failed.
        endless = {"inputs": [tensor("x", "FP32", [1], [1e15])]}
        answer = http.post(f"/replicas/{1 - first}/v2/models/loop/infer", json=endless)
        assert (answer.status_code, "watchdog's limit" in answer.text) == (503, True)
        await_answers()
        wait_until(lambda: has_ended(survivor))


def test_a_replica_stops_in_order(http, folder):
    from ray.serve import delete

    fleet = http.get("/v2/fleet").json()["replicas"]
    replica, model = replica_process(http, next(x["replica"] for x in fleet if "memory" in x))
    delete("trtserve", _blocking=False)
    wait_until(lambda: has_ended(replica))
    assert (folder / f"hold.finalized.{model.pid}").exists()


def is_replica(process):
    with suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::ServeReplica:")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
