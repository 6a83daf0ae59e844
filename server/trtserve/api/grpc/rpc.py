"""One gRPC call on its HTTP/2 stream: its messages in both directions, its deadline and its status.

A message is counted as it arrives and sent in pieces, like an HTTP body, so a large one neither
escapes the limits nor holds up the event loop. Only that loop uses this.
"""

import asyncio
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote

from grpc import StatusCode
from httpunk import H2Reason, HeaderMap, HTTPunkError
from starlette.types import Message

from trtserve.api.grpc.backlog import Backlog
from trtserve.api.http.bodies import SMALL_BYTES, Body
from trtserve.api.intake import Intake
from trtserve.errors import InvalidRequestError, TooLargeError, TrtserveError
from trtserve.protocol import compression
from trtserve.protocol.response import Parts

WRITE_TIMEOUT_S = 60

_PREFIX = struct.Struct(">BI")  # whether a message is compressed, and its size
_PREFIX_BYTES = _PREFIX.size
_HEAD_BYTES = 1 << 16  # of a message that is refused, which tell whose it was
_MAX_UNREAD_HEADS = 4096
_PIECE_BYTES = 1 << 18
_MAX_DETAILS_BYTES = 2000  # they travel escaped in a header, which clients limit to 8 KiB
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_TIMEOUT = re.compile(rb"(\d{1,10})([HMSmun])")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# The caller gives up on its own clock, which may be just before the deadline has passed here.
_DEADLINE_SLACK_S = 0.02
_USUAL = ("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")
_HEADERS = {None: HeaderMap(_USUAL)} | {
    each: HeaderMap([*_USUAL, ("grpc-encoding", each)]) for each in (b"gzip", b"deflate")
}
_OK = HeaderMap([("grpc-status", "0")])


class Rpc:
    """The library hands it its stream's data through `send`, in place of the stream's own queue."""

    def __init__(
        self,
        streams: Any,
        stream: Any,
        frame: Any,
        intake: Intake,
        backlog: Backlog,
        on_unread: "Callable[[Rpc, Iterable[bytes]], None]",
    ) -> None:
        """`on_unread` is given the heads of the messages that it ends without having handed on."""
        self.path: str = frame.path or ""
        self.headers: HeaderMap = frame.headers
        self._on_unread = on_unread
        self.is_held = False  # a stop waits for it
        self._head = b""  # how the large message that is being read began
        self._is_head_packed = False
        self.encoding: bytes | None = None  # of its responses
        self._streams, self._stream, self._intake = streams, stream, intake
        self._queue, stream.body_send = stream.body_send, self
        self._buffer, self._backlog = bytearray(), backlog
        self._refusal: TrtserveError | None = None  # of all that it hasn't read
        self._withheld_bytes = 0  # of flow-control credit, until they have been read
        self._left_bytes = 0  # of the large message that is being read, or that was refused
        self._arrival: asyncio.Future[None] | None = None
        self._has_all = self._has_begun = self._is_mid_message = self._is_finished = False
        self._task: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._due_s = 0.0

    def header(self, name: str) -> bytes:
        return self.headers.get(name) or b""

    def start(self, task: asyncio.Task[None]) -> None:
        self._task = task
        if (given := self.headers.get("grpc-timeout")) and (found := _TIMEOUT.fullmatch(given)):
            timeout_s = int(found[1]) * _UNITS_S[found[2]]
            loop = task.get_loop()
            self._due_s = loop.time() + timeout_s
            self._deadline = loop.call_later(max(timeout_s, 1e-3), task.cancel)

    def has_expired(self) -> bool:
        if self._deadline is None or self._task is None:
            return False
        return self._due_s - self._task.get_loop().time() < _DEADLINE_SLACK_S

    def cancel(self) -> None:
        if self._task and not self._is_finished:
            self._task.cancel()

    def close(self) -> None:
        """Follows the end of its task, however that came."""
        if self.has_expired():
            self.finish(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        else:
            self.finish(StatusCode.CANCELLED, "the call was cancelled")
        if self._deadline:
            self._deadline.cancel()
        self._stream.body_send, self._task = self._queue, None

    # Reading

    def send(self, item: object) -> None:
        """Takes a frame's data, or None at the stream's end."""
        if type(item) is tuple:
            data, is_small_frame = item
            if is_small_frame:  # the library drops a peer that has too many of those waiting
                self._streams.release_data_frame(self._stream.id, len(data))
            self._withheld_bytes += len(data)
            if self._refusal or self._is_finished:
                return
            self._buffer += data
            self._backlog.size_bytes += len(data)
            if len(self._buffer) <= SMALL_BYTES:
                self._give_credit()
        elif item is None:
            self._has_all = True
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    @property
    def unread_bytes(self) -> int:
        return len(self._buffer)

    def refuse_unread(self, refusal: TrtserveError) -> None:
        """Drops what has come and what will. The next read fails, and earlier requests go on."""
        self._refusal = refusal
        self._drop_unread()
        self.send(None)

    def read_at_once(self, max_bytes: int) -> bytes | None:
        """Returns the next message if it is small and plain, and has all come."""
        buffer = self._buffer
        if len(buffer) < _PREFIX_BYTES or self._left_bytes:
            return None
        is_compressed, size_bytes = _PREFIX.unpack_from(buffer)
        end = _PREFIX_BYTES + size_bytes
        if is_compressed or end > len(buffer) or size_bytes > min(max_bytes, SMALL_BYTES):
            return None
        content = bytes(buffer[_PREFIX_BYTES:end])
        del buffer[:end]
        self._backlog.remove(end)
        return content

    async def await_message(self) -> bool:
        """Waits until another message begins, past the rest of a refused one. False at the end."""
        while self._left_bytes:
            await self._next_piece()
        return await self._fill(1)

    async def read(self, max_bytes: int, timeout_s: float | None) -> bytes | bytearray:
        """Returns the next message. Call `take_head` once it has been seen to, or has failed."""
        try:
            async with asyncio.timeout(timeout_s):
                if not await self._fill(_PREFIX_BYTES):
                    raise InvalidRequestError("the call has no message")
                is_compressed, size_bytes = _PREFIX.unpack_from(self._buffer)
                uncounted_bytes = _HEAD_BYTES if size_bytes > max_bytes else SMALL_BYTES
                await self._fill(_PREFIX_BYTES + min(size_bytes, uncounted_bytes))
                if (content := self.read_at_once(max_bytes)) is not None:
                    return content
                del self._buffer[:_PREFIX_BYTES]
                self._backlog.remove(_PREFIX_BYTES)
                return await self._read_large(size_bytes, max_bytes, is_compressed)
        except TimeoutError:
            raise InvalidRequestError("the request took too long to arrive") from None

    async def _read_large(self, size_bytes: int, max_bytes: int, is_compressed: int) -> bytearray:
        self._left_bytes = size_bytes
        self._head = bytes(self._buffer[: min(size_bytes, _HEAD_BYTES)])
        self._is_head_packed = bool(is_compressed)
        encoding = self.header("grpc-encoding") if is_compressed else b""
        if is_compressed and not compression.request_encoding(encoding):
            raise InvalidRequestError("the message is compressed, and there is no grpc-encoding")
        headers = {b"content-length": b"%d" % size_bytes, b"content-encoding": encoding}
        try:
            with Body(self._intake, max_bytes) as body:
                return await body.read(headers, self._next_piece)
        except TooLargeError:
            raise TooLargeError(
                f"the message exceeds the maximum allowed, {max_bytes} bytes"
            ) from None

    def take_head(self) -> tuple[bytes, bool]:
        """Returns how the last large message began, and whether that is packed."""
        head, self._head = self._head, b""
        return head, self._is_head_packed

    def unpacked(self, head: bytes, is_packed: bool) -> bytes:
        with suppress(TrtserveError):
            if is_packed and (
                packing := compression.request_encoding(self.header("grpc-encoding"))
            ):
                return next(compression.decompress(head, packing))
        return b"" if is_packed else head

    def _drop_unread(self) -> None:
        if self._buffer or self._head:
            self._on_unread(self, islice(self._unread_heads(), _MAX_UNREAD_HEADS))
            self._backlog.remove(len(self._buffer))
            self._buffer = bytearray()

    def _unread_heads(self) -> Iterator[bytes]:
        yield self.unpacked(*self.take_head())
        buffer, start = self._buffer, self._left_bytes
        while start + _PREFIX_BYTES <= len(buffer):
            is_packed, size_bytes = _PREFIX.unpack_from(buffer, start)
            start += _PREFIX_BYTES
            head = bytes(buffer[start : start + min(size_bytes, _HEAD_BYTES)])
            yield self.unpacked(head, is_packed)
            start += size_bytes

    async def _next_piece(self) -> Message:
        """Takes what has come of a large message, in the form in which ASGI gives a body."""
        if self._left_bytes and not await self._fill(1):
            self._left_bytes = 0
            raise InvalidRequestError("the message is cut short")
        if len(self._buffer) <= self._left_bytes:
            piece, self._buffer = self._buffer, bytearray()
        else:
            piece = self._buffer[: self._left_bytes]
            del self._buffer[: self._left_bytes]
        self._left_bytes -= len(piece)
        self._backlog.remove(len(piece))
        return {"type": "http.request", "body": piece, "more_body": bool(self._left_bytes)}

    async def _fill(self, size_bytes: int) -> bool:
        """Waits until that much has come. False if the stream ends first."""
        while len(self._buffer) < size_bytes:
            if self._refusal:
                raise self._refusal.again()
            if self._has_all:
                return False
            self._give_credit()
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return True

    def _give_credit(self) -> None:
        if size_bytes := self._withheld_bytes:
            self._withheld_bytes = 0
            self._streams._after(self._streams.release_capacity(self._stream.id, size_bytes))

    # Writing

    async def write(self, parts: Parts, header: tuple[bytes, bytes] | None = None) -> None:
        """Sends one message, as fast as its caller takes it. One write at a time.

        It raises CancelledError if the caller has left, or has stopped reading.
        """
        streams, stream, size_bytes = self._streams, self._stream, sum(map(len, parts))
        if encoding := self.encoding:
            if size_bytes <= SMALL_BYTES:
                parts = compression.compress(parts, encoding)
            else:
                parts = await asyncio.to_thread(compression.compress, parts, encoding)
            size_bytes = sum(map(len, parts))
        parts, streams.has_answered = [_PREFIX.pack(bool(encoding), size_bytes), *parts], True
        try:
            if not self._has_begun:
                self._has_begun = True
                head = _HEADERS[encoding]
                head = (
                    HeaderMap([*head.items(), (header[0].decode(), header[1])]) if header else head
                )
                await streams._send_response_head(stream, 200, head, end_stream=False)
            if size_bytes <= _PIECE_BYTES:
                content = b"".join(parts)
                if (offset := streams._try_send_data(stream, content, 0, False)) is None:
                    return
                parts = [content[offset:]]
            self._is_mid_message = True
            for part in (memoryview(each) for each in parts):
                for start in range(0, len(part), _PIECE_BYTES):
                    piece = part[start : start + _PIECE_BYTES].tobytes()
                    streams.has_answered = True
                    async with asyncio.timeout(WRITE_TIMEOUT_S):
                        await streams._send_data(stream, piece, False)
            self._is_mid_message = False
        except (HTTPunkError, TimeoutError):
            raise asyncio.CancelledError from None

    def finish(self, code: StatusCode = StatusCode.OK, details: str = "") -> None:
        """Sends the call's status, unless it has one. Whatever is still coming in is refused."""
        if self._is_finished:
            return
        self._is_finished, streams, stream = True, self._streams, self._stream
        self._drop_unread()
        self._give_credit()
        streams.has_answered = True
        if self._is_mid_message:  # a status can't follow half a message
            streams._reset(stream, H2Reason.CANCEL)
            return
        trailers = _OK
        if code is not StatusCode.OK:
            cut = details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
            text = quote(cut.strip(), _UNESCAPED)
            trailers = HeaderMap([("grpc-status", str(code.value[0])), ("grpc-message", text)])
        with suppress(HTTPunkError):  # its caller has left
            if self._has_begun:
                streams._send_trailers(stream, trailers)
            else:  # clients retry only a call that has had nothing but its status
                only = HeaderMap([*_USUAL, *trailers.items()])
                streams._after(streams.send_response_head(stream.id, 200, only, True).flags)
