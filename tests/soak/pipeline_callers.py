"""The soak's pipelines, their callers, and the one who kills their processes."""

import os
import random
import signal
import time
from contextlib import suppress

import numpy as np
import orjson

from benchmarks.common.raw_http import get, post
from tests.support.harness import write_model
from tests.support.python_models import COUNT, each_request, write_chain, write_python

# A step is counted for its model too, so the callers can't tell what these models' counts must be.
NAMES = ("shift", "negate", "caller", "count", "piped", "streamed", "heavy")
KILLED = "its process was ended by a signal (Killed)"
_NOTICED_S = 1  # within which a process's end has failed the requests that it was given
_last_kill_s = 0.0


def write_repository(repository):
    write_python(repository, "shift", each_request("return answer(x + 1)"), instances=2)
    write_model(repository, "negate", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    # It passes an error on without raising it, since any traceback in the log fails the soak.
    write_python(repository, "caller", each_request("return to('piped', x).exec()"))
    write_python(repository, "count", COUNT, decoupled=True)
    write_python(repository, "heavy", each_request("return answer(2 * x)"), memory="2MiB")
    write_chain(repository, "piped", "shift", "negate", "shift")
    write_chain(repository, "streamed", "count", "shift")


def has_killed_since(sent_s):
    return _last_kill_s > sent_s - _NOTICED_S


def _judge(tally, kind, sent_s, failure, is_right):
    tally.count(kind)
    if failure is None and not is_right:
        tally.fault("wrong", kind, "other values than its request's")
    elif failure and KILLED in failure and has_killed_since(sent_s):
        tally.calls["requests failed by a kill"] += 1
    elif failure:
        tally.fault("status", kind, failure)


async def _ask(tally, connection, model, count, expected):
    x, sent_s = np.random.default_rng().integers(0, 1 << 20, count), time.monotonic()
    tensor = {"name": "x", "datatype": "FP32", "shape": [count], "data": x.tolist()}
    request = post(f"/v2/models/{model}/infer", orjson.dumps({"inputs": [tensor]}))
    document = orjson.loads((await connection.send(request)).body)
    is_right = "outputs" in document and document["outputs"][0]["data"] == expected(x).tolist()
    _judge(tally, f"pipeline: {model}", sent_s, document.get("error"), is_right)


async def ensemble(tally, connection):
    await _ask(tally, connection, "piped", random.choice([4] * 30 + [20_000]), np.negative)


async def call(tally, connection):
    await _ask(tally, connection, "caller", 4, np.negative)


async def evicted(tally, connection):
    await _ask(tally, connection, "heavy", 4, lambda x: 2 * x)


async def decoupled(tally, connection):
    """`generate` takes the one response of a decoupled step, and of the step that follows it."""
    sent_s, size = time.monotonic(), random.randint(2, 50)
    request = post("/v2/models/streamed/generate", orjson.dumps({"x": [1, size]}))
    document = orjson.loads((await connection.send(request)).body)
    _judge(
        tally, "pipeline: streamed", sent_s, document.get("error"), document.get("y") == [1] * size
    )


async def kill(tally, connection):
    """Kills a process of the soak's own server, which names them in its report."""
    global _last_kill_s
    models = orjson.loads((await connection.send(get("/v2/memory"))).body)["models"]
    if processes := [each for model in models for each in model.get("processes", ())]:
        _last_kill_s = time.monotonic()
        with suppress(ProcessLookupError):
            os.kill(random.choice(processes)["pid"], signal.SIGKILL)
            tally.calls["kills"] += 1
