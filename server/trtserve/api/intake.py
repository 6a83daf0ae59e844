"""What the server has taken on, over all its ports. Only the event loop touches it."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from trtserve.config.server import ServerConfig
from trtserve.errors import UnavailableError
from trtserve.protocol.heads import KnownHeads
from trtserve.protocol.steps import Steps
from trtserve.tasks.images.memory import DecodingMemory

T = TypeVar("T")

_AHEAD_S = 0.1


class Allowance:
    """Bytes of host memory that callers can make the server hold. Takers add to `held_bytes`."""

    def __init__(self, limit_bytes: int, purpose: str) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self._purpose = purpose

    def require(self, size_bytes: int) -> None:
        """With nothing held, any size is let in."""
        if self.held_bytes and self.held_bytes + size_bytes > self.limit_bytes:
            raise UnavailableError(
                f"the server is full: it may hold {self.limit_bytes} bytes of {self._purpose}"
            )


class Intake:
    def __init__(self, config: ServerConfig) -> None:
        self.reading = Allowance(config.reading_bytes, "bodies being read")
        self.pending = Allowance(config.max_pending_bytes, "unanswered requests")
        self.decoding = DecodingMemory(config.max_decoding_bytes)  # for the pictures' threads
        self._responding_bytes = config.responding_bytes
        self.call_count = 0  # of inference, from their headers until their responses are made
        self.replies: set[asyncio.Future[Any]] = set()  # that those wait for
        self.refusal: UnavailableError | None = None  # for every new request
        self.is_given_up = False  # and for those that are still being read
        self.large_count = 0  # of requests, since the supervisor last looked
        self.heads = KnownHeads()
        self.closed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._retry_turn = asyncio.Lock()

    def hold_response(self, size_bytes: int, own_bytes: int) -> None:
        """Charges a response to `pending`, of which its request already holds `own_bytes`.

        A short request can ask for a long answer, so being let in is not enough. Responses may go
        past the limit, or a flood of requests would leave no room to answer any.
        """
        others_bytes = self.pending.held_bytes - own_bytes
        limit_bytes = self.pending.limit_bytes + self._responding_bytes
        if others_bytes and others_bytes + size_bytes > limit_bytes:
            raise UnavailableError(
                f"the server is full: it may hold {limit_bytes} bytes of requests and responses"
            )
        self.pending.held_bytes += size_bytes

    def close(self, refusal: UnavailableError) -> None:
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
        """One refused caller comes back in each turn of the loop, however many want to."""
        async with self._retry_turn:
            await asyncio.sleep(0)

    async def run_ahead(self, work: Callable[[], T]) -> T:
        """In a thread, with the steps held back: after each system call it would wait for one."""
        task = asyncio.create_task(asyncio.to_thread(work))
        async with self._turn:
            await asyncio.wait([task], timeout=_AHEAD_S)
        return await task

    async def pace(self, steps: Steps[T]) -> T:
        """However many are under way, a turn of the event loop has only one of their steps."""
        try:
            next(steps)
            while True:
                async with self._turn:
                    await asyncio.sleep(0)
                    next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
