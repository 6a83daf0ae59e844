"""Counts work of one kind on a device, so that a reading can tell whether any overlapped it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    """Any thread may call."""

    def __init__(self) -> None:
        self._begun_count = self._ended_count = 0
        self._lock = threading.Lock()

    @contextmanager
    def under_way(self) -> Iterator[None]:
        with self._lock:
            self._begun_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._ended_count += 1

    @property
    def is_under_way(self) -> bool:
        with self._lock:
            return self._begun_count > self._ended_count

    def mark(self) -> int:
        """Returns this moment, for `has_been_idle_since`."""
        return self._ended_count

    def has_been_idle_since(self, mark: int) -> bool:
        """It has if all the work that has begun by now had ended by then."""
        return self._begun_count == mark
