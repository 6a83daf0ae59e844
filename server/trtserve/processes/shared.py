"""The memory that all the server's processes see. It is made before any of them is forked.

Each number has one writer at a time, and is written whole, so there are no locks.
"""

import fcntl
import itertools
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from trtserve import crash_marks
from trtserve.memory.host import Tally

_EPOCH_COUNT = 4096  # models whose names collide only make each other be asked about again
_PURPOSES = ("reading", "pending", "decoding", "http", "grpc")  # bytes, and then connections


class SharedState:
    """A process's number is its worker's, from 0, and the core's is the one after those."""

    def __init__(self, worker_count: int) -> None:
        self.core_number = worker_count
        self.stopping = _numbers(1)
        self.restart_counts = _numbers(worker_count + 1)
        self.process_ids = _numbers(worker_count + 1)  # 0: it isn't running
        self.beats = _numbers(worker_count + 1)  # each process's loop counts its own ticks
        self.epochs = _numbers(_EPOCH_COUNT)  # which change whenever a model's state does
        self.board = crash_marks.Board(memoryview(mmap.mmap(-1, crash_marks.BOARD_BYTES)))
        self._shares = {each: _numbers(worker_count + 1) for each in _PURPOSES}
        self._next_epoch = itertools.count(1).__next__
        self._turn = os.memfd_create("trtserve-turn")

    def epoch_index(self, model: str) -> int:
        return hash(model) % _EPOCH_COUNT  # forks hash alike

    def note_change(self, model: str) -> None:
        """Tells the workers that what they know of a model is out of date. Any thread may call."""
        self.epochs[self.epoch_index(model)] = self._next_epoch()

    def tally(self, purpose: str, number: int) -> Tally:
        return Tally(self._shares[purpose], number)

    def forget(self, number: int) -> None:
        """Strikes out a process that has ended, with the host memory that it held."""
        self.process_ids[number] = 0
        for shares in self._shares.values():
            shares[number] = 0
        if number == self.core_number:  # the next one counts from 1 again
            self.epochs[:] = _numbers(_EPOCH_COUNT)

    @contextmanager
    def decoding_turn(self) -> Iterator[None]:
        """Lets one process at a time wait for room for a picture. Its death gives the turn up."""
        fcntl.lockf(self._turn, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._turn, fcntl.LOCK_UN)


def _numbers(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")
