"""The repository's threads: one for each model that has work in hand, and one for each chore."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Workers:
    """Runs each model's operations in their order, and different models' side by side.

    The threads are daemons, since a build must not keep the process from ending.
    """

    def __init__(self) -> None:
        self._queues: dict[str, deque[tuple[Callable[[], Any], Future[Any]]]] = {}
        self._changed = threading.Condition()
        self._chores: list[threading.Thread] = []
        self._is_closing = threading.Event()

    def is_busy(self, name: str | None = None) -> bool:
        """Says whether that model, or any, has an operation under way or waiting."""
        return bool(self._queues if name is None else name in self._queues)

    def submit(self, name: str, operation: Callable[[], T]) -> Future[T]:
        """Queues an operation, from any thread. It runs even if its caller stops waiting."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        with self._changed:
            is_new = name not in self._queues
            self._queues.setdefault(name, deque()).append((operation, future))
        if is_new:
            threading.Thread(target=self._serve, args=(name,), name="manager", daemon=True).start()
        return future

    def repeat(self, chore: Callable[[], float | None], period_s: float) -> None:
        """Calls a chore with pauses of `period_s`. It may return a shorter pause, in seconds."""

        def run() -> None:
            pause_s = period_s
            while not self._is_closing.wait(pause_s):
                try:
                    pause_s = min(chore() or period_s, period_s)
                except Exception:  # which must not end the server
                    logger.exception("a periodic task of the repository failed")
                    pause_s = period_s

        self._chores.append(threading.Thread(target=run, name="chore", daemon=True))
        self._chores[-1].start()

    def wait_until_idle(self, timeout_s: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queues, timeout_s)

    def close(self) -> None:
        """Ends the chores, and waits for the operations that it has been given."""
        self._is_closing.set()
        for thread in self._chores:
            thread.join()
        self.wait_until_idle()

    def _serve(self, name: str) -> None:
        queue, has_more = self._queues[name], True
        while has_more:
            (operation, future), result, failure = queue[0], None, None
            try:
                result = operation()
            except Exception as error:
                failure = error
            with self._changed:  # first, so that its caller finds it idle
                queue.popleft()
                if not (has_more := bool(queue)):
                    del self._queues[name]
                    self._changed.notify_all()
            future.set_exception(failure) if failure else future.set_result(result)
            del operation, future, result, failure  # or an error's traceback would be kept
