"""Tiny requests over gRPC, singly and in streams, against Triton and against our own HTTP.

There are 32 under way at once, on four connections. Each server has one core, and the callers
another. Triton runs the same file in its Python backend, with and without a delay for its batches,
and the better of those counts. Every answer is checked, and the rounds are interleaved.
"""

import asyncio
import os
import statistics
import struct
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import uvloop
from httpunk.asyncio import H2ClientProtocol
from tritonclient.grpc import service_pb2

from benchmarks.common.servers import require
from benchmarks.common.throughput import MODEL, VALUES, WRK_SCRIPT, run_wrk, spread
from benchmarks.speed.peers import launch
from benchmarks.speed.peers.workloads import Workload
from benchmarks.speed.shared_memory import rounds_against_triton, serving
from tests.conformance.triton.answers import free_ports

CONNECTIONS, EACH_AT_ONCE = 4, 8
TARGETS = {"single calls": 0.5, "streams": 0.8}  # the least multiple of Triton's rate
MOST_CALLER_LOAD = 0.8
OURS, TRITONS = "trtserve", {"Triton": 0, "Triton, with a 2 ms delay": 2000}
SERVICE = "/inference.GRPCInferenceService"
HEADERS = {"content-type": "application/grpc", "te": "trailers"}
X = np.float32([VALUES])
EXPECTED = (2 * X + 1).tobytes()
REQUEST = service_pb2.ModelInferRequest(
    model_name="tiny",
    inputs=[{"name": "x", "datatype": "FP32", "shape": X.shape}],
    raw_input_contents=[X.tobytes()],
).SerializeToString()
MESSAGE = struct.pack(">BI", 0, len(REQUEST)) + REQUEST


def check(answer):
    if EXPECTED not in answer:
        sys.exit(f"a wrong answer: {bytes(answer[:300])}")


async def single_calls(connection, end_s):
    async def keep_calling():
        count = 0
        while time.monotonic() < end_s:
            path = f"{SERVICE}/ModelInfer"
            response = await connection.request("POST", path, headers=HEADERS, body=MESSAGE)
            check(await response.read())
            count += 1
        return count

    return sum(await asyncio.gather(*(keep_calling() for _ in range(EACH_AT_ONCE))))


async def streams(connection, end_s):
    room, count, unread = asyncio.Semaphore(EACH_AT_ONCE), 0, bytearray()

    async def messages():
        while await room.acquire() and time.monotonic() < end_s:
            yield MESSAGE

    path = f"{SERVICE}/ModelStreamInfer"
    response = await connection.request("POST", path, headers=HEADERS, body=messages())
    async for data in response.aiter_bytes():
        unread += data
        while len(unread) >= 5 and len(unread) >= (end := 5 + int.from_bytes(unread[1:5])):
            check(unread[:end])
            del unread[:end]
            count += 1
            room.release()
    return count


def load(call, port, seconds):
    """Returns the rate, and the callers' load. grpcio's client would be slower than the servers."""

    async def on_one_connection():
        protocol = partial(H2ClientProtocol, authority="localhost", scheme="http")
        _, client = await asyncio.get_running_loop().create_connection(protocol, "127.0.0.1", port)
        try:
            return await call(await client.ready(), started_s + seconds)
        finally:
            await client.aclose()

    async def everyone():
        async with asyncio.timeout(seconds + 60):
            return await asyncio.gather(*(on_one_connection() for _ in range(CONNECTIONS)))

    own_s, started_s = time.process_time(), time.monotonic()
    count = sum(uvloop.run(everyone()))
    elapsed_s = time.monotonic() - started_s
    return count / elapsed_s, (time.process_time() - own_s) / elapsed_s


def measure(folder, options):
    """Returns the rates by server and kind of call, and the callers' highest load."""
    server_core, client_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {client_core})
    onnx.save(onnx.parser.parse_model(MODEL), folder / "tiny.onnx")
    (script := folder / "post.lua").write_text(WRK_SCRIPT)
    workload = Workload(folder / "tiny.onnx", [{"x": X}], [2 * X + 1])
    starts = {OURS: (launch.trtserve, [])} | {
        name: (
            partial(launch.triton, batch=32, delay_us=x),
            ["--allow-grpc=true", "--grpc-address=127.0.0.1"],
        )
        for name, x in TRITONS.items()
    }
    with ExitStack() as stack:
        cases, loads = {}, []
        for index, (name, (start, flags)) in enumerate(starts.items()):
            (port,) = free_ports(1)
            flags = [*flags, f"--grpc-port={port}"]
            own = serving(start, flags, workload, folder / f"server-{index}", server_core)
            http, _ = stack.enter_context(own)
            for kind, call in zip(TARGETS, (single_calls, streams), strict=True):
                cases[name, kind] = partial(load, call, port)
            if name == OURS:
                url = str(http.base_url.join(workload.route))
        rates = {key: [] for key in (*cases, (OURS, "HTTP, JSON"))}
        for _ in range(options.rounds + 1):
            for key, case in cases.items():
                rate, busy = case(options.seconds)
                rates[key].append(rate)
                loads.append(busy)
            found = run_wrk(url, script, client_core, CONNECTIONS * EACH_AT_ONCE, options.seconds)
            rates[OURS, "HTTP, JSON"].append(found["requests_per_s"])
    return {key: each[1:] for key, each in rates.items()}, max(loads)  # the first was a warm-up


def main():
    options = rounds_against_triton(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        rates, busiest = measure(Path(folder), options)
    print("| Server | Calls | Requests a second |\n|---|---|--:|")
    for (name, kind), each in rates.items():
        print(f"| {name} | {kind} | {spread(each, 0)} |")
    findings = []
    for kind, least in TARGETS.items():
        best = max((rates[name, kind] for name in TRITONS), key=statistics.median)
        ratios, of_http = (
            [x / y for x, y in zip(rates[OURS, kind], other, strict=True)]
            for other in (best, rates[OURS, "HTTP, JSON"])
        )
        text = f"{kind}: {spread(ratios, 2)} times Triton's rate, which must reach {least}, and "
        findings.append(
            (f"{text}{spread(of_http, 2)} of HTTP's", statistics.median(ratios) >= least)
        )
    text = f"the callers used at most {busiest:.2f} of their core; they may use {MOST_CALLER_LOAD}"
    require(*findings, (text, busiest <= MOST_CALLER_LOAD))


if __name__ == "__main__":
    main()
