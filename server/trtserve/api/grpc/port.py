"""The gRPC port: it accepts connections, keeps their timers, and stops without losing an answer."""

import asyncio
import socket
import ssl
from typing import Any

from trtserve.api.accepting import Acceptor
from trtserve.api.grpc.connection import GrpcConnection, handshake_limit_s
from trtserve.api.grpc.service import Service
from trtserve.api.intake import Intake
from trtserve.api.sockets import BACKLOG
from trtserve.config.server import ServerConfig

_SWEEP_S = 0.25
_STOPPING_SWEEP_S = 0.05


class GrpcPort:
    """Only the event loop calls it."""

    def __init__(self, service: Service, intake: Intake, config: ServerConfig) -> None:
        self._connections: set[GrpcConnection] = set()
        self._connect = lambda: GrpcConnection(service, intake, config, self._connections)
        self._handshake_s = handshake_limit_s(config)
        self._counts = intake.connections.get("grpc")
        self._loop = asyncio.get_running_loop()

    async def open(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        options: dict[str, Any] = (
            {"ssl": tls, "ssl_handshake_timeout": self._handshake_s} if tls else {}
        )
        self._server: asyncio.Server | Acceptor
        if self._counts:
            self._server = Acceptor(
                listener, self._connect, self._connections, self._counts, **options
            )
        else:
            self._server = await self._loop.create_server(
                self._connect, sock=listener, backlog=BACKLOG, **options
            )
        self._keep_watch()

    async def stop(self, grace_s: float) -> None:
        """Closes the port. Answers that are being sent get `grace_s`, while they keep moving."""
        self._server.close()
        self._timer.cancel()
        deadline_s = self._loop.time() + grace_s
        while self._connections and self._loop.time() < deadline_s:
            self._sweep(is_stopping=True)
            await asyncio.sleep(_STOPPING_SWEEP_S)
        for connection in list(self._connections):
            connection.drop()

    def _keep_watch(self) -> None:
        self._timer = self._loop.call_later(_SWEEP_S, self._keep_watch)
        self._sweep(is_stopping=False)

    def _sweep(self, *, is_stopping: bool) -> None:
        now_s = self._loop.time()
        for connection in list(self._connections):
            connection.sweep(now_s, is_stopping=is_stopping)
