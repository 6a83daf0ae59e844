"""The Open Inference Protocol over HTTP, with good requests and bad."""

import json
import math
import socket

import httpx
import jsonschema
import numpy as np
import pytest
import tritonclient.http as triton

from tests.support.datatypes import DATATYPES
from tests.support.harness import serving, tensor, write_model

HEADER_LENGTH = "Inference-Header-Content-Length"
X = tensor("x", "FP32", [1, 4], [1, 2, 3, 4])
X_BYTES = np.array([1, 2, 3, 4], np.float32).tobytes()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for datatype, (name, *_) in DATATYPES.items():
        write_model(repository, datatype, f"g ({name}[N] x) => ({name}[N] y) {{y = Identity(x)}}")
    write_model(repository, "log", "g (float[N] x) => (float[N] y) {y = Log(x)}")
    two = "g (float[N, 4] x) => (float[N, 4] neg, float[N, 4] abs) {neg = Neg(x) abs = Abs(x)}"
    write_model(repository, "two", two, version=3)
    write_model(
        repository,
        "sum",
        "g (float[N] a, int64[N] b) => (float[N] y) {c = Cast<to=1>(b) y = Add(a, c)}",
    )
    with serving(repository, "--max-request-size", "1MiB") as server:
        yield server


def post_binary(server, model, inputs, content, header_length=None):
    text = json.dumps({"inputs": inputs}).encode()
    headers = {HEADER_LENGTH: str(len(text) if header_length is None else header_length)}
    return server.http.post(f"/v2/models/{model}/infer", content=text + content, headers=headers)


def binary(name, datatype, shape, size):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def assert_refused(server, response, status, *fragments):
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    for fragment in fragments:
        assert fragment in response.json()["error"]
    assert len(response.content) < 1000
    assert server.post("two", X).json()["outputs"][0]["data"] == [-1, -2, -3, -4]


def test_tritonclient_reads_health_and_metadata(server):
    with server.client() as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("two")
        assert client.is_model_ready("two", "3")
        assert not client.is_model_ready("two", "1")
        assert not client.is_model_ready("absent")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("two", "3")
        with pytest.raises(triton.InferenceServerException) as raised:
            client.get_model_metadata("absent")
    assert raised.value.message().startswith("Request for unknown model")
    assert (metadata["versions"], metadata["platform"]) == (["3"], "onnxruntime_onnx")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert server.http.get("/v2/").json()["name"] == "trtserve"


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_in_json(server, datatype):
    _, dtype, values = DATATYPES[datatype]
    (y,) = server.post(datatype, tensor("x", datatype, [len(values)], values)).json()["outputs"]
    assert (y["datatype"], y["shape"]) == (datatype, [len(values)])
    assert np.array(y["data"], dtype).tolist() == np.array(values, dtype).tolist()


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_in_binary(server, datatype):
    _, dtype, values = DATATYPES[datatype]
    if datatype == "BYTES":
        values = [b"\xff\0\xfe", *(text.encode() for text in values)]
    x = np.array(values, dtype)
    y = server.infer(datatype, {"x": x})[0]["y"]
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize("datatype", ["FP32", "BYTES", "BOOL"])
@pytest.mark.parametrize("in_binary", [True, False])
def test_empty_tensors(server, datatype, in_binary):
    x = np.array([], DATATYPES[datatype][1])
    assert server.infer(datatype, {"x": x}, in_binary)[0]["y"].shape == (0,)


def test_nonfinite_values_are_bare_tokens_both_ways(server):
    response = server.post("log", tensor("x", "FP32", [3], [-1, 0, 1]))
    assert '"data":[NaN,-Infinity,0.0]' in response.text
    for datatype in ("FP16", "BF16", "FP32", "FP64"):
        response = server.post(
            datatype, tensor("x", datatype, [3], [math.nan, -math.inf, math.inf])
        )
        assert '"data":[NaN,-Infinity,Infinity]' in response.text


def test_nested_data_comes_back_flat(server):
    response = server.post("two", tensor("x", "FP32", [2, 4], [[1, 2, 3, 4], [5, 6, 7, 8]]))
    assert response.json()["outputs"][1] == tensor("abs", "FP32", [2, 4], list(range(1, 9)))


def test_id_and_version_are_echoed(server):
    body = {"id": "null", "inputs": [X], "parameters": {"custom": 1}}
    answer = server.http.post("/v2/models/two/versions/3/infer?a=b", json=body).json()
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("null", "two", "3")
    assert set(server.post("two", X).json()) == {"model_name", "model_version", "outputs"}


def test_json_and_binary_outputs_mix(server):
    outputs = [{"name": "abs", "parameters": {"binary_data": True}}, {"name": "neg"}]
    response = server.post("two", X, outputs=outputs)
    length = int(response.headers[HEADER_LENGTH])
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.content[length:] == X_BYTES
    assert json.loads(response.content[:length])["outputs"] == [
        binary("abs", "FP32", [1, 4], 16),
        tensor("neg", "FP32", [1, 4], [-1, -2, -3, -4]),
    ]


def test_json_and_binary_inputs_mix_in_any_order(server):
    inputs = [tensor("b", "INT64", [4], [10, 20, 30, 40]), binary("a", "FP32", [4], 16)]
    response = post_binary(server, "sum", inputs, X_BYTES)
    assert response.json()["outputs"][0]["data"] == [11, 22, 33, 44]


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_content_type_and_byte_order_marks_make_no_difference(server, content_type, encoding):
    response = server.http.post(
        "/v2/models/two/infer",
        content=json.dumps({"inputs": [X]}).encode(encoding),
        headers={"content-type": content_type} if content_type else {},
    )
    assert response.json() == server.post("two", X).raise_for_status().json()


@pytest.mark.parametrize(
    ("change", "fragments"),
    [
        ({"shape": [-1, 4]}, ["[-1, 4]"]),
        ({"shape": [-2, -2]}, ["[-2, -2]"]),
        ({"shape": [2**32, 2**32], "data": []}, ["4294967296"]),
        ({"shape": [0, 2**62, 2**62], "data": []}, ["larger than any"]),
        ({"shape": [1.0, 4]}, ["whole numbers"]),
        ({"shape": [True, 4]}, ["whole numbers"]),
        ({"shape": [1] * 100, "data": [1]}, ["100 axes"]),
        ({"shape": None}, ["'shape' is missing"]),
        ({"shape": [2, 4]}, ["4 values, expected 8"]),
        ({"shape": [2, 2]}, ["unexpected shape", "got [2, 2], expected [-1, 4]"]),
        ({"shape": [4]}, ["got [4], expected [-1, 4]"]),
        ({"datatype": "FP64"}, ["got FP64, expected FP32"]),
        ({"datatype": "float"}, ["'float'", "FP32"]),
        ({"data": [[1, 2, 3], [4]]}, ["ragged"]),
        ({"data": [1, 2, [3, 4]]}, ["ragged"]),
        ({"data": None}, ["neither"]),
        ({"parameters": []}, ["expected an object"]),
    ],
)
def test_bad_input_names_the_model_and_the_tensor(server, change, fragments):
    assert_refused(server, server.post("two", X | change), 400, "model 'two'", "'x'", *fragments)


@pytest.mark.parametrize(
    ("datatype", "value", "shown"),
    [
        ("UINT8", 256, "256, expected an integer from 0 to 255"),
        ("UINT64", -1, "-1"),
        ("INT64", 2**63, str(2**63)),
        ("UINT64", 2**64, "expected an integer"),
        ("INT32", 1.9, "1.9"),
        ("INT32", True, "true"),
        ("FP32", None, "null"),
        ("FP32", "1", "'1'"),
        ("FP32", {}, "{}"),
        ("FP32", False, "false"),
        ("FP32", 1e39, "1e+39"),
        ("FP64", 10**400, "expected a number"),
        ("FP16", 70000, "70000, expected a number within ±65504"),
        ("BF16", 3.4e38, "3.4e+38"),
        ("BOOL", 1, "1, expected true or false"),
        ("BYTES", 1, "1, expected a string"),
        ("BYTES", "\ud800", "valid Unicode"),
    ],
)
def test_values_are_never_converted_silently(server, datatype, value, shown):
    good = DATATYPES[datatype][2][0]
    response = server.post(datatype, tensor("x", datatype, [4], [good, good, value, good]))
    assert_refused(server, response, 400, "input 'x'", "value 2 is", shown)


@pytest.mark.parametrize(
    ("body", "fragment"),
    [
        ("", "not valid JSON"),
        ('{"inputs": [', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        ('{"inputs": [1e999]}', "too large"),
        ('{"id": "\\ud800", "inputs": []}', "not valid JSON"),
        (
            '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": %s}]}'
            % ("[" * 2000 + "]" * 2000),
            "nested",
        ),
        ([], "expected a JSON object"),
        ({}, "'inputs' is missing"),
        ({"inputs": {}}, "expected a list"),
        ({"inputs": [1]}, "expected an object"),
        ({"inputs": []}, "input 'x' is missing, expected FP32 [-1, 4]"),
        ({"inputs": [X, X]}, "already exists in request"),
        ({"inputs": [X | {"name": "z" * 9000}]}, "unexpected inference input"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, "output 'z', expected 'neg', 'abs'"),
        ({"inputs": [X], "outputs": ["neg"]}, "expected an object"),
        ({"inputs": [X], "id": 5}, "'id' is 5"),
        ({"inputs": [X], "parameters": {"timeout": -1}}, "'timeout' is -1"),
        ({"inputs": [X], "parameters": {"explain": "yes"}}, "true or false"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_bad_bodies(server, body, fragment):
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    assert_refused(server, server.http.post("/v2/models/two/infer", content=content), 400, fragment)


@pytest.mark.parametrize(
    ("entry", "content", "header_length", "fragments"),
    [
        (binary("x", "FP32", [4], 16), X_BYTES, 9999, ["9999", "body's length"]),
        (binary("x", "FP32", [4], 16), X_BYTES, "-1", ["'-1'"]),
        (binary("x", "FP32", [4], 16), X_BYTES, 10, ["not valid JSON"]),
        (binary("x", "FP32", [4], 16), X_BYTES[:9], None, ["is 16", "only 9"]),
        (binary("x", "FP32", [4], 16), X_BYTES + b"!", None, ["17 bytes follow", "up to 16"]),
        (binary("x", "FP32", [5], 16), X_BYTES, None, ["is 16, expected 20"]),
        (binary("x", "FP32", [4], -16), X_BYTES, None, ["-16"]),
        (binary("x", "FP32", [4], 16) | {"data": [1] * 4}, X_BYTES, None, ["both", "16"]),
        (binary("x", "BOOL", [1], 1), b"\2", None, ["byte 2"]),
        (binary("x", "BYTES", [1], 6), b"\x09\0\0\0ab", None, ["is 6", "byte 13"]),
        (binary("x", "BYTES", [2**20], 4), b"\0\0\0\0", None, ["1 elements"]),
    ],
)
def test_bad_framing_says_which_lengths_disagree(server, entry, content, header_length, fragments):
    response = post_binary(server, entry["datatype"], [entry], content, header_length)
    assert_refused(server, response, 400, *fragments)


@pytest.mark.parametrize("content", [b"", X_BYTES])
def test_binary_size_without_the_header(server, content):
    body = json.dumps({"inputs": [binary("x", "FP32", [4], 16)]}).encode() + content
    response = server.http.post("/v2/models/FP32/infer", content=body)
    assert_refused(server, response, 400, HEADER_LENGTH, "bytes")


def test_bytes_that_json_cannot_carry(server):
    response = post_binary(server, "BYTES", [binary("x", "BYTES", [1], 5)], b"\1\0\0\0\xff")
    assert_refused(server, response, 400, "output 'y'", "binary_data")


def test_a_run_that_fails_says_why_without_source_paths(server):
    response = server.post(
        "sum", tensor("a", "FP32", [2], [1, 2]), tensor("b", "INT64", [3], [1] * 3)
    )
    assert_refused(server, response, 400, "model 'sum'", "Add", "'a' [2], 'b' [3]")
    assert "onnxruntime" not in response.text


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body(server, chunked):
    body = b" " * (2**20 + 1)
    response = server.http.post("/v2/models/two/infer", content=iter([body]) if chunked else body)
    assert_refused(server, response, 413, "exceeds the maximum allowed", "1048576")


def test_an_upgrade_offer_is_declined_and_the_request_answered(server):
    headers = {"connection": "Upgrade", "upgrade": "h2c"}
    response = httpx.post(
        f"{server.url}/v2/models/two/infer", json={"inputs": [X]}, headers=headers
    )
    assert response.json() == server.post("two", X).json()


def test_missing_extensions_are_refused_not_ignored(server):
    outputs = [
        {"name": "neg", "parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 8}}
    ]
    assert_refused(server, server.post("two", X, outputs=outputs), 501, "shared memory")
    response = server.http.post("/v2/models/two/infer", headers={"content-encoding": "br"})
    assert_refused(server, response, 501, "'br'")


@pytest.mark.parametrize(
    ("method", "path", "status", "fragment"),
    [
        ("POST", "/v2/models/absent/infer", 404, "Request for unknown model: 'absent'"),
        ("POST", "/v2/models/two/versions/1/infer", 404, "only version 3"),
        ("GET", "/v2/models/two/versions/x", 404, "Request for unknown model"),
        ("GET", "/v2/models/two/infer", 405, "POST"),
        ("POST", "/v2/health/live", 405, "Method Not Allowed"),
        ("GET", "/nowhere", 404, "/nowhere"),
    ],
)
def test_wrong_routes(server, method, path, status, fragment):
    assert_refused(server, server.http.request(method, path), status, fragment)


def test_a_caller_that_leaves_mid_body_is_counted(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = "POST /v2/models/log/infer HTTP/1.1\r\nContent-Length: 9\r\nExpect: 100-continue"
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(99)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(99) == b""
    assert server.metric("requests_total", model="log", outcome="cancelled") == 1


def test_openapi_describes_real_bodies(server):
    document = server.http.get("/openapi.json").json()

    def validate(body, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(body, schema | {"components": document["components"]})

    infer = document["paths"]["/v2/models/{name}/infer"]["post"]
    request = {"id": "a", "inputs": [X], "parameters": {"explain": True}}
    validate(request, infer["requestBody"])
    validate(
        server.http.post("/v2/models/two/infer", json=request).json(), infer["responses"]["200"]
    )
    validate(server.post("two").json(), infer["responses"]["400"])
    with pytest.raises(jsonschema.ValidationError):
        validate({"inputs": [X | {"datatype": "FP12"}]}, infer["requestBody"])

    gets = {path: item["get"] for path, item in document["paths"].items() if "get" in item}
    assert len(gets) == 25
    # No model here takes text, no region is registered, and the server has no peers.
    lacking = {"/v1/models/{name}", "/v2/systemsharedmemory/region/{region}/status", "/v2/fleet"}
    for path in set(gets) - {"/metrics", *lacking}:
        body = server.http.get(path.format(name="two", version=3)).raise_for_status().json()
        validate(body, gets[path]["responses"]["200"])
    assert server.http.get("/docs").is_success
