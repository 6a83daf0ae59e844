"""gRPC, with tritonclient's stubs: a thin adapter over what HTTP uses. On the same event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pydantic import BaseModel
from tritonclient.grpc import service_pb2

from trtserve.api import control
from trtserve.api.grpc_inference import Context, infer_once, infer_stream
from trtserve.api.metadata import describe_model, describe_server
from trtserve.api.model_config import served_config
from trtserve.api.statistics import all_statistics, model_statistics
from trtserve.errors import InvalidRequestError, TrtserveError, UnsupportedRequestError
from trtserve.protocol.grpc_messages import plain
from trtserve.repository.repository import Repository

logger = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_MAX_MESSAGE_BYTES = (1 << 31) - 1
_MAX_DETAILS_BYTES = 2000  # they travel escaped in a header, which clients limit to 8 KiB
_HEALTH_PERIOD_S = 0.2


def create_server(repository: Repository, address: str) -> tuple[grpc.aio.Server, int]:
    """With its port. On the event loop. Raises RuntimeError if it can't listen."""
    server = grpc.aio.server(
        options=[
            (
                "grpc.max_receive_message_length",
                min(repository.config.max_request_bytes, _MAX_MESSAGE_BYTES),
            ),
            ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
            # Or a second server on the port would silently get half of the calls.
            ("grpc.so_reuseport", 0),
            # Triton has flags to allow its clients' pings. Here none is too frequent.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_ping_strikes", 0),
        ]
    )
    calls = _calls(repository)
    handlers = {
        each.name: _handler(each, calls.get(each.name, _lacking)) for each in _SERVICE.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
    health_pb2_grpc.add_HealthServicer_to_server(_Health(repository), server)
    return server, server.add_insecure_port(address)


# It gives the response, or a body in HTTP's form, whose keys are the response's fields.
Call = Callable[[Any, Context], Awaitable[Any]]


def _calls(repository: Repository) -> dict[str, Call]:
    async def live(request: Any, context: Context) -> Any:
        return {"live": True}

    async def ready(request: Any, context: Context) -> Any:
        return {"ready": repository.why_not_ready is None}

    async def model_ready(request: Any, context: Context) -> Any:
        """An unknown model is no error, which suits clients that poll."""
        try:
            repository.find_available(request.name, request.version or None)
        except TrtserveError:
            return {"ready": False}
        return {"ready": True}

    async def server_metadata(request: Any, context: Context) -> Any:
        return describe_server()

    async def config(request: Any, context: Context) -> Any:
        message = await served_config(repository, request.name, request.version or None)
        return service_pb2.ModelConfigResponse(config=message)

    async def statistics(request: Any, context: Context) -> Any:
        if request.name:
            return model_statistics(repository, request.name, request.version or None)
        return await asyncio.to_thread(all_statistics, repository)

    async def index(request: Any, context: Context) -> Any:
        rows = await control.index(repository, only_ready=request.ready)
        return {"models": [row.model_dump(mode="json") for row in rows]}

    async def no_regions(request: Any, context: Context) -> Any:
        if request.name:
            raise InvalidRequestError("Unable to find shared memory region: none can be registered")

    return {
        "ServerLive": live,
        "ServerReady": ready,
        "ModelReady": model_ready,
        "ServerMetadata": server_metadata,
        "ModelMetadata": lambda x, _: describe_model(repository, x.name, x.version or None),
        "ModelInfer": lambda x, context: infer_once(repository, x, context),
        "ModelStreamInfer": lambda x, context: infer_stream(repository, x, context),
        "ModelConfig": config,
        "ModelStatistics": statistics,
        "RepositoryIndex": index,
        "RepositoryModelLoad": lambda x, _: control.load(
            repository, x.model_name, plain(x.parameters)
        ),
        "RepositoryModelUnload": lambda x, _: control.unload(repository, x.model_name),
        "SystemSharedMemoryStatus": no_regions,
        "CudaSharedMemoryStatus": no_regions,
    }


async def _lacking(request: Any, context: Context) -> None:
    raise UnsupportedRequestError.of(request.DESCRIPTOR.name.removesuffix("Request"))


def _handler(method: Any, call: Call) -> "grpc.RpcMethodHandler[Any, Any]":
    """It parses the bytes itself, so that a broken message is the caller's error."""
    request_type, response_type = (
        getattr(service_pb2, each.name) for each in (method.input_type, method.output_type)
    )

    def parsed(content: bytes) -> Any:
        try:
            return request_type.FromString(content)
        except DecodeError:
            raise InvalidRequestError(f"the message is no {method.input_type.name}") from None

    async def each_parsed(contents: AsyncIterator[bytes]) -> AsyncIterator[Any]:
        async for content in contents:
            yield parsed(content)

    async def handle(content: Any, context: Context) -> Any:
        try:
            if method.client_streaming:
                return await call(each_parsed(content), context)
            body = await call(parsed(content), context)
            if isinstance(body, response_type):
                return body
            fields = body.model_dump(mode="json") if isinstance(body, BaseModel) else body or {}
            return ParseDict(fields, response_type(), ignore_unknown_fields=True)
        except TrtserveError as error:
            code, details = _CODES.get(error.http_status, grpc.StatusCode.INTERNAL), str(error)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise  # gRPC's own, such as for a caller that has left
        except Exception:
            logger.exception("a call of %s failed", method.name)
            code, details = (
                grpc.StatusCode.INTERNAL,
                "the call failed; the server's log has the cause",
            )
        return await context.abort(
            code, details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
        )

    create = (
        grpc.stream_stream_rpc_method_handler
        if method.client_streaming
        else grpc.unary_unary_rpc_method_handler
    )
    return create(handle, response_serializer=response_type.SerializeToString)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """grpc.health.v1. As in Triton, it gives the server's readiness for any service's name."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    async def Check(self, request: Any, context: Context) -> Any:  # noqa: N802
        is_ready = self._repository.why_not_ready is None
        return health_pb2.HealthCheckResponse(status="SERVING" if is_ready else "NOT_SERVING")

    async def Watch(self, request: Any, context: Context) -> None:  # noqa: N802
        last = None
        while not self._repository.is_stopping:
            if (response := await self.Check(request, context)) != last:
                await context.write(last := response)
            await asyncio.sleep(_HEALTH_PERIOD_S)
        await context.write(await self.Check(request, context))
