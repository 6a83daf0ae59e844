"""Answers the fronts' calls on one replica, with the routes and the checks of any server."""

import asyncio
import itertools
import time
from dataclasses import dataclass

import orjson
import psutil
from starlette.types import ASGIApp

from trtserve.api.auth.access import Gate
from trtserve.api.auth.hosts import HostCheck
from trtserve.api.auth.keys import KeyFile, Role
from trtserve.api.http.app import create_app
from trtserve.api.http.inference import ADMIN_PATHS, InferenceRoute
from trtserve.api.intake import Intake
from trtserve.core.client import CoreClient, OnEnd
from trtserve.core.core import Core
from trtserve.core.ensemble import Consume
from trtserve.errors import ForbiddenError, UnavailableError, UnsupportedRequestError
from trtserve.ray_serve.exchange import Exchange, StreamedExchange
from trtserve.ray_serve.messages import Call, Introduction, LostChunk, Reply
from trtserve.ray_serve.reporter import Reporter
from trtserve.spec.messages import Answer, CoreRequest, Extras, Receipt
from trtserve.spec.sequences import START

_STALL_S = 20.0  # for a front to come back for more of a stream
_STALLED = b"data: %s\n\n" % orjson.dumps({"error": "the stream was ended, as it wasn't read"})


class _FleetGate(Gate):
    """Trusts no caller for its address, which a replica doesn't see."""

    def require(self, role: Role, authorization: bytes | None) -> None:
        try:
            super().require(role, authorization)
        except ForbiddenError:
            if self.has_keys:
                raise
            raise ForbiddenError(
                "this call needs an admin key. Give the fleet `api_keys`, or `allow_remote_admin`"
            ) from None


class _PlacedClient(CoreClient):
    """Sends the requests that the front has placed. The next may go to another replica."""

    def submit(
        self, request: CoreRequest, consume: Consume = None, on_end: OnEnd = None
    ) -> tuple[asyncio.Future[Answer], Receipt]:
        extras = request.extras
        if extras.flags & START or (
            extras.correlation_id and self.core.has_sequences(request.model)
        ):
            raise UnsupportedRequestError(
                "a sequence must stay on one replica. Send all its requests under /replicas/N"
            )
        return super().submit(request, consume, on_end)


@dataclass
class _Stream:
    exchange: StreamedExchange
    task: asyncio.Task[None]
    timer: asyncio.TimerHandle | None = None  # while no front is waiting for it


class Responder:
    """It is made on the event loop, which alone calls it."""

    def __init__(self, core: Core, intake: Intake, address: str, reporter: Reporter) -> None:
        """`address` is the one that Ray's proxies listen on."""
        config = core.config
        self._core, self._address, self._reporter = core, address, reporter
        self._forwards_headers = intake.http_forwarding is not None
        keys = KeyFile(config.api_keys) if config.api_keys else None
        hosts = HostCheck(config.allowed_hosts, address, address, has_keys=keys is not None)
        gate = _FleetGate(keys, hosts, trusts_callers=config.allow_remote_admin)
        self._named = create_app(CoreClient(core, intake.pending), intake, gate)
        placed_client = _PlacedClient(core, intake.pending)
        self._placed = InferenceRoute(placed_client, intake, gate, other_routes=self._named)
        self._exchanges: set[Exchange] = set()
        self._streams: dict[int, _Stream] = {}
        self._stream_ids = itertools.count(1)

    @property
    def _is_leaving(self) -> bool:
        return self._core.is_stopping or self._core.failure is not None

    async def introduce(self, known_digests: frozenset[str]) -> Introduction | None:
        """Gives nothing if the replica is on its way out."""
        if self._is_leaving:
            return None
        report = await self._reporter.report()
        names = None if report["names_digest"] in known_digests else self._reporter.names
        age_s = time.time() - psutil.Process().create_time()
        return Introduction(self._core.config, self._address, report, names, age_s)

    async def answer(self, call: Call) -> Reply:
        if call.rank is not None and call.rank != self._reporter.place()[0]:
            return Reply.of_error(call.path, UnavailableError(f"replica {call.rank} isn't running"))
        app = self._placed if call.rank is None else self._named
        with self._reporter.asked_for(call.model):
            if call.path.endswith("/generate_stream"):
                reply = await self.continue_stream(self._open_stream(call, app))
            else:
                await self._run(exchange := Exchange(call, self._exchanges), app)
                reply = exchange.take()
        # One who has named this replica is told what is wrong with it.
        if reply.status >= 500 and call.rank is None and self._is_leaving:
            return reply._replace(is_leaving=True)
        if reply.status == 200 and call.path.startswith(ADMIN_PATHS):
            return reply._replace(report=await self._reporter.report())
        return reply

    async def lose_chunk(self, chunk: LostChunk) -> None:
        """Ends its sequence. With keys on, that is found only by the key that started it."""
        if self._core.has_sequences(chunk.model):
            owner = chunk.owner if self._core.config.api_keys else ""
            extras = Extras(correlation_id=chunk.sequence_id, owner=owner)
            refusal = None if chunk.was_cancelled else UnavailableError("the front has refused it")
            self._core.lose_chunk(chunk.model, chunk.version, extras, refusal)

    async def continue_stream(self, stream_id: int) -> Reply:
        """Waits for more of a stream's response."""
        if (stream := self._streams.get(stream_id)) is None:
            return Reply(503, body=_STALLED)
        if stream.timer:
            stream.timer.cancel()
        try:
            if not stream.task.done():
                await stream.exchange.has_news.wait()
        except asyncio.CancelledError:
            self._end(stream_id)
            raise
        if stream.task.done():
            self._end(stream_id)
            return stream.exchange.take()
        stream.timer = asyncio.get_running_loop().call_later(_STALL_S, self._end, stream_id)
        return stream.exchange.take()._replace(stream_id=stream_id)

    async def end_stream(self, stream_id: int) -> None:
        self._end(stream_id)

    def _end(self, stream_id: int) -> None:
        if stream := self._streams.pop(stream_id, None):
            stream.task.cancel()
            if stream.timer:
                stream.timer.cancel()

    def _open_stream(self, call: Call, app: ASGIApp) -> int:
        exchange = StreamedExchange(call, self._exchanges)
        task = asyncio.create_task(self._run(exchange, app))
        task.add_done_callback(lambda _: exchange.has_news.set())
        self._streams[stream_id := next(self._stream_ids)] = _Stream(exchange, task)
        return stream_id

    async def _run(self, exchange: Exchange, app: ASGIApp) -> None:
        self._exchanges.add(exchange)
        try:
            await exchange.run(app, forwards_headers=self._forwards_headers)
        finally:
            self._exchanges.remove(exchange)
