"""The limits on a request and its response. Those on a connection are in test_connections.py."""

import gzip
import json
import socket
import struct
import threading
import tracemalloc
import zlib

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.support.harness import tensor, write_model
from tests.support.listening import (
    EXPAND,
    ROW,
    Wire,
    expanding,
    grpc_request,
    head,
    listening,
    outcome,
    post,
)
from tests.support.triton_tools import NEGATE, until

MAX_BODY, MAX_RESPONSE, MAX_STRINGS = 1 << 20, 1 << 18, 1 << 20
REPEAT = "g (string[1] x, int64[1] n) => (string[M] y) {y = Expand(x, n)}"
INFER = "/inference.GRPCInferenceService/ModelInfer"
X = "x", "FP32", [1, 4], bytes(16)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, graph in {"negate": NEGATE, "expand": EXPAND, "repeat": REPEAT}.items():
        write_model(folder, name, graph)
    return folder, tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(folders):
    sizes = {"request": MAX_BODY, "reading": 3 * MAX_BODY, "response": MAX_RESPONSE}
    limits = {f"max_{name}_size": size for name, size in sizes.items()}
    with listening(*folders, grpc_port=0, **limits) as server:
        yield server


def send(server, content, model="negate", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.post(f"/v2/models/{model}/infer", content=content, headers=headers)


def refused(response, status):
    assert response.status_code == status, response.text[:300]
    assert len(response.content) < 500
    return response.json()["error"]


def body_of(*inputs, **fields):
    return json.dumps({"inputs": inputs, **fields}).encode()


# The size of a body


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
def test_a_body_may_have_the_largest_size_and_no_byte_more(server, encoding, is_chunked):
    def of_size(size):
        pack = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[encoding]
        content = pack(ROW.ljust(size))
        pieces = (content[start : start + 50_000] for start in range(0, len(content), 50_000))
        return send(server, pieces if is_chunked else content, content_encoding=encoding)

    assert of_size(MAX_BODY).status_code == 200
    assert "raise --max-request-size" in refused(of_size(MAX_BODY + 1), 413)
    assert server.intake.reading.held_bytes == 0


@pytest.mark.parametrize(
    "path", [b"models/negate/infer", b"repository/index", b"repository/models/negate/load"]
)
def test_a_declared_size_is_refused_before_any_of_the_body(server, path):
    with Wire(server) as wire:
        wire.send(head(b"content-length: %d" % 10**18, line=b"POST /v2/%s HTTP/1.1" % path))
        status, error = wire.refusal()
    assert (status, f"a body of {10**18} bytes exceeds" in error) == (413, True)


def test_the_limit_is_of_the_packed_body_too(server):
    content = gzip.compress(ROW.ljust(MAX_BODY), compresslevel=0)
    refused(send(server, iter([content]), content_encoding="gzip"), 413)


def test_a_bomb_is_refused_in_little_memory(server):
    bomb = gzip.compress(bytes(8 * MAX_BODY)) * 100
    assert len(bomb) < MAX_BODY
    tracemalloc.start()
    try:
        refused(send(server, bomb, content_encoding="gzip"), 413)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 6 * MAX_BODY


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_grpc_has_the_same_limit(server, compression):
    def of_size(size):
        request = grpc_request("negate", X)
        request.parameters["filler"].string_param = " " * size
        return outcome(server.stub.ModelInfer, request, compression=compression)[0]

    assert (of_size(MAX_BODY - 100), of_size(MAX_BODY)) == ("OK", "RESOURCE_EXHAUSTED")


def test_a_grpc_call_that_only_names_a_model_has_a_small_limit(server):
    request = service_pb2.ModelMetadataRequest(name="m" * 70_000)
    assert outcome(server.stub.ModelMetadata, request)[0] == "RESOURCE_EXHAUSTED"


def test_grpc_metadata_has_a_limit(server):
    def with_metadata(size):
        metadata = [("cookie", "c" * size)]
        return outcome(server.stub.ModelInfer, grpc_request("negate", X), metadata=metadata)[0]

    assert (with_metadata(7000), with_metadata(17_000)) == ("OK", "RESOURCE_EXHAUSTED")


# All the bodies that are being read


@pytest.fixture
def readers(server):
    """Three callers, who have sent all but the last byte of the largest body."""
    with Wire(server) as first, Wire(server) as second, Wire(server) as third:
        for wire in (first, second, third):
            wire.send(post(ROW.ljust(MAX_BODY))[:-1])
        until(lambda: server.intake.reading.held_bytes == 3 * (MAX_BODY - 1))
        yield first, second, third
    until(lambda: server.intake.reading.held_bytes == 0)


def test_past_their_total_a_large_body_gets_503_and_a_small_one_gets_in(server, readers):
    large = ROW.ljust(100_000)
    for response in (
        send(server, large),
        send(server, iter([large])),
        send(server, gzip.compress(large), content_encoding="gzip"),
    ):
        assert f"{3 * MAX_BODY} bytes of bodies being read" in refused(response, 503)
        assert response.headers["retry-after"] == "1"
    request = grpc_request("negate", ("x", "FP32", [4096, 4], bytes(1 << 16)))
    assert outcome(server.stub.ModelInfer, request)[0] == "UNAVAILABLE"

    assert send(server, ROW).status_code == send(server, iter([ROW])).status_code == 200
    assert server.intake.reading.held_bytes == 3 * (MAX_BODY - 1)


@pytest.mark.parametrize("end", ["answered", "invalid", "left", "reset", "timed out"])
def test_the_bytes_of_a_body_come_back_however_it_ends(server, readers, end):
    wire = readers[0]
    if end in ("answered", "invalid"):
        wire.send(b" " if end == "answered" else b"!")
        assert wire.status() == (200 if end == "answered" else 400)
    elif end == "timed out":
        server.sweep(wire, 61)
    else:
        linger = struct.pack("ii", end == "reset", 0)
        wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        wire.__exit__()
    until(lambda: server.intake.reading.held_bytes == 2 * (MAX_BODY - 1))
    assert send(server, ROW.ljust(MAX_BODY)).status_code == 200


def test_a_size_that_is_only_declared_takes_no_room(server):
    with Wire(server) as wire:
        wire.send(head(b"content-length: %d" % MAX_BODY, b"expect: 100-continue"))
        assert wire.status() == 100
        assert server.intake.reading.held_bytes == 0


# What is in a body


@pytest.mark.parametrize("size", [0, 100_000], ids=["small", "large"])
def test_data_may_be_nested_64_deep(server, size):
    def nested(depth):
        data = b"[" * depth + b"1, 2, 3, 4" + b"]" * depth
        return send(server, ROW.replace(b"[1, 2, 3, 4]", data).ljust(size))

    assert nested(64).json()["outputs"][0]["data"] == [-1, -2, -3, -4]
    for depth in (65, 2000):
        assert "nested" in refused(nested(depth), 400)
    refused(nested(400_000), 400)


@pytest.mark.parametrize("path", ["models/negate/infer", "repository/models/negate/load"])
@pytest.mark.parametrize("depth", [2000, 30_000])
def test_other_nesting_is_refused_too(server, path, depth):
    content = b'{"parameters": ' + b'{"a":' * depth + b"1" + b"}" * (depth + 1)
    refused(server.http.post(f"/v2/{path}", content=content), 400)


def errors_of(server, inputs):
    """Over HTTP and over gRPC. Each input is its name, datatype and shape, and has no data."""
    status, details = outcome(
        server.stub.ModelInfer, grpc_request("negate", *((*each, b"") for each in inputs))
    )
    assert status == "INVALID_ARGUMENT"
    return refused(send(server, body_of(*(tensor(*each, []) for each in inputs))), 400), details


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([("x", "FP32", [0] * 32)], "unexpected shape"),
        ([("x", "FP32", [0] * 33)], "33 axes, expected at most 32"),
        ([("x", "FP32", [1 << 32, 1 << 32])], "larger than any tensor"),
        ([(f"x{i}", "FP32", [0]) for i in range(1024)], "unexpected inference input"),
        ([(f"x{i}", "FP32", [0]) for i in range(1025)], "1025 inputs, expected at most 1024"),
        ([("x", "BYTES", [MAX_STRINGS])], f"expected {MAX_STRINGS}"),
        ([("x", "BYTES", [MAX_STRINGS + 1])], f"over {MAX_STRINGS} BYTES elements"),
    ],
)
def test_rank_and_counts_at_their_limits_and_past_them(server, inputs, words):
    for error in errors_of(server, inputs):
        assert words in error


def test_the_strings_of_all_inputs_count_together(server):
    inputs = tensor("x", "BYTES", [1], ["a"]), tensor("z", "BYTES", [MAX_STRINGS], [])
    assert "BYTES elements in all" in refused(send(server, body_of(*inputs)), 400)


def test_outputs_are_counted_as_inputs_are(server):
    content = body_of(outputs=[{"name": f"y{i}"} for i in range(1025)])
    assert "1025 outputs, expected at most 1024" in refused(send(server, content), 400)


# The size of a response


def grpc_expanding(server, model, first, count):
    request = grpc_request(model, first, ("n", "INT64", [1], struct.pack("<q", count)))
    return outcome(server.stub.ModelInfer, request)


def test_a_response_has_a_limit_in_every_form(server):
    most = MAX_RESPONSE // 4
    assert send(server, expanding(most), "expand").status_code == 200
    assert "max_response_size" in refused(send(server, expanding(most + 1), "expand"), 400)

    most = MAX_RESPONSE // len("0.123456,")
    assert send(server, expanding(most, binary=False), "expand").status_code == 200
    response = send(server, expanding(most + 1, binary=False), "expand")
    assert "in binary" in refused(response, 400)

    x, most = ("x", "FP32", [1], bytes(4)), MAX_RESPONSE // 4
    assert grpc_expanding(server, "expand", x, most) == ("OK", "")
    status, details = grpc_expanding(server, "expand", x, most + 1)
    assert (status, "max_response_size" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize(("length", "count"), [(10_000, 20), (50, 4000)])
def test_the_content_of_strings_counts(server, length, count):
    text = "s" * length
    x = "x", "BYTES", [1], struct.pack("<I", length) + text.encode()
    for factor, statuses in {1: (200, "OK"), 2: (400, "INVALID_ARGUMENT")}.items():
        inputs = tensor("x", "BYTES", [1], [text]), tensor("n", "INT64", [1], [count * factor])
        for binary in (False, True):
            content = body_of(*inputs, parameters={"binary_data_output": binary})
            assert send(server, content, "repeat").status_code == statuses[0]
        assert grpc_expanding(server, "repeat", x, count * factor)[0] == statuses[1]


def test_an_output_that_no_machine_could_hold_fails_only_its_request(server):
    assert send(server, expanding(1 << 50), "expand").status_code in (400, 503)
    assert send(server, expanding(1), "expand").status_code == 200


# The time to send a request in


@pytest.fixture(scope="module")
def impatient(folders):
    with listening(*folders, grpc_port=0, read_timeout="1s") as server:
        yield server


def test_the_setting_reaches_the_connections(impatient):
    limits_s = []
    with Wire(impatient) as wire:
        until(lambda: impatient.connection_of(wire))
        impatient.connection_of(wire).sweep = lambda _, limit_s, **__: limits_s.append(limit_s)
        impatient.call(impatient.listeners.sweep)
    assert limits_s == [1]


def test_a_grpc_call_whose_message_never_comes_is_ended(impatient):
    is_over = threading.Event()
    messages = iter(is_over.wait, True)
    try:
        found = outcome(impatient.channel.stream_unary(INFER), messages)
    finally:
        is_over.set()
    assert found == ("INVALID_ARGUMENT", "the request took too long to arrive")


def test_a_silent_connection_to_grpc_is_closed(impatient):
    host, _, port = impatient.addresses["grpc"].partition(":")
    with socket.create_connection((host, int(port)), 20) as silent, silent.makefile("rb") as file:
        assert len(file.read()) < 1000  # its opening settings, and then the end
