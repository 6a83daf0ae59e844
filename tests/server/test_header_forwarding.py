"""Headers that reach Python models as request parameters."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc

from tests.support.harness import TRITON, run_command, serving, tensor
from tests.support.python_models import each_request, write_chain, write_python

KEY = "k" * 32
AUTHORIZED = {"authorization": f"Bearer {KEY}"}
TEXT = {"y": {"datatype": "BYTES", "dims": [1]}}
TELLS = each_request("""
    told = pb_utils.Tensor("y", np.array([request.parameters()], object))
    return pb_utils.InferenceResponse([told])
""")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_python(folder, "tells", TELLS, outputs=TEXT)
    write_chain(folder, "chain", "tells", outputs=TEXT)
    (keys := folder / ".keys").write_text(f"infer {KEY}\n")
    keys.chmod(0o600)
    flags = [f"--model-repository={folder}", f"--api-keys={keys}", "--device=cpu"]
    for name in ("http", "grpc", "metrics"):
        flags += [f"--{name}-address=127.0.0.1", f"--{name}-port=0"]
    flags += ["--http-header-forward-pattern=my-|auth|priority"]
    flags += ["--grpc-header-forward-pattern=(?-i)^rpc-|MY-|auth"]
    with serving(*flags, command=TRITON) as server:
        yield server


def post(server, model, headers, **fields):
    body = {"inputs": [tensor("x", "FP32", [1], [0])], **fields}
    return server.http.post(f"/v2/models/{model}/infer", json=body, headers=AUTHORIZED | headers)


@pytest.mark.parametrize("model", ["tells", "chain"])
def test_matching_headers_beat_the_body_and_the_key_stays_out(server, model):
    headers = {"X-My-User": "ann", "other": "1", "rpc-a": "1"}
    response = post(server, model, headers, parameters={"X-My-User": "root", "own": 1})
    assert json.loads(response.json()["outputs"][0]["data"][0]) == {"X-My-User": "ann", "own": 1}
    assert post(server, model, {}).json()["outputs"][0]["data"] == ["{}"]


def test_generate_forwards_them_too(server):
    headers = AUTHORIZED | {"my-a": "1"}
    response = server.http.post("/v2/models/tells/generate", json={"x": [0]}, headers=headers)
    assert json.loads(response.json()["y"]) == {"my-a": "1"}


def test_a_name_that_the_protocol_reserves_is_refused(server):
    response = post(server, "tells", {"priority": "1"})
    assert response.status_code == 400
    assert "Header 'priority' is reserved" in response.text


def test_grpc_has_a_pattern_of_its_own(server):
    x = triton_grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.zeros(1, np.float32))
    headers = AUTHORIZED | {"rpc-a": "1", "rpc-b-bin": b"\xff", "my-a": "2"}
    with server.grpc_client() as client:
        told = client.infer("tells", [x], headers=headers).as_numpy("y")[0]
    assert json.loads(told) == {"rpc-a": "1"}


def test_a_broken_pattern_is_refused(tmp_path):
    done = run_command("triton", f"--model-store={tmp_path}", "--grpc-header-forward-pattern=(")
    assert done.returncode == 2
    assert "no regular expression" in done.stderr
