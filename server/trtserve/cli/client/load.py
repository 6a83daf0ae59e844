"""Sends prebuilt requests, in a closed loop or at a fixed rate. All of it runs on one event loop.

It works in callbacks, with no task for a request, so that it costs less than the server does.
"""

import asyncio
import itertools
import math
import ssl
from collections.abc import Sequence
from time import perf_counter
from typing import cast

import httptools

from trtserve.cli.client.remote import Body
from trtserve.cli.client.report import Tally
from trtserve.cli.endpoint import Endpoint, error_text

# Failures that have no HTTP status.
BROKEN, UNANSWERED, UNSENT = "connection", "unanswered", "unsent"

_RECONNECT_DELAY_S = 0.1
_TICK_S = 0.001  # uvloop's timers are no finer: a shorter wait would spin
_MAX_ERROR_BYTES = 1 << 16


def http_request(endpoint: Endpoint, path: str, body: Body) -> bytes:
    headers = {"Host": endpoint.authority, "Content-Length": str(len(body.content))}
    lines = [f"{name}: {x}" for name, x in (headers | body.headers | endpoint.key_headers).items()]
    head = "\r\n".join([f"POST {endpoint.prefix}{path} HTTP/1.1", *lines, "", ""])
    return head.encode() + body.content


class _Connection(asyncio.Protocol):
    """An HTTP connection that carries one request at a time.

    The `on_` methods are the parser's callbacks.
    """

    _transport: asyncio.Transport

    def __init__(self, load: "Load") -> None:
        self.due_s: float | None = None  # of the request that it carries
        self._load = load
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._error = b""
        self._is_answered = self._is_reusable = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes, due_s: float) -> None:
        self.due_s = due_s
        if not self._transport.is_closing():  # or connection_lost is about to report it
            self._transport.write(request)

    def abort(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the answer is not HTTP: {error}")
            self.abort()
            return
        if not self._is_answered or (due_s := self.due_s) is None:
            return
        self.due_s, self._is_answered = None, False
        now_s, tally = perf_counter(), self._load.tally
        if self._status == 200:
            tally.add_success(due_s, now_s)
        else:
            status = str(self._status)
            message = "" if tally.has_failed_as(status) else error_text(self._error)
            tally.add_failure(due_s, status, message)
            self._error = b""
        if self._is_reusable:
            self._load.on_free(self, now_s)
        else:
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        has_failed = self._fail(str(error or "the server closed the connection before it answered"))
        self._load.on_closed(self, has_failed)

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status != 200 and len(self._error) < _MAX_ERROR_BYTES:
            self._error += body

    def on_message_complete(self) -> None:
        self._is_answered = self._status >= 200 and self.due_s is not None
        self._is_reusable = self._parser.should_keep_alive()

    def _fail(self, message: str) -> bool:
        due_s, self.due_s = self.due_s, None
        if due_s is not None:
            self._load.tally.add_failure(due_s, BROKEN, message)
        return due_s is not None


class Load:
    """One run's connections. Its subclasses decide when a request is due."""

    def __init__(self, endpoint: Endpoint, requests: Sequence[bytes], tls: ssl.SSLContext | None):
        self.most_connections = 0
        self._endpoint, self._tls = endpoint, tls
        self._requests = itertools.cycle(requests)
        self._open: set[_Connection] = set()
        self._idle: dict[_Connection, None] = {}  # a stack, so that few of them stay in use
        self._opening: dict[asyncio.Task[None], float] = {}  # with when its request was due
        self._is_sending = False

    def start(self, now_s: float, tally: Tally) -> None:
        self.tally, self._is_sending = tally, True
        self._loop = asyncio.get_running_loop()

    def stop_sending(self) -> None:
        self._is_sending = False

    @property
    def unanswered(self) -> list[float]:
        """When each request that still has no answer was due."""
        return [*self._opening.values(), *(x.due_s for x in self._open if x.due_s is not None)]

    async def close(self) -> None:
        """Closes all connections. What is unanswered goes uncounted."""
        self._is_sending = False
        opening = list(self._opening)
        for task in opening:
            task.cancel()
        for connection in list(self._open):
            connection.due_s = None
            connection.abort()
        await asyncio.gather(*opening, return_exceptions=True)
        await asyncio.sleep(0)  # the transports close their sockets in the loop's next turn

    def on_free(self, connection: _Connection, now_s: float) -> None:
        self._idle[connection] = None

    def on_closed(self, connection: _Connection | None, has_failed: bool) -> None:
        """Forgets a connection that has ended. None stands for one that never opened."""
        if connection:
            self._open.discard(connection)
            self._idle.pop(connection, None)

    def _send_on_new_connection(self, due_s: float) -> None:
        task = self._loop.create_task(self._connect(next(self._requests), due_s))
        self._opening[task] = due_s

    async def _connect(self, request: bytes, due_s: float) -> None:
        host, port = self._endpoint.host, self._endpoint.port
        connection = _Connection(self)
        try:
            transport, _ = await self._loop.create_connection(
                lambda: connection, host, port, ssl=self._tls
            )
            if transport.is_closing():
                raise ConnectionResetError("the server closed the connection at once")
        except OSError as error:
            self.tally.add_failure(due_s, BROKEN, f"can't connect: {error}")
            self.on_closed(None, has_failed=True)
        else:
            self._open.add(connection)
            self.most_connections = max(self.most_connections, len(self._open))
            connection.send(request, due_s)
        finally:
            del self._opening[cast(asyncio.Task[None], asyncio.current_task())]


class ClosedLoop(Load):
    """A load in which each connection sends its next request when the last one is answered."""

    def __init__(
        self, endpoint: Endpoint, requests: Sequence[bytes], tls: ssl.SSLContext | None, count: int
    ) -> None:
        super().__init__(endpoint, requests, tls)
        self.count = count

    def start(self, now_s: float, tally: Tally) -> None:
        super().start(now_s, tally)
        self._fill()

    def on_free(self, connection: _Connection, now_s: float) -> None:
        if self._is_sending and now_s < self.tally.end_s:
            connection.send(next(self._requests), now_s)

    def on_closed(self, connection: _Connection | None, has_failed: bool) -> None:
        super().on_closed(connection, has_failed)
        self._loop.call_later(_RECONNECT_DELAY_S if has_failed else 0, self._fill)

    def _fill(self) -> None:
        while self._is_sending and len(self._open) + len(self._opening) < self.count:
            self._send_on_new_connection(perf_counter())


class FixedRate(Load):
    """A load whose requests are due at even intervals. Latency counts from then, sent or not."""

    def __init__(
        self,
        endpoint: Endpoint,
        requests: Sequence[bytes],
        tls: ssl.SSLContext | None,
        rate_per_s: float,
        max_connections: int,
    ) -> None:
        super().__init__(endpoint, requests, tls)
        self.rate_per_s, self.max_connections = rate_per_s, max_connections
        self.has_lacked_connections = False

    def start(self, now_s: float, tally: Tally) -> None:
        super().start(now_s, tally)
        # Request 0 is due as the window opens, and those of the warm-up have negative numbers.
        self._number = -math.floor((tally.start_s - now_s) * self.rate_per_s)
        self._tick()

    def stop_sending(self) -> None:
        self._send_due(perf_counter())
        super().stop_sending()
        if (unsent := self._count - max(self._number, 0)) > 0:
            message = "the run ended while it waited for a connection"
            self.tally.add_failure(self.tally.start_s, UNSENT, message, unsent)

    def on_free(self, connection: _Connection, now_s: float) -> None:
        self._idle[connection] = None
        self._send_due(now_s)

    @property
    def _count(self) -> int:
        """The number of requests due in the window.

        Rounding keeps a float's error from adding one.
        """
        return math.ceil(round((self.tally.end_s - self.tally.start_s) * self.rate_per_s, 3)) or 1

    def _tick(self) -> None:
        self._send_due(perf_counter())
        if self._is_sending and self._number < self._count:
            wait_s = self.tally.start_s + self._number / self.rate_per_s - perf_counter()
            self._loop.call_later(max(wait_s, _TICK_S), self._tick)

    def _send_due(self, now_s: float) -> None:
        tally = self.tally
        while (due_s := tally.start_s + self._number / self.rate_per_s) <= now_s:
            if not self._is_sending or (now_s >= tally.end_s and self._number >= self._count):
                return
            if self._idle:
                self._idle.popitem()[0].send(next(self._requests), due_s)
            elif len(self._open) + len(self._opening) < self.max_connections:
                self._send_on_new_connection(due_s)
            else:
                self.has_lacked_connections |= now_s >= tally.start_s
                return
            tally.add_sending(due_s, now_s)
            self._number += 1
