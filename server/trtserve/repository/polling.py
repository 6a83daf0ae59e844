"""Follows the sources: loads what has appeared or changed, and unloads what has gone."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from trtserve.errors import OutOfMemoryError
from trtserve.repository.catalog import Catalog
from trtserve.repository.watch import QUIET_S, Reading, Watch

logger = logging.getLogger(__name__)

# A model's name, what was read of it, and a check to make once the load has read its files.
Load = Callable[[str, Reading, Callable[[], None]], Future[None]]

_REMOVAL_WAIT_S = 5.0  # before a poll's loads, which may need the room


class Poller:
    """Acts on each change once it has come to rest. One thread at a time calls it.

    What has failed is tried again only when it has changed, or, if it didn't fit, when another
    model has gone.
    """

    def __init__(
        self,
        catalog: Catalog,
        load: Load,
        remove: Callable[[str], Future[None]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._catalog = catalog
        self._load = load
        self._remove = remove
        self._clock = clock
        self._watches: dict[str, Watch] = {}
        self._missing_since_s: dict[str, float] = {}
        # Those under way or refused for want of room, each with the count of removals before it.
        self._loads: dict[str, tuple[Future[None], int]] = {}
        self._removals: list[Future[None]] = []  # under way
        self._removal_count = 0
        self._logged: set[str] = set()  # at the last poll, so that nothing is repeated

    @property
    def is_waiting(self) -> bool:
        """Whether a change has been seen that hasn't yet come to rest, or been loaded."""
        return bool(self._missing_since_s) or any(map(self.waits_for, self._watches))

    @property
    def loads(self) -> list[Future[None]]:
        return [load for load, _ in self._loads.values()]

    def waits_for(self, name: str) -> bool:
        """Says whether a model's change has yet to come to rest, or to be loaded."""
        is_loading = name in self._loads and not self._loads[name][0].done()
        return is_loading or (name in self._watches and self._watches[name].is_waiting)

    def take_at_start(self, name: str, reading: Reading) -> bool:
        """Says whether a model may load now. If its files are being written, a poll loads it."""
        watch = self._watches[name] = Watch()
        return watch.take_at_start(reading)

    def poll(self) -> None:
        """Looks at every source once."""
        models, hidden, faults = self._catalog.survey(self._watches)
        notes = {
            f"a source can't be polled, and its models stay as they are: {each}": logging.ERROR
            for each in faults
        }
        self._remove_missing(self._watches.keys() - models.keys() - hidden)
        may_fit = self._collect_loads()
        for name, reading in models.items():
            watch = self._watches.setdefault(name, Watch())
            is_due = watch.take_if_settled(reading, self._clock())
            if is_due or (name in may_fit and not watch.is_waiting):
                load = self._load(name, reading, watch.unchanged_check())
                self._loads[name] = load, self._removal_count
            elif watch.obstacle:
                notes[f"model '{name}' waits for its files: {watch.obstacle}"] = logging.INFO
        for note in notes.keys() - self._logged:
            logger.log(notes[note], "%s", note)
        self._logged = set(notes)

    def _remove_missing(self, missing: set[str]) -> None:
        """Unloads the models whose files have been missing for longer than a replacement takes."""
        now_s = self._clock()
        since_s = {name: self._missing_since_s.get(name, now_s) for name in missing}
        gone = sorted(name for name in missing if now_s - since_s[name] >= QUIET_S)
        self._missing_since_s = {name: since_s[name] for name in missing.difference(gone)}
        for name in gone:
            del self._watches[name]
            self._loads.pop(name, None)
            self._removals.append(self._remove(name))
        done, pending = wait(self._removals, _REMOVAL_WAIT_S if gone else 0)
        self._removals, self._removal_count = list(pending), self._removal_count + len(done)

    def _collect_loads(self) -> set[str]:
        """Returns the models that didn't fit, if another has gone since. Failures are logged."""
        ended = {name: x for name, x in self._loads.items() if x[0].done()}
        for name, (load, _) in list(ended.items()):
            if not isinstance(load.exception(), OutOfMemoryError):
                del self._loads[name], ended[name]
        return {name for name, (_, count) in ended.items() if count < self._removal_count}
