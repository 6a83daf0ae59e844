"""The gate and the inference route, as raw ASGI in front of the FastAPI app.

Going through FastAPI's router would cost several times all that is done here, so this path has no
pydantic model or middleware. api/http/openapi.py describes it.
"""

import asyncio
import re
from collections.abc import Iterator
from functools import lru_cache

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve.api.auth.access import Gate
from trtserve.api.auth.keys import Role
from trtserve.api.chunks import sequence_header
from trtserve.api.http.bodies import SMALL_BYTES, Body, declared_length
from trtserve.api.http.connection import AS_SENT, Caller, Headers
from trtserve.api.http.docs_page import DOCS_FILES
from trtserve.api.http.generate import GENERATE_ROUTE, generate
from trtserve.api.http.id_search import IdSearch
from trtserve.api.http.shared_memory_routes import SHARED_MEMORY_PATHS
from trtserve.api.http.status_page import PAGE_FILES
from trtserve.api.http.text_routes import TEXT_CALLS, answer_text
from trtserve.api.http.text_schemas import error_field
from trtserve.api.inference import Result, infer
from trtserve.api.intake import Call, Intake
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.errors import (
    InvalidRequestError,
    TooLargeError,
    TrtserveError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedEncodingError,
)
from trtserve.memory.host import HostReservation
from trtserve.protocol import compression, response
from trtserve.protocol.request import (
    HEADER_LENGTH,
    InferRequest,
    decode_in_steps,
    decode_raw,
    decode_request,
)
from trtserve.protocol.response import Parts
from trtserve.spec.sequences import SequenceId

_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
# A browser can't send a key for the pages, which say nothing of this server's models.
_OPEN_PATHS = frozenset(
    {"/v2/health/live", "/v2/health/ready", "/openapi.json", *DOCS_FILES, *PAGE_FILES}
)
_CONTROL_PATH = "/v2/repository/models/"
ADMIN_PATHS = (_CONTROL_PATH, "/v2/memory/trim")  # by how they begin
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_ONLY_JSON = (_JSON,)
_WRITE_BYTES = 1 << 20


@lru_cache(64)
def _model_in(path: str) -> tuple[str, str | None] | None:
    """Returns the model and version that an inference path names. None for any other path."""
    route = _ROUTE.fullmatch(path)
    return (route[1], route[2]) if route else None


class InferenceRoute:
    """Admits every request, answers those for inference, and passes the rest to FastAPI."""

    def __init__(
        self, client: CoreClient, intake: Intake, gate: Gate, other_routes: ASGIApp
    ) -> None:
        self._client = client
        self._core = client.core
        self._intake = intake
        self._gate = gate
        self._passed_hosts = gate.hosts.passed
        self._other_routes = other_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, given, intake = _model_in(scope["path"]), dict(scope["headers"]), self._intake
        connection: Caller = scope["state"]["connection"]
        try:
            if (
                route is None
                or self._gate.has_keys
                or given.get(b"host") not in self._passed_hosts
                or b"origin" in given
            ):
                self._admit(scope["path"], given)
            generating = None if route else GENERATE_ROUTE.fullmatch(scope["path"])
            if not (route or generating or scope["path"] in TEXT_CALLS):
                return await self._other_routes(scope, receive, send)
            call = Call(self._client, intake, connection.watch)
            if self._gate.has_keys:
                call.authorization = given.get(b"authorization")
            if intake.http_forwarding:
                call.forwarded = intake.http_forwarding.select(scope["state"].get(AS_SENT, ()))
            if scope["method"] == "POST" and route:
                exchange = _Exchange(self._core, intake, self._gate, given, connection, receive)
                name, version = route
                headers, parts = await infer(call, name, version, exchange)
                status = 200
            elif scope["method"] == "POST" and generating:
                if (body := await generate(call, generating, given, receive, send)) is None:
                    return None
                status, headers, parts = 200, _ONLY_JSON, [body]
            elif scope["method"] == "POST":
                parts = await answer_text(call, scope["path"], given, receive, connection)
                status, headers = 200, _ONLY_JSON
            else:
                status, headers = 405, (_JSON, (b"allow", b"POST"))
                message = f"the method is {scope['method']}, expected POST"
                parts = [orjson.dumps({"error": error_field(scope["path"], status, message)})]
            if call.sequence:
                headers += (sequence_header(call.sequence),)
        except TrtserveError as error:
            headers, refusal = error_response(error, self._core, scope["path"])
            status, parts = error.http_status, [refusal]
        except asyncio.CancelledError:
            return None  # the caller has left, or the server is being stopped by force
        is_plain = len(parts) == 1 and scope["method"] == "POST" and not intake.refusal
        if not (is_plain and connection.respond(status, headers, parts[0])):
            await self._send(status, headers, parts, send)
        if status == 503:
            await connection.rest(intake.await_retry_turn)
        return None

    def _admit(self, path: str, headers: dict[bytes, bytes]) -> None:
        self._gate.hosts.require(headers.get(b"host"), headers.get(b"origin"))
        if self._needs_admin(path):
            _require_admin(self._gate, headers)
        elif path not in _OPEN_PATHS:
            self._gate.require(Role.INFER, headers.get(b"authorization"))

    def _needs_admin(self, path: str) -> bool:
        """Where loads or shared memory are off, it is for their routes to say so."""
        if path.startswith(SHARED_MEMORY_PATHS):
            return self._core.config.allow_client_shm
        if path.startswith(_CONTROL_PATH):
            return self._core.config.allow_load_calls
        return path.startswith(ADMIN_PATHS)

    async def _send(self, status: int, headers: Headers, parts: Parts, send: Send) -> None:
        size_bytes = sum(map(len, parts))
        headers += ((b"content-length", b"%d" % size_bytes),)
        if self._intake.refusal:
            headers += ((b"connection", b"close"),)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size_bytes <= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": b"".join(parts)})
        else:
            await self._send_large(parts, size_bytes, send)

    async def _send_large(self, parts: Parts, size_bytes: int, send: Send) -> None:
        """Sends a body as fast as the caller takes it, and holds host memory for it meanwhile."""
        with HostReservation(self._intake.pending) as memory:
            memory.adopt(size_bytes)
            for piece in _pieces(parts):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
            await send({"type": "http.response.body", "body": b""})


class _Exchange:
    __slots__ = (
        "_connection",
        "_core",
        "_gate",
        "_headers",
        "_intake",
        "_receive",
        "_search",
        "is_alone",
    )

    def __init__(
        self,
        core: Core,
        intake: Intake,
        gate: Gate,
        headers: dict[bytes, bytes],
        connection: Caller,
        receive: Receive,
    ) -> None:
        self._core = core
        self._intake = intake
        self._gate = gate
        self._headers = headers
        self._connection = connection
        self._receive = receive
        self._search: IdSearch | None = None
        self.is_alone = len(connection.tasks) == 1 and not intake.call_count

    def read_at_once(self) -> InferRequest | None:
        header_length = self._headers.get(_HEADER_LENGTH)
        if header_length == b"0" or b"content-encoding" in self._headers:
            return None
        body = self._connection.take_whole_body(SMALL_BYTES)
        if body is None:
            return None
        try:
            if len(body) > (max_bytes := self._core.config.max_request_bytes):
                raise TooLargeError.of_body(f"{len(body)} bytes", max_bytes)
            if header_length is None:
                return decode_request(body, None)
            heads = self._intake.heads
            return heads.decode(body, header_length) or self._decode(body, header_length)
        except TrtserveError:
            self._id_search().take_whole(body)
            raise

    async def read(self, call: Call) -> InferRequest:
        headers, max_bytes = self._headers, self._core.config.max_request_bytes
        header_length, heads = headers.get(_HEADER_LENGTH), self._intake.heads
        declared_bytes = declared_length(headers)
        if declared_bytes < 0 or SMALL_BYTES < declared_bytes <= max_bytes:
            self._core.require_room(call.name, call.version)
        with Body(self._intake, max_bytes) as reader:
            search = self._id_search() if self._core.has_sequences(call.name) else None
            body = await reader.read(headers, search.receive if search else self._receive)
            if search:
                search.take_whole(body)
            if header_length == b"0":
                return decode_raw(body, await self._core.view(call.name, call.version))
            if header_length and (request := heads.decode(body, header_length)):
                return request
            if len(body) <= SMALL_BYTES:
                return self._decode(body, header_length)
            steps = decode_in_steps(body, header_length, reader.tensors.grow)
            request = await self._intake.pace(steps)
            heads.remember(body, header_length, request)
            return request

    async def read_image(self, call: Call) -> bytearray | None:
        is_declared = self._headers.get(b"content-type", b"").lower().startswith(b"image/")
        if not is_declared or self._headers.get(_HEADER_LENGTH, b"0") != b"0":
            return None
        self._core.require_room(call.name, call.version)
        with Body(self._intake, self._core.config.max_request_bytes) as reader:
            return await reader.read(self._headers, self._receive)

    async def find_sequence_id(self) -> SequenceId:
        return await self._id_search().finish()

    def _id_search(self) -> IdSearch:
        self._search = self._search or IdSearch(self._headers, self._receive)
        return self._search

    def require_admin(self) -> None:
        _require_admin(self._gate, self._headers)

    def _decode(self, body: bytearray, header_length: bytes | None) -> InferRequest:
        request = decode_request(body, header_length)
        self._intake.heads.remember(body, header_length, request)
        return request

    def write_at_once(self, result: Result, size_bytes: int) -> tuple[Headers, Parts] | None:
        self._connection.awaited, accepted = None, self._headers.get(b"accept-encoding")
        if size_bytes > SMALL_BYTES:
            return None
        body, json_bytes = response.encode_response(*result)
        if len(body) > (max_bytes := self._intake.max_response_bytes):
            raise InvalidRequestError.of_outputs(max_bytes)
        headers = _ONLY_JSON if json_bytes is None else _binary_headers(json_bytes)
        if accepted and (encoding := compression.response_encoding(accepted)):
            return (*headers, (b"content-encoding", encoding)), compression.compress(
                [body], encoding
            )
        return headers, [body]

    async def write(self, result: Result, size_bytes: int) -> tuple[Headers, Parts]:
        steps = response.encode_in_steps(*result, self._core.config.max_response_bytes)
        parts, json_bytes = await self._intake.pace(steps)
        headers = _ONLY_JSON if json_bytes is None else _binary_headers(json_bytes)
        accepted = self._headers.get(b"accept-encoding")
        if accepted and (encoding := compression.response_encoding(accepted)):
            # zlib works without the GIL.
            parts = await asyncio.to_thread(compression.compress, parts, encoding)
            return (*headers, (b"content-encoding", encoding)), parts
        return headers, parts


def _require_admin(gate: Gate, headers: dict[bytes, bytes]) -> None:
    gate.require(Role.ADMIN, headers.get(b"authorization"))
    gate.hosts.require_own_page(headers.get(b"host"), headers.get(b"origin"))


def _binary_headers(json_bytes: int) -> Headers:
    return _BINARY, (_HEADER_LENGTH, b"%d" % json_bytes)


def error_response(error: TrtserveError, core: Core, path: str = "") -> tuple[Headers, bytes]:
    headers = [_JSON]
    if isinstance(error, UnavailableError):
        headers.append((b"retry-after", b"%d" % error.retry_after_s))
    elif isinstance(error, UnauthorizedError):
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, UnsupportedEncodingError):
        headers.append((b"accept-encoding", b"gzip, deflate"))
    field = error_field(path, error.http_status, core.public_text(error), error)
    return tuple(headers), orjson.dumps({"error": field})


def _pieces(parts: Parts) -> Iterator[memoryview]:
    for part in (memoryview(each) for each in parts):
        for start in range(0, len(part), _WRITE_BYTES):
            yield part[start : start + _WRITE_BYTES]
