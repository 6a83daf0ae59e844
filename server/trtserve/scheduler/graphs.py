"""Chooses which user-managed runs get a context of their own, to keep a CUDA graph in.

A graph belongs to one context, one set of shapes and one stream's addresses, and a context keeps
only its latest. So keeping many graphs means keeping as many contexts.
"""

from collections.abc import Callable

from trtserve.backends.contract import Use
from trtserve.executor.instance import Model
from trtserve.scheduler.contexts import Slot
from trtserve.spec.tensors import InputShapes

Key = tuple[Model, int, InputShapes]  # with the stream

_RUNS_BEFORE_OWN_CONTEXT = 2
# A context is replaced only once it has gone unused for this many runs for each that is kept.
# Otherwise, traffic of more shapes than there are places would make and close them all the time.
_IDLE_RUNS_PER_SLOT = 32


class GraphSlots:
    """One device's. It has no lock: the dispatcher calls it."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._run_count = 0
        # Both have the most recently used last. A slot stands with the count at its last use.
        self._slots: dict[Key, tuple[Slot, int]] = {}
        self._recent_runs: dict[Key, int] = {}

    def find(self, key: Key, profile: int, may_close: Callable[[Model, Slot], bool]) -> Slot | None:
        """Its slot, or a new one if the run recurs. Nothing changes until `record`."""
        if key in self._slots:
            return self._slots[key][0]
        if self._recent_runs.get(key, 0) < _RUNS_BEFORE_OWN_CONTEXT:
            return None
        if len(self._slots) >= self._max_count:
            (model, _, _), (oldest, used) = next(iter(self._slots.items()))
            is_stale = self._run_count - used >= _IDLE_RUNS_PER_SLOT * self._max_count
            if not (is_stale and may_close(model, oldest)):
                return None
        return Slot(profile, None, Use.REPLAYING)

    def record(self, key: Key, slot: Slot | None) -> Slot | None:
        """Notes a run, in its own slot or in none. Returns a slot that must now be closed."""
        self._run_count += 1
        runs = self._recent_runs.pop(key, 0)
        if slot is None:
            self._recent_runs[key] = runs + 1
            if len(self._recent_runs) > self._max_count:
                del self._recent_runs[next(iter(self._recent_runs))]
            return None
        self._slots.pop(key, None)
        self._slots[key] = slot, self._run_count
        if len(self._slots) > self._max_count:
            return self._slots.pop(next(iter(self._slots)))[0]
        return None

    def forget(self, model: Model) -> None:
        for keyed in (self._slots, self._recent_runs):
            for key in [key for key in keyed if key[0] is model]:
                del keyed[key]
