"""Chooses which user-managed runs get a context of their own, to keep a CUDA graph in.

A graph belongs to one context, one set of shapes and one lane's addresses, and a context keeps
only its latest. So keeping many graphs means keeping as many contexts.
"""

from collections.abc import Container

from trtserve.backends.contract import Use
from trtserve.scheduling.contexts import Slot
from trtserve.scheduling.model import Model
from trtserve.tensors import InputShapes

Key = tuple[Model, int, InputShapes]  # with the lane

_RUNS_BEFORE_OWN_CONTEXT = 2


class GraphSlots:
    """One device's. It has no lock: the dispatcher calls it."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        # Both have the most recently used last. Runs are counted only over a short past, or
        # traffic of more shapes than there are slots would make and close contexts all the time.
        self._slots: dict[Key, Slot] = {}
        self._recent_runs: dict[Key, int] = {}

    def find(self, key: Key, profile: int) -> Slot | None:
        """Its slot, or a new one if the run recurs. Nothing changes until `record`."""
        if key not in self._slots and self._recent_runs.get(key, 0) >= _RUNS_BEFORE_OWN_CONTEXT:
            return Slot(profile, None, Use.REPLAYING)
        return self._slots.get(key)

    def record(self, key: Key, slot: Slot | None, running: Container[Slot]) -> list[Slot]:
        """Notes a run, in its own slot or in none. Returns the slots that must now be closed."""
        runs = self._recent_runs.pop(key, 0)
        if slot is None:
            self._recent_runs[key] = runs + 1
            if len(self._recent_runs) > self._max_count:
                del self._recent_runs[next(iter(self._recent_runs))]
            return []
        self._slots.pop(key, None)
        self._slots[key] = slot
        if (excess := len(self._slots) - self._max_count) <= 0:
            return []
        idle = [each for each, held in self._slots.items() if held not in running]
        return [self._slots.pop(each) for each in idle[:excess]]
