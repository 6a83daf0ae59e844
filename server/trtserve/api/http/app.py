"""The ASGI application: health, metadata, memory and metrics, behind the inference route."""

import asyncio
import importlib
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve import __version__
from trtserve.api.auth.access import Gate
from trtserve.api.auth.hosts import HostCheck
from trtserve.api.http import schemas
from trtserve.api.http.docs_page import add_docs_page
from trtserve.api.http.inference import InferenceRoute, error_response
from trtserve.api.http.openapi import add_inference
from trtserve.api.http.repository_routes import add_lacking_routes, add_repository_routes
from trtserve.api.http.status_page import add_status_page
from trtserve.api.http.text_routes import add_model_list
from trtserve.api.http.text_schemas import error_field
from trtserve.api.intake import Intake
from trtserve.api.metadata import describe_backends, describe_model, describe_server
from trtserve.api.statistics import Statistics, all_statistics, model_statistics
from trtserve.errors import ForbiddenError, InvalidRequestError, TrtserveError, UnavailableError
from trtserve.observability.memory_report import MemoryReport, memory_report
from trtserve.observability.prometheus import ServerCollector
from trtserve.observability.triton_metrics import TritonMetrics
from trtserve.protocol.json_data import show
from trtserve.repository.repository import Repository

_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Made at its first use, which keeps it out of the start-up time."""
        is_new = self.openapi_schema is None
        document = super().openapi()
        if is_new:
            add_inference(document)
        return document


def create_app(repository: Repository, intake: Intake, gate: Gate) -> ASGIApp:
    async def our_error(request: Request, error: TrtserveError) -> Response:
        headers, body = error_response(error, repository, request.scope["path"])
        return Response(body, error.http_status, {key.decode(): x.decode() for key, x in headers})

    app = _DescribedApp(
        title="trtserve",
        version=__version__,
        summary="The Open Inference Protocol, with Triton's extensions, and the memory ledger.",
        responses={"default": {"model": schemas.Error, "description": "An error."}},
        exception_handlers={
            TrtserveError: our_error,
            HTTPException: _routing_error,
            Exception: _bug,
        },
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    _add_server_routes(app, repository)
    _add_statistics_routes(app, repository)
    _add_model_routes(app, repository)
    add_repository_routes(app, repository, intake)
    add_lacking_routes(app)
    add_model_list(app, repository)
    _add_memory_routes(app, repository)
    add_status_page(app, repository)
    add_docs_page(app)
    _add_metrics_route(app, repository, intake)
    return InferenceRoute(repository, intake, gate, other_routes=app)


def create_metrics_app(repository: Repository, intake: Intake, hosts: HostCheck) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    _add_metrics_route(app, repository, intake)

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"])
        answer: ASGIApp = app
        try:
            hosts.require(given.get(b"host"), given.get(b"origin"))
        except ForbiddenError as error:
            answer = JSONResponse({"error": str(error)}, error.http_status)
        await answer(scope, receive, send)

    return checked


def _add_server_routes(app: FastAPI, repository: Repository) -> None:
    @app.get("/v2/health/live")
    async def live() -> schemas.Live:
        """503 once a device has failed, in the moment before the server ends."""
        if failure := repository.failure:
            raise failure.again()
        return schemas.Live()

    @app.get("/v2/health/ready")
    async def ready() -> schemas.Ready:
        """400, as in Triton, until the loads at start-up have ended; 503 while it stops."""
        if reason := repository.why_not_ready:
            is_leaving = repository.is_stopping or repository.failure
            raise (UnavailableError if is_leaving else InvalidRequestError)(
                f"the server is not ready: {reason}"
            )
        return schemas.Ready()

    @app.get("/v2")
    @app.get("/v2/", include_in_schema=False)
    async def server_metadata() -> schemas.ServerMetadata:
        return describe_server(repository.config.server_name)

    @app.get("/v2/capabilities")
    async def capabilities() -> schemas.Capabilities:
        """What each backend that this server uses can do, and makes of each setting."""
        return describe_backends(repository.devices)


def _add_model_routes(app: FastAPI, repository: Repository) -> None:
    def readiness(name: str, version: str | None) -> schemas.ModelReady:
        repository.find_available(name, version)
        return schemas.ModelReady(name=name)

    @app.get("/v2/models/{name}", response_model_exclude_none=True)
    async def model_metadata(name: str) -> schemas.ModelMetadata:
        return await describe_model(repository, name, None)

    @app.get("/v2/models/{name}/versions/{version}", response_model_exclude_none=True)
    async def version_metadata(name: str, version: str) -> schemas.ModelMetadata:
        return await describe_model(repository, name, version)

    @app.get("/v2/models/{name}/ready")
    async def model_ready(name: str) -> schemas.ModelReady:
        return readiness(name, None)

    @app.get("/v2/models/{name}/versions/{version}/ready")
    async def version_ready(name: str, version: str) -> schemas.ModelReady:
        return readiness(name, version)

    async def config(name: str, version: str | None) -> dict[str, Any]:
        # The first time, this takes long enough to be kept off the event loop.
        await asyncio.to_thread(importlib.import_module, "trtserve.api.model_config")
        from trtserve.api.model_config import served_config
        from trtserve.config.triton.message import to_json

        return to_json(await served_config(repository, name, version))

    @app.get("/v2/models/{name}/config")
    async def model_config(name: str) -> dict[str, Any]:
        """Triton's ModelConfig, completed from the model and from config.yaml."""
        return await config(name, None)

    @app.get("/v2/models/{name}/versions/{version}/config")
    async def version_config(name: str, version: str) -> dict[str, Any]:
        return await config(name, version)


def _add_statistics_routes(app: FastAPI, repository: Repository) -> None:
    @app.get("/v2/models/stats", response_model_exclude_none=True)
    async def statistics() -> Statistics | schemas.ModelMetadata:
        """Of every model that serves. If one is named `stats`, its metadata."""
        if "stats" in repository.entries:
            return await describe_model(repository, "stats", None)
        return await asyncio.to_thread(all_statistics, repository)

    @app.get("/v2/models/{name}/stats")
    async def statistics_of_model(name: str) -> Statistics:
        return model_statistics(repository, name, None)

    @app.get("/v2/models/{name}/versions/{version}/stats")
    async def statistics_of_version(name: str, version: str) -> Statistics:
        return model_statistics(repository, name, version)


def _add_memory_routes(app: FastAPI, repository: Repository) -> None:
    """Not `async`: their work grows with the number of models, so it stays off the event loop."""

    @app.get("/v2/memory", response_model_exclude_none=True)
    def memory() -> MemoryReport:
        """Who holds each device's memory."""
        return memory_report(repository)

    @app.post("/v2/memory/trim")
    def trim() -> schemas.Trimmed:
        """Gives idle pool blocks and buffers back to the device. No model is unloaded."""
        return schemas.Trimmed(freed_bytes=sum(each.trim() for each in repository.devices))


def _add_metrics_route(app: FastAPI, repository: Repository, intake: Intake) -> None:
    registry, triton = CollectorRegistry(), TritonMetrics(repository)
    registry.register(ServerCollector(repository))
    ProcessCollector(registry=registry)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(
            await intake.run_ahead(lambda: generate_latest(registry) + triton.text()),
            media_type=_METRICS_CONTENT_TYPE,
        )


async def _bug(request: Request, error: Exception) -> Response:
    """Starlette raises it again afterwards, for the log."""
    message = "the call failed; the server's log has the cause"
    return JSONResponse({"error": error_field(request.scope["path"], 500, message)}, 500)


async def _routing_error(request: Request, error: HTTPException) -> Response:
    """Triton's clients read `error`, not FastAPI's `detail`."""
    message = (
        f"{error.detail}: {request.method} {show(request.scope['path'])}. /docs lists the routes"
    )
    field = error_field(request.scope["path"], error.status_code, message)
    return JSONResponse({"error": field}, error.status_code, error.headers)
