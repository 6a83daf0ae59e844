"""Accepts connections on a socket that several workers share, so that each has about as many.

Left to the kernel, whichever worker wakes first takes nearly all of a burst, and keeps them.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

from trtserve.memory.host import Tally

logger = logging.getLogger(__name__)

_LEAD = 1  # that a worker may have over the one with the fewest
_PAUSE_S = 0.001
_PATIENCE_S = 0.02  # with workers that are behind and take none, as when they are busy
_EPISODE_S = 0.25  # with no caller for this long, they get another chance
_AFTER_FAILURE_S = 0.5


class Acceptor:
    """Only the event loop uses it."""

    def __init__(
        self,
        listener: socket.socket,
        connect: Callable[[], asyncio.Protocol],
        opened: Sized,
        counts: Tally,
        **tls: Any,
    ) -> None:
        """`counts` has one more than each worker's connections, and 0 for one that is absent."""
        self._listener, self._connect, self._opened, self._tls = listener, connect, opened, tls
        self._counts, self._own = counts
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._behind_count, self._waiting_s, self._looked_s = 0, 0.0, 0.0
        listener.setblocking(False)
        self._counts[self._own] = 1
        self._listen()

    def close(self) -> None:
        self._counts[self._own] = 0
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._timer = self._loop.call_later(seconds, self._listen)

    def _accept(self) -> None:
        self._counts[self._own] = len(self._opened) + len(self._opening) + 1
        if self._should_leave_it():
            self._pause(_PAUSE_S)
            return
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # another has it, or it has gone
            return
        except OSError as error:
            logger.warning("a connection can't be accepted: %s", error.strerror)
            self._pause(_AFTER_FAILURE_S)
            return
        self._counts[self._own] += 1
        self._opening.add(task := self._loop.create_task(self._open(connection)))
        task.add_done_callback(self._opening.discard)

    def _should_leave_it(self) -> bool:
        counts, now_s = list(self._counts), self._loop.time()
        if (own := counts[self._own]) <= min(filter(None, counts)) + _LEAD:
            return False
        behind_count = sum(each for each in counts if each + _LEAD < own)
        if behind_count != self._behind_count or now_s - self._looked_s > _EPISODE_S:
            self._behind_count, self._waiting_s = behind_count, now_s
        self._looked_s = now_s
        return now_s - self._waiting_s < _PATIENCE_S

    async def _open(self, connection: socket.socket) -> None:
        with suppress(OSError):  # its handshake has failed
            await self._loop.connect_accepted_socket(self._connect, connection, **self._tls)
