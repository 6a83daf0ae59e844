"""What lies under gRPC's messages: flow control, pings, and messages that are refused unread."""

import gc
import queue
import struct
from contextlib import ExitStack, contextmanager
from urllib.parse import unquote

import grpc
import numpy as np
import pytest
from httpunk._httpunk import H2Codec, H2FrameHeaders
from tritonclient.grpc import service_pb2_grpc

from tests.support.grpc_links import EMPTY_SETTINGS, PREFACE, connect
from tests.support.harness import write_model
from tests.support.listening import NO_PROXY, Wire, grpc_request, head, listening, outcome
from tests.support.sequence_models import HASH, STATES, send
from tests.support.triton_tools import NEGATE, until
from trtserve.api.grpc.connection import GrpcConnection

MIB = 1 << 20
DATA, HEADERS, RESET, PING, GOAWAY, WINDOW_UPDATE, END_HEADERS = 0, 1, 3, 6, 7, 8, 4
LIMITS = {"max_request_size": "8MiB", "max_reading_size": "16MiB"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "patient", NEGATE, {"max_batch_size": 64, "batching": {"max_delay": "1h"}})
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


@contextmanager
def full(server):
    """Two bodies that never end take all but two bytes of `max_reading_size`."""
    with Wire(server) as first, Wire(server) as second:
        for wire in (first, second):
            wire.send(head(b"content-length: %d" % (8 * MIB)) + bytes(8 * MIB - 1))
        until(lambda: server.intake.reading.held_bytes == 2 * (8 * MIB - 1))
        yield
    until(lambda: server.intake.reading.held_bytes == 0)


def test_a_message_that_finds_the_server_full_leaves_its_stream_open(server):
    assert send(server, "m", 3, 1, "s") == 1
    with full(server):
        requests = [chunk(3, 2, 6 * MIB), chunk(3, 3), rows(16)]
        answers = list(server.stub.ModelStreamInfer(iter(requests), timeout=60))
    assert [each.infer_response.id for each in answers] == ["2", "3", ""]
    assert "the server is full" in answers[0].error_message
    assert "an earlier chunk was refused" in answers[1].error_message
    assert answers[2].error_message == ""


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


def test_refused_calls_never_cost_the_connection(server):
    waiting = queue.SimpleQueue()
    stream = server.stub.ModelStreamInfer(iter(waiting.get, None), timeout=120)
    method = server.channel.unary_unary("/inference.GRPCInferenceService/ModelReady")
    for _ in range(12):
        calls = [method.future(bytes(MIB)) for _ in range(100)]
        assert {each.code().name for each in calls} == {"RESOURCE_EXHAUSTED"}
    waiting.put(rows(16))
    waiting.put(None)
    assert [each.error_message for each in stream] == [""]


def test_streams_that_are_not_being_read_are_charged_and_hold_up_no_other_call(server):
    requests = [rows(16, "patient"), *[rows(16)] * 300, *[rows(MIB)] * 5]
    calls = [server.stub.ModelStreamInfer(iter(requests), timeout=60) for _ in range(6)]
    until(lambda: server.core.repository.find("patient").queue_depths()["1"] == 6)
    until(lambda: server.intake.reading.held_bytes > 5 * MIB)
    assert outcome(server.stub.ModelInfer, rows(16 * 58, "patient")) == ("OK", "")
    assert [[each.error_message for each in call] for call in calls] == [[""] * 306] * 6
    assert server.intake.reading.held_bytes == 0


def test_a_full_server_answers_what_it_has_read_of_a_stream_and_drops_the_rest(server):
    assert send(server, "m", 5, 1, "s") == 1
    requests = [rows(16, "patient"), *[rows(16)] * 255, chunk(5, 2), *[rows(MIB)] * 2]
    with full(server):
        call = server.stub.ModelStreamInfer(iter(requests), timeout=60)
        until(lambda: not server.core.repository.find("m").sequences["1"].has(5, ""))
        until(lambda: server.intake.reading.held_bytes <= 16 * MIB)
        assert outcome(server.stub.ModelInfer, rows(16 * 63, "patient")) == ("OK", "")
        assert [next(call).error_message for _ in range(256)] == [""] * 256
        with pytest.raises(grpc.RpcError, match="has dropped what this call had sent ahead"):
            next(call)
    assert call.code().name == "UNAVAILABLE"


def frame(kind, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream_id) + payload


def opening(stream_id, method=b"ModelInfer", more=b""):
    path = b"/inference.GRPCInferenceService/" + method
    fields = {b":path": path, b":authority": b"localhost", b"content-type": b"application/grpc"}
    literals = (bytes([0, len(k)]) + k + bytes([len(x)]) + x for k, x in fields.items())
    return frame(HEADERS, END_HEADERS, stream_id, b"\x83\x86" + b"".join(literals) + more)


def first_status(connection):
    codec = H2Codec("client")
    while data := connection.recv(1 << 16):
        for each in codec.receive(data):
            if isinstance(each, H2FrameHeaders):
                return int(each.headers["grpc-status"]), unquote(each.headers["grpc-message"])
    raise AssertionError("the connection has ended")


def test_the_beginnings_of_small_messages_are_bounded_over_all_connections(server):
    begun = struct.pack(">BI", 0, 16_000) + bytes(15_995)
    calls = b"".join(opening(each) + frame(DATA, 0, each, begun) for each in range(1, 800, 2))
    charge_bytes = 400 * len(begun) - (64 << 10)
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server, "grpc")) for _ in range(3)]
        for connection in connections[:2]:
            connection.sendall(PREFACE + EMPTY_SETTINGS + calls)
        until(lambda: server.intake.reading.held_bytes == 2 * charge_bytes)
        connections[2].settimeout(30)
        connections[2].sendall(PREFACE + EMPTY_SETTINGS + calls)
        code, details = first_status(connections[2])
        assert (code, "the server is full" in details) == (14, True)
        assert 2 * charge_bytes <= server.intake.reading.held_bytes <= 16 * MIB
        assert outcome(server.stub.ModelInfer, rows(16)) == ("OK", "")
    until(lambda: server.intake.reading.held_bytes == 0)


LARGE_METADATA = {
    "one value": [("filler", "v" * 300_000)],
    "many": [(f"key-{each}", "1") for each in range(9000)],
    "long names": [("n" * 3000, "1")] * 100,
}


@pytest.mark.parametrize("kind", LARGE_METADATA)
def test_metadata_that_the_library_would_cut_short_refuse_only_their_call(server, kind):
    waiting = queue.SimpleQueue()
    stream = server.stub.ModelStreamInfer(iter(waiting.get, None), timeout=60)
    assert outcome(server.stub.ModelInfer, rows(16), metadata=LARGE_METADATA[kind]) == (
        "RESOURCE_EXHAUSTED",
        "the metadata exceed the maximum, 16384 bytes",
    )
    waiting.put(rows(16))
    waiting.put(None)
    assert [each.error_message for each in stream] == [""]


def test_the_shortest_header_that_the_library_would_drop_is_noticed(server):
    # Huffman's code has five zero bits for "0", and none shorter. These 155,000 bytes are 248,000.
    kept, packed = b"\0\1a\x7f\x99\x74" + b"a" * 15_000, b"\0\1b\xff\xf9\xb9\x09" + bytes(155_000)
    with connect(server, "grpc") as connection:
        connection.settimeout(30)
        connection.sendall(PREFACE + EMPTY_SETTINGS + opening(1, more=kept + packed))
        assert first_status(connection) == (8, "the metadata exceed the maximum, 16384 bytes")


def test_metadata_that_the_library_gives_up_on_end_the_connection_with_the_reason(server):
    # The first field enters the table of headers, and each further byte repeats it.
    block = b"\x83\x86\x40\x01k\x64" + b"v" * 100 + b"\xbe" * 10_000
    with connect(server, "grpc") as connection, connection.makefile("rb") as file:
        connection.settimeout(30)
        connection.sendall(PREFACE + EMPTY_SETTINGS + frame(HEADERS, END_HEADERS, 1, block))
        why = struct.pack(">II", 0, 11) + b"the metadata exceed the maximum, 16384 bytes"
        assert frame(GOAWAY, 0, 0, why) in file.read()


@pytest.mark.parametrize("method", [b"ModelInfer", b"ModelStreamInfer"])
@pytest.mark.parametrize("filler_bytes", [0, 1000, MIB])
def test_a_chunk_that_is_cancelled_on_its_way_in_ends_its_sequence(server, method, filler_bytes):
    assert send(server, "m", 4, 1, "s") == 1
    content = chunk(4, 2, filler_bytes).SerializeToString()
    data = struct.pack(">BI", 0, len(content)) + content[: min(len(content) - 1, 60_000)]
    cancel = frame(RESET, 0, 1, struct.pack(">I", 8))
    with connect(server, "grpc") as connection:
        connection.sendall(PREFACE + EMPTY_SETTINGS + opening(1, method) + frame(DATA, 0, 1, data))
        if filler_bytes == MIB:
            until(lambda: server.intake.reading.held_bytes)
        connection.sendall(cancel)
        until(lambda: not server.core.repository.find("m").sequences["1"].has(4, ""))
    assert "an earlier chunk was cancelled" in send(server, "m", 4, 3)[1]


def test_a_call_that_crosses_the_goaway_spares_those_before_it(tmp_path):
    write_model(tmp_path / "models", "negate", NEGATE)
    settings = {"grpc_port": 0, "grpc": {"max_connection_age": "100ms"}}
    content = rows(16).SerializeToString()
    with (
        listening(tmp_path / "models", tmp_path / "cache", **settings) as server,
        connect(server, "grpc") as connection,
        connection.makefile("rb") as file,
    ):

        def await_frame(kind):
            while (head := file.read(9)) and head[3] != kind:
                file.read(int.from_bytes(head[:3]))
            assert head, "the connection has ended"
            return file.read(int.from_bytes(head[:3]))

        connection.sendall(PREFACE + EMPTY_SETTINGS + opening(1))
        connection.sendall(frame(PING, 1, 0, await_frame(PING)))
        assert await_frame(GOAWAY) == struct.pack(">II", 1, 0)
        connection.sendall(opening(3) + frame(WINDOW_UPDATE, 0, 3, struct.pack(">I", 5)))
        connection.sendall(frame(DATA, 1, 1, struct.pack(">BI", 0, len(content)) + content))
        assert b"negate" in await_frame(DATA)


def test_a_closed_connection_is_freed_without_the_cycle_collector(server):
    def count():
        return sum(type(each) is GrpcConnection for each in gc.get_objects())

    before, options = count(), [*NO_PROXY, ("grpc.use_local_subchannel_pool", 1)]
    gc.disable()
    try:
        with grpc.insecure_channel(server.addresses["grpc"], options) as channel:
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(rows(16), timeout=60)
        until(lambda: count() <= before)
    finally:
        gc.enable()


def test_a_peer_that_pings_too_often_is_sent_away(server):
    with connect(server, "grpc") as connection, connection.makefile("rb") as file:
        connection.settimeout(30)
        connection.sendall(PREFACE + EMPTY_SETTINGS + frame(PING, 0, 0, bytes(8)) * 4)
        assert frame(GOAWAY, 0, 0, struct.pack(">II", 0, 11) + b"too_many_pings") in file.read()


@pytest.mark.parametrize(
    "sent", [b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n", PREFACE + b"\xff" * 99]
)
def test_what_is_not_http2_is_disconnected(server, sent):
    with connect(server, "grpc") as connection, connection.makefile("rb") as file:
        connection.settimeout(30)
        connection.sendall(sent)
        assert len(file.read()) < 1000
