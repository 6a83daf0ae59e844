"""Triton's gRPC service, and the health service: each method, who may call it, and its status."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from pydantic import BaseModel
from tritonclient.grpc import service_pb2

from trtserve.api import control
from trtserve.api.auth.access import Gate
from trtserve.api.auth.keys import Role
from trtserve.api.fleet import Header
from trtserve.api.grpc.inference import infer_once, infer_stream, lose_chunks
from trtserve.api.grpc.rpc import Rpc
from trtserve.api.http.bodies import SMALL_BYTES
from trtserve.api.intake import Intake
from trtserve.api.shared_memory.registry import cuda_status, refuse_cuda
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import (
    InvalidRequestError,
    TrtserveError,
    UnsupportedRequestError,
)
from trtserve.protocol import compression
from trtserve.protocol.grpc_messages import plain
from trtserve.protocol.grpc_wire import (
    Received,
    parse_head,
    parse_in_steps,
    parse_refused,
    parse_request,
)
from trtserve.protocol.json_data import show

logger = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = "/grpc.health.v1.Health"
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
}
# Those of a Python model's errors that HTTP has no status for.
_MODELS_CODES = {name: StatusCode[name] for name in ("UNKNOWN", "ALREADY_EXISTS", "CANCELLED")}
_MAX_MESSAGE_BYTES = (1 << 31) - 1  # protobuf's
_MAX_OTHER_BYTES = 1 << 16  # of a message that names a model, and no more
_HEALTH_PERIOD_S = 0.2
_ROLES = {
    "ServerLive": Role.NONE,
    "ServerReady": Role.NONE,
    "RepositoryModelLoad": Role.ADMIN,
    "RepositoryModelUnload": Role.ADMIN,
}


# It gives the response, or a body in HTTP's form, whose keys are the response's fields.
Call = Callable[[Any, Header], Awaitable[Any]]
_Method = Callable[[Rpc], Coroutine[Any, Any, None]]


class Service:
    """Answers the calls of one port. Only the event loop calls it."""

    def __init__(self, client: CoreClient, intake: Intake, gate: Gate) -> None:
        self._client, self._core, self._intake, self._gate = client, client.core, intake, gate
        config, calls = client.core.config, _calls(client.core, intake)
        max_bytes = config.grpc.max_request_bytes or config.max_request_bytes
        self._max_bytes = min(max_bytes, _MAX_MESSAGE_BYTES)
        self._timeout_s = config.read_timeout_ns / 1e9 or None
        self._compresses = config.grpc.compression != "none"
        own = {"ModelInfer": self._infer_once, "ModelStreamInfer": self._infer_stream}
        self._methods: dict[str, tuple[_Method, Role]] = {
            f"/{_SERVICE.full_name}/{each.name}": (
                own.get(each.name) or partial(self._answer, each, calls.get(each.name, _lacking)),
                self._role(each.name),
            )
            for each in _SERVICE.methods
        }
        self._methods[f"{_HEALTH}/Check"] = self._check_health, Role.NONE
        self._methods[f"{_HEALTH}/Watch"] = self._watch_health, Role.NONE

    async def handle(self, rpc: Rpc) -> None:
        """Answers a call. Its key is checked before any message is read."""
        try:
            if (found := self._methods.get(rpc.path)) is None:
                raise UnsupportedRequestError(f"there is no method {show(rpc.path)}")
            if not rpc.header("content-type").startswith(b"application/grpc"):
                raise InvalidRequestError("the content type is not application/grpc")
            self._admit(rpc, found[1])
            if self._compresses:
                offers = rpc.header("grpc-accept-encoding").replace(b"identity", b"")
                rpc.encoding = compression.response_encoding(b"," + offers)
            await found[0](rpc)
            rpc.finish()
        except TrtserveError as error:
            code = _MODELS_CODES.get(error.triton_code) or _CODES.get(error.http_status)
            rpc.finish(code or StatusCode.INTERNAL, self._core.public_text(error))
        except Exception:
            logger.exception("a call of %s failed", rpc.path)
            rpc.finish(StatusCode.INTERNAL, "the call failed; the server's log has the cause")

    def lose_unread(self, rpc: Rpc, heads: Iterable[bytes]) -> None:
        """Ends the sequences of the chunks that a call has ended without reading."""
        if rpc.path.endswith("Infer"):
            with suppress(TrtserveError):
                self._admit(rpc, Role.INFER)
                chunks = (parse_head(each) for each in heads if b"sequence_id" in each)
                lose_chunks(self._core, self._gate, rpc, chunks)

    def _role(self, name: str) -> Role:
        """Where loads or shared memory are off, it is for their calls to say so."""
        config, role = self._core.config, _ROLES.get(name, Role.INFER)
        if "SharedMemory" in name and config.allow_client_shm:
            return Role.ADMIN
        return role if config.allow_load_calls else min(role, Role.INFER)

    def _admit(self, rpc: Rpc, role: Role) -> None:
        gate = self._gate
        # A browser can't speak gRPC itself, but a gRPC-Web proxy passes on its page's name.
        if gate.hosts.is_on and (origin := rpc.header("origin")):
            gate.hosts.require(None, origin)
        if role is Role.ADMIN or gate.has_keys:
            gate.require(role, rpc.header("authorization"))

    async def _infer_once(self, rpc: Rpc) -> None:
        content = rpc.read_at_once(self._max_bytes)
        held = [_parsed(content) if content is not None else await self._read_request(rpc)]
        del content
        rpc.is_held = True  # not before, or a caller who sends nothing would hold up a stop
        await infer_once(self._client, self._intake, self._gate, held, rpc)

    async def _infer_stream(self, rpc: Rpc) -> None:
        rpc.is_held = True
        await infer_stream(self._client, self._intake, self._gate, self._requests(rpc), rpc)

    async def _requests(self, rpc: Rpc) -> AsyncIterator[Received]:
        while (content := rpc.read_at_once(self._max_bytes)) is not None or (
            await rpc.await_message()
        ):
            if self._gate.has_keys:
                self._admit(rpc, Role.INFER)  # its key may have been removed since
            yield await self._read_request(rpc) if content is None else _parsed(content)

    async def _read_request(self, rpc: Rpc) -> Received:
        """Reads a request. Of one that is refused, it keeps enough to say whose that was."""
        refusal: TrtserveError
        try:
            content = await rpc.read(self._max_bytes, self._timeout_s)
            if len(content) <= SMALL_BYTES:
                rpc.take_head()
                return _parsed(bytes(content))
            received = await self._intake.pace(parse_in_steps(content))
        except DecodeError as error:
            refusal = _malformed("ModelInferRequest", error)
        except TrtserveError as error:
            refusal = error.again()
        else:
            rpc.take_head()
            return received
        return parse_refused(rpc.unpacked(*rpc.take_head()), refusal)

    async def _answer(self, method: Any, call: Call, rpc: Rpc) -> None:
        request_type, response_type = (
            getattr(service_pb2, each.name) for each in (method.input_type, method.output_type)
        )
        may_be_large = _ROLES.get(method.name) is Role.ADMIN and self._core.config.allow_load_calls
        content = await rpc.read(
            self._max_bytes if may_be_large else _MAX_OTHER_BYTES, self._timeout_s
        )
        rpc.is_held = True
        try:
            message = request_type.FromString(bytes(content))
        except DecodeError as error:
            raise _malformed(method.input_type.name, error) from None
        if getattr(message, "repository_name", ""):
            raise UnsupportedRequestError("repository_name isn't supported. Leave it empty")
        body = await call(message, rpc.header)
        if not isinstance(body, response_type):
            fields = body.model_dump(mode="json") if isinstance(body, BaseModel) else body
            body = ParseDict(fields or {}, response_type(), ignore_unknown_fields=True)
        await rpc.write([body.SerializeToString()])

    async def _check_health(self, rpc: Rpc) -> None:
        await rpc.read(_MAX_OTHER_BYTES, self._timeout_s)
        await rpc.write([self._health()])

    async def _watch_health(self, rpc: Rpc) -> None:
        await rpc.read(_MAX_OTHER_BYTES, self._timeout_s)
        last, rpc.is_held = None, True
        while not (self._core.is_stopping or self._core.failure):
            if (response := self._health()) != last:
                await rpc.write([last := response])
            await asyncio.sleep(_HEALTH_PERIOD_S)
        await rpc.write([self._health()])

    def _health(self) -> bytes:
        """As in Triton, any service's name gets the server's readiness."""
        status = "SERVING" if self._core.why_not_ready is None else "NOT_SERVING"
        response: bytes = health_pb2.HealthCheckResponse(status=status).SerializeToString()
        return response


def _parsed(content: bytes) -> Received:
    try:
        return parse_request(content)
    except DecodeError as error:
        return parse_refused(content, _malformed("ModelInferRequest", error))


def _malformed(kind: str, error: DecodeError) -> InvalidRequestError:
    return InvalidRequestError(f"the message is no {kind}: {error}")


def _calls(core: Core, intake: Intake) -> dict[str, Call]:
    async def live(request: Any) -> Any:
        return {"live": core.failure is None}

    async def ready(request: Any) -> Any:
        return {"ready": core.why_not_ready is None}

    async def model_ready(request: Any) -> Any:
        """Says whether a model is ready. An unknown one is no error, for clients that poll."""
        try:
            await core.require_ready(request.name, request.version or None)
        except TrtserveError:
            return {"ready": False}
        return {"ready": True}

    async def server_metadata(request: Any) -> Any:
        return control.describe_server(core)

    async def config(request: Any) -> Any:
        message = await core.triton_config(request.name, request.version or None)
        return service_pb2.ModelConfigResponse(config=message)

    async def statistics(request: Any) -> Any:
        model = request.name or None, request.version or None
        return await asyncio.to_thread(core.reports.statistics, *model)

    async def load(request: Any, header: Header) -> None:
        await control.load(core, header, request.model_name, plain(request.parameters))

    async def unload(request: Any, header: Header) -> None:
        await control.unload(core, header, request.model_name, plain(request.parameters))

    async def index(request: Any, header: Header) -> Any:
        rows = await control.index(core, header, only_ready=request.ready)
        return {"models": [row.model_dump(mode="json") for row in rows]}

    async def regions(request: Any) -> Any:
        return {"regions": {x.name: x.model_dump() for x in intake.regions.status(request.name)}}

    async def register(request: Any) -> None:
        intake.regions.register(request.name, request.key, request.offset, request.byte_size)

    async def unregister(request: Any) -> None:
        intake.regions.unregister(request.name)

    async def cuda_regions(request: Any) -> None:
        cuda_status(request.name)

    async def register_cuda(request: Any) -> None:
        refuse_cuda()

    async def unregister_cuda(request: Any) -> None:
        """Does nothing. Clients clear both kinds before they register either."""
        intake.regions.require_on()

    of_this_server: dict[str, Callable[[Any], Awaitable[Any]]] = {
        "ServerLive": live,
        "ServerReady": ready,
        "ModelReady": model_ready,
        "ServerMetadata": server_metadata,
        "ModelMetadata": lambda x: core.describe(x.name, x.version or None),
        "ModelConfig": config,
        "ModelStatistics": statistics,
        "SystemSharedMemoryStatus": regions,
        "SystemSharedMemoryRegister": register,
        "SystemSharedMemoryUnregister": unregister,
        "CudaSharedMemoryStatus": cuda_regions,
        "CudaSharedMemoryRegister": register_cuda,
        "CudaSharedMemoryUnregister": unregister_cuda,
    }
    return {
        **{name: partial(_without_header, call) for name, call in of_this_server.items()},
        "RepositoryIndex": index,
        "RepositoryModelLoad": load,
        "RepositoryModelUnload": unload,
    }


async def _without_header(call: Callable[[Any], Awaitable[Any]], request: Any, _: Header) -> Any:
    return await call(request)


async def _lacking(request: Any, _: Header) -> None:
    raise UnsupportedRequestError.of(request.DESCRIPTOR.name.removesuffix("Request"))
