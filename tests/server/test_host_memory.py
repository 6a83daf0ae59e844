"""Limits that follow the host's memory, and short requests that name a large cost."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from tests.support.harness import tensor, write_model
from tests.support.listening import EXPAND, Wire, expanding, grpc_request, listening, outcome, post
from trtserve.api.http.bodies import Body
from trtserve.api.intake import Intake
from trtserve.config import server as server_config
from trtserve.config.server import ServerConfig
from trtserve.errors import UnavailableError
from trtserve.protocol.request import decode_in_steps

MIB, GIB = 1 << 20, 1 << 30
OPEN = "g (float[N,M] x) => (float[N,M] y) {y = Neg(x)}"
CACHED = """g (float[N,1] x, float[N,40000,P,128] past) => (float[N,1] y, int64[4] z) {
    y = Neg(x)
    z = Shape(past)
}"""


def config_in(monkeypatch, memory_bytes, **settings):
    monkeypatch.setattr(server_config, "usable_memory_bytes", lambda: memory_bytes)
    return ServerConfig(**settings)


@pytest.mark.parametrize("memory_bytes", [256 * MIB, GIB, 8 * GIB, 512 * GIB])
def test_the_default_budget_and_the_limits_fit_together(monkeypatch, memory_bytes):
    config, free_bytes = config_in(monkeypatch, memory_bytes), memory_bytes - 100 * MIB
    budget_bytes = config.budget_bytes(memory_bytes, free_bytes, is_host=True)
    assert free_bytes / 4 < budget_bytes < free_bytes - config.traffic_bytes


def test_only_the_limits_that_are_not_given_follow_the_memory(monkeypatch):
    config = config_in(monkeypatch, 512 * MIB, max_pending_size="1GiB")
    assert (config.max_request_bytes, config.max_decoding_bytes) == (16 * MIB, 64 * MIB)
    assert config.max_pending_bytes == GIB
    config = config_in(monkeypatch, 512 * GIB)
    assert (config.max_request_bytes, config.max_response_bytes) == (64 * MIB, GIB)


def test_the_limits_fit_beside_a_budget_that_is_given(monkeypatch):
    config = config_in(monkeypatch, 512 * MIB, memory_budget="256MiB")
    assert config.traffic_bytes == 208 * MIB
    assert 130 * MIB < config.beside_host_budget(512 * MIB, 400 * MIB).traffic_bytes <= 144 * MIB


def test_the_tensors_of_json_are_charged_before_they_are_filled():
    intake = Intake(ServerConfig(max_pending_size="1MiB"))
    body = json.dumps({"inputs": [tensor("x", "INT64", [100_000], [0] * 100_000)]}).encode()

    def decode(reader):
        return asyncio.run(intake.pace(decode_in_steps(body, None, reader.tensors.grow)))

    with Body(intake, MIB) as first, Body(intake, MIB) as second:
        assert decode(first).size_bytes == intake.pending.held_bytes == 800_000
        with pytest.raises(UnavailableError, match="the server is full"):
            decode(second)
    assert intake.pending.held_bytes == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "open", OPEN)
    write_model(folder, "cached", CACHED)
    write_model(folder, "expand", EXPAND)
    write_model(folder, "split", OPEN, {"profiles": [{"dims": {"N": [1, 1, 2], "M": 1}}]})
    limits = {"max_pending_size": "8MiB", "max_response_size": "32MiB"}
    with listening(folder, tmp_path_factory.mktemp("cache"), grpc_port=0, **limits) as server:
        yield server


def send(server, model, *inputs, **fields):
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})


@pytest.mark.parametrize("shape", [[10_000_000, 0], [20_000, 0], [0, 10_000_000]])
def test_an_empty_tensor_cannot_name_a_huge_axis(server, shape):
    response = send(server, "open", tensor("x", "FP32", shape, []))
    assert (response.status_code, "which holds no values" in response.text) == (400, True)
    request = grpc_request("open", ("x", "FP32", shape, b""))
    status, details = outcome(server.stub.ModelInfer, request)
    assert (status, "which holds no values" in details) == ("INVALID_ARGUMENT", True)


def test_ordinary_empty_tensors_are_served(server):
    for shape in ([0, 1920 * 1080], [64, 0], [0, 0]):
        response = send(server, "open", tensor("x", "FP32", shape, []))
        assert response.json()["outputs"][0]["shape"] == shape
    for rows in (2, 20_000):  # the model's own sizes don't count, nor those that data bears out
        past = tensor("past", "FP32", shape := [rows, 40_000, 0, 128], [])
        response = send(server, "cached", tensor("x", "FP32", [rows, 1], [1] * rows), past)
        assert response.json()["outputs"][1]["data"] == shape


def test_a_request_is_not_split_into_endless_runs(server):
    assert send(server, "split", tensor("x", "FP32", [99, 1], [1] * 99)).status_code == 200
    request = grpc_request("split", ("x", "FP32", [200_000, 1], bytes(800_000)))
    status, details = outcome(server.stub.ModelInfer, request)
    assert (status, "over 65536 runs of 2" in details) == ("INVALID_ARGUMENT", True)


def test_classes_count_as_the_response_before_they_are_made(server):
    def classes(count):
        inputs = tensor("x", "FP32", [1], [1]), tensor("n", "INT64", [1], [1_000_000])
        outputs = [{"name": "y", "parameters": {"classification": count}}]
        return send(server, "expand", *inputs, outputs=outputs)

    assert classes(3).json()["outputs"][0]["shape"] == [3]
    assert (classes(10**9).status_code, "max_response_size" in classes(10**9).text) == (400, True)


def test_long_responses_that_nobody_reads_do_not_pile_up(server):
    """All are let in before the first has run. Two of 30 MB fit in 8 + 2 * 32 MiB."""
    request = post(expanding(7_500_000), model=b"expand")
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(8)]
        server.call(lambda: [wire.send(request) for wire in wires])
        statuses = [wire.head()[0] for wire in wires]
    assert sorted(statuses) == [200] * 2 + [503] * 6
