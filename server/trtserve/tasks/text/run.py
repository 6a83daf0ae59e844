"""Takes one call for embeddings or reranking from its texts to its numbers. On the event loop."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtserve.core.client import CoreClient
from trtserve.core.fan_out import FanOut, unless_replaced
from trtserve.errors import InvalidRequestError
from trtserve.repository.text.model import TextModel
from trtserve.spec.messages import Answer
from trtserve.spec.tensors import Array
from trtserve.tasks.text import outputs
from trtserve.tasks.text.chunks import Chunk, TextChunks
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.requests import Embed, Rerank
from trtserve.tasks.text.tokens import Hold, tokenize

_ON_THE_LOOP_VALUES = 1 << 15
_HELD_BYTES_PER_VALUE = 4 + 13  # as FP32, and as digits in the answer
_ROUTES = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class Finished(NamedTuple):
    values: Array  # a row for each text: its vector, or its logit
    token_count: int
    model: str
    answer: Answer  # with no outputs, and the times of the whole call


async def run(client: CoreClient, name: str, call: Embed | Rerank, hold: Hold) -> Finished:
    """Tokenises the texts and runs them. If a reload comes between its chunks, it starts again."""
    core, task = client.core, "embed" if isinstance(call, Embed) else "rerank"
    while True:
        if (config := core.resolve(name, None)[1].text) is None:
            needed = f"it takes only tensors. An engine's config needs `text: {{task: {task}}}`"
            raise FieldError(needed, "model")
        if config.task != task:
            raise FieldError(f"its task is {config.task}. Call {_ROUTES[config.task]}", "model")
        if (found := await core.text_model(name)) and found[0].config.task == task:
            with unless_replaced(core, name, None, found[1]):
                return await _attempt(client, name, *found, call, hold)


async def _attempt(
    client: CoreClient, name: str, text: TextModel, revision: int, call: Embed | Rerank, hold: Hold
) -> Finished:
    if isinstance(call, Embed):
        outputs.require_answerable(text, call)
    rows = await tokenize(text, call, hold)
    has_layers, values = bool(text.vectors and text.vectors.layers), None
    with FanOut(client, name, None, TextChunks(name, text, rows), revision) as fan_out:
        while fan_out:
            done = [(chunk, each.outputs[text.output]) for chunk, each in await fan_out.next()]
            if not has_layers and sum(output.size for _, output in done) <= _ON_THE_LOOP_VALUES:
                results = _results(text, call, done)
            else:
                results = await asyncio.to_thread(_results, text, call, done)
            if values is None:
                max_bytes = client.core.config.max_response_bytes
                if len(rows) * results[0][0].nbytes > max_bytes:  # in any encoding
                    raise InvalidRequestError.of_outputs(max_bytes)
                hold(len(rows) * results[0].shape[1] * _HELD_BYTES_PER_VALUE)
                values = np.empty((len(rows), results[0].shape[1]), "<f4")
            for (chunk, _), result in zip(done, results, strict=True):
                values[chunk.indexes] = result
    assert values is not None
    return Finished(values, sum(len(row.ids) for row in rows), name, fan_out.answer({}))


def _results(
    text: TextModel, call: Embed | Rerank, done: Sequence[tuple[Chunk, Array]]
) -> list[Array]:
    if isinstance(call, Embed):
        return [outputs.vectors(text, call, chunk, output) for chunk, output in done]
    return [outputs.logits(text, chunk, output) for chunk, output in done]
