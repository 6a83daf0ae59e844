"""3 x 640 x 640 FP32 frames in system shared memory, against binary HTTP and against Triton.

The model takes each channel's mean, so nearly all the work is moving the frame. Triton runs the
same file in its Python backend, on ONNX Runtime. Each server has one core, and wrk another. The
answers are checked before and after each round, and the rounds are interleaved.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import onnx

from benchmarks.common.servers import START_LIMIT_S, require
from benchmarks.common.throughput import JSON_HEADERS, run_wrk, spread, wrk_script
from benchmarks.speed.peers import launch, wire
from benchmarks.speed.peers.install import DEFAULT_ROOT, install
from benchmarks.speed.peers.processes import exit_on_signals, spawned
from benchmarks.speed.peers.workloads import IMAGE_MODEL, Workload
from tests.conformance.triton.answers import free_ports
from tests.support.shared_memory import SYSTEM, place, shared_object

SHAPE = 1, 3, 640, 640
FRAME_BYTES, ANSWER_BYTES = 4 * int(np.prod(SHAPE)), 12
OURS, BINARY, TRITON = "trtserve, shared memory", "trtserve, binary HTTP", "Triton, shared memory"
TARGETS = {BINARY: 3.0, TRITON: 1.0}  # the least that ours may be, as a multiple of each


def frames(folder):
    onnx.save(onnx.parser.parse_model(IMAGE_MODEL.replace("224", "640")), folder / "frame.onnx")
    random, levels = np.random.default_rng(0), np.float32([1, 2, 3]).reshape(1, 3, 1, 1) / 8
    arrays = [random.standard_normal(SHAPE, np.float32) + levels * each for each in range(3)]
    answers = [each.mean((2, 3), np.float64).astype(np.float32) for each in arrays]
    return Workload(folder / "frame.onnx", [{"x": each} for each in arrays], answers)


def prepare_for_triton():
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("it needs two cores")
    exit_on_signals()
    install("triton", DEFAULT_ROOT)


def rounds_against_triton(description):
    """Returns the command's options, once Triton is installed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=1, help="for each case, in each round")
    options = parser.parse_args()
    prepare_for_triton()
    return options


@contextmanager
def serving(start, flags, workload, folder, core):
    """Yields an HTTP client of the server, once that is ready, and the server's processes."""
    folder.mkdir()
    site = launch.Site(workload, "binary", folder, free_ports(1), folder / "cache", DEFAULT_ROOT)
    started = start(site)
    with (
        spawned([*started.command, *flags], started.environment, [core], folder) as tree,
        httpx.Client(base_url=f"http://127.0.0.1:{site.ports[0]}", trust_env=False) as http,
    ):
        while not is_ready(http):
            if tree.has_ended() or time.monotonic() > tree.spawned_s + START_LIMIT_S:
                sys.exit(f"{tree.output()}\n{folder.name} didn't start")
            time.sleep(0.1)
        if addresses := tree.public_addresses():
            sys.exit(f"{folder.name} listens beyond loopback, on {', '.join(addresses)}")
        yield http, tree


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/v2/health/ready").is_success
    return False


def shared_request():
    x = {"name": "x", "datatype": "FP32", "shape": SHAPE, "parameters": place("r", FRAME_BYTES)}
    y = {"name": "y", "parameters": place("r", ANSWER_BYTES, FRAME_BYTES)}
    return JSON_HEADERS, json.dumps({"inputs": [x], "outputs": [y]}).encode()


def check(name, http, workload, path):
    for request, expected in zip(workload.requests, workload.answers, strict=True):
        with path.open("r+b") as file:
            file.write(request["x"].tobytes())
        headers, body = wire.encode(request, "binary") if name == BINARY else shared_request()
        # This one waits behind the requests that wrk has left, which write to the same place.
        for _ in range(2):
            answer = http.post(workload.route, headers=headers, content=body, timeout=60)
        content, encoding = answer.content, "binary"
        if name != BINARY:
            content, encoding = path.read_bytes()[FRAME_BYTES:], "raw"
        if not (answer.is_success and wire.is_right(answer.headers, content, encoding, expected)):
            sys.exit(f"{name} gave a wrong answer: {answer.content[:300]}")


def measure(folder, options):
    """Returns each contender's rates, and its CPU time for a frame, by round."""
    workload, (server_core, client_core, *_) = frames(folder), sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        path, servers = stack.enter_context(shared_object(bytes(FRAME_BYTES + ANSWER_BYTES))), {}
        # Triton 2.51 has it on, and no flag for it.
        starts = {OURS: (launch.trtserve, ["--allow-client-shm"]), TRITON: (launch.triton, [])}
        for name, (start, flags) in starts.items():
            own = serving(start, flags, workload, folder / name.partition(",")[0], server_core)
            http, _ = servers[name] = stack.enter_context(own)
            region = {"key": f"/{path.name}", "offset": 0, "byte_size": path.stat().st_size}
            http.post(f"{SYSTEM}/region/r/register", json=region).raise_for_status()
        servers[BINARY] = servers[OURS]
        scripts = dict.fromkeys(servers, folder / "shared.lua") | {BINARY: folder / "binary.lua"}
        scripts[OURS].write_text(wrk_script(*shared_request()))
        scripts[BINARY].write_text(wrk_script(*wire.encode(workload.requests[0], "binary")))

        def load(name, seconds):
            (http, tree), count = servers[name], options.connections
            check(name, http, workload, path)
            url, cpu_s = str(http.base_url.join(workload.route)), tree.cpu_s()
            rate = run_wrk(url, scripts[name], client_core, count, seconds)["requests_per_s"]
            cpu_ms = (tree.cpu_s() - cpu_s) * 1000 / (rate * seconds)
            check(name, http, workload, path)
            return rate, cpu_ms

        for name in servers:
            load(name, 2)  # to warm up
        rounds = [{x: load(x, options.seconds) for x in servers} for _ in range(options.rounds)]
    return {name: tuple(zip(*(each[name] for each in rounds), strict=True)) for name in servers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=1, help="for each contender, in each round")
    parser.add_argument("--connections", type=int, default=8)
    options = parser.parse_args()
    prepare_for_triton()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder), options)
    print("| Server | Frames a second | CPU ms a frame |\n|---|--:|--:|")
    for name, (rates, cpu_ms) in results.items():
        print(f"| {name} | {spread(rates, 0)} | {spread(cpu_ms, 2)} |")
    findings = []
    for name, least in TARGETS.items():
        ratios = [x / y for x, y in zip(results[OURS][0], results[name][0], strict=True)]
        text = f"{spread(ratios, 2)} times the rate of {name}; it must reach {least}"
        findings.append((text, statistics.median(ratios) >= least))
    require(*findings)


if __name__ == "__main__":
    main()
