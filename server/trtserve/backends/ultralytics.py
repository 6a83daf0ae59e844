"""Passes on the metadata that Ultralytics puts in its ONNX files and before its engines.

Its client reads that from the model's config as a Python literal, and some versions evaluate it,
and then the text under some of its keys too. So nothing is passed on as the file has it.
"""

import ast
import math
from collections.abc import Mapping

_EVALUATED_KEYS = frozenset({"imgsz", "names", "kpt_shape", "kpt_names", "args", "end2end"})
_MAX_CHARACTERS = 1 << 22


def as_literal(metadata: Mapping[str, object]) -> str | None:
    """Returns the metadata as a safe Python literal, or None unless it names classes."""
    if "names" not in metadata:
        return None
    fresh: dict[str, object] = {}
    for key, value in metadata.items():
        if key in _EVALUATED_KEYS or key in ("stride", "batch", "channels"):
            value = _parsed(value) if isinstance(value, str) else value
            if value is None or isinstance(value, str):
                continue
        try:
            fresh[key] = _plain(value)
        except (ValueError, RecursionError):
            continue
    return repr(fresh)


def _parsed(text: str) -> object:
    try:
        return ast.literal_eval(text) if len(text) <= _MAX_CHARACTERS else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _plain(value: object) -> object:
    """Returns a value as plain data, or raises ValueError.

    Only what reads back from its `repr`. JSON has made text of the classes' numbers.
    """
    if isinstance(value, dict):
        return {_key(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_number = isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)
    if is_number or value is None or isinstance(value, str):
        return value
    raise ValueError("not plain data")


def _key(key: object) -> int | str:
    return int(text) if (text := str(key)).isascii() and text.isdecimal() else text
