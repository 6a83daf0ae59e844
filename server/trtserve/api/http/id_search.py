"""Finds the sequence that a body names, for a body that is refused unread or can't be decoded."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress

import orjson
from starlette.types import Message, Receive

from trtserve.spec.sequences import SequenceId

_ID = re.compile(rb'"sequence_id"\s{0,64}:\s{0,64}(\d{1,20}(?=\D)|"(?:[^"\\]|\\.){1,1024}")')
_OVERLAP_BYTES = 2300  # the longest match
_STEP_BYTES = 1 << 20
_MAX_UNPACKED_BYTES = 256 << 20  # so that a bomb costs little
_PATIENCE_S = 1


class IdSearch:
    """Looks through a body as it comes, and keeps none of it."""

    def __init__(self, headers: Mapping[bytes, bytes], receive: Receive) -> None:
        self._receive = receive
        self._found: SequenceId = 0
        self._tail = b""
        self._has_more = True
        self._unpacked_bytes = 0
        is_packed = headers.get(b"content-encoding", b"identity") != b"identity"
        self._unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32) if is_packed else None

    async def receive(self) -> Message:
        """Stands in for ASGI's."""
        message = await self._receive()
        self._has_more, piece = message.get("more_body", False), message.get("body", b"")
        if self._unpacker is None:
            self._look(piece)
            return message
        with suppress(zlib.error):
            while piece and self._unpacked_bytes < _MAX_UNPACKED_BYTES and not self._found:
                self._look(part := self._unpacker.decompress(piece, _STEP_BYTES))
                self._unpacked_bytes += len(part)
                piece = self._unpacker.unconsumed_tail
                await asyncio.sleep(0)
        return message

    def take_whole(self, body: bytes | bytearray) -> None:
        self._has_more, self._tail = False, b""
        self._look(body)

    async def finish(self) -> SequenceId:
        """Reads on until the id has come, and returns it. Zero if the body has none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                while self._has_more and not self._found:
                    await self.receive()
        return self._found

    def _look(self, piece: bytes | bytearray) -> None:
        if self._found:
            return
        text = self._tail + piece if self._tail else piece
        self._tail = bytes(text[-_OVERLAP_BYTES:])
        if match := _ID.search(text):
            with suppress(orjson.JSONDecodeError):
                self._found = orjson.loads(match[1])
