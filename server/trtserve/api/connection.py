"""One HTTP connection: uvicorn's protocol, with the limits that it lacks.

It also tells a request that its caller has left, which ASGI does only at the cost of a task.
"""

import asyncio
from typing import Any

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

MAX_HEAD_BYTES = 1 << 16
# Above the idle limit of common proxies and clients, so that it is they who close a connection.
KEEP_ALIVE_S = 75
_MAX_PIPELINED = 256
_STALL_S = 20.0  # with no byte of a request coming in, or of a response going out


class _RefusedError(Exception):
    pass


class Connection(HttpToolsProtocol):
    """A request finds it in its scope, under `state`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.is_lost = False
        self.awaited: asyncio.Future[Any] | None = None  # it is cancelled if the caller leaves
        self._active_s = self.loop.time()
        self._began_s: float | None = self._active_s  # of the request that is coming in
        self._is_in_head = True
        self._has_begun = False
        self._overhead_bytes = 0  # since that request last made progress
        self._may_be_large = False
        self._unsent_bytes = 0
        self._refusal = (400, "the request is not valid HTTP/1.1")
        self._earlier: list[RequestResponseCycle] = []  # pipelined, and not yet answered

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        for cycle in self._earlier:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.pipeline.clear()
        self.app_state.clear()  # or it would wait for the cycle collector, with its last body
        if self.awaited:
            self.awaited.cancel()

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:
            self._unset_keepalive_if_required()
        self._active_s, cycle = self.loop.time(), self.cycle
        self._may_be_large = self._overhead_bytes + len(data) > MAX_HEAD_BYTES
        body_bytes, was_receiving = len(cycle.body) if cycle else 0, self._began_s is not None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            return self._decline_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError:
            return self._refuse(*self._refusal)
        if self._began_s is None or self.cycle is not cycle:
            self._overhead_bytes = 0
        elif self._is_in_head or (
            was_receiving and not cycle.response_complete and len(cycle.body) == body_bytes
        ):
            # The parser keeps a header to itself until it is whole, and so a trailer too.
            self._overhead_bytes += len(data) if was_receiving else 0
            if self._overhead_bytes > MAX_HEAD_BYTES:
                self._refuse(*_TOO_LARGE)
        elif cycle.response_complete:
            self.headers.clear()  # trailers of a body that is being thrown away
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._began_s, self._is_in_head, self._has_begun = self._active_s, True, True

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
        self._is_in_head = False
        if self.cycle and not self.cycle.response_complete:
            self._earlier = [
                each for each in (*self._earlier, self.cycle) if not each.response_complete
            ]
            if len(self._earlier) > _MAX_PIPELINED:
                raise _RefusedError
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_in_head:  # else it is the head of an upgrade
            self._began_s = None
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """With nothing pipelined, `sweep` stands in for the timer that uvicorn would set."""
        self._active_s = self.loop.time()
        if self.pipeline:
            super().on_response_complete()
            self._began_s = self._began_s and self._active_s  # it was we who didn't read
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def sweep(self, now_s: float, read_timeout_s: float) -> None:
        """Called a few times a second, in place of a timer for each request."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._active_s = unsent_bytes, now_s
        quiet_s = now_s - self._active_s
        if unsent_bytes:
            if quiet_s > _STALL_S:
                self.transport.abort()
        elif self._began_s is not None and not self.pipeline and not self._is_behind_a_request():
            limit_s = min(read_timeout_s, _STALL_S) if self._is_in_head else read_timeout_s
            if not self._has_begun:
                if quiet_s > (limit_s or KEEP_ALIVE_S):
                    self.transport.close()
            elif read_timeout_s and (now_s - self._began_s > limit_s or quiet_s > _STALL_S):
                self._refuse(408, "the request took too long to arrive")
        elif quiet_s > KEEP_ALIVE_S and self.cycle.response_complete:
            self.transport.close()

    def _is_behind_a_request(self) -> bool:
        return self._is_in_head and self.cycle is not None and not self.cycle.response_complete

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request. The parser would skip the body."""
        if (method := self.parser.get_method()) == b"CONNECT":
            return self._refuse(405, "this is no proxy")
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % each for each in self.headers if each[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        # Not at once: a caller could nest these as deep as it liked.
        self.flow.pause_reading()
        self.loop.call_soon(self._read_again, b"\r\n".join([*lines, b"", rest]))
        return None

    def _read_again(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self.data_received(data)

    def _refuse(self, status: int, message: str) -> None:
        """It is said only where it can't be taken for the answer to another request."""
        if self.transport.is_closing():
            return
        is_next = not (self.pipeline or self._is_behind_a_request())
        if is_next and (self._is_in_head or not self.cycle.response_started):
            body = orjson.dumps({"error": message})
            head = (
                b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()


_TOO_LARGE = 431, f"the headers exceed the maximum allowed, {MAX_HEAD_BYTES} bytes"
