"""Fan-out: one call that becomes many requests, such as a long list of texts or too many rows.

Each chunk is an ordinary request, so it takes its turn among other callers', and holds nothing of
the device between runs. All of it runs on the event loop.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from trtserve.core.core import Core
from trtserve.errors import InvalidRequestError, TrtserveError, UnavailableError
from trtserve.spec.messages import Answer, CoreRequest, Receipt, Split
from trtserve.spec.tensors import Array

C = TypeVar("C")
C_co = TypeVar("C_co", covariant=True)

_RUNS_PER_STREAM = 2  # one under way, and one to go on with


class Chunks(Protocol[C_co]):
    """Cuts a call into requests. It is true while any are left."""

    def __bool__(self) -> bool: ...

    def take(self, max_rows: int) -> tuple[C_co, CoreRequest] | None:
        """Returns the next chunk with its request, or None if an answer must come first."""


class Sender(Protocol):
    """What a fan-out needs of the core's client."""

    core: Core

    def submit(self, request: CoreRequest) -> tuple[asyncio.Future[Answer], Receipt]: ...

    def abort(self, request_id: int) -> None: ...


class _ReplacedError(Exception):
    """A chunk was answered by another revision than the call was prepared for."""


@contextmanager
def unless_replaced(core: Core, name: str, version: str | None, revision: int) -> Iterator[None]:
    """Ends the block quietly if a reload has replaced the model, so that the call can start again.

    So no answer mixes two models, and no call fails for what only the old one would have taken.
    """
    try:
        yield
    except _ReplacedError:
        return
    except TrtserveError:
        if core.revision(name, version) in (None, revision):
            raise


class FanOut(Generic[C]):
    """Passes a call's chunks through a model's queue, a few at a time, and collects their answers.

    Another caller waits behind at most a run for each stream, and finds half the queue free.
    Leaving its `with` aborts the chunks that are still out.
    """

    def __init__(
        self, sender: Sender, name: str, version: str | None, chunks: Chunks[C], revision: int
    ) -> None:
        self._sender = sender
        self._model = name, version
        self._chunks = chunks
        self._revision = revision
        self._refused: tuple[C, CoreRequest] | None = None
        # Each with its request's id and its share of a run.
        self._sent: dict[asyncio.Future[Answer], tuple[C, int, float]] = {}
        self._ended: list[asyncio.Future[Answer]] = []
        self._has_news = asyncio.Event()
        self._runs = 0.0
        self._is_batched: bool | None = None  # None: it has yet to see the model loaded
        self._max_rows = 1
        self._started_ns = time.monotonic_ns()
        self._first: Answer | None = None  # without its outputs
        self._answer_count = 0
        self.has_run = False  # any chunk, on any revision

    def __bool__(self) -> bool:
        return bool(self._chunks or self._sent or self._refused)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        for answer, (_, request_id, _) in self._sent.items():
            self._sender.abort(request_id)
            if not answer.cancel() and not answer.cancelled():
                answer.exception()  # or asyncio would log it
        self._sent, self._ended = {}, []

    async def next(self) -> list[tuple[C, Answer]]:
        """Waits, and returns the chunks that have been answered since the last call."""
        self._fill()
        await self._has_news.wait()
        self._has_news.clear()
        ended, self._ended = self._ended, []
        answered = [self._collect(each) for each in ended]
        self._fill()
        return answered

    def answer(self, outputs: Mapping[str, Array]) -> Answer:
        """Returns an answer for the whole call, with its times, once all chunks are in."""
        assert self._first is not None
        whole = replace(self._first, outputs=outputs)
        if self._answer_count > 1:
            whole.compute_ns = max(time.monotonic_ns() - self._started_ns - whole.queue_ns, 0)
        return whole

    def _collect(self, future: asyncio.Future[Answer]) -> tuple[C, Answer]:
        chunk, _, share = self._sent.pop(future)
        self._runs -= share
        if (error := future.exception()) is not None:
            raise error.again() if isinstance(error, TrtserveError) else error
        self.has_run = True
        if (answer := future.result()).revision != self._revision:
            raise _ReplacedError
        self._first = self._first or replace(answer, outputs={})
        self._answer_count += 1
        return chunk, answer

    def _fill(self) -> None:
        if not (self._chunks or self._refused):
            return
        capacity = self._sender.core.capacity(*self._model)
        if capacity.is_batched is not None:
            self._is_batched, self._max_rows = capacity.is_batched, capacity.batch_rows
        # Or two calls whose models evict each other would pay for a load every few chunks.
        is_evicted = capacity.is_batched is None and self._is_batched is not None
        while (
            (self._chunks or self._refused)
            and len(self._sent) < max(capacity.max_queue_size // 2, 1)
            and (is_evicted or self._runs < _RUNS_PER_STREAM * capacity.stream_count)
            and (taken := self._refused or self._chunks.take(self._max_rows))
        ):
            self._refused = None
            taken[1].awaits_receipt = bool(self._chunks or self._sent)
            try:
                answer, receipt = self._sender.submit(taken[1])
            except UnavailableError:
                if not self._sent:
                    raise
                self._refused = taken  # until one of its own has made room
                return
            share = receipt.run_share if self._is_batched else 1.0
            self._sent[answer] = taken[0], taken[1].id, share
            self._runs += share
            answer.add_done_callback(self._note)

    def _note(self, answer: asyncio.Future[Answer]) -> None:
        if answer in self._sent:
            self._ended.append(answer)
            self._has_news.set()


class RowSlices:
    """Cuts a request with more rows than any profile holds into slices, and joins their outputs.

    The first slice goes alone. It meets the request's timeout and the queue's limits, and shows
    how large the whole answer will be.
    """

    def __init__(self, whole: CoreRequest, split: Split, max_output_bytes: int) -> None:
        self.outputs: dict[str, Array] = {}
        self._whole = whole
        self._split = split
        self._inputs = {name: whole.inputs[name].reshape(shape) for name, shape in split.shapes}
        self._row_count = split.shapes[0][1][0]
        self._max_output_bytes = max_output_bytes
        self._sent_rows = 0
        self._has_begun = False

    def __bool__(self) -> bool:
        return self._sent_rows < self._row_count

    def take(self, max_rows: int) -> tuple[slice, CoreRequest] | None:
        start, split = self._sent_rows, self._split
        if start and not self._has_begun:
            return None
        rows = slice(start, start + split.slice_rows)
        if rows.stop >= self._row_count:
            rows = slice(self._row_count - split.last_rows, self._row_count)
        self._sent_rows = rows.stop
        inputs = {name: array[rows] for name, array in self._inputs.items()}
        return rows, self._whole.renewed(
            inputs=inputs,
            size_bytes=sum(each.nbytes for each in inputs.values()),
            is_slice=True,
            is_continuation=self._has_begun or self._whole.is_continuation,
            arrived_ns=0 if self._has_begun else split.arrived_ns,
        )

    def add(self, rows: slice, answer: Answer) -> None:
        """Copies a slice's outputs into their place."""
        outputs = answer.outputs
        if not self._has_begun:
            self._has_begun = True
            wanted = {x: outputs[x] for x in self._whole.outputs or outputs if x in outputs}
            size_bytes = sum(each[:1].nbytes for each in wanted.values()) * self._row_count
            if size_bytes > self._max_output_bytes:
                raise InvalidRequestError.of_outputs(self._max_output_bytes)
            self.outputs = {
                name: np.empty((self._row_count, *array.shape[1:]), array.dtype)
                for name, array in wanted.items()
            }
        for name, whole in self.outputs.items():
            if name not in outputs or outputs[name].shape[1:] != whole.shape[1:]:
                raise TrtserveError(
                    f"it was run in pieces, whose shapes of output '{name}' differ. Send at most "
                    f"{self._split.slice_rows} rows at once"
                )
            whole[rows] = outputs[name]
