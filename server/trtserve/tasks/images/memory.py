"""Bounds the memory that pictures take while they are decoded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from trtserve.errors import InvalidRequestError
from trtserve.memory.host import Tally
from trtserve.units import format_size

# However large the host, pictures that need more than this together are decoded one after another.
_MAX_SHARED_BYTES = 256 << 20
_POLL_S = 0.002  # for the room that another process makes

Turn = Callable[[], AbstractContextManager[None]]


class DecodingMemory:
    """Limits the memory that pictures take while they are decoded.

    The decoding threads share it, and get their turns in the order in which they ask.
    """

    def __init__(
        self, limit_bytes: int, tally: Tally | None = None, turn: Turn = nullcontext
    ) -> None:
        """With workers, they share the `tally`, and each waits for room in its `turn`."""
        self._shares, self._own = tally or Tally([0])
        self._turn, self._poll_s = turn, _POLL_S if tally else None
        self._limit_bytes = limit_bytes
        self._first_in_line = threading.Lock()
        self._freed = threading.Condition()

    @property
    def held_bytes(self) -> int:
        held_bytes: int = sum(self._shares)
        return held_bytes

    def require(self, size_bytes: int, width: int, height: int) -> None:
        """Refuses a picture that would not fit even alone."""
        if size_bytes > self._limit_bytes:
            raise InvalidRequestError(
                f"has {width} x {height} pixels, which take {format_size(size_bytes)} to decode, "
                f"and max_decoding_size is {format_size(self._limit_bytes)}. Send a smaller "
                "picture, or give the server more memory"
            )

    @contextmanager
    def holding(self, size_bytes: int) -> Iterator[None]:
        """Waits until that much fits beside the other pictures, or until there are none."""
        room_bytes = max(min(self._limit_bytes, _MAX_SHARED_BYTES) - size_bytes, 0)
        with self._first_in_line, self._turn(), self._freed:
            while self.held_bytes > room_bytes:
                self._freed.wait(self._poll_s)
            self._shares[self._own] += size_bytes
        try:
            yield
        finally:
            with self._freed:
                self._shares[self._own] -= size_bytes
                self._freed.notify()
