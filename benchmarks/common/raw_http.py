"""An HTTP client that costs far less than the server does, and sends any bytes it is given."""

import asyncio
from collections import deque
from typing import NamedTuple

import httptools
import orjson

HEADER_LENGTH = b"inference-header-content-length"


class Response(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


def get(path):
    return b"GET %s HTTP/1.1\r\nhost: localhost\r\n\r\n" % path.encode()


def post(path, body=b"", headers=b"", length=None):
    """`headers` are whole lines. `length` is what it declares, if that isn't the body's."""
    head = b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n%s\r\n"
    return head % (path.encode(), len(body) if length is None else length, headers) + body


def with_binary(document, content):
    """The body and the header of a request whose tensors follow its JSON."""
    text = orjson.dumps(document)
    return text + content, b"%s: %d\r\n" % (HEADER_LENGTH, len(text))


async def connect(port, on_stray=None):
    """`on_stray` is called with any response that no request waits for."""
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(lambda: Connection(on_stray), "127.0.0.1", port))[1]


class Connection(asyncio.Protocol):
    def __init__(self, on_stray):
        self.transport = None
        self._on_stray = on_stray
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiting = deque()
        self._headers, self._parts = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.transport.close()

    def send(self, request):
        """A future of its response. Several may be under way."""
        if self.transport.is_closing():
            raise ConnectionError("the server has closed the connection")
        self._waiting.append(reply := self._loop.create_future())
        self.transport.write(request)
        return reply

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        for reply in self._waiting:
            if not reply.done():
                reply.set_exception(ConnectionError(f"closed with no answer: {error!r}"))

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_header(self, name, value):
        self._headers[name] = value

    def on_body(self, part):
        self._parts.append(part)

    def on_message_complete(self):
        response = Response(self._parser.get_status_code(), self._headers, b"".join(self._parts))
        self._headers, self._parts = {}, []
        if self._waiting:
            if not (reply := self._waiting.popleft()).done():
                reply.set_result(response)
        elif self._on_stray:
            self._on_stray(response)
