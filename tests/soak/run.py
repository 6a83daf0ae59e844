"""One server under every kind of traffic at once, with each answer checked against its request.

It runs until both --seconds and --requests are reached, and never past --limit. Resident memory,
threads and file descriptors are read from outside, four times a second. The first quarter of the
run is a warm-up. Each is flat if its median over the last quarter exceeds that over the second
by no more than: 3% of resident memory, 2 threads, 4 descriptors. With workers, those are sums over
its own processes, and a fifth of --seconds follows in which they are killed.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2_grpc

from benchmarks.common.raw_http import connect, get, post
from benchmarks.common.servers import START_LIMIT_S, require
from tests.soak import (
    crashes,
    grpc_callers,
    http_callers,
    pipeline_callers,
    sequence_callers,
    shared_callers,
)
from tests.soak.models import MODELS, write_repository
from tests.soak.tally import ANSWER_LIMIT_S, Tally

MIB = 1 << 20
BUDGET_BYTES, STREAMS = 16 * MIB, 2
SAMPLE_PERIOD_S, SETTLE_S, STOP_LIMIT_S = 0.25, 3, 45
FDS_PER_CHILD, BLOCK_FDS_PER_CHILD = 4, 8
GRPC_TURNS = shared_callers.over_grpc, sequence_callers.over_grpc  # besides those of grpc_callers
UNCOUNTED = *pipeline_callers.NAMES, *sequence_callers.NAMES  # their callers count no outcomes
# By what is sampled: how far it may grow, from where it began.
FLAT = {
    "resident MiB": lambda first: 0.03 * first,
    "threads": lambda first: 2,
    "file descriptors": lambda first: 4,
}
FAULTS = {
    "wrong": "wrong answers",
    "lost": "lost answers",
    "extra": "answers to no request",
    "status": "statuses that the request doesn't allow",
}


def callers(repository):
    """For each sort: how many, their mean pause in seconds, and their turns by weight."""
    http, pipes, operator = http_callers, pipeline_callers, http_callers.Operator(repository)
    steady = {http.plain: 60, http.binary: 25, http.with_priority: 10, http.compressed: 3}
    changes = {operator.reload: 4, operator.unload: 3, operator.reload_broken: 1, operator.trim: 1}
    return [
        (64, 0, steady | {http.pipelined: 1}),
        (2, 0.03, {http.bad: 1}),
        (2, 0.3, {http.rare: 1}),
        (1, 0.1, {http.with_timeout: 1}),
        (1, 0.1, {http.leave: 1}),
        (1, 0.3, {http.large: 1}),
        (1, 1, {http.burst: 1}),
        (1, 0.5, {http.watch: 1}),
        (1, 1, changes),
        (2, 0.03, {grpc_callers.unary: 20, grpc_callers.stream: 2, grpc_callers.cancel: 1}),
        (4, 0.01, {pipes.ensemble: 4, pipes.call: 2, pipes.decoupled: 1}),
        (1, 2, {pipes.evicted: 1}),
        (1, 2, {pipes.kill: 1}),
        (1, 0.02, {shared_callers.over_http: 4, shared_callers.shrunk: 1}),
        (1, 0.05, {shared_callers.over_grpc: 1}),
        (6, 0.02, {sequence_callers.over_http: 1}),
        (2, 0.05, {sequence_callers.over_grpc: 1}),
    ]


@contextmanager
def serving(folder, worker_count):
    """Yields the process, with its HTTP and gRPC ports."""
    command = [sys.executable, "-m", "trtserve", "serve", folder / "models", "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", 0, "--grpc-port", 0, "--log-format", "json"]
    command += ["--load", "on-demand", "--memory-budget", BUDGET_BYTES, "--streams", STREAMS]
    command += [
        "--workers",
        worker_count,
        "--allow-client-shm",
        "--max-request-size",
        http_callers.MAX_REQUEST_BYTES,
        "--cache-dir",
        folder / "cache",
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stderr=log)
    try:
        deadline_s = time.monotonic() + START_LIMIT_S
        while '"ready' not in (text := (folder / "log").read_text()):
            if process.poll() is not None or time.monotonic() > deadline_s:
                sys.exit(f"the server didn't start:\n{text}")
            time.sleep(0.1)
        record = json.loads(next(line for line in text.splitlines() if '"listening' in line))
        yield process, *(int(record[key].rpartition(":")[2]) for key in ("url", "grpc"))
    finally:
        process.kill()
        process.wait()


async def keep_calling(tally, port, stub, pause_s, turns):
    """It stops at a turn that breaks off, since that leaves its connection in doubt."""
    choices = [turn for turn, weight in turns.items() for _ in range(weight)]
    with await connect(port, tally.stray) as connection:
        while not tally.is_over:
            turn = random.choice(choices)
            is_grpc = turn.__module__ == grpc_callers.__name__ or turn in GRPC_TURNS
            try:
                async with asyncio.timeout(ANSWER_LIMIT_S):
                    await turn(tally, stub if is_grpc else connection)
            except (OSError, grpc.RpcError) as error:
                return tally.fault("lost", turn.__name__, repr(error))
            except (LookupError, ValueError) as error:
                return tally.fault("wrong", turn.__name__, f"it can't be read: {error!r}")
            if pause_s:
                await asyncio.sleep(random.uniform(0, 2 * pause_s))
    return None


def _own_processes(process):
    """The server's one, or its supervisor, core and workers."""
    server = psutil.Process(process.pid)
    return [server, *(x for x in server.children() if x.name().startswith("trtserve-"))]


def _models_processes(own):
    return [each for each in own[0].children(recursive=True) if each not in own]


def _own_fds(own):
    """It leaves out those of the Python models that are loaded just now, and of their blocks."""
    links = []
    for path in (x for each in own for x in Path(f"/proc/{each.pid}/fd").iterdir()):
        with suppress(OSError):
            links.append(str(path.readlink()))
    child_count = len(_models_processes(own))
    block_count = sum("memfd:" in each for each in links)
    excused_count = FDS_PER_CHILD * child_count + min(
        block_count, BLOCK_FDS_PER_CHILD * (child_count + len(own) - 1)
    )
    return len(links) - excused_count


async def sample(tally, process, options):
    """It ends the run, and does so at once after a fault."""
    own, samples = _own_processes(process), []
    while process.poll() is None and not tally.faults:
        resident_bytes = sum(each.memory_info().rss for each in own)
        samples.append((resident_bytes / MIB, sum(x.num_threads() for x in own), _own_fds(own)))
        elapsed_s = time.monotonic() - tally.started_s
        is_enough = elapsed_s >= options.seconds and tally.request_count >= options.requests
        if is_enough or elapsed_s >= options.limit:
            break
        await asyncio.sleep(SAMPLE_PERIOD_S)
    tally.is_over = True
    return dict(zip(FLAT, zip(*samples, strict=True), strict=True))


async def at_rest(port):
    """The metrics' samples and the ledger; and the ledger again, with every model unloaded."""
    with await connect(port) as connection:

        async def fetch(request):
            return (await asyncio.wait_for(connection.send(request), ANSWER_LIMIT_S)).body

        # The load that an abandoned request has caused may still be under way.
        await asyncio.sleep(SETTLE_S)
        ledger = json.loads(await fetch(get("/v2/memory")))
        families = text_string_to_metric_families((await fetch(get("/metrics"))).decode())
        metrics = [each for family in families for each in family.samples]
        for model in MODELS:
            await fetch(http_callers.control(model, "unload"))
        for name in UNCOUNTED:
            await fetch(post(f"/v2/repository/models/{name}/unload"))
        await fetch(post("/v2/memory/trim"))
        return metrics, ledger, json.loads(await fetch(get("/v2/memory")))


async def run(folder, process, port, grpc_port, options):
    # A file that is broken before its model's first load leaves no old copy to serve on.
    with await connect(port) as connection:
        for model in MODELS:
            if (answer := await connection.send(http_callers.control(model, "load"))).status != 200:
                sys.exit(f"'{model.name}' didn't load: {answer.body}")
    tally = Tally()
    no_proxy = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", no_proxy) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        calling = [
            keep_calling(tally, port, stub, pause_s, turns)
            for count, pause_s, turns in callers(folder / "models")
            for _ in range(count)
        ]
        samples, *_ = await asyncio.gather(sample(tally, process, options), *calling)
    return tally, time.monotonic() - tally.started_s, samples


def totals(metrics, name, *labels):
    found = Counter()
    for each in metrics:
        if each.name == f"trtserve_{name}":
            found[tuple(each.labels[label] for label in labels)] += int(each.value)
    return found


def disagreements(tally, metrics):
    """An abandoned request may have counted once, as anything that its caller could have got."""
    theirs, found, unexplained = (
        totals(metrics, "requests_total", "model", "outcome"),
        [],
        Counter(),
    )
    for name, outcome in sorted({*theirs, *tally.outcomes}):
        if name in UNCOUNTED:
            continue
        excess = theirs[name, outcome] - tally.outcomes[name, outcome]
        if excess > 0 and outcome in ("success", "rejected", "cancelled"):
            unexplained[name] += excess
        elif excess:
            found.append(f"{name}: {outcome} {excess:+}")
    return found + [f"{name}: {x:+}" for name, x in (unexplained - tally.abandoned).items()]


def events(tally, metrics):
    """What must have happened, for the run to have shown anything."""
    outcomes, runs = (
        totals(metrics, "requests_total", "outcome"),
        totals(metrics, "runs_total", "strategy"),
    )
    strategies = "static", "on_profile_change", "user_managed"
    calls = "reloads", "reloads of a broken file", "unloads and loads", "kills"
    calls += ("requests failed by a shrunk region", sequence_callers.WHOLE, sequence_callers.ENDED)
    return {
        **{f"outcome {x}": outcomes[x,] for x in ("success", "invalid", "rejected", "timeout")},
        "outcome cancelled": outcomes["cancelled",],
        **{f"runs under {each}": runs[each,] for each in strategies},
        "profile switches": totals(metrics, "profile_switches_total").total(),
        "evictions": totals(metrics, "model_evictions_total").total(),
        "restarts": totals(metrics, "process_restarts_total").total(),
        **{each: tally.calls[each] for each in calls},
    }


def rest_findings(tally, metrics, ledger, emptied):
    (device,), (empty,) = ledger["devices"], emptied["devices"]
    wrong, depth = disagreements(tally, metrics), totals(metrics, "queue_depth").total()
    in_flight = sum(each["in_flight"] for each in ledger["models"])
    models_bytes = sum(each["committed_bytes"] for each in ledger["models"])
    parts = models_bytes, device["idle_pool_bytes"], device["idle_io_bytes"]
    left_bytes = max(empty["committed_bytes"], empty["requested_bytes"], key=abs)
    peak_bytes = empty["peak_committed_bytes"]
    held = [x for x in ledger["sequences"] if x["open"] or x["waiting"] or x["state_bytes"]]
    missing = [name for name, count in events(tally, metrics).items() if not count]
    return [
        (f"{len(missing)} sorts of event never happened {missing}", not missing),
        (f"{len(wrong)} of the server's counters disagree with the callers' {wrong}", not wrong),
        (f"at rest, {depth} requests are queued and {in_flight} in flight", not depth + in_flight),
        (f"at rest, {len(held)} models hold sequences or states {held}", not held),
        (
            f"the device holds {device['committed_bytes']} bytes; models, idle pool and idle "
            f"buffers hold {' + '.join(map(str, parts))}",
            device["committed_bytes"] == sum(parts),
        ),
        (f"{left_bytes} bytes are left after unloading all and a trim", not left_bytes),
        (
            f"peak {peak_bytes / MIB:.1f} MiB of {BUDGET_BYTES / MIB:.1f}",
            peak_bytes <= BUDGET_BYTES,
        ),
    ]


def flatness(name, values):
    quarter = max(len(values) // 4, 1)
    starts = (min(index * quarter, len(values) - 1) for index in (1, 2, 3))
    first, middle, last = (statistics.median(values[start : start + quarter]) for start in starts)
    return (
        f"{name}, by quarter after the warm-up: {first:.4g}, {middle:.4g}, {last:.4g}; "
        f"at most {max(values):.4g}",
        last - first <= FLAT[name](first),
    )


def crash_findings(process, port, grpc_port, seconds):
    tally = uvloop.run(crashes.run(process, port, grpc_port, seconds))
    print_table("With kills", [("requests", tally.request_count), *tally.calls.items()])
    outages = ", ".join(f"{each:.1f}" for each in sorted(tally.outages_s))
    return [
        (f"the core was ready again after {outages} s", bool(outages)),
        (f"{tally.calls['workers killed']} workers were killed", tally.calls["workers killed"] > 0),
        *(
            (
                f"with kills, {len(tally.faults[x])} {text} {tally.faults[x][:3]}",
                not tally.faults[x],
            )
            for x, text in FAULTS.items()
        ),
    ]


def stop(process, log):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_LIMIT_S)
    tracebacks = [line for line in log.read_text().splitlines() if "Traceback" in line]
    return [
        (f"SIGTERM gave exit status {process.returncode}", process.returncode == 0),
        (f"{len(tracebacks)} tracebacks in the log {tracebacks[:1]}", not tracebacks),
    ]


def print_table(heading, counts):
    print(f"| {heading} | Count |\n|---|--:|")
    print(*(f"| {name} | {count:,} |" for name, count in counts), sep="\n", end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="the least time")
    parser.add_argument("--requests", type=int, default=1_000_000, help="the fewest requests")
    parser.add_argument("--limit", type=int, default=1800, help="the most time, in seconds")
    parser.add_argument("--workers", type=int, default=2, help="0: all in one process")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_repository(folder / "models")
        pipeline_callers.write_repository(folder / "models")
        sequence_callers.write_repository(folder / "models")
        with serving(folder, options.workers) as (process, port, grpc_port):
            tally, elapsed_s, samples = uvloop.run(run(folder, process, port, grpc_port, options))
            print_table("Requests", tally.kinds.most_common())
            try:
                metrics, *ledgers = uvloop.run(at_rest(port))
            except OSError as error:
                findings = [(f"the server no longer answers: {error!r}", False)]
            else:
                print_table("Events", events(tally, metrics).items())
                findings = rest_findings(tally, metrics, *ledgers)
                left = _models_processes(_own_processes(process))
                failed_count = tally.calls["requests failed by a kill"]
                text = f"{len(left)} processes are left after unloading all"
                findings.append((f"{text}; the kills failed {failed_count} requests", not left))
                if options.workers:
                    findings += crash_findings(process, port, grpc_port, options.seconds / 5)
            findings += stop(process, folder / "log")

    count, faults = tally.request_count, tally.faults
    require(
        (
            f"{count:,} requests in {elapsed_s:.0f} s, {count / elapsed_s:,.0f} a second",
            count >= options.requests and elapsed_s >= options.seconds,
        ),
        *(
            (f"{len(faults[x])} {text} {faults[x][:3]}", not faults[x])
            for x, text in FAULTS.items()
        ),
        *(flatness(name, values) for name, values in samples.items()),
        *findings,
    )


if __name__ == "__main__":
    main()
