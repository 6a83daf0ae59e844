"""From a model's output to vectors or scores. It may run in a thread."""

import numpy as np

from trtserve.errors import TrtserveError
from trtserve.repository.text_model import TextModel
from trtserve.tasks.text_parts import Part
from trtserve.tasks.text_requests import FieldError
from trtserve.tensors import Array

_LEAST_NORM = 1e-12  # as in torch.nn.functional.normalize


def vectors(model: TextModel, part: Part, output: Array, dimensions: int | None) -> Array:
    assert model.embedding is not None
    is_pooled = output.ndim == 2
    leading = part.inputs["input_ids"].shape[: 1 if is_pooled else 2]
    if output.shape[:-1] != leading:
        raise _misshapen(model, output, "a vector for each text or for each token")
    rows = _finite(output[: len(part.indexes)] if is_pooled else _pooled(model, part, output))
    width = rows.shape[1]
    if (dimensions := dimensions or width) > width:
        raise FieldError(
            f"dimensions: got {dimensions}, expected at most the model's {width}", "dimensions"
        )
    rows = rows[:, :dimensions]
    if model.config.normalize and (dimensions < width or not model.embedding.is_normalized):
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _LEAST_NORM)
    return rows


def logits(model: TextModel, part: Part, output: Array) -> Array:
    """One for each pair, as a column. The sigmoid of two's difference is their softmax."""
    if output.shape not in [(len(part.inputs["input_ids"]), *x) for x in ((), (1,), (2,))]:
        raise _misshapen(model, output, "one or two logits for each pair")
    rows = _finite(output.reshape(len(output), -1)[: len(part.indexes)])
    return rows if rows.shape[1] == 1 else rows[:, 1:] - rows[:, :1]


def _pooled(model: TextModel, part: Part, output: Array) -> Array:
    if model.config.pooling == "first":
        return output[: len(part.indexes), 0]
    pairs = zip(output, part.lengths, strict=False)
    return np.stack([tokens[:length].astype(np.float32).mean(axis=0) for tokens, length in pairs])


def _finite(rows: Array) -> Array:
    rows = rows.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        raise TrtserveError("its answer holds NaN or infinity. A higher `precision` may mend that")
    return rows


def _misshapen(model: TextModel, output: Array, expected: str) -> TrtserveError:
    return TrtserveError(
        f"output '{model.output}' has the shape {list(output.shape)}, expected {expected}"
    )
