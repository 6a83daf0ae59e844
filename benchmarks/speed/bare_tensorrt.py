"""The server against a bare TensorRT loop, on the same plan. It needs a GPU.

The loop copies the inputs from pinned memory, enqueues, copies the outputs back and waits. The
server does the same for binary requests over loopback. Runs are interleaved, and answers compared.
If trtexec is on PATH, it runs the plan too: as the loop does, and at its fastest.
"""

import argparse
import ctypes
import http.client
import importlib
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from benchmarks.common.servers import running

EXAMPLE = Path(__file__).parents[2] / "engines" / "all-MiniLM-L6-v2"
CONNECTIONS = 8


def call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@contextmanager
def bare_loop(module, plan):
    """Yields a function that runs once, and the inputs and outputs, at profile 0's opt shapes."""
    from cuda.bindings import driver as cuda

    trt = importlib.import_module(module)
    with ExitStack() as held:
        call(cuda.cuInit, 0)
        device = call(cuda.cuDeviceGet, 0)
        call(cuda.cuCtxPushCurrent, call(cuda.cuDevicePrimaryCtxRetain, device))
        held.callback(cuda.cuCtxPopCurrent)
        stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        held.callback(cuda.cuStreamDestroy, stream)
        done = call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        held.callback(cuda.cuEventDestroy, done)
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        context = engine.create_execution_context()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        outputs = [name for name in names if name not in inputs]
        for name in inputs:
            assert context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[1])
        host, memory = {}, {}
        for name in names:
            shape = tuple(context.get_tensor_shape(name))
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            size_bytes = math.prod(shape) * dtype.itemsize
            held.callback(cuda.cuMemFreeHost, pinned := call(cuda.cuMemHostAlloc, size_bytes, 0))
            host[name] = np.ndarray(shape, dtype, (ctypes.c_char * size_bytes).from_address(pinned))
            host[name][...] = 1
            memory[name] = int(call(cuda.cuMemAlloc, size_bytes))
            held.callback(cuda.cuMemFree, memory[name])
            assert context.set_tensor_address(name, memory[name])

        def run():
            for name in inputs:
                call(cuda.cuMemcpyHtoDAsync, memory[name], host[name], host[name].nbytes, stream)
            assert context.execute_async_v3(int(stream)), "the bare loop's enqueue failed"
            for name in outputs:
                call(cuda.cuMemcpyDtoHAsync, host[name], memory[name], host[name].nbytes, stream)
            call(cuda.cuEventRecord, done, stream)
            call(cuda.cuEventSynchronize, done)

        run()
        yield run, *({name: host[name].copy() for name in each} for each in (inputs, outputs))


def trtexec_rates(plan, shapes, seconds):
    """By title, and why there are none if so."""
    if not shutil.which("trtexec"):
        return {}, "it is not on PATH"

    def ask(*flags):
        done = subprocess.run(["trtexec", *flags], capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    # From version 11 it leaves the copies out, spins and replays a graph, unless told otherwise.
    if "--includeDataTransfers" in ask("--help"):
        plain, fastest = ["--includeDataTransfers", "--noSpinWait", "--noCudaGraph"], []
    else:
        plain, fastest = [], ["--noDataTransfers", "--useSpinWait", "--useCudaGraph"]
    listed = ",".join(f"'{name}':{'x'.join(map(str, shape))}" for name, shape in shapes.items())
    common = [f"--loadEngine={plan}", f"--shapes={listed}", f"--duration={seconds}"]
    rates = {}
    for title, flags in {
        "trtexec, as the loop": [*plain, "--exposeDMA"],  # no run overlaps the next one's copies
        "trtexec, a graph and no copies": fastest,
    }.items():
        printed = ask(*common, *flags)
        if not (found := re.search(r"Throughput: (\S+) qps", printed)):
            errors = [line for line in printed.splitlines() if "[E]" in line]
            return {}, f"it failed: {errors[0] if errors else printed[-300:]}"
        rates[title] = float(found[1])
    return rates, None


def rate(step, seconds):
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        count += 1
    return count / elapsed


def request_rate(address, body, header_bytes, seconds):
    connection = http.client.HTTPConnection(address, timeout=60)

    def send():
        headers = {"Inference-Header-Content-Length": header_bytes}
        connection.request("POST", "/v2/models/m/infer", body, headers)
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200, content

    return rate(send, seconds)


def compare(arguments, plan):
    flags = ["--device", "cuda:0", "--backend", arguments.backend, "--strategy", arguments.strategy]
    with (
        running("trtserve", "serve", f"m={plan}", *flags) as (url, _),
        bare_loop(arguments.backend.replace("-", "_"), plan) as (run, inputs, expected),
        triton.InferenceServerClient(address := url.removeprefix("http://")) as client,
        ProcessPoolExecutor(CONNECTIONS, get_context("spawn")) as clients,
    ):
        tensors = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in inputs.items()
        ]
        result = client.infer("m", tensors)
        for name, array in expected.items():
            np.testing.assert_allclose(result.as_numpy(name), array, rtol=1e-2, atol=1e-2)
        request = (address, *client.generate_request_body(tensors), arguments.seconds)

        def served(connections):
            runs = [clients.submit(request_rate, *request) for _ in range(connections)]
            return sum(each.result() for each in runs)

        served(CONNECTIONS)  # to warm up
        rounds = [
            (rate(run, arguments.seconds), served(1), served(CONNECTIONS))
            for _ in range(arguments.rounds)
        ]
    shapes = {name: array.shape for name, array in inputs.items()}
    titles = ("bare loop", "server, 1 connection", f"server, {CONNECTIONS} connections, batching")
    rates = {
        title: summarize([each[column] for each in rounds], [each[0] for each in rounds])
        for column, title in enumerate(titles)
    }
    others, reason = {}, "it can't load a plan of TensorRT-RTX"
    if arguments.backend == "tensorrt":
        others, reason = trtexec_rates(plan, shapes, arguments.seconds)
    rates |= {title: summarize([x], [rates["bare loop"]["per_s"]]) for title, x in others.items()}
    return {"inputs": shapes, "rates": rates, "without_trtexec": reason}


def summarize(rates, bare_rates):
    ratios = [each / bare for each, bare in zip(rates, bare_rates, strict=True)]
    return {
        "per_s": statistics.median(rates),
        "ratio": statistics.median(ratios),
        "least_ratio": min(ratios),
        "most_ratio": max(ratios),
    }


def show(result):
    print("inputs:", json.dumps(result["inputs"]))
    row = "{:<34}{per_s:>9.0f} /s  {ratio:.2f}x ({least_ratio:.2f} to {most_ratio:.2f})"
    for title, figures in result["rates"].items():
        print(row.format(title, **figures))
    if result["without_trtexec"]:
        print("trtexec wasn't compared:", result["without_trtexec"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=EXAMPLE, help="one ONNX model, or its folder")
    parser.add_argument("--backend", default="tensorrt", choices=["tensorrt", "tensorrt-rtx"])
    parser.add_argument("--strategy", default="user_managed")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        command = [
            sys.executable,
            "-m",
            "trtserve",
            "build",
            arguments.source,
            "--device",
            "cuda:0",
        ]
        command += ["--backend", arguments.backend, "--cache-dir", cache]
        if status := subprocess.run(command).returncode:
            sys.exit(status)
        (plan,) = Path(cache).rglob("model.plan")
        result = compare(arguments, plan)
    show(result)
    if arguments.json:
        arguments.json.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
