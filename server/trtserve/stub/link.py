"""The process's connection to the server, which any of the model's threads may use.

No thread is set aside to read it. Whichever waits for a message reads for all, so a plain model's
requests and calls never change threads.
"""

from __future__ import annotations

import os
import select
import socket
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from trtserve.stub.errors import TritonModelException
from trtserve.stub.tensor import DTYPES
from trtserve.transport import Channel

if TYPE_CHECKING:
    from collections.abc import Callable


class Link:
    """Sends messages, and has each one that comes handled by its kind.

    A handler is given the frame and the message's fields. It runs under `lock`, and can't wait.
    """

    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., None]] = {}
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self.is_open = False
        self._sending = threading.Lock()
        self._deferred: deque[tuple[object, ...]] = deque()
        self._is_being_read = self._is_awaited = self._has_reader = False

    def open(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._channel = Channel(socket.socket(fileno=descriptor), DTYPES)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self.is_open = True
        os.register_at_fork(before=self._channel.note_fork, after_in_child=self._leave)

    def require_open(self) -> None:
        if not self.is_open:
            raise TritonModelException("only the model's own process can reach the server")

    def __enter__(self) -> Channel:
        """Gives the channel for posting. It is flushed at the end."""
        if not self.is_open:
            self.require_open()
        self._sending.acquire()
        while self._deferred:
            self._channel.outbox.append(self._deferred.popleft())
        return self._channel

    def __exit__(self, *_: object) -> None:
        while True:
            try:
                while self._deferred:
                    self._channel.outbox.append(self._deferred.popleft())
                self._channel.flush()
            except OSError:  # the server has gone
                os._exit(1)
            finally:
                self._sending.release()
            if not (self._deferred and self._sending.acquire(blocking=False)):
                return

    def send(self, *message: object) -> None:
        with self as channel:
            channel.outbox.append(message)

    def send_soon(self, *message: object) -> None:
        """Sends without waiting for a lock. It is for all that a `__del__` may call, since garbage
        is also collected while its thread holds one.
        """
        if self.is_open:
            self._deferred.append(message)
            if self._sending.acquire(blocking=False):
                self.__exit__()

    def wait_for(self, is_met: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Waits until a message has brought something about. Returns False if none has in time."""
        end_s = None if timeout_s is None else time.monotonic() + timeout_s
        with self.lock:
            while not is_met():
                left_s = None if end_s is None else max(end_s - time.monotonic(), 0)
                wait = self._await_reader if self._is_being_read else self._read
                if not wait(left_s):
                    return bool(is_met())
        return True

    def keep_reading(self) -> None:
        """Has a thread read from now on, for code that awaits a message and so can't."""
        with self.lock:
            has_reader, self._has_reader = self._has_reader, True
        if not has_reader:
            threading.Thread(target=self.wait_for, args=(bool,), name="link", daemon=True).start()

    def _await_reader(self, timeout_s: float | None) -> bool:
        self._is_awaited = True
        return self._changed.wait(timeout_s)

    def _read(self, timeout_s: float | None) -> bool:
        self._is_being_read = True
        self.lock.release()
        try:
            has_news = timeout_s is None or bool(self._poll.poll(timeout_s * 1000))
            frames = self._channel.receive() if has_news else []
        except (EOFError, ConnectionError):
            os._exit(1)
        finally:
            self.lock.acquire()
            self._is_being_read = False
            if self._is_awaited:
                self._is_awaited = False
                self._changed.notify_all()
        for frame in frames:
            for kind, *fields in frame.messages:
                self.handlers[kind](frame, *fields)
        return has_news

    def _leave(self) -> None:
        """Closes a forked process's copy, which would hide this one's end from the server."""
        if self.is_open:
            self.is_open = False
            self._channel.socket.close()


link = Link()


def handles(kind: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda handler: link.handlers.setdefault(kind, handler)
