"""Waits for gRPC calls' messages, and turns calls away when those would fill the host.

The library receives a message whole before it tells its size, so no limit of ours can be charged
for it until then. What can be seen is the memory that is left.
"""

import asyncio

from trtserve.api.grpc_inference import Context
from trtserve.errors import InvalidRequestError, UnavailableError
from trtserve.host_limits import HostLimits

_TICK_S = 0.005
_LEAST_MARGIN_BYTES = 64 << 20
_MAX_MARGIN_BYTES = 256 << 20
_COPY_COUNT = 3  # of a message, on its way from the socket to tensors


class Receiver:
    """Only the event loop calls it."""

    def __init__(self, timeout_s: float | None, max_message_bytes: int) -> None:
        self._timeout_s = timeout_s
        self._margin_bytes = min(
            _LEAST_MARGIN_BYTES + _COPY_COUNT * max_message_bytes, _MAX_MARGIN_BYTES
        )
        self._host = HostLimits()
        self._waiting: dict[asyncio.Timeout, None] = {}  # the oldest first
        self._is_watching = False

    async def message(self, context: Context) -> bytes:
        """Returns the call's one message."""
        limit = asyncio.timeout(self._timeout_s)
        try:
            async with limit:
                self._waiting[limit] = None
                if len(self._waiting) > 1 and not self._is_watching:
                    self._look_again()
                content = await context.read()
        except TimeoutError:
            if limit in self._waiting:
                raise InvalidRequestError("the request took too long to arrive") from None
            raise UnavailableError(
                "the server is full: the messages that are arriving leave the host no memory"
            ) from None
        finally:
            self._waiting.pop(limit, None)
        if not isinstance(content, bytes):
            raise InvalidRequestError("the call has no message")
        return content

    def _look_again(self) -> None:
        self._is_watching = True
        asyncio.get_running_loop().call_later(_TICK_S, self._watch)

    def _watch(self) -> None:
        """While memory is short, only the oldest call goes on receiving."""
        self._is_watching = False
        if len(self._waiting) < 2:
            return
        if self._host.total_and_free_bytes()[1] < self._margin_bytes:
            for limit in list(self._waiting)[1:]:
                if not limit.expired():
                    del self._waiting[limit]
                    limit.reschedule(0)
        self._look_again()
