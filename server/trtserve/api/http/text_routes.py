"""Embeddings and reranking, which go the way of any inference, and OpenAI's list of models."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI
from starlette.types import Receive

from trtserve.api.http import text_schemas
from trtserve.api.http.bodies import Body
from trtserve.api.http.connection import Connection
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Intake
from trtserve.errors import InvalidRequestError, NotFoundError, TrtserveError
from trtserve.protocol.json_data import show
from trtserve.protocol.request import InferRequest
from trtserve.protocol.response import Parts
from trtserve.repository.repository import Repository
from trtserve.repository.servable import Entry
from trtserve.scheduler.requests import Request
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


def add_model_list(app: FastAPI, repository: Repository) -> None:
    started_s = int(time.time())
    errors: dict[int | str, Any] = {"default": {"model": text_schemas.OpenAIError}}

    def cards() -> list[text_schemas.ModelCard]:
        return [
            text_schemas.ModelCard(id=name, created=started_s, task=task)
            for name, task in _tasks(repository).items()
        ]

    @app.get("/v1/models", responses=errors)
    async def text_models() -> text_schemas.ModelList:
        """Those that take text, and are loaded or would load on demand."""
        return text_schemas.ModelList(data=cards())

    @app.get("/v1/models/{name:path}", responses=errors)
    async def text_model(name: str) -> text_schemas.ModelCard:
        repository.find_available(name, None)
        for card in cards():
            if card.id == name:
                return card
        raise NotFoundError(f"model '{name}' takes only tensors: its config has no `text`")


def _tasks(repository: Repository) -> dict[str, str]:
    tasks: dict[str, str] = {}
    for name in sorted(repository.entries):
        try:
            _, source = repository.find_available(name, None)
        except TrtserveError:
            continue
        if source.config.text:
            tasks[name] = source.config.text.task
    return tasks


class TextCall:
    """To `infer`, it is both the exchange and the job."""

    is_alone = False
    _call: Embed | Rerank
    _finished: Finished

    def __init__(
        self, repository: Repository, intake: Intake, path: str, connection: Connection
    ) -> None:
        self.started_ns = time.monotonic_ns()
        self._repository = repository
        self._intake = intake
        self._kind = TEXT_CALLS[path]
        self._connection = connection
        self.watch = connection.watch
        self._body: dict[str, Any] = {}
        self._body_bytes = self._held_bytes = 0

    async def answer(self, headers: dict[bytes, bytes], receive: Receive) -> Parts:
        """The body names the model, so whatever fails before that counts for an unknown one."""
        repository, intake = self._repository, self._intake
        intake.call_count += 1
        try:
            name = await self._read_name(headers, receive)
        except TrtserveError as error:
            failed_ns = time.monotonic_ns() - self.started_ns
            repository.unknown_stats.record_failure(error.outcome, failed_ns, was_queued=False)
            raise
        finally:
            intake.call_count -= 1
        try:
            return await infer(repository, intake, name, None, self, self)
        finally:
            intake.pending.held_bytes -= self._held_bytes

    def read_at_once(self) -> None:
        return None

    async def read(self, entry: Entry, version: str | None) -> InferRequest:
        self._call, self._body = self._kind.of(self._body), {}
        return InferRequest({}, {}, size_bytes=self._body_bytes)

    async def read_image(self, entry: Entry, version: str | None) -> None:
        """Its body is JSON."""

    def start(self, entry: Entry) -> Request:
        whole = Request({}, self.started_ns, asyncio.get_running_loop().create_future())
        task = asyncio.create_task(self._run(entry, whole))
        whole.reply.add_done_callback(lambda _: task.cancel())
        return whole

    def write_at_once(self, result: Result, size_bytes: int) -> None:
        self._connection.awaited = None

    async def write(self, result: Result, size_bytes: int) -> Parts:
        max_bytes = self._repository.config.max_response_bytes
        return await self._intake.pace(encode_in_steps(self._call, self._finished, max_bytes))

    def has_expired(self) -> bool:
        return False

    async def _read_name(self, headers: dict[bytes, bytes], receive: Receive) -> str:
        if self._intake.refusal:
            raise self._intake.refusal.again()
        with Body(self._intake, self._repository.config.max_request_bytes) as reader:
            content = await reader.read(headers, receive)
            body = await self._intake.pace(parse_in_steps(content))
        if not isinstance(body, dict):
            raise InvalidRequestError(f"the body is {show(body)}, expected a JSON object")
        self._body, self._body_bytes = body, len(content)
        if self._kind is Rerank and body.get("model") is None:  # as Cohere's first version allows
            names = [name for name, task in _tasks(self._repository).items() if task == "rerank"]
            if len(names) == 1:
                return names[0]
        return required(body, "model", str)

    async def _run(self, entry: Entry, whole: Request) -> None:
        def hold(size_bytes: int) -> None:
            if whole.reply.done():  # no one is left to give them back
                return
            pending = self._intake.pending
            if pending.held_bytes > self._body_bytes + self._held_bytes:  # alone, any size will do
                pending.require(size_bytes)
            self._held_bytes += size_bytes
            pending.held_bytes += size_bytes

        try:
            self._finished = await run(self._repository, entry, self._call, hold)
        except Exception as error:
            if not whole.reply.done():
                is_ours = isinstance(error, TrtserveError)
                whole.reply.set_exception(error.with_traceback(None) if is_ours else error)
        else:
            if not whole.reply.done():
                whole.model = self._finished.model
                whole.reply.set_result(self._finished.answer)
