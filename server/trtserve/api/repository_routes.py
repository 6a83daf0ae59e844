"""Triton's model repository extension: index, load and unload."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool

from trtserve.api import schemas
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    TrtserveError,
    UnsupportedRequestError,
)
from trtserve.protocol.json_data import show
from trtserve.repository.entry import State
from trtserve.repository.repository import Repository

B = TypeVar("B", bound=BaseModel)


def add_repository_routes(app: FastAPI, repository: Repository, max_request_bytes: int) -> None:
    async def read(request: Request, schema: type[B]) -> B:
        """By hand, since clients send no body, or JSON under any content type."""
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > max_request_bytes:
                raise TooLargeError(f"the body exceeds the maximum allowed, {max_request_bytes}")
        try:
            return schema.model_validate_json(body.strip() or b"{}")
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the body"
            raise InvalidRequestError(f"{place}: {fault['msg']}") from None

    @app.post("/v2/repository/index", response_model_exclude_none=True)
    async def index(request: Request) -> list[schemas.IndexRow]:
        """Every model in the sources, loaded or not. With `{"ready": true}`, those loaded."""
        only_ready = (await read(request, schemas.IndexRequest)).ready
        rows = await run_in_threadpool(lambda: list(_rows(repository)))
        return [row for row in rows if row.state is State.READY or not only_ready]

    @app.post("/v2/repository/models/{name}/load", response_class=Response)
    async def load(name: str, request: Request) -> Response:
        """Loads it, or swaps in its changed files. It answers when that is done."""
        if parameters := (await read(request, schemas.ControlRequest)).parameters:
            raise UnsupportedRequestError(
                f"the load parameter {show(next(iter(parameters)))} isn't supported. "
                "Change the model's folder, and load it with no parameters"
            )
        return await _finished(repository.load(name), f"failed to load {show(name)}")

    @app.post("/v2/repository/models/{name}/unload", response_class=Response)
    async def unload(name: str, request: Request) -> Response:
        """It answers when the memory is back. The model stays out until it is loaded again."""
        await read(request, schemas.ControlRequest)
        return await _finished(repository.unload(name), f"failed to unload {show(name)}")


async def _finished(task: Future[None], lead: str) -> Response:
    try:
        await asyncio.wrap_future(task)
    except (ConfigError, NotFoundError) as error:  # 400, as in Triton
        raise InvalidRequestError(f"{lead}: {error}") from None
    except TrtserveError as error:
        raise error.within(lead) from None
    return Response()


def _rows(repository: Repository) -> Iterator[schemas.IndexRow]:
    for name in repository.names():
        entry = repository.entries.get(name)
        if entry is None or entry.state is None:
            yield schemas.IndexRow(name=name)
            continue
        sources = entry.sources
        for version in entry.stats or [None]:
            if version is None or version in sources:
                state, reason = entry.state, entry.reason or None
            else:
                state, reason = State.UNAVAILABLE, "unloaded"
            yield schemas.IndexRow(name=name, version=version, state=state, reason=reason)
