"""GET /v2/status/models/NAME, and the status report's text."""

import contextlib
import json

import pytest

from tests.support.harness import run_command, serving, write_model
from tests.support.lookups import control
from tests.support.python_models import DOUBLE, write_python
from tests.support.two_layers import rows, two_layers

PROFILES = [{"name": "few", "dims": {"N": [2, 4, 8]}}, {"name": "many", "dims": {"N": [9, 9, 32]}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="module")
def server(folder):
    for name in ("shaped", "cold"):
        write_model(folder / "models", name, two_layers(), {"profiles": PROFILES})
    raising = "def initialize(self, args):\n    raise ValueError('\\udcff' + 'x' * 100_000)\n"
    write_python(folder / "models", "raises", raising + DOUBLE)
    file = write_model(folder, "own", two_layers())
    entry = {"source": "own/1/model.onnx"}
    (folder / "server.yaml").write_text(json.dumps({"models": {"entered": entry}}))
    sources = folder / "models", f"renamed={file}", "--config", folder / "server.yaml"
    with serving(*sources, "--load=on-demand", logs_tracebacks=True) as server:
        yield server


def report(server, name):
    return server.http.get(f"/v2/status/models/{name}").raise_for_status().json()


def test_asking_loads_and_compiles_nothing(server):
    assert report(server, "cold") == {
        "model": "cold",
        **dict.fromkeys(("requests", "outside_requests", "unlisted_shapes"), 0),
        **{key: [] for key in ("shapes", "profiles", "steps")},
        "learns_profiles": False,
        "why_not_tuned": "it has had no requests yet",
    }
    (cold,) = (x for x in server.http.get("/v2/status").json()["models"] if x["model"] == "cold")
    assert (cold["state"], cold["strategies"], cold["loads"]) == ("on_demand", {}, 0)
    assert server.http.get("/v2/status/models/absent").status_code == 404


def test_each_shape_has_its_fate_whether_or_not_the_model_is_loaded(server):
    def send(array):
        x = {"name": "x", "datatype": "FP32", "shape": array.shape, "data": array.tolist()}
        return server.post("shaped", x).status_code

    counts = [100] * 3 + [2] * 3 + list(range(9, 29)) * 2
    assert {send(rows(count)) for count in counts} == {200}
    assert [send(rows(1)), send(rows(2)[:, :3])] == [400, 400]
    loaded = report(server, "shaped")
    fates = {tuple(x["inputs"]["x"]): (x["fate"], x.get("profile")) for x in loaded["shapes"]}
    # The rarest are listed too, if they are what went wrong.
    assert fates.items() > {
        ((100, 256), ("split", "many")),
        ((2, 256), ("fits", "few")),
        ((1, 256), ("outside", None)),
        ((2, 3), ("invalid", None)),
    }
    assert len(fates) + loaded["unlisted_shapes"] == 24 > len(fates)
    assert [each["requests"] for each in loaded["profiles"]] == [3, 43]
    assert (loaded["requests"], loaded["outside_requests"]) == (48, 1)
    control(server, "unload", "shaped").raise_for_status()
    assert report(server, "shaped") == loaded


@pytest.mark.parametrize(("name", "place"), [("renamed", "own/1"), ("entered", ".")])
def test_tune_runs_for_a_model_that_has_no_folder(server, folder, name, place):
    server.infer(name, {"x": rows(2)})
    tune = report(server, name)["tune"]
    assert folder.name not in json.dumps(tune)
    assert (folder / place / tune["beside"]).exists()
    assert not tune["can_write"]
    with contextlib.chdir(folder / place):
        result = run_command("tune", "--url", server.url, *tune["arguments"])
    assert f"{name}: tuned from 1 request" in result.stdout, result.stderr


def test_an_error_of_any_length_or_encoding_leaves_the_status_readable(server):
    assert control(server, "load", "raises").is_error
    models = server.http.get("/v2/status").raise_for_status().json()["models"]
    (reason,) = (each["reason"] for each in models if each["model"] == "raises")
    assert "xxx" in reason
    assert len(reason) < 10_000
