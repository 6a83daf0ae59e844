"""A tensor's `data` in JSON. Nothing is converted silently: NumPy would wrap, round and parse."""

import codecs
import functools
import json
import reprlib
import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import orjson

from trtserve.errors import InvalidRequestError
from trtserve.protocol.json_numbers import Numbers
from trtserve.protocol.steps import STEP_BYTES, STEP_NUMBERS, Steps, runs_of_strings
from trtserve.spec.tensors import DTYPES, FLOAT_DATATYPES, Array

MAX_NESTING = 64
_MOST_PIECES_IN_A_STEP = 4  # of those that come as Numbers

_SHORT = reprlib.Repr()
_SHORT.maxstring = 120
_SHORT.maxlevel = 2

# `struct` refuses a value that its code can't hold. It has no BF16, which goes through FP32.
_STRUCT_CODES = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "BF16": "f",
    "FP32": "f",
    "FP64": "d",
}
_JSON_TYPES: dict[str, set[type]] = {
    **{name: {int, float} if name in FLOAT_DATATYPES else {int} for name in DTYPES},
    "BOOL": {bool},
    "BYTES": {str},
}


class Piece(NamedTuple):
    """Part of a list, made a list of its own by the brackets that it lacked."""

    content: list[Any] | Numbers
    start_depth: int  # how many lists were open at its start
    end_depth: int
    long_string: bytes | None  # its first element, of which `content` has only the beginning


def decode(data: object, datatype: str, count: int) -> Array:
    """Decodes a flat array of `count` elements, from a flat or nested list."""
    is_flat = type(data) is list and _JSON_TYPES[datatype].issuperset(map(type, data))
    if is_flat and len(data) == count and (array := _convert(data, datatype)) is not None:  # type: ignore[arg-type]
        return array
    values, types = _flatten(data if isinstance(data, list) else [data])
    if len(values) != count:
        raise _wrong_count(len(values), count)
    return _checked(values, types, datatype, 0)


def fill(flat: Array, count: int, pieces: Iterator[Steps[Piece]], datatype: str) -> Steps[None]:
    """Decodes a DataList's pieces into `flat`, which may be short only if they can't fill it."""
    nesting, filled, effort = _Nesting(), 0, 0
    for steps in pieces:
        content, start_depth, end_depth, long_string = yield from steps
        if isinstance(content, Numbers):
            nesting.add(content.lengths, start_depth, end_depth)
            if (end := filled + len(content.flat)) <= len(flat):
                flat[filled:end] = content.flat
            effort += max(sum(map(sum, content.lengths)), STEP_NUMBERS // _MOST_PIECES_IN_A_STEP)
        else:
            values, types = nesting.flatten(content, start_depth, end_depth)
            if (end := filled + len(values)) <= len(flat):
                flat[filled:end] = _checked(values, types, datatype, filled)
                if long_string is not None:
                    flat[filled] = long_string
            effort = STEP_NUMBERS
        filled = end
        if effort >= STEP_NUMBERS:
            effort = 0
            yield
    if filled != count:
        raise _wrong_count(filled, count)


class _Nesting:
    """Checks that a list which comes in pieces isn't ragged."""

    def __init__(self) -> None:
        self._depth: int | None = None
        self._widths: dict[int, int] = {}  # by level: the length of its lists
        self._open_lengths: dict[int, int] = {}  # by level: of the list that the last cut was in

    def flatten(
        self, piece: list[Any], start_depth: int, end_depth: int
    ) -> tuple[list[Any], set[type]]:
        lists, lengths = [piece], []
        for _ in range(MAX_NESTING):
            lengths.append(list(map(len, lists)))
            values = lists[0] if len(lists) == 1 else list(chain.from_iterable(lists))
            if list not in (types := set(map(type, values))):
                self.add(lengths, start_depth, end_depth)
                return values, types
            if len(types) > 1:
                raise _ragged()
            lists = values
        raise too_deep()

    def add(self, lengths_by_level: list[list[int]], start_depth: int, end_depth: int) -> None:
        if self._depth not in (None, len(lengths_by_level)):
            raise _ragged()
        self._depth = len(lengths_by_level)
        for level, lengths in enumerate(map(list, lengths_by_level)):
            if level < start_depth:  # it goes on, and so may its first element
                lengths[0] += self._open_lengths[level] - (level < start_depth - 1)
            if level < end_depth:
                self._open_lengths[level] = lengths.pop()
            if lengths and set(lengths) != {self._widths.setdefault(level, lengths[0])}:
                raise _ragged()


def encode(array: Array, datatype: str) -> object:
    """Returns what orjson writes as a flat list, with `null` for any value that isn't finite."""
    flat = array.ravel()
    if datatype == "BYTES":
        try:
            return [element.decode() for element in flat]
        except UnicodeDecodeError:
            raise _not_text() from None
    return flat.astype(np.float32) if datatype in ("FP16", "BF16") else flat


def with_nonfinite_tokens(encoded: object) -> object:
    """Returns that list with NaN and Infinity bare, as Triton writes them.

    It is slower than `encode`.
    """
    if not isinstance(encoded, np.ndarray) or (is_finite := np.isfinite(encoded)).all():
        return encoded
    tokens = json.dumps(encoded[~is_finite].tolist())[1:-1].encode().split(b", ")
    text = orjson.dumps(encoded, option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(tokens))


def encode_pieces(array: Array, datatype: str) -> Iterator[bytes]:
    """Yields the text between the brackets of an array's list, a little at a time."""
    flat = array.ravel()
    runs = (flat[start : start + STEP_NUMBERS] for start in range(0, flat.size, STEP_NUMBERS))
    for number, run in enumerate(runs_of_strings(flat) if datatype == "BYTES" else runs):
        comma = b"," if number else b""
        if datatype == "BYTES" and len(run[0]) > STEP_BYTES:
            yield comma + b'"'
            yield from _string_pieces(run[0])
            yield b'"'
            continue
        encoded = encode(run, datatype)
        if b"null" in (text := orjson.dumps(encoded, option=orjson.OPT_SERIALIZE_NUMPY)):
            text = orjson.dumps(with_nonfinite_tokens(encoded), option=orjson.OPT_SERIALIZE_NUMPY)
        yield comma + text[1:-1]


def _string_pieces(content: bytes) -> Iterator[bytes]:
    chunks = (content[start : start + STEP_BYTES] for start in range(0, len(content), STEP_BYTES))
    try:
        for text in codecs.iterdecode(chunks, "utf-8"):
            yield orjson.dumps(text)[1:-1]
    except UnicodeDecodeError:
        raise _not_text() from None


def too_deep() -> InvalidRequestError:
    return InvalidRequestError(f"data is nested more than {MAX_NESTING} deep")


def show(value: object) -> str:
    """Quotes a caller's value for a message: spelled as in JSON, and short whatever its size."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return _SHORT.repr(value)


def _flatten(values: list[Any]) -> tuple[list[Any], set[type]]:
    depth = 1
    while list in (types := set(map(type, values))):
        if (depth := depth + 1) > MAX_NESTING:
            raise too_deep()
        if len(types) > 1 or len(set(map(len, values))) > 1:
            raise _ragged()
        values = list(chain.from_iterable(values))
    return values, types


def _not_text() -> InvalidRequestError:
    return InvalidRequestError(
        "holds bytes that aren't UTF-8, which JSON can't carry. Ask for it with the parameter "
        "binary_data"
    )


def _ragged() -> InvalidRequestError:
    return InvalidRequestError("data is ragged, expected nested lists of equal lengths")


def _wrong_count(got: int, count: int) -> InvalidRequestError:
    return InvalidRequestError(f"data has {got} values, expected {count} for its shape")


def _checked(values: list[Any], types: set[type], datatype: str, first_index: int) -> Array:
    if types <= _JSON_TYPES[datatype] and (array := _convert(values, datatype)) is not None:
        return array
    index = _first_fault(values, datatype)
    raise InvalidRequestError(
        f"value {first_index + index} is {show(values[index])}, expected {_expected(datatype)}"
    )


@functools.lru_cache(256)
def _packer(count: int, datatype: str) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{_STRUCT_CODES[datatype]}").pack


def _convert(values: list[Any], datatype: str) -> Array | None:
    """Packs values into an array, or returns None if one is out of the datatype's range."""
    try:
        if datatype == "BYTES":
            return np.array([text.encode() for text in values], dtype=object)
        packed = _packer(len(values), datatype)(*values)
    except (struct.error, OverflowError, UnicodeEncodeError):
        return None
    if datatype != "BF16":
        return np.frombuffer(packed, DTYPES[datatype])
    wide = np.frombuffer(packed, np.float32)
    with np.errstate(all="ignore"):
        narrow = wide.astype(DTYPES[datatype])
        return narrow if np.array_equal(np.isinf(narrow), np.isinf(wide)) else None


def _first_fault(values: list[Any], datatype: str) -> int:
    """Finds the first bad value by halving, since millions would take seconds one by one."""
    start, end = 0, len(values)
    while end - start > 1:
        middle = (start + end) // 2
        half = values[start:middle]
        if set(map(type, half)) <= _JSON_TYPES[datatype] and _convert(half, datatype) is not None:
            start = middle
        else:
            end = middle
    return start


def _expected(datatype: str) -> str:
    if datatype == "BOOL":
        return "true or false"
    if datatype == "BYTES":
        return "a string of valid Unicode"
    if datatype in FLOAT_DATATYPES:
        largest = float(ml_dtypes.finfo(DTYPES[datatype]).max)  # type: ignore[no-untyped-call]
        return f"a number within ±{largest:.5g} for {datatype}"
    limits = np.iinfo(DTYPES[datatype])
    return f"an integer from {limits.min} to {limits.max} for {datatype}"
