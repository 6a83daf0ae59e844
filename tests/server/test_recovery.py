"""Starts that have it hard: after kill -9, on a full or read-only cache, with a corrupt model."""

import ctypes
import hashlib
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import psutil
import pytest

from tests.support.callers import VECTOR
from tests.support.harness import (
    SERVE,
    TRTSERVE,
    at_once,
    parse_model,
    serving,
    tensor,
    write_model,
)
from tests.support.triton_tools import until
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.cli.serve import _require_startable
from trtserve.compiler import rewriting
from trtserve.compiler.precision.materializers import MATERIALIZERS
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.catalog import Catalog, sources_of
from trtserve.repository.discovery.hub import HubFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

MIB = 1 << 20
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
ONE = np.ones(1, np.float32)
LOADS = ["all", "on-demand", "explicit"]


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def heavy(size_bytes):
    model = parse_model("g (float[1] x) => (float[M] y) {y = Mul(x, w)}")
    weights = np.arange(size_bytes // 4, dtype=np.float32) % 100
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def kill_midway(is_midway, *arguments):
    command = [*TRTSERVE, *SERVE, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: process.poll() is not None or is_midway(psutil.Process(process.pid)))
            assert process.poll() is None, process.stderr.read()
        finally:
            process.kill()
        assert "Traceback" not in process.communicate(timeout=60)[1]  # its child holds that too


@pytest.mark.parametrize("device", ["double"])
def test_a_start_after_kill_9_in_a_build(cache, host, gpu):
    def is_building(process):
        return any(cache.glob("*/*.partial")) and process.children()

    host.add("m", VECTOR)
    gpu.build_delay_s = 200
    kill_midway(is_building, host.folder, "--device", "cuda:0")
    (files,) = cache.glob("*/*.partial/files")
    (files / "model.plan").write_bytes(b"its first half")
    gpu.build_delay_s = 0
    assert host.start().infer("m", x=ONE).outputs["y"] == -1
    assert not any(cache.glob("*/*.partial"))


@contextmanager
def hub_that_stalls_once(content):
    """Yields its URL, and an event for when it has sent half of its first download."""
    has_stalled, is_over = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("/model.onnx") else 404)
            self.send_header("x-repo-commit", "0" * 40)
            self.send_header("etag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("content-length", len(content) * self.path.endswith("/model.onnx"))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if not self.path.endswith("/model.onnx"):
                return
            if has_stalled.is_set():
                self.wfile.write(content)
                return
            self.wfile.write(content[: len(content) // 2])
            has_stalled.set()
            is_over.wait(60)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{hub.server_port}", has_stalled
        finally:
            is_over.set()
            hub.shutdown()


def test_a_download_after_kill_9_in_one(tmp_path, monkeypatch):
    def has_a_part(process):
        parts = (tmp_path / "hub").rglob("*.incomplete")
        return has_stalled.is_set() and any(each.stat().st_size for each in parts)

    source, content = "hf://owner/stalled/model.onnx", heavy(24 * MIB).SerializeToString()
    with hub_that_stalls_once(content) as (url, has_stalled):
        for name in [each for each in os.environ if each.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        for name, value in {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "no_proxy": "*"}.items():
            monkeypatch.setenv(name, str(value))
        kill_midway(has_a_part, source)
        assert HubFile.parse(source).fetch().read_bytes() == content


@contextmanager
def files_of_at_most(size_bytes):
    """As on a full disk, a write gets part of the way. Children inherit it."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("device", ["cpu", "double"])
def test_a_full_cache_is_named_as_the_cause_and_keeps_nothing(cache, host, device):
    host.add("m", heavy(2 * MIB))
    with files_of_at_most(2 * MIB - 1), pytest.raises(TrtserveError) as caught:
        host.start()
    assert f"model 'm': the build cache in {cache}" in str(caught.value)
    assert "can't be written: File too large" in str(caught.value)
    assert caught.value.exit_status == 1
    assert not [each for each in cache.glob("*/*") if each.is_dir()]
    if device == "cpu":
        assert host.start().infer("m", x=ONE).outputs["y"][99] == 99


def test_a_full_cache_is_not_remembered_as_a_model_that_cannot_be_converted(tmp_path):
    """The converter's own ONNX Runtime fails to save it, once its constants are folded."""
    graph = """g (float[N, 1024] x) => (float[N, 512] y) <int64[2] size = {1024, 512}> {
        w = ConstantOfShape<value=float[1] {1}>(size) y = MatMul(x, w)}"""
    file = read_onnx_file(write_model(tmp_path, "m", graph))
    converter = MATERIALIZERS["int8"].converter
    with files_of_at_most(MIB), pytest.raises(OSError, match="File too large"):
        rewriting.convert(file, converter, tmp_path, tmp_path / "converted.onnx")


def test_a_read_only_cache_gives_what_it_has_and_is_done_without_for_the_rest(cache, host):
    def serve_as_any_user(stack):
        """What this thread starts lacks CAP_DAC_OVERRIDE, with which root writes anywhere."""
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)
        return stack.enter_context(serving(host.folder, "--load", "on-demand", env=os.environ))

    host.add("built", VECTOR)
    host.start().close()
    host.add("new", VECTOR.replace("Neg", "Abs"))
    paths = [cache, *cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        with ExitStack() as stack:
            (server,) = at_once(serve_as_any_user, [stack])
            for name, value in (("built", -2), ("new", 2)):
                assert not any("can't be written" in line for line in server.log)
                response = server.post(name, tensor("x", "FP32", [1], [2]))
                assert response.json()["outputs"][0]["data"] == [value]
            until(lambda: any("can't be written (Permission denied)" in x for x in server.log))
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("exit_on_error", [True, "preloaded", False])
@pytest.mark.parametrize("damaged", ["1/model.onnx", "config.yaml"])
def test_one_corrupt_model(host, monkeypatch, damaged, exit_on_error, load):
    def start():
        config = host.config(**settings)
        _require_startable(Catalog([str(host.folder)], config, None).read_each(), config)
        return host.start(**settings).repository

    monkeypatch.setattr(Catalog, "read_all", lambda self: sources_of(self.read_each()))  # as serve
    for name in ("a", "broken", "z"):
        host.add(name, VECTOR)
    path = host.folder / "broken" / damaged
    sound = path.read_bytes()
    path.write_bytes(sound[: len(sound) // 2])
    settings = {"load": load, "exit_on_error": exit_on_error}
    is_refused_early = damaged == "config.yaml" and exit_on_error is True
    if (load == "all" and exit_on_error is not False) or is_refused_early:
        with pytest.raises(ConfigError, match=f"model 'broken': .*{damaged}"):
            start()
        return

    repository = start()
    with pytest.raises(TrtserveError, match="'broken'"):
        host.infer("broken", x=ONE)
    with pytest.raises(ConfigError, match=damaged):
        repository.load("broken").result()
    assert damaged in repository.servables["broken"].status.reason
    assert repository.why_not_ready is None
    path.write_bytes(sound)
    for name in ("a", "broken", "z"):
        if load == "explicit" or name == "broken":
            repository.load(name).result()
        assert host.infer(name, x=ONE).outputs["y"] == -1
