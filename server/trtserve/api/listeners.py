"""The ports: HTTP and metrics on uvicorn, and gRPC, all on one event loop."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from trtserve.api.app import create_app, create_metrics_app
from trtserve.errors import TrtserveError
from trtserve.repository.repository import Repository

if TYPE_CHECKING:
    import grpc

# Above the idle limit of common proxies and clients, so that it is they who close a connection.
_KEEP_ALIVE_S = 75
_TICK_S = 0.05


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """There may be two of them, so signals are left to whoever runs them."""
        yield


class Listeners:
    """`stop` and `force` may be called from any thread, or from a signal handler."""

    def __init__(self, repository: Repository) -> None:
        self.addresses: dict[str, str] = {}  # those that are open, of url, grpc and metrics_url
        self.is_forced = False
        self._repository = repository
        self._grace_s = repository.config.grace_period_ns / 1e9
        self._http: dict[_HttpServer, socket.socket] = {}
        self._grpc: grpc.aio.Server | None = None

    def run(self, on_open: Callable[[], None]) -> None:
        """Until it is stopped and the accepted requests have ended. It uses uvloop if it can."""
        with asyncio.Runner(
            loop_factory=_http_config(lambda: None, 0).get_loop_factory()
        ) as runner:
            runner.run(self._serve(on_open))

    def stop(self) -> None:
        self._repository.is_stopping = True

    def force(self) -> None:
        self.is_forced = True
        for server in self._http:
            server.force_exit = True

    async def _serve(self, on_open: Callable[[], None]) -> None:
        with ExitStack() as sockets:
            await self._open(sockets)
            on_open()
            tasks = [
                asyncio.create_task(server.serve([each])) for server, each in self._http.items()
            ]
            while not (self._repository.is_stopping or any(task.done() for task in tasks)):
                await asyncio.sleep(_TICK_S)
            for server in self._http:
                server.should_exit = True
            await asyncio.gather(*tasks, self._stop_grpc())

    async def _open(self, sockets: ExitStack) -> None:
        repository, config = self._repository, self._repository.config

        def open_http(key: str, app: ASGIApp, host: str, port: int, flag: str) -> None:
            listener = sockets.enter_context(_listen(host, port, flag))
            self._http[_HttpServer(_http_config(app, self._grace_s))] = listener
            self.addresses[key] = f"http://{_address_of(listener)}"

        if config.allow_http:
            open_http("url", create_app(repository), config.host, config.port, "HTTP")
        if config.metrics_port is not None:
            host = config.metrics_host or config.host
            open_http(
                "metrics_url", create_metrics_app(repository), host, config.metrics_port, "metrics"
            )
        if config.grpc_port is not None:
            await self._open_grpc(config.grpc_host or config.host, config.grpc_port)

    async def _open_grpc(self, host: str, port: int) -> None:
        from trtserve.api.grpc_server import create_server

        # gRPC doesn't say why it can't listen, and would listen on every address of a name.
        with _listen(host, port, "gRPC") as probe:
            address = _address_of(probe).rpartition(":")[0]
        try:
            self._grpc, port = create_server(self._repository, f"{address}:{port}")
        except RuntimeError:
            raise TrtserveError(f"can't listen for gRPC on {host} port {port}") from None
        await self._grpc.start()
        self.addresses["grpc"] = f"{address}:{port}"

    async def _stop_grpc(self) -> None:
        if self._grpc:
            stopping = asyncio.create_task(self._grpc.stop(self._grace_s))
            while not (stopping.done() or self.is_forced):
                await asyncio.sleep(_TICK_S)
            await self._grpc.stop(0)


def _listen(host: str, port: int, purpose: str) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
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


def _http_config(app: ASGIApp | Callable[[], None], grace_s: float) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=grace_s,  # type: ignore[arg-type]
    )
