"""Marks which model each thread is running or loading, in memory that outlives the process.

Whoever has started the process can then tell which model it crashed in. There is one board for the
whole process, and none unless the server has workers.
"""

import struct
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trtserve.errors import DeviceLostError

_MARK = struct.Struct("QQ256p")
_MAX_MARKS = 256
BOARD_BYTES = _MARK.size * _MAX_MARKS


class Mark(NamedTuple):
    thread_id: int
    done_count: int  # of that model's runs, or of its loads, that have ended in this process
    model: str


class Board:
    """Any thread may call."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._free = list(range(0, BOARD_BYTES, _MARK.size))
        self._done_counts = Counter[tuple[str, bool]]()
        self._is_frozen = False

    @contextmanager
    def marking(self, model: str, *, is_load: bool = False) -> Iterator[None]:
        try:
            offset = self._free.pop()
        except IndexError:
            offset = None
        if offset is not None and not self._is_frozen:
            name, count = model.encode(errors="surrogateescape"), self._done_counts[model, is_load]
            _MARK.pack_into(self._memory, offset, threading.get_ident(), count, name)
        try:
            yield
        except DeviceLostError:
            self.freeze()
            raise
        finally:
            self._done_counts[model, is_load] += 1
            if offset is not None and not self._is_frozen:
                _MARK.pack_into(self._memory, offset, 0, 0, b"")
                self._free.append(offset)

    def freeze(self) -> None:
        """Keeps the marks as they are, since a device has failed and the process is to end."""
        self._is_frozen = True

    def take_marks(self) -> list[Mark]:
        """Returns the marks that a process has left, and wipes them."""
        found = [each for each in _MARK.iter_unpack(self._memory) if each[0]]
        self._memory[:] = bytes(BOARD_BYTES)
        return [Mark(x, count, name.decode(errors="surrogateescape")) for x, count, name in found]


board: Board | None = None
