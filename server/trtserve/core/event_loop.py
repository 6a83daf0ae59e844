"""Runs the event loop of the process that has the core, with or without a front end on it."""

import asyncio
import faulthandler
import gc
from collections.abc import Coroutine
from typing import Any

from uvicorn.loops.auto import auto_loop_factory

from trtserve.core.core import Core
from trtserve.spec.messages import MAX_WAIT_NS

TICK_S = 0.05  # between two calls of `Core.watch_runs`

_PULSE_S = 1.0
_FROZEN_S = 30.0  # past the watchdog's limit
# Before a collection. At the default of 700, a few dozen requests in flight cause one each round.
_YOUNG_OBJECTS = 10_000


def run_loop(core: Core, main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.get_loop().call_soon(pulse, core)
        try:
            runner.run(main)
        finally:
            faulthandler.cancel_dump_traceback_later()


def freeze_heap() -> None:
    """Sets aside what exists now. A full collection would go through it all, and hold the loop."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def pulse(core: Core) -> None:
    """Rearms a timer that prints all stacks and exits with status 1 if Python stops running.

    On a GPU, a free behind a hung run never returns, and holds the GIL. No Python runs after
    that, so the watchdog doesn't either.
    """
    if (limit_ns := core.config.watchdog_ns) and core.has_gpu:
        limit_s = min(limit_ns, MAX_WAIT_NS) / 1e9 + _FROZEN_S
        faulthandler.dump_traceback_later(limit_s, exit=True)
        asyncio.get_running_loop().call_later(_PULSE_S, pulse, core)
