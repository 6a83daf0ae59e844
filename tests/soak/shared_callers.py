"""The soak's callers with tensors in shared memory. Each turn has a region of its own."""

import asyncio
import os
import random
from contextlib import asynccontextmanager

import numpy as np
import orjson
from tritonclient.grpc import service_pb2

from benchmarks.common.raw_http import get, post
from tests.support.shared_memory import SYSTEM, place, shared_input, shared_object, shared_output

MODEL = "negate"  # one of the pipelines'
_COUNTS = [4] * 10 + [20_000]
_GUARD = b"?" * 8  # behind the output


def _question():
    x = np.random.default_rng().integers(1, 1 << 20, random.choice(_COUNTS)).astype(np.float32)
    return x, x.tobytes() + bytes(x.nbytes) + _GUARD


def _judge(tally, kind, path, x):
    tally.count(kind)
    if path.read_bytes() != x.tobytes() + (-x).tobytes() + _GUARD:
        tally.fault("wrong", kind, "the region holds other values than its request's")


def _request(region, x):
    inputs, outputs = [shared_input(region, x.size)], [shared_output(region, x.nbytes, x.nbytes)]
    return post(f"/v2/models/{MODEL}/infer", orjson.dumps({"inputs": inputs, "outputs": outputs}))


@asynccontextmanager
async def _registered(tally, connection, content):
    async def expect(request, status):
        if (response := await connection.send(request)).status != status:
            tally.fault("status", "shared memory", f"{response}, expected {status}")

    with shared_object(content) as path:
        root, body = f"{SYSTEM}/region/{path.name}", {"key": path.name, "byte_size": len(content)}
        await expect(post(f"{root}/register", orjson.dumps(body)), 200)
        yield path
        await expect(post(f"{root}/unregister"), 200)
        await expect(get(f"{root}/status"), 404)


async def over_http(tally, connection):
    kind, (x, content) = "shared memory", _question()
    async with _registered(tally, connection, content) as path:
        if (response := await connection.send(_request(path.name, x))).status != 200:
            tally.fault("status", kind, response)
        _judge(tally, kind, path, x)


async def shrunk(tally, connection):
    """Shrinks its object at about the time that the server uses it."""
    kind, (x, content) = "shared memory, shrunk", _question()
    async with _registered(tally, connection, content) as path:
        reply = connection.send(_request(path.name, x))
        await asyncio.sleep(random.choice([0, random.uniform(0, 0.01)]))
        os.truncate(path, 0)
        response = await reply
        tally.count(kind)
        if b"has been shrunk" in response.body:
            tally.calls["requests failed by a shrunk region"] += 1
        elif response.status != 200:
            tally.fault("status", kind, response)
        if path.stat().st_size:
            tally.fault("wrong", kind, "the object has grown again")


async def over_grpc(tally, stub):
    def parameters(region, offset):
        given = place(region, x.nbytes, offset).items()
        return {k: {"string_param" if v is region else "int64_param": v} for k, v in given}

    x, content = _question()
    with shared_object(content) as path:
        name = path.name
        await stub.SystemSharedMemoryRegister(
            service_pb2.SystemSharedMemoryRegisterRequest(
                name=name, key=name, byte_size=len(content)
            )
        )
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
        await stub.ModelInfer(
            service_pb2.ModelInferRequest(
                model_name=MODEL,
                inputs=[tensor | {"parameters": parameters(name, 0)}],
                outputs=[{"name": "y", "parameters": parameters(name, x.nbytes)}],
            )
        )
        _judge(tally, "shared memory, gRPC", path, x)
        await stub.SystemSharedMemoryUnregister(
            service_pb2.SystemSharedMemoryUnregisterRequest(name=name)
        )
