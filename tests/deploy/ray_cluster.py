"""A real Ray cluster. test_ray.py runs these, in order, on a network that has only loopback."""

import gzip
import ipaddress
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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

from tests.support.harness import at_once, parse_model, write_model
from tests.support.paths import ROOT
from tests.support.text_models import embedding, logits, text_model, write_text_model

WIDTH = 1024  # so each has 4 MiB of weights
WEIGHTS = {
    f"m{seed}": np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)).astype(np.float32)
    for seed in range(6)
}
BUDGET = "22MiB"
ADDRESS = "127.0.0.1:8000"  # the example's. Nothing else is on this network.
RANKS = (0, 1)
EXAMPLE = ROOT / "deploy/ray/serve.yaml"


def wait_until(condition):
    deadline_s = time.monotonic() + 180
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
    config = YAML().load(EXAMPLE)
    (fleet,) = config["applications"]
    args = {"sources": [str(folder / "models")], "cpus": 0, "memory_budget": BUDGET}
    fleet["args"].update(args, allow_remote_admin=True, max_request_size="1MiB")
    fleet["args"]["allowed_hosts"] = ["one.example", "two.example"]
    YAML().dump(config, folder / "serve.yaml")
    return folder / "serve.yaml"


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # short, for its sockets
        yield Path(name)


@pytest.fixture(scope="module", autouse=True)
def http(folder):
    assert interfaces() == ["lo"], "these are run by test_ray.py"
    # Without this file Ray asks the clouds' metadata addresses, even with usage reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [x for x in os.environ if x.startswith("RAY_") or x.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ |= {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        **dict(re.findall(r"^export (\w+)=(.*)", EXAMPLE.with_name("safe.env").read_text(), re.M)),
        "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a replica
        "RAY_worker_niceness": "0",  # or beside other tests its workers would hardly run
    }
    import ray

    # Unlike `ray start`, this doesn't report that reporting is off.
    cluster = ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # or it would ask a metadata address about any that it finds
        include_dashboard=False,
        object_store_memory=100 << 20,
    )
    try:
        command = [Path(sys.executable).with_name("serve"), "run", write_fleet(folder)]
        command += ["--non-blocking", "--address", cluster.address_info["gcs_address"]]
        subprocess.run(command, check=True, timeout=180)
        with httpx.Client(base_url=f"http://{ADDRESS}", timeout=120) as http:
            wait_until(lambda: all(http.get(f"/replicas/{x}/v2").is_success for x in RANKS))
            yield http
    finally:
        ray.shutdown()


def interfaces():
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup]


def infer(name, seed=0):
    x = np.random.default_rng(seed).normal(size=(1, WIDTH)).astype(np.float32)
    with triton.InferenceServerClient(ADDRESS, network_timeout=120) as client:
        inputs = [triton.InferInput("x", [1, WIDTH], "FP32").set_data_from_numpy(x)]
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


def servers():
    """The `trtserve serve` of each replica, oldest first."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[4:6] == ["serve", "--"]:
                found.append(process)
    return found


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
    assert http.get("/replicas/7/metrics").json() == {"error": "replica 7 isn't running"}


def test_the_index_and_admin_calls_cover_every_replica(http):
    assert http.post("/v2/memory/trim").json()["freed_bytes"] > 0
    assert http.post("/v2/memory/trim", headers={"origin": "http://other.test"}).status_code == 403
    with triton.InferenceServerClient(ADDRESS, network_timeout=120) as client:
        rows = [(row["name"], row.get("state")) for row in client.get_model_repository_index()]
        assert rows == [(name, "READY") for name in sorted([*WEIGHTS, "embed", "rank"])]
        client.load_model("embed")
        assert ["embed" in held(http, rank) for rank in RANKS] == [True, True]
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


def test_every_listener_is_on_loopback_or_needs_the_token():
    listeners = [x for x in psutil.net_connections("tcp") if x.status == psutil.CONN_LISTEN]
    assert {each.pid for each in servers()} < {each.pid for each in listeners}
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


@pytest.mark.parametrize("victim", ["replica", "server"])
def test_service_goes_on_after_a_kill(http, victim):
    """A server that loses its device ends, as this one does."""
    answers, is_over = [], threading.Event()  # when each began and ended, and its model

    def call(name):
        while not is_over.wait(0.25):
            began_s = time.monotonic()
            infer(name)
            answers.append((began_s, time.monotonic(), name))

    def answered_since(since_s):
        for each in callers:
            if each.done():
                each.result()  # raises what it has met
        ends = {name: end_s for began_s, end_s, name in answers[::-1] if began_s > since_s}
        return len(ends) == len(WEIGHTS) and max(ends.values())

    server, survivor = servers()
    replica = server.parent()
    with ThreadPoolExecutor(len(WEIGHTS)) as threads:
        callers = [threads.submit(call, name) for name in WEIGHTS]
        try:
            wait_until(lambda: answered_since(0))
            killed_s = time.monotonic()
            (replica if victim == "replica" else server).kill()
            resumed_s = wait_until(lambda: answered_since(killed_s))
            wait_until(lambda: has_ended(server) and has_ended(replica))
            print(f"\nkilled a {victim}: all models answered within {resumed_s - killed_s:.1f} s")
            if victim == "replica":  # from here on, the two cases are the same
                wait_until(lambda: set(WEIGHTS) <= held(http, 0) | held(http, 1))
                print(f"all were resident again after {time.monotonic() - killed_s:.1f} s")
        finally:
            is_over.set()
    assert [each.exception() for each in callers] == [None] * len(WEIGHTS)
    assert servers()[0] == survivor
    print(f"none of {len(answers)} requests failed")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
