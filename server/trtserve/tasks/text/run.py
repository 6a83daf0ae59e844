"""Takes one call to embed, rerank or classify from its texts to its numbers. On the event loop."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtserve.config.model import ModelConfig
from trtserve.core.client import CoreClient
from trtserve.core.fan_out import FanOut, unless_replaced
from trtserve.errors import InvalidRequestError
from trtserve.repository.text.model import TextModel
from trtserve.spec.classes import Classes
from trtserve.spec.messages import Answer
from trtserve.spec.tensors import Array
from trtserve.tasks.text import outputs
from trtserve.tasks.text.chunks import Chunk, TextChunks
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.requests import Classify, Embed, TextCall
from trtserve.tasks.text.tokens import Hold, tokenize

_ON_THE_LOOP_VALUES = 1 << 15
_HELD_BYTES_PER_VALUE = 4 + 13  # as FP32, and as digits in the answer
_ROUTES = {"embed": "/v1/embeddings", "rerank": "/v1/rerank", "classify": "/v1/classify"}


class Finished(NamedTuple):
    values: Array  # a row for each text: its vector, or its logits
    token_count: int
    answer: Answer  # with no outputs, and the times of the whole call
    classes: Classes | None


def require_task(config: ModelConfig, task: str) -> None:
    if config.task is None:
        remedy = f"An engine's config needs `text: {{task: {task}}}`"
        if task == "classify" and config.images:
            remedy = f"Its config needs `task: classify` under `images.{next(iter(config.images))}`"
        raise FieldError(f"it takes only tensors. {remedy}", "model")
    if config.task != task:
        remedy = f"Call {_ROUTES[config.task]}"
        if (config.task, task) == ("rerank", "classify"):  # which no file tells apart for sure
            remedy += ", or if it scores single texts, give it `text: {task: classify}`"
        raise FieldError(f"its task is {config.task}. {remedy}", "model")


async def run(client: CoreClient, name: str, call: TextCall, hold: Hold) -> Finished:
    """Tokenises the texts and runs them. If a reload comes between its chunks, it starts again."""
    core = client.core
    while True:
        require_task(config := core.resolve(name, None)[1], call.task)
        if config.text is None:
            raise FieldError("it has been reloaded, and now takes pictures", "model")
        if (found := await core.text_model(name)) and found[0].config.task == call.task:
            with unless_replaced(core, name, None, found[1]):
                return await _attempt(client, name, *found, call, hold)


async def _attempt(
    client: CoreClient, name: str, text: TextModel, revision: int, call: TextCall, hold: Hold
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
    return Finished(values, sum(len(row.ids) for row in rows), fan_out.answer({}), text.classes)


def _results(text: TextModel, call: TextCall, done: Sequence[tuple[Chunk, Array]]) -> list[Array]:
    if isinstance(call, Embed):
        return [outputs.vectors(text, call, chunk, output) for chunk, output in done]
    convert = outputs.scores if isinstance(call, Classify) else outputs.logits
    return [convert(text, chunk, output) for chunk, output in done]
