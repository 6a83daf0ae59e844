"""Triton's classification extension: an output's largest values, as `value:index[:label]`."""

import math
from collections.abc import Sequence

import numpy as np

from trtserve.errors import InvalidRequestError
from trtserve.spec.tensors import DATATYPES, FLOAT_DATATYPES, Array

MAX_CLASSES = 1_000_000
_LEAST_SIFTED_WIDTH = 512  # below it, sorting whole rows at once is as fast


def classify(name: str, array: Array, count: int, labels: Sequence[str], *, by_row: bool) -> Array:
    """Returns an output's `count` largest values as text.

    Of equal values the first comes first, and NaN comes last.
    """
    datatype = DATATYPES[array.dtype]
    if datatype in ("BOOL", "BYTES"):
        raise InvalidRequestError(
            f"output '{name}': class result not available for output due to unsupported type "
            f"'{datatype}'"
        )
    lead = array.shape[:1] if by_row else ()
    rows = array.reshape(math.prod(lead), math.prod(array.shape[len(lead) :]))
    count = min(count, rows.shape[1])
    if max(rows.shape[1], len(rows) * count) > MAX_CLASSES:
        raise InvalidRequestError(
            f"classification output tensor too large: '{name}' has {rows.shape[1]} classes, and "
            f"{len(rows) * count} are asked for in all; expected at most {MAX_CLASSES} of each"
        )
    is_float = datatype in FLOAT_DATATYPES
    rows = rows.astype(np.float32) if datatype in ("FP16", "BF16") else rows
    # Inverting an integer's bits reverses the order, and can't overflow as negating can.
    order = _places_of_least(-rows if is_float else ~rows, count)
    values = np.take_along_axis(rows, order, axis=1)
    texts = []
    for value, index in zip(values.ravel().tolist(), order.ravel().tolist(), strict=True):
        text = f"{value:f}:{index}" if is_float else f"{value}:{index}"
        has_label = index < len(labels) and labels[index]
        texts.append((f"{text}:{labels[index]}" if has_label else text).encode())
    return np.array(texts, dtype=object).reshape(*lead, count)


def _places_of_least(rows: Array, count: int) -> Array:
    """Returns the indexes of each row's least values, in order.

    This may run on the event loop, so of a long row only the few that can be wanted are sorted.
    """
    if rows.shape[1] < max(_LEAST_SIFTED_WIDTH, 2 * count):
        return np.argsort(rows, axis=1, kind="stable")[:, :count]
    order = np.empty((len(rows), count), np.intp)
    for index, row in enumerate(rows):
        bound = np.partition(row, count - 1)[count - 1]
        places = np.flatnonzero(~(row > bound))  # not `<=`: the bound may be NaN
        order[index] = places[np.argsort(row[places], kind="stable")[:count]]
    return order
