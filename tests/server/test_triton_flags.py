"""Triton's flags for request sizes, connections, plugins and the log, on real servers."""

import json
import socket
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.support.grpc_links import EMPTY_SETTINGS, PREFACE, connect, relayed
from tests.support.harness import TRITON, TRTSERVE, run_command, serving, write_model
from tests.support.listening import EXPAND, grpc_request, listening
from tests.support.plans import prebuild, repeat
from tests.support.triton_flags import settings
from tests.support.triton_tools import until, write_triton_model
from trtserve.errors import UnsupportedModelError

MEANS = """g (float[N,3,640,640] x) => (float[N,3,1,1] y) {y = GlobalAveragePool(x)}"""
PING, GOAWAY = 6, 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "expand", EXPAND)
    return folder


@contextmanager
def with_flags(folder, cache_dir, line):
    """Serves on loopback, with the settings of the ports that those flags give."""
    config = settings(line)
    with listening(
        folder, cache_dir, grpc_port=0, grpc=config.grpc, reuse_port=config.reuse_port
    ) as x:
        yield x


def frame_kinds(connection):
    """Yields the type of each HTTP/2 frame that comes, until the connection ends."""
    connection.settimeout(30)  # half of gRPC's own limit on a ping
    with connection.makefile("rb") as file:
        while head := file.read(9):
            file.read(int.from_bytes(head[:3]))
            yield head[3]


def test_a_full_batch_of_frames_is_answered_on_both_protocols(tmp_path):
    write_triton_model(tmp_path, "means", MEANS, "max_batch_size: 16")
    means = np.arange(48, dtype=np.float32).reshape(16, 3, 1, 1) / 4
    frames = np.ascontiguousarray(np.broadcast_to(means, (16, 3, 640, 640)))
    with serving(f"--model-repository={tmp_path}", "--id=triton", command=TRITON) as server:
        for module, client in (
            (tritonclient.grpc, server.grpc_client()),
            (tritonclient.http, server.client()),
        ):
            with client:
                inputs = [module.InferInput("x", frames.shape, "FP32").set_data_from_numpy(frames)]
                answer = client.infer("means", inputs).as_numpy("y")
            np.testing.assert_allclose(answer, means, rtol=1e-2)
        assert server.http.get("/v2").json()["name"] == "triton"


def test_the_largest_request_follows_memory_unless_it_is_given(monkeypatch, tmp_path):
    def limits_mib(memory_gib, line="", path=None):
        for module in ("host_limits", "config.server"):
            monkeypatch.setattr(f"trtserve.{module}.usable_memory_bytes", lambda: memory_gib << 30)
        config = settings(line, path)
        grpc_bytes = config.grpc.max_request_bytes or config.max_request_bytes
        return config.max_request_bytes >> 20, grpc_bytes >> 20

    assert [limits_mib(each) for each in (1, 8, 512)] == [(32, 64), (256, 512), (2047, 2047)]
    assert limits_mib(8, f"--http-max-input-size={1 << 20}") == (1, 512)
    assert limits_mib(8, f"--http-max-input-size={1 << 30}") == (1024, 1024)
    (path := tmp_path / "server.yaml").write_text("max_request_size: 2MiB")
    assert limits_mib(8, path=path) == (2, 2)
    path.write_text("grpc: {max_request_size: 3MiB}")
    assert limits_mib(8, "--grpc-keepalive-time=5", path) == (256, 3)


def test_a_connection_is_told_to_go_at_its_age(folder, tmp_path):
    line = "--grpc-max-connection-age=100 --grpc-max-connection-age-grace=100"
    with with_flags(folder, tmp_path, line) as server, connect(server, "grpc") as connection:
        connection.sendall(PREFACE + EMPTY_SETTINGS)
        assert GOAWAY in list(frame_kinds(connection))


def test_a_peer_that_answers_no_ping_is_dropped(folder, tmp_path):
    line = "--grpc-keepalive-time=100 --grpc-keepalive-timeout=100"
    with with_flags(folder, tmp_path, line) as server, connect(server, "grpc") as connection:
        connection.sendall(PREFACE + EMPTY_SETTINGS + b"\0\0\0\4\1\0\0\0\0")
        assert PING in list(frame_kinds(connection))


@pytest.mark.parametrize("level", ["none", "high"])
def test_responses_are_compressed_when_asked(folder, tmp_path, level):
    count = np.int64([1 << 18]).tobytes()
    request = grpc_request("expand", ("x", "FP32", [1], bytes(4)), ("n", "INT64", [1], count))
    with (
        with_flags(folder, tmp_path, f"--grpc-infer-response-compression-level={level}") as server,
        relayed(server, request) as (answer, sizes),
    ):
        assert answer.result().raw_output_contents[0] == bytes(1 << 20)
    assert (sum(sizes) < 1 << 16) == (level == "high")


@pytest.mark.parametrize("is_shared", [False, True])
def test_ports_are_shared_only_when_asked(folder, tmp_path, is_shared):
    line = f"--reuse-http-port={is_shared} --reuse-grpc-port={is_shared}"
    with with_flags(folder, tmp_path, line) as server:
        for name in ("url", "grpc"):
            address = "127.0.0.1", int(server.addresses[name].rpartition(":")[2])
            try:
                socket.create_server(address, reuse_port=True).close()
            except OSError:
                assert not is_shared
            else:
                assert is_shared


@pytest.mark.parametrize("device", ["double"])
def test_plugins_are_loaded_for_every_plan(host, gpu, tmp_path, monkeypatch):
    gpu.needs_plugin = "libmine.so"
    prebuild(host, tmp_path)
    with pytest.raises(UnsupportedModelError, match="needs a plugin"):
        host.start()
    monkeypatch.chdir(tmp_path)
    for name in ("libother.so", "libmine.so"):
        command = ["cc", "-shared", "-x", "c", "-", "-o", name]
        subprocess.run(command, input=b"void getCreators(void) {}", check=True)
    plugins = settings("--backend-config=tensorrt,plugins=libother.so;libmine.so").plugins
    assert plugins == (tmp_path / "libother.so", tmp_path / "libmine.so")
    repeat(host.start(plugins=plugins), "m", 3, times=1)


def test_the_default_batch_size_is_the_devices():
    assert settings("--backend-config=default-max-batch-size=4").device.batch_size == 4


def test_the_log_is_appended_to_its_file_and_follows_a_rotation(folder, tmp_path):
    (log := tmp_path / "server.log").write_text("earlier\n")
    command = [*TRTSERVE, *TRITON, f"--model-repository={folder}", f"--log-file={log}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: "ready at" in log.read_text())
            earlier = log.rename(tmp_path / "server.log.1").read_text()
        finally:
            process.terminate()
        assert process.communicate(timeout=60)[1] == ""
    assert (earlier.startswith("earlier\n"), "stopped" in log.read_text()) == (True, True)


def test_why_it_ends_is_on_standard_error_too_whatever_is_muted(tmp_path):
    log, flags = tmp_path / "log", ["--log-error=false", "--log-format=json"]
    result = run_command(*TRITON, f"--model-repository={tmp_path}/no", f"--log-file={log}", *flags)
    assert (result.returncode, result.stderr) == (2, log.read_text())
    assert json.loads(result.stderr)["level"] == "error"
    result = run_command(*TRITON, f"--model-repository={tmp_path}", f"--log-file={tmp_path}/a/b")
    assert (result.returncode, "a/b can't be written" in result.stderr) == (2, True)
