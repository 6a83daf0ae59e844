"""The ports: HTTP and metrics on uvicorn, and gRPC, all on one event loop."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from trtserve.api.accepting import Acceptor
from trtserve.api.auth.access import Gate
from trtserve.api.auth.hosts import HostCheck, is_loopback
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import Tls
from trtserve.api.http.app import create_app, create_metrics_app
from trtserve.api.http.connection import (
    KEEP_ALIVE_S,
    STOPPING_STALL_S,
    Connection,
    SpellingConnection,
)
from trtserve.api.intake import Intake
from trtserve.api.sockets import Sockets
from trtserve.core.client import CoreClient
from trtserve.core.core import Core

if TYPE_CHECKING:
    from trtserve.api.grpc.port import GrpcPort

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
    """Serves, watches and closes the ports. Only the event loop calls it."""

    def __init__(self, core: Core, intake: Intake, keys: KeyFile | None, tls: Tls | None) -> None:
        self._core = core
        self._intake = intake
        self._keys = keys
        self._tls = tls
        self._http: dict[_HttpServer, asyncio.Task[None]] = {}
        self._client: CoreClient | None = None
        self._acceptor: Acceptor | None = None  # a worker's, for the HTTP port
        self._grpc: GrpcPort | None = None
        self._stopping_s: float | None = None  # when a sweep first saw the server stopping

    async def open(self, sockets: Sockets) -> None:
        """Serves on those sockets, and closes them when it is closed."""
        core, config, intake, tls = self._core, self._core.config, self._intake, self._tls
        servers: dict[_HttpServer, list[socket.socket]] = {}
        client = self._client = CoreClient(core, intake.pending)
        if listener := sockets.http:
            context = tls.http if tls and not config.tls_grpc_only else None
            app = create_app(client, intake, self._gate(listener))
            http = SpellingConnection if intake.http_forwarding else Connection
            servers[server := _HttpServer(app, context, http)] = [listener]
            if counts := intake.connections.get("http"):
                state, servers[server] = server.server_state, []
                connect = partial(http, server.config, state, {})
                self._acceptor = Acceptor(listener, connect, state.connections, counts, ssl=context)
        if listener := sockets.metrics:
            # This port takes no key, even where the others do.
            address, host = listener.getsockname()[0], config.metrics_host or config.host
            hosts = HostCheck(config.allowed_hosts, address, host, has_keys=False)
            app = create_metrics_app(core, intake, hosts)
            servers[_HttpServer(app, None, Connection)] = [listener]
        if listener := sockets.grpc:
            from trtserve.api.grpc.port import GrpcPort
            from trtserve.api.grpc.service import Service

            self._grpc = GrpcPort(Service(client, intake, self._gate(listener)), intake, config)
            await self._grpc.open(listener, tls.grpc if tls else None)
        self._http = {each: asyncio.create_task(each.serve(servers[each])) for each in servers}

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
        if acceptor := self._acceptor:
            self._acceptor = None
            acceptor.close()
        for server in self._http:
            server.should_exit = True
        ending = [
            *self._http.values(),
            *([asyncio.create_task(self._grpc.stop(grace_s))] if self._grpc else []),
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while ending and (await asyncio.wait(ending, timeout=_CLOSING_SWEEP_S))[1]:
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
        hosts = HostCheck(config.allowed_hosts, address, config.host, has_keys=bool(self._keys))
        trusts_callers = is_loopback(address) or config.allow_remote_admin
        return Gate(self._keys, hosts, trusts_callers=trusts_callers)
