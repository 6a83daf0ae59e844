"""What is served is what was named, whenever files are replaced, overwritten or deleted."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model, serving
from trtserve.backends.hashed_files import HashedFiles, again_if_changed
from trtserve.backends.mappings import detach_mappings
from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
from trtserve.backends.onnxruntime.environment import Environment
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.derived import Derivation
from trtserve.errors import TrtserveError
from trtserve.repository import loader

WIDTH = 4096
X = np.ones((1, WIDTH), np.float32)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled-v1"


def scaling(factor):
    model = parse_model(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{y = Mul(x, w)}}")
    weights = np.full(WIDTH, factor, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def deploy(path, factor, how="rename"):
    """Puts the model that multiplies by `factor` at `path`, as a deployment may."""
    if how == "weights":
        path.with_name("w.bin").write_bytes(np.full(WIDTH, factor, np.float32).tobytes())
    elif how == "overwrite":
        path.write_bytes(scaling(factor).SerializeToString())
    else:
        onnx.save(scaling(factor), path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)


def add(host, how="rename", **config):
    path = host.add("m", scaling(2), **config)
    if how == "weights":
        onnx.save(scaling(2), path, save_as_external_data=True, location="w.bin")
    return path


def factor_of(host, name="m"):
    return host.infer(name, x=X).outputs["y"][0, -1]


def once_around(monkeypatch, owner, name, before=None, after=None):
    """Does something just before or after the first call of a real function."""
    real = getattr(owner, name)

    def first(*arguments, **keywords):
        monkeypatch.setattr(owner, name, real)
        if before:
            before()
        result = real(*arguments, **keywords)
        if after:
            after()
        return result

    monkeypatch.setattr(owner, name, first)


def unmark(cache):
    """Leaves the manifests as they were written before they said `verified`."""
    for path in cache.glob("*/manifest.json"):
        manifest = json.loads(path.read_bytes())
        del manifest["verified"]
        path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("device", "how", "owner", "step", "config"),
    [
        ("cpu", "rename", BuildCache, "entry", {}),
        ("cpu", "overwrite", OnnxRuntimeBackend, "compile", {}),
        ("cpu", "weights", OnnxRuntimeBackend, "compile", {}),
        ("cpu", "rename", Derivation, "_call", {"precision": "fp16"}),
        ("double", "overwrite", BuildCache, "entry", {}),
    ],
)
def test_a_model_that_is_replaced_after_it_was_hashed(host, monkeypatch, how, owner, step, config):
    path = add(host, how, **config)
    once_around(monkeypatch, owner, step, before=lambda: deploy(path, 4, how))
    host.start().repository.load("m").result()
    assert factor_of(host) == pytest.approx(4, rel=0.01)
    deploy(path, 2, how)
    assert factor_of(host.start()) == pytest.approx(2, rel=0.01)


def test_a_model_that_is_replaced_and_put_back_within_one_build(host, monkeypatch):
    """Swapping its folder leaves no trace on the file itself."""
    folder = add(host).parent
    (other := host.folder.with_name("other")).mkdir()
    deploy(other / "model.onnx", 4)

    def swap():
        folder.rename(aside := other.with_name("aside"))
        other.rename(folder)
        aside.rename(other)

    once_around(monkeypatch, shutil, "copyfile", before=swap, after=swap)
    assert factor_of(host.start()) == 2


def test_weights_that_are_replaced_as_a_compile_ends(host, monkeypatch):
    path = add(host, "weights")
    once_around(monkeypatch, loader, "compile_source", after=lambda: deploy(path, 4, "weights"))
    assert factor_of(host.start()) == 2
    host.repository.load("m").result()
    assert factor_of(host) == 4


def test_batching_is_judged_by_the_graph_that_was_compiled(host, monkeypatch):
    """No trial's values reach the threshold, so only the graph shows that rows mix."""
    mixing = """g (float[N, 4] x) => (float[N, 4] y) <float limit = {1e30}> {
        top = ReduceMax<keepdims=0>(x) over = Greater(top, limit)
        z = Neg(x) y = Where(over, z, x)}"""
    path = host.add("m", mixing)
    harmless = parse_model("g (float[N, 4] x) => (float[N, 4] y) {y = Identity(x)}")
    once_around(monkeypatch, loader, "compile_source", after=lambda: onnx.save(harmless, path))
    assert not host.start().model("m").batching.enabled


def test_cases_come_from_the_samples_that_were_hashed(cache, host, monkeypatch):
    samples = add(host, precision="fp16", samples="samples.npz").parent.with_name("samples.npz")
    np.savez(samples, x=X[None])
    once_around(monkeypatch, BuildCache, "entry", before=lambda: np.savez(samples, x=3 * X[None]))
    host.start()
    (outputs,) = cache.glob("*/files/*.outputs")
    (y,) = onnx.GraphProto.FromString(outputs.read_bytes()).initializer
    assert onnx.numpy_helper.to_array(y)[0, 0] == 6


@pytest.mark.parametrize("device", ["double"])
def test_a_prebuilt_plan_that_is_replaced_during_its_load(host, monkeypatch):
    def plan_of(factor):
        host.add("m", scaling(factor))
        (prepared,) = host.start().repository.servables["m"].artifacts.values()
        return (prepared.compiled.folder / "model.plan").read_bytes()

    first, second = plan_of(2), plan_of(4)
    (path := host.folder / "m/1/model.plan").write_bytes(first)
    path.with_suffix(".onnx").unlink()
    once_around(monkeypatch, loader, "compile_source", after=lambda: path.write_bytes(second))
    assert factor_of(host.start()) == pytest.approx(4, rel=0.01)
    (prepared,) = host.repository.servables["m"].artifacts.values()
    assert prepared.compiled.files.digests == HashedFiles.of([path]).digests


def test_an_unverified_entry_that_matches_its_source_is_kept(cache, host):
    add(host)
    host.start().close()
    unmark(cache)
    (weights,) = cache.glob("*/files/weights.bin")
    inode = weights.stat().st_ino
    (prepared,) = host.start().repository.servables["m"].artifacts.values()
    assert (prepared.compiled.was_cached, weights.stat().st_ino) == (True, inode)
    assert json.loads(weights.parent.with_name("manifest.json").read_bytes())["verified"]


@pytest.mark.parametrize("device", ["double"])
def test_times_vouch_for_an_unverified_plan(cache, host, gpu):
    add(host)
    time.sleep(0.02)  # a file system's clock is coarse
    host.start().close()
    unmark(cache)
    gpu.build_delay_s = 200
    assert factor_of(host.start()) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("device", "rollback"), [("cpu", "none"), ("double", "file"), ("double", "folder")]
)
def test_an_entry_that_holds_another_model_is_built_again(cache, host, rollback):
    path = add(host)
    host.start()
    (entry,) = (each.parent for each in cache.glob("*/files"))
    host.add("other", scaling(4))
    host.start().close()
    (other,) = (each.parent for each in cache.glob("*/files") if each.parent != entry)
    shutil.rmtree(entry)
    other.rename(entry)
    shutil.rmtree(host.folder / "other")
    unmark(cache)
    if rollback == "file":
        deploy(path, 2)
    elif rollback == "folder":
        path.parent.rename(path.parent.with_name("aside")).rename(path.parent)
    assert factor_of(host.start()) == pytest.approx(2, rel=0.01)


@on_linux
def test_a_server_outlives_its_files_being_overwritten_and_deleted(cache, host, tmp_path):
    path = add(host, "weights")
    with serving(host.folder) as server:
        shutil.copytree(cache, tmp_path / "copy")
        subprocess.run(["cp", "-r", f"{tmp_path}/copy/.", cache], check=True)
        files = [path, path.with_name("w.bin"), *cache.glob("*/files/*")]
        for damage in (
            lambda each: os.truncate(each, 0),
            lambda each: each.write_bytes(bytes(4 * WIDTH)),
            Path.unlink,
        ):
            for each in files:
                damage(each)
            assert (server.infer("m", {"x": X})[0]["y"] == 2).all()


def test_an_evicted_model_comes_back_from_a_cache_that_was_copied_over(cache, host, tmp_path):
    path = add(host)
    assert factor_of(host.start(load="on-demand", idle_timeout="50ms")) == 2
    shutil.copytree(cache, tmp_path / "copy")
    shutil.copytree(tmp_path / "copy", cache, dirs_exist_ok=True)
    deploy(path, 4)
    while host.repository.servables["m"].copies:
        time.sleep(0.01)
    assert factor_of(host) == 2


@on_linux
def test_a_cache_that_is_truncated_while_a_session_is_made(cache, host, monkeypatch):
    def truncate():
        for each in cache.glob("*/files/weights.bin"):
            os.truncate(each, 0)

    add(host)
    once_around(monkeypatch, Environment, "create_session", after=truncate)
    assert factor_of(host.start()) == 2


@on_linux
def test_a_detached_library_outlives_its_file(tmp_path):
    source, path = tmp_path / "plugin.c", tmp_path / "plugin.so"
    source.write_text("static int count = 41; int next(void) { return ++count; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    library = ctypes.CDLL(str(path))
    detach_mappings(path)
    os.truncate(path, 0)
    assert [library.next(), library.next()] == [42, 43]


@on_linux
def test_weights_that_are_a_pipe(host):
    weights = add(host, "weights").with_name("w.bin")
    weights.unlink()
    os.mkfifo(weights)
    with pytest.raises(TrtserveError, match=r"w\.bin, which can't be read: Not a regular file"):
        host.start()


@pytest.mark.parametrize("precision", ["native", "fp16"])
def test_a_model_and_its_weights_behind_links_to_different_folders(host, tmp_path, precision):
    """The hub's cache keeps a file that several repositories share in a folder of its own."""
    path = add(host, "weights", precision=precision)
    for index, file in enumerate((path, path.with_name("w.bin"))):
        (blob := tmp_path / f"blobs-{index}" / "0123").parent.mkdir()
        file.rename(blob)
        file.symlink_to(blob)
    assert factor_of(host.start()) == 2


@pytest.mark.parametrize("is_silent", [False, True])
def test_damaged_weights_that_are_only_copied_never_reach_a_build(cache, is_silent):
    store, content = BuildCache(cache.parent), bytes(9 << 20)

    def weights():
        def build(staging):
            (staging.folder / "weights").write_bytes(content)

        return store.entry("a" * 32, build, is_copied=True)

    def derive():
        source = weights()
        path = source.folder / "weights"
        return store.entry("b" * 32, lambda x: source.files.copy(path, x.folder / "copy"))

    folder = weights().folder
    time.sleep(0.02)  # past a tick of the file system's clock
    (folder / "weights").write_bytes(b"!" + content[1:])
    if is_silent:  # as a failing disk's damage is, which no time stamp shows
        folder.with_name("manifest.json").touch()
        time.sleep(0.02)
    assert (again_if_changed(derive).folder / "copy").read_bytes() == content
    assert store.build_count == 3
