"""Turns a model's output into vectors or scores. It may run in a thread."""

import numpy as np

from trtserve.errors import TrtserveError
from trtserve.repository.text.layers import normalized
from trtserve.repository.text.model import TextModel
from trtserve.repository.text.settings import CONFIG
from trtserve.spec.embedding import PoolingMode
from trtserve.spec.tensors import Array
from trtserve.tasks.classes import require_finite, scores_of
from trtserve.tasks.text.chunks import Chunk
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.requests import Embed


def require_answerable(model: TextModel, call: Embed) -> None:
    """Refuses `normalize: false` for a model that normalises its vectors."""
    assert model.vectors is not None
    if model.vectors.settings.normalize.value and call.normalize is False:
        raise FieldError(
            f"{call.normalize_key}: false isn't supported, since this model's vectors have length "
            "1. Set `text.normalize: false` in its config",
            call.normalize_key,
        )


def vectors(model: TextModel, call: Embed, chunk: Chunk, output: Array) -> Array:
    """Makes vectors of an output, by those of the model's steps that its graph hasn't done."""
    assert model.vectors is not None
    settings, embedding = model.vectors.settings, model.vectors.embedding
    leading = chunk.inputs["input_ids"].shape[: 1 if embedding.is_pooled else 2]
    if output.shape[:-1] != leading:
        each = "text" if embedding.is_pooled else "token"
        raise _misshapen(model, output, f"a vector for each {each}")
    rows = output[: len(chunk.indexes)]
    rows = require_finite(
        rows if embedding.is_pooled else _pooled(settings.pooling.value, chunk, rows)
    )
    for layer in model.vectors.layers:
        if layer.in_width not in (None, rows.shape[1]):
            raise _misshapen(model, output, f"{layer.in_width} values for {layer.module.kind}")
        rows = require_finite(layer.apply(rows))
    if settings.normalize.value and not embedding.is_normalized:
        rows = normalized(rows)

    width = rows.shape[1]
    if call.dimensions and call.dimensions > width:
        raise FieldError(
            f"dimensions: got {call.dimensions}, expected at most the model's {width}", "dimensions"
        )
    own_width = settings.truncate_dim.value if settings.truncate_dim else width
    rows = rows[:, : call.dimensions or own_width]
    # OpenAI normalises again after `dimensions`. sentence-transformers doesn't after its own cut.
    is_asked = call.dimensions or settings.normalize.origin == CONFIG
    if call.normalize or (settings.normalize.value and is_asked and rows.shape[1] < width):
        rows = normalized(rows)
    return rows


def logits(model: TextModel, chunk: Chunk, output: Array) -> Array:
    """Returns a column with one logit for each pair.

    The sigmoid of two's difference is their softmax.
    """
    if output.shape not in [(len(chunk.inputs["input_ids"]), *x) for x in ((), (1,), (2,))]:
        raise _misshapen(model, output, "one or two logits for each pair")
    rows = require_finite(output.reshape(len(output), -1)[: len(chunk.indexes)])
    return rows if rows.shape[1] == 1 else rows[:, 1:] - rows[:, :1]


def scores(model: TextModel, chunk: Chunk, output: Array) -> Array:
    assert model.classes is not None
    return scores_of(model.classes, output, len(chunk.inputs["input_ids"]))[: len(chunk.indexes)]


def _pooled(modes: tuple[PoolingMode, ...], chunk: Chunk, output: Array) -> Array:
    rows = []
    for tokens, span in zip(output, chunk.spans, strict=True):
        own = tokens[span].astype(np.float32, copy=False)
        rows.append(np.concatenate([_pool(mode, own, span) for mode in modes]))
    return np.stack(rows)


def _pool(mode: PoolingMode, tokens: Array, span: slice) -> Array:
    match mode:
        case "first":
            vector = tokens[0]
        case "last":
            vector = tokens[-1]
        case "max":
            vector = tokens.max(axis=0)
        case "mean":
            vector = tokens.mean(axis=0)
        case "mean_sqrt_length":
            vector = tokens.sum(axis=0) / len(tokens) ** 0.5
        case "weighted_mean":  # by each token's place in the whole text, from 1
            weights = np.arange(span.start + 1, span.stop + 1, dtype=np.float32)
            vector = weights @ tokens / weights.sum()
    return np.asarray(vector)


def _misshapen(model: TextModel, output: Array, expected: str) -> TrtserveError:
    return TrtserveError(
        f"output '{model.output}' has the shape {list(output.shape)}, expected {expected}"
    )
