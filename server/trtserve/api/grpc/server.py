"""Serves Triton's gRPC service with tritonclient's stubs, on the event loop that HTTP uses."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pydantic import BaseModel
from tritonclient.grpc import service_pb2

from trtserve.api import control
from trtserve.api.auth.access import Gate
from trtserve.api.auth.keys import Role
from trtserve.api.auth.tls import Tls
from trtserve.api.grpc.inference import Context, header, infer_once, infer_stream
from trtserve.api.grpc.receiving import Receiver
from trtserve.api.grpc.stopping import GrpcPort
from trtserve.api.intake import Intake
from trtserve.api.shared_memory.registry import cuda_status, refuse_cuda
from trtserve.config.server import ServerConfig
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import (
    InvalidRequestError,
    TooLargeError,
    TrtserveError,
    UnsupportedRequestError,
)
from trtserve.host_limits import usable_memory_bytes
from trtserve.protocol.grpc_messages import plain
from trtserve.protocol.grpc_wire import Received, parse_request

logger = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
# Those of a Python model's errors that HTTP has no status for.
_MODELS_CODES = {name: grpc.StatusCode[name] for name in ("UNKNOWN", "ALREADY_EXISTS", "CANCELLED")}
_MAX_INT32 = (1 << 31) - 1  # the most for any of gRPC's options; of a time, it means never
_COMPRESSION_LEVELS = "none", "low", "medium", "high"
_MAX_OTHER_BYTES = 1 << 16  # of a message that names a model, and no more
_MAX_DETAILS_BYTES = 2000  # they travel escaped in a header, which clients limit to 8 KiB
_MAX_CALLS_PER_CONNECTION = 4096
_LEAST_BYTES_FOR_WIDE_WINDOWS = 16 << 30
_MAX_HANDSHAKE_MS = 120_000  # gRPC's default
_HEALTH_PERIOD_S = 0.2
_ROLES = {
    "ServerLive": Role.NONE,
    "ServerReady": Role.NONE,
    "RepositoryModelLoad": Role.ADMIN,
    "RepositoryModelUnload": Role.ADMIN,
}


def create_server(
    client: CoreClient, intake: Intake, gate: Gate, address: str, tls: Tls | None
) -> GrpcPort:
    """Makes the server, on the event loop. Raises RuntimeError if it can't listen."""
    core, config = client.core, client.core.config
    server = grpc.aio.server(options=[*_options(config).items()])
    limits = config.read_timeout_ns / 1e9 or None, _max_message_bytes(config)
    receivers = {False: Receiver(*limits), True: Receiver(*limits, is_for_streams=True)}
    port, calls = GrpcPort(server), _calls(client, intake, gate)
    handlers = {
        each.name: _handler(
            each,
            calls.get(each.name, _lacking),
            core,
            gate,
            port,
            receivers[each.client_streaming],
        )
        for each in _SERVICE.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
    health_pb2_grpc.add_HealthServicer_to_server(_Health(core), server)
    if tls is None:
        port.number = server.add_insecure_port(address)
    else:
        pairs, is_mutual = [(tls.key, tls.certificate)], tls.client_ca is not None
        credentials = grpc.ssl_server_credentials(pairs, tls.client_ca, is_mutual)
        port.number = server.add_secure_port(address, credentials)
    return port


def _max_message_bytes(config: ServerConfig) -> int:
    return min(config.grpc.max_request_bytes or config.max_request_bytes, _MAX_INT32)


def _options(config: ServerConfig) -> dict[str, int]:
    def milliseconds(time_ns: int) -> int:
        return min(math.ceil(time_ns / 1e6) or _MAX_INT32, _MAX_INT32)

    own = config.grpc
    handshake_ms = min(milliseconds(config.read_timeout_ns), _MAX_HANDSHAKE_MS)
    return {
        "grpc.max_receive_message_length": _max_message_bytes(config),
        "grpc.max_send_message_length": _MAX_INT32,
        "grpc.server_handshake_timeout_ms": handshake_ms,
        # gRPC's default is on, with which a second server would silently get half of the calls.
        "grpc.so_reuseport": int(own.reuse_port),
        "grpc.max_concurrent_streams": _MAX_CALLS_PER_CONNECTION,
        # Its probe lets every call send megabytes before its turn, to fill a long fast link.
        "grpc.http2.bdp_probe": int(usable_memory_bytes() >= _LEAST_BYTES_FOR_WIDE_WINDOWS),
        "grpc.default_compression_level": _COMPRESSION_LEVELS.index(own.compression),
        "grpc.max_connection_age_ms": milliseconds(own.max_connection_age_ns),
        "grpc.max_connection_age_grace_ms": milliseconds(own.max_connection_age_grace_ns),
        "grpc.keepalive_time_ms": milliseconds(own.keepalive_time_ns),
        "grpc.keepalive_timeout_ms": milliseconds(own.keepalive_timeout_ns),
        # Without this too, gRPC gives every ping a minute.
        "grpc.http2.ping_timeout_ms": milliseconds(own.keepalive_timeout_ns),
        "grpc.keepalive_permit_without_calls": int(own.keepalive_permit_without_calls),
        "grpc.http2.max_pings_without_data": min(own.max_pings_without_data, _MAX_INT32),
        "grpc.http2.max_ping_strikes": min(own.max_ping_strikes, _MAX_INT32),
        "grpc.http2.min_ping_interval_without_data_ms": min(
            own.min_ping_interval_ns // 10**6, _MAX_INT32
        ),
    }


# It gives the response, or a body in HTTP's form, whose keys are the response's fields.
Call = Callable[[Any, Context], Awaitable[Any]]


def _calls(client: CoreClient, intake: Intake, gate: Gate) -> dict[str, Call]:
    core = client.core

    async def live(request: Any, context: Context) -> Any:
        return {"live": core.failure is None}

    async def ready(request: Any, context: Context) -> Any:
        return {"ready": core.why_not_ready is None}

    async def model_ready(request: Any, context: Context) -> Any:
        """Says whether a model is ready. An unknown one is no error, for clients that poll."""
        try:
            await core.require_ready(request.name, request.version or None)
        except TrtserveError:
            return {"ready": False}
        return {"ready": True}

    async def server_metadata(request: Any, context: Context) -> Any:
        return control.describe_server(core)

    async def config(request: Any, context: Context) -> Any:
        message = await core.triton_config(request.name, request.version or None)
        return service_pb2.ModelConfigResponse(config=message)

    async def statistics(request: Any, context: Context) -> Any:
        if request.name:
            return core.reports.statistics(request.name, request.version or None)
        return await asyncio.to_thread(core.reports.statistics)

    async def index(request: Any, context: Context) -> Any:
        rows = await control.index(core, only_ready=request.ready)
        return {"models": [row.model_dump(mode="json") for row in rows]}

    async def regions(request: Any, context: Context) -> Any:
        return {"regions": {x.name: x.model_dump() for x in intake.regions.status(request.name)}}

    async def register(request: Any, context: Context) -> None:
        intake.regions.register(request.name, request.key, request.offset, request.byte_size)

    async def unregister(request: Any, context: Context) -> None:
        intake.regions.unregister(request.name)

    async def cuda_regions(request: Any, context: Context) -> None:
        cuda_status(request.name)

    async def register_cuda(request: Any, context: Context) -> None:
        refuse_cuda()

    async def unregister_cuda(request: Any, context: Context) -> None:
        """Does nothing. Clients clear both kinds before they register either."""
        intake.regions.require_on()

    return {
        "ServerLive": live,
        "ServerReady": ready,
        "ModelReady": model_ready,
        "ServerMetadata": server_metadata,
        "ModelMetadata": lambda x, _: core.describe(x.name, x.version or None),
        "ModelInfer": lambda x, context: infer_once(client, intake, gate, x, context),
        "ModelStreamInfer": lambda x, context: infer_stream(client, intake, gate, x, context),
        "ModelConfig": config,
        "ModelStatistics": statistics,
        "RepositoryIndex": index,
        "RepositoryModelLoad": lambda x, _: control.load(core, x.model_name, plain(x.parameters)),
        "RepositoryModelUnload": lambda x, _: control.unload(
            core, x.model_name, plain(x.parameters)
        ),
        "SystemSharedMemoryStatus": regions,
        "SystemSharedMemoryRegister": register,
        "SystemSharedMemoryUnregister": unregister,
        "CudaSharedMemoryStatus": cuda_regions,
        "CudaSharedMemoryRegister": register_cuda,
        "CudaSharedMemoryUnregister": unregister_cuda,
    }


async def _lacking(request: Any, context: Context) -> None:
    raise UnsupportedRequestError.of(request.DESCRIPTOR.name.removesuffix("Request"))


def _handler(
    method: Any, call: Call, core: Core, gate: Gate, port: GrpcPort, receiver: Receiver
) -> "grpc.RpcMethodHandler[Any, Any]":
    """Makes a method's handler, which parses messages itself: after the key, with our errors."""
    request_type, response_type = (
        getattr(service_pb2, each.name) for each in (method.input_type, method.output_type)
    )
    role, is_inference = _ROLES.get(method.name, Role.INFER), method.name.endswith("Infer")
    if not core.config.allow_load_calls:  # then it is for the call to say so
        role = min(role, Role.INFER)
    may_be_large = is_inference or role is Role.ADMIN
    if "SharedMemory" in method.name and core.config.allow_client_shm:
        role = Role.ADMIN

    def admit(context: Context) -> None:
        # A browser can't speak gRPC itself, but a gRPC-Web proxy passes on its page's name.
        if gate.hosts.is_on and (origin := header(context, "origin")):
            gate.hosts.require(None, origin.encode(errors="replace"))
        if role is Role.ADMIN or gate.has_keys:
            given = header(context, "authorization")
            gate.require(role, given.encode(errors="replace"))

    def parsed(content: bytes) -> Received:
        if len(content) > _MAX_OTHER_BYTES and not may_be_large:
            raise TooLargeError(f"the message exceeds the maximum allowed, {_MAX_OTHER_BYTES}")
        try:
            if is_inference:
                return parse_request(content)
            return Received(request_type.FromString(content), len(content))
        except DecodeError as error:
            raise InvalidRequestError(
                f"the message is no {method.input_type.name}: {error}"
            ) from None

    async def each_message(context: Context) -> AsyncIterator[Received]:
        last_bytes = None
        while (content := await receiver.next_message(context, last_bytes)) is not None:
            admit(context)  # its key may have been removed since
            last_bytes = len(content)
            yield parsed(content)
            del content  # or an idle stream would keep it

    async def one_message(context: Context) -> Received:
        content = await receiver.message(context, is_small=not is_inference)
        port.hold()  # not before, or a caller who sends nothing would hold up a stop
        return parsed(content)

    async def handle(_: object, context: Context) -> Any:
        try:
            admit(context)
            if method.client_streaming:
                port.hold()
                return await call(each_message(context), context)
            if is_inference:
                return b"".join(await call(await one_message(context), context))
            message = (await one_message(context)).message
            if getattr(message, "repository_name", ""):
                raise UnsupportedRequestError("repository_name isn't supported. Leave it empty")
            body = await call(message, context)
            if not isinstance(body, response_type):
                fields = body.model_dump(mode="json") if isinstance(body, BaseModel) else body
                body = ParseDict(fields or {}, response_type(), ignore_unknown_fields=True)
            return body.SerializeToString()
        except TrtserveError as error:
            code = _MODELS_CODES.get(error.triton_code) or _CODES.get(
                error.http_status, grpc.StatusCode.INTERNAL
            )
            details = core.public_text(error)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise asyncio.CancelledError from None  # the caller has left. gRPC would log these.
        except Exception:
            logger.exception("a call of %s failed", method.name)
            code, details = (
                grpc.StatusCode.INTERNAL,
                "the call failed; the server's log has the cause",
            )
        cut = details.encode(errors="replace")[:_MAX_DETAILS_BYTES]
        return await context.abort(code, cut.decode(errors="ignore"))

    # On the wire, a call with one message is a stream of one.
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle)
    return grpc.stream_unary_rpc_method_handler(handle)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Serves grpc.health.v1. As in Triton, any service's name gets the server's readiness."""

    def __init__(self, core: Core) -> None:
        self._core = core

    async def Check(self, request: Any, context: Context) -> Any:  # noqa: N802
        is_ready = self._core.why_not_ready is None
        return health_pb2.HealthCheckResponse(status="SERVING" if is_ready else "NOT_SERVING")

    async def Watch(self, request: Any, context: Context) -> None:  # noqa: N802
        last = None
        while not (self._core.is_stopping or self._core.failure):
            if (response := await self.Check(request, context)) != last:
                await context.write(last := response)
            await asyncio.sleep(_HEALTH_PERIOD_S)
        await context.write(await self.Check(request, context))
