"""The server against a bare TensorRT loop, on the same plan. It needs a GPU and pycuda.

The loop copies the inputs from pinned memory, enqueues, copies the outputs back and waits. The
server does the same for binary requests over loopback. Runs are interleaved, and answers compared.
"""

import argparse
import http.client
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from servers import running

EXAMPLE = Path(__file__).parents[1] / "engines" / "all-MiniLM-L6-v2"
CONNECTIONS = 8


@contextmanager
def bare_loop(module, plan):
    """Yields a function that runs once, and the inputs and outputs, at profile 0's opt shapes."""
    import pycuda.driver as cuda

    trt = importlib.import_module(module)
    cuda.init()
    device = cuda.Device(0).retain_primary_context()
    device.push()
    try:
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        context, stream = engine.create_execution_context(), cuda.Stream(1)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        outputs = [name for name in names if name not in inputs]
        for name in inputs:
            assert context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[1])
        host, memory = {}, {}
        for name in names:
            dtype = trt.nptype(engine.get_tensor_dtype(name))
            host[name] = cuda.pagelocked_empty(tuple(context.get_tensor_shape(name)), dtype)
            host[name][...] = 1
            memory[name] = cuda.mem_alloc(host[name].nbytes)
            assert context.set_tensor_address(name, int(memory[name]))

        def run():
            for name in inputs:
                cuda.memcpy_htod_async(int(memory[name]), host[name], stream)
            assert context.execute_async_v3(stream.handle)
            for name in outputs:
                cuda.memcpy_dtoh_async(host[name], int(memory[name]), stream)
            stream.synchronize()

        run()
        yield run, *({name: host[name].copy() for name in each} for each in (inputs, outputs))
        for allocation in memory.values():
            allocation.free()
    finally:
        cuda.Context.pop()


def rate(call, seconds):
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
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
    print("inputs:", json.dumps({name: array.shape for name, array in inputs.items()}))
    titles = ("bare loop", "server, 1 connection", f"server, {CONNECTIONS} connections, batching")
    for column, title in enumerate(titles):
        ratios = [each[column] / each[0] for each in rounds]
        print(
            f"{title:<34}{statistics.median(each[column] for each in rounds):>9.0f} /s  "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=EXAMPLE, help="one ONNX model, or its folder")
    parser.add_argument("--backend", default="tensorrt", choices=["tensorrt", "tensorrt-rtx"])
    parser.add_argument("--strategy", default="user_managed")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=5)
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
        compare(arguments, plan)


if __name__ == "__main__":
    main()
