"""The commands, as a user runs them."""

import json
import os
import socket

import numpy as np
import pytest
from filelock import FileLock

from tests.support.harness import parse_model, run_command, serving, write_model

NEGATE = "g (float[N, 4] x) => (float[N, 4] y) {y = Neg(x)}"
X = {"x": np.ones((1, 4), np.float32)}
QUEUE = {"max_size": 1024, "on_timeout": "reject", "by_priority": {}, "max_bytes": 512 << 20}
QUEUE |= dict.fromkeys(("priority_levels", "default_priority"))


def assert_fails(result, status, *fragments):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    for fragment in fragments:
        assert str(fragment) in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "fragment"),
    [
        ([], 2, "COMMAND"),
        (["serve"], 2, "nothing to serve"),
        (["serve", "absent"], 2, "'absent' doesn't exist"),
        (["serve", ".", "--stream", "1"], 2, "--stream"),
        (["serve", ".", "--streams", "0"], 2, "--streams: got '0'"),
        (["serve", ".", "--device", "cuda:99"], 2, "Use --device cpu"),
        (["serve", "--config", "absent.yaml"], 2, "absent.yaml: can't be read"),
        (["check", "."], 1, "holds no models"),
        (["serve", "--help"], 0, "--memory-budget SIZE"),
    ],
)
def test_usage(tmp_path, arguments, status, fragment):
    assert_fails(run_command(*arguments, cwd=tmp_path), status, fragment)


@pytest.mark.parametrize(
    ("config", "fragment"),
    [
        ("stratgy: static", "Did you mean 'strategy'?"),
        ("profiles: [{dims: {M: 1}}]", "profiles[0].dims.M: no input has an axis of that name"),
        ("profiles: [{dims: {N: 1000000000000000000}}]", "larger than any tensor"),
        ("source: ~no-such-user/m.onnx", "doesn't exist"),
        ("axes: {x: [rows]}", "axes.x: got 1 axes, expected 2"),
        ("profiles: [{shapes: {x: {min: [1, 4], opt: [1, 4], max: [1, 5]}}}]", "always 4"),
    ],
)
def test_a_bad_config(tmp_path, config, fragment):
    write_model(tmp_path, "m", NEGATE, config)
    path = tmp_path / "m/config.yaml"
    assert_fails(run_command("serve", tmp_path, "--port", 0), 2, path, fragment)
    assert_fails(run_command("check", path), 1, path, fragment)


def serialized(graph):
    return parse_model(graph).SerializeToString()


@pytest.mark.parametrize(
    ("name", "content", "fragment"),
    [
        ("m.onnx", b"", "is not an ONNX model"),
        ("m.onnx", serialized(NEGATE)[:-20], "cut short"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", serialized(NEGATE.replace("Neg", "Invented")), "Invented"),
        ("m.onnx", serialized("g (float x) => (seq(float) y) {y = SequenceConstruct(x)}"), "'y'"),
        ("m.onnx", serialized("g (float x) => (int4 y) {y = Cast<to=22>(x)}"), "INT4"),
        (
            "m.onnx",
            serialized('g () => (float[1] y) <float[1] w = ["location": "w.data"]> {y = Neg(w)}'),
            "w.data",
        ),
        ("m.plan", b"ftrt", "Serve the model as .onnx"),
    ],
    ids=["empty", "cut", "lfs", "operator", "sequence", "int4", "no-weights", "plan"],
)
def test_a_bad_model_file(tmp_path, name, content, fragment):
    (tmp_path / name).write_bytes(content)
    assert_fails(run_command("serve", tmp_path, "--port", 0), 2, tmp_path / name, fragment)


def test_a_model_that_does_not_fit(tmp_path):
    write_model(tmp_path, "m", NEGATE, {"profiles": [{"dims": {"N": [1, 1, 10**6]}}]})
    result = run_command("serve", tmp_path, "--port", 0, "--memory-budget", "1MiB")
    assert_fails(result, 1, "model 'm'", "needs at least", "--memory-budget")


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails(run_command("serve", tmp_path, "--port", port), 1, port, "--port")


def test_check_reports_each_model_of_a_repository(tmp_path):
    write_model(tmp_path, "good", NEGATE, {"profiles": [{"name": "p", "dims": {"N": [1, 2, 3]}}]})
    text = run_command("check", tmp_path)
    assert text.returncode == 0
    assert "[1..3, 4]" in text.stdout

    write_model(tmp_path, "odd", NEGATE.replace("Neg", "Invented"))
    result = run_command("check", tmp_path, "--json")
    good, odd = json.loads(result.stdout)["models"]
    assert (result.returncode, good["status"], odd["status"]) == (1, "serves", "unsupported")
    assert good["profiles"] == [
        {"name": "p", "strategy": "user_managed", "ranges": {"x": [[1, 2, 3], [4, 4, 4]]}}
    ]


@pytest.mark.parametrize(
    ("text", "status", "understood"),
    [
        ("port: 9\nmax_request_size: 1k", 0, {"port": 9, "max_request_size": 1024}),
        ("queue: {timeout: 2s}", 0, {"queue": QUEUE | {"timeout": "2000ms"}}),
        ("port: nine", 1, {}),
    ],
)
def test_check_prints_a_config_as_understood(tmp_path, text, status, understood):
    (tmp_path / "some.yml").write_text(text)
    result = run_command("check", tmp_path / "some.yml", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["valid"]) == (status, status == 0)
    assert understood.items() <= report.get("config", {}).items()


@pytest.mark.parametrize("finish", [True, False], ids=["finished", "stopped-midway"])
def test_liveness_answers_while_a_model_loads(tmp_path, finish):
    """The load waits for its cache entry's lock, as it would behind another process's build."""
    path, cache = write_model(tmp_path, "m", NEGATE), tmp_path / ".cache"
    run_command("check", path, "--cache-dir", cache)
    (manifest,) = cache.glob("*/*/manifest.json")
    manifest.unlink()
    with (
        FileLock(manifest.parent.with_suffix(".lock")) as lock,
        serving(tmp_path, "--cache-dir", cache, wait=False) as server,
    ):
        paths = ("health/live", "health/ready", "models/m/ready", "models/m/versions/1/ready")
        assert [server.http.get(f"/v2/{path}").status_code for path in paths] == [
            200,
            400,
            404,
            503,
        ]
        assert server.metric("model_ready") == 0
        if finish:
            lock.release()
            server.wait_for_log("ready")
            assert {server.http.get(f"/v2/{path}").status_code for path in paths} == {200}


def test_the_cache_is_by_content_and_mends_itself(tmp_path):
    path, cache = write_model(tmp_path, "m", NEGATE), tmp_path / ".cache"
    run_command("check", path, "--cache-dir", cache)
    (compiled,) = cache.glob("*/*/files/model.onnx")
    built_ns = compiled.stat().st_mtime_ns
    moved = path.rename(tmp_path / "moved.onnx")
    run_command("check", moved, "--cache-dir", cache)
    assert [each.stat().st_mtime_ns for each in cache.glob("*/*/files/*")] == [built_ns]

    compiled.write_bytes(b"damaged")
    with serving(moved, "--cache-dir", cache) as server:
        assert server.infer("moved", X)[0]["y"].tolist() == [[-1] * 4]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    path = write_model(tmp_path, "m", NEGATE)
    with serving(f"m={path}", "--cache-dir", path / "under-a-file") as server:
        assert server.infer("m", X)[0]["y"].tolist() == [[-1] * 4]
        assert any("can't be written" in line for line in server.log)


def test_a_download_that_fails(tmp_path):
    environ = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = run_command("serve", "hf://owner/name/model.onnx", "--port", 0, env=environ)
    assert_fails(result, 1, "hf://owner/name/model.onnx: can't be downloaded")


def test_a_download_ends_with_its_server(tmp_path):
    """The hub is a socket of the test's that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        environ = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        with serving("hf://owner/name/model.onnx", wait=False, env=environ) as server:
            connection, _ = hub.accept()
        with connection:
            assert "Traceback" not in server.process.stderr.read()  # until the child closes it too


def test_the_summary_in_json_logs(tmp_path):
    write_model(tmp_path, "m", NEGATE, {"profiles": [{"name": "p", "strategy": "static"}]})
    with serving(tmp_path) as server:
        (record,) = (each for each in map(json.loads, server.log) if "model" in each)
        assert record["weights_bytes"] == server.memory("m")["weights_bytes"]
    assert (record["profiles"][0]["profile"], record["profiles"][0]["strategy"]) == ("p", "static")
