"""Keeps the capture of a CUDA graph apart from the calls that would break it.

Those are allocating and freeing, and making or destroying an engine, a context or a stream, on any
other thread. A capture never waits: it is put off until a later run. The other calls wait for the
captures under way, each of which lasts one enqueue.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# An allocator's callback may wait here while TensorRT holds a lock that the capture needs. It then
# goes ahead, and at worst the capture fails.
_MAX_WAIT_S = 1.0


class CaptureGate:
    """Any thread may call. `disturbing` nests, inside a thread's own capture too."""

    def __init__(self) -> None:
        # Its lock is reentrant, since collecting garbage may free something while it is held.
        self._changed = threading.Condition()
        self._capturing: set[int] = set()  # threads
        self._disturbing_count = 0

    @contextmanager
    def capturing(self) -> Iterator[bool]:
        """Gives whether this thread may capture now."""
        thread = threading.get_ident()
        with self._changed:
            if may_capture := not self._disturbing_count:
                self._capturing.add(thread)
        try:
            yield may_capture
        finally:
            with self._changed:
                self._capturing.discard(thread)
                self._changed.notify_all()

    @contextmanager
    def disturbing(self) -> Iterator[None]:
        with self._changed:
            self._disturbing_count += 1
            if threading.get_ident() not in self._capturing:
                self._changed.wait_for(lambda: not self._capturing, _MAX_WAIT_S)
        try:
            yield
        finally:
            with self._changed:
                self._disturbing_count -= 1


GATE = CaptureGate()  # one for all GPUs: pinned memory and TensorRT's own state are the process's
