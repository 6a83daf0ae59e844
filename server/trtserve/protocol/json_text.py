"""Parses JSON: a small text at once, and a large one's `data` lists a piece at a time.

The pieces keep the time of each step, and the memory in Python objects, from growing with the text.
"""

import io
import json
import math
import re
import secrets
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import orjson

from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.protocol import json_numbers
from trtserve.protocol.json_data import MAX_NESTING, Piece, show, too_deep
from trtserve.protocol.steps import STEP_BYTES, STEP_NUMBERS, Steps

Text = bytes | bytearray

MAX_OUTLINE_BYTES = 1 << 20  # the JSON without its `data` lists
MAX_OUTLINE_VALUES = 1 << 15  # counted by commas and opening brackets
MAX_PIECE_BYTES = 4 * STEP_BYTES  # not counting a long string
_MAX_LISTS = 1 << 12
_FIRST_WINDOW_BYTES = 1 << 10  # so that a short list costs little
_MARK = secrets.token_hex(12)  # so that no caller's string is taken for a list's stand-in

# In valid JSON this can only be a key: inside a string, both quotes would be escaped.
_DATA_KEY = re.compile(rb'"data"(?<!\\"data")\s*+:\s*+(?=\[)')
_UP_TO_STRING = re.compile(rb'[\s\[]*+"')
# Inside a string. It stops short of an escape, or a surrogate pair, that isn't whole.
_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB].{8}|\\u(?![dD][89abAB]).{4})*+')
_LONGEST_CHARACTER_BYTES = 12


class Cut(NamedTuple):
    position: int  # of a comma between elements, or of the list's end
    depth: int  # how many lists are open there


class DataList(NamedTuple):
    """A `data` list that has been found but not parsed, so it may not be valid."""

    text: Text
    start: int
    cuts: list[Cut]

    @property
    def size_bytes(self) -> int:
        return self.cuts[-1].position - self.start

    def pieces(self, datatype: str = "") -> Iterator[Steps[Piece]]:
        """Yields the steps that parse each piece.

        The caller ends a step after them. With a datatype, some may come as its Numbers.
        """
        start, depth = self.start, 0
        for end, end_depth in self.cuts:
            yield _piece(self.text, start, end, depth, end_depth, datatype)
            start, depth = end + 1, end_depth


def parse(text: Text, subject: str = "the body") -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The standard library is slower, but reads Triton's bare NaN and Infinity, and a BOM.
    try:
        document = json.loads(text, parse_float=_finite_float)
        if isinstance(document, dict):
            str(document.get("id")).encode()  # it is echoed, and half a surrogate pair can't be
    except RecursionError:
        raise InvalidRequestError("the JSON is nested too deep") from None
    except ValueError as error:
        raise InvalidRequestError(f"{subject} is not valid JSON: {error}") from None
    return document


def outline(text: Text, end: int) -> Steps[tuple[bytes, dict[str, DataList]]]:
    """Returns the text up to `end` with a string in place of each `data` list, and those lists."""
    kept = bytearray()
    lists: dict[str, DataList] = {}
    start, left_bytes = 0, MAX_OUTLINE_BYTES
    for number in count():
        if not (key := _DATA_KEY.search(text, start, min(start + left_bytes + 1, end))):
            break
        if number == _MAX_LISTS:
            raise InvalidRequestError(f"the JSON has more than {_MAX_LISTS} `data` lists")
        kept += text[start : key.end()]
        start, left_bytes = key.end(), left_bytes - (key.end() - start)
        if cuts := (yield from _cuts(text, start, end)):
            lists[name := f"(list {number} of {_MARK})"] = DataList(text, start, cuts)
            kept += b'"%s"' % name.encode()
            start = cuts[-1].position
    kept += text[start : min(start + left_bytes, end)]
    if end - start > left_bytes or sum(map(kept.count, b",[{")) > MAX_OUTLINE_VALUES:
        raise TooLargeError(
            f"the JSON outside its `data` lists exceeds the maximum allowed, {MAX_OUTLINE_BYTES} "
            f"bytes or {MAX_OUTLINE_VALUES} values (a list that holds objects counts as outside)"
        )
    return bytes(kept), lists


def _cuts(text: Text, start: int, end: int) -> Steps[list[Cut]]:
    """Finds where to cut a list: at each window's last comma, and at its end.

    A list with an object has no cuts.
    """
    cuts: list[Cut] = []
    depth = bracket_count = 0
    for number, (position, window) in enumerate(_windows(text, start, end)):
        comma, comma_depth, length = window.rfind(b","), depth, len(window)
        if b"[" in window or b"]" in window:
            codes = np.frombuffer(window, np.uint8)
            places = np.flatnonzero((codes == ord("[")) | (codes == ord("]")))
            bracket_count += len(places)
            depths = depth + np.cumsum(np.where(codes[places] == ord("["), 1, -1))
            if (closed := np.flatnonzero(depths == 0)).size:
                depths, length = depths[: closed[0] + 1], int(places[closed[0]]) + 1
            if depths.max() > MAX_NESTING:
                raise too_deep()
            depth = int(depths[-1])
            comma_depth = depth - window.count(b"[", comma + 1) + window.count(b"]", comma + 1)
        if bracket_count >= STEP_NUMBERS or number % 8 == 0:
            bracket_count = 0
            yield
        if window.find(b"{", 0, length) >= 0:
            if position - start > MAX_OUTLINE_BYTES:  # or a list inside it could be scanned again
                raise InvalidRequestError(f"data holds an object after byte {position}")
            return []
        if depth == 0:
            return [*cuts, Cut(position + length, 0)]
        if comma >= 0:
            cuts.append(Cut(position + comma, comma_depth))
    raise InvalidRequestError(f"the body is not valid JSON: the list at byte {start} is cut short")


def _windows(text: Text, start: int, end: int) -> Iterator[tuple[int, Text]]:
    """Yields the text a window at a time, each with its position, and with strings blanked."""
    size_bytes, is_in_string = min(_FIRST_WINDOW_BYTES, STEP_BYTES), False
    while start < end:
        window, skipped_bytes = text[start : min(start + size_bytes, end)], 0
        if b"\\" in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            skipped_bytes = window.endswith(b"\\")
        if b'"' in window:
            codes = np.frombuffer(window, np.uint8)
            is_outside = np.logical_xor.accumulate(codes == ord('"')) == is_in_string
            window, is_in_string = (codes * is_outside).tobytes(), not is_outside[-1]
        elif is_in_string:
            window = b""
        yield start, window
        start, size_bytes = start + size_bytes + skipped_bytes, STEP_BYTES


def _piece(
    text: Text, start: int, end: int, depth: int, end_depth: int, datatype: str
) -> Steps[Piece]:
    """Parses one piece of a list.

    Only its first element can be longer than a window, since that would have had a cut.
    """
    lead, long_string = b"", None
    if end - start > 2 * STEP_BYTES and (
        found := _UP_TO_STRING.match(text, start, min(start + MAX_PIECE_BYTES, end))
    ):
        long_string, start = yield from _read_string(text, found.end(), end)
        # For messages, its beginning takes its place.
        lead = found[0] + orjson.dumps(long_string[:40].decode(errors="ignore") + "...")[1:-1]
    if end - start > MAX_PIECE_BYTES:
        raise InvalidRequestError(f"data has no comma for too long, from byte {start}")
    piece = (lead + memoryview(text)[start:end]).strip(b" \t\r\n")
    if not piece or piece.startswith(b"]") or piece.endswith(b"["):  # brackets would hide it
        raise InvalidRequestError(f"data is not valid JSON: a stray comma near byte {end}")
    piece = b"".join((b"[" * depth, piece, b"]" * end_depth))
    content = json_numbers.read(piece, datatype) or parse(piece, "data")
    return Piece(content, depth, end_depth, long_string)


def _read_string(text: Text, start: int, end: int) -> Steps[tuple[bytes, int]]:
    """Reads a string, from after its opening quote. Returns it in UTF-8, and where it ends."""
    content = io.BytesIO()  # which gives it up without a copy
    while text[start] != ord('"'):
        limit = min(start + STEP_BYTES + _LONGEST_CHARACTER_BYTES, end - 1)
        for _ in range(3):  # not inside a character of UTF-8
            limit -= text[limit] >> 6 == 0b10
        found = _CHARACTERS.match(text, start, limit)
        try:
            if not found or not found[0]:
                raise ValueError
            content.write(orjson.loads(b'"%s"' % found[0]).encode())
        except ValueError:
            raise InvalidRequestError(
                f"data is not valid JSON, or not valid Unicode, in the string at byte {start}"
            ) from None
        start = found.end()
        yield
    return content.getvalue(), start


def _finite_float(literal: str) -> float:
    if math.isinf(value := float(literal)):
        raise ValueError(f"the number {show(literal)} is too large for any datatype")
    return value
