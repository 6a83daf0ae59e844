"""Installs each peer from PyPI, once, into a virtual environment of its own."""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

PACKAGES = {
    "triton": ["nvidia-pytriton==0.7.0"],  # holds Triton 2.51, with only its Python backend
    "mlserver": [
        "mlserver==1.7.1",
        "uvloop==0.21.0",
        "httptools==0.9.0",
        # OpenTelemetry's packages need one another exactly, and pip can fail to find such a set.
        "opentelemetry-sdk==1.46.1",
        "opentelemetry-exporter-otlp-proto-grpc==1.46.1",
        "opentelemetry-instrumentation-fastapi==0.67b1",
        "opentelemetry-instrumentation-grpc==0.67b1",
    ],
    "mosec": ["mosec==0.9.8", "orjson==3.13.0"],
}
DEFAULT_ROOT = Path(os.environ.get("PEERS_DIR") or Path(__file__).parents[3] / ".peers").resolve()
SITE_PACKAGES = "lib/python3.11/site-packages"
TRITON_HOME = f"{SITE_PACKAGES}/pytriton/tritonserver"


def install(peer, root):
    venv = root / peer
    packages = [*PACKAGES[peer], f"onnxruntime=={version('onnxruntime')}"]
    stamp = venv / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == packages:
        return
    print(f"installing {' '.join(packages)} into {venv}", flush=True)
    stamp.unlink(missing_ok=True)
    pip = [venv / "bin/python", "-I", "-m", "pip", "install", "--quiet", *packages]
    for command in ([_python(), "-m", "venv", venv], pip):
        if subprocess.run(command).returncode:
            sys.exit(f"can't install {' '.join(packages)} into {venv}")
    if peer == "triton":
        home = venv / TRITON_HOME
        stub = home / "python_backend_stubs/3.11/triton_python_backend_stub"
        for program in (shutil.copy(stub, home / "backends/python"), home / "bin/tritonserver"):
            Path(program).chmod(0o755)
    stamp.write_text("\n".join(packages))


@cache
def triton_command(root):
    """Its Python backend embeds the interpreter, and finds the packages through PATH."""
    venv = root / "triton"
    query = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    folder = subprocess.check_output([venv / "bin/python", "-c", query], text=True).strip()
    if not any(Path(folder).glob("**/libpython3.11.so.1.0")):
        sys.exit(
            f"Triton's Python backend needs libpython3.11.so.1.0, which isn't in {folder} "
            "(apt-get install libpython3.11)"
        )
    return (
        "env",
        f"PATH={venv}/bin:{os.environ['PATH']}",
        f"LD_LIBRARY_PATH={folder}:{venv}/{SITE_PACKAGES}/nvidia_pytriton.libs",
        f"{venv}/{TRITON_HOME}/bin/tritonserver",
        f"--backend-directory={venv}/{TRITON_HOME}/backends",
    )


def _python():
    if sys.version_info[:2] == (3, 11):
        return sys.executable
    found = shutil.which("python3.11")
    if not found or subprocess.run([found, "--version"], capture_output=True).returncode:
        sys.exit("the peers are pinned for Python 3.11: put a python3.11 on the PATH")
    return found
