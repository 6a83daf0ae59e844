"""What a caller can reach, learn of the server's files, and put in its logs and labels."""

import json
import logging
import re
from contextlib import chdir
from pathlib import Path
from urllib.parse import quote

import onnx
import pytest
from tritonclient.grpc import service_pb2

from tests.support.harness import parse_model, tensor, write_model
from tests.support.listening import ROW, grpc_request, listening, outcome
from tests.support.triton_tools import NEGATE, index, write_triton_model
from trtserve.cli.logs import _JsonFormatter, _PlainFormatter
from trtserve.repository.paths import PathHider

GATHER = "g (int64[N] i) => (float[N] y) <float[2] t = {1, 2}> {y = Gather(t, i)}"
WARMUP = """model_warmup {name: "w" batch_size: 1 inputs {key: "x" value {
    data_type: TYPE_FP32 dims: [1, 4] input_data_file: "absent"}}}"""
BROKEN = ["cut", "yaml", "pbtxt", "labels", "warmup", "weights", "operator", "far", "gone", "two"]
X = "x", "FP32", [1, 4], bytes(16)
FORGED = "x\r\n2030-01-01 00:00:00 ERROR forged\x1b[2J\x85\u2028"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each folder that a caller mustn't hear of has `private` in its name."""
    root = tmp_path_factory.mktemp("private")
    folder, far = root / "private place" / "private" / "models", root / "far private" / "private"
    write_model(folder, "negate", NEGATE)
    write_model(folder, "gather", GATHER)
    write_model(folder.parent, "outside", NEGATE)
    write_model(folder, "cut", NEGATE).write_bytes(b"half a file")
    write_model(folder, "yaml", NEGATE, "strategy: [")
    write_triton_model(folder, "pbtxt", NEGATE, "max_batch_size: many")
    write_triton_model(folder, "labels", NEGATE, 'output {name: "y" label_filename: "absent"}')
    write_triton_model(folder, "warmup", NEGATE, WARMUP)
    model = parse_model(GATHER)
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="absent.data")
    model.graph.initializer[0].ClearField("float_data")
    write_model(folder, "weights", model)
    write_model(folder, "operator", NEGATE.replace("Neg", "Unheard"))
    (path := write_model(far, "private too", NEGATE)).write_bytes(b"half a file")
    write_model(folder, "far", NEGATE, {"source": str(path)})
    write_model(folder, "gone", NEGATE, {"source": str(far / "absent.onnx")})
    write_model(folder, "two", NEGATE, "{}")
    (folder / "two" / "config.yml").touch()
    return root


@pytest.fixture(scope="module", params=["absolute", "relative"])
def server(root, request):
    source = (root if request.param == "absolute" else Path()) / "private place/private/models"
    with (
        chdir(root) if request.param == "relative" else chdir("."),
        pytest.MonkeyPatch.context() as patch,
    ):
        # Host opens its backends for the models that can be read.
        patch.setattr("tests.support.devices.Catalog.read_all", lambda _: [])
        with listening(source, root / "private cache", grpc_port=0, load="on-demand") as server:
            yield server


def assert_discreet(text):
    assert not re.search(r"private(?!_bytes)|Traceback|site-packages|(^|[\s'\"(])/\w+/", text), text


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_model_is_explained_without_the_servers_paths(server, name):
    http, stub, route = server.http, server.stub, f"/v2/models/{name}"
    texts = [http.get(route + each).text for each in ("", "/config", "/ready", "/versions/1")]
    texts.append(outcome(stub.ModelMetadata, service_pb2.ModelMetadataRequest(name=name))[1])
    failures = [http.post(f"{route}/infer", content=ROW) for _ in range(2)]
    failures += [http.post(f"/v2/repository/models/{name}/load"), http.get(route)]
    assert {each.status_code for each in failures} <= {400, 404, 503}
    load = service_pb2.RepositoryModelLoadRequest(model_name=name)
    reasons = [
        *(each.json()["error"] for each in failures),
        index(server)[name]["reason"],
        outcome(stub.RepositoryModelLoad, load)[1],
        outcome(stub.ModelInfer, grpc_request(name, X))[1],
        *(each.error_message for each in stub.ModelStreamInfer(iter([grpc_request(name, X)]))),
    ]
    assert all(reasons)
    for text in (*texts, *reasons):
        assert_discreet(text)


def test_nor_do_a_failed_run_and_the_reports_hold_any(server):
    content = json.dumps({"inputs": [tensor("i", "INT64", [1], [99])]})
    response = server.http.post("/v2/models/gather/infer", content=content)
    assert (response.status_code, "out of data bounds" in response.text) == (400, True)
    assert_discreet(response.text)
    for path in ("memory", "capabilities", "models/stats", "models/gather", "models/gather/config"):
        assert_discreet(server.http.get(f"/v2/{path}").raise_for_status().text)
    assert_discreet(server.http.get("/metrics").text)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("/srv/my data/models/m/1/model.onnx: is cut", "models/m/1/model.onnx: is cut"),
        ("'/srv/my data/models/m' and /srv/my data/models", "'models/m' and models"),
        ("/srv/my data/beside/m.onnx: is cut", "m.onnx: is cut"),
        ("/mnt/a b/c d e/m.onnx: is cut", "m.onnx: is cut"),
        ("'/mnt/a b/m.onnx' doesn't exist", "'m.onnx' doesn't exist"),
        ("/mnt/a.onnx and /mnt/b.onnx are like 1/c.onnx", "a.onnx and b.onnx are like 1/c.onnx"),
        ("node '/encoder/layer.0/Add' failed", "node '/encoder/layer.0/Add' failed"),
        ("hf://owner/repo/model.onnx", "hf://owner/repo/model.onnx"),
    ],
)
def test_what_is_left_of_a_path(text, hidden):
    assert PathHider([Path("/srv/my data/models")]).hide(text) == hidden


def test_a_bug_shows_no_traceback(server, monkeypatch):
    def fail(*_):
        raise ValueError("private")

    monkeypatch.setattr(server.core.repository, "find", fail)
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.NullHandler()])
    for method, rest in (("GET", ""), ("POST", "/infer")):
        response = server.http.request(
            method, f"/v2/models/negate{rest}", headers={"connection": "close"}
        )
        assert (response.status_code, "the server's log" in response.text) == (500, True)
        assert_discreet(response.text)
    status, details = outcome(server.stub.ModelMetadata, service_pb2.ModelMetadataRequest())
    assert (status, details) == ("INTERNAL", "the call failed; the server's log has the cause")


def test_a_name_or_a_version_is_no_path(server, root):
    outside, stub = root / "private place/private/outside", server.stub
    known = set(index(server))
    ways = "../outside", "negate/../../outside", "..\\outside", "..", str(outside), "negate\0"
    for way in (*ways, f"x={outside}", "../../outside/1", "../negate/1", "1/", "01"):
        spelled = quote(way, safe="").replace(".", "%2E")
        for path in (f"models/{spelled}/infer", f"models/negate/versions/{spelled}/infer"):
            assert server.http.post(f"/v2/{path}", content=ROW).status_code == 404
        assert server.http.post(f"/v2/repository/models/{spelled}/load").status_code in (400, 404)
        load = service_pb2.RepositoryModelLoadRequest(model_name=way)
        assert outcome(stub.RepositoryModelLoad, load)[0] == "INVALID_ARGUMENT"
        versioned = grpc_request("negate", X)
        versioned.model_version = way
        for request in (grpc_request(way, X), versioned):
            assert outcome(stub.ModelInfer, request)[0] == "NOT_FOUND"
    assert set(index(server)) == known


def load_with(server, config):
    body = {"parameters": {"config": json.dumps(config)}}
    return server.http.post("/v2/repository/models/negate/load", json=body)


def test_a_loads_config_names_no_source_or_library(server, root):
    """Its ways to name a file are in test_extensions.py."""
    outside = str(root / "private place/private/outside/1/model.onnx")
    for config in (
        {"source": outside},
        {"options": {"plugins": [outside]}},
        {"default_model_filename": f"file://{outside}"},
        {"name": "../outside"},
    ):
        assert load_with(server, config).status_code == 400
    for config in (
        {"model_operations": {"op_library_filename": [outside]}},
        {"cc_model_filenames": {"9.0": outside}},
        {"parameters": {key: {"string_value": outside} for key in ("source", "plugins")}},
        {"runtime": outside},
    ):
        if (status := load_with(server, config).status_code) != 400:
            source = server.repository.servables["negate"].source(None)
            assert (status, "outside" in f"{source.location} {source.config}") == (200, False)
    assert server.http.post("/v2/repository/models/negate/load").status_code == 200


def test_a_callers_text_makes_no_label_and_no_header(server):
    spelled = quote(FORGED + '"} 1\n', safe="")
    responses = [
        server.http.post(f"/v2/{path}", content=ROW)
        for path in (f"models/{spelled}/infer", f"models/negate/versions/{spelled}/infer", spelled)
    ]
    assert outcome(server.stub.ModelInfer, grpc_request(FORGED, X))[0] == "NOT_FOUND"
    for each in responses:
        assert (each.status_code, each.headers["content-type"]) == (404, "application/json")
        assert "forged" not in str(each.headers.raw)
    assert "forged" not in server.http.get("/metrics").text


def test_a_callers_text_starts_no_record_and_steers_no_terminal(server, caplog):
    assert load_with(server, {"input": [{"name": FORGED, "dims": [-5]}]}).status_code == 400
    (record,) = (each for each in caplog.records if "forged" in each.getMessage())
    for each in (record, logging.makeLogRecord({"msg": FORGED, "levelname": "INFO"})):
        plain = _PlainFormatter().format(each)
        assert plain.replace("\n", "").isprintable()
        assert not re.search(r"\n\d", plain)
        assert json.loads(line := _JsonFormatter().format(each))["message"] == each.getMessage()
        assert line.isprintable()
