"""Keeps the books of the calls that the front end has taken on. Only the event loop uses it."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar, cast

from trtserve.api.forwarding import HeaderForwarding
from trtserve.api.shared_memory.region import Region
from trtserve.api.shared_memory.registry import Registry
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.core.client import CoreClient
from trtserve.core.ensemble import Consume
from trtserve.errors import TrtserveError, UnavailableError
from trtserve.memory.host import HostBudget, HostReservation, Tally
from trtserve.protocol.heads import KnownHeads
from trtserve.protocol.steps import Steps
from trtserve.spec.messages import Answer, CoreRequest, Extras
from trtserve.spec.tensors import Tensors
from trtserve.tasks.images.memory import DecodingMemory, Turn

logger = logging.getLogger(__name__)

T = TypeVar("T")

_AHEAD_S = 0.1
_LARGE_BYTES = 1 << 17


class Sharing(NamedTuple):
    """What a worker has in common with the others."""

    reading: Tally | None = None
    pending: Tally | None = None
    decoding: Tally | None = None
    decoding_turn: Turn = nullcontext
    regions: Registry | None = None
    connections: Mapping[str, Tally] = {}  # for `http` and `grpc`


class Intake:
    def __init__(self, config: ServerConfig, sharing: Sharing | None = None) -> None:
        reading, pending, decoding, turn, regions, self.connections = sharing or Sharing()
        self.reading = HostBudget(config.reading_bytes, "bodies being read", reading)
        self.pending = HostBudget(config.max_pending_bytes, "unanswered requests", pending)
        # For the pictures' threads.
        self.decoding = DecodingMemory(config.max_decoding_bytes, decoding, turn)
        # Responses may go past `pending` by this, or a flood would leave no room to answer any.
        self.responding_bytes = config.responding_bytes
        self.max_response_bytes = config.max_response_bytes
        self.call_count = 0  # of inference, from their headers until their responses are made
        self.replies: set[asyncio.Future[Any]] = set()  # that those wait for
        self.refusal: UnavailableError | None = None  # for every new request
        self.is_given_up = False  # and for those that are still being read
        self.large_count = 0  # of requests, since the heap was last tended
        self.heads = KnownHeads()
        self.regions = regions or Registry(is_on=config.allow_client_shm)
        self.http_forwarding, self.grpc_forwarding = (
            HeaderForwarding(pattern, config) if pattern else None
            for pattern in (config.header_forward_pattern, config.grpc.header_forward_pattern)
        )
        self.closed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._retry_turn = asyncio.Lock()

    def close(self, refusal: UnavailableError) -> None:
        """Refuses all new requests."""
        self.refusal = refusal
        self.closed.set()

    def give_up(self, refusal: UnavailableError) -> None:
        """Answers all who wait, even for a run that is under way."""
        self.close(refusal)
        self.is_given_up = True
        for reply in self.replies:
            if not reply.done():
                reply.set_exception(refusal.again())

    async def await_retry_turn(self) -> None:
        """Lets one refused caller come back in each turn of the loop, however many want to."""
        async with self._retry_turn:
            await asyncio.sleep(0)

    async def run_ahead(self, work: Callable[[], T]) -> T:
        """Does work in a thread, and pauses `pace` meanwhile.

        Otherwise the thread would wait for the GIL after each system call.
        """
        task = asyncio.create_task(asyncio.to_thread(work))
        async with self._turn:
            await asyncio.wait([task], timeout=_AHEAD_S)
        return await task

    async def pace(self, steps: Steps[T]) -> T:
        """Does work in steps. However many are under way, a turn of the loop has only one step."""
        try:
            next(steps)
            while True:
                async with self._turn:
                    await asyncio.sleep(0)
                    next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


class Call:
    """The bookkeeping of one inference call, of any kind and on any transport.

    Leaving its `with` gives back its host memory and regions, aborts what it still waits for, and
    counts it as one outcome. Only a TrtserveError or a cancellation comes out of it.
    """

    __slots__ = (
        "_awaited",
        "_has_expired",
        "_is_its_own",
        "_request_id",
        "_served_version",
        "_started_ns",
        "_was_queued",
        "_watch",
        "answer",
        "authorization",
        "client",
        "forwarded",
        "intake",
        "memory",
        "name",
        "on_sent",
        "regions",
        "reply",
        "sequence",
        "version",
    )

    def __init__(
        self,
        client: CoreClient,
        intake: Intake,
        watch: Callable[[asyncio.Future[Any]], None],
        has_expired: Callable[[], bool] | None = None,  # whether a deadline has cancelled it
    ) -> None:
        """Starts the call's clock. `watch` has a future cancelled if the caller leaves."""
        self.client = client
        self.intake = intake
        self.memory = HostReservation(intake.pending)
        self.name = ""
        self.version: str | None = None  # as it was asked for
        self.answer: Answer | None = None  # which its owner sets, for the model's counts
        self.forwarded: dict[str, str] | None = None  # the headers that its model is to get
        self.regions: dict[str, Region] | None = None  # the shared memory that it holds open
        self.authorization: bytes | None = None  # its header, if keys are on
        self.reply: asyncio.Future[Answer] | None = None  # from when the core has its request
        self.sequence: Extras | None = None  # if its request names one
        self.on_sent: Callable[[], None] | None = None
        self._watch = watch
        self._has_expired = has_expired
        self._started_ns = time.monotonic_ns()
        self._served_version: str | None = None  # None: it counts for an unknown model
        self._is_its_own = self._was_queued = False
        self._awaited: asyncio.Future[Any] | None = None
        self._request_id: int | None = None

    @property
    def was_queued(self) -> bool:
        return self._was_queued

    def __enter__(self) -> Self:
        self.intake.call_count += 1
        return self

    def open(self, name: str, version: str | None) -> ModelConfig:
        """Takes the next three steps, and returns the model's config. The usual call skips them."""
        ready = self.client.core.resolve_if_ready(name, version)
        if ready and not self.intake.refusal:
            self._served_version, config = ready
            self.name, self.version, self._is_its_own = name, version, True
            return config
        config = self.name_model(name, version)
        self.require_open()
        self.require_available()
        return config

    def name_model(self, name: str, version: str | None) -> ModelConfig:
        """Finds the model that the call counts for, and returns its config."""
        self._served_version, config = self.client.core.resolve(name, version)
        self.name, self.version = name, version
        return config

    def require_open(self) -> None:
        """Raises if the server takes no new calls."""
        if self.intake.refusal:
            raise self.intake.refusal.again()

    def require_available(self) -> None:
        """Raises unless the model takes requests. Later errors are led by the model's name."""
        self.client.core.require_available(self.name, self.version)
        self._is_its_own = True

    def submit(self, request: CoreRequest, consume: Consume = None) -> asyncio.Future[Answer]:
        """Sends the call's one request to the core, and returns the future to wait for."""
        if self.intake.is_given_up:
            self.require_open()
        if request.size_bytes > _LARGE_BYTES:
            self.intake.large_count += 1
        self.reply, _ = self.client.submit(request, consume)
        if self.client.core.is_remote:  # which has its own copy, and only one is counted
            cast(Tensors, request.inputs).clear()
        self._request_id, self._was_queued = request.id, True
        if self.on_sent:
            self.on_sent()
        return self.watch(self.reply)

    def await_answer(self, answer: asyncio.Future[Answer]) -> asyncio.Future[Answer]:
        """Notes that the call has been accepted, and now waits for this."""
        self._was_queued = True
        return self.watch(answer)

    def watch(self, awaited: asyncio.Future[T]) -> asyncio.Future[T]:
        """Has a future cancelled if the caller leaves, and failed if the server gives up."""
        intake = self.intake
        if self._awaited:
            intake.replies.discard(self._awaited)
        self._awaited = awaited
        intake.replies.add(awaited)
        self._watch(awaited)
        if intake.is_given_up and intake.refusal and not awaited.done():
            awaited.set_exception(intake.refusal.again())
        return awaited

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        core, request_ns = self.client.core, time.monotonic_ns() - self._started_ns
        self.intake.call_count -= 1
        self.memory.release()
        if self.regions:
            self.intake.regions.release(self.regions.values())
            self.regions = None
        if self._awaited:
            self.intake.replies.discard(self._awaited)
            self._awaited = self.reply = (
                None  # a failed one refers to the frames that hold the tensors
            )
        if error is None:
            assert self.answer is not None
            core.record_success(self.name, request_ns, self.answer)
            return
        if self._request_id is not None:
            self.client.abort(self._request_id)
        if isinstance(error, TrtserveError):
            outcome = error.outcome
            self._was_queued &= not error.is_refusal
        elif isinstance(error, Exception):
            logger.error("model %r: a request failed", self.name, exc_info=error)
            outcome = "error"
        else:
            outcome = "timeout" if self._has_expired and self._has_expired() else "cancelled"
        version = self._served_version
        name = self.name if version else None
        core.record_failure(name, version or "", outcome, request_ns, was_queued=self._was_queued)
        if isinstance(error, TrtserveError):
            if error.shedding_cause:
                core.record_shedding(name, error.shedding_cause)
            if self._is_its_own:
                raise error.of_model(self.name) from None
        elif isinstance(error, Exception):
            raise TrtserveError("the request failed; the server's log has the cause") from None
