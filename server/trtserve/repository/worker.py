"""The loader's thread. It takes its tasks in order, so no model's load can be starved."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Chore(NamedTuple):
    task: Callable[[], float | None]  # it may ask to come again sooner, in so many seconds
    period_s: float  # from the end of one to the start of the next


class Worker:
    """A daemon, unlike an executor's thread: a build must not keep the process from ending."""

    def __init__(self, chores: Sequence[Chore]) -> None:
        self._is_working = False
        self._chores = chores
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="loader", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._is_working or not self._tasks.empty()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """From any thread. The task runs even if its caller stops waiting."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._tasks.put((task, future))
        return future

    def close(self) -> None:
        """After the tasks that it has been given."""
        self._tasks.put(None)
        self._thread.join()

    def _run(self) -> None:
        due_s = {chore: time.monotonic() + chore.period_s for chore in self._chores}
        while True:
            for chore in self._chores:
                if time.monotonic() >= due_s[chore]:
                    pause_s = self._do_chore(chore)
                    due_s[chore] = time.monotonic() + pause_s
            wait_s = max(min(due_s.values()) - time.monotonic(), 0) if due_s else None
            try:
                work = self._tasks.get(timeout=wait_s)
            except queue.Empty:
                continue
            if work is None:
                return
            self._carry_out(*work)
            del work  # or its error's traceback would be kept

    def _do_chore(self, chore: Chore) -> float:
        """Returns the pause before its next turn. Its failure must not end the server."""
        self._is_working = True  # a poll may load
        try:
            return min(chore.task() or chore.period_s, chore.period_s)
        except Exception:
            logger.exception("a periodic task of the loader failed")
            return chore.period_s
        finally:
            self._is_working = False

    def _carry_out(self, task: Callable[[], T], future: Future[T]) -> None:
        self._is_working = True
        try:
            result = task()
        except Exception as error:
            self._is_working = False
            future.set_exception(error)
        else:
            self._is_working = False
            future.set_result(result)
