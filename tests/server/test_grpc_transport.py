"""What lies under gRPC's messages: flow control, pings, and messages that are refused unread."""

import queue
import struct

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.support.grpc_links import EMPTY_SETTINGS, PREFACE, connect
from tests.support.harness import write_model
from tests.support.listening import NO_PROXY, Wire, grpc_request, head, listening, outcome
from tests.support.sequence_models import HASH, STATES, send
from tests.support.triton_tools import HELD, NEGATE, until

MIB = 1 << 20
LIMITS = {"max_request_size": "8MiB", "max_reading_size": "16MiB"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "held", NEGATE, HELD)
    write_model(folder, "m", HASH, {"sequences": STATES})
    settings = {"grpc_port": 0, "grpc": {"max_ping_strikes": 2}, **LIMITS}
    with listening(folder, tmp_path_factory.mktemp("cache"), **settings) as server:
        yield server


def rows(size_bytes, model="negate"):
    return grpc_request(model, ("x", "FP32", [size_bytes // 16, 4], bytes(size_bytes)))


def chunk(sequence_id, value, filler_bytes=0):
    request = grpc_request("m", ("x", "INT32", [1, 1], np.int32(value).tobytes()))
    request.id = str(value)
    request.parameters["sequence_id"].int64_param = sequence_id
    if filler_bytes:
        request.raw_input_contents.append(bytes(filler_bytes))
    return request


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_chunk_over_the_size_limit_ends_its_own_sequence(server, is_streamed, compression):
    assert (send(server, "m", 1, 1, "s"), send(server, "m", 2, 1, "s")) == (1, 1)
    large = chunk(1, 3, 9 * MIB)
    if is_streamed:
        call = server.stub.ModelStreamInfer(iter([chunk(1, 2), large]), compression=compression)
        assert next(call).infer_response.raw_output_contents == [np.int32(5).tobytes()]
        status, details = outcome(lambda timeout: call)
    else:
        status, details = outcome(server.stub.ModelInfer, large, compression=compression)
    assert (status, "exceeds the maximum allowed" in details) == ("RESOURCE_EXHAUSTED", True)
    status, message = send(server, "m", 1, 4)
    assert (status, "an earlier chunk was refused" in message) == (400, True)
    assert send(server, "m", 2, 4, "e") == 7


def test_a_message_that_finds_the_server_full_leaves_its_stream_open(server):
    assert send(server, "m", 3, 1, "s") == 1
    with Wire(server) as first, Wire(server) as second:
        for wire in (first, second):
            wire.send(head(b"content-length: %d" % (8 * MIB)) + bytes(8 * MIB - 1))
        until(lambda: server.intake.reading.held_bytes == 2 * (8 * MIB - 1))
        requests = [chunk(3, 2, 6 * MIB), chunk(3, 3), rows(16)]
        answers = list(server.stub.ModelStreamInfer(iter(requests), timeout=60))
    assert [each.infer_response.id for each in answers] == ["2", "3", ""]
    assert "the server is full" in answers[0].error_message
    assert "an earlier chunk was refused" in answers[1].error_message
    assert answers[2].error_message == ""
    until(lambda: server.intake.reading.held_bytes == 0)


def test_a_connections_first_message_may_be_large(server):
    options = [*NO_PROXY, ("grpc.use_local_subchannel_pool", 1)]
    for _ in range(10):
        with grpc.insecure_channel(server.addresses["grpc"], options) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            assert outcome(stub.ModelInfer, rows(MIB)) == ("OK", "")


def test_refused_and_cancelled_calls_give_their_window_back(server):
    for _ in range(12):
        assert outcome(server.stub.ModelInfer, rows(9 * MIB))[0] == "RESOURCE_EXHAUSTED"
        for call in [server.stub.ModelInfer.future(rows(MIB)) for _ in range(30)]:
            call.cancel()
    until(lambda: server.intake.reading.held_bytes == server.intake.call_count == 0)
    assert outcome(server.stub.ModelInfer, rows(3 * MIB)) == ("OK", "")


def test_a_stream_that_is_not_being_read_holds_up_no_other_call(server):
    waiting = queue.SimpleQueue()
    for request in (rows(16, "held"), *[rows(16)] * 3000):
        waiting.put(request)
    call = server.stub.ModelStreamInfer(iter(waiting.get, None), timeout=60)
    until(waiting.empty)
    assert outcome(server.stub.ModelInfer, rows(16, "held")) == ("OK", "")
    waiting.put(None)
    assert [each.error_message for each in call] == [""] * 3001


def test_a_peer_that_pings_too_often_is_sent_away(server):
    with connect(server, "grpc") as connection, connection.makefile("rb") as file:
        connection.settimeout(30)
        connection.sendall(PREFACE + EMPTY_SETTINGS + (b"\0\0\x08\6\0\0\0\0\0" + bytes(8)) * 4)
        goaway_with_enhance_your_calm = b"\0\0\x08\7\0" + struct.pack(">III", 0, 0, 11)
        assert goaway_with_enhance_your_calm in file.read()


@pytest.mark.parametrize(
    "sent", [b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n", PREFACE + b"\xff" * 99]
)
def test_what_is_not_http2_is_disconnected(server, sent):
    with connect(server, "grpc") as connection, connection.makefile("rb") as file:
        connection.settimeout(30)
        connection.sendall(sent)
        assert len(file.read()) < 1000
