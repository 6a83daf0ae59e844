"""How each server is started. Each function writes its files, and returns a `Launch`."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trtserve as package
from benchmarks.speed.peers.install import triton_command
from benchmarks.speed.peers.wire import DATATYPES
from benchmarks.speed.peers.workloads import Workload

HOSTED = Path(__file__).with_name("hosted")
# Servers run in folders of their own, where a relative PYTHONPATH would select other code.
OUR_PATH = {"PYTHONPATH": str(Path(package.__file__).resolve().parents[1])}
TRTSERVE = [sys.executable, "-m", "trtserve"]


@dataclass(frozen=True)
class Site:
    """What a server is given."""

    workload: Workload
    encoding: str
    folder: Path  # its own
    ports: list[int]  # HTTP first
    cache: Path
    venvs: Path


@dataclass(frozen=True)
class Launch:
    command: list
    environment: dict[str, str]
    encoding: str
    prefix: str = ""  # of the route
    runs_model: bool = True


def trtserve(site, has_cache=True, **config):
    source = site.workload.model
    if site.workload.write_repository:
        site.workload.write_repository(source := site.folder / "models", **config)
    elif config:
        (source := site.folder / source.stem).mkdir()
        (source / "model.onnx").hardlink_to(site.workload.model)
        (source / "config.yaml").write_text(json.dumps(config))
    command = [*TRTSERVE, "serve", source, "--host", "127.0.0.1", "--port", site.ports[0]]
    command += ["--cache-dir", site.cache if has_cache else site.folder / "cache"]
    command += ["--device", "cpu"]  # as the peers have it
    return Launch(command, os.environ | OUR_PATH, site.encoding)


def triton(site, http_threads=8, **settings):
    write = site.workload.write_repository or partial(_host_in_python, site.workload)
    write(site.folder / "models", **settings)
    command = [*triton_command(site.venvs), f"--model-repository={site.folder / 'models'}"]
    command += ["--http-address=127.0.0.1", f"--http-port={site.ports[0]}"]
    command += [f"--http-thread-count={http_threads}"]
    command += ["--allow-grpc=false", "--allow-metrics=false", "--disable-auto-complete-config"]
    return Launch(command, _peer_environment(site), site.encoding)


def _host_in_python(workload, repository, batch=0, delay_us=0, instances=1):
    (version := repository / workload.model.stem / "1").mkdir(parents=True)
    shutil.copy(HOSTED / "triton_model.py", version / "model.py")
    shutil.copy(HOSTED / "runner.py", version)
    lines = ['backend: "python"', f"max_batch_size: {batch}"]
    lines += [f"instance_group {{ count: {instances} kind: KIND_CPU }}"]
    if batch:
        lines += [f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"]
    for kind, arrays in (("input", workload.requests[0]), ("output", {"y": workload.answers[0]})):
        for name, array in arrays.items():
            datatype, dims = DATATYPES[array.dtype.name], [-1] * (array.ndim - bool(batch))
            lines += [f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}']
    (version.parent / "config.pbtxt").write_text("\n".join(lines))


def mlserver(site, batch=0, delay_ms=0):
    venv = site.venvs / "mlserver"
    server = dict(zip(("http_port", "grpc_port", "metrics_port"), site.ports, strict=True))
    server |= {"host": "127.0.0.1", "debug": False, "parallel_workers": 0}
    server |= {"metrics_endpoint": None, "gzip_enabled": False}
    model = {"name": site.workload.model.stem, "implementation": "mlserver_model.Model"}
    model |= {"max_batch_size": batch, "max_batch_time": delay_ms / 1000}
    (site.folder / "settings.json").write_text(json.dumps(server))
    (site.folder / "model-settings.json").write_text(json.dumps(model))
    command = [venv / "bin/mlserver", "start", site.folder]
    return Launch(command, _peer_environment(site), site.encoding)


def mosec(site, batch=1, delay_ms=1):
    """It has no protocol of its own, so binary is the bare tensor."""
    venv, encoding = site.venvs / "mosec", "json" if site.encoding == "json" else "raw"
    command = [venv / "bin/python", HOSTED / "mosec_server.py", "--address", "127.0.0.1"]
    command += ["--port", site.ports[0], "--path", site.folder / "ipc", "--log-level", "warning"]
    command += ["--timeout", 4000]  # in ms; also how long it takes to stop after wrk hangs up
    settings = {"route": site.workload.route, "encoding": encoding}
    settings |= {"batch": batch, "delay_ms": delay_ms}
    environment = _peer_environment(site) | {"BENCHMARK_SETTINGS": json.dumps(settings)}
    return Launch(command, environment, encoding)


def fastapi(site, prefix=""):
    command = _uvicorn("plain_fastapi:app", HOSTED.parents[1], site)
    environment = os.environ | {"BENCHMARK_MODEL": str(site.workload.model)}
    return Launch(command, environment, site.encoding, prefix)


def ceiling(site):
    command = _uvicorn("empty_asgi:app", HOSTED, site)
    return Launch(command, dict(os.environ), site.encoding, runs_model=False)


def _uvicorn(app, folder, site):
    """With the settings that trtserve gives uvicorn."""
    command = [sys.executable, "-m", "uvicorn", app, "--app-dir", folder, "--host", "127.0.0.1"]
    command += ["--port", site.ports[0], "--loop", "uvloop", "--http", "httptools", "--ws", "none"]
    command += ["--lifespan", "off", "--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return command


def _peer_environment(site):
    return os.environ | {"PYTHONPATH": str(HOSTED), "BENCHMARK_MODEL": str(site.workload.model)}
