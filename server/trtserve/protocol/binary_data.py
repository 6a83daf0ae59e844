"""A tensor in Triton's binary extension: little-endian, row-major, unpadded."""

import io
import struct

import numpy as np

from trtserve.errors import InvalidRequestError
from trtserve.protocol.steps import STEP_BYTES, STEP_STRINGS, Steps, finish, runs_of_strings
from trtserve.spec.tensors import DTYPES, Array

_LENGTH = struct.Struct("<I")  # before each BYTES element


def decode(content: memoryview, datatype: str, count: int) -> Array:
    """Decodes a flat array of `count` elements. Numbers are a view of the content, not a copy."""
    if datatype == "BYTES":
        array = np.empty(min(count, len(content)), dtype=object)
        finish(fill_strings(array, count, content))
        return array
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
    return array.ravel().view(np.uint8).data


def encode_in_steps(array: Array, datatype: str) -> Steps[list[bytes | memoryview]]:
    if datatype != "BYTES":
        return [encode(array, datatype)]
    parts: list[bytes | memoryview] = []
    for run in runs_of_strings(array.ravel()):
        if parts:
            yield
        parts += [_LENGTH.pack(len(run[0])), run[0]] if len(run) == 1 else [encode(run, datatype)]
    return parts


def fill_strings(flat: Array, count: int, content: memoryview) -> Steps[None]:
    """Decodes BYTES elements into `flat`, in steps.

    `flat` may be short only if the content can't fill it.
    """
    filled = offset = step_start = 0
    while filled < len(flat) and offset + _LENGTH.size <= len(content):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(content, offset)[0]
        element = content[start:offset]
        flat[filled] = bytes(element) if len(element) <= STEP_BYTES else (yield from _copy(element))
        if not (filled := filled + 1) % STEP_STRINGS or offset - step_start > STEP_BYTES:
            step_start = offset
            yield
    if filled != count or offset != len(content):
        raise InvalidRequestError(
            f"input byte size mismatch: binary_data_size is {len(content)}, but {filled} "
            f"elements end at byte {offset}; expected {count}, each a 4-byte length and its bytes"
        )


def _copy(content: memoryview) -> Steps[bytes]:
    copy, step_bytes = io.BytesIO(), 16 * STEP_BYTES  # copying is quicker than parsing
    for start in range(0, len(content), step_bytes):
        if start:
            yield
        copy.write(content[start : start + step_bytes])
    return copy.getvalue()
