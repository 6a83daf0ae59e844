"""Takes one of a front's calls through the server's routes, in place of an HTTP connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sized
from typing import Any

from starlette.types import ASGIApp, Message

from trtserve.api.http.connection import AS_SENT, Headers
from trtserve.ray_serve.messages import Call, Reply

logger = logging.getLogger(__name__)

_AHEAD_BYTES = 1 << 16  # of a stream, that its reader hasn't taken
_OF_ONE_HOP = (b"connection", b"content-length")


class Exchange:
    """Gives the routes a body that has all come, and collects their response."""

    def __init__(self, call: Call, others: Sized) -> None:
        """`others` has the exchanges that the replica has in hand, with this one."""
        self.tasks = others
        self.awaited: asyncio.Future[Any] | None = None
        self._call = call
        self._body = call.body if isinstance(call.body, bytearray) else bytearray(call.body)
        self._is_read = False
        self._status = 500
        self._headers: Headers = ()
        self._parts: list[bytes | memoryview] = []

    async def run(self, app: ASGIApp, *, forwards_headers: bool) -> None:
        call = self._call
        state: dict[str, object] = {"connection": self}
        if forwards_headers:
            state[AS_SENT] = [(_text(name), _text(x)) for name, x in call.headers.items()]
        scope = {
            "type": "http",
            "method": call.method,
            "path": call.path,
            "query_string": call.query,
            "headers": [*call.headers.items(), (b"content-length", b"%d" % len(self._body))],
            "state": state,
        }
        try:
            await app(scope, self._receive, self._send)
        except Exception:  # for which the routes have sent a 500
            logger.exception("a call failed")

    def take(self) -> Reply:
        """Returns the response, with as much of its body as hasn't been taken yet."""
        parts, self._parts = self._parts, []
        return Reply(self._status, self._headers, b"".join(parts))

    def watch(self, reply: asyncio.Future[Any]) -> None:
        """Does nothing. If the caller leaves, the whole task is cancelled."""

    def take_whole_body(self, max_bytes: int) -> bytearray | None:
        return self._body if len(self._body) <= max_bytes else None

    def respond(self, status: int, headers: Headers, body: bytes | memoryview) -> bool:
        self._status, self._headers, self._parts = status, headers, [body]
        return True

    async def rest(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Does nothing. The caller's connection is the proxy's."""

    async def _receive(self) -> Message:
        if self._is_read:
            await asyncio.Future()  # what would come next is a hang-up, which cancels the task
        self._is_read = True
        return {"type": "http.request", "body": self._body, "more_body": False}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._headers = tuple(x for x in message["headers"] if x[0] not in _OF_ONE_HOP)
        else:
            self._parts.append(message["body"])


class StreamedExchange(Exchange):
    """Has its response fetched piece by piece. A reader that is slow holds up the model."""

    def __init__(self, call: Call, others: Sized) -> None:
        super().__init__(call, others)
        self.has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._ahead_bytes = 0

    def take(self) -> Reply:
        self.has_news.clear()
        self._has_room.set()
        self._ahead_bytes = 0
        return super().take()

    async def _send(self, message: Message) -> None:
        await super()._send(message)
        if message.get("more_body"):
            self.has_news.set()
            self._ahead_bytes += len(message["body"])
            if self._ahead_bytes > _AHEAD_BYTES:
                self._has_room.clear()
                await self._has_room.wait()


def _text(header: bytes) -> str:
    return header.rstrip(b" \t").decode(errors="replace")
