"""Callers that wait, over HTTP and gRPC, and a stream that is held until a test lets it go."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.harness import Server, tensor
from tests.support.remote import as_front_end_sees
from tests.support.triton_tools import until
from trtserve.api.front_end import FrontEnd
from trtserve.api.sockets import Sockets
from trtserve.backends.onnxruntime.engine import OnnxRuntimeEngine
from trtserve.core.event_loop import run_loop

VECTOR = "g (float[N] x) => (float[N] y) {y = Neg(x)}"
ALONE = {"batching": {"enabled": False}}
SLOW = 777
ON_BOTH = ["http", "grpc"]


class Runs:
    """Notes each request's first value as it runs. A run that has SLOW waits to be released."""

    def __init__(self, monkeypatch):
        self.seen, self._released = [], threading.Event()
        real_run = OnnxRuntimeEngine.run

        def run(engine, shapes, parts, *rest):
            values = [part.flat[0] for part in parts["x"]]
            self.seen += values
            assert SLOW not in values or self._released.wait(60)
            return real_run(engine, shapes, parts, *rest)

        monkeypatch.setattr(OnnxRuntimeEngine, "run", run)

    def wait_for_slow(self, count=1):
        until(lambda: self.seen.count(SLOW) == count)

    def release(self):
        self._released.set()


def message(model, value, count=1, **parameters):
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "x", "datatype": "FP32", "shape": [count]}],
        raw_input_contents=[np.full(count, value, np.float32).tobytes()],
        parameters={key: {"int64_param": each} for key, each in parameters.items()},
    )


class Callers:
    """Each call gives a future: of its answer's first value, or of the text of a 503."""

    def __init__(self, server, channel, threads):
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._server, self._threads = server, threads

    def call(self, transport, *arguments, **parameters):
        function = {"http": self._http, "grpc": self._grpc}[transport]
        return self._threads.submit(function, *arguments, **parameters)

    def queue(self, transport, model, *arguments, **parameters):
        """Returns once it is in the model's queue."""
        depth = self.depth(model)
        call = self.call(transport, model, *arguments, **parameters)
        until(lambda: call.done() or self.depth(model) > depth)
        assert not call.done(), call.result()
        return call

    def depth(self, model):
        samples = (each for each in self._server.samples() if each.name == "trtserve_queue_depth")
        return sum(each.value for each in samples if each.labels["model"] == model)

    @contextmanager
    def stream(self, *messages):
        """It stays open after these."""
        is_over = threading.Event()

        def send():
            yield from messages
            is_over.wait(60)

        try:
            yield self.stub.ModelStreamInfer(send(), timeout=60)
        finally:
            is_over.set()

    def _http(self, model, value, count=1, **parameters):
        x = tensor("x", "FP32", [count], [value] * count)
        response = self._server.post(model, x, parameters=parameters)
        if response.is_success:
            return response.json()["outputs"][0]["data"][0]
        assert (response.status_code, response.headers.get("retry-after")) == (503, "1")
        return response.json()["error"]

    def _grpc(self, *arguments, **parameters):
        call = self.stub.ModelInfer.future(message(*arguments, **parameters), timeout=60)
        if call.code() is grpc.StatusCode.OK:
            return np.frombuffer(call.result().raw_output_contents[0], np.float32)[0]
        assert call.code() is grpc.StatusCode.UNAVAILABLE, call.details()
        return call.details()


@contextmanager
def calling(server):
    options = [("grpc.enable_http_proxy", 0)]
    with (
        ThreadPoolExecutor(16) as threads,
        grpc.insecure_channel(server.addresses["grpc"], options) as channel,
    ):
        yield Callers(server, channel, threads)


class _ServerInProcess(Server):
    def __init__(self, front_end, addresses):
        self.front_end, self.addresses, self.url = front_end, addresses, addresses["url"]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)


@contextmanager
def listening(host, **settings):
    """The host's models on real ports, from a thread of this process."""
    host.start(port=0, grpc_port=0, **settings)
    opened = Future()

    async def serve(connect):
        front_end = FrontEnd(connect(), None, None)
        await front_end.serve(
            Sockets(host.core.config), lambda x: opened.set_result((front_end, x))
        )

    with as_front_end_sees(host.core) as connect, ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_loop, host.core, serve(connect))
        front_end, addresses = opened.result(60)
        try:
            server = _ServerInProcess(front_end, addresses)
            with server.http:
                yield server
        finally:
            front_end.stop()
            running.result(60)
