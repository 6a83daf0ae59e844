"""The routes of the model repository extension, and of the extensions that the server lacks."""

from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ValidationError

from trtserve.api import control, schemas
from trtserve.api.http_inference import read_body
from trtserve.errors import InvalidRequestError, UnsupportedRequestError
from trtserve.repository.repository import Repository

B = TypeVar("B", bound=BaseModel)


def add_repository_routes(app: FastAPI, repository: Repository) -> None:
    async def read(request: Request, schema: type[B]) -> B:
        """By hand, since clients send no body, or JSON under any content type."""
        max_bytes = repository.config.max_request_bytes
        body = await read_body(dict(request.headers.raw), request.receive, max_bytes)
        try:
            return schema.model_validate_json(body.strip() or b"{}")
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the body"
            raise InvalidRequestError(f"{place}: {fault['msg']}") from None

    @app.post("/v2/repository/index", response_model_exclude_none=True)
    async def index(request: Request) -> list[schemas.IndexRow]:
        """Every model in the sources, loaded or not. With `{"ready": true}`, those loaded."""
        return await control.index(
            repository, only_ready=(await read(request, schemas.IndexRequest)).ready
        )

    @app.post("/v2/repository/models/{name}/load", response_class=Response)
    async def load(name: str, request: Request) -> Response:
        """Loads it, or swaps in its changed files. It answers when that is done."""
        await control.load(
            repository, name, (await read(request, schemas.ControlRequest)).parameters or {}
        )
        return Response()

    @app.post("/v2/repository/models/{name}/unload", response_class=Response)
    async def unload(name: str, request: Request) -> Response:
        """It answers when the memory is back. The model stays out until it is loaded again."""
        await read(request, schemas.ControlRequest)
        await control.unload(repository, name)
        return Response()


def add_lacking_routes(app: FastAPI) -> None:
    """As Triton answers with shared memory off: no region is there, and none can be."""

    def refuse(what: str, method: str, *paths: str) -> None:
        async def route() -> None:
            raise UnsupportedRequestError.of(what)

        for path in paths:
            app.add_api_route(path, route, methods=[method], include_in_schema=False)

    async def no_regions() -> list[None]:
        return []

    async def no_such_region(region: str) -> None:
        raise InvalidRequestError("Unable to find shared memory region: none can be registered")

    for kind in ("/v2/systemsharedmemory", "/v2/cudasharedmemory"):
        region = f"{kind}/region/{{region}}"
        app.add_api_route(f"{kind}/status", no_regions, include_in_schema=False)
        app.add_api_route(f"{region}/status", no_such_region, include_in_schema=False)
        refuse(
            "shared memory",
            "POST",
            f"{region}/register",
            f"{region}/unregister",
            f"{kind}/unregister",
        )
    for method in ("GET", "POST"):
        refuse("tracing", method, "/v2/trace/setting", "/v2/models/{name}/trace/setting")
        refuse("the logging extension", method, "/v2/logging")
