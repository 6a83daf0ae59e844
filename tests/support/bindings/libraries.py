"""Fetches and builds the real bindings, with enough beside them to import without a driver.

All of it is kept in the virtual environment, so that nothing of NVIDIA's enters the repository.
"""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from sysconfig import get_path

import numpy as np
from filelock import FileLock

CACHE = Path(sys.prefix) / "bindings"
PYCUDA = "pycuda==2026.1"
PYCUDA_DEFINITIONS = (
    "NDEBUG",
    "BOOST_ALL_NO_LIB",
    "BOOST_MULTI_INDEX_DISABLE_SERIALIZATION",
    "BOOST_PYTHON_SOURCE",
    "BOOST_THREAD_BUILD_DLL",
    "BOOST_THREAD_DONT_USE_CHRONO",
    "boost=pycudaboost",
    "PYGPU_PACKAGE=pycuda",
    "PYGPU_PYCUDA",
)
CUDA_HEADERS = ("nvidia-cuda-runtime==13.0.96", "nvidia-cuda-profiler-api==13.0.85")


@dataclass(frozen=True)
class Release:
    """One TensorRT. Those with no `wheel` are complete, and come with the dev extra."""

    name: str
    module: str
    wheel: str | None = None
    newest_python: tuple[int, int] | None = None


RELEASES = (
    Release("10.3", "tensorrt_bindings", "tensorrt-cu12-bindings==10.3.0", (3, 12)),
    Release("10.16", "tensorrt_bindings", "tensorrt-cu13-bindings==10.16.1.11", (3, 13)),
    Release("11.4", "tensorrt_bindings", "tensorrt-cu13-bindings==11.4.0.106", (3, 14)),
    Release("lean", "tensorrt_lean"),
    Release("rtx", "tensorrt_rtx"),
)


def why_unavailable(release: Release | None = None) -> str:
    """Empty where the checks can run. A download that fails is no reason to skip them."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the real bindings are checked on Linux x86-64 only"
    if not shutil.which("g++"):
        return "building pycuda needs g++"
    if release and release.newest_python and sys.version_info[:2] > release.newest_python:
        return f"{release.wheel} has no wheel for Python {platform.python_version()}"
    return ""


def environment(*folders: Path) -> dict[str, str]:
    """For a process that finds modules and shared libraries in these folders first."""
    return os.environ | {
        name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }


def run(*command: str | Path, with_stderr: bool = False, **options) -> str:
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout + (done.stderr if with_stderr else "")


def tensorrt(release: Release) -> dict[str, str]:
    """The environment in which the release's module imports."""
    if release.wheel is None:
        return environment()

    def install(folder: Path) -> None:
        _pip("install", "--only-binary=:all:", "--target", folder, release.wheel)
        # TensorRT's own libraries are gigabytes. The extension only has to load.
        missing = _undefined(folder / release.module / "tensorrt.so")
        source = _placeholders([name for name in missing if _is_tensorrt(name)], returning=0)
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            _compile(folder / f"lib{library}.so.{release.name.partition('.')[0]}", source)

    return environment(_cached(release.wheel, install))


def pycuda(folder: Path) -> dict[str, str]:
    """The environment in which pycuda and cuda-bindings load host_driver.c, built in `folder`."""
    built = _cached(PYCUDA, _build_pycuda)
    extension = built / "pycuda/_driver.so"
    source = _placeholders([n for n in _undefined(extension) if n.startswith("cu")], returning=801)
    driver = Path(__file__).with_name("host_driver.c")
    _compile(folder / "libcuda.so.1", source, driver, f"-I{_headers()}", "-pthread", "-ldl")
    return environment(folder, built)


def _build_pycuda(folder: Path) -> None:
    """The sources and definitions of pycuda's setup.py, which takes much longer: it
    compiles each of some thirty Boost files on its own, one after another."""
    _pip("download", "--no-binary=pycuda", "--dest", folder, PYCUDA)
    (archive,) = folder.glob("*.tar.gz")
    run("tar", "-xzf", archive, "--no-same-owner", cwd=folder)
    root = folder / archive.name.removesuffix(".tar.gz")
    boost = root / "bpl-subset/bpl_subset"
    (boost / "pycudaboost").symlink_to("boost")
    units = {
        "driver.o": [root / "src/wrapper/wrap_cudadrv.cpp"],
        "support.o": [*sorted(root.glob("src/cpp/*.cpp")), root / "src/wrapper/mempool.cpp"],
        "boost.o": [
            path
            for part in ("python/src", "system/src", "thread/src/pthread")
            for path in sorted((boost / "libs" / part).rglob("*.cpp"))
        ],
    }
    includes = [root / "src/cpp", boost, _headers(), np.get_include(), get_path("include")]
    flags = [f"-I{each}" for each in includes] + [f"-D{each}" for each in PYCUDA_DEFINITIONS]

    def compile_unit(name: str) -> None:
        text = "".join(f'#include "{path}"\n' for path in units[name])
        run("g++", "-c", "-w", "-fPIC", *flags, "-o", name, "-xc++", "-", input=text, cwd=root)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_unit, units))
    _compile(root / "libcuda.so.1", "")
    # That library is empty as yet, so a linker that drops unused ones would drop it.
    link = ["-shared", *units, "-pthread", "-Wl,--no-as-needed", "libcuda.so.1"]
    run("g++", *link, "-o", "pycuda/_driver.so", cwd=root)
    (root / "pycuda").rename(folder / "pycuda")
    shutil.rmtree(root)


def _headers() -> Path:
    folder = _cached("+".join(CUDA_HEADERS), lambda to: _pip("install", "-t", to, *CUDA_HEADERS))
    return folder / "nvidia/cu13/include"


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder appears only when complete, so an interrupted run leaves nothing to trip on."""
    folder, partial = CACHE / name, CACHE / f"{name}.partial"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            fill(partial)
            partial.rename(folder)
    return folder


def _pip(command: str, *arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments)


def _undefined(extension: Path) -> list[str]:
    return [line.split()[-1] for line in run("nm", "-D", "-u", extension).splitlines()]


def _is_tensorrt(symbol: str) -> bool:
    return "@" not in symbol and symbol.startswith(("create", "get", "init"))


def _placeholders(names: list[str], returning: int) -> str:
    """Weak, so that a working function of the same name takes a placeholder's place."""
    return "".join(f"__attribute__((weak)) long {n}() {{ return {returning}; }}\n" for n in names)


def _compile(library: Path, source: str, *more: str | Path) -> None:
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    run("gcc", *flags, "-xc", "-", *more, input=source)
