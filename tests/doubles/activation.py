"""Puts the doubles in place of NVIDIA's libraries, in this process and in those it starts."""

import gc
import importlib
import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
ADAPTER = "trtserve.backends.tensorrt"
SHADOWED = {"cuda", "pycuda", "pynvml", "tensorrt", "tensorrt_lean", "tensorrt_rtx"}


def _take_modules():
    tops = {*SHADOWED, "fake_gpu", "fake_trt"}
    names = [n for n in list(sys.modules) if n.partition(".")[0] in tops or n.startswith(ADAPTER)]
    if parent := sys.modules.get("trtserve.backends"):
        vars(parent).pop("tensorrt", None)
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def doubled(**knobs):
    """Yields a fresh `gpu`. Fails if it, or the one in any child process, was misused.

    A test that misuses the device on purpose clears `gpu.misuses` afterwards.
    """
    with pytest.MonkeyPatch.context() as patch, tempfile.NamedTemporaryFile("r") as children:
        patch.setattr(sys, "path", [str(FOLDER), *sys.path])
        patch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
        patch.setenv("FAKE_GPU", json.dumps(knobs))
        patch.setenv("FAKE_GPU_MISUSES", children.name)
        saved = _take_modules()
        try:
            gpu = importlib.import_module("fake_gpu").gpu
            gpu.misuse_file = None
            try:
                yield gpu
                gc.collect()
                if gpu.stack:
                    gpu.misuse("a context was pushed and never popped")
            finally:
                gpu.retired = True
        finally:
            _take_modules()
            sys.modules.update(saved)
            if ADAPTER in saved:
                sys.modules["trtserve.backends"].tensorrt = saved[ADAPTER]
        if misuses := gpu.misuses + children.read().splitlines():
            raise AssertionError("the GPU was misused:\n" + "\n".join(misuses))
