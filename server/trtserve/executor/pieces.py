"""A request with more rows than any profile holds, run a piece at a time.

A piece waits in the queue in the request's own place, so other models get turns between pieces.
Whoever has taken the request out of its queue may touch it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from trtserve.compiler.validation import Fit
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.spec.tensors import Array

if TYPE_CHECKING:
    from trtserve.executor.instance import Model
    from trtserve.scheduler.requests import Request


class Pieces:
    def __init__(self, model: "Model", inputs: Mapping[str, Array], fit: Fit) -> None:
        self.inputs = inputs
        self.outputs: dict[str, Array] = {}
        self.piece_rows = fit.piece_rows
        self.done_rows = 0
        self.started_ns = self.compute_ns = 0
        self._fit = fit
        self._fitter = model.fitter
        self._max_output_bytes = model.max_output_bytes
        self._start = 0  # of the piece at hand

    @property
    def is_done(self) -> bool:
        return self.done_rows == self._fit.rows

    def cut_next(self, request: "Request") -> None:
        """If the rest is too few rows for any profile, some rows are run a second time."""
        whole = self._fit
        request.fit = self._fitter.piece(whole, whole.rows - self.done_rows)
        self._start = min(self.done_rows, whole.rows - request.fit.rows)
        rows = slice(self._start, self._start + request.fit.rows)
        request.inputs = {x: self.inputs[x].reshape(shape)[rows] for x, shape in whole.shapes}

    def add(self, request: "Request", outputs: Mapping[str, Array], span_ns: range) -> None:
        """The answer of the piece at hand, and when it ran."""
        if not self.done_rows:
            self.started_ns = span_ns.start
            wanted = {x: outputs[x] for x in request.outputs or outputs if x in outputs}
            size_bytes = sum(each[:1].nbytes for each in wanted.values()) * self._fit.rows
            if self._max_output_bytes and size_bytes > self._max_output_bytes:
                raise InvalidRequestError.of_outputs(self._max_output_bytes)
            self.outputs = {
                name: np.empty((self._fit.rows, *array.shape[1:]), array.dtype)
                for name, array in wanted.items()
            }
        end = self._start + request.fit.rows
        for name, whole in self.outputs.items():
            if name not in outputs or outputs[name].shape[1:] != whole.shape[1:]:
                raise TrtserveError(
                    f"it was run in pieces, whose shapes of output '{name}' differ. Send at most "
                    f"{self.piece_rows} rows at once"
                )
            whole[self._start : end] = outputs[name]
        self.done_rows, self.compute_ns = end, self.compute_ns + len(span_ns)
