"""The order in which the streams' work is queued and done. It holds each run until it is let go."""

import itertools
import math
import threading
from dataclasses import dataclass

_GIVE_UP_S = 60  # so that a broken test fails, and doesn't hang


@dataclass(eq=False)
class Step:
    """Its moments are ticks of a counter that all streams share, and infinite until they come."""

    name: str
    stream: int
    queued_at: float
    ended_at: float = math.inf
    content: bytes = b""  # what it read first: a copy's source, or a run's first input
    is_held: bool = False


class Timeline:
    """It records while it is `gpu.timeline`."""

    def __init__(self):
        self.steps = []
        self._unfinished = {}
        self._ticks = itertools.count()
        self._is_holding = True
        self._changed = threading.Condition()

    def now(self):
        return next(self._ticks)

    def queue(self, work, stream):
        with self._changed:
            self._unfinished[work] = Step(work.name, stream, self.now())
            self.steps.append(self._unfinished[work])

    def begin(self, work):
        with self._changed:
            step = self._unfinished[work]
            step.content = work.reads[0].read().tobytes() if work.reads else b""
            step.is_held = self._is_holding and work.name == "run"
            self._changed.notify_all()
            self._changed.wait_for(lambda: not step.is_held)

    def end(self, work):
        with self._changed:
            self._unfinished.pop(work).ended_at = self.now()

    def find(self, name, array):
        """The step of that name that has begun on this array's bytes."""
        (step,) = (
            each
            for each in self.steps
            if each.name == name and each.content.startswith(array.tobytes())
        )
        return step

    def wait_until_held(self, run_count):
        with self._changed:
            assert self._changed.wait_for(
                lambda: sum(step.is_held for step in self.steps) == run_count, _GIVE_UP_S
            ), f"{run_count} runs were never under way at once"

    def release(self, step):
        with self._changed:
            step.is_held = False
            self._changed.notify_all()

    def release_all(self):
        """And hold no more."""
        with self._changed:
            self._is_holding = False
            for step in self.steps:
                self.release(step)
