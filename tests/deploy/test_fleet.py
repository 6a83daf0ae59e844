"""The real HAProxy over real servers. The tests share one fleet, and the last ones change it."""

import gzip
import json
import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.proxy import address_of, free_ports, proxying
from tests.support.python_models import each_request, eventually, write_python
from tests.support.sequence_models import HASH, STATES, body, folded
from tests.support.text_models import embedding, write_text_model
from tests.support.wide_models import lookup_model

MIB = 1 << 20
MODELS = {f"m{number}": number for number in range(30)}  # each adds its number
STATEFUL = [f"sum{number}" for number in range(41)]
WAYS = ("plain", "packed", "long", "grpc", "packed grpc")
BUDGET_BYTES = 29 * MIB
SPILL_AT = 5
# tritonclient adds to the headers that it is given, so it gets copies.
ADMIN = {"authorization": "Bearer root"}
USER = {"authorization": "Bearer user"}
# It notes each request and its replica, and answers one with a positive x once it is let go.
HELD = """
with open({calls!r}, "a") as file:
    file.write(f"{{os.getppid()}}\\n")
while x[0] > 0 and not os.path.exists({go!r}):
    time.sleep(0.01)
return answer(x)
"""


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self.ports, self.replicas, self._stack = folder, free_ports(), {}, stack

    def start(self, number):
        flags = ["--host", address_of(number), "--config", self.folder / "server.yaml"]
        flags += ["--port", self.ports[0], "--grpc-port", self.ports[1], "--workers", 0]
        flags += ["--peers", *map(address_of, range(6))]
        with ExitStack() as own:
            server = own.enter_context(serving(*flags, command=["serve"]))
            server.http.headers.update(ADMIN | {"trtserve-scope": "replica"})
            server.end = own.pop_all()
        self._stack.callback(self.kill, server)
        self.replicas[number] = server

    def kill(self, server):
        server.process.kill()
        server.end.__exit__(GeneratorExit, GeneratorExit(), None)  # with no check of its status

    def await_ready(self):
        self.proxy.await_ready([address_of(each) for each in self.replicas])

    def holders(self, name):
        return [number for number, held in self.holdings().items() if name in held]

    def holdings(self):
        reports = {number: each.memory()["models"] for number, each in self.replicas.items()}
        return {number: {each["model"] for each in own} for number, own in reports.items()}

    def in_hand(self):
        """Counts the requests to `held`, by replica."""
        found = {number: each.memory()["models"] for number, each in self.replicas.items()}
        return +Counter(
            {k: x["in_flight"] for k in found for x in found[k] if x["model"] == "held"}
        )

    def counts(self, metric):
        totals = Counter()
        for sample in (x for each in self.replicas.values() for x in each.samples()):
            if sample.name == f"trtserve_{metric}":
                totals[sample.labels["model"]] += int(sample.value)
        return +totals

    def client(self, transport):
        if transport == "grpc":
            return tritonclient.grpc.InferenceServerClient(self.proxy.grpc)
        return tritonclient.http.InferenceServerClient(self.proxy.http)

    def infer(self, name, x, transport="http", **options):
        datatype = {"int64": "INT64", "int32": "INT32", "float32": "FP32"}[x.dtype.name]
        own = getattr(tritonclient, transport).InferInput("x", list(x.shape), datatype)
        with self.client(transport) as client:
            result = client.infer(
                name, [own.set_data_from_numpy(x)], **{"headers": {**USER}} | options
            )
        return result.as_numpy("y").ravel().tolist()

    def check(self, name, transport="http", count=1):
        assert self.infer(name, np.full(count, 7), transport) == [7 + MODELS[name]] * count

    def send_chunk(self, way, name, sequence_id, value, flags):
        if way.endswith("grpc"):
            options = {"sequence_start": "s" in flags, "sequence_end": "e" in flags}
            if way == "packed grpc":  # gRPC packs only what shrinks
                options |= {"compression_algorithm": "gzip", "request_id": "a" * 200}
                options["headers"] = USER | {"trtserve-model": name}
            return self.infer(name, np.int32([[value]]), "grpc", sequence_id=sequence_id, **options)
        chunk = json.dumps(body(sequence_id, value, flags)).encode()
        headers = {"content-encoding": "gzip"} if way == "packed" else {}
        chunk = gzip.compress(chunk) if headers else b" " * 300_000 * (way == "long") + chunk
        answer = self.http.post(f"/v2/models/{name}/infer", content=chunk, headers=headers)
        return answer.raise_for_status().json()["outputs"][0]["data"]

    def embed(self, texts, model="embed", **options):
        url, direct = f"http://{self.proxy.http}/v1", httpx.Client(trust_env=False, verify=False)
        with openai.OpenAI(base_url=url, api_key="user", max_retries=0, http_client=direct) as own:
            vector = own.embeddings.create(model=model, input=texts, **options).data[0].embedding
        np.testing.assert_allclose(vector, embedding(texts[0]), atol=1e-5)

    @contextmanager
    def holding(self):
        """Yields a count of the requests that `held` has been given, by replica."""
        (calls := self.folder / "calls").write_text("")
        (go := self.folder / "go").unlink(missing_ok=True)
        numbers = {str(each.process.pid): number for number, each in self.replicas.items()}
        try:
            yield lambda: Counter(numbers[each] for each in calls.read_text().split())
        finally:
            go.touch()


@pytest.fixture(scope="module")
def fleet(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    models = folder / "models"
    for name, number in MODELS.items():
        write_model(models, name, lookup_model(number))
    for name in (*STATEFUL, "late"):
        write_model(models, name, HASH, {"sequences": STATES | {"idle_timeout": "10min"}})
    for name in ("embed", "other"):
        write_text_model(models, name)
    write_model(models, "versioned", lookup_model(100, 64))
    held = HELD.format(calls=str(folder / "calls"), go=str(folder / "go"))
    write_python(models, "held", each_request(held))
    (folder / "keys").write_text("infer user\nadmin root")
    settings = {"sources": "models", "load": "on-demand", "memory_budget": BUDGET_BYTES}
    settings |= {"api_keys": "keys", "shutdown_delay": "10min"}
    (folder / "server.yaml").write_text(json.dumps(settings))
    with ExitStack() as stack:
        fleet = Fleet(folder, stack)
        for number in range(3):
            fleet.start(number)
        haproxy, addresses = program("haproxy", "Debian's haproxy"), map(address_of, range(3))
        fleet.proxy = stack.enter_context(
            proxying(haproxy, fleet.ports, addresses, SPILL_AT=SPILL_AT)
        )
        fleet.http = stack.enter_context(
            httpx.Client(base_url=f"http://{fleet.proxy.http}", headers={**ADMIN}, trust_env=False)
        )
        fleet.http.timeout = 60
        fleet.await_ready()
        yield fleet


def test_thirty_models_that_no_replica_could_hold_each_load_once(fleet):
    at_once(fleet.check, ["m0"] * 4 * SPILL_AT)  # a crowd that waits for a load isn't a hot model
    for transport in ("http", "grpc"):
        at_once(lambda name, transport=transport: fleet.check(name, transport), [*MODELS] * 2)
        fleet.check("m1", transport, count=100_000)  # more than the proxy's buffer
    assert fleet.counts("model_loads_total") == dict.fromkeys(MODELS, 1)
    assert all(fleet.holdings().values())
    assert len(MODELS) * MIB > BUDGET_BYTES


def test_a_text_call_goes_where_its_models_other_calls_go(fleet):
    at_once(lambda _: fleet.embed(["a b c"]), range(SPILL_AT))
    with fleet.client("grpc") as client:
        assert client.is_model_ready("embed", headers={**USER})
        client.load_model("embed", headers={**ADMIN})
    long = ["a b", "c" + " " * 300_000]  # its name comes last, beyond the buffer
    fleet.embed(long, extra_headers={"trtserve-model": "embed"})
    first = {"model": "embed", "input": long}
    fleet.http.post("/v1/embeddings", json=first).raise_for_status()
    assert fleet.counts("model_loads_total")["embed"] == 1
    for _ in range(3):  # with no name to go by, all such calls go to one replica
        fleet.embed(long, "other")
    assert fleet.counts("model_loads_total")["other"] == 1


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_hot_model_spills_to_a_second_replica(fleet, transport):
    def call(value):
        return fleet.infer("held", np.float32([value]), transport)

    with ThreadPoolExecutor(3 * SPILL_AT) as threads:
        with fleet.holding() as calls:
            assert call(0) == [0]
            (home,) = calls()
            answers = [threads.submit(call, 1) for _ in range(SPILL_AT)]
            eventually(lambda: fleet.in_hand()[home] == SPILL_AT)
            answers += [threads.submit(call, 1) for _ in range(2 * SPILL_AT)]
            eventually(lambda: fleet.in_hand().total() == 3 * SPILL_AT)
            assert len(fleet.in_hand()) >= 2
            assert fleet.in_hand()[home] <= 2 * SPILL_AT
        assert [each.result() for each in answers] == [[1]] * len(answers)


def test_a_sequences_chunks_never_spill_even_if_the_proxy_cannot_read_them(fleet):
    def run(number):
        values, way = range(number, number + 12), WAYS[number % len(WAYS)]
        for value in values:
            flags = "s" * (value == values[0]) + "e" * (value == values[-1])
            y = fleet.send_chunk(way, "sum0", number, value, flags)
        assert y == [folded(values)]

    at_once(run, range(1, 6 * SPILL_AT))
    assert len(fleet.holders("sum0")) == 1


def stream(fleet, name, headers):
    results, values = queue.SimpleQueue(), [1, 2, 3]
    with fleet.client("grpc") as client:
        client.start_stream(lambda result, error: results.put(error or result), headers=headers)
        for value in values:
            x = tritonclient.grpc.InferInput("x", [1, 1], "INT32")
            flags = {"sequence_start": value == 1, "sequence_end": value == 3}
            x.set_data_from_numpy(np.int32([[value]]))
            client.async_stream_infer(name, [x], sequence_id=99, **flags)
        *_, last = (results.get(timeout=60) for _ in values)
    assert last.as_numpy("y").item() == folded(values)


def test_a_stream_goes_where_its_header_says_or_else_to_any_replica(fleet):
    for _ in range(6):
        stream(fleet, "sum0", USER | {"trtserve-model": "sum0"})
    assert len(fleet.holders("sum0")) == 1
    eventually(lambda: stream(fleet, "sum0", USER) or len(fleet.holders("sum0")) > 1)


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_load_unload_and_the_index_cover_every_replica(fleet, transport):
    def answers():
        x = tensor("x", "INT64", [1], [0])
        found = (each.post("versioned", x) for each in fleet.replicas.values())
        return {x.json()["outputs"][0]["data"][0] if x.is_success else x.status_code for x in found}

    def ready():
        rows = client.get_model_repository_index(headers={**USER})
        rows = rows if transport == "http" else rows.models
        pairs = [
            (x["name"], x.get("state")) if transport == "http" else (x.name, x.state) for x in rows
        ]
        return sorted(name for name, state in pairs if state == "READY")

    version = {"http": 2, "grpc": 3}[transport]
    with fleet.client(transport) as client:
        assert len(answers()) == 1  # and so each has a copy, as after a spill
        write_model(fleet.folder / "models", "versioned", lookup_model(version, 64), None, version)
        client.load_model("versioned", headers={**ADMIN})
        assert answers() == {version}
        with pytest.raises(InferenceServerException, match="needs an admin key"):
            client.unload_model("versioned", headers={**USER})
        client.unload_model("versioned", headers={**ADMIN})
        assert answers() == {404}
        assert ready() == sorted(set().union(*fleet.holdings().values()))
        write_model(fleet.folder / "models", "versioned", lookup_model(-1, 64), None, version)
        client.load_model("versioned", headers={**ADMIN})
        assert len(fleet.holders("versioned")) == 1
        assert answers() == {-1}
        write_model(fleet.folder / "models", new := f"new-{transport}", lookup_model(0, 64))
        client.load_model(new, headers={**ADMIN})
        assert all(
            x.http.get(f"/v2/models/{new}/ready").is_success for x in fleet.replicas.values()
        )


def test_status_shows_which_replica_holds_what(fleet, monkeypatch):
    monkeypatch.setenv("TRTSERVE_API_KEY", "user")
    text = run_command("status", "--url", fleet.proxy.http).stdout
    assert text.startswith("3 of 6 replicas answer")
    for number, held in fleet.holdings().items():
        lead = f"{address_of(number)}:{fleet.ports[0]}, cpu: "
        (line,) = (each for each in text.splitlines() if each.startswith(lead))
        assert {each.split()[0] for each in line.removeprefix(lead).split(", ")} == held
    assert "versioned (3)" in text
    assert run_command("status", "--url", fleet.proxy.http, "--replica").stdout.startswith("cpu: ")
    assert "loaded model 'new-grpc'" in text
    assert fleet.http.get("/metrics").json() == {"error": "scrape each replica itself"}
    assert fleet.http.post("/v2/memory/trim").json()["freed_bytes"] > 0
    assert {x.memory()["devices"][0]["idle_pool_bytes"] for x in fleet.replicas.values()} == {0}


def test_a_new_replica_takes_about_its_share_of_the_models_and_no_open_sequence(fleet):
    def chunks(*chunk):
        for number, name in enumerate(STATEFUL[1:]):
            yield fleet.send_chunk(WAYS[number % len(WAYS)], name, 1, *chunk)

    list(chunks(5, "s"))
    fleet.start(3)
    fleet.proxy.addresses.append(address_of(3))
    fleet.await_ready()
    assert list(chunks(6, "e")) == [[folded([5, 6])]] * len(STATEFUL[1:])
    before = fleet.counts("model_loads_total")
    for name in MODELS:
        fleet.check(name)
    moved = fleet.counts("model_loads_total") - before
    print(f"\n{len(moved)} of {len(MODELS)} models have moved")
    assert set(moved) == fleet.holdings()[3]
    assert 3 <= len(moved) <= 13  # a quarter, within two and a half deviations


@contextmanager
def under_traffic(fleet):
    """No client tries again by itself, and any failure fails the test."""
    is_over, counts = threading.Event(), Counter()

    def call(kind):
        while not is_over.wait(0.01):
            name = f"m{counts[kind] % len(MODELS)}"
            fleet.embed(["a b"]) if kind == "openai" else fleet.check(name, kind)
            counts[kind] += 1

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(call, kind) for kind in ("http", "grpc", "openai")]
        try:
            eventually(lambda: len(counts) == 3 or any(each.done() for each in callers))
            yield
            before = counts.copy()
            eventually(lambda: len(counts - before) == 3 or any(each.done() for each in callers))
        finally:
            is_over.set()
    assert [each.exception() for each in callers] == [None] * 3
    print(f"\nnone of {counts.total()} requests failed")


def test_a_kill_fails_no_request_and_repeats_no_chunk(fleet):
    def call(transport, **options):
        return threads.submit(fleet.infer, "held", np.float32([1]), transport, **options)

    with under_traffic(fleet), ThreadPoolExecutor() as threads:
        with fleet.holding() as calls:
            plain = [call("http"), call("grpc")]
            start = {"sequence_id": 1, "sequence_start": True}
            far = {"request_id": "a" * 9000}  # which puts its parameters out of the proxy's sight
            chunks = [call("http", **start), call("grpc", **start), call("grpc", **start, **far)]
            (home,) = eventually(calls)
            eventually(lambda: fleet.in_hand()[home] == 5)
            fleet.kill(fleet.replicas.pop(home))
            assert "a replica ended before it answered" in str(chunks[0].exception())
            assert all("UNAVAILABLE" in str(each.exception()) for each in chunks[1:])
        assert [each.result() for each in plain] == [[1], [1]]
        fleet.await_ready()


def test_a_replica_that_comes_back_continues_no_sequence_whose_id_was_used_again(fleet):
    ways, name = {"plain": 7, "grpc": 8}, "late"

    def send(value, flags=""):
        return [fleet.send_chunk(way, name, own, value, flags) for way, own in ways.items()]

    send(5, "s")
    (first,) = fleet.holders(name)
    fleet.proxy.addresses.remove(address_of(first))
    fleet.proxy.await_ready(address_of(each) for each in fleet.replicas if each != first)
    send(100, "s")
    fleet.proxy.addresses.append(address_of(first))
    fleet.await_ready()
    assert send(101) == [[folded([100, 101])]] * 2
    (second,) = set(fleet.holders(name)) - {first}
    fleet.kill(fleet.replicas.pop(second))
    fleet.await_ready()
    for _ in range(2):
        with pytest.raises(httpx.HTTPStatusError, match="400") as refused:
            fleet.send_chunk("plain", name, ways["plain"], 102, "")
        assert "ended with its replica" in refused.value.response.text
        with pytest.raises(InferenceServerException, match="status: 400"):
            fleet.send_chunk("grpc", name, ways["grpc"], 102, "")
    assert send(1, "s") == [[1]] * 2
    fleet.start(second)
    fleet.await_ready()


def test_restarting_all_in_turn_fails_no_request(fleet):
    with under_traffic(fleet):
        for number in list(fleet.replicas):
            (old := fleet.replicas.pop(number)).process.terminate()
            fleet.await_ready()  # the proxy has seen its readiness fail, within its shutdown_delay
            fleet.kill(old)
            fleet.start(number)
            fleet.await_ready()


def test_in_a_larger_fleet_a_hot_model_takes_a_replica_for_each_step(fleet):
    for number in set(range(6)) - set(fleet.replicas):
        fleet.start(number)
    fleet.proxy.addresses[:] = map(address_of, range(6))
    fleet.await_ready()
    count = 3 * SPILL_AT
    with ThreadPoolExecutor(count) as threads, fleet.holding():
        for _ in range(4):
            fleet.infer("held", np.float32([0]))
        for _ in range(count):
            threads.submit(fleet.infer, "held", np.float32([1]))
        eventually(lambda: fleet.in_hand().total() == count)
        assert 2 <= len(fleet.in_hand()) <= 3
