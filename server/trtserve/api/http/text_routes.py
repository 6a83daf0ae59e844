"""The routes that embed, rerank and classify, and OpenAI's list of models."""

import time
from typing import Any

import numpy as np
from fastapi import FastAPI
from starlette.types import Receive

from trtserve.api.http import text_schemas
from trtserve.api.http.bodies import Body
from trtserve.api.http.connection import Caller
from trtserve.api.inference import decode_files, view_of
from trtserve.api.intake import Call
from trtserve.config.model import ModelConfig
from trtserve.core.core import Core
from trtserve.errors import InvalidRequestError, NotFoundError, UnavailableError
from trtserve.protocol.json_data import show
from trtserve.protocol.request import InferRequest
from trtserve.protocol.response import Parts
from trtserve.spec.messages import Answer, CoreRequest
from trtserve.tasks.classes import scores_of
from trtserve.tasks.text.fields import FieldError, required
from trtserve.tasks.text.parsing import is_data_url, parse_in_steps
from trtserve.tasks.text.requests import Classify, Embed, Rerank, TextCall
from trtserve.tasks.text.responses import encode_in_steps
from trtserve.tasks.text.run import Finished, run

# Cohere's client has both of its paths.
TEXT_CALLS: dict[str, type[TextCall]] = {
    "/v1/classify": Classify,
    "/v1/embeddings": Embed,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
}


def add_model_list(app: FastAPI, core: Core) -> None:
    started_s = int(time.time())
    errors: dict[int | str, Any] = {"default": {"model": text_schemas.OpenAIError}}

    def cards() -> list[text_schemas.ModelCard]:
        return [
            text_schemas.ModelCard(id=name, created=started_s, task=task, root=hub_name)
            for name, task, hub_name in core.task_models()
        ]

    @app.get("/v1/models", responses=errors)
    async def text_models() -> text_schemas.ModelList:
        """Lists the models that embed, rerank or classify, and are loaded or would load."""
        return text_schemas.ModelList(data=cards())

    @app.get("/v1/models/{name:path}", responses=errors)
    async def text_model(name: str) -> text_schemas.ModelCard:
        core.require_available(name := core.name_under_v1(name), None)
        for card in cards():
            if card.id == name:
                return card
        raise NotFoundError(f"model '{name}' takes only tensors: its config has no `text`")


async def answer_text(
    call: Call, path: str, headers: dict[bytes, bytes], receive: Receive, connection: Caller
) -> Parts:
    """Answers a call to one of TEXT_CALLS. Until its body names a model, it counts for none."""
    kind, client, intake = TEXT_CALLS[path], call.client, call.intake
    finished: list[Finished] = []

    async def run_texts(name: str, asked: TextCall) -> Answer:
        finished.append(await run(client, name, asked, call.memory.grow))
        return finished[0].answer

    with call:
        call.require_open()
        body, size_bytes = await _read_body(call, headers, receive)
        given_name = _model_name(client.core, kind, body)
        config = call.name_model(name := client.core.name_under_v1(given_name), None)
        call.require_available()
        asked = kind.of(body)
        del body
        call.memory.grow(size_bytes)
        if isinstance(asked, Classify) and config.classifier and not config.text:
            finished.append(await _classify_pictures(call, config, asked))
            call.answer = finished[0].answer
        else:
            call.answer = await call.await_answer(client.spawn(run_texts(name, asked)))
        connection.awaited = None
        max_bytes = client.core.config.max_response_bytes
        return await intake.pace(encode_in_steps(asked, given_name, finished[0], max_bytes))


async def _classify_pictures(call: Call, config: ModelConfig, asked: Classify) -> Finished:
    if asked.prompt.key:
        raise FieldError("this model takes pictures, and so no prompt", asked.prompt.key)
    urls: list[Any] = asked.inputs
    files = np.empty(len(urls), object)
    for index, url in enumerate(urls):
        if not (isinstance(url, str) and is_data_url(url) and url.isascii()):
            raise FieldError(
                f"input[{index}]: got {show(url)}, expected a picture as a data: URL, such as "
                "data:image/jpeg;base64,/9j/4AAQ... No other URL is ever fetched",
                "input",
            )
        files[index], urls[index] = url.encode(), ""  # so that only one copy is held
    view = await view_of(call)
    if view.classes is None or not view.images:
        raise FieldError("it has been reloaded, and no longer classifies pictures", "model")
    inputs, output = {next(iter(view.images)): files}, view.classes.output
    request = InferRequest(inputs, {output: True}, size_bytes=sum(map(len, files)))
    await decode_files(call, config, request)
    sent = CoreRequest(
        call.name,
        request.inputs,
        outputs=(output,),
        timeout_ns=request.timeout_us * 1000,
        size_bytes=request.size_bytes,
    )
    answer = await call.submit(sent)
    if (classes := answer.view.classes) is None or classes.output != output:
        raise UnavailableError("it was reloaded during the call. Send it again")
    return Finished(scores_of(classes, answer.outputs[output], len(files)), 0, answer, classes)


async def _read_body(
    call: Call, headers: dict[bytes, bytes], receive: Receive
) -> tuple[dict[str, Any], int]:
    with Body(call.intake, call.client.core.config.max_request_bytes) as reader:
        content = await reader.read(headers, receive)
        body = await call.intake.pace(parse_in_steps(content))
    if not isinstance(body, dict):
        raise InvalidRequestError(f"the body is {show(body)}, expected a JSON object")
    return body, len(content)


def _model_name(core: Core, kind: type[TextCall], body: dict[str, Any]) -> str:
    if kind is Rerank and body.get("model") is None:  # as Cohere's first version allows
        names = [each.name for each in core.task_models() if each.task == "rerank"]
        if len(names) == 1:
            return names[0]
    return required(body, "model", str)
