"""The ASGI application: health, metadata, memory and metrics, behind the inference route."""

import asyncio
from functools import partial
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve import __version__
from trtserve.api.auth.access import Gate
from trtserve.api.auth.hosts import HostCheck
from trtserve.api.control import ServerMetadata, describe_server
from trtserve.api.fleet import Fleet
from trtserve.api.http import schemas
from trtserve.api.http.docs_page import add_docs_page
from trtserve.api.http.inference import InferenceRoute, error_response
from trtserve.api.http.openapi import add_inference
from trtserve.api.http.repository_routes import add_lacking_routes, add_repository_routes, header_of
from trtserve.api.http.shared_memory_routes import add_shared_memory_routes
from trtserve.api.http.status_page import add_status_page
from trtserve.api.http.text_routes import add_model_list
from trtserve.api.http.text_schemas import error_field
from trtserve.api.intake import Intake
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.core.metadata import Capabilities, ModelMetadata
from trtserve.errors import ForbiddenError, InvalidRequestError, TrtserveError, UnavailableError
from trtserve.observability.memory_report import MemoryReport
from trtserve.observability.reports import EventsReport
from trtserve.observability.statistics import Statistics
from trtserve.observability.timeline import TimelineReport
from trtserve.protocol.json_data import show

_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Makes the document at its first use, which keeps it out of the start-up time."""
        is_new = self.openapi_schema is None
        document = super().openapi()
        if is_new:
            add_inference(document)
        return document


def create_app(client: CoreClient, intake: Intake, gate: Gate) -> ASGIApp:
    core = client.core
    app = _DescribedApp(
        title="trtserve",
        version=__version__,
        summary="The Open Inference Protocol, with Triton's extensions, and the memory ledger.",
        responses={"default": {"model": schemas.Error, "description": "An error."}},
        exception_handlers={
            TrtserveError: partial(_our_error, core),
            HTTPException: _routing_error,
            Exception: _bug,
        },
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    _add_server_routes(app, core)
    _add_statistics_routes(app, core)
    _add_model_routes(app, core)
    add_repository_routes(app, core, intake)
    add_shared_memory_routes(app, core, intake)
    add_lacking_routes(app)
    add_model_list(app, core)
    _add_memory_routes(app, core)
    add_status_page(app, core)
    add_docs_page(app)
    _add_metrics_route(app, core, intake)
    return InferenceRoute(client, intake, gate, other_routes=app)


def create_metrics_app(core: Core, intake: Intake, hosts: HostCheck) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={TrtserveError: partial(_our_error, core)})
    _add_metrics_route(app, core, intake)

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"])
        answer: ASGIApp = app
        try:
            hosts.require(given.get(b"host"), given.get(b"origin"))
        except ForbiddenError as error:
            answer = JSONResponse({"error": str(error)}, error.http_status)
        await answer(scope, receive, send)

    return checked


def _add_server_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v2/health/live")
    async def live() -> schemas.Live:
        """Says whether the server is alive. It is a 503 once a device has failed."""
        if failure := core.failure:
            raise failure.again()
        return schemas.Live()

    @app.get("/v2/health/ready")
    async def ready() -> schemas.Ready:
        """Says whether the server is ready.

        It is a 400, as in Triton, until the loads at start-up have ended, and a 503 while it stops.
        """
        if reason := core.why_not_ready:
            is_leaving = core.is_stopping or core.failure
            raise (UnavailableError if is_leaving else InvalidRequestError)(
                f"the server is not ready: {reason}"
            )
        return schemas.Ready()

    @app.get("/v2")
    @app.get("/v2/", include_in_schema=False)
    async def server_metadata() -> ServerMetadata:
        return describe_server(core)

    @app.get("/v2/capabilities")
    async def capabilities() -> Capabilities:
        """Lists what each backend in use can do, and what it makes of each setting."""
        return core.capabilities()


def _add_model_routes(app: FastAPI, core: Core) -> None:
    async def readiness(name: str, version: str | None) -> schemas.ModelReady:
        await core.require_ready(name, version)
        return schemas.ModelReady(name=name)

    @app.get("/v2/models/{name}", response_model_exclude_none=True)
    async def model_metadata(name: str) -> ModelMetadata:
        return await core.describe(name, None)

    @app.get("/v2/models/{name}/versions/{version}", response_model_exclude_none=True)
    async def version_metadata(name: str, version: str) -> ModelMetadata:
        return await core.describe(name, version)

    @app.get("/v2/models/{name}/ready")
    async def model_ready(name: str) -> schemas.ModelReady:
        return await readiness(name, None)

    @app.get("/v2/models/{name}/versions/{version}/ready")
    async def version_ready(name: str, version: str) -> schemas.ModelReady:
        return await readiness(name, version)

    async def config(name: str, version: str | None) -> dict[str, Any]:
        message = await core.triton_config(name, version)
        from trtserve.config.triton.message import to_json

        return to_json(message)

    @app.get("/v2/models/{name}/config")
    async def model_config(name: str) -> dict[str, Any]:
        """Triton's ModelConfig, completed from the model and from config.yaml."""
        return await config(name, None)

    @app.get("/v2/models/{name}/versions/{version}/config")
    async def version_config(name: str, version: str) -> dict[str, Any]:
        return await config(name, version)


def _add_statistics_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v2/models/stats", response_model_exclude_none=True)
    async def statistics() -> Statistics | ModelMetadata:
        """Returns every serving model's statistics, or the metadata of one named `stats`."""
        if core.has_model("stats"):
            return await core.describe("stats", None)
        return await asyncio.to_thread(core.reports.statistics)

    @app.get("/v2/models/{name}/stats")
    def statistics_of_model(name: str) -> Statistics:
        return core.reports.statistics(name, None)

    @app.get("/v2/models/{name}/versions/{version}/stats")
    def statistics_of_version(name: str, version: str) -> Statistics:
        return core.reports.statistics(name, version)

    @app.get("/v2/models/{name}/shapes", response_model_exclude_none=True)
    def shapes_of_model(name: str) -> schemas.Shapes:
        """Lists the input shapes of a model's requests, the most frequent first."""
        return schemas.Shapes(shapes=core.shapes(name))


def _add_memory_routes(app: FastAPI, core: Core) -> None:
    """Adds the memory routes. Their work grows with the models, so it stays off the loop."""

    @app.get("/v2/memory", response_model_exclude_none=True)
    def memory() -> MemoryReport:
        """Reports who holds each device's memory."""
        return core.reports.memory()

    @app.get("/v2/memory/timeline")
    def timeline() -> TimelineReport:
        """Reports which models have held each device's memory, over the last 15 minutes."""
        return core.reports.timeline()

    @app.get("/v2/events")
    def events() -> EventsReport:
        """Lists the latest loads, evictions, refusals, rebuilds and restarts, the oldest first."""
        return core.reports.events()

    @app.post("/v2/memory/trim")
    async def trim(request: Request) -> schemas.Trimmed:
        """Gives idle pool blocks and buffers back to the device. No model is unloaded."""
        others_bytes = await Fleet(core.config, header_of(request)).trim()
        return schemas.Trimmed(freed_bytes=others_bytes + await asyncio.to_thread(core.trim))

    @app.get("/v2/fleet")
    async def fleet(request: Request) -> Response:
        """Gives the ledger and the events of each replica that `peers` names."""
        report = await Fleet(core.config, header_of(request)).report()
        return Response(orjson.dumps(report), media_type="application/json")


def _add_metrics_route(app: FastAPI, core: Core, intake: Intake) -> None:
    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(
            await intake.run_ahead(core.reports.metrics),
            media_type=_METRICS_CONTENT_TYPE,
        )


async def _our_error(core: Core, request: Request, error: TrtserveError) -> Response:
    headers, body = error_response(error, core, request.scope["path"])
    return Response(body, error.http_status, {key.decode(): x.decode() for key, x in headers})


async def _bug(request: Request, error: Exception) -> Response:
    """Answers for an unexpected error. Starlette raises it again afterwards, for the log."""
    message = "the call failed; the server's log has the cause"
    return JSONResponse({"error": error_field(request.scope["path"], 500, message)}, 500)


async def _routing_error(request: Request, error: HTTPException) -> Response:
    """Answers for an unknown route or method. Triton's clients read `error`, not `detail`."""
    message = (
        f"{error.detail}: {request.method} {show(request.scope['path'])}. /docs lists the routes"
    )
    field = error_field(request.scope["path"], error.status_code, message)
    return JSONResponse({"error": field}, error.status_code, error.headers)
