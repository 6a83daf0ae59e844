"""Starts a server for a benchmark: on loopback, on a free port, and stopped afterwards."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

START_LIMIT_S = 300


@contextmanager
def running(module, *arguments, core=None):
    """Runs `python -m MODULE ARGUMENTS`, and yields its URL and process id once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", module, *arguments, "--host", "127.0.0.1", "--port", port]
    command += ["--log-level", "warning"]
    if core is not None:
        command = ["taskset", "--cpu-list", core, *command]
    process = subprocess.Popen(list(map(str, command)))
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_ready(url, process)
        yield url, process.pid
    finally:
        process.terminate()
        process.wait()


def _wait_until_ready(url, process):
    deadline = time.monotonic() + START_LIMIT_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if httpx.get(f"{url}/v2/health/ready").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.1)
    sys.exit(f"the server didn't start: {' '.join(process.args)}")


def require(*findings):
    """Prints each (text, whether it meets its target), and exits non-zero unless all do."""
    for text, is_met in findings:
        print(f"{'ok    ' if is_met else 'MISSED'}  {text}")
    if not all(is_met for _, is_met in findings):
        sys.exit(1)
