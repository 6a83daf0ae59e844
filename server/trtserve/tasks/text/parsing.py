"""Parses a text route's body: a small one at once, and a large one in short steps."""

import re
from typing import Any

import orjson

from trtserve.errors import InvalidRequestError, TooLargeError
from trtserve.protocol.json_text import Text, parse
from trtserve.protocol.steps import STEP_BYTES, Steps

# Of one text. No more of it is ever looked at, so a longer one needn't be kept whole.
MAX_CHARACTERS = 1 << 20

_AT_ONCE_BYTES = 4 * STEP_BYTES
_MAX_VALUES = 1 << 15  # apart from the whole numbers in lists
_MAX_NUMBERS = 1 << 21
_MAX_DEPTH = 32
_VALUE_COST_BYTES = 256  # the time for a value, as so many bytes of a string

_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb"[\w.+-]{1,400}+")
_NUMBERS = re.compile(rb"(?:[ \t\r\n]*+-?+\d++[ \t\r\n]*+,)++")
# It stops short of an escape, or a surrogate pair, that isn't whole.
_CHARACTERS = re.compile(
    rb'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w(?:\\u[dD][c-fC-F]\w\w|(?=[^\\]|\\[^u]|\\u\w{4}))'
    rb"|\\u(?![dD][89abAB])\w{4})*+"
)


def parse_in_steps(body: Text) -> Steps[Any]:
    if len(body) <= _AT_ONCE_BYTES:
        return parse(body)
    parser = _Parser(body)
    document = yield from parser.value(depth=0)
    if (yield from parser.peek()):
        raise parser.fault("nothing more")
    return document


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


class _Parser:
    """Parses JSON in steps.

    It finds the structure, and leaves strings and numbers to the usual parser.
    """

    def __init__(self, body: Text) -> None:
        self._body = body
        self._at = self._step_start = 3 * body.startswith(b"\xef\xbb\xbf")
        self._value_count = self._number_count = 0

    def fault(self, expected: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"the body is not valid JSON: expected {expected} at byte {self._at}"
        )

    def peek(self) -> Steps[Text]:
        """Returns the next byte that isn't a space, or nothing at the end."""
        while True:
            if self._at - self._step_start >= STEP_BYTES:
                self._step_start = self._at
                yield
            if len(self._take(_SPACE)) < STEP_BYTES:
                return self._body[self._at : self._at + 1]

    def value(self, depth: int) -> Steps[Any]:
        self._value_count += 1
        self._step_start -= _VALUE_COST_BYTES
        if self._value_count > _MAX_VALUES or self._number_count > _MAX_NUMBERS:
            raise _too_many()
        if depth > _MAX_DEPTH:
            raise InvalidRequestError("the JSON is nested too deep")
        if (yield from self._skip(b'"')):
            return (yield from self._string())
        if (yield from self._skip(b"[")):
            return (yield from self._list(depth + 1))
        if (yield from self._skip(b"{")):
            return (yield from self._object(depth + 1))
        try:
            return orjson.loads(self._take(_SCALAR))
        except orjson.JSONDecodeError:
            raise self.fault("a value") from None

    def _list(self, depth: int) -> Steps[list[Any]]:
        values: list[Any] = []
        while not (yield from self._ends(b"]", is_first=not values)):
            while run := self._take(_NUMBERS):
                values += (numbers := parse(b"[%s]" % run[:-1]))
                self._number_count += len(numbers)
                if self._number_count > _MAX_NUMBERS:
                    raise _too_many()
                yield from self.peek()
            values.append((yield from self.value(depth)))
        return values

    def _object(self, depth: int) -> Steps[dict[str, Any]]:
        members: dict[str, Any] = {}
        while not (yield from self._ends(b"}", is_first=not members)):
            if not (yield from self._skip(b'"')):
                raise self.fault("a key")
            key = yield from self._string()
            if not (yield from self._skip(b":")):
                raise self.fault("a colon")
            members[key] = yield from self.value(depth)
        return members

    def _string(self) -> Steps[str]:
        """Reads a string, from after its opening quote.

        Of a text that is too long, it keeps only enough to show that. A picture is kept whole.
        """
        pieces, count = list[str](), 0
        while not self._body.startswith(b'"', self._at):
            if pieces:
                yield
            end = self._at + STEP_BYTES
            for _ in range(3):  # not inside a character of UTF-8
                end -= end < len(self._body) and self._body[end] >> 6 == 0b10
            if not (run := self._take(_CHARACTERS, end)):
                raise self.fault("the rest of a string")
            piece = parse(b'"%s"' % run, f"the string before byte {self._at}")
            if count <= MAX_CHARACTERS or is_data_url(pieces[0]):
                pieces.append(piece)
                count += len(piece)
        self._at += 1
        return "".join(pieces)

    def _ends(self, bracket: bytes, *, is_first: bool) -> Steps[bool]:
        if (yield from self._skip(bracket)):
            return True
        if is_first or (yield from self._skip(b",")):
            return False
        raise self.fault(f"a comma or {bracket.decode()}")

    def _skip(self, byte: bytes) -> Steps[bool]:
        is_next = (yield from self.peek()) == byte
        self._at += is_next
        return is_next

    def _take(self, pattern: re.Pattern[bytes], end: int = 0) -> bytes:
        found = pattern.match(self._body, self._at, end or self._at + STEP_BYTES)
        self._at = found.end() if found else self._at
        return found[0] if found else b""


def _too_many() -> TooLargeError:
    return TooLargeError(
        f"the JSON exceeds the maximum allowed, {_MAX_NUMBERS} token ids or {_MAX_VALUES} other "
        "values. Send less at once"
    )
