"""Runs `trtserve build`, on the real TensorRT-RTX where that is installed."""

import pytest

from tests.support.harness import run_command
from trtserve.backends.tensorrt.bindings import is_installed

RTX = ["--device", "auto", "--backend", "tensorrt-rtx"]
real_rtx = pytest.mark.skipif(not is_installed("tensorrt_rtx"), reason="needs trtserve[rtx]")


def build(*arguments):
    result = run_command("build", *arguments)
    assert result.returncode == 0, result.stderr
    return "already built" not in result.stdout
