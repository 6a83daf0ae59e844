"""The loader's thread. It takes its tasks in order, so no model's load can be starved."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Chore(NamedTuple):
    task: Callable[[], None]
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
                    self._is_working = True  # a poll may load
                    chore.task()
                    self._is_working, due_s[chore] = False, time.monotonic() + chore.period_s
            wait_s = max(min(due_s.values()) - time.monotonic(), 0) if due_s else None
            try:
                work = self._tasks.get(timeout=wait_s)
            except queue.Empty:
                continue
            if work is None:
                return
            self._carry_out(*work)
            del work  # or its error's traceback would be kept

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
