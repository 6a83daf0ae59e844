"""The routes of the model repository extension, and of the extensions that the server lacks."""

import sys
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from trtserve.api import control
from trtserve.api.fleet import Header
from trtserve.api.http import schemas
from trtserve.api.http.bodies import Body
from trtserve.api.intake import Intake
from trtserve.core.core import Core
from trtserve.core.metadata import IndexRow
from trtserve.errors import (
    InvalidRequestError,
    TooLargeError,
    UnsupportedRequestError,
)

B = TypeVar("B", bound=BaseModel)

_MAX_CONFIG_BYTES = 1 << 20


async def read_body(
    core: Core,
    intake: Intake,
    request: Request,
    schema: type[B],
    max_bytes: int = _MAX_CONFIG_BYTES,
) -> B:
    """Reads the body by hand, since clients send none, or JSON under any content type."""
    with Body(intake, min(max_bytes, core.config.max_request_bytes)) as reader:
        body = await reader.read(dict(request.headers.raw), request.receive)
    if len(body) > _MAX_CONFIG_BYTES:  # which would hold up the event loop to parse
        if b'"file:' in body:
            raise UnsupportedRequestError(control.NO_UPLOADS)
        raise TooLargeError(f"the body exceeds the maximum allowed, {_MAX_CONFIG_BYTES}")
    try:
        return schema.model_validate_json(body.strip() or b"{}", strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the body"
        raise InvalidRequestError(f"{place}: {fault['msg']}") from None


def header_of(request: Request) -> Header:
    given = dict(request.headers.raw)
    return lambda name: given.get(name.encode(), b"")


def add_repository_routes(app: FastAPI, core: Core, intake: Intake) -> None:
    @app.post("/v2/repository/index", response_model_exclude_none=True)
    async def index(request: Request) -> list[IndexRow]:
        """Lists every model in the sources, or with `{"ready": true}` only the loaded ones."""
        body = await read_body(core, intake, request, schemas.IndexRequest)
        return await control.index(core, header_of(request), only_ready=body.ready)

    @app.post("/v2/repository/models/{name}/load", response_class=Response)
    async def load(name: str, request: Request) -> Response:
        """Loads it, or swaps in its changed files. It answers when that is done.

        The answer is empty, unless the model's inputs or outputs have changed. It then lists that
        under `signature_changes`.
        """
        body = await read_body(core, intake, request, schemas.ControlRequest, sys.maxsize)
        changes = await control.load(core, header_of(request), name, body.parameters or {})
        return JSONResponse({"signature_changes": changes}) if changes else Response()

    @app.post("/v2/repository/models/{name}/unload", response_class=Response)
    async def unload(name: str, request: Request) -> Response:
        """Unloads a model, and answers when its memory is back.

        The model stays out until it is loaded again.
        """
        body = await read_body(core, intake, request, schemas.ControlRequest)
        await control.unload(core, header_of(request), name, body.parameters or {})
        return Response()


def add_lacking_routes(app: FastAPI) -> None:
    """Adds the routes of extensions that it lacks, answering as Triton does with them off."""

    def refuse(what: str, method: str, *paths: str) -> None:
        async def route() -> None:
            raise UnsupportedRequestError.of(what)

        for path in paths:
            app.add_api_route(path, route, methods=[method], include_in_schema=False)

    for method in ("GET", "POST"):
        refuse("tracing", method, "/v2/trace/setting", "/v2/models/{name}/trace/setting")
        refuse("the logging extension", method, "/v2/logging")
