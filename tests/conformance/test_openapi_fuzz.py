"""Schemathesis makes requests from a real server's OpenAPI document, and none may cause a 5xx.

They are seeded. PROPERTY_EFFORT=20 makes twenty times as many, and unseeded.
"""

import json
from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.support.harness import serving, tensor, write_model
from tests.support.properties import seeded
from tests.support.shared_memory import SYSTEM, shared_object
from tests.support.text_models import text_model, write_text_model
from tests.support.triton_tools import NEGATE

INPUTS = {
    "negate": tensor("x", "FP32", [1, 4], [1, 2, 3, 4]),
    "text": tensor("x", "BYTES", [1], ["a"]),
}
# The document can only say that a load's `config` is a string.
CONFIGS = st.dictionaries(
    st.sampled_from(["name", "max_batch_size", "input", "dynamic_batching", "version_policy"]),
    st.sampled_from([None, -1, 4, 2**40, "", "negate", {}, [], [{}], [{"name": "x"}]]),
    max_size=2,
).map(json.dumps)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "negate", NEGATE)
    write_model(repository, "text", "g (string[N] x) => (string[N] y) {y = Identity(x)}")
    write_text_model(repository, "embed")
    write_text_model(repository, "rerank", text_model(1), task="rerank")
    write_text_model(repository, "classify", text_model(2), task="classify")
    with serving(repository, "--allow-client-shm") as server, shared_object(bytes(64)) as path:
        server.region = {"key": path.name, "offset": 0, "byte_size": 64}
        server.http.post(f"{SYSTEM}/region/r/register", json=server.region).raise_for_status()
        yield server


def aim(case, draw, region):
    """Made-up names alone would get no further than a 404."""
    name = draw(st.sampled_from(list(INPUTS)))
    if case.path.startswith("/v1/") or case.path.endswith("/rerank"):
        name = next((x for x in ("rerank", "classify") if case.path.endswith(x)), "embed")
    for key, real in {"name": name, "version": "1", "region": "r"}.items():
        if key in (case.path_parameters or {}) and draw(st.integers(0, 3)) < 3:
            case.path_parameters[key] = real
    if isinstance(case.body, dict) and case.path.endswith("/register"):
        case.path_parameters["region"] = f"r{draw(st.integers(0, 99))}"
        # Always its own key, since a made-up one could name another program's object.
        case.body = case.body | {"key": region["key"]} if draw(st.booleans()) else region
    elif isinstance(case.body, dict) and not draw(st.booleans()):
        if case.path.endswith("/infer"):
            case.body, case.headers = case.body | {"inputs": [INPUTS[name]]}, {}
            if draw(st.booleans()):
                case.body["outputs"] = [{"name": "y"}]
        elif "/generate" in case.path:
            case.body = {"x": INPUTS[name]["data"]}
        elif case.path.endswith("/load"):
            case.body = {"parameters": {"config": draw(CONFIGS)}}
        elif name not in INPUTS:
            case.body = case.body | {"model": name}


def fuzz(operation, server, session):
    """Returns how often each status came."""
    statuses = Counter()
    modes = [operation.as_strategy(generation_mode=each) for each in schemathesis.GenerationMode]

    @seeded(14 if operation.method == "post" else 4, has_threads=True)
    @given(st.one_of(modes), st.data())
    def send(case, data):
        aim(case, data.draw, server.region)
        response = case.call(base_url=server.url, session=session, allow_redirects=False)
        statuses[response.status_code] += 1
        # The caller's own timeout, of a few microseconds, is the one rightful cause.
        has_expired = response.status_code == 503 and "timeout expired" in response.text
        assert response.status_code < 500 or has_expired, (case.as_curl_command(), response.text)
        case.validate_response(
            response, checks=[content_type_conformance, response_schema_conformance]
        )

    send()
    return statuses


def test_no_request_causes_a_server_error(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [each.ok() for each in schema.get_all_operations()]
    assert {"infer", "load", "unload"} <= {each.path.rpartition("/")[2] for each in operations}
    with requests.Session() as session:
        session.trust_env = False
        for operation in operations:
            statuses = fuzz(operation, server, session)
            print(operation.label, dict(statuses))
            expected = 404 if operation.path == "/v2/fleet" else 200  # it has no peers
            assert statuses[expected], f"{operation.label} never got past its checks: {statuses}"
            if operation.path.endswith("load"):
                for name in INPUTS:
                    server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()
    assert server.post("negate", INPUTS["negate"]).json()["outputs"][0]["data"] == [-1, -2, -3, -4]
