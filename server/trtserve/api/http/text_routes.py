"""The routes for embeddings and reranking, and OpenAI's list of models."""

import time
from typing import Any

from fastapi import FastAPI
from starlette.types import Receive

from trtserve.api.http import text_schemas
from trtserve.api.http.bodies import Body
from trtserve.api.http.connection import Connection
from trtserve.api.intake import Call
from trtserve.core.core import Core
from trtserve.errors import InvalidRequestError, NotFoundError
from trtserve.protocol.json_data import show
from trtserve.protocol.response import Parts
from trtserve.spec.messages import Answer
from trtserve.tasks.text.fields import required
from trtserve.tasks.text.parsing import parse_in_steps
from trtserve.tasks.text.requests import Embed, Rerank
from trtserve.tasks.text.responses import encode_in_steps
from trtserve.tasks.text.run import Finished, run

# Cohere's client has both of its paths.
TEXT_CALLS: dict[str, type[Embed | Rerank]] = {
    "/v1/embeddings": Embed,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
}


def add_model_list(app: FastAPI, core: Core) -> None:
    started_s = int(time.time())
    errors: dict[int | str, Any] = {"default": {"model": text_schemas.OpenAIError}}

    def cards() -> list[text_schemas.ModelCard]:
        return [
            text_schemas.ModelCard(id=name, created=started_s, task=task)
            for name, task in core.text_tasks().items()
        ]

    @app.get("/v1/models", responses=errors)
    async def text_models() -> text_schemas.ModelList:
        """Lists the models that take text, and are loaded or would load on demand."""
        return text_schemas.ModelList(data=cards())

    @app.get("/v1/models/{name:path}", responses=errors)
    async def text_model(name: str) -> text_schemas.ModelCard:
        core.require_available(name, None)
        for card in cards():
            if card.id == name:
                return card
        raise NotFoundError(f"model '{name}' takes only tensors: its config has no `text`")


async def answer_text(
    call: Call, path: str, headers: dict[bytes, bytes], receive: Receive, connection: Connection
) -> Parts:
    """Answers a call to one of TEXT_CALLS. Until its body names a model, it counts for none."""
    kind, client, intake = TEXT_CALLS[path], call.client, call.intake
    finished: list[Finished] = []

    async def run_texts(name: str, asked: Embed | Rerank) -> Answer:
        finished.append(await run(client, name, asked, call.memory.grow))
        return finished[0].answer

    with call:
        call.require_open()
        body, size_bytes = await _read_body(call, headers, receive)
        name = _model_name(client.core, kind, body)
        call.name_model(name, None)
        call.require_available()
        asked = kind.of(body)
        del body
        call.memory.grow(size_bytes)
        call.answer = await call.await_answer(client.spawn(run_texts(name, asked)))
        connection.awaited = None
        max_bytes = client.core.config.max_response_bytes
        return await intake.pace(encode_in_steps(asked, finished[0], max_bytes))


async def _read_body(
    call: Call, headers: dict[bytes, bytes], receive: Receive
) -> tuple[dict[str, Any], int]:
    with Body(call.intake, call.client.core.config.max_request_bytes) as reader:
        content = await reader.read(headers, receive)
        body = await call.intake.pace(parse_in_steps(content))
    if not isinstance(body, dict):
        raise InvalidRequestError(f"the body is {show(body)}, expected a JSON object")
    return body, len(content)


def _model_name(core: Core, kind: type[Embed | Rerank], body: dict[str, Any]) -> str:
    if kind is Rerank and body.get("model") is None:  # as Cohere's first version allows
        names = [name for name, task in core.text_tasks().items() if task == "rerank"]
        if len(names) == 1:
            return names[0]
    return required(body, "model", str)
