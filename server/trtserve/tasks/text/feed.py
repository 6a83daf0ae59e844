"""Passes a call's parts through the model's queue, a few at a time. On the event loop."""

import asyncio
from typing import NamedTuple

from trtserve.errors import UnavailableError
from trtserve.executor.instance import Model
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry
from trtserve.scheduler.requests import Answer, Request
from trtserve.spec.tensors import Array
from trtserve.tasks.text.chunks import Part, Parts

_RUNS_PER_STREAM = 2  # one under way, and one to go on with


class Done(NamedTuple):
    part: Part
    output: Array
    model: Model
    answer: Answer


class Feed:
    """Another caller waits behind at most a run for each stream, and finds half the queue free."""

    def __init__(self, repository: Repository, entry: Entry, parts: Parts, output: str) -> None:
        self._repository = repository
        self._entry = entry
        self._parts = parts
        self._outputs = (output,)
        self._refused: Part | None = None
        self._sent: dict[Request, tuple[Part, float]] = {}  # each with its share of a run
        self._runs = 0.0
        self._last_may_share: bool | None = None  # None: it has yet to see the model loaded
        self._max_rows = 1  # of the largest batch that its load has tried
        self._ended: list[Request] = []
        self._has_news = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._parts or self._sent or self._refused)

    async def next(self) -> list[Done]:
        """Those that have been answered since the last call: at least one."""
        self._fill()
        await self._has_news.wait()
        self._has_news.clear()
        ended, self._ended = self._ended, []
        done = [self._collect(request) for request in ended]
        self._fill()
        return done

    def close(self) -> None:
        for request in self._sent:
            if request.reply.cancel():
                self._entry.abandon(request)
            elif not request.reply.cancelled():
                request.reply.exception()  # or asyncio would log it
        self._sent, self._ended = {}, []

    def _collect(self, request: Request) -> Done:
        part, share = self._sent.pop(request)
        self._runs -= share
        answer, model = request.reply.result(), request.model
        assert model is not None
        return Done(part, answer.outputs[self._outputs[0]], model, answer)

    def _fill(self) -> None:
        entry, model = self._entry, self._entry.loaded(None)
        stream_count = sum(
            each.info.stream_count for each in entry.copies or self._repository.devices
        )
        if model:
            self._last_may_share = model.batching.enabled
            self._max_rows = (model.batching.enabled and model.batching.max_rows) or 1
        may_share = bool(self._last_may_share)
        # Or two lists whose models take each other's place would pay for a load every few texts.
        is_evicted = model is None and self._last_may_share is not None
        queue = entry.source(None).config.queue
        max_count = max(queue.policy(queue.level_of(0)).max_size // 2, 1)
        while (
            (self._parts or self._refused)
            and len(self._sent) < max_count
            and (is_evicted or self._runs < _RUNS_PER_STREAM * stream_count)
        ):
            part, self._refused = self._refused or self._parts.take(self._max_rows), None
            try:
                self._send(part, may_share=may_share)
            except UnavailableError:
                if not self._sent:
                    raise
                self._refused = part  # until one of its own has made room
                return

    def _send(self, part: Part, *, may_share: bool) -> None:
        size_bytes = sum(array.nbytes for array in part.inputs.values())
        request = self._repository.infer(
            self._entry, part.inputs, outputs=self._outputs, size_bytes=size_bytes
        )
        rows, max_rows = request.fit.rows, request.fit.max_rows
        share = rows / max_rows if may_share and rows < max_rows else 1.0
        self._sent[request] = part, share
        self._runs += share
        request.reply.add_done_callback(lambda _: self._note(request))

    def _note(self, request: Request) -> None:
        if request in self._sent:
            self._ended.append(request)
            self._has_news.set()
