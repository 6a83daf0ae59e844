"""Reads a JSON list of numbers into an array with simdjson, making no Python object for any number.

It only ever agrees with `json_data`, or declines. Every refusal is left to that module.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from trtserve.spec.tensors import DTYPES, FLOAT_DATATYPES, Array

try:
    from simdjson import Parser
except ImportError:  # it has no wheel for some platforms
    HAS_SIMDJSON = False
else:
    HAS_SIMDJSON = True

# simdjson refuses a fraction as an integer, and any value that the buffer's type can't hold.
_BUFFER_TYPES: dict[str, tuple[Literal["d", "i", "u"], type]] = {
    **{name: ("i", np.int64) for name in DTYPES if name.startswith("INT")},
    **{name: ("u", np.uint64) for name in DTYPES if name.startswith("UINT")},
    **dict.fromkeys(FLOAT_DATATYPES, ("d", np.float64)),
}
_FEW_EXPONENTS = 16
_MAX_FP32 = float(np.finfo(np.float32).max)


class Numbers(NamedTuple):
    flat: Array  # in the datatype, or one that casts to it as `json_data` rounds
    lengths: list[list[int]]  # of its lists, by level. They may be ragged.


def read(text: bytes, datatype: str) -> Numbers | None:
    """Parses a list, or returns None unless all are finite numbers that fit, at one depth."""
    if not HAS_SIMDJSON or datatype not in _BUFFER_TYPES or _may_be_slow(text):
        return None
    code, wide_type = _BUFFER_TYPES[datatype]
    try:
        # A parser that was kept would hold its buffers, and be barred while any of its lists lived.
        outer: Any = Parser().parse(text)
        wide: Array = np.frombuffer(outer.as_buffer(of_type=code), wide_type)
        lengths = _lengths(outer, text)
    except (ValueError, TypeError, RuntimeError):
        return None
    return None if (flat := _narrowed(wide, datatype)) is None else Numbers(flat, lengths)


def _may_be_slow(text: bytes) -> bool:
    """Tells whether a number may have over 19 significant digits and a large exponent.

    Such a one takes simdjson 500 times as long as usual.
    """
    if b"E" not in text:  # most texts have few exponents, or none, which are looked at one by one
        end = -1
        for _ in range(_FEW_EXPONENTS):
            if (end := text.find(b"e", end + 1)) < 0:
                return False
            if len(text[text.rfind(b",", 0, end) + 1 : end].translate(None, b"[-. \n")) > 19:
                break
    codes = np.frombuffer(text, np.uint8)
    starts_run = codes - ord(".") <= ord("9") - ord(".")  # lower codes wrap around
    for shift in (1, 2, 4, 8, 4):  # to runs of 20 digits and points
        starts_run = starts_run[:-shift] & starts_run[shift:]
    starts_run &= codes[: len(starts_run)] > ord("0")
    return bool(starts_run.any())


def _narrowed(wide: Array, datatype: str) -> Array | None:
    if datatype not in FLOAT_DATATYPES:
        narrow = wide.astype(DTYPES[datatype], copy=False)
        return narrow if (narrow == wide).all() else None
    if datatype == "FP32" and wide.size and max(wide.max(), -wide.min()) <= _MAX_FP32:
        return wide
    with np.errstate(all="ignore"):
        if datatype == "BF16":  # rounded twice, as in `json_data`
            wide = wide.astype(np.float32)
        narrow = wide.astype(DTYPES[datatype], copy=False)
        return narrow if np.isfinite(narrow).all() else None


def _lengths(outer: Any, text: bytes) -> list[list[int]]:
    """Returns the lists' lengths by level, since `as_buffer` flattens any nesting.

    Raises TypeError if a number stands beside a list.
    """
    lists: Iterable[Any] = [outer]
    lengths = [[len(outer)]]
    if text.find(b"[", 1) < 0:
        return lengths
    unseen_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("["))) - 1
    while unseen_count:
        unseen_count -= sum(lengths[-1])
        inner = chain.from_iterable(lists)
        lists = list(inner) if unseen_count else inner  # the last level, the largest, isn't kept
        lengths.append(list(map(len, lists)))
    return lengths
