"""Figures that the server's policies rest on: what the driver costs, and the host's limit."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from gpu_kit import device
from gpu_kit.parts import CUDA_LAYERS, is_rehearsal
from gpu_kit.parts.serving import control, phase_s, serving
from gpu_kit.stand_in.plan import MIB, Plan
from gpu_kit.traffic import PROCESS_COUNT, send_each, send_for
from trtserve.backends.tensorrt.cuda import Cuda
from trtserve.backends.tensorrt.driver import Graph, find_gpu

_SAMPLE_COUNT = 32
_BUSY_MS = 200
_RESTART_LIMIT_S = 30
_CAPTURE_COUNT = 300


@contextmanager
def _repeating(step, within=nullcontext):
    """Another thread takes that step again and again meanwhile. Yields the times of their ends."""
    stop, ends = threading.Event(), []

    def repeat():
        with within():
            while not (stop.is_set() and ends):
                step()
                ends.append(time.perf_counter())

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield ends
        finally:
            stop.set()
        repeating.result()


def _bytes_each(make):
    """What one takes of the GPU's free memory, on average. `make` registers its undoing."""
    with ExitStack() as made:
        before = device.free_bytes()
        for _ in range(_SAMPLE_COUNT):
            make(made)
        return (before - device.free_bytes()) // _SAMPLE_COUNT


def _rest(kernels, stream):
    """Three launches, as one of the stand-in's runs has."""
    for _ in range(3):
        kernels.launch("rest", stream, 1, 1000)
    return True


def _measure_memory(findings, kernels, stream):
    def block(size_bytes, made):
        made.callback(device.free, device.allocate(size_bytes))

    def graph(made):
        captured = Graph.capture(stream, partial(_rest, kernels, stream))
        made.enter_context(closing(captured)).launch(stream)
        device.wait(stream)

    sizes = (4096, MIB // 2 + 1, MIB + 1, 2 * MIB, 2 * MIB + 1, 5 * MIB)
    findings.measure(
        "rounding",
        "bytes of the GPU that an allocation takes, by its size",
        **{str(size_bytes): _bytes_each(partial(block, size_bytes)) for size_bytes in sizes},
    )
    findings.measure(
        "memory outside any allocator",
        "for each, where the kernels and the graph are small",
        stream_bytes=_bytes_each(lambda made: made.enter_context(device.open_stream())),
        kernels_bytes=_bytes_each(lambda made: made.enter_context(closing(device.Kernels()))),
        graph_bytes=_bytes_each(graph),
    )


def _measure_free(findings, layer, kernels, stream):
    with closing(Cuda(find_gpu(0), layer=layer)) as cuda:
        figures = {}
        for state, busy_ms in (("idle", 0), ("busy", _BUSY_MS)):
            address = cuda.allocate(64 * MIB)
            with _repeating(partial(time.sleep, 0.001)) as ticks:
                time.sleep(0.01)
                kernels.launch("rest", stream, 1, busy_ms * 1_000_000)
                started = time.perf_counter()
                cuda.free(address)
                figures[f"{state}_free_ms"] = round((time.perf_counter() - started) * 1000, 2)
                time.sleep(0.01)
            pause_s = max(map(float.__sub__, ticks[1:], ticks), default=0)
            figures[f"{state}_pause_of_others_ms"] = round(pause_s * 1000, 2)
            device.wait(stream)
    detail = f"busy: a stream has {_BUSY_MS} ms of work. The other thread ticks each millisecond"
    findings.measure(f"a free through {layer}", detail, **figures)


def _measure_captures(findings, kernels, stream):
    """The other thread calls the driver itself, and so passes the server's capture gate by."""

    def open_and_close_stream():
        with device.open_stream():
            pass

    def enqueue():
        try:
            return _rest(kernels, stream)
        except device.CudaError:
            return False

    failures = {}
    for name, step in {
        "alone": partial(time.sleep, 0.001),
        "beside_frees": lambda: device.free(device.allocate(4 * MIB)),
        "beside_kernel_loads": lambda: device.Kernels().close(),
        "beside_new_streams": open_and_close_stream,
    }.items():
        has_failed, end = [], time.monotonic() + phase_s(findings, 4)
        with _repeating(step, device.current):
            while len(has_failed) < _CAPTURE_COUNT and time.monotonic() < end:
                if graph := Graph.capture(stream, enqueue):
                    graph.close()
                has_failed.append(graph is None)
        failures[name] = f"{sum(has_failed)} of {len(has_failed)}"
    findings.measure("captures that fail", "by what another thread does meanwhile", **failures)


def driver_costs(findings):
    with device.current(), device.open_stream() as stream, closing(device.Kernels()) as kernels:
        _rest(kernels, stream)  # the driver loads a kernel at its first launch
        device.wait(stream)
        with findings.attempt("memory"):
            _measure_memory(findings, kernels, stream)
        for layer in CUDA_LAYERS:
            with findings.attempt(f"a free through {layer}"):
                _measure_free(findings, layer, kernels, stream)
        _measure_captures(findings, kernels, stream)


def _measure_limit(findings, server, model, seconds, name="", client_count=PROCESS_COUNT):
    command = [sys.executable, "-m", "trtserve", "bench", model, "--url", server.url, "--json"]
    command += ["--shape", "x=1x16", "--connections", "16", "--warm-up", "300ms"]
    command += ["--duration", f"{seconds * 1000:.0f}ms"]
    processes, core = server.processes, [server.core]
    cpu_s, core_s = _cpu_s(processes), _cpu_s(core)
    with ThreadPoolExecutor(client_count) as clients:
        printed = list(clients.map(subprocess.check_output, [command] * client_count))
    runs = [json.loads(each)["runs"][0] for each in printed]
    findings.measure(
        name or f"the host's limit, {model}",
        "tiny runs, whose launches are Python too and so cost more than a library's",
        requests_per_s=round(sum(run["requests_per_s"] for run in runs)),
        failed=sum(sum(run["failures"].values()) for run in runs),
        server_cores=round((_cpu_s(processes) - cpu_s) / (seconds + 0.3), 2),
        core_process_cores=round((_cpu_s(core) - core_s) / (seconds + 0.3), 2),
        busiest_client_share=max(run["client_cpu_share"] for run in runs),
        client_count=client_count,
    )


def _cpu_s(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def worker_curve(findings):
    """The rate by the count of workers, and that a core which is killed gets its GPU back."""
    (plan := Plan(0, width=4, rest_us=0)).write(Path("models"), "batched")
    counts = (0, 2) if is_rehearsal() else (0, 1, 2, 4, 8, 12)
    seconds, most_clients = (
        phase_s(findings, len(counts)),
        max(len(os.sched_getaffinity(0)) // 3, 1),
    )
    for count in counts:
        with serving("--workers", count) as server:
            clients = min(max(count, 2), most_clients)
            _measure_limit(findings, server, "batched", seconds, f"{count} workers", clients)
            if count == counts[-1]:
                _check_restart(findings, server, {"batched": plan})


def _check_restart(findings, server, plans):
    server.core.kill()
    started_s = time.monotonic()
    while not (tally := send_each(server.url, plans, (1, 16))).is_all_right:
        if tally.outcomes.keys() != {"503"} or time.monotonic() > started_s + _RESTART_LIMIT_S:
            break
        time.sleep(0.05)
    seconds = round(time.monotonic() - started_s, 2)
    findings.check("a core that is killed", tally.is_all_right, str(tally), seconds=seconds)


def server_costs(findings):
    tiny, hot, folder = Plan(0, width=4, rest_us=0), Plan(1, rest_us=2000), Path("models")
    tiny.write(folder, "batched")
    tiny.write(folder, "unbatched", batching={"enabled": False})
    hot.write(folder, "hot")
    Plan(2, weights_bytes=128 * MIB).write(folder, "cold", strategy="static")
    seconds = phase_s(findings, 5)

    with serving() as server:
        for model in ("batched", "unbatched"):
            _measure_limit(findings, server, model, seconds)

        def reload():
            control(server, "unload", "cold")
            control(server, "load", "cold")

        traffic = partial(send_for, seconds, server.url, {"hot": hot}, [(2, 16)], 4)
        alone = traffic()
        with _repeating(reload) as reloads:
            beside = traffic()
    findings.check("answers", (alone + beside).is_all_right, str(alone + beside))
    findings.measure("traffic alone", "runs of 2 ms, from 4 connections", **alone.figures)
    detail = "the same, while another model is unloaded and loaded"
    findings.measure("traffic beside loads", detail, reloads=len(reloads), **beside.figures)
