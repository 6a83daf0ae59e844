"""Several processes as one server: what they share, and what follows when one of them dies."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import httpx
import numpy as np
import psutil
import pytest

from tests.support import forking
from tests.support.callers import VECTOR
from tests.support.harness import (
    SERVE,
    TRTSERVE,
    Server,
    at_once,
    run_command,
    serving,
    tensor,
    write_model,
)
from tests.support.listening import Wire, head
from tests.support.python_models import DOUBLE, is_gone, logged, write_chain, write_python
from tests.support.sequence_models import HASH, STATES, folded, send
from tests.support.shared_memory import SYSTEM, shared_input, shared_object, shared_output
from tests.support.triton_tools import HELD, NEGATE, until
from trtserve.api import accepting
from trtserve.memory.host import Tally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

ROW = tensor("x", "FP32", [1, 4], [1, 2, 3, 4])
MIB = 1 << 20
FAULT = 666
# It makes ONNX Runtime's calls crash for one model, as a bug in a library would.
CRASHING = """
import ctypes, os, resource
from trtserve.executor import run

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
execute = run.execute

def crashing(job, instance, *rest):
    if instance.name == "bad" and os.path.exists({flag!r}):
        ctypes.string_at(0)
    return execute(job, instance, *rest)

run.execute = crashing
"""


def with_site(folder, code):
    """Returns an environment in which every Python process first runs that code."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": str(folder / "site")}


def process_named(server, name):
    children = psutil.Process(server.process.pid).children()
    return next((each for each in children if each.name() == f"trtserve-{name}"), None)


@contextmanager
def through_each_worker(server):
    """Yields a client for each of two workers: the other is stopped while it connects."""
    with ExitStack() as stack:
        clients = []
        for other in ("w1", "w0"):
            until(lambda: process_named(server, other))  # noqa: B023
            (process := process_named(server, other)).suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
            http = httpx.Client(base_url=server.url, trust_env=False, timeout=60, limits=limits)
            stack.enter_context(http).get("/v2/health/live").raise_for_status()
            process.resume()
            clients.append(Through(http))
        yield clients


class Through:
    def __init__(self, http):
        self.http = http

    def post(self, model, x=ROW, **fields):
        return self.http.post(f"/v2/models/{model}/infer", json={"inputs": [x], **fields})


def control(client, action, name, **parameters):
    path = f"/v2/repository/models/{name}/{action}"
    client.http.post(path, json={"parameters": parameters}).raise_for_status()


def await_restart(server, count):
    def has_restarted():
        samples = server.samples() if server.http.get("/v2/health/ready").is_success else []
        return any(
            each.name == "trtserve_server_restarts_total"
            and (each.labels["process"], each.value) == ("core", count)
            for each in samples
        )

    until(has_restarted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "held", NEGATE, HELD)
    write_model(folder, "vector", VECTOR)
    write_model(folder, "m", HASH, {"sequences": STATES})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    (config := folder / ".server.yaml").write_text(
        "{max_request_size: 1MiB, max_reading_size: 2MiB}"
    )
    with serving(folder, "--workers", 2, "--allow-client-shm", "--config", config) as server:
        yield server


@pytest.fixture
def pair(server):
    with through_each_worker(server) as pair:
        yield pair


def test_two_workers_requests_share_a_batch_and_a_count(server, pair):
    before = server.metric("requests_total", model="held", outcome="success")
    answers = at_once(lambda each: each.post("held", parameters={"explain": True}), pair)
    assert [each.json()["parameters"]["batch_rows"] for each in answers] == [2, 2]
    assert server.metric("requests_total", model="held", outcome="success") == before + 2


def test_a_worker_that_is_ahead_leaves_connections_to_one_that_is_behind(monkeypatch):
    monkeypatch.setattr(accepting, "_PATIENCE_S", 3600)

    async def main():
        counts, opened = [0, 0], [[], []]

        def connect(number):
            opened[number].append(protocol := asyncio.Protocol())
            return protocol

        async def settle(count):
            while sum(map(len, opened)) < count:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)

        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
            counts[1] = 1  # it is there, and takes none for now
            for _ in range(20):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            for number, count in enumerate((2, 20)):
                own = listener.dup(), partial(connect, number), opened[number]
                stack.callback(accepting.Acceptor(*own, Tally(counts, number)).close)
                await settle(count)
                assert sum(map(len, opened)) == count
        return sorted(map(len, opened))

    assert asyncio.run(asyncio.wait_for(main(), 60))[0] >= 8


def test_a_sequence_goes_on_through_either_worker_and_ends_through_either(pair):
    got = [send(pair[index % 2], "m", 1, index, "s" * (index == 0)) for index in range(4)]
    assert got == [folded(range(count + 1)) for count in range(4)]
    spoiled = tensor("x", "INT32", [1, 1], ["five"])
    assert pair[0].post("m", spoiled, parameters={"sequence_id": 1}).status_code == 400
    assert "an earlier chunk was refused" in send(pair[1], "m", 1, 6)[1]


def test_a_load_through_one_worker_holds_for_the_next_request_through_the_other(folder, pair):
    for version in (1, 2, 3):
        write_model(folder, "versioned", NEGATE, version=version)
        control(pair[0], "load", "versioned")
        assert pair[1].post("versioned").json()["model_version"] == str(version)
    control(pair[0], "unload", "versioned")
    assert pair[1].post("versioned").status_code == 404


def test_the_limit_on_bodies_is_the_servers_and_a_dead_workers_share_comes_back(server, pair):
    def is_full():
        body = json.dumps({"inputs": [ROW]}) + " " * (MIB // 2)
        return pair[1].http.post("/v2/models/negate/infer", content=body).status_code == 503

    (idle := process_named(server, "w1")).suspend()
    until(lambda: idle.status() == psutil.STATUS_STOPPED)
    with Wire(server) as first, Wire(server) as second:
        for wire in (first, second):
            wire.send(head(line=b"GET /v2/health/live HTTP/1.1"))
            assert wire.status() == 200
            wire.send(head(b"content-length: %d" % MIB) + bytes(MIB - 1))
        idle.resume()
        until(is_full)
        process_named(server, "w0").kill()
        until(lambda: not is_full())
    assert logged(server, "worker 0 was ended by a signal (Killed), and is being replaced")
    until(lambda: "worker 0 was ended" in pair[1].http.get("/v2/events").text)


def test_a_dead_workers_requests_leave_the_queue(server, pair):
    def wait_or_kill(role):
        if role == "wait":
            with pytest.raises(httpx.TransportError):
                pair[0].post("held")
        else:
            until(lambda: 'held",version="1"} 1' in depths())
            process_named(server, "w0").kill()

    def depths():
        lines = pair[1].http.get("/metrics").text.splitlines()
        return "".join(each for each in lines if each.startswith("trtserve_queue_depth"))

    at_once(wait_or_kill, ["wait", "kill"])
    until(lambda: 'held",version="1"} 0' in depths())


def test_a_region_serves_every_worker_and_outlasts_the_core(folder):
    x = np.float32([1, 2, 3, 4])
    request = {"inputs": [shared_input("r", 4)], "outputs": [shared_output("r", 16, 16)]}
    with (
        serving(folder / "vector", "--workers", 2, "--allow-client-shm") as server,
        through_each_worker(server) as pair,
        shared_object(x.tobytes() + bytes(16)) as path,
    ):
        region = {"key": path.name, "byte_size": 32}
        pair[0].http.post(f"{SYSTEM}/region/r/register", json=region).raise_for_status()
        server.core.kill()
        await_restart(server, 1)
        for each in pair:
            path.write_bytes(x.tobytes() + bytes(16))
            each.http.post("/v2/models/vector/infer", json=request).raise_for_status()
            assert path.read_bytes() == x.tobytes() + (-x).tobytes()
        pair[0].http.post(f"{SYSTEM}/region/r/unregister").raise_for_status()
        assert pair[1].http.post("/v2/models/vector/infer", json=request).status_code == 404
        until(
            lambda: not any(path.name in x.path for p in server.processes for x in p.open_files())
        )


def test_a_core_that_dies_comes_back_as_the_calls_had_left_it(folder):
    (config := folder / ".explicit.yaml").write_text("{load: explicit, preload: [vector, held, m]}")
    with (
        serving(folder, "--workers", 2, "--config", config) as server,
        through_each_worker(server) as pair,
    ):
        control(server, "load", "negate", config=json.dumps({"max_batch_size": 7}))
        control(server, "unload", "vector")
        assert send(server, "m", 1, 1, "s") == 1

        def wait_or_kill(role):
            if role == "wait":
                return pair[0].post("held")
            until(lambda: server.metric("queue_depth", model="held") == 1)
            return server.core.kill()

        in_hand, _ = at_once(wait_or_kill, ["wait", "kill"])
        assert (in_hand.status_code, in_hand.headers["retry-after"]) == (503, "1")
        while (answer := pair[1].post("negate")).status_code == 503:  # on the same connection
            assert pair[1].http.get("/v2/health/live").status_code == 200
        assert answer.json()["outputs"][0]["data"] == [-1, -2, -3, -4]
        await_restart(server, 1)
        assert server.http.get("/v2/models/negate/config").json()["max_batch_size"] == 7
        assert server.http.get("/v2/models/vector/ready").status_code == 404
        assert "must specify the START flag" in send(server, "m", 1, 2)[1]
        events = [(x["kind"], x["model"]) for x in server.http.get("/v2/events").json()["events"]]
        crash = events.index(("restart", None))
        assert ("unload", "vector") in events[:crash]  # which the dead core had recorded
        assert ("load", "negate") in events[crash:]


def test_a_model_that_keeps_crashing_the_core_is_set_aside_until_it_is_loaded(tmp_path):
    (flag := tmp_path / "flag").touch()
    (config := tmp_path / "server.yaml").write_text("strict_readiness: true")
    for name in ("bad", "good"):
        write_model(tmp_path / "models", name, NEGATE)
    environ = with_site(tmp_path, CRASHING.format(flag=str(flag)))
    with serving(tmp_path / "models", "--workers", 1, "--config", config, env=environ) as server:
        for count in (1, 2, 3):
            assert server.post("bad", ROW).status_code == 503
            await_restart(server, count)
        assert "in crashing" in logged(server, "the core crashed")["message"]
        assert logged(server, "while it was loading or running 'bad'")
        refused = server.post("bad", ROW)
        assert (refused.status_code, "it was set aside" in refused.text) == (404, True)
        assert server.post("good", ROW).is_success
        flag.unlink()
        control(server, "load", "bad")
        server.core.kill()
        await_restart(server, 4)
        assert server.post("bad", ROW).is_success


@pytest.mark.parametrize("device", ["double"])
def test_a_fatal_cuda_error_restarts_the_core_and_the_other_models_serve(host, gpu):
    gpu.fault_on_value = FAULT
    for name in ("bad", "good"):
        host.add(name, VECTOR)
    with serving(host.folder, "--workers", 1, "--device", "cuda:0") as server:
        for count in (1, 2, 3):
            assert server.post("good", tensor("x", "FP32", [1], [1])).is_success
            assert server.post("bad", tensor("x", "FP32", [1], [FAULT])).status_code == 503
            await_restart(server, count)
        assert logged(server, "CUDA_ERROR_ILLEGAL_ADDRESS")
        assert "it was set aside" in server.post("bad", tensor("x", "FP32", [1], [1])).text
        assert server.post("good", tensor("x", "FP32", [1], [1])).is_success


@contextmanager
def ending(*arguments):
    """A server that isn't to stop cleanly."""
    command = [*TRTSERVE, *SERVE, *map(str, arguments), "--log-format", "json"]
    with forking.popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            (server := Server(process)).wait_for_log("ready")
            yield server
        finally:
            process.kill()


def test_a_stop_during_a_restart_is_clean_and_a_scrape_gets_a_503(tmp_path):
    write_model(tmp_path, "negate", NEGATE)
    with ending(tmp_path, "--workers", 1, "--metrics-port", 0) as server:
        until(lambda: server.http.get("/v2/health/ready").is_success)
        (supervisor := server.processes[0]).suspend()
        server.core.kill()
        assert server.http.get(f"{server.addresses['metrics_url']}/metrics").status_code == 503
        supervisor.resume()
        server.wait_for_log("the core was ended by a signal")
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_core_that_stands_still_is_replaced_even_if_children_were_to_be_ignored(tmp_path):
    write_model(tmp_path / "models", "negate", NEGATE)
    environ = with_site(
        tmp_path,
        "import signal, sys\n"
        "if 'serve' in sys.orig_argv:\n"
        "    signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "    from trtserve.processes import supervisor\n"
        "    supervisor._FROZEN_S = 2\n",
    )
    with serving(tmp_path / "models", "--workers", 1, "--watchdog", "2s", env=environ) as server:
        server.core.suspend()
        assert server.post("negate", ROW).status_code == 503
        await_restart(server, 1)
        assert logged(server, "since it had stood still")


def test_a_worker_whose_link_breaks_gets_another(tmp_path):
    write_model(tmp_path, "negate", NEGATE)
    large = tensor("x", "FP32", [4096, 4], [1] * 4 * 4096)
    with ending(tmp_path, "--workers", 1) as server:
        assert server.post("negate", tensor("x", "FP32", [2000, 4], [1] * 8000)).is_success
        worker = process_named(server, "w0")
        limits = worker.rlimit(psutil.RLIMIT_NOFILE)
        worker.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))  # so its answer's block is dropped
        assert server.post("negate", large).status_code == 503
        worker.rlimit(psutil.RLIMIT_NOFILE, limits)

        def is_answered():
            with suppress(httpx.TransportError):  # the worker itself may have been replaced
                return server.post("negate", large).is_success

        until(is_answered)


def test_a_restart_deploys_nothing_new_and_keeps_steps_as_they_were(tmp_path):
    for name in ("first", "second", "kept"):
        write_model(tmp_path, name, VECTOR)
    write_chain(tmp_path, "pipe", "first", "second")
    write_chain(tmp_path, "gone", "kept")
    x = tensor("x", "FP32", [1], [1])
    with serving(tmp_path, "--workers", 1, "--load", "explicit") as server:
        for action, name in [
            ("load", "pipe"),
            ("load", "gone"),
            ("unload", "gone"),
            ("unload", "first"),
        ]:
            control(server, action, name)
        write_model(tmp_path, "kept", VECTOR, version=2)
        (tmp_path / "second/config.yaml").write_text("not: a config")
        server.core.kill()
        await_restart(server, 1)
        names = "first", "second", "kept", "gone"
        assert [server.post(each, x).status_code for each in names] == [404, 200, 200, 404]
        assert server.post("kept", x).json()["model_version"] == "1"
        control(server, "load", "first")
        assert server.post("pipe", x).json()["outputs"][0]["data"] == [1]
        control(server, "unload", "pipe", unload_dependents=True)
        assert [server.post(each, x).status_code for each in names[:2]] == [200, 404]


def test_a_core_that_cant_start_again_ends_the_server(tmp_path):
    write_model(tmp_path / "models", "negate", NEGATE)
    (config := tmp_path / "server.yaml").write_text("poll_interval: 1h")
    with ending(tmp_path / "models", "--workers", 1, "--config", config) as server:
        (tmp_path / "models").rename(tmp_path / "gone")
        server.core.kill()
        assert server.process.wait(60) == 1
        assert "keeps failing to start" in server.process.stderr.read()


def test_a_fault_at_start_up_ends_the_server_as_it_would_one_process(tmp_path):
    write_model(tmp_path, "broken", NEGATE).write_bytes(b"not a model")
    alone, several = (run_command("serve", tmp_path, "--port", 0, "--workers", x) for x in (0, 2))
    assert several.returncode == alone.returncode != 0
    assert several.stderr.splitlines()[-1][20:] == alone.stderr.splitlines()[-1][20:]


def test_a_signal_to_every_process_is_one_orderly_stop(folder):
    with serving(folder / "held", "--workers", 2) as server:

        def wait_or_stop(role):
            if role == "wait":
                return server.post("held", ROW).status_code
            until(lambda: server.metric("queue_depth", model="held") == 1)
            return [each.send_signal(signal.SIGTERM) for each in server.processes]

        assert at_once(wait_or_stop, ["wait", "stop"])[0] == 200
        assert server.process.wait(60) == 0


def test_nothing_outlives_a_supervisor_that_is_killed(tmp_path):
    write_python(tmp_path, "double", DOUBLE)
    with ending(tmp_path, "--workers", 2) as server:
        until(lambda: len(server.processes) == 5)
        processes = server.processes
        server.process.kill()
    until(lambda: all(map(is_gone, processes)))
