"""The front end's life: it serves the ports, keeps watch, and stops in order."""

import asyncio
import time
from collections.abc import Callable, Mapping

from trtserve import heap
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import Tls
from trtserve.api.intake import Intake
from trtserve.api.listeners import Listeners
from trtserve.api.sockets import Sockets
from trtserve.core.core import Core
from trtserve.core.event_loop import TICK_S, freeze_heap, run_loop
from trtserve.errors import UnavailableError

_SWEEP_S = 0.25
_LAST_ANSWERS_S = 1.0  # for the answers to go out, and for a probe to see a failure
_KEEP_HEAP_S = 5.0


class FrontEnd:
    """Serves until told to stop. Any thread or signal handler may call `stop` and `force`."""

    def __init__(
        self, core: Core, keys: KeyFile | None, tls: Tls | None, intake: Intake | None = None
    ) -> None:
        self.is_forced = False
        self._core = core
        self._intake = intake or Intake(core.config)
        self._listeners = Listeners(core, self._intake, keys, tls)
        self._swept_s = 0.0
        self._keeps_heap_until_s: float | None = None

    def run(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        """Serves until it is stopped or a device fails. `on_open` is given the addresses."""
        run_loop(self._core, self.serve(Sockets(self._core.config), on_open))

    def stop(self) -> None:
        """Begins an orderly stop. Readiness fails from this moment."""
        self._core.begin_stop()

    def force(self) -> None:
        self.is_forced = True

    async def serve(self, sockets: Sockets, on_open: Callable[[Mapping[str, str]], None]) -> None:
        core, intake, config = self._core, self._intake, self._core.config
        await self._listeners.open(sockets)
        freeze_heap()
        on_open(sockets.addresses)
        await self._watch(lambda: core.is_stopping)
        await self._watch(lambda: False, config.shutdown_delay_ns / 1e9)

        deadline_s = time.monotonic() + config.grace_period_ns / 1e9
        intake.close(UnavailableError("the server is stopping"))
        await self._watch(self._is_drained, config.grace_period_ns / 1e9)

        failure = core.failure
        intake.give_up(failure or UnavailableError("the server has stopped before its turn"))
        core.cancel_loads()
        if failure:
            await asyncio.sleep(_LAST_ANSWERS_S)
        left_s = 0 if failure or self.is_forced else deadline_s - time.monotonic()
        await self._close(max(left_s, _LAST_ANSWERS_S))

    def _is_drained(self) -> bool:
        self._core.flush()  # each time, since a model may load for an accepted request
        return not self._intake.call_count

    async def _watch(self, is_over: Callable[[], bool], limit_s: float = float("inf")) -> None:
        """Keeps watch until it `is_over`, the time is up, a device fails or the stop is forced."""
        core = self._core
        deadline_s = time.monotonic() + limit_s
        while not (is_over() or core.failure or self.is_forced):
            if (now_s := time.monotonic()) >= deadline_s:
                return
            core.watch_runs()
            if now_s - self._swept_s > _SWEEP_S:
                self._swept_s = now_s
                self._listeners.sweep()
                self._tend_heap(now_s)
            await asyncio.sleep(TICK_S)

    def _tend_heap(self, now_s: float) -> None:
        """Has freed memory kept for reuse only while large requests keep coming."""
        large_count, self._intake.large_count = self._intake.large_count, 0
        if large_count > 1:
            heap.keep_freed_heap()
            self._keeps_heap_until_s = now_s + _KEEP_HEAP_S
        elif self._keeps_heap_until_s and now_s > self._keeps_heap_until_s:
            self._keeps_heap_until_s = None
            heap.bound_freed_heap()
            heap.release_freed_heap()

    async def _close(self, grace_s: float) -> None:
        closing = asyncio.create_task(self._listeners.close(grace_s))
        was_forced = self.is_forced
        while not closing.done():
            if self.is_forced and not was_forced:
                return
            await asyncio.wait([closing], timeout=TICK_S)
        closing.result()
