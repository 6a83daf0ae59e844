"""More work than the streams can take: bounds, timeouts, order, and callers who leave."""

import asyncio
import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest

from tests.support.callers import ALONE, ON_BOTH, SLOW, VECTOR, Runs, calling, listening, message
from tests.support.harness import tensor
from tests.support.python_models import each_request, write_python
from tests.support.triton_tools import until
from trtserve.errors import QueueTimeoutError
from trtserve.scheduler import patience
from trtserve.spec.messages import CoreRequest

# Its block grows with its input's value, which no shape foretells.
FILL = """g (int64[1] x) => (float y) {
    k = Constant<value_int=1000>() n = Mul(x, k)
    ones = ConstantOfShape<value=float[1] {1}>(n) y = ReduceMax<keepdims=0>(ones)}"""

NO_EXPRESS = {"enable_express_stream": False}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def runs(host, monkeypatch):
    runs = Runs(monkeypatch)
    yield runs
    runs.release()


@pytest.fixture
def busy(host, runs):
    """Starts a server and holds its streams, each with a request of 4 bytes to model `m`."""

    def start(streams=1, **settings):
        server = stack.enter_context(listening(host, streams=streams, **settings))
        callers = stack.enter_context(calling(server))
        stack.callback(runs.release)
        runs.seen.clear()
        for count in range(1, streams + 1):
            slow.append(callers.call("http", "m", SLOW))
            runs.wait_for_slow(count)
        return server, callers

    slow = []
    with ExitStack() as stack:
        yield start
    assert {each.result() for each in slow} == {-SLOW}


def x(value, dtype=np.float32):
    return {"x": np.array([value], dtype)}


@pytest.mark.parametrize(
    ("queue", "settings", "refusal"),
    [
        ({"max_size": 3}, {}, "Exceeds maximum queue size of 3 requests"),
        ({"max_bytes": 120}, {}, "Exceeds maximum queue size of 120 bytes"),
        ({}, {"max_pending_size": 124}, "it may hold 124 bytes of unanswered requests"),
    ],
)
def test_a_bound_is_exact_and_its_room_comes_back(host, busy, runs, queue, settings, refusal):
    host.add("m", VECTOR, queue=queue, **ALONE)
    server, callers = busy(**settings)
    waiting = [callers.queue("http", "m", 1, 10), callers.queue("grpc", "m", 2, 10)]
    leaving = callers.stub.ModelInfer.future(message("m", 9, 10))
    until(lambda: callers.depth("m") == 3)
    for transport in ON_BOTH:
        assert refusal in callers.call(transport, "m", 9).result()

    leaving.cancel()
    until(lambda: callers.depth("m") == 2)
    waiting.append(callers.queue("http", "m", 3, 10))
    runs.release()
    assert [each.result() for each in waiting] == [-1, -2, -3]
    assert runs.seen == [SLOW, 1, 2, 3]
    assert callers.call("http", "m", 4, 1000).result() == -4  # alone, any size gets in
    assert server.metric("requests_total", model="m", outcome="rejected") == 2


def test_a_full_queue_refuses_a_large_body_unread(host, busy):
    host.add("m", VECTOR, queue={"max_size": 1}, **ALONE)
    server, callers = busy()
    callers.queue("http", "m", 1)
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/v2/models/m/infer", headers={"content-length": 1 << 20})
        response = connection.getresponse()
        assert (response.status, response.getheader("retry-after")) == (503, "1")


def test_a_timeout_fires_while_every_stream_is_busy(host, busy, runs):
    host.add("m", VECTOR, **ALONE)
    host.add("impatient", VECTOR, queue={"timeout": "50ms"}, **ALONE)
    server, callers = busy(streams=2, device=NO_EXPRESS)
    patient = callers.queue("http", "m", 1, timeout=10**9)
    for transport in ON_BOTH:
        own = callers.call(transport, "m", 9, timeout=100_000)
        models = callers.call(transport, "impatient", 9, timeout=10**9)
        assert "Request timeout expired after 100 ms" in own.result()
        assert "Request timeout expired after 50 ms" in models.result()
    assert server.memory("m")["in_flight"] == 3
    runs.release()
    assert patient.result() == -1
    assert runs.seen == [SLOW, SLOW, 1]


def test_expired_work_does_not_run_when_the_event_loop_is_late(host, runs):
    async def send():
        slow = host.send("m", x(SLOW))
        runs.wait_for_slow()
        late = host.send("m", x(9), timeout_ns=1)
        runs.release()
        until(lambda: not host.model("m").in_flight)  # no timer can fire meanwhile
        return await asyncio.gather(slow, late, return_exceptions=True)

    host.add("m", VECTOR, **ALONE)
    host.start(streams=1)
    runs.seen.clear()
    assert isinstance(asyncio.run(send())[1], QueueTimeoutError)
    assert runs.seen == [SLOW]


@pytest.mark.parametrize("padding_bytes", [0, 100_000])
def test_the_work_of_a_caller_who_left_never_runs(host, busy, runs, padding_bytes):
    """uvicorn stops reading, and so stops seeing a hang-up, when a body's piece exceeds 64 KiB."""
    host.add("m", VECTOR, **ALONE)
    server, callers = busy()
    body = json.dumps({"inputs": [tensor("x", "FP32", [1], [9])]}).encode() + b" " * padding_bytes
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n" % len(
        body
    )
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        # The connection's window is widened first, so that the body arrives in one piece.
        connection.request("POST", "/v2/models/m/infer", b" " * padding_bytes * 40)
        connection.getresponse().read()
        connection.send(head + b"expect: 100-continue\r\n\r\n")
        assert b"100 Continue" in connection.sock.recv(100)
        connection.send(body)
        until(lambda: callers.depth("m") == 1)
    until(lambda: callers.depth("m") == 0)
    runs.release()
    assert callers.call("http", "m", 1).result() == -1
    assert runs.seen == [SLOW, 1]
    assert server.metric("requests_total", model="m", outcome="cancelled") == 1


@pytest.mark.parametrize("fate", ["waits", "leaves", "expires"])
def test_a_run_that_outgrew_its_block_runs_again_only_for_a_waiting_caller(host, monkeypatch, fate):
    async def send():
        timeout_ns = 200_000_000 * (fate == "expires")
        request = CoreRequest("fill", x(SLOW, np.int64), timeout_ns=timeout_ns)
        reply, _ = host.client.submit(request)
        first.wait_for_slow()
        second = Runs(monkeypatch)
        other = host.send("m", x(SLOW))  # it has used less time, so it goes before the retry
        if fate == "leaves":
            host.client.abort(request.id)
        first.release()
        second.wait_for_slow()
        if fate == "expires":
            with pytest.raises(QueueTimeoutError):
                await reply
        second.release()
        await other
        if fate == "waits":
            assert (await reply).outputs["y"] == 1
        until(lambda: not host.model("fill").in_flight)
        return second.seen.count(SLOW) - 1

    host.add("fill", FILL)
    host.add("m", VECTOR, **ALONE)
    host.start(streams=1, device=NO_EXPRESS)
    first = Runs(monkeypatch)
    assert bool(asyncio.run(send())) == (fate == "waits")


def test_priorities_need_no_config_and_equals_go_in_order(host, busy, runs):
    host.add("m", VECTOR, **ALONE)
    _, callers = busy()
    waiting = [
        callers.queue(ON_BOTH[value % 2], "m", value, priority=priority)
        for value, priority in enumerate([0, 7, 1, 0, 7, 1])
    ]
    runs.release()
    assert [each.result() for each in waiting] == [0, -1, -2, -3, -4, -5]
    assert runs.seen == [SLOW, 2, 5, 1, 4, 0, 3]


def test_priorities_hold_among_requests_that_waited_for_a_load(host, monkeypatch):
    async def send():
        replies = [host.send("m", x(value), priority=value) for value in (303, 302, 301)]
        can_load.set()
        await asyncio.gather(*replies)

    def submit(model, request, **options):
        """A stream may start each before the next is handed over."""
        handed_over.append(request.level)
        return real_submit(model, request, **options)

    host.add("m", VECTOR, **ALONE)
    host.start(load="on-demand")
    can_load, handed_over, real_submit = threading.Event(), [], host.device.submit
    monkeypatch.setattr(host.device, "submit", submit)
    host.repository.workers.submit("m", lambda: can_load.wait(60))
    asyncio.run(send())
    assert handed_over == [301, 302, 303]


def test_a_flooded_model_leaves_another_its_places_and_its_turn(host, busy, runs):
    host.add("m", VECTOR, queue={"max_size": 4}, **ALONE)
    host.add("other", VECTOR, **ALONE)
    _, callers = busy(device=NO_EXPRESS)
    waiting = [callers.queue("http", "m", 1, priority=1) for _ in range(4)]
    assert "Exceeds maximum queue size" in callers.call("http", "m", 9).result()
    waiting += [callers.queue("http", "other", 2) for _ in range(2)]
    runs.release()
    assert [each.result() for each in waiting] == [-1] * 4 + [-2] * 2
    assert runs.seen == [SLOW, 2, 2, 1, 1, 1, 1]  # the slow run has used up the first's share


@pytest.mark.parametrize("streams", [1, 2])
def test_a_short_run_passes_the_long_ones_that_occupy_every_stream(host, busy, runs, streams):
    host.add("m", VECTOR, **ALONE)
    host.add("other", VECTOR, **ALONE)
    _, callers = busy(streams)
    own = callers.queue("http", "m", 1)
    for transport in ON_BOTH * 3:
        assert callers.call(transport, "other", 2).result() == -2
    assert not own.done()
    assert host.memory().peak_committed_bytes <= host.plans(streams)[0].total_bytes
    runs.release()
    assert own.result() == -1


@pytest.mark.parametrize("model", ["engine", "python"])
def test_once_callers_keep_leaving_those_who_would_leave_are_refused(
    host, runs, monkeypatch, tmp_path, model
):
    def request(value, waited_s):
        return CoreRequest(model, x(value), arrived_ns=time.monotonic_ns() - waited_s * 10**9)

    async def send():
        slow = host.send(model, x(SLOW))
        until(lambda: SLOW in runs.seen or started.exists())
        for leaving in [request(9, 20) for _ in range(8)]:
            host.client.submit(leaving)[0].cancel()
            host.client.abort(leaving.id)
        waiting = [host.client.submit(request(each, each))[0] for each in (26, 15, 1)]
        runs.release()
        released.touch()
        return await asyncio.gather(slow, *waiting, return_exceptions=True)

    started, released = tmp_path / "started", tmp_path / "released"
    held = f"""
        open({str(started)!r}, "w").close()
        while not os.path.exists({str(released)!r}):
            time.sleep(0.01)
        return answer(-x)"""
    write_python(host.folder, "python", each_request(held))
    host.add("engine", VECTOR, **ALONE)
    host.start(streams=1)
    monkeypatch.setattr(patience, "_TICK", 0)  # or they would have to leave seconds apart
    _, patient, late, fresh = asyncio.run(send())
    assert (patient.outputs["y"], fresh.outputs["y"]) == (-26, -1)
    assert (late.http_status, "it is overloaded" in str(late)) == (503, True)


def test_thousands_of_requests_leave_nothing_behind_and_both_streams_working(host, runs):
    async def caller(values):
        for value in values:
            timeout_ns = choices.choice([0, 1, 100_000, 1_000_000, 10**10])
            request = CoreRequest("m", x(value), timeout_ns=timeout_ns)
            reply, _ = host.client.submit(request)
            if choices.random() < 0.1:
                reply.cancel()
                host.client.abort(request.id)
                continue
            try:
                answer = await reply
            except QueueTimeoutError:
                expired.add(value)
            else:
                assert answer.outputs["y"].tolist() == [-value]
                batch_rows[answer.batch_rows] += 1

    async def send():
        await asyncio.gather(*(caller(range(1000 + n, 5000, 50)) for n in range(50)))
        until(lambda: not host.model("m").in_flight)
        assert (host.model("m").queue.depth, host.memory("m").by_kind["activation"]) == (0, 0)
        assert not host.device.scheduler.jobs
        slow = []
        for count in (1, 2):
            slow.append(host.send("m", x(SLOW)))
            runs.wait_for_slow(count)
        runs.release()
        await asyncio.gather(*slow)

    host.add("m", VECTOR, batching={"max_delay": "500us"})
    host.start(streams=2)
    choices, expired, batch_rows = random.Random(0), set(), Counter()
    runs.seen.clear()
    asyncio.run(send())
    assert len(expired) > 100
    assert max(batch_rows) > 1
    assert not expired & {*map(float, runs.seen)}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_pinned_to_one_core_it_has_one_stream_and_the_express_one(host):
    host.add("m", "g (float[N, N] x) => (float[N, N] y) {y = MatMul(x, x)}")
    cores, before = os.sched_getaffinity(0), {each.id for each in psutil.Process().threads()}
    os.sched_setaffinity(0, [min(cores)])
    try:
        host.start(streams=None, preset="high_performance")
    finally:
        os.sched_setaffinity(0, cores)
    host.infer("m", x=np.ones((32, 32), np.float32))
    assert host.device.info.stream_count == 1
    until(lambda: len({x.id for x in psutil.Process().threads()} - before) == 2)
