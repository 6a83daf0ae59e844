"""The ASGI application: health, metadata, memory and metrics, behind the inference route."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from trtserve import __version__
from trtserve.api import schemas
from trtserve.api.inference import InferenceRoute, error_response
from trtserve.api.openapi import add_inference
from trtserve.api.repository_routes import add_repository_routes
from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.metrics.collector import ServerCollector
from trtserve.repository.memory_report import MemoryReport, memory_report
from trtserve.repository.repository import Repository
from trtserve.runtime.batching_check import Batching
from trtserve.tensors import TensorSpec

_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_UNCHECKED = Batching(False, "it is checked when the model first loads")


class _DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Made at its first use, which keeps it out of the start-up time."""
        is_new = self.openapi_schema is None
        document = super().openapi()
        if is_new:
            add_inference(document)
        return document


def create_app(repository: Repository, max_request_bytes: int) -> ASGIApp:
    app = _DescribedApp(
        title="trtserve",
        version=__version__,
        summary="The Open Inference Protocol, with Triton's binary tensors, and the memory ledger.",
        responses={"default": {"model": schemas.Error, "description": "An error."}},
        exception_handlers={TrtserveError: _our_error, HTTPException: _routing_error},
        redoc_url=None,
    )
    _add_server_routes(app, repository)
    _add_model_routes(app, repository)
    add_repository_routes(app, repository, max_request_bytes)
    _add_memory_routes(app, repository)
    return InferenceRoute(repository, max_request_bytes, other_routes=app)


def _add_server_routes(app: FastAPI, repository: Repository) -> None:
    @app.get("/v2/health/live")
    async def live() -> schemas.Live:
        return schemas.Live()

    @app.get("/v2/health/ready")
    async def ready() -> schemas.Ready:
        """400, as in Triton, until the loads at start-up have ended."""
        if not repository.is_ready:
            raise InvalidRequestError("the server is not ready: models are loading")
        return schemas.Ready()

    @app.get("/v2")
    @app.get("/v2/", include_in_schema=False)
    async def server_metadata() -> schemas.ServerMetadata:
        return schemas.ServerMetadata(
            name="trtserve",
            version=__version__,
            extensions=["binary_tensor_data", "model_repository"],
        )


def _add_model_routes(app: FastAPI, repository: Repository) -> None:
    async def metadata(name: str, version: str | None) -> schemas.ModelMetadata:
        entry = repository.find(name)
        source = entry.source(version)
        entry.require_available(version)
        if model := entry.models.get(source.version):
            signature, batching = model.signature, model.batching
        else:
            signature = await repository.signature(entry, source)
            prepared = entry.prepared.get(source.version)
            batching = prepared.measured.batching if prepared and prepared.measured else _UNCHECKED
        return schemas.ModelMetadata(
            name=name,
            versions=list(entry.sources),
            platform=repository.device.backend.capabilities.platform,
            inputs=_tensors(signature.required_inputs),
            optional_inputs=_tensors(spec for spec in signature.inputs if spec.optional),
            outputs=_tensors(signature.outputs),
            batching=schemas.BatchingMetadata(**vars(batching)),
        )

    def readiness(name: str, version: str | None) -> schemas.ModelReady:
        """A model that loads on demand is ready: clients ask this before their first request."""
        entry = repository.find(name)
        entry.source(version)
        entry.require_available(version)
        return schemas.ModelReady(name=name)

    @app.get("/v2/models/{name}")
    async def model_metadata(name: str) -> schemas.ModelMetadata:
        return await metadata(name, None)

    @app.get("/v2/models/{name}/versions/{version}")
    async def version_metadata(name: str, version: str) -> schemas.ModelMetadata:
        return await metadata(name, version)

    @app.get("/v2/models/{name}/ready")
    async def model_ready(name: str) -> schemas.ModelReady:
        return readiness(name, None)

    @app.get("/v2/models/{name}/versions/{version}/ready")
    async def version_ready(name: str, version: str) -> schemas.ModelReady:
        return readiness(name, version)


def _add_memory_routes(app: FastAPI, repository: Repository) -> None:
    """Not `async`: their work grows with the number of models, so it stays off the event loop."""
    registry = CollectorRegistry()
    registry.register(ServerCollector(repository))
    ProcessCollector(registry=registry)

    @app.get("/v2/memory", response_model_exclude_none=True)
    def memory() -> MemoryReport:
        """Who holds each device's memory."""
        return memory_report(repository)

    @app.post("/v2/memory/trim")
    def trim() -> schemas.Trimmed:
        """Gives idle pool blocks and buffers back to the device. No model is unloaded."""
        with repository.device.backend.stream():
            return schemas.Trimmed(freed_bytes=repository.device.trim())

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type=_METRICS_CONTENT_TYPE)


def _tensors(specs: Iterable[TensorSpec]) -> list[schemas.TensorMetadata]:
    return [
        schemas.TensorMetadata(name=spec.name, datatype=spec.datatype, shape=spec.wire_shape)
        for spec in specs
    ]


async def _our_error(request: Request, error: TrtserveError) -> Response:
    headers, body = error_response(error)
    return Response(
        body, error.http_status, {key.decode(): value.decode() for key, value in headers}
    )


async def _routing_error(request: Request, error: HTTPException) -> Response:
    """Triton's clients read `error`, not FastAPI's `detail`."""
    message = f"{error.detail}: {request.method} {request.url.path}. /docs lists the routes"
    return JSONResponse({"error": message}, error.status_code, error.headers)
