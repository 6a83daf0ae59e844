"""Makes the kit's archive, for the Python and the platform that run this script.

It needs a package index, gcc, g++ and nm, but no CUDA toolkit or driver. What is slow to make is
kept in dist/gpu-kit-cache, under a digest of what it was made from.
"""

import argparse
import ctypes
import hashlib
import json
import lzma
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

KIT = Path(__file__).parent
ROOT = KIT.parents[1]
MOST_BYTES = 58 << 20  # leaves room for a clone beside it, where 64 MiB may travel
FOR_TESTS = ["httpx", "pytest", "pytest-timeout", "tritonclient[http]"]
# By module. A host that has its own is tested with that, since it has to suit the host's driver.
SPARES = {"cuda.bindings": "cuda-bindings==13.*", "pynvml": "nvidia-ml-py"}
PYCUDA = "pycuda==2026.1"
FOR_PYCUDA = ["mako", "platformdirs", "pytools"]
CUDA_HEADERS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-profiler-api==13.0.85"]
# An old compiler and an old target give PTX that every later driver and card takes.
NVRTC, PTX_TARGET = "nvidia-cuda-nvrtc-cu12==12.1.105", b"--gpu-architecture=compute_75"
# No part downloads a model or decodes a picture.
UNUSED = [
    "bin",
    "hf_xet*",
    "PIL",
    "pillow*",
    "numpy/**/tests",
    "onnx/backend/test",
    "**/__pycache__",
]
PROJECT_FILES = ["benchmarks", "engines", "pyproject.toml", "tests", "tools/gpu_kit"]
MAIN = """import os, sys
if sys.version_info < (3, 9):
    print("This Python is too old for the kit, even to write a report. Nothing was tested.")
    sys.exit(3)
archive = os.path.dirname(__file__)
sys.path.insert(0, os.path.join(archive, "tools"))
from gpu_kit.main import main
sys.exit(main(archive))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}\nthis failed: {' '.join(done.args)}")
    return done.stdout


def pip(command, *arguments, **options):
    run(sys.executable, "-m", "pip", command, "--quiet", *arguments, **options)


def install(folder, *requirements):
    pip("install", "--no-compile", "--no-warn-conflicts", "--target", folder, *requirements)


def cached(cache, name, recipe, fill):
    """A folder that `fill` has completed, now or in an earlier build from the same recipe."""
    digest = hashlib.sha256(repr([sys.version_info[:2], recipe]).encode()).hexdigest()
    folder = cache / f"{name}-{digest[:12]}"
    if not folder.exists():
        print(f"making {name}", flush=True)
        partial = cache / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def build_pycuda(folder, cuda_root):
    """As the Dockerfile does: an empty library stands for the driver, which the host brings."""
    with tempfile.TemporaryDirectory() as scratch:
        empty = ["-x", "c", os.devnull]
        run("gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", f"{scratch}/libcuda.so", *empty)
        pip("download", "--no-deps", "--no-binary=pycuda", "--dest", scratch, PYCUDA)
        run("tar", "-xzf", *Path(scratch).glob("*.tar.gz"), "--no-same-owner", cwd=scratch)
        (source,) = Path(scratch).glob("pycuda-*/")
        (source / "siteconf.py").write_text(
            f"CUDA_ROOT = {str(cuda_root)!r}\nCUDADRV_LIB_DIR = [{scratch!r}]\n"
            "CUDA_ENABLE_CURAND = False\nCXXFLAGS = ['-O1', '-g0', '-w']\n"
            "LDFLAGS = ['-s']\n"
        )
        environ = os.environ | {"LDFLAGS": "-Wl,--no-as-needed"}
        pip("wheel", "--no-deps", "--wheel-dir", scratch, source, env=environ)
        install(folder, "--no-deps", *Path(scratch).glob("*.whl"))


def pack_packages(folder, requirements, pycuda):
    """Unpacked and compressed as one, they take half the room of their wheels."""
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        install(top / "site", "--only-binary=:all:", *requirements)
        for module, requirement in SPARES.items():
            install(top / "spare" / module, "--only-binary=:all:", requirement)
        shutil.copytree(pycuda, top / "spare/pycuda")
        for path in [path for pattern in UNUSED for path in (top / "site").glob(pattern)]:
            shutil.rmtree(path, ignore_errors=True)
        # ONNX Runtime holds most of its code twice, which only a large dictionary can see.
        filters = [
            {"id": lzma.FILTER_X86},
            {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20},
        ]
        with (
            lzma.open(folder / "packages.tar.xz", "wb", filters=filters) as packed,
            tarfile.open(fileobj=packed, mode="w|") as tar,
        ):
            for name in ("site", "spare"):
                tar.add(top / name, name)


def compile_ptx(nvrtc_folder):
    (path,) = nvrtc_folder.rglob("libnvrtc.so.12")
    ctypes.CDLL(str(next(path.parent.glob("libnvrtc-builtins.so.*"))))  # it asks for this by name
    nvrtc, program, size = ctypes.CDLL(str(path)), ctypes.c_void_p(), ctypes.c_size_t()
    source = (KIT / "stand_in/kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    has_failed = nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(PTX_TARGET))
    result = "nvrtcGetProgramLog" if has_failed else "nvrtcGetPTX"
    getattr(nvrtc, f"{result}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, result)(program, text)
    if has_failed:
        sys.exit(f"the kernels don't compile:\n{text.value.decode()}")
    return text.value


def compile_rehearsal_driver(folder, headers, pycuda):
    """pycuda loads only if every function that it names exists, so the rest say "unsupported"."""
    (extension,) = pycuda.glob("pycuda/_driver*.so")
    names = [line.split()[-1] for line in run("nm", "-D", "-u", extension).splitlines()]
    rest = [f"__attribute__((weak)) long {x}() {{ return 801; }}" for x in names if x[:2] == "cu"]
    run(
        *("gcc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"),
        *("-o", folder / "libcuda.so.1", f"-I{headers}", f"-I{ROOT / 'tests/support/bindings'}"),
        *(KIT / "rehearsal_driver.c", "-xc", "-", "-pthread", "-ldl"),
        input="\n".join(rest),
    )


def stage_project(stage):
    """Its wheel, installed, and the files of the clone that the parts run."""
    install(stage / "product", "--no-deps", ROOT)
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *PROJECT_FILES]
    for name in run(*listing, cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, stage / name)
    manifest = {
        "commit": run("git", "describe", "--always", "--dirty", cwd=ROOT).strip(),
        "python": "{}.{}".format(*sys.version_info),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    (stage / "manifest.json").write_text(json.dumps(manifest))
    (stage / "__main__.py").write_text(MAIN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist/trtserve-gpu-kit.pyz")
    out = parser.parse_args().out.resolve()
    cache = out.parent / "gpu-kit-cache"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *FOR_TESTS, *FOR_PYCUDA]

    tools = [*CUDA_HEADERS, NVRTC]
    toolkit = cached(cache, "toolkit", tools, lambda to: install(to, "--no-deps", *tools))
    cuda_root = toolkit / "nvidia/cu13"
    pycuda = cached(cache, "pycuda", [PYCUDA, CUDA_HEADERS], lambda to: build_pycuda(to, cuda_root))
    recipe = [requirements, SPARES, UNUSED, pycuda.name]
    packages = cached(cache, "packages", recipe, lambda to: pack_packages(to, requirements, pycuda))

    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch)
        stage_project(stage)
        (stage / "kernels.ptx").write_bytes(compile_ptx(toolkit))
        (stage / "rehearsal").mkdir()
        compile_rehearsal_driver(stage / "rehearsal", cuda_root / "include", pycuda)
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(stage.rglob("*")):
                archive.write(path, path.relative_to(stage))
            archive.write(packages / "packages.tar.xz", "packages.tar.xz", zipfile.ZIP_STORED)
    size_bytes = out.stat().st_size
    print(f"{out}: {size_bytes / 2**20:.1f} MiB")
    if size_bytes > MOST_BYTES:
        sys.exit(f"that is over the limit of {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
