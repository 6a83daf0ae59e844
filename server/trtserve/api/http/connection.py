"""One HTTP connection: uvicorn's protocol, with the limits that it lacks.

It also tells a request that its caller has left, which ASGI does only at the cost of a task.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sized
from contextlib import suppress
from typing import Any, Protocol

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

Headers = tuple[tuple[bytes, bytes], ...]

AS_SENT = "headers_as_sent"
MAX_HEAD_BYTES = 1 << 16
# Above the idle limit of common proxies and clients, so that it is they who close a connection.
KEEP_ALIVE_S = 75
STOPPING_STALL_S = 2.0  # with no byte of a request coming in, while the server stops
_MAX_PIPELINED = 256
_ONE_WRITE_BYTES = 1 << 17
_FREE_REFUSALS = 3
_STALL_S = 20.0  # with no byte of a request coming in, or of a response going out
_LINGER_S = 2.0  # with no byte coming in, after the last answer

_TOO_LARGE = 431, f"the headers exceed the maximum allowed, {MAX_HEAD_BYTES} bytes"
_TOO_MANY = 429, f"more than {_MAX_PIPELINED} requests are pipelined on one connection"


_Base = HttpToolsProtocol  # for what every request calls, where `super()` takes too long


class Caller(Protocol):
    """What the routes ask of whatever has brought a request. `Connection` explains each."""

    awaited: asyncio.Future[Any] | None

    @property
    def tasks(self) -> Sized:
        """The requests that the server has in hand."""

    def watch(self, reply: asyncio.Future[Any]) -> None: ...

    def take_whole_body(self, max_bytes: int) -> bytearray | None: ...

    def respond(self, status: int, headers: Headers, body: bytes | memoryview) -> bool: ...

    async def rest(self, wait: Callable[[], Awaitable[None]]) -> None: ...


class _RefusedError(Exception):
    pass


class _Outlet:
    """Wraps the transport for a response, so that closing it goes through the connection."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport, self.write, self.close = transport, transport.write, close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    """Speaks HTTP/1.1 to one client. A request finds it in its scope, under `state`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.is_lost = False
        self.awaited: asyncio.Future[Any] | None = None  # it is cancelled if the caller leaves
        self._outlet: Any = _Outlet(transport, self._close)
        self._active_s = self.loop.time()
        self._began_s: float | None = self._active_s  # of the request that is coming in
        self._is_in_head = True  # or between requests
        self._has_begun = False
        self._overhead_bytes = 0  # since that request last made progress
        self._may_be_large = False
        self._keeps_alive_with_body = False
        self._unsent_bytes = 0
        self._refusal_count = 0  # 503s in a row
        self._answer_count = 0  # since the last of them
        self._refusal = (400, "the request is not valid HTTP/1.1")
        self._last_words: bytes | None = None  # once there are any, nothing more is parsed
        self._closed_s: float | None = None  # when they were said
        self._earlier: list[RequestResponseCycle] = []  # pipelined, and not yet answered
        self._head: tuple[object, Headers, bytes] = None, (), b""  # the last one, and its makings

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        for cycle in self._earlier:
            _drop(cycle)
        super().connection_lost(exc)
        self.pipeline.clear()
        # These refer back to it, so it would wait for the cycle collector, with its last body.
        self.app_state, self._earlier = {}, []
        self.cycle = self.scope = self._outlet = None  # type: ignore[assignment]
        if self.awaited:
            self.awaited.cancel()

    def data_received(self, data: bytes) -> None:
        self._active_s = self.loop.time()
        if self._last_words is not None:
            return None
        self._may_be_large = len(data) > MAX_HEAD_BYTES or (
            self._began_s is not None and self._has_begun
        )
        # The parser keeps a header to itself until it is whole, and so a trailer too.
        self._overhead_bytes += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(405, "this is no proxy")
                data = self._decline_upgrade() + data[offer.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(*self._refusal)
        if self._overhead_bytes > MAX_HEAD_BYTES:
            self._refuse(*_TOO_LARGE)
        return None

    def on_message_begin(self) -> None:
        _Base.on_message_begin(self)
        self._began_s, self._has_begun, self._overhead_bytes = self._active_s, True, 0

    def on_headers_complete(self) -> None:
        if self._may_be_large:
            size_bytes = len(self.url) + sum(
                len(name) + len(value) + 4 for name, value in self.headers
            )
            if size_bytes > MAX_HEAD_BYTES:
                self._refusal = _TOO_LARGE
                raise _RefusedError
        if self.parser.should_upgrade():
            return
        if self.cycle is not None and not self.cycle.response_complete:
            self._earlier.append(self.cycle)
            if len(self._earlier) > _MAX_PIPELINED:
                self._refusal = _TOO_MANY
                raise _RefusedError
        _Base.on_headers_complete(self)
        self._is_in_head, self._overhead_bytes, self.cycle.transport = False, 0, self._outlet
        self.headers = []  # or trailers would pass for headers
        if self.expect_100_continue:
            # Refused, its caller may not send the body, and its next request would be taken for it.
            self._keeps_alive_with_body, self.cycle.keep_alive = self.cycle.keep_alive, False

    def on_body(self, body: bytes) -> None:
        self._overhead_bytes = 0
        _Base.on_body(self, body)

    def on_message_complete(self) -> None:
        if self._is_in_head:  # it is the head of an upgrade
            return
        self._began_s, self._is_in_head, self._overhead_bytes = None, True, 0
        if self.headers:
            self.headers.clear()
        if self._keeps_alive_with_body:
            self._keeps_alive_with_body, self.cycle.keep_alive = False, True
        _Base.on_message_complete(self)
        if self.flow.read_paused and not self.pipeline:  # or a hang-up would go unseen
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        """Moves on to the next request. `sweep` stands in for uvicorn's keep-alive timer."""
        self._active_s, self.awaited = self.loop.time(), None
        self._answer_count += 1
        if self.pipeline:
            del self._earlier[0]
            self._began_s = self._began_s and self._active_s  # it was we who didn't read
            super().on_response_complete()
        elif self._last_words is not None:
            self._close(self._last_words)
        elif not self.transport.is_closing():
            self.cycle.body.clear()  # of a request that was refused unread
            if self._is_in_head:
                self._began_s = self._began_s and self._active_s
            if self.flow.read_paused:
                self.flow.resume_reading()

    def watch(self, reply: asyncio.Future[Any]) -> None:
        self.awaited = reply
        if self.is_lost:
            reply.cancel()

    def take_whole_body(self, max_bytes: int) -> bytearray | None:
        """Returns the body if it has all come, and else None. Call it before ASGI's `receive`."""
        cycle = self.cycle
        if cycle is None or cycle.more_body or self.pipeline or len(cycle.body) > max_bytes:
            return None
        body, cycle.body, cycle.waiting_for_100_continue = cycle.body, bytearray(), False
        return None if cycle.disconnected else body

    def respond(self, status: int, headers: Headers, body: bytes | memoryview) -> bool:
        """Sends a response in one write, where uvicorn makes two.

        Returns False if it must go through uvicorn.
        """
        cycle = self.cycle
        if self.is_lost or self.pipeline or self.flow.write_paused or len(body) > _ONE_WRITE_BYTES:
            return False
        if (
            cycle.disconnected
            or cycle.more_body
            or not cycle.keep_alive
            or self.transport.is_closing()
        ):
            return False
        # uvicorn replaces its own each second, for the date.
        if cycle.default_headers is not self._head[0] or headers != self._head[1]:
            lines = [b"%s: %s\r\n" % each for each in (*cycle.default_headers, *headers)]
            self._head = cycle.default_headers, headers, b"".join(lines)
        parts = STATUS_LINE[status], self._head[2], len(body), body
        self.transport.write(b"%s%scontent-length: %d\r\n\r\n%s" % parts)
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    async def rest(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Slows down a caller who has had several 503s in a row, by reading nothing for a while."""
        self._refusal_count = self._refusal_count + 1 if self._answer_count == 1 else 1
        self._answer_count = 0
        if self._refusal_count > _FREE_REFUSALS and not (
            self.transport.is_closing() or self.flow.read_paused
        ):
            self.flow.pause_reading()
            await wait()
            if not self.transport.is_closing():
                self.flow.resume_reading()

    def sweep(self, now_s: float, read_timeout_s: float, *, is_hurried: bool = False) -> None:
        """Ends a connection that has stalled; sooner if `is_hurried`, as the server is stopping.

        It is called a few times a second, in place of a timer for each request.
        """
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._active_s = unsent_bytes, now_s
        quiet_s = now_s - self._active_s
        if unsent_bytes:
            if quiet_s > _STALL_S:
                self.transport.abort()
        elif self.transport.is_closing():
            self._stop_reading()
        elif self._closed_s is not None:
            if quiet_s > _LINGER_S or now_s - self._closed_s > _STALL_S:
                self.transport.close()
        elif self._is_behind_a_request():
            pass  # the caller waits for us
        elif is_hurried and self._is_being_sent() and quiet_s > STOPPING_STALL_S:
            self._refuse(503, "the server is stopping, and the rest of the request didn't come")
            self.transport.close()  # nothing is coming in, so there is no need to linger
        elif self._began_s is None or not self._has_begun:
            if quiet_s > (KEEP_ALIVE_S if self._has_begun else self._head_s(read_timeout_s)):
                self.transport.close()
        elif read_timeout_s:
            limit_s = self._head_s(read_timeout_s) if self._is_in_head else read_timeout_s
            if now_s - self._began_s > limit_s or quiet_s > _STALL_S:
                self._refuse(408, "the request took too long to arrive")

    @staticmethod
    def _head_s(read_timeout_s: float) -> float:
        return min(read_timeout_s, _STALL_S) or KEEP_ALIVE_S

    def _is_being_sent(self) -> bool:
        return self._has_begun and self._began_s is not None and not self.flow.read_paused

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_behind_a_request(self) -> bool:
        return bool(self.pipeline) or (self._is_in_head and self._is_answering())

    def _decline_upgrade(self) -> bytes:
        """Makes a new parser, and returns the request's head without its `Upgrade` header.

        Java's client offers HTTP/2 with every request, and the parser would skip the body.
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % each for each in self.headers if each[0].strip() != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([*lines, b"", b""])

    def _refuse(self, status: int, message: str) -> None:
        """Refuses the request that is coming in. Those before it are answered first."""
        body = orjson.dumps({"error": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        words = STATUS_LINE[status] + head % len(body) + body
        if self.pipeline and not self._is_in_head:  # it hasn't been started
            self.pipeline.popleft()
            self.cycle, self._is_in_head = self._earlier.pop(), True
        if self._is_behind_a_request():
            self._last_words = words
        else:
            self._close(words if self._is_in_head or not self.cycle.response_started else b"")

    def _close(self, last_words: bytes = b"") -> None:
        """Closes the connection once the caller has stopped sending.

        Closing on unread bytes resets a connection, and the caller would lose its answer.
        """
        if self.transport.is_closing() or self._closed_s is not None:
            return
        is_sending = last_words or self._began_s is not None or self.pipeline
        self._last_words, self._closed_s = last_words, self.loop.time()
        self._active_s = self._closed_s
        self.pipeline.clear()
        if self.cycle:
            _drop(self.cycle)
        if not is_sending:
            self.transport.close()
            return
        self.transport.write(last_words)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()

    def _stop_reading(self) -> None:
        """Ends a TLS connection that would wait 30 s for a farewell from an idle client."""
        if self.scheme == "https" and (own := self.transport.get_extra_info("socket")):
            with suppress(OSError, ValueError), own.dup() as copy:
                copy.shutdown(socket.SHUT_RD)


class SpellingConnection(Connection):
    """Also keeps the headers as they were sent, under `AS_SENT`. ASGI's are in lower case."""

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if self._is_in_head:  # and so it is no trailer
            header = name.decode(errors="replace"), value.rstrip(b" \t").decode(errors="replace")
            self.scope["state"].setdefault(AS_SENT, []).append(header)


def _drop(cycle: RequestResponseCycle) -> None:
    cycle.disconnected, cycle.waiting_for_100_continue = True, False
    cycle.message_event.set()
