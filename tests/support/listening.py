"""The server's ports on a thread of the test, so that it can look inside and move the clock on."""

import asyncio
import http.client
import json
import logging
import re
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import BufferingHandler
from urllib.parse import urlsplit

import grpc
import httpx
from tritonclient.grpc import service_pb2, service_pb2_grpc
from uvicorn.loops.auto import auto_loop_factory

from tests.support.devices import Host
from tests.support.harness import tensor
from tests.support.remote import as_front_end_sees
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import read_tls
from trtserve.api.intake import Intake
from trtserve.api.listeners import Listeners
from trtserve.api.sockets import Sockets

# Its response is as large as the request asks.
EXPAND = "g (float[1] x, int64[1] n) => (float[M] y) {y = Expand(x, n)}"
ROW = json.dumps({"inputs": [tensor("x", "FP32", [1, 4], [1, 2, 3, 4])]}).encode()
NO_PROXY = [("grpc.enable_http_proxy", 0)]


class Listening:
    """Nothing times out over HTTP until the test calls `sweep`."""

    def __init__(self, core, connect, loop, stack):
        self.core, config = core, core.config
        self.repository, self.intake, self._loop = core.repository, Intake(config), loop
        keys = KeyFile(config.api_keys) if config.api_keys else None
        self.listeners = Listeners(self.call(connect), self.intake, keys, read_tls(config))
        sockets = Sockets(config)
        self.run(self.listeners.open(sockets))
        self.addresses = sockets.addresses
        self.url = self.addresses["url"]
        self.http = stack.enter_context(
            httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        )
        if "grpc" in self.addresses:
            channel = grpc.insecure_channel(self.addresses["grpc"], NO_PROXY)
            self.channel = stack.enter_context(channel)
            self.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def run(self, coroutine, timeout_s=60):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout_s)

    def call(self, function):
        async def on_the_loop():
            return function()

        return self.run(on_the_loop())

    def connection_of(self, wire):
        """The server's end of it, or None."""
        every = (x for server in self.listeners._http for x in server.server_state.connections)
        return self.call(lambda: next((x for x in every if x.client == wire.address), None))

    def sweep(self, wire, later_s, limit_s=60):
        connection = self.connection_of(wire)
        self.call(lambda: connection.sweep(self._loop.time() + later_s, limit_s))


@contextmanager
def listening(source, cache_dir, **settings):
    """On leaving, it checks that no traceback was logged, and that no bytes are still charged."""
    log = BufferingHandler(1 << 30)
    with closing(Host(source, "cpu", cache_dir)) as host, ExitStack() as stack:
        logging.getLogger().addHandler(log)
        stack.callback(logging.getLogger().removeHandler, log)
        host.start(port=0, **settings)
        connect = stack.enter_context(as_front_end_sees(host.core))
        loop = stack.enter_context(closing(auto_loop_factory()()))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        server = Listening(host.core, connect, loop, stack)
        try:
            yield server
        finally:
            server.run(server.listeners.close(5))
    assert [each.getMessage() for each in log.buffer if each.exc_info] == []
    assert (server.intake.reading.held_bytes, server.intake.pending.held_bytes) == (0, 0)


def head(*headers, line=b"POST /v2/models/negate/infer HTTP/1.1"):
    return b"\r\n".join([line, b"host: localhost", *headers, b"", b""])


def post(body=ROW, *headers, model=b"negate"):
    line = b"POST /v2/models/%s/infer HTTP/1.1" % model
    return head(b"content-length: %d" % len(body), *headers, line=line) + body


def expanding(count, *, binary=True):
    inputs = [tensor("x", "FP32", [1], [0.123456]), tensor("n", "INT64", [1], [count])]
    return json.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary}}).encode()


def grpc_request(model, *inputs):
    """Each input is its name, datatype, shape and raw contents."""
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, datatype, shape, content in inputs:
        request.inputs.add(name=name, datatype=datatype, shape=shape)
        request.raw_input_contents.append(content)
    return request


def outcome(call, *arguments, **options):
    """The name of a gRPC call's status, and its details."""
    try:
        response = call(*arguments, timeout=60, **options)
        if hasattr(response, "__next__"):
            list(response)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


class Wire:
    """A connection that sends exactly the bytes that it is given."""

    def __init__(self, server, context=None):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context:
            self.socket = context.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.address, self.send = self.socket.getsockname(), self.socket.sendall
        self.file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.file.close()
        self.socket.close()

    def head(self):
        return int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def response(self):
        """Its status, headers and body."""
        status, headers = self.head()
        return status, headers, self.file.read(int(headers.get("content-length", 0)))

    def status(self):
        return self.response()[0]

    def refusal(self):
        status, _, body = self.response()
        return status, json.loads(body)["error"]

    def has_ended(self):
        return self.file.read(1) == b""


def routes(server):
    """Each that the app has, listed or not, and some that it hasn't."""
    app = next(iter(server.listeners._http)).config.app._other_routes
    found = [(method, each.path) for each in app.routes for method in each.methods]
    found += [("POST", f"/v2/models/m{version}/infer") for version in ("", "/versions/1")]
    found += [("GET", "/v2/models/m/infer"), ("GET", "/nowhere")]
    return [(x, re.sub(r"{\w+}", "m", path.replace("{version}", "1"))) for x, path in found]
