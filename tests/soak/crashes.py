"""The end of a soak with workers: its workers and its core are killed under traffic.

Counts start again with each core, so this follows the checks of those. A request may lose its
connection only to a worker's death, and get a 503 only for the core's. None may hang or be wrong.
"""

import asyncio
import random
import time

import grpc
import psutil
from tritonclient.grpc import service_pb2_grpc

from benchmarks.common.raw_http import connect, get
from tests.soak import grpc_callers, http_callers
from tests.soak.models import MODELS
from tests.soak.tally import ANSWER_LIMIT_S, Tally

_PAUSE_S = 1.5, 3.0  # after a worker's death, and after the core is ready again
_NOTICED_S = 1
_HTTP_TURNS = http_callers.plain, http_callers.binary, http_callers.large, http_callers.rare
_OF_THE_CORE = "is being restarted", "is being loaded again"
CUT, REFUSED = "requests cut off by a worker's death", "requests refused while the core was down"


class _Tally(Tally):
    worker_killed_s = 0.0
    core_back_s = 0.0  # infinite while it is down

    def refused(self, kind, question, status, message):
        is_of_core = any(each in message for each in _OF_THE_CORE)
        if is_of_core and time.monotonic() < self.core_back_s + _NOTICED_S:
            self.count(kind)
            self.calls[REFUSED] += 1
            if status != 503 and "stream" not in kind:  # which has no statuses
                self.fault("status", kind, f"{status} {message}")
        elif kind == "gRPC" and status == 503 and not is_of_core:
            self.cut_off(kind, message)
        else:
            super().refused(kind, question, status, message)

    def cut_off(self, kind, cause):
        self.calls[CUT] += 1
        if time.monotonic() > self.worker_killed_s + _NOTICED_S:
            self.fault("lost", kind, cause)


async def _over_http(tally, port):
    while not tally.is_over:
        with await connect(port, tally.stray) as connection:  # which is never refused
            try:
                while not tally.is_over:
                    async with asyncio.timeout(ANSWER_LIMIT_S):
                        await random.choices(_HTTP_TURNS, [60, 30, 1, 1])[0](tally, connection)
                    if tally.core_back_s > time.monotonic():
                        await asyncio.sleep(0.01)
            except TimeoutError:
                tally.fault("lost", "HTTP", "it hung")
            except OSError as error:
                tally.cut_off("HTTP", repr(error))


async def _over_grpc(tally, stub):
    while not tally.is_over:
        try:
            await asyncio.wait_for(grpc_callers.unary(tally, stub), ANSWER_LIMIT_S)
        except TimeoutError:
            tally.fault("lost", "gRPC", "it hung")
        await asyncio.sleep(0.005)


async def _kill(tally, server, port, seconds):
    while time.monotonic() < tally.started_s + seconds and not tally.faults:
        await asyncio.sleep(random.uniform(*_PAUSE_S))
        victim = random.choice(server.children())
        if victim.name() != "trtserve-core":
            tally.worker_killed_s = time.monotonic()
            victim.kill()
            tally.calls["workers killed"] += 1
            continue
        tally.core_back_s, killed_s = float("inf"), time.monotonic()
        victim.kill()
        tally.calls["cores killed"] += 1
        with await connect(port) as connection:
            async with asyncio.timeout(ANSWER_LIMIT_S):
                await asyncio.sleep(0.05)
                while (await connection.send(get("/v2/health/ready"))).status != 200:
                    await asyncio.sleep(0.05)
        tally.core_back_s = time.monotonic()
        tally.outages_s.append(tally.core_back_s - killed_s)
    tally.is_over = True


async def run(process, port, grpc_port, seconds):
    tally, options = _Tally(), [("grpc.enable_http_proxy", 0)]
    tally.outages_s = []
    with await connect(port) as connection:
        for model in MODELS:
            await connection.send(http_callers.control(model, "load"))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        await asyncio.gather(
            _kill(tally, psutil.Process(process.pid), port, seconds),
            *(_over_http(tally, port) for _ in range(16)),
            *(_over_grpc(tally, stub) for _ in range(2)),
        )
    return tally
