"""gRPC, message by message: contents, faults, limits, streams, deadlines and health."""

import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.datatypes import DATATYPES
from tests.support.harness import run_command, serving, tensor, write_model
from tests.support.triton_tools import HELD, NEGATE, statistics, until
from trtserve.errors import InvalidRequestError
from trtserve.protocol.grpc_messages import decode_in_steps
from trtserve.protocol.steps import finish

MIB = 1 << 20
LIMIT_BYTES = 6 * MIB  # above gRPC's own default
ROW = np.array([[1, 2, 3, 4]], np.float32)
INFER = "/inference.GRPCInferenceService/ModelInfer"
FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{key: f"{key.lower()}_contents" for key in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "held", NEGATE, HELD | {"queue": {"max_size": 2}})
    one_place = {"max_batch_size": 3, "queue": {"max_size": 1}}
    write_model(folder, "narrow", NEGATE, HELD | one_place)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--grpc-port", 0, "--max-request-size", LIMIT_BYTES) as server:
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with open_channel(server) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def open_channel(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(server.addresses["grpc"], options)


def message(model="negate", x=ROW, **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    fields = {"inputs": inputs, "raw_input_contents": [x.tobytes()]} | fields
    return service_pb2.ModelInferRequest(model_name=model, **fields)


def typed(datatype, shape, model="negate", **contents):
    x = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return message(model, inputs=[x], raw_input_contents=[])


def values(response):
    (content,) = response.raw_output_contents
    return np.frombuffer(content, np.float32).reshape(response.outputs[0].shape).tolist()


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), raised.value.details()


def depth(server, model):
    return server.metric("queue_depth", model=model)


def outcomes(server, model, outcome):
    return server.metric("requests_total", model=model, outcome=outcome)


@contextmanager
def open_stream(stub):
    """Yields what sends a message, and the call. It stays open until the block ends."""
    waiting = queue.SimpleQueue()
    call = stub.ModelStreamInfer(iter(waiting.get, None), timeout=60)
    try:
        yield waiting.put, call
    finally:
        waiting.put(None)
        call.cancel()


@pytest.mark.parametrize("datatype", FIELDS)
def test_typed_contents_of_each_datatype(datatype):
    _, dtype, given = DATATYPES[datatype]
    given = [b"", b"\xff\0"] if datatype == "BYTES" else given
    request = typed(datatype, [1, len(given)], **{FIELDS[datatype]: given})
    x = finish(decode_in_steps(request, 0)).inputs["x"]
    assert (x.dtype, x.tolist()) == (dtype, np.array([given], dtype).tolist())


@pytest.mark.parametrize(
    ("datatype", "value"),
    [("INT8", 128), ("INT8", -129), ("INT16", 2**15), ("UINT8", 256), ("UINT16", 2**16)],
)
def test_typed_values_never_wrap(datatype, value):
    with pytest.raises(InvalidRequestError, match=f"value 1 is {value}, outside {datatype}"):
        finish(decode_in_steps(typed(datatype, [2], **{FIELDS[datatype]: [0, value]}), 0))


@pytest.mark.parametrize("rows", [0, 1])
def test_raw_and_typed_requests_are_both_answered_raw(stub, rows):
    x = ROW[:rows]
    for request in (message(x=x), typed("FP32", x.shape, fp32_contents=x.ravel())):
        response = stub.ModelInfer(request)
        (y,) = response.outputs
        assert (response.model_name, response.model_version) == ("negate", "1")
        assert (y.name, y.datatype, y.HasField("contents")) == ("y", "FP32", False)
        assert (list(y.shape), values(response)) == ([rows, 4], (-x).tolist())


def with_input(**fields):
    return message(inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 4]} | fields])


BAD_MESSAGES = {
    "input 'x' is missing": message(inputs=[], raw_input_contents=[]),
    "has 2 entries, expected one for each of 1": message(raw_input_contents=[b"", b""]),
    "input byte size mismatch": message(raw_input_contents=[b"\0" * 15]),
    "must not be specified when using raw_input_contents for": with_input(
        contents={"fp32_contents": [1, 2, 3, 4]}
    ),
    "datatype is 'FLOAT'": with_input(datatype="FLOAT"),
    "datatype is ''": with_input(datatype=""),
    "unexpected datatype": with_input(datatype="INT32"),
    "unexpected shape": with_input(shape=[2, 2]),
    "zero or more": with_input(shape=[-1, 4]),
    "larger than any tensor": with_input(shape=[0, 2**62, 2**62]),
    "axes, expected at most": with_input(shape=[1] * 100),
    "each a 4-byte length": with_input(datatype="BYTES"),
    "has 3 values, expected 4": typed("FP32", [1, 4], fp32_contents=[1, 2, 3]),
    "has 0 values, expected 4000000": typed("FP32", [10**6, 4]),
    "has fp64_contents, expected fp32_contents": typed("FP32", [1, 4], fp64_contents=[1] * 4),
    "FP16 has no typed contents": typed("FP16", [1, 4], fp32_contents=[1] * 4),
    "unexpected inference output": message(outputs=[{"name": "z"}]),
    "output 'y' already exists": message(outputs=[{"name": "y"}] * 2),
    "'classification' is -1": message(
        outputs=[{"name": "y", "parameters": {"classification": {"int64_param": -1}}}]
    ),
    "'timeout' is -1": message(parameters={"timeout": {"int64_param": -1}}),
    "'priority' is '1'": message(parameters={"priority": {"string_param": "1"}}),
}


@pytest.mark.parametrize("words", BAD_MESSAGES)
def test_bad_messages(stub, words):
    code, details = failure(stub.ModelInfer, BAD_MESSAGES[words])
    assert (code, words in details) == (StatusCode.INVALID_ARGUMENT, True), details
    assert details.startswith("model 'negate'")


@pytest.mark.parametrize(
    "parameters",
    [
        {"priority": {"int64_param": 1}},
        {"priority": {"uint64_param": 2**64 - 1}, "timeout": {"uint64_param": 2**64 - 1}},
        {"priority": {}, "own": {"double_param": 0.5}},
    ],
)
def test_parameters_in_any_form_that_clients_send(stub, parameters):
    assert values(stub.ModelInfer(message(parameters=parameters))) == (-ROW).tolist()


@pytest.mark.parametrize("content", [b"\xff\xff\xff", b"\x0a\x02\xff\xfe", b"\x0a\x7fcut"])
def test_bytes_that_are_no_message(channel, content):
    code, details = failure(channel.unary_unary(INFER), content)
    assert code == StatusCode.INVALID_ARGUMENT
    assert details.startswith("the message is no ModelInferRequest")


def test_status_codes(stub, channel):
    for request in (message("absent"), message(""), message(model_version="2")):
        code, details = failure(stub.ModelInfer, request)
        assert (code, details[:25]) == (StatusCode.NOT_FOUND, "Request for unknown model")
    assert failure(stub.ModelInfer, message("猫" * 100_000))[0] == StatusCode.NOT_FOUND
    assert failure(channel.unary_unary(f"{INFER}ence"), b"")[0] == StatusCode.UNIMPLEMENTED
    late = message("held", parameters={"timeout": {"int64_param": 1000}})
    code, details = failure(stub.ModelInfer, late)
    assert (code, "Request timeout expired" in details) == (StatusCode.UNAVAILABLE, True)


@pytest.mark.parametrize(
    ("parameters", "code"),
    [
        ({"config": {"bytes_param": b"{}"}}, StatusCode.INVALID_ARGUMENT),
        ({"config": {"string_param": "{"}}, StatusCode.INVALID_ARGUMENT),
        ({"other": {"bool_param": True}}, StatusCode.INVALID_ARGUMENT),
        ({"file:1/model.onnx": {"bytes_param": b"\0"}}, StatusCode.UNIMPLEMENTED),
    ],
)
def test_bad_load_parameters(stub, parameters, code):
    request = service_pb2.RepositoryModelLoadRequest(model_name="negate", parameters=parameters)
    assert failure(stub.RepositoryModelLoad, request)[0] == code
    assert values(stub.ModelInfer(message())) == (-ROW).tolist()


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_the_size_limit_is_the_servers_and_counts_unpacked_bytes(stub, compression):
    fits, too_large = (np.ones((size // 16, 4), np.float32) for size in (5 * MIB, LIMIT_BYTES))
    response = stub.ModelInfer(message(x=fits), compression=compression)
    assert response.raw_output_contents[0] == (-fits).tobytes()
    code, _ = failure(stub.ModelInfer, message(x=too_large), compression=compression)
    assert code == StatusCode.RESOURCE_EXHAUSTED


def test_grpc_and_http_requests_share_a_batch(server, stub):
    waiting = stub.ModelInfer.future(message("held"), timeout=60)
    until(lambda: depth(server, "held") == 1)
    answer = server.post("held", tensor("x", "FP32", [1, 4], [5] * 4), parameters={"explain": True})
    assert answer.json()["parameters"]["batch_rows"] == 2
    assert values(waiting.result()) == (-ROW).tolist()


def test_a_cancelled_call_never_runs_and_its_place_comes_back(server, stub):
    before = statistics(server, "narrow")["inference_count"]
    waiting = stub.ModelInfer.future(message("narrow"), timeout=60)
    until(lambda: depth(server, "narrow") == 1)
    full = message("narrow", np.ones((3, 4), np.float32))
    code, details = failure(stub.ModelInfer, full)
    assert (code, "Exceeds maximum queue size" in details) == (StatusCode.UNAVAILABLE, True)

    cancelled = outcomes(server, "narrow", "cancelled")
    waiting.cancel()
    until(lambda: outcomes(server, "narrow", "cancelled") == cancelled + 1)
    assert values(stub.ModelInfer(full, timeout=60)) == [[-1] * 4] * 3
    assert statistics(server, "narrow")["inference_count"] == before + 3


def test_a_call_past_its_deadline_never_runs_and_counts_as_a_timeout(server, stub):
    before = statistics(server, "narrow")["inference_count"]
    timeouts = outcomes(server, "narrow", "timeout")

    def expires_in_the_queue():  # a busy machine may not get it that far in time
        code, _ = failure(stub.ModelInfer, message("narrow"), timeout=0.2)
        assert code == StatusCode.DEADLINE_EXCEEDED
        until(lambda: depth(server, "narrow") == 0)
        return outcomes(server, "narrow", "timeout") > timeouts

    until(expires_in_the_queue)
    full = message("narrow", np.ones((3, 4), np.float32))
    assert values(stub.ModelInfer(full, timeout=60)) == [[-1] * 4] * 3
    assert statistics(server, "narrow")["inference_count"] == before + 3


def test_a_stream_runs_its_requests_side_by_side_and_answers_in_order(server, stub):
    """The first can't end until the last has joined its batch."""
    successes = outcomes(server, "negate", "success")
    with open_stream(stub) as (send, call):
        send(message("held", id="first"))
        send(message("negate", ROW * 2, id="quick"))
        until(lambda: outcomes(server, "negate", "success") > successes)
        send(message("held", ROW * 3, id="last"))
        answers = [next(call).infer_response for _ in range(3)]
    assert [each.id for each in answers] == ["first", "quick", "last"]
    assert [values(each)[0][0] for each in answers] == [-1, -2, -3]


def test_a_stream_longer_than_what_it_holds_at_once(stub):
    requests = (message(x=ROW * number, id=str(number)) for number in range(300))
    answers = [each.infer_response for each in stub.ModelStreamInfer(requests, timeout=60)]
    assert [(x.id, values(x)[0][0]) for x in answers] == [(str(n), -n) for n in range(300)]
    assert list(stub.ModelStreamInfer(iter([]), timeout=60)) == []


def test_a_failure_leaves_a_stream_open_unless_the_header_says_otherwise(stub):
    requests = [message(id="a"), message("absent", id="b"), message(id="c")]
    answers = list(stub.ModelStreamInfer(iter(requests), timeout=60))
    assert [each.infer_response.id for each in answers] == ["a", "b", "c"]
    assert [each.error_message[:25] for each in answers] == ["", "Request for unknown model", ""]

    strict = [("triton_grpc_error", "true")]
    call = stub.ModelStreamInfer(iter(requests), metadata=strict, timeout=60)
    assert next(call).infer_response.id == "a"
    assert failure(next, call)[0] == StatusCode.NOT_FOUND


def test_bytes_that_are_no_message_end_a_stream_after_the_earlier_answers(channel):
    stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    call = stream(iter([message(id="a").SerializeToString(), b"\xff\xff"]), timeout=60)
    assert service_pb2.ModelStreamInferResponse.FromString(next(call)).infer_response.id == "a"
    assert failure(next, call)[0] == StatusCode.INVALID_ARGUMENT


def test_an_oversized_message_fails_its_stream(stub):
    too_large = message(x=np.ones((LIMIT_BYTES // 16, 4), np.float32))
    call = stub.ModelStreamInfer(iter([too_large]), timeout=60)
    assert failure(list, call)[0] == StatusCode.RESOURCE_EXHAUSTED


def test_cancelling_a_stream_withdraws_all_its_requests(server, stub):
    models = ["held", "narrow"]
    runs = [statistics(server, each)["execution_count"] for each in models]
    cancelled = [outcomes(server, each, "cancelled") + 1 for each in models]
    with open_stream(stub) as (send, call):
        for model in models:
            send(message(model))
        until(lambda: depth(server, "narrow") == 1)
        call.cancel()
    until(lambda: [outcomes(server, each, "cancelled") for each in models] == cancelled)
    assert [depth(server, each) for each in models] == [0, 0]
    assert [statistics(server, each)["execution_count"] for each in models] == runs


def test_a_port_in_use_is_not_shared(server, folder):
    port = server.addresses["grpc"].rpartition(":")[2]
    result = run_command("serve", folder, "--port", 0, "--grpc-port", port)
    assert result.returncode == 1
    assert f"port {port}" in result.stderr
    assert "--grpc-port" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_health_service_follows_readiness(tmp_path):
    write_model(tmp_path, "broken", NEGATE).write_bytes(b"not a model")
    (config := tmp_path / ".server.yaml").write_text("{strict_readiness: true, exit_on_error: no}")
    request, states = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse
    with (
        serving(tmp_path, "--grpc-port", 0, "--config", config) as server,
        open_channel(server) as channel,
        server.grpc_client() as client,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(request, timeout=60)
        assert health.Check(request).status == next(watch).status == states.NOT_SERVING
        assert (client.is_server_live(), client.is_server_ready()) == (True, False)

        write_model(tmp_path, "broken", NEGATE)
        client.load_model("broken")
        assert health.Check(request).status == next(watch).status == states.SERVING
        assert client.is_server_ready()

        server.process.terminate()
        assert [each.status for each in watch][-1] == states.NOT_SERVING
        assert server.process.wait(timeout=60) == 0


@pytest.mark.parametrize("missing", [0, 1])
def test_long_typed_floats_are_read_where_they_lie(stub, missing):
    x = np.arange(80_000, dtype=np.float32).reshape(-1, 4)
    request = typed("FP32", x.shape, fp32_contents=x.ravel()[missing:])
    if missing:
        assert "has 79999 values, expected 80000" in failure(stub.ModelInfer, request)[1]
    else:
        assert stub.ModelInfer(request).raw_output_contents[0] == (-x).tobytes()
