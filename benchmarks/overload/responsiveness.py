"""Whether health and metrics answer under overload, and what large and refused requests cost.

The server has its default limits. Probes come from a process of their own, at a fixed rate, so a
stall counts in every probe that it delays. Memory is the growth of the kernel's high-water mark,
in a new server for each row. Needs Linux.
"""

import argparse
import asyncio
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from socket import create_server

import grpc
import numpy as np
import uvloop

from benchmarks.common.raw_http import connect, get
from benchmarks.common.servers import require, running
from benchmarks.overload import large_requests as requests
from benchmarks.overload.large_requests import (
    ANSWER_LIMIT_S,
    LIMIT_BYTES,
    MIB,
    QUEUE_SIZE,
    exchange,
)

TARGET_MS = 100
SENDERS, FLOODERS = 4, QUEUE_SIZE + 128
HEAD_START_S, RAMP_S = 0.5, 2  # for the probes to connect, and then for the load to build up
KEPT_CONNECTIONS, ANEW = 128, "live, new connection"
# By name: the request, the status that is timed, and the seconds between them.
PROBES = {
    "live": (get("/v2/health/live"), 200, 0.02),
    ANEW: (get("/v2/health/live"), 200, 0.25),  # as Kubernetes probes
    "metrics": (get("/metrics"), 200, 0.25),
}
FULL_QUEUE = {"503": (requests.small("slow"), 503, 0.02)}
# Ten times the request may take this many times as much. Memory is known to within the slack.
LINEAR, SLACK_BYTES, REPEATS = 15, 2 * MIB, 7
REFUSAL_TARGET_MS, REFUSAL_SLACK_BYTES = 1000, 16 * MIB
# The status, how to make it, and how much must be read to find it out.
REFUSALS = {
    "128 MiB, declared": (413, requests.oversized, 0),
    "128 MiB, in chunks": (413, requests.oversized_in_chunks, LIMIT_BYTES),
    "gzip of 1 GiB": (413, requests.bomb, LIMIT_BYTES),
    "nested 2,000 deep": (400, partial(requests.nested, 2000), 0),
    "nested 30 million deep": (400, partial(requests.nested, 30_000_000), LIMIT_BYTES),
    "a header of 64 MiB": (431, requests.huge_header, 0),
}


@contextmanager
def serving(folder, *flags):
    flags += "--device", "cpu", "--cache-dir", folder / "cache"
    with running("trtserve", "serve", folder / "models", *flags) as (url, pid):
        port = int(url.rpartition(":")[2])
        exchange(port, requests.small("tiny"))
        yield port, pid


def probe(port, probes, seconds):
    """By name, the milliseconds that each took. One that failed took for ever."""
    found, idle = {name: [] for name in probes}, []

    async def once(name, request, status):
        started_s = time.monotonic()
        try:
            async with asyncio.timeout(ANSWER_LIMIT_S):
                connection = idle.pop() if idle and name != ANEW else await connect(port)
                response = await connection.send(request)
        except OSError:
            return found[name].append(np.inf)
        idle.append(connection)
        if response.status == status:
            found[name].append((time.monotonic() - started_s) * 1000)
        elif response.status != 200:  # else it has got a place in the queue
            found[name].append(np.inf)
        return None

    async def repeat(name, request, status, period_s):
        async with asyncio.TaskGroup() as group:
            for _ in range(round(seconds / period_s)):
                group.create_task(once(name, request, status))
                await asyncio.sleep(period_s)

    async def run():
        idle.extend([await connect(port) for _ in range(KEPT_CONNECTIONS)])
        await asyncio.gather(*(each.send(get("/v2/health/live")) for each in idle))
        await asyncio.sleep(HEAD_START_S + RAMP_S)
        await asyncio.gather(*(repeat(name, *each) for name, each in probes.items()))
        for connection in idle:
            connection.transport.close()

    uvloop.run(run())
    return found


def flood(port, begin, seconds):
    """More callers than the queue has places, who try again at once. Returns the statuses."""
    statuses, request = Counter(), requests.small("slow")

    async def caller(connection):
        with connection:
            while True:
                statuses[(await connection.send(request)).status] += 1

    async def run():
        connections = [await connect(port) for _ in range(FLOODERS)]
        await asyncio.gather(*(each.send(requests.small("tiny")) for each in connections))
        await asyncio.to_thread(begin)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for each in connections:
                    group.create_task(caller(each))

    uvloop.run(run())
    return statuses


def keep_sending(send, begin, seconds):
    begin()
    deadline_s = time.monotonic() + seconds

    def sender(_):
        statuses = Counter()
        while time.monotonic() < deadline_s:
            statuses[send()] += 1
        return statuses

    with ThreadPoolExecutor(SENDERS) as threads:
        return sum(threads.map(sender, range(SENDERS)), Counter())


def call_grpc(port, message):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        try:
            call(message, timeout=ANSWER_LIMIT_S)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def loads(port, grpc_port):
    """Each one's name, the statuses that it must get, more probes, and what runs it for a time.

    That calls `begin` once it is set up, and returns the statuses.
    """

    def http(request):
        return partial(keep_sending, partial(exchange, port, request))

    yield "none", set(), {}, lambda begin, seconds: begin() or Counter()
    yield "a full queue", {200, 503}, FULL_QUEUE, partial(flood, port)
    for form in ("flat JSON", "nested JSON", "binary"):
        yield f"64 MiB of {form}", {200}, {}, http(requests.images(form))
    yield "gzip bombs", {413}, {}, http(requests.bomb())
    yield "JSON responses of 4M values", {200}, {}, http(requests.small("wordy"))
    for form in ("raw", "typed"):
        send = partial(call_grpc, grpc_port, requests.grpc_images(is_raw=form == "raw"))
        yield f"64 MiB of gRPC, {form}", {"OK"}, {}, partial(keep_sending, send)


def latencies(folder, seconds):
    with create_server(("127.0.0.1", 0)) as free:
        grpc_port = free.getsockname()[1]
    print("| Load | Its answers | Probe | Median ms | p99 | Worst |\n|---|---|---|--:|--:|--:|")
    with (
        serving(folder, "--grpc-port", grpc_port) as (port, _),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober,
    ):
        prober.submit(get, "/").result()  # its imports take a while
        probing = []

        def begin(probes):
            probing.append(prober.submit(probe, port, probes, seconds))
            time.sleep(HEAD_START_S)

        for name, expected, more, load in loads(port, grpc_port):
            statuses = load(partial(begin, PROBES | more), RAMP_S + seconds + 1)
            answers = ", ".join(f"{count:,} of {status}" for status, count in statuses.items())
            worst = {}
            for route, each in probing.pop().result().items():
                each = each or [np.inf]
                middle, tail, worst[route] = np.percentile(each, [50, 99, 100], method="higher")
                print(
                    f"| {name} | {answers} | {route} | {middle:.1f} | {tail:.1f} "
                    f"| {worst[route]:.1f} |"
                )
            if set(statuses) != expected:
                yield f"{name}: it got {answers}, expected {expected}", False
            slowest = max(worst, key=worst.get)
            yield (
                f"load {name}: the slowest probe, {slowest}, took {worst[slowest]:.0f} ms",
                worst[slowest] <= TARGET_MS,
            )


def status_bytes(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024


def cost(folder, request):
    """The statuses, the median milliseconds, and the first request's growth in peak memory."""
    statuses, times_ms, peaks = set(), [], []
    with serving(folder) as (port, pid):
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
        start_bytes = status_bytes(pid, "VmRSS")
        for _ in range(REPEATS):
            started_s = time.monotonic()
            statuses.add(exchange(port, request))
            times_ms.append((time.monotonic() - started_s) * 1000)
            peaks.append(status_bytes(pid, "VmHWM"))
    return statuses, statistics.median(times_ms), peaks[0] - start_bytes


def growth(folder):
    print("| Form | Images | Body MiB | ms | Peak growth MiB |\n|---|--:|--:|--:|--:|")
    for form in ("flat JSON", "nested JSON", "binary"):
        costs = []
        for count in (1, 10):
            request = requests.images(form, count)
            costs.append(cost(folder, request))
            _, time_ms, size_bytes = costs[-1]
            print(
                f"| {form} | {count} | {len(request) / MIB:.1f} | {time_ms:.1f} "
                f"| {size_bytes / MIB:.1f} |"
            )
        statuses, (one_ms, ten_ms), (one_bytes, ten_bytes) = zip(*costs, strict=True)
        yield (
            f"{form}: ten times the request got {statuses[1]}, in {ten_ms / one_ms:.1f}x the time "
            f"and {ten_bytes / max(one_bytes, 1):.1f}x the memory",
            statuses == ({200}, {200})
            and ten_ms <= LINEAR * one_ms
            and ten_bytes <= LINEAR * one_bytes + SLACK_BYTES,
        )


def refusals(folder):
    print("| Request | Status | ms | Peak growth MiB |\n|---|--:|--:|--:|")
    for name, (status, make, read_bytes) in REFUSALS.items():
        statuses, time_ms, size_bytes = cost(folder, make())
        got, most_bytes = ", ".join(map(str, statuses)), read_bytes + REFUSAL_SLACK_BYTES
        print(f"| {name} | {got} | {time_ms:.1f} | {size_bytes / MIB:.1f} |")
        yield (
            f"{name}: {got} in {time_ms:.0f} ms of {REFUSAL_TARGET_MS}, and "
            f"{size_bytes / MIB:.0f} MiB of {most_bytes / MIB:.0f}",
            statuses == {status} and time_ms <= REFUSAL_TARGET_MS and size_bytes <= most_bytes,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of probing, under each load")
    parser.add_argument("--only", choices=["latency", "growth", "refusals"])
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the flood
    parts = {
        "latency": partial(latencies, seconds=options.seconds),
        "growth": growth,
        "refusals": refusals,
    }
    findings = []
    with tempfile.TemporaryDirectory() as name:
        requests.write_repository(Path(name) / "models")
        for part in [options.only] if options.only else parts:
            findings += parts[part](Path(name))
            print()
    require(*findings)


if __name__ == "__main__":
    main()
