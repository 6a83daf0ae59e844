"""A tensor in Triton's binary extension: little-endian, row-major, unpadded."""

import struct

import numpy as np

from trtserve.errors import InvalidRequestError
from trtserve.tensors import DTYPES, Array

_LENGTH = struct.Struct("<I")  # before each BYTES element


def decode(content: memoryview, datatype: str, count: int) -> Array:
    """A flat array of `count` elements. Numbers are a view of the content, not a copy."""
    if datatype == "BYTES":
        return _decode_strings(content, count)
    dtype = DTYPES[datatype]
    if len(content) != count * dtype.itemsize:
        raise InvalidRequestError(
            f"input byte size mismatch: binary_data_size is {len(content)}, expected "
            f"{count * dtype.itemsize} for {count} values of {datatype}"
        )
    array = np.frombuffer(content, dtype)
    if datatype == "BOOL" and (largest := array.view(np.uint8).max(initial=0)) > 1:
        raise InvalidRequestError(f"holds the byte {largest}, expected only 0 and 1 for BOOL")
    return array


def encode(array: Array, datatype: str) -> bytes | memoryview:
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(element)) + element for element in array.flat)
    return array.reshape(-1).view(np.uint8).data


def _decode_strings(content: memoryview, count: int) -> Array:
    elements: list[bytes] = []
    offset = 0
    while len(elements) < count and offset + _LENGTH.size <= len(content):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(content, offset)[0]
        elements.append(bytes(content[start:offset]))
    if len(elements) != count or offset != len(content):
        raise InvalidRequestError(
            f"input byte size mismatch: binary_data_size is {len(content)}, but {len(elements)} "
            f"elements end at byte {offset}; expected {count}, each a 4-byte length and its bytes"
        )
    return np.array(elements, dtype=object)
