"""Moves messages and tensors between two processes, over a Unix socket.

Messages are JSON, and those that are ready together go in one frame. A small tensor rides in that
frame. A large one lies in a block of anonymous shared memory, which is passed by its descriptor, so
it needs no /dev/shm and goes with its processes. The sender lends a block, and reuses it once the
receiver has dropped the last array that refers to it.

A model's own interpreter imports this, so it needs only NumPy, and runs on Python 3.8.
"""

from __future__ import annotations

import array
import fcntl
import itertools
import json
import math
import mmap
import os
import socket
import struct
import weakref
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from numpy.typing import NDArray

    Array = NDArray[Any]
    Codec = tuple[Callable[[Any], bytes], Callable[[bytearray], Any]]  # of a frame's messages

_HEAD = struct.Struct("<QQ")  # the sizes of a frame's JSON and of its tensors
_HEAD_BYTES = _HEAD.size
_ALIGNMENT = 16
_MAX_INLINE_BYTES = 1 << 15
_MAX_BLOCKS = 64  # each takes a descriptor on both sides. Beyond them, a tensor rides in its frame.
_MAX_IDLE_BYTES = 128 << 20
_MAX_JSON_BYTES = 1 << 36  # only a head that is no head passes it. Requests have their own limits.
_READ_BYTES = 1 << 16
_HAS_BLOCKS = hasattr(os, "memfd_create")
_DESCRIPTORS_BYTES = socket.CMSG_SPACE(_MAX_BLOCKS * array.array("i").itemsize)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))

# `json.dumps` makes this anew at each call, which takes longer than encoding a message does.
_to_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, None, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)
_from_json = json.JSONDecoder().raw_decode


class Window:
    """Counts the responses of one stream that their reader has yet to take."""

    MAX_BYTES = 1 << 20
    MAX_COUNT = 1 << 10
    # How many times wider it is for a sender that would hold up other requests by waiting.
    MAX_STRETCH = 16

    def __init__(self) -> None:
        self._sizes: deque[int] = deque()
        self._size_bytes = 0

    def is_full(self, stretch: int = 1) -> bool:
        return (
            self._size_bytes >= self.MAX_BYTES * stretch
            or len(self._sizes) >= self.MAX_COUNT * stretch
        )

    @staticmethod
    def size_of(entries: list[Any] | None, *others: object) -> int:
        """Measures a response: its tensors' entries, and its parameters or error."""
        tensors_bytes: int = sum(each[-1] for each in entries or ())
        return tensors_bytes + sum(len(str(each)) for each in others if each)

    def add(self, size_bytes: int) -> None:
        self._sizes.append(size_bytes)
        self._size_bytes += size_bytes

    def take(self, count: int) -> None:
        for _ in range(min(count, len(self._sizes))):
            self._size_bytes -= self._sizes.popleft()


class _Block(NamedTuple):
    number: int
    descriptor: int
    mapping: mmap.mmap


class Frame:
    """The messages that came together, and the bytes of their tensors."""

    __slots__ = ("dtypes", "messages", "places")

    def __init__(
        self, messages: list[Any], places: dict[int, Any], dtypes: Mapping[str, np.dtype[Any]]
    ) -> None:
        self.messages = messages
        self.places = places  # by block. 0 is the frame itself.
        self.dtypes = dtypes

    def tensor(self, entry: list[Any]) -> Array:
        """Returns the array that `Channel.pack` has described. Numbers aren't copied."""
        _, datatype, shape, place, offset, size_bytes = entry
        if offset < 0 or -1 in shape:  # which NumPy would take for "the rest"
            raise ValueError(f"a tensor has the shape {shape}, at byte {offset}")
        if datatype != "BYTES":
            return np.ndarray(shape, self.dtypes[datatype], self.places[place], offset)
        content = memoryview(self.places[place])[offset : offset + size_bytes]
        return _decode_strings(content, math.prod(shape)).reshape(shape)


class Channel:
    """One end of a connection. One thread at a time may send, and one may receive.

    What it receives is input. If that is malformed, it raises, and the channel must be closed.
    """

    def __init__(
        self,
        connection: socket.socket,
        dtypes: Mapping[str, np.dtype[Any]],
        codec: Codec | None = None,
    ) -> None:
        """Messages are JSON, unless two processes that trust each other agree on a `codec`."""
        self._encode, self._decode = codec or (_encode_json, _decode_json)
        self.socket = connection
        self._descriptor = connection.fileno()
        self._dtypes = dtypes
        # The frame that is being made.
        self.outbox: list[tuple[object, ...]] = []  # its messages, each a kind and its fields
        self._inline: bytes | bytearray = b""
        self._lending: list[tuple[int, bool]] = []  # each block's number, and whether it is new
        self._new_descriptors: list[int] = []
        self._dropping: list[int] = []
        self._unsent: deque[tuple[bytes | memoryview, list[int]]] = deque()
        # Our own blocks.
        self._numbers = itertools.count(1)
        self._lent: dict[int, _Block] = {}
        self._idle: list[_Block] = []  # the most recently used last
        self._unused: set[int] = set()  # since the last `tidy`
        self._come_back: deque[int] = deque()  # from the receiving thread to the sending one
        # The other side's.
        self._borrowed: dict[int, mmap.mmap] = {}
        self._spoiled: set[int] = set()  # a fork has them too
        self._returning: deque[int] = deque()  # any thread's garbage collection adds to it
        self._descriptors: deque[int] = deque()
        self._buffers = [memoryview(bytearray(_READ_BYTES))]
        self._unread = bytearray()

    @property
    def has_blocks(self) -> bool:
        return bool(self._lent or self._idle or self._borrowed)

    def pack(self, name: str, datatype: str, tensor: Array) -> list[Any]:
        """Copies a tensor into the next frame, and returns its entry for a message of that frame.

        The entry ends with its size. A BYTES tensor holds `bytes` objects.
        """
        content: Any = _encode_strings(tensor) if datatype == "BYTES" else tensor
        size_bytes = content.nbytes
        if size_bytes > _MAX_INLINE_BYTES and (block := self._lend(size_bytes)):
            np.ndarray(content.shape, content.dtype, block.mapping)[...] = content
            return [name, datatype, tensor.shape, block.number, 0, size_bytes]
        inline, offset = self._inline, len(self._inline)
        if not offset:  # as most frames have only one, which then isn't copied again
            self._inline = content.tobytes()
        else:
            self._inline = inline = inline if type(inline) is bytearray else bytearray(inline)
            inline += bytes(padding_bytes := -offset % _ALIGNMENT) + content.tobytes()
            offset += padding_bytes
        return [name, datatype, tensor.shape, 0, offset, size_bytes]

    def flush(self) -> bool:
        """Sends the outbox as a frame. Returns False if a socket that doesn't block is full."""
        unsent = self._unsent
        if self.outbox or self._returning or self._dropping:
            messages, inline, self.outbox, self._inline = self.outbox, self._inline, [], b""
            descriptors: list[int] = []
            if self._lending or self._returning or self._dropping:
                messages.append(self._news_of_blocks())
                descriptors, self._new_descriptors = self._new_descriptors, []
            text = self._encode(messages)
            unsent.append((_HEAD.pack(len(text), len(inline)) + text + inline, descriptors))
        while unsent:
            content, descriptors = unsent[0]
            try:
                if descriptors:
                    sent_bytes = self.socket.sendmsg([content], [_rights(descriptors)])
                else:
                    sent_bytes = os.write(self._descriptor, content)
            except BlockingIOError:
                return False
            if sent_bytes == len(content):
                unsent.popleft()
            else:
                unsent[0] = memoryview(content)[sent_bytes:], []
        return True

    def receive(self) -> list[Frame]:
        """Reads once, and returns the frames that are then whole. Raises EOFError at the end."""
        size_bytes, rights, _, _ = self.socket.recvmsg_into(
            self._buffers, _DESCRIPTORS_BYTES, _RECEIVE_FLAGS
        )
        for _, _, numbers in rights:
            self._descriptors.extend(array.array("i", numbers))
            if len(self._descriptors) > 2 * _MAX_BLOCKS:
                raise ValueError("there are too many descriptors")
        if not size_bytes:
            raise EOFError
        unread, frames = self._unread, []
        unread += self._buffers[0][:size_bytes]
        while len(unread) >= _HEAD_BYTES:
            json_bytes, inline_bytes = _HEAD.unpack_from(unread)
            if json_bytes > _MAX_JSON_BYTES:
                raise ValueError("a frame is too large")
            start = _HEAD_BYTES + json_bytes
            if len(unread) < (end := start + inline_bytes):
                break
            messages = self._decode(unread[_HEAD_BYTES:start])
            places = {0: unread[start:end]}
            if not messages[-1][0]:
                self._borrow(places, *messages.pop()[1:])
            frames.append(Frame(messages, places, self._dtypes))
            del unread[:end]
        return frames

    def tidy(self) -> None:
        """Frees the blocks that have been idle since the last call. It counts as sending."""
        self._collect()
        for block in [each for each in self._idle if each.number in self._unused]:
            self._drop(block)
        self._unused = {each.number for each in self._idle}

    def note_fork(self) -> None:
        """Has the borrowed blocks dropped when they go back. A child would see their next use."""
        self._spoiled.update(list(self._borrowed))

    def close(self) -> None:
        """Closes the socket and its own blocks. Arrays that it has received stay valid."""
        self.socket.close()
        own = [each.descriptor for each in (*self._lent.values(), *self._idle)]
        for descriptor in (*own, *self._descriptors):
            os.close(descriptor)
        self._lent, self._idle, self._borrowed, self._descriptors = {}, [], {}, deque()
        self._unsent.clear()

    def _news_of_blocks(self) -> tuple[object, ...]:
        """Returns the channel's own message, which has no kind and comes last in its frame.

        A block that mustn't be used again goes back under its negative number.
        """
        numbers = [self._returning.popleft() for _ in range(len(self._returning))]
        returning = [-each if each in self._spoiled else each for each in numbers]
        lending, dropping, self._lending, self._dropping = self._lending, self._dropping, [], []
        return "", lending, returning, dropping

    def _borrow(self, places: dict[int, Any], lent: Any, come_back: Any, dropped: Any) -> None:
        self._come_back.extend(map(int, come_back))
        for number in dropped:
            del self._borrowed[number]
            self._spoiled.discard(number)
        for number, is_new in lent:
            if is_new:
                self._borrowed[number] = self._map(self._descriptors.popleft())
            # Every view of it refers to this one array, whose end therefore returns the block.
            places[number] = whole = np.frombuffer(self._borrowed[number], np.uint8)
            weakref.finalize(whole, self._returning.append, number).atexit = False

    def _map(self, descriptor: int) -> mmap.mmap:
        try:
            # Reading a block that its owner had shrunk would end this process.
            if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise ValueError("a block isn't sealed")
            if len(self._borrowed) >= _MAX_BLOCKS:
                raise ValueError("there are too many blocks")
            return mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def _lend(self, size_bytes: int) -> _Block | None:
        """Returns a block of at least that size, if one can be had. Untouched pages are free."""
        self._collect()
        capacity_bytes = 1 << (size_bytes - 1).bit_length()
        block = next((x for x in reversed(self._idle) if len(x.mapping) == capacity_bytes), None)
        if block:
            self._idle.remove(block)
            self._unused.discard(block.number)
            self._lending.append((block.number, False))
        elif block := self._new_block(capacity_bytes):
            self._lending.append((block.number, True))
            self._new_descriptors.append(block.descriptor)
        else:
            return None
        self._lent[block.number] = block
        return block

    def _new_block(self, size_bytes: int) -> _Block | None:
        if not _HAS_BLOCKS or len(self._lent) >= _MAX_BLOCKS:
            return None
        if len(self._lent) + len(self._idle) >= _MAX_BLOCKS:
            self._drop(self._idle[0])
        with suppress(OSError):  # such as the limit on open files
            descriptor = os.memfd_create("trtserve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            try:
                os.ftruncate(descriptor, size_bytes)
                fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
                return _Block(next(self._numbers), descriptor, mmap.mmap(descriptor, size_bytes))
            except OSError:
                os.close(descriptor)
        return None

    def _collect(self) -> None:
        while self._come_back:
            if block := self._lent.pop(abs(number := self._come_back.popleft()), None):
                self._idle.append(block)
                if number < 0:
                    self._drop(block)
        while sum(len(each.mapping) for each in self._idle) > _MAX_IDLE_BYTES:
            self._drop(self._idle[0])

    def _drop(self, block: _Block) -> None:
        self._idle.remove(block)
        self._dropping.append(block.number)
        os.close(block.descriptor)


def _encode_json(messages: Any) -> bytes:
    return "".join(_to_json(messages, 0)).encode()


def _decode_json(text: bytearray) -> Any:
    return _from_json(text.decode())[0]


def _rights(descriptors: list[int]) -> tuple[int, int, array.array[int]]:
    return socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)


def _encode_strings(tensor: Array) -> Array:
    """Returns where each string ends, and then their bytes."""
    strings = tensor.ravel().tolist()
    ends = struct.pack(f"<{len(strings)}Q", *itertools.accumulate(map(len, strings)))
    return np.frombuffer(b"".join([ends, *strings]), np.uint8)


def _decode_strings(content: memoryview, count: int) -> Array:
    ends = struct.unpack_from(f"<{count}Q", content)
    joined = content[8 * count :].tobytes()
    if list(ends) != sorted(ends) or (ends and ends[-1] != len(joined)):
        raise ValueError("a tensor's strings don't fill it")
    strings = np.empty(count, object)
    strings[:] = [joined[start:end] for start, end in zip((0, *ends), ends)]
    return strings
