"""Queues of work that runs only when it is waited for, and the capture of such work."""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fake_gpu.device import CudaError, gpu

GLOBAL, THREAD_LOCAL = 0, 1
_streams = {}
_handles = itertools.count(0x5000, 16)


@dataclass(eq=False)
class Work:
    name: str
    run: Callable = lambda: None
    reads: Sequence = ()
    writes: Sequence = ()
    is_stale: Callable = lambda: False  # Asked before each launch of a graph that holds it.

    @property
    def spans(self):
        return [*self.reads, *self.writes]

    def disturbs(self, other):
        return any(mine.overlaps(theirs) for mine in self.writes for theirs in other.spans)


@dataclass
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    work: list = field(default_factory=list)
    valid: bool = True


class Queue:
    def __init__(self):
        self.handle, self.card = next(_handles), gpu.card
        self.pending = []
        self.capture = None
        self._running = threading.RLock()
        _streams[self.handle] = self

    def submit(self, work):
        gpu.need_health()
        if self.capture:
            self.capture.work.append(work)
            return
        with gpu.lock:
            # One stream runs in order, so only work on the others can overlap.
            for other in unfinished(but=self):
                if work.disturbs(other) or other.disturbs(work):
                    raise gpu.misuse(f"{work.name} shares memory with an overlapping {other.name}")
            self.pending.append(work)
            if gpu.timeline:
                gpu.timeline.queue(work, self.handle)

    def drain(self, last=None):
        """Runs what is queued, or only as far as `last`."""
        if self.capture and last is None:
            self.capture.valid = False
            raise gpu.misuse("a wait on a stream that is being captured", 900)
        with self._running:
            while self.pending and (last is None or last in self.pending):
                work, timeline = self.pending[0], gpu.timeline
                try:
                    if timeline:
                        timeline.begin(work)
                    if not gpu.error and not any(span.block.freed for span in work.spans):
                        work.run()
                finally:
                    del self.pending[0]
                    if timeline:
                        timeline.end(work)
        gpu.need_health()


def find(handle):
    if handle in (0, 1, 2):  # Null, legacy and per-thread.
        raise gpu.misuse("work on the default stream")
    if handle not in _streams:
        raise gpu.misuse("a stream that does not exist, or no longer does", 400)
    _streams[handle].card.need_current("a stream")
    return _streams[handle]


def destroy(queue):
    """As on a device, what the stream still holds is carried out."""
    queue.card.check_current("freeing a stream")
    queue.capture = None
    try:
        queue.drain()
    except CudaError:
        pass
    finally:
        del _streams[queue.handle]


def unfinished(but=None):
    queues = [] if gpu.error else list(_streams.values())
    return [work for queue in queues if queue is not but for work in list(queue.pending)]


def check_idle(span, kind):
    for work in unfinished():
        if any(span.overlaps(used) for used in work.spans):
            gpu.misuse(f"{kind} memory was freed while a queued {work.name} uses it")
            return


def wait_for_device(card):
    """As a free does: for all that any stream has queued."""
    for queue in list(_streams.values()):
        if queue.card is card and (last := queue.pending[-1:]):
            gpu.count(stalls=1)
            with suppress(CudaError):
                queue.drain(last[0])


def break_captures():
    """For a call that is allowed beside another thread's capture, which fails for it."""
    for queue in list(_streams.values()):
        if (capture := queue.capture) and capture.valid:
            capture.valid = False
            gpu.count(broken_captures=1)


def forbid_in_capture(action):
    for queue in list(_streams.values()):
        if (capture := queue.capture) and (
            capture.mode == GLOBAL
            or (capture.mode == THREAD_LOCAL and capture.thread == threading.get_ident())
        ):
            capture.valid = False
            raise gpu.misuse(f"{action} during a capture", 900)
