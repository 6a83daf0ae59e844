"""The ports: HTTP and metrics on uvicorn, and gRPC, all on one event loop."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from trtserve.api.auth.access import Gate
from trtserve.api.auth.hosts import HostCheck, is_loopback
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import Tls
from trtserve.api.grpc.stopping import GrpcPort
from trtserve.api.http.app import create_app, create_metrics_app
from trtserve.api.http.connection import (
    KEEP_ALIVE_S,
    STOPPING_STALL_S,
    Connection,
    SpellingConnection,
)
from trtserve.api.intake import Intake
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import TrtserveError

logger = logging.getLogger(__name__)

_CLOSING_SWEEP_S = 0.1


class _HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, context: ssl.SSLContext | None, http: type[Connection]
    ) -> None:
        config = uvicorn.Config(
            app,
            http=http,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        config.load()
        config.ssl = context
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to whoever runs the servers, since there may be two."""
        yield


class Listeners:
    """Opens, watches and closes the ports. Only the event loop calls it."""

    def __init__(self, core: Core, intake: Intake, keys: KeyFile | None, tls: Tls | None) -> None:
        self.addresses: dict[str, str] = {}  # those that are open, of url, grpc and metrics_url
        self._core = core
        self._intake = intake
        self._keys = keys
        self._tls = tls
        self._http: dict[_HttpServer, asyncio.Task[None]] = {}
        self._client: CoreClient | None = None
        self._grpc: GrpcPort | None = None
        self._stopping_s: float | None = None  # when a sweep first saw the server stopping

    async def open(self) -> None:
        """Opens all the ports, or none."""
        core, config = self._core, self._core.config
        servers: dict[_HttpServer, socket.socket] = {}
        with ExitStack() as undo:
            client = self._client = undo.enter_context(
                closing(CoreClient(core, self._intake.pending))
            )
            if config.allow_http:
                listener = _listen(config.host, config.port, "HTTP", config.reuse_port)
                undo.enter_context(listener)
                context = self._tls.context if self._tls and not config.tls_grpc_only else None
                app = create_app(client, self._intake, self._gate(listener))
                http = SpellingConnection if self._intake.http_forwarding else Connection
                servers[_HttpServer(app, context, http)] = listener
                self.addresses["url"] = f"http{'s' * bool(context)}://{_address_of(listener)}"
            if config.metrics_port is not None:
                host = config.metrics_host or config.host
                listener = undo.enter_context(_listen(host, config.metrics_port, "metrics"))
                # This port takes no key, even where the others do.
                address = listener.getsockname()[0]
                hosts = HostCheck(config.allowed_hosts, address, host, has_keys=False)
                app = create_metrics_app(core, self._intake, hosts)
                servers[_HttpServer(app, None, Connection)] = listener
                self.addresses["metrics_url"] = f"http://{_address_of(listener)}"
            if config.grpc_port is not None:
                await self._open_grpc(client, config.grpc_host or config.host, config.grpc_port)
            undo.pop_all()
        self._http = {each: asyncio.create_task(each.serve([servers[each]])) for each in servers}

    def sweep(self) -> None:
        """Ends the connections that have stalled. Raises if a listener has failed."""
        now_s, limit_s = (
            asyncio.get_running_loop().time(),
            self._core.config.read_timeout_ns / 1e9,
        )
        if self._intake.refusal and self._stopping_s is None:
            self._stopping_s = now_s
        is_hurried = self._stopping_s is not None and now_s - self._stopping_s > STOPPING_STALL_S
        for server, task in self._http.items():
            if task.done():
                task.result()
            for connection in list(server.server_state.connections):
                assert isinstance(connection, Connection)
                connection.sweep(now_s, limit_s, is_hurried=is_hurried)

    async def close(self, grace_s: float) -> None:
        """Closes the ports. Responses that are being sent get that long."""
        for server in self._http:
            server.should_exit = True
        ending = [
            *self._http.values(),
            *([asyncio.create_task(self._grpc.stop(grace_s))] if self._grpc else []),
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while (await asyncio.wait(ending, timeout=_CLOSING_SWEEP_S))[1]:
                    self.sweep()
        for server in self._http:
            server.force_exit = True
            for connection in list(server.server_state.connections):
                connection.transport.abort()
        await asyncio.gather(*ending)
        if client := self._client:
            self._client = None
            client.close()

    def _gate(self, listener: socket.socket) -> Gate:
        config, address = self._core.config, listener.getsockname()[0]
        is_local = is_loopback(address)
        if config.allow_remote_admin and config.allow_load_calls and not (is_local or self._keys):
            logger.warning(
                "anyone who can reach %s can load and unload models. See --api-keys",
                _address_of(listener),
            )
        if config.allow_client_shm and not (is_local or self._keys):
            logger.warning(
                "anyone who can reach %s can read and write shared memory. See --api-keys"
                if config.allow_remote_admin
                else "%s refuses shared memory: it needs --api-keys, or --allow-remote-admin",
                _address_of(listener),
            )
        hosts = HostCheck(config.allowed_hosts, address, config.host, has_keys=bool(self._keys))
        return Gate(self._keys, hosts, trusts_callers=is_local or config.allow_remote_admin)

    async def _open_grpc(self, client: CoreClient, host: str, port: int) -> None:
        from trtserve.api.grpc.server import create_server

        # gRPC doesn't say why it can't listen, and would listen on every address of a name.
        with _listen(host, port, "gRPC", self._core.config.grpc.reuse_port) as probe:
            address, gate = _address_of(probe).rpartition(":")[0], self._gate(probe)
        try:
            self._grpc = create_server(client, self._intake, gate, f"{address}:{port}", self._tls)
        except RuntimeError:
            raise TrtserveError(f"can't listen for gRPC on {host} port {port}") from None
        await self._grpc.server.start()
        self.addresses["grpc"] = f"{address}:{self._grpc.number}"


def _listen(host: str, port: int, purpose: str, is_shared: bool = False) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, reuse_port=is_shared)
    except (OSError, ValueError) as error:
        flag = "--port" if purpose == "HTTP" else f"--{purpose.lower()}-port"
        raise TrtserveError(
            f"can't listen on {host} port {port}: {error}. Choose another address for {purpose}, "
            f"or another port, with {flag}"
        ) from None
    # Connections inherit it. uvloop would set it anyway, but asyncio's own loop wouldn't.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
