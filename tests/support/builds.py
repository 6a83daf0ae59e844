"""Runs `trtserve build`, on the real TensorRT-RTX where that is installed."""

from contextlib import contextmanager

import pytest
from filelock import FileLock

from tests.support.harness import run_command
from trtserve.backends.tensorrt.bindings import is_installed

RTX = ["--device", "auto", "--backend", "tensorrt-rtx"]
real_rtx = pytest.mark.skipif(not is_installed("tensorrt_rtx"), reason="needs trtserve[rtx]")


def build(*arguments):
    result = run_command("build", *arguments)
    assert result.returncode == 0, result.stderr
    return "already built" not in result.stdout


@contextmanager
def held_build(path, cache):
    """Until it is released, compiling that file waits, as it would behind another process."""
    run_command("check", path, "--cache-dir", cache)
    (manifest,) = cache.glob("*/*/manifest.json")
    manifest.unlink()
    with FileLock(manifest.parent.with_suffix(".lock"), thread_local=False) as lock:
        yield lock
