"""The inference route, as raw ASGI in front of the FastAPI app.

Going through FastAPI's router would cost several times all that is done here, so this path has no
pydantic model, middleware or executor. api/openapi.py describes it.
"""

import logging
import re
import time

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from trtserve.errors import (
    InvalidRequestError,
    TooLargeError,
    TrtserveError,
    UnavailableError,
    UnsupportedRequestError,
)
from trtserve.protocol.json_data import show
from trtserve.protocol.request import HEADER_LENGTH, decode_request
from trtserve.protocol.response import encode_response
from trtserve.repository.entry import Entry
from trtserve.repository.repository import Repository
from trtserve.scheduling.queue import Answer

logger = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]

_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")


class _CallerLeftError(TrtserveError):
    outcome = "cancelled"


class InferenceRoute:
    def __init__(
        self, repository: Repository, max_request_bytes: int, other_routes: ASGIApp
    ) -> None:
        self._repository = repository
        self._max_request_bytes = max_request_bytes
        self._other_routes = other_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _ROUTE.fullmatch(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            return await self._other_routes(scope, receive, send)
        if scope["method"] == "POST":
            status, headers, body = await self._respond(route[1], route[2], scope, receive)
        else:
            status, headers = 405, [_JSON, (b"allow", b"POST")]
            body = orjson.dumps({"error": f"the method is {scope['method']}, expected POST"})
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})

    async def _respond(
        self, name: str, version: str | None, scope: Scope, receive: Receive
    ) -> tuple[int, Headers, bytes]:
        stats, is_its_own = self._repository.unknown_stats, False
        try:
            entry = self._repository.find(name)
            stats = entry.stats[entry.source(version).version]
            entry.require_available(version)
            is_its_own = True
            return await self._infer(entry, version, scope, receive)
        except TrtserveError as error:
            failure = error.within(f"model '{name}'") if is_its_own else error.with_traceback(None)
        except Exception:
            logger.exception("model %r: a request failed", name)
            failure = TrtserveError("the request failed; the server's log has the cause")
        stats.outcomes[failure.outcome] += 1
        return failure.http_status, *error_response(failure)

    async def _infer(
        self, entry: Entry, version: str | None, scope: Scope, receive: Receive
    ) -> tuple[int, Headers, bytes]:
        started_ns = time.monotonic_ns()
        headers = dict(scope["headers"])
        body = await self._read_body(headers, receive)
        request = decode_request(body, headers.get(_HEADER_LENGTH))
        del body  # once decoded, JSON text needn't wait in the queue too
        queued = self._repository.infer(
            entry, request.inputs, version, request.outputs or (), request.timeout_us * 1000
        )
        answer = await queued.reply
        model = queued.model
        assert model is not None

        explanation = _explain(answer) if request.explain else None
        body, json_bytes = encode_response(
            model.name, model.version, request, answer.outputs, explanation
        )
        request_ns = time.monotonic_ns() - started_ns
        model.stats.record_success(request_ns, answer.queue_ns, answer.compute_ns)
        if json_bytes is None:
            return 200, [_JSON], body
        return 200, [_BINARY, (_HEADER_LENGTH, b"%d" % json_bytes)], body

    async def _read_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        if (encoding := headers.get(b"content-encoding")) and encoding.lower() != b"identity":
            raise UnsupportedRequestError(
                f"Content-Encoding is {show(encoding.decode('latin-1'))}, expected none"
            )
        self._check_size(int(headers.get(b"content-length", 0)))
        chunks: list[bytes] = []
        read_bytes = 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _CallerLeftError("the caller left before the body's end")
            chunks.append(message["body"])
            read_bytes += len(chunks[-1])
            self._check_size(read_bytes)  # a chunked body declares no length
            if not message["more_body"]:
                if not read_bytes and b"upgrade" in headers:  # uvicorn drops such a body
                    raise InvalidRequestError(
                        "the request offers an Upgrade, which isn't supported. "
                        "Set the client to HTTP/1.1"
                    )
                return b"".join(chunks)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_request_bytes:
            raise TooLargeError(
                f"a body of {size_bytes} bytes or more exceeds the maximum allowed, "
                f"{self._max_request_bytes}. Send less at once, or raise --max-request-size"
            )


def error_response(error: TrtserveError) -> tuple[Headers, bytes]:
    headers = [_JSON, (b"retry-after", b"1")] if isinstance(error, UnavailableError) else [_JSON]
    return headers, orjson.dumps({"error": str(error)})


def _explain(answer: Answer) -> dict[str, object]:
    return {
        "profile": answer.profile.name,
        "strategy": answer.profile.strategy,
        "batch_rows": answer.batch_rows,
        "queue_us": answer.queue_ns // 1000,
        "compute_us": answer.compute_ns // 1000,
    }
