"""Reads an HTTP request's body, within its own limit and the one on all bodies together."""

from collections.abc import Mapping
from typing import Self

from starlette.types import Receive

from trtserve.api.intake import Intake
from trtserve.errors import CallerLeftError, TooLargeError
from trtserve.memory.host import HostReservation
from trtserve.protocol import compression
from trtserve.protocol.steps import Steps

SMALL_BYTES = 1 << 14  # of a body or of outputs: it is dealt with in one go
_MAX_JOINED_BYTES = 8 << 20


def declared_length(headers: Mapping[bytes, bytes]) -> int:
    """Returns the Content-Length, or -1. The parser allows more leading zeros than `int` does."""
    return int(headers.get(b"content-length", b"-1")[-20:])


class Body:
    """Reads one body, and holds host memory for it until its `with` is left."""

    __slots__ = ("_intake", "_max_bytes", "_memory", "tensors")

    def __init__(self, intake: Intake, max_bytes: int) -> None:
        self._intake = intake
        self._max_bytes = max_bytes
        self._memory = HostReservation(intake.reading)
        # For the tensors that the body is about to fill, which can be four times its size.
        self.tensors = HostReservation(intake.pending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._memory.release()
        self.tensors.release()

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytearray:
        """Reads and unpacks the body. It is charged as it comes, not by its declared length."""
        encoding = compression.request_encoding(headers.get(b"content-encoding", b""))
        if (declared_bytes := declared_length(headers)) > self._max_bytes:
            raise TooLargeError.of_body(f"{declared_bytes} bytes", self._max_bytes)
        if declared_bytes > SMALL_BYTES:
            self._memory.require(declared_bytes)
        # Growing a buffer of a few MiB copies it again and again. A larger one is only remapped.
        is_joined = 0 <= declared_bytes <= _MAX_JOINED_BYTES
        chunks: list[bytes | bytearray] = []
        body, size_bytes, has_more = bytearray(), 0, True
        while has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise CallerLeftError("the caller left before the body's end")
            has_more, chunk = message["more_body"], message["body"]
            self._charge(size_bytes, len(chunk))
            size_bytes += len(chunk)
            if is_joined and len(chunk) > SMALL_BYTES:
                chunks += body, chunk
                body = bytearray()
            else:  # a trickle mustn't cost an object for each byte
                body += chunk
        if chunks:
            body = bytearray().join([*chunks, body])
            chunks.clear()
        return await self._intake.pace(self._unpack(body, encoding)) if encoding else body

    def _charge(self, earlier_bytes: int, chunk_bytes: int) -> None:
        if (size_bytes := earlier_bytes + chunk_bytes) > self._max_bytes:
            raise TooLargeError.of_body(f"{size_bytes} bytes or more", self._max_bytes)
        if size_bytes > SMALL_BYTES:  # small ones get in however full it is
            self._memory.require(chunk_bytes)
        self._memory.adopt(chunk_bytes)

    def _unpack(self, packed: bytearray, encoding: bytes) -> Steps[bytearray]:
        body = bytearray()
        for chunk in compression.decompress(packed, encoding):
            self._charge(len(body), len(chunk))
            body += chunk
            yield
        return body
