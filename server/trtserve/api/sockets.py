"""Opens the ports' listening sockets, which one process or several then serve."""

import logging
import socket
from contextlib import ExitStack

from trtserve.api.auth.hosts import is_loopback
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError

logger = logging.getLogger(__name__)

BACKLOG = 2048


class Sockets:
    def __init__(self, config: ServerConfig) -> None:
        """Opens all the ports, or none."""
        self.http = self.metrics = self.grpc = None
        self.addresses: dict[str, str] = {}  # those that are open, of url, grpc and metrics_url
        with ExitStack() as undo:
            if config.allow_http:
                self.http = _listen(config.host, config.port, "HTTP", config.reuse_port)
                _warn_if_open(undo.enter_context(self.http), config)
                has_tls = bool(config.tls_cert) and not config.tls_grpc_only
                self.addresses["url"] = f"http{'s' * has_tls}://{_address_of(self.http)}"
            if config.metrics_port is not None:
                host = config.metrics_host or config.host
                self.metrics = undo.enter_context(_listen(host, config.metrics_port, "metrics"))
                self.addresses["metrics_url"] = f"http://{_address_of(self.metrics)}"
            if config.grpc_port is not None:
                host = config.grpc_host or config.host
                self.grpc = _listen(host, config.grpc_port, "gRPC", config.grpc.reuse_port)
                _warn_if_open(undo.enter_context(self.grpc), config)
                self.addresses["grpc"] = _address_of(self.grpc)
            self.close = undo.pop_all().close


def _warn_if_open(listener: socket.socket, config: ServerConfig) -> None:
    if config.api_keys or is_loopback(listener.getsockname()[0]):
        return
    if config.allow_remote_admin and config.allow_load_calls:
        logger.warning(
            "anyone who can reach %s can load and unload models. See --api-keys",
            _address_of(listener),
        )
    if config.allow_client_shm:
        logger.warning(
            "anyone who can reach %s can read and write shared memory. See --api-keys"
            if config.allow_remote_admin
            else "%s refuses shared memory: it needs --api-keys, or --allow-remote-admin",
            _address_of(listener),
        )


def _listen(host: str, port: int, purpose: str, is_shared: bool = False) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(
            address, family=family, backlog=BACKLOG, reuse_port=is_shared
        )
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
