"""Reads an HTTP request's body, within its own limit and the one on all bodies together."""

from collections.abc import Mapping
from typing import Self

from starlette.types import Receive

from trtserve.api.intake import Intake
from trtserve.errors import CallerLeftError, TooLargeError
from trtserve.protocol import compression
from trtserve.protocol.steps import Steps

SMALL_BYTES = 1 << 14  # of a body or of outputs: it is dealt with in one go


def declared_length(headers: Mapping[bytes, bytes]) -> int:
    """-1 if there is none. The parser has checked it, but allows more zeros than `int` does."""
    return int(headers.get(b"content-length", b"-1")[-20:])


class Body:
    """What it has read counts against the allowance until it is left."""

    __slots__ = ("_held_bytes", "_intake", "_max_bytes")

    def __init__(self, intake: Intake, max_bytes: int) -> None:
        self._intake = intake
        self._max_bytes = max_bytes
        self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._intake.reading.held_bytes -= self._held_bytes

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytearray:
        """Unpacked. It is charged as it comes, so a length that is only declared takes no room."""
        encoding = compression.request_encoding(headers.get(b"content-encoding", b""))
        if (declared_bytes := declared_length(headers)) > self._max_bytes:
            raise TooLargeError.of_body(f"{declared_bytes} bytes", self._max_bytes)
        if declared_bytes > SMALL_BYTES:
            self._intake.reading.require(declared_bytes)
        body, has_more = bytearray(), True
        while has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeftError("the caller left before the body's end")
            has_more = message["more_body"]
            self._add(body, message["body"])
        return await self._intake.pace(self._unpack(body, encoding)) if encoding else body

    def _add(self, body: bytearray, chunk: bytes) -> None:
        if len(body) + len(chunk) > self._max_bytes:
            raise TooLargeError.of_body(f"{len(body) + len(chunk)} bytes or more", self._max_bytes)
        if len(body) + len(chunk) > SMALL_BYTES:  # small ones get in however full it is
            self._intake.reading.require(len(chunk))
        self._intake.reading.held_bytes += len(chunk)
        self._held_bytes += len(chunk)
        body += chunk

    def _unpack(self, packed: bytearray, encoding: bytes) -> Steps[bytearray]:
        body = bytearray()
        for chunk in compression.decompress(packed, encoding):
            self._add(body, chunk)
            yield
        return body
