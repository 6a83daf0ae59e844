"""Triton's two kinds of error: one to raise, and one to answer with."""

from __future__ import annotations

from enum import IntEnum


class TritonModelException(Exception):  # noqa: N818
    pass


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    _is_models_own = True

    def __init__(self, message: str | bytes, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message = as_text("message", message) if type(message) is bytes else str(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def as_text(name: str, value: object) -> str:
    """Takes bytes too, as Triton does. A name that is read from a tensor comes as those."""
    require_type(name, value, str, bytes)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def require_type(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        expected = " or ".join(each.__name__ for each in types)
        raise TypeError(f"{name} is of type {type(value).__name__}, expected {expected}")
