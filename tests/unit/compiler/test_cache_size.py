"""The build cache stays under its size, and never drops an entry that is in use."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.harness import parse_model
from trtserve.compiler.cache.store import BuildCache, key_of

KIB = 1 << 10
ENTRY_BYTES = 256 * KIB
HOLDER = """
import pathlib, sys
from trtserve.compiler.cache.store import BuildCache
cache = BuildCache(pathlib.Path(sys.argv[1]))
entry = cache.entry(sys.argv[2], None)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled-v1"


def room_for(count):
    return count * ENTRY_BYTES + 100 * KIB


def use(cache, name):
    def build(staging):
        (staging.folder / name).write_bytes(os.urandom(ENTRY_BYTES))

    entry = cache.entry(key_of([], name), build)
    cache.trim()
    return entry


def names_in(root):
    return "".join(sorted(path.name for path in root.glob("*/files/*")))


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*"))


def test_the_entries_that_were_used_longest_ago_go_first(root):
    cache = BuildCache(root.parent, room_for(3))
    cache.start_trimming()
    kept = use(cache, "a")
    for name in "bcbd":
        use(cache, name)
    assert names_in(root) == "abd"
    del kept
    use(cache, "e")
    assert names_in(root) == "bde"
    assert len(list(root.iterdir())) == 3 * 2 + 1  # each with its lock, and the file of holds


def test_nothing_goes_before_start_up_has_said_what_it_needs(root, caplog):
    earlier = BuildCache(root.parent)
    for name in "abc":
        use(earlier, name)
    cache = BuildCache(root.parent, room_for(1))
    needed = [use(cache, name) for name in "dab"]
    cache.start_trimming()
    assert (names_in(root), cache.build_count) == ("abd", 1)
    assert all(each.files.are_intact() for each in needed)
    assert "that is in use, which is over max_cache_size" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX locks")
def test_an_entry_stays_while_another_process_uses_it(root):
    cache = BuildCache(root.parent, room_for(1))
    cache.start_trimming()
    command = [sys.executable, "-c", HOLDER, root.parent, use(cache, "a").key]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline() == b"\n"
            use(cache, "b")
            assert names_in(root) == "ab"
        finally:
            other.kill()
    use(cache, "c")
    assert names_in(root) == "c"


def test_leftovers_go_and_all_else_counts(root):
    cache = BuildCache(root.parent, room_for(3))
    entry = use(cache, "a").folder.parent
    (entry / "kernels-0.bin").write_bytes(os.urandom(ENTRY_BYTES))
    (root / "notes.txt").write_bytes(os.urandom(ENTRY_BYTES))
    (killed := root / f"{'0' * 32}.partial" / "scratch").mkdir(parents=True)
    (killed / "model.onnx").write_bytes(os.urandom(ENTRY_BYTES))
    killed.parent.with_suffix(".lock").touch()
    cache.start_trimming()
    assert (names_in(root), list(root.glob("0000*"))) == ("a", [])
    use(cache, "b")
    assert (names_in(root), (root / "notes.txt").exists()) == ("b", True)


def test_rollouts_leave_it_bounded_and_spare_an_evicted_model(root, host):
    def adding(value):
        model = parse_model("g (float[1] x) => (float[M] y) {y = Add(x, w)}")
        weights = np.full(ENTRY_BYTES // 4, value, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        return model

    def answer(name):
        return host.infer(name, x=np.zeros(1, np.float32)).outputs["y"][0]

    cold = host.add("cold", adding(-1))
    host.add("m", adding(0))
    host.start(load="on-demand", idle_timeout="50ms", max_cache_size=room_for(3))
    assert answer("cold") == -1
    cold.write_bytes(b"so it can come back only from the cache")
    for version in range(2, 8):
        onnx.save(adding(version), (staged := host.folder / "staged"))
        (folder := host.folder / "m" / str(version)).mkdir()
        staged.rename(folder / "model.onnx")
        shutil.rmtree(folder.with_name(str(version - 1)))
        host.repository.load("m").result()
        assert answer("m") == version
        assert size_of(root) <= room_for(3)
    assert not host.repository.servables["cold"].copies
    assert answer("cold") == -1
