"""The unmodified tritonclient against `trtserve triton`: HTTP and gRPC, sync and asyncio."""

import asyncio
import importlib
import inspect
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.datatypes import DATATYPES
from tests.support.harness import TRITON, serving, write_model
from tests.support.triton_tools import NEGATE, adding, write_triton_model

X = np.array([[1, 4, 2, 3], [8, 5, 7, 6]], np.float32)
KINDS = ["http", "http.aio", "grpc", "grpc.aio"]
SCORES = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 4 }
output { name: "same" data_type: TYPE_FP32 dims: 4 label_filename: "labels.txt" }
output { name: "neg" data_type: TYPE_FP32 dims: 4 }
dynamic_batching { max_queue_delay_microseconds: 100 }
parameters { key: "team" value { string_value: "search" } }
"""
HELD = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
PRELOADED = ["every", "held", "scores", "versions"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    inputs, outputs = (
        ", ".join(f"{name}[N_{key}] {side}_{key}" for key, (name, *_) in DATATYPES.items())
        for side in "xy"
    )
    nodes = " ".join(f"y_{key} = Identity(x_{key})" for key in DATATYPES)
    declared = 'input { name: "x_BOOL" data_type: TYPE_BOOL dims: -1 }'  # so: no batch axis
    write_triton_model(folder, "every", f"g ({inputs}) => ({outputs}) {{{nodes}}}", declared)
    two = """g (float[N, 4] x) => (float[N, 4] same, float[N, 4] neg) {
        same = Identity(x) neg = Neg(x)}"""
    write_triton_model(folder, "scores", two, SCORES, {"labels.txt": "ant\nbee\ncat\ndog\n"})
    write_triton_model(folder, "held", NEGATE, HELD)
    write_triton_model(folder, "versions", adding(1), "version_policy { all {} }")
    write_model(folder, "versions", adding(2), version=2)
    for kind in KINDS:
        write_model(folder, f"spare_{kind}", NEGATE)
    flags = [f"--model-repository={folder}", "--model-control-mode=explicit"]
    with serving(*flags, *(f"--load-model={x}" for x in PRELOADED), command=TRITON) as server:
        yield server


class Client:
    """Any of the four, called in one way. Each answer is in JSON's form."""

    def __init__(self, kind, server, runner):
        self.kind, self.is_grpc = kind, kind.startswith("grpc")
        self.module = importlib.import_module(f"tritonclient.{kind}")
        self._runner = runner
        address = server.addresses["grpc"] if self.is_grpc else server.url.removeprefix("http://")

        async def connect():
            return self.module.InferenceServerClient(address)

        self.real = runner.run(connect())

    def __getattr__(self, name):
        method = getattr(self.real, name)

        def call(*arguments, **options):
            if "as_json" in inspect.signature(method).parameters:
                options["as_json"] = True
            answer = method(*arguments, **options)
            return self._runner.run(answer) if inspect.iscoroutine(answer) else answer

        return call

    def inputs(self, **arrays):
        return inputs_of(self.module, **arrays)

    def output(self, name, **options):
        return self.module.InferRequestedOutput(name, **options)

    def response(self, result):
        return result.get_response(as_json=True) if self.is_grpc else result.get_response()

    def index(self):
        rows = self.get_model_repository_index()
        return {row["name"]: row for row in (rows["models"] if self.is_grpc else rows)}

    def refusal(self, name, *arguments, **options):
        """Its status as HTTP's, and its message."""
        with pytest.raises(InferenceServerException) as raised:
            getattr(self, name)(*arguments, **options)
        status = raised.value.status()
        codes = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404, "UNIMPLEMENTED": 501}
        codes["UNAVAILABLE"] = 503
        status = codes[status.removeprefix("StatusCode.")] if self.is_grpc else int(status)
        return status, raised.value.message()


@pytest.fixture(scope="module", params=KINDS)
def client(request, server):
    with asyncio.Runner() as runner:
        client = Client(request.param, server, runner)
        yield client
        client.close()


def inputs_of(module, **arrays):
    return [
        module.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("versions")
    assert client.is_model_ready("versions", "1")
    assert not client.is_model_ready("versions", "3")
    assert not client.is_model_ready("absent")
    assert set(client.get_server_metadata()["extensions"]) >= {"statistics", "classification"}
    assert client.get_model_metadata("versions")["versions"] == ["1", "2"]
    assert client.get_model_metadata("versions", "1")["versions"] == ["1"]
    metadata = client.get_model_metadata("scores")
    (x,) = metadata["inputs"]
    assert (metadata["name"], metadata["platform"]) == ("scores", "onnxruntime_onnx")
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 4])
    assert {each["name"] for each in metadata["outputs"]} == {"same", "neg"}


@pytest.mark.parametrize("is_empty", [False, True])
def test_every_datatype(client, is_empty):
    arrays = {key: np.array(values, dtype) for key, (_, dtype, values) in DATATYPES.items()}
    arrays["BYTES"] = np.array([b"\xff\0\xfe", b"", "猫".encode()], object)
    arrays = {key: array[:0] if is_empty else array for key, array in arrays.items()}
    result = client.infer("every", client.inputs(**{f"x_{k}": x for k, x in arrays.items()}))
    answers = {key: result.as_numpy(f"y_{key}") for key in arrays}
    assert {k: y.tolist() for k, y in answers.items()} == {k: x.tolist() for k, x in arrays.items()}
    if not is_empty:  # the client picks an empty tensor's type itself
        assert [y.dtype for y in answers.values()] == [x.dtype for x in arrays.values()]


def test_versions_and_ids(client):
    for version, added in (("", 2), ("1", 1), ("2", 2)):
        result = client.infer("versions", client.inputs(x=X), version, request_id="naïve")
        response = client.response(result)
        assert (response["model_version"], response["id"]) == (str(added), "naïve")
        assert result.as_numpy("y").tolist() == (X + added).tolist()


def test_only_the_outputs_that_are_named_come_back(client):
    result = client.infer("scores", client.inputs(x=X), outputs=[client.output("neg")])
    assert result.as_numpy("neg").tolist() == (-X).tolist()
    assert result.as_numpy("same") is None


def test_config(client):
    config = client.get_model_config("scores", "1")
    config = config["config"] if client.is_grpc else config
    assert (config["name"], config["max_batch_size"]) == ("scores", 4)
    assert config["parameters"]["team"] == {"string_value": "search"}


def test_statistics(client):
    def counts():
        (found,) = client.get_inference_statistics("versions", "1")["model_stats"]
        success = found["inference_stats"]["success"]
        return np.array([found.get("inference_count", 0), success.get("count", 0)], int)

    before = counts()
    client.infer("versions", client.inputs(x=X), "1")
    assert (counts() - before).tolist() == [2, 1]
    every = client.get_inference_statistics()["model_stats"]
    assert [each["name"] for each in every] == [*PRELOADED, "versions"]
    status, message = client.refusal("get_inference_statistics", "absent")
    assert (status, "is not available" in message) == (400, True)


def test_classification(client):
    outputs = [client.output("same", class_count=2), client.output("neg", class_count=1)]
    result = client.infer("scores", client.inputs(x=X), outputs=outputs)
    assert result.as_numpy("same").tolist() == [
        [b"4.000000:1:bee", b"3.000000:3:dog"],
        [b"8.000000:0:ant", b"7.000000:2:cat"],
    ]
    assert result.as_numpy("neg").tolist() == [[b"-1.000000:0"], [b"-5.000000:1"]]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(client, algorithm):
    names = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(["compression_algorithm"] if client.is_grpc else names, algorithm)
    result = client.infer("scores", client.inputs(x=X), **options)
    assert result.as_numpy("neg").tolist() == (-X).tolist()


def test_parameters_priority_and_timeout(client):
    parameters = {"explain": True, "tenant": "a", "weight": 3}
    result = client.infer("scores", client.inputs(x=X), parameters=parameters, priority=7)
    rows = client.response(result)["parameters"]["batch_rows"]
    assert rows == ({"int64_param": "2"} if client.is_grpc else 2)
    status, message = client.refusal("infer", "held", client.inputs(x=X[:1]), timeout=1000)
    assert (status, "Request timeout expired" in message) == (503, True)


def test_load_override_and_unload(client):
    name = f"spare_{client.kind}"
    assert client.index()[name] == {"name": name}
    assert not client.is_model_ready(name)
    client.load_model(name)
    assert client.index()[name] == {"name": name, "version": "1", "state": "READY"}
    assert client.infer(name, client.inputs(x=X)).as_numpy("y").tolist() == (-X).tolist()

    client.load_model(name, config=json.dumps({"max_batch_size": "1"}))
    status, message = client.refusal("infer", name, client.inputs(x=X))
    assert (status, "batch-size must be <= 1" in message) == (400, True)

    client.unload_model(name, unload_dependents=True)
    row = client.index()[name]
    assert (row["state"], row["reason"]) == ("UNAVAILABLE", "unloaded")
    status, message = client.refusal("infer", name, client.inputs(x=X))
    assert (status, "has no available versions" in message) == (404, True)
    status, message = client.refusal("infer", name, client.inputs(x=X), "1")
    assert (status, "is not at ready state" in message) == (503, True)
    assert "failed to load" in client.refusal("load_model", "absent")[1]


def test_errors_have_the_words_that_clients_match_on(client):
    for call in ("get_model_metadata", "get_model_config"):
        status, message = client.refusal(call, "absent")
        assert (status, message.startswith("Request for unknown model")) == (404, True)
    for words, inputs, outputs in [
        ("unexpected shape for input", client.inputs(x=X[:, :3]), None),
        ("unexpected inference input", client.inputs(z=X), None),
        ("unexpected inference output", client.inputs(x=X), [client.output("z")]),
        ("already exists in request", client.inputs(x=X) * 2, None),
    ]:
        status, message = client.refusal("infer", "scores", inputs, outputs=outputs)
        assert (status, words in message) == (400, True), message


def test_what_is_lacking_is_refused(client):
    assert not client.get_system_shared_memory_status()
    assert not client.get_cuda_shared_memory_status()
    shared = client.module.InferInput("x", [1, 4], "FP32").set_shared_memory("r", 16)
    refusals = [
        client.refusal("register_system_shared_memory", "r", "/key", 16),
        client.refusal("unregister_system_shared_memory"),
        client.refusal("unregister_cuda_shared_memory", "r"),
        client.refusal("infer", "scores", [shared]),
        client.refusal("load_model", "scores", config="{}", files={"file:1/model.onnx": b"\0"}),
        client.refusal("get_trace_settings"),
        client.refusal("get_log_settings"),
    ]
    assert [status for status, _ in refusals] == [501] * len(refusals)


def test_http_futures_with_json_tensors(server):
    with server.client() as client:
        module = importlib.import_module("tritonclient.http")
        x = module.InferInput("x", [2, 4], "FP32").set_data_from_numpy(X, binary_data=False)
        outputs = [
            module.InferRequestedOutput("neg", binary_data=False),
            module.InferRequestedOutput("same", class_count=1),
        ]
        result = client.async_infer("scores", [x], outputs=outputs).get_result()
    assert result.as_numpy("neg").tolist() == (-X).tolist()
    assert result.as_numpy("same").tolist() == [[b"4.000000:1:bee"], [b"8.000000:0:ant"]]


def test_grpc_callbacks_and_streams(server):
    answers = queue.SimpleQueue()

    def callback(result, error):
        answers.put((result, error))

    with server.grpc_client() as client:
        inputs = inputs_of(tritonclient.grpc, x=X)
        client.async_infer("scores", inputs, callback)
        assert answers.get(timeout=60)[0].as_numpy("neg").tolist() == (-X).tolist()

        client.start_stream(callback)
        for number, model in enumerate(["scores", "absent", "versions"]):
            client.async_stream_infer(
                model, inputs, request_id=str(number), enable_empty_final_response=True
            )
        (first, _), (_, error), (last, _) = (answers.get(timeout=60) for _ in range(3))
    assert error.message().startswith("Request for unknown model")
    assert [each.get_response().id for each in (first, last)] == ["0", "2"]
    assert last.get_response().parameters["triton_final_response"].bool_param
    assert last.as_numpy("y").tolist() == (X + 2).tolist()


def test_grpc_asyncio_streams(server):
    async def requests():
        for number, model in enumerate(["versions", "absent", "versions"]):
            yield {"model_name": model, "inputs": inputs_of(tritonclient.grpc, x=X * number)}

    async def stream():
        async with tritonclient.grpc.aio.InferenceServerClient(server.addresses["grpc"]) as client:
            return [each async for each in client.stream_infer(requests())]

    (first, _), (_, error), (last, _) = asyncio.run(stream())
    assert first.as_numpy("y").tolist() == (X * 0 + 2).tolist()
    assert error.message().startswith("Request for unknown model")
    assert last.as_numpy("y").tolist() == (X * 2 + 2).tolist()
