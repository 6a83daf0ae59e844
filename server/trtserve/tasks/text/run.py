"""One call for embeddings or reranking, from its texts to its numbers. On the event loop."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.executor.instance import Model
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry
from trtserve.repository.text.model import TextModel
from trtserve.scheduler.requests import Answer
from trtserve.spec.tensors import Array
from trtserve.tasks.text import outputs as text_outputs
from trtserve.tasks.text.chunks import Parts
from trtserve.tasks.text.feed import Done, Feed
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.requests import Embed, Rerank
from trtserve.tasks.text.tokens import Hold, tokenize

_ON_THE_LOOP_VALUES = 1 << 15
_HELD_BYTES_PER_VALUE = 4 + 13  # as FP32, and as digits in the answer
_ROUTES = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class Finished(NamedTuple):
    values: Array  # a row for each text: its vector, or its logit
    token_count: int
    model: Model
    answer: Answer  # with no outputs, and the times of the whole call


async def run(repository: Repository, entry: Entry, call: Embed | Rerank, hold: Hold) -> Finished:
    """If a reload comes between its parts, it starts again: no answer mixes two models."""
    task = "embed" if isinstance(call, Embed) else "rerank"
    while True:
        _require_task(entry, task)
        if (text := await repository.text_model(entry)) is None or text.config.task != task:
            continue
        try:
            finished = await _attempt(repository, entry, text, call, hold)
        except TrtserveError:
            if not entry.has_replaced(text):
                raise
        else:
            if finished:
                return finished


async def _attempt(
    repository: Repository, entry: Entry, text: TextModel, call: Embed | Rerank, hold: Hold
) -> Finished | None:
    if isinstance(call, Embed):
        text_outputs.require_answerable(text, call)
    rows = await tokenize(text, call, hold)
    has_layers = bool(text.vectors and text.vectors.layers)
    values, started_ns, queue_ns, done_count = None, time.monotonic_ns(), 0, 0
    with closing(Feed(repository, entry, Parts(text, rows), text.output)) as feed:
        while feed:
            done = await feed.next()
            if entry.has_replaced(text):
                return None
            if not has_layers and sum(each.output.size for each in done) <= _ON_THE_LOOP_VALUES:
                results = _results(text, call, done)
            else:
                results = await asyncio.to_thread(_results, text, call, done)
            if values is None:
                max_bytes = repository.config.max_response_bytes
                if len(rows) * results[0][0].nbytes > max_bytes:  # in any encoding
                    raise InvalidRequestError.of_outputs(max_bytes)
                hold(len(rows) * results[0].shape[1] * _HELD_BYTES_PER_VALUE)
                values = np.empty((len(rows), results[0].shape[1]), "<f4")
                queue_ns = done[0].answer.queue_ns
            for each, result in zip(done, results, strict=True):
                values[each.part.indexes] = result
            done_count += len(done)
    assert values is not None
    answer = replace(done[-1].answer, outputs={}, queue_ns=queue_ns)
    if done_count > 1:
        answer.compute_ns = time.monotonic_ns() - started_ns - queue_ns
    return Finished(values, sum(len(row.ids) for row in rows), done[-1].model, answer)


def _results(text: TextModel, call: Embed | Rerank, done: Sequence[Done]) -> list[Array]:
    if isinstance(call, Embed):
        return [text_outputs.vectors(text, call, x.part, x.output) for x in done]
    return [text_outputs.logits(text, each.part, each.output) for each in done]


def _require_task(entry: Entry, task: str) -> None:
    if (config := entry.source(None).config.text) is None:
        raise FieldError(
            f"it takes only tensors. Its config needs `text: {{task: {task}}}`", "model"
        )
    if config.task != task:
        raise FieldError(f"its task is {config.task}. Call {_ROUTES[config.task]}", "model")
