"""The listening socket, and uvicorn on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from trtserve.errors import TrtserveError

_GRACE_S = 30
# Above the idle limit of common proxies and clients, so that it is they who close a connection.
_KEEP_ALIVE_S = 75


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise TrtserveError(
            f"can't listen on {host} port {port}: {error}. Choose another with --host or --port"
        ) from None
    # Connections inherit it. uvloop would set it anyway, but asyncio's own loop wouldn't.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """It uses uvloop wherever that is installed. On a signal it lets accepted requests finish."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S,
        )
    )
