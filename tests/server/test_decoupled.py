"""Decoupled models, over gRPC streams and over `generate`."""

import json
import queue
import socket
import time
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc

from tests.support.harness import serving, write_model
from tests.support.python_models import (
    COUNT,
    DOUBLE,
    ask,
    each_request,
    eventually,
    write_chain,
    write_python,
)

TEXT = {"datatype": "BYTES", "dims": [1]}
SENDER = "sender = request.get_response_sender()\n"
DECOUPLED = {
    "count": COUNT,
    "once": each_request(SENDER + "sender.send(answer(x), flags=FINAL)"),
    "stumbles": each_request(
        SENDER
        + "sender.send(answer([1]))\n"
        + "sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError('a slip')))\n"
        + "sender.send(answer([2]))\n"
        + "1 / 0"
    ),
    "drops": each_request(SENDER + "sender.send(answer([1]))"),
    "drops-in-a-cycle": each_request(SENDER + "cycle = [sender]\ncycle.append(cycle)"),
    "wordy": each_request(
        SENDER
        + "for _ in range(int(x[0])):\n"
        + "    sender.send(answer([0], parameters={'text': 'a' * 1_000_000}))\n"
        + "    print('one more')\n"
        + "sender.send(flags=FINAL)"
    ),
    "crashes": each_request(SENDER + "sender.send(answer([1]))\nos._exit(1)"),
    "later": each_request(
        SENDER + "threading.Timer(float(x[0]), sender.send, (answer(x), FINAL)).start()"
    ),
    "awaits": each_request(
        SENDER + "await asyncio.sleep(float(x[0]))\nsender.send(answer(x), flags=FINAL)",
        is_async=True,
    ),
    "floods": """
def initialize(self, args):
    self.sent = pb_utils.MetricFamily("sent", "", pb_utils.MetricFamily.GAUGE).Metric()
"""
    + each_request("""
        sender = request.get_response_sender()
        for number in range(1, 1 << 30):
            sender.send(answer(np.ones(250_000)))
            self.sent.set(number)
            if sender.is_cancelled():
                break
        self.sent.set(-1)
        sender.send(flags=FINAL)
    """),
}
WORDS = """
def execute(self, requests):
    for request in requests:
        sender, own = request.get_response_sender(), json.loads(request.parameters())
        for word in x_of(request, "text_input")[0, 0].decode().split()[: own.get("max_tokens")]:
            output = pb_utils.Tensor("text_output", np.array([word], object))
            sender.send(pb_utils.InferenceResponse([output], parameters={"length": len(word)}))
        sender.send(flags=FINAL)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, methods in DECOUPLED.items():
        write_python(folder, name, methods, decoupled=True)
    tensors = {"inputs": {"text_input": TEXT}, "outputs": {"text_output": TEXT}}
    write_python(folder, "words", WORDS, decoupled=True, max_batch_size=1, **tensors)
    write_python(folder, "double", DOUBLE)
    write_python(folder, "picky", each_request("assert x[0] < 2, 'too large'\nreturn answer(x)"))
    write_model(folder, "rows", "g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    write_chain(folder, "count-doubled", "double", "count", "double")
    write_python(folder, "slow", each_request("time.sleep(0.3)\nreturn answer(x)"))
    write_chain(folder, "count-slowly", "count", "slow")
    write_chain(folder, "count-twice", "count", "count")
    write_chain(folder, "count-picked", "count", "picky")
    write_chain(folder, "flood-doubled", "floods", "double")
    flags = "--grpc-port", 0, "--load", "on-demand"
    with serving(folder, *flags, logs_tracebacks=True) as server:
        yield server


@contextmanager
def stream(server):
    """Yields a function that sends, and one that returns the next responses as simple values."""
    results = queue.Queue()

    def send(model, *values, **options):
        x = triton_grpc.InferInput("x", [len(values)], "FP32")
        client.async_stream_infer(model, [x.set_data_from_numpy(np.float32(values))], **options)

    def take(count):
        return [simple(*results.get(timeout=30)) for _ in range(count)]

    def simple(result, error):
        if error:
            return error.message()
        response, y = result.get_response(), result.as_numpy("y")
        is_final = response.parameters["triton_final_response"].bool_param
        return (None if y is None else y[0].item(), is_final)

    with server.grpc_client() as client:
        client.start_stream(lambda result, error: results.put((result, error)))
        yield send, take
        client.stop_stream()
    assert results.empty()


def events(server, model, body):
    response = server.http.post(f"/v2/models/{model}/generate_stream", json=body)
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8", response.text
    return [json.loads(x.removeprefix("data: ")) for x in response.text.split("\n\n") if x]


@contextmanager
def unread_stream(server, model, x):
    host, port = server.url.removeprefix("http://").split(":")
    body = json.dumps({"x": x})
    head = f"POST /v2/models/{model}/generate_stream HTTP/1.1\r\nhost: {host}"
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        yield connection


def sent_count(server):
    return next((each.value for each in server.samples() if each.name == "sent"), 0)


def settled_count(server):
    """Waits until the producer has come to a stop."""

    def is_still():
        before = sent_count(server)
        time.sleep(0.5)
        return before > 0 and before == sent_count(server) and before

    return eventually(is_still)


def test_a_stream_gets_each_response_and_the_empty_last_only_if_it_asks(server):
    with stream(server) as (send, take):
        send("count", 3)
        assert take(3) == [(0, False), (1, False), (2, False)]
        send("count", 0, enable_empty_final_response=True)
        assert take(1) == [(None, True)]
        send("once", 5)
        assert take(1) == [(5, True)]


def test_many_responses_keep_their_order(server):
    with stream(server) as (send, take):
        send("count", 5000)
        assert [y for y, _ in take(5000)] == list(range(5000))


@pytest.mark.parametrize("model", ["later", "awaits"])
def test_a_later_request_may_be_answered_first(server, model):
    for name in (model, "double"):
        server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()
    with stream(server) as (send, take):
        send(model, 1)
        send(model, 0)
        send("double", 4)
        assert take(3)[2] == (1, True)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("stumbles", [(1, False), "a slip", (2, False), "ZeroDivisionError"]),
        ("drops", [(1, False), "dropped the request without"]),
        ("drops-in-a-cycle", ["dropped the request without"]),
        ("crashes", [(1, False), "exited with status 1"]),
        (
            "count-picked",
            [(0, False), (1, False), "model 'count-picked': step 2 ('picky'): Assert"],
        ),
    ],
)
def test_a_stream_that_is_cut_short_ends_with_an_error(server, model, expected):
    with stream(server) as (send, take):
        send(model, 9)
        for got, wanted in zip(take(len(expected)), expected, strict=True):
            assert wanted in got if isinstance(wanted, str) else got == wanted


def test_an_ensemble_runs_its_later_steps_for_each_response(server):
    with stream(server) as (send, take):
        send("count-doubled", 2, enable_empty_final_response=True)
        responses = take(4)
        assert [y for y, _ in responses] == [0, 2, 4, 6]
        assert responses[-1][1] or take(1) == [(None, True)]
        send("count-twice", 4)
        assert [y for y, _ in take(6)] == [0, 0, 1, 0, 1, 2]
    policy = server.http.get("/v2/models/count-twice/config").json()["model_transaction_policy"]
    assert policy == {"decoupled": True}


def test_an_ensembles_last_response_is_final_if_its_producer_has_ended_by_then(server):
    with stream(server) as (send, take):
        send("count-slowly", 2)
        assert take(2) == [(0, False), (1, True)]


def test_a_failure_before_the_first_event_is_an_event_with_its_status(server):
    response = server.http.post("/v2/models/picky/generate_stream", json={"x": 5})
    assert response.status_code == 500
    assert response.text == 'data: {"error":"model \'picky\': AssertionError: too large"}\n\n'


def test_parameters_count_towards_what_a_reader_is_behind(server):
    def count():
        return sum("one more" in line for line in server.log)

    with unread_stream(server, "wordy", 200):
        eventually(count)
        time.sleep(1)
        assert count() < 40


@pytest.mark.parametrize("model", ["count", "count-twice"])
def test_a_call_with_one_response_is_refused(server, model):
    response = ask(server, model, 1)
    assert response.status_code == 501
    assert "doesn't support models with decoupled transaction policy" in response.text


def test_generate_stream_sends_an_event_for_each_response(server):
    body = {"id": "a", "text_input": "é\ntwo three", "parameters": {"max_tokens": 2}}
    lead = {"id": "a", "model_name": "words", "model_version": "1"}
    assert events(server, "words", body) == [
        lead | {"length": 1, "text_output": "é"},
        lead | {"length": 3, "text_output": "two"},
    ]
    assert events(server, "words/versions/1", {"text_input": ""}) == []
    assert [x.get("y") or x["error"] for x in events(server, "drops", {"x": 1})] == [
        1,
        "model 'drops': the model dropped the request without TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    ]


@pytest.mark.parametrize(
    ("model", "body", "status", "expected"),
    [
        ("words", {"text_input": "one"}, 200, '"text_output":"one"'),
        ("double", {"x": [1, 2]}, 200, '"y":[2.0,4.0]'),
        ("rows", {"x": [1, 2, 3, 4]}, 200, '"y":[-1.0,-2.0,-3.0,-4.0]'),
        ("words", {"text_input": "one two"}, 400, "exactly 1 response"),
        ("words", {"text_input": "one two three"}, 400, "exactly 1 response"),
        ("words", {"text_input": ""}, 400, "exactly 1 response"),
        ("words", {"text": "one"}, 400, "input 'text_input' is missing"),
        ("words", {"text_input": 1}, 400, "input 'text_input'"),
        ("words", {"text_input": "a", "stop": ["b"]}, 400, "parameter 'stop' has invalid type"),
        ("words", [1], 400, "expected a JSON object"),
        ("rows", {"x": [1, 2, 3]}, 400, "can't fill the shape [-1, 2]"),
        ("rows", {"x": [0] * 600_000}, 413, "Send large tensors to /infer"),
        ("absent", {}, 404, "unknown model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_generate_gives_one_response_or_the_cause(server, model, body, status, expected):
    response = server.http.post(f"/v2/models/{model}/generate", json=body)
    assert (response.status_code, expected in response.text) == (status, True), response.text[:300]


@pytest.mark.parametrize("model", ["floods", "flood-doubled"])
def test_an_http_reader_holds_back_its_producer_and_leaving_cancels_it(server, model):
    with unread_stream(server, model, 1) as connection:
        count = settled_count(server)
        assert count < 40  # of a megabyte each, most of them in the kernel's buffers
        while sent_count(server) == count:
            connection.recv(1 << 22)
    eventually(lambda: sent_count(server) == -1)


def test_a_grpc_reader_holds_back_its_producer_and_leaving_cancels_it(server):
    x = triton_grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([1]))
    gate = queue.Queue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: gate.put(gate.get()))
        client.async_stream_infer("floods", [x])
        count = settled_count(server)
        gate.put(None)
        eventually(lambda: sent_count(server) > count)
        client.stop_stream(cancel_requests=True)
    assert count < 100
    eventually(lambda: sent_count(server) == -1)


def test_a_slow_but_steady_reader_is_not_taken_for_a_stalled_one(tmp_path):
    write_python(tmp_path, "count", COUNT, decoupled=True)
    write_python(tmp_path, "slow", each_request("time.sleep(0.05)\nreturn answer(x[:1])"))
    write_chain(tmp_path, "steps", "count", "slow")
    (config := tmp_path / ".server.yaml").write_text("run_timeout: 1500ms")
    with serving(tmp_path, "--config", config) as server:
        assert [x.get("y") for x in events(server, "steps", {"x": [70, 4000]})] == [*range(70)]
