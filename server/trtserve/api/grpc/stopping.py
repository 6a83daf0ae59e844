"""Stops the gRPC port without waiting for connections that have nothing under way.

gRPC's own graceful stop waits until each peer has acknowledged it. A port scanner, a TCP probe or a
client that has hung never does, and would use up the whole grace period.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import grpc

_QUIET_S = 0.5
# With bytes still in the kernel's queue: long enough for TCP to send a lost packet again.
_STALLED_S = 2.0
_TICK_S = 0.05


class GrpcPort:
    """Holds the gRPC server and the calls that it is answering. Only the event loop calls it."""

    def __init__(self, server: "grpc.aio.Server") -> None:
        self.server = server
        self.number = 0
        self._calls: set[asyncio.Task[Any]] = set()

    def hold(self) -> None:
        """Makes a stop wait for the current call, whose task lasts until its answer is written."""
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)

    async def stop(self, grace_s: float) -> None:
        """Stops the server. Answers that are being sent get `grace_s`, while they keep moving."""
        loop, stopping = asyncio.get_running_loop(), asyncio.create_task(self.server.stop(grace_s))
        moved_s, unsent_bytes = loop.time(), 0
        while (await asyncio.wait([stopping], timeout=_TICK_S))[1]:
            before_bytes, unsent_bytes = unsent_bytes, _unsent_bytes(self.number)
            if self._calls or unsent_bytes != before_bytes:
                moved_s = loop.time()
            elif loop.time() - moved_s > (_STALLED_S if unsent_bytes else _QUIET_S):
                await self.server.stop(None)
        await stopping


def _unsent_bytes(port: int) -> int:
    """Counts what Linux still holds for that port's peers. Closing on it could lose an answer."""
    total_bytes = 0
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, _, queues, *_ = line.split()
                if int(local.rpartition(":")[2], 16) == port:
                    total_bytes += int(queues.partition(":")[0], 16)
    return total_bytes
