"""Parses JSON: a small text at once, and a large one's `data` lists a piece at a time.

The pieces keep the time of each step, and the memory in Python objects, from growing with the text.
"""

import json
import math
import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.protocol.json_data import MAX_NESTING, show
from trtserve.protocol.steps import STEP_BYTES, Steps

Text = bytes | bytearray

MAX_OUTLINE_BYTES = 1 << 20  # the JSON without its `data` lists
_MAX_LISTS = 1 << 12
_MARK = secrets.token_hex(12)  # so that no caller's string is taken for a list's stand-in

_INSIDE_STRING = rb'(?:[^"\\]++|\\.)*+'
_STRING = re.compile(b'"' + _INSIDE_STRING + b'"', re.S)
_UP_TO_QUOTE = re.compile(_INSIDE_STRING, re.S)
_UP_TO_DATA = re.compile(rb'(?:[^"]++|"(?!data"\s*+:\s*+\[)' + _INSIDE_STRING + b'")*+', re.S)
_DATA_KEY = re.compile(rb'"data"\s*+:\s*+(?=\[)')
_BEFORE_STRING = re.compile(rb'(?:[\s\[]|\]\s*+,)*+"')
# A string counts once what follows it is seen, since it may be the next key.
_STRINGS = re.compile(rb'(?:[^"}]++|"' + _INSIDE_STRING + rb'"(?=\s*+[,\]]))*+', re.S)
_AFTER_ELEMENT = re.compile(rb"\s*+[,\]]")


class DataList(NamedTuple):
    """One that hasn't been parsed. Each piece but the last ends at a comma between elements."""

    text: Text
    start: int
    ends: list[int]

    @property
    def size_bytes(self) -> int:
        return self.ends[-1] - self.start

    def pieces(self) -> Iterator[tuple[list[Any], int, int]]:
        """Each as a list of its own, with how many lists were open at its start and at its end."""
        start, depth = self.start, 0
        for end in self.ends:
            piece = bytes(self.text[start:end]).strip(b" \t\r\n")
            brackets = _outside_strings(piece)
            end_depth = depth + brackets.count(b"[") - brackets.count(b"]")
            if end_depth > MAX_NESTING:
                raise InvalidRequestError(f"data is nested more than {MAX_NESTING} deep")
            is_open = end != self.ends[-1]
            if not piece or piece[0] in b"]," or piece[-1] in b"[," or (end_depth > 0) != is_open:
                raise InvalidRequestError(f"data is not valid JSON near byte {end}")
            yield parse(b"[" * depth + piece + b"]" * end_depth, "data"), depth, end_depth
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
    """The text up to `end`, with a string in place of each `data` list; and the lists by those."""
    parts: list[Text] = []
    lists: dict[str, DataList] = {}
    start, left_bytes = 0, MAX_OUTLINE_BYTES
    while key := _DATA_KEY.match(
        text, _end_of(_UP_TO_DATA, text, start, min(start + left_bytes, end)), end
    ):
        ends = yield from _cuts(text, key.end(), end)
        name = f"{_MARK}{len(lists)}"
        lists[name] = DataList(text, key.end(), ends)
        parts += [text[start : key.end()], b'"%s"' % name.encode()]
        start, left_bytes = ends[-1], max(left_bytes - len(parts[-2]), 0)
        if len(lists) > _MAX_LISTS:
            raise InvalidRequestError(f"the JSON has more than {_MAX_LISTS} `data` lists")
    if end - start > left_bytes:
        raise TooLargeError(
            f"the JSON outside its `data` lists exceeds the maximum allowed, {MAX_OUTLINE_BYTES} "
            "bytes"
        )
    return b"".join([*parts, text[start:end]]), lists


def _cuts(text: Text, start: int, end: int) -> Steps[list[int]]:
    """Where the list that starts there can be cut, and last its end."""
    has_strings = _BEFORE_STRING.match(text, start, min(start + STEP_BYTES, end))
    cuts: list[int] = []
    position = start
    while True:
        limit = min(position + STEP_BYTES, end)
        if has_strings:
            stop, is_over = yield from _past_strings(text, position, limit, end)
            gap = text.rfind(b'"', position, stop) + 1 or position  # after the last of them
        else:
            stops = (text.find(each, position, limit) for each in (b"}", b'"'))
            stop, gap = min((each for each in stops if each >= 0), default=limit), position
            is_over = stop < limit or stop == end
        if is_over:
            return _closed(text, cuts, start, stop)
        if (comma := text.rfind(b",", gap, stop)) < 0 and gap > position:
            comma = text.find(b",", gap, min(gap + STEP_BYTES, end))
            if comma < 0 or b'"' in text[gap:comma] or b"}" in text[gap:comma]:
                return _closed(
                    text, cuts, start, _end_of(_STRINGS, text, gap, min(gap + STEP_BYTES, end))
                )
        if comma < 0:
            raise InvalidRequestError(
                f"data has no comma in the {STEP_BYTES} bytes from {position}"
            )
        cuts.append(comma)
        position = comma + 1
        if has_strings or len(cuts) % 64 == 0:
            yield


def _past_strings(text: Text, position: int, limit: int, end: int) -> Steps[tuple[int, bool]]:
    """How far whole elements reach, and whether the list has ended before that."""
    stop = _end_of(_STRINGS, text, position, limit)
    if stop == limit or text[stop] != ord('"'):
        return stop, stop < limit or stop == end
    closing = stop + 1  # a string that crosses the limit, or a key
    while closing < end and text[closing] != ord('"'):
        reached = _end_of(_UP_TO_QUOTE, text, closing, min(closing + STEP_BYTES, end))
        closing = reached if reached > closing else end
        if closing - stop > STEP_BYTES:
            yield
    is_element = _AFTER_ELEMENT.match(text, closing + 1, min(closing + STEP_BYTES, end))
    return (closing + 1, False) if is_element else (stop, True)


def _closed(text: Text, cuts: list[int], start: int, stop: int) -> list[int]:
    """The last cut may have been made at the comma that follows the list."""
    last = text.rfind(b"]", max(start, stop - 4 * STEP_BYTES), stop) + 1
    if not last or text[last:stop].strip(b" \t\r\n") not in (b"", b","):
        raise InvalidRequestError(
            f"data is not a list of only numbers, or only strings, or is cut short at byte {stop}"
        )
    return [*(cut for cut in cuts if cut < last), last]


def _outside_strings(piece: bytes) -> bytes:
    return _STRING.sub(b"", piece) if b"\\" in piece else b"".join(piece.split(b'"')[::2])


def _end_of(pattern: re.Pattern[bytes], text: Text, start: int, end: int) -> int:
    found = pattern.match(text, start, end)
    assert found is not None, "it matches nothing too"
    return found.end()


def _finite_float(literal: str) -> float:
    if math.isinf(value := float(literal)):
        raise ValueError(f"the number {show(literal)} is too large for any datatype")
    return value
