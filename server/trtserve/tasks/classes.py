"""Turns a classifier's output into the answer of /v1/classify, for text and pictures alike."""

from collections.abc import Iterator

import numpy as np

from trtserve.errors import TrtserveError
from trtserve.spec.classes import Classes
from trtserve.spec.tensors import Array


def scores_of(classes: Classes, output: Array, row_count: int) -> Array:
    """Returns the output as FP32, with a row for each input and a column for each class."""
    is_shaped = output.shape[:1] == (row_count,) and output.size and set(output.shape[2:]) <= {1}
    if not is_shaped or len(classes.labels) not in (0, output.size // row_count):
        each = f"each of its {len(classes.labels)} labels" if classes.labels else "each class"
        raise TrtserveError(
            f"output '{classes.output}' has the shape {list(output.shape)}, expected a score for "
            f"{each}, for each input"
        )
    return require_finite(output.reshape(row_count, -1))


def require_finite(rows: Array) -> Array:
    rows = rows.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        raise TrtserveError("its answer holds NaN or infinity. A higher `precision` may mend that")
    return rows


def items(classes: Classes, scores: Array, *, is_raw: bool) -> Iterator[object]:
    """Yields each input's part of the answer, in the form that vLLM gives."""
    activation = classes.activation or ("sigmoid" if scores.shape[1] == 1 else "softmax")
    for index, row in enumerate(scores):
        values = row.astype(np.float64)
        if activation == "softmax" and not is_raw:
            values = np.exp(values - values.max())
            values /= values.sum()
        elif activation == "sigmoid" and not is_raw:
            values = np.exp(-np.logaddexp(0, -values))
        label, probs = classes.label(int(row.argmax())), values.astype(np.float32)
        yield {"index": index, "label": label, "probs": probs, "num_classes": len(row)}
