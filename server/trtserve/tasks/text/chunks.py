"""Cuts a call's rows into requests that the model's profiles take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtserve.repository.text.model import TextModel
from trtserve.spec.messages import CoreRequest
from trtserve.spec.tensors import DTYPES, Array
from trtserve.tasks.text.tokens import Row

# Small enough to spread over a CPU's streams. Where larger runs pay, the scheduler joins them.
_CHUNK_TOKENS = 256


class Chunk(NamedTuple):
    indexes: list[int]  # in the call. Any further rows of the inputs only fill a fixed batch.
    spans: list[slice]  # of each row, the tokens that are pooled
    inputs: dict[str, Array]


class TextChunks:
    """Cuts token rows into requests for a fan-out.

    The longest go first, so that the streams end together, and what can't fit fails early.
    """

    def __init__(self, name: str, model: TextModel, rows: Sequence[Row]) -> None:
        self._name = name
        self._model = model
        self._rows = rows
        lengths = [len(row.ids) for row in rows]
        run_lengths = {each: model.inputs.run_length(each) for each in set(lengths)}
        self._left: dict[int, list[int]] = {each: [] for each in sorted(run_lengths.values())}
        for index, length in enumerate(lengths):
            self._left[run_lengths[length]].append(index)

    def __bool__(self) -> bool:
        return bool(self._left)

    def take(self, max_rows: int) -> tuple[Chunk, CoreRequest]:
        """Returns a chunk of at most so many rows, unless its profile demands more."""
        run_length, left = next(reversed(self._left.items()))
        wanted = min(len(left), max(_CHUNK_TOKENS // run_length, 1), max_rows)
        run_rows = self._model.inputs.run_rows(run_length, wanted)
        indexes, left[:run_rows] = left[:run_rows], []
        if not left:
            del self._left[run_length]
        rows = [self._rows[index] for index in indexes]
        spans = [slice(row.skipped_count, len(row.ids)) for row in rows]
        rows += rows[-1:] * (run_rows - len(rows))
        inputs, outputs = self._inputs(rows, run_length), (self._model.output,)
        size_bytes = sum(array.nbytes for array in inputs.values())
        request = CoreRequest(self._name, inputs, outputs=outputs, size_bytes=size_bytes)
        return Chunk(indexes, spans, inputs), request

    def _inputs(self, rows: list[Row], length: int) -> dict[str, Array]:
        inputs = {}
        for name, datatype in self._model.inputs.datatypes.items():
            filler = self._model.pad_id if name == "input_ids" else 0
            array = inputs[name] = np.full((len(rows), length), filler, DTYPES[datatype])
            for line, row in zip(array, rows, strict=True):
                values = {"input_ids": row.ids, "attention_mask": 1}.get(name, row.type_ids)
                if name == "position_ids":
                    values = _positions(row.ids, self._model.first_position)
                if values is not None:
                    line[: len(row.ids)] = values
        return inputs


def _positions(ids: Array, first: int) -> Array:
    """Returns `position_ids` that count from `first`. If that is above 0, they skip padding."""
    if first == 0:
        return np.arange(len(ids))
    pad_id = first - 1
    is_text = ids != pad_id
    positions: Array = np.cumsum(is_text) * is_text + pad_id
    return positions
