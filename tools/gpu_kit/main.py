"""Checks trtserve on this machine's first GPU, and writes a report. It installs nothing.

For a few seconds it takes all of that GPU's free memory. CUDA_VISIBLE_DEVICES picks another GPU.
The exit status is 1 if anything failed, 3 if nothing could run, and otherwise 0.
"""

import argparse
import importlib.util
import json
import os
import platform
import signal
import sys
import tarfile
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from gpu_kit.findings import FAILED, SKIPPED
from gpu_kit.parts import REHEARSAL_VARIABLE
from gpu_kit.runner import EXIT_STATUSES, STAND_IN, Part, Report, run_part, run_parts

_TOTAL_S = 450  # which leaves half a minute of the eight for clearing up
_HOST_LIMIT_S = 45
# Each part's function, its share of the time, and what it needs. Quick ones leave time to the rest.
PARTS = {
    "cuda-layer": ("suites:cuda_layer", 40, "driver"),
    "driver-figures": ("figures:driver_costs", 20, "driver"),
    "server-bindings": ("serving:on_cuda_bindings", 60, "stand-in"),
    "server-pycuda": ("serving:on_pycuda", 50, "stand-in"),
    "memory": ("memory:on_demand", 50, "stand-in"),
    "ledger": ("memory:ledger", 30, "stand-in"),
    "server-figures": ("figures:server_costs", 40, "stand-in"),
    "workers": ("figures:worker_curve", 60, "stand-in"),
    "answers": ("answers:check_networks", 90, "torch"),
    "doctor": ("library:doctor", 50, "tensorrt"),
    "rate": ("library:rate", 60, "tensorrt"),
    "gpu-tests": ("suites:gpu_tests", 70, "tensorrt"),
}
_ON_GPU = {
    "driver": "the GPU",
    "stand-in": f"{STAND_IN}, on the GPU",
    "torch": "PyTorch, on the GPU",
    "tensorrt": "TensorRT, on the GPU",
}
_IN_REHEARSAL = {
    "driver": "a double of the driver",
    "stand-in": f"{STAND_IN}, on a double of the driver",
    "torch": "PyTorch, on the CPU, with small networks",
    "tensorrt": "the tests' doubles",
}


def main(archive):
    arguments = _parse_arguments()
    deadline = time.time() + arguments.seconds
    with zipfile.ZipFile(archive) as files:
        manifest = json.loads(files.read("manifest.json"))
    report = Report(arguments.report.resolve(), is_rehearsal=arguments.rehearse, kit=manifest)
    labels = _IN_REHEARSAL if arguments.rehearse else _ON_GPU
    host = Part("host", "gpu_kit.parts.host:describe", 0, labels["driver"])
    parts = [
        Part(name, f"gpu_kit.parts.{function}", share, labels[need])
        for name, (function, share, need) in PARTS.items()
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report.enter_unrun(host, FAILED, "the kit was stopped before it had unpacked")
    except OSError as error:
        sys.exit(f"{report.path} can't be written: {error.strerror}. Name another with --report")
    if reason := _why_unfit(manifest):
        for part in (host, *parts):
            report.enter_unrun(part, SKIPPED, reason)
    else:
        with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="gpu-kit-") as folder:
            _run(archive, Path(folder), host, parts, report, arguments, deadline)
    print(report.summary())
    return EXIT_STATUSES[report.verdict]


def _parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-kit-report.json"), metavar="FILE")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument(
        "--seconds", type=float, default=_TOTAL_S, help="for all the parts (default: %(default)s)"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on test doubles, with no GPU")
    return parser.parse_args()


def _why_unfit(manifest):
    here = "{}.{}".format(*sys.version_info), f"{platform.system()} {platform.machine()}"
    if here == (wanted := (manifest["python"], manifest["platform"])):
        return ""
    return "this kit is for Python {} on {}, and this is Python {} on {}".format(*wanted, *here)


def _run(archive, folder, host, parts, report, arguments, deadline):
    root = folder / "kit"
    try:
        _unpack(archive, root)
    except OSError as error:
        report.enter_unrun(host, FAILED, f"it can't be unpacked: {error}. Set TMPDIR")
        return
    packages = [root / "product", root / "site", *_needed_spares(root)]

    def environ(part, need):
        own = environment(root, folder / part.name, need, packages, root / "kernels.ptx")
        return rehearsing(own, root, need, root / "rehearsal") if arguments.rehearse else own

    host.environ = environ(host, "driver")
    run_part(host, report, folder, min(_HOST_LIMIT_S, max(deadline - time.time(), 0)))
    print(report.line(host.name), flush=True)
    # If it has failed without an answer, the other parts try their luck.
    found = report.parts[host.name]["findings"]
    no_gpu = next((x["detail"] for x in found if (x["name"], x["status"]) == ("GPU", SKIPPED)), "")
    for part in parts:
        need = PARTS[part.name][2]
        part.environ = environ(part, need)
        part.skip_reason = no_gpu or _why_missing(need, arguments.rehearse)
        if part.name not in arguments.only:
            part.skip_reason = "--only leaves it out"
    run_parts(parts, report, folder, deadline)


def _unpack(archive, root):
    with zipfile.ZipFile(archive) as files:
        files.extractall(root, [name for name in files.namelist() if name != "packages.tar.xz"])
        with files.open("packages.tar.xz") as packed, tarfile.open(None, "r|xz", packed) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(root)
    (root / "rehearsal/libnvidia-ml.so.1").symlink_to("libcuda.so.1")


def _is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _needed_spares(root):
    return [each for each in sorted((root / "spare").iterdir()) if not _is_installed(each.name)]


def _why_missing(need, is_rehearsal):
    if need == "torch" and not _is_installed("torch"):
        return "PyTorch is not installed"
    has_library = is_rehearsal or any(map(_is_installed, ("tensorrt", "tensorrt_rtx")))
    if need == "tensorrt" and not has_library:
        return "neither TensorRT nor TensorRT-RTX is installed"
    return ""


def environment(root, folder, need, packages, ptx):
    """For a part that runs in `folder`. The kit's packages come before the host's own."""
    path = [root / "tools", root, *packages]
    if need == "stand-in":
        path.insert(0, root / "tools/gpu_kit/stand_in/shadow")
    foreign = ("TRTSERVE_", "PYTEST_", "PYTHONDONTWRITEBYTECODE", REHEARSAL_VARIABLE)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return _with_first(environ, "PYTHONPATH", *path) | {
        "CUDA_CACHE_PATH": str(folder.parent / "compiled-kernels"),
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "OPENBLAS_NUM_THREADS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "STAND_IN_PTX": str(ptx),
        "TRTSERVE_CACHE_DIR": str(folder / "cache"),
    }


def rehearsing(environ, root, need, driver_folder):
    """That environment, with doubles where the GPU would be."""
    memory = Path(environ["TRTSERVE_CACHE_DIR"]).with_name("device-memory")
    environ = environ | {REHEARSAL_VARIABLE: "1", "REHEARSAL_MEMORY": str(memory)}
    if need == "tensorrt":
        return _with_first(environ, "PYTHONPATH", root / "tests/support/doubles")
    return environ if need == "torch" else _with_first(environ, "LD_LIBRARY_PATH", driver_folder)


def _with_first(environ, name, *folders):
    entries = [*map(str, folders), environ.get(name)]
    return environ | {name: os.pathsep.join(filter(None, entries))}
