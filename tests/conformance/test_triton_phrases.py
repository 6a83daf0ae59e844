"""The words in errors that Triton's clients, and its own tests, match on."""

import pytest

from tests.support.harness import serving, tensor, write_model
from tests.support.triton_models import NEGATE

X = tensor("x", "FP32", [1, 4], [1, 2, 3, 4])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "m", NEGATE)
    with serving(folder) as server:
        write_model(folder, "m", NEGATE, version=3)
        server.http.post("/v2/repository/models/m/load").raise_for_status()
        yield server, folder


def refusal(response):
    return response.status_code, response.json()["error"]


def test_a_version_that_never_served_is_not_found(served):
    status, text = refusal(served[0].http.get("/v2/models/m/versions/99"))
    assert status == 404
    assert text.startswith("Request for unknown model: 'm' version 99 is not found")


def test_a_version_that_is_no_number_is_said_to_be(served):
    _, text = refusal(served[0].http.get("/v2/models/m/versions/new"))
    assert "failed to get model version from specified version string 'new'" in text


def test_a_former_version_is_not_at_ready_state(served):
    status, text = refusal(served[0].post("m/versions/1", X))
    assert status == 503
    assert text.startswith("Request for unknown model: 'm' version 1 is not at ready state")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("m/versions/1", "requested model version is not available for model 'm'"),
        ("absent/versions/1", "requested model 'absent' is not available"),
    ],
)
def test_statistics_of_what_does_not_serve(served, path, words):
    status, text = refusal(served[0].http.get(f"/v2/models/{path}/stats"))
    assert (status, words in text) == (400, True), text


def test_a_new_version_without_its_model_is_named_and_the_old_one_serves_on(served):
    server, folder = served
    write_model(folder, "part", NEGATE)
    server.http.post("/v2/repository/models/part/load").raise_for_status()
    path = write_model(folder, "part", NEGATE, version=2)
    path.rename(path.with_name("model.onnx.part"))
    status, text = refusal(server.http.post("/v2/repository/models/part/load"))
    assert (status, "load failed for model 'part'" in text) == (400, True)
    assert "version 2: " in text
    assert server.post("part", X).json()["model_version"] == "1"


def test_failed_loads(served):
    server, folder = served
    write_model(folder, "cut", NEGATE).write_bytes(b"\x08")
    write_model(folder, "typo", NEGATE, "pined: true")
    for name, words in {
        "cut": "load failed for model 'cut'",
        "typo": "failed to load 'typo', failed to poll from model repository",
        "absent": "failed to load 'absent', failed to poll from model repository",
    }.items():
        status, text = refusal(server.http.post(f"/v2/repository/models/{name}/load"))
        assert (status, words in text) == (400, True), text
