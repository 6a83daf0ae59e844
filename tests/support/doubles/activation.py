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
VERSION_KNOBS = {"tensorrt": "version", "tensorrt_lean": "version", "tensorrt_rtx": "rtx_version"}


def _take_modules():
    tops = {*SHADOWED, "fake_gpu", "fake_trt"}
    names = [n for n in list(sys.modules) if n.partition(".")[0] in tops or n.startswith(ADAPTER)]
    if parent := sys.modules.get("trtserve.backends"):
        vars(parent).pop("tensorrt", None)
    return {name: sys.modules.pop(name) for name in names}


def _install(site, absent, cuda_major, knobs):
    """Lays the libraries out as pip would, each beside the record of its wheel."""
    if absent:
        hiding = f"import sys\nsys.modules.update(dict.fromkeys({sorted(absent)}))\n"
        (site / "sitecustomize.py").write_text(hiding)
    for module, knob in VERSION_KNOBS.items():
        (site / f"{module}.py").symlink_to(FOLDER / f"{module}.py")
        if cuda_major:
            (site / f"{module}_cu{cuda_major}_libs-{getattr(knobs, knob)}.dist-info").mkdir()


@contextmanager
def doubled(*, absent=(), cuda_major=13, **knobs):
    """Yields a fresh `gpu`. Fails if it, or the one in any child process, was misused.

    A test that misuses the device on purpose clears `gpu.misuses` afterwards. The modules in
    `absent` aren't installed. The libraries come from wheels for `cuda_major`, or with None from
    no wheel.
    """
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.NamedTemporaryFile("r") as children,
        tempfile.TemporaryDirectory() as site,
    ):
        patch.setattr(sys, "path", [site, str(FOLDER), *sys.path])
        patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{FOLDER}", prepend=os.pathsep)
        patch.setenv("FAKE_GPU", json.dumps(knobs))
        patch.setenv("FAKE_GPU_MISUSES", children.name)
        saved = _take_modules()
        try:
            gpu = importlib.import_module("fake_gpu").gpu
            gpu.misuse_file = None
            _install(Path(site), absent, cuda_major, gpu)
            importlib.invalidate_caches()
            sys.modules.update(dict.fromkeys(absent))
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
