"""Runs slow work so that it can be cancelled, and so that each of its steps has a time limit.

The work calls this module's functions, which act on the task of the calling thread. On any other
thread, as under `trtserve build`, they do nothing.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from trtserve.errors import LoadCancelledError, UnavailableError
from trtserve.units import format_duration

T = TypeVar("T")

POLL_S = 0.05  # between checks, for work that waits on something that can't be interrupted
# Work that hasn't stopped this long after it was told to is inside a library, and is left behind.
_STOP_S = 2.0


class CancelledError(Exception):
    """Unwinds cancelled work. It is no TrtserveError, so nothing takes it for a model's fault."""


class Task:
    """One piece of slow work. Any thread may cancel it."""

    def __init__(self, step_limit_ns: int) -> None:
        self._limit_ns = step_limit_ns
        self._step_end = math.inf, ""  # a time on the monotonic clock, and the reason to give then
        self._ordered_end = math.inf, ""
        self._reason: str | None = None
        self._interrupts: set[Callable[[], None]] = set()
        self._changed = threading.Condition()

    def cancel(self, reason: str, after_s: float = 0) -> None:
        """Cancels the work, unless it has ended within that many seconds."""
        with self._changed:
            self._ordered_end = min(self._ordered_end, (time.monotonic() + after_s, reason))
            self._changed.notify()

    def run(self, work: Callable[[], T], discard: Callable[[T], None] = lambda _: None) -> T:
        """Does the work on a thread of its own, and waits.

        It raises LoadCancelledError if cancelled, and UnavailableError if a step takes too long.
        If work that was left behind still succeeds, `discard` is called with its result.
        """
        outcome: Future[T] = Future()
        is_overdue = False
        # A daemon, since a call that never returns must not keep the process from ending.
        thread = threading.Thread(
            target=self._carry_out, args=(work, outcome), name="load", daemon=True
        )
        with self._changed:
            thread.start()
            while not outcome.done():
                end_s, reason = min(self._step_end, self._ordered_end)
                if (left_s := end_s - time.monotonic()) > 0:
                    self._changed.wait(min(left_s, self._limit_ns / 1e9 or math.inf, 3600))
                    continue
                self._reason, is_overdue = reason, end_s < self._ordered_end[0]
                for interrupt in self._interrupts:
                    interrupt()
                self._changed.wait_for(outcome.done, _STOP_S)
                break
        if self._reason is None:
            try:
                return outcome.result()
            finally:
                del outcome  # or an error's traceback would refer to the error, through this frame
        outcome.add_done_callback(lambda x: None if x.exception() else discard(x.result()))
        raise (UnavailableError if is_overdue else LoadCancelledError)(self._reason)

    def _carry_out(self, work: Callable[[], T], outcome: Future[T]) -> None:
        _thread.task = self
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        finally:
            del work, outcome
            with self._changed:
                self._changed.notify()


class _Thread(threading.local):
    task: Task | None = None


_thread = _Thread()


def check() -> None:
    """Raises CancelledError if this thread's task has been cancelled."""
    if (task := _thread.task) and task._reason is not None:
        raise CancelledError(task._reason)


def begin_step(activity: str) -> None:
    """Starts the time limit anew. `activity` leads the message if the step takes too long."""
    check()
    if (task := _thread.task) and task._limit_ns:
        limit = format_duration(task._limit_ns)
        reason = f"{activity} took longer than {limit}, and was stopped. Raise --load-timeout"
        task._step_end = time.monotonic() + task._limit_ns / 1e9, reason


@contextmanager
def waiting(activity: str | None) -> Iterator[None]:
    """Stops the clock of the step under way, while the work waits for other loads.

    The wait is a step of its own. With no `activity` it has no limit, and must end by itself.
    """
    if (task := _thread.task) is None:
        yield
        return
    (end_s, reason), began_s = task._step_end, time.monotonic()
    task._step_end = math.inf, ""
    if activity:
        begin_step(activity)
    try:
        yield
    finally:
        with task._changed:
            task._step_end = end_s + time.monotonic() - began_s, reason
            task._changed.notify()


@contextmanager
def interrupting(interrupt: Callable[[], None]) -> Iterator[None]:
    """Has a cancellation call `interrupt`, from another thread, while the block runs.

    The block then ends in CancelledError, whatever error the interruption has caused in it.
    """
    if (task := _thread.task) is None:
        yield
        return
    with task._changed:
        check()
        task._interrupts.add(interrupt)
    try:
        yield
    finally:
        with task._changed:
            task._interrupts.remove(interrupt)
        check()


def result_of(future: Future[T]) -> T:
    """Waits for another thread's work. The wait can be cancelled, which leaves that work alone."""
    while not wait([future], POLL_S).done:
        check()
    return future.result()


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Holds a lock, for which the wait can be cancelled."""
    while not lock.acquire(timeout=POLL_S):
        check()
    try:
        yield
    finally:
        lock.release()
