"""Reads an ONNX file without its weights' data.

The protobuf library can only parse it all, which takes twice the file's size in memory that the
budget knows nothing of. So the large fields are stepped over here, and it gets the rest.
"""

import os
from collections.abc import Mapping
from typing import BinaryIO

from trtserve.protocol.protobuf_wire import FIXED_BYTES, LENGTH_FIRST, VARINT, varint

_SMALL_BYTES = 1 << 16

# By field number in onnx.proto: the fields of that message to look into, or None to drop it.
_Fields = Mapping[int, "_Fields | None"]
_TENSOR: _Fields = dict.fromkeys((4, 5, 7, 9, 10, 11))  # all data but strings
_GRAPH: dict[int, _Fields | None] = {5: _TENSOR}
_GRAPH[1] = {5: {5: _TENSOR, 6: _GRAPH}}  # a node's attributes: a constant, or a branch
_MODEL: _Fields = {7: _GRAPH}


def skim(file: BinaryIO) -> bytes:
    """Returns the model without its weights, or if it isn't sound protobuf, the file's start."""
    size_bytes = os.fstat(file.fileno()).st_size
    if size_bytes <= _SMALL_BYTES:
        return file.read()
    try:
        return _Reader(file).message(size_bytes, _MODEL)
    except (ValueError, RecursionError):
        file.seek(0)
        return file.read(64) + b"\xff"  # which no parser takes for a whole message


class _Reader:
    """Reads protobuf fields from a file's start.

    It counts its own position, since `tell` gives up the GIL for a system call at every field.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0

    def message(self, end: int, fields: _Fields) -> bytes:
        """Returns the message that runs up to `end`, without its large `fields`."""
        kept = bytearray()
        while self._position < end:
            tag = self._varint()
            number, wire_type = tag >> 3, tag & 7
            if number == 0:  # as in a file that has been sized, and not yet filled
                raise ValueError("no field has that number")
            if wire_type == VARINT:
                kept += varint(tag) + varint(self._varint())
                continue
            is_sized = wire_type == LENGTH_FIRST
            size_bytes = self._varint() if is_sized else FIXED_BYTES.get(wire_type, end)
            if (field_end := self._position + size_bytes) > end:
                raise ValueError("cut short")
            if size_bytes <= _SMALL_BYTES or number not in fields:
                content, self._position = self._file.read(size_bytes), field_end
            elif (inner := fields[number]) is not None:
                content = self.message(field_end, inner)
            else:
                self._position = self._file.seek(field_end)
                continue
            kept += varint(tag) + (varint(len(content)) if is_sized else b"") + content
        return bytes(kept)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1)  # a ValueError at the end of the file
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("no varint")
