"""Follows the sources: loads what has appeared or changed, and unloads what has gone."""

import logging
import time
from collections.abc import Callable

from trtserve.errors import OutOfMemoryError, TrtserveError
from trtserve.repository.discovery.catalog import Catalog
from trtserve.repository.watch import QUIET_S, Reading, Watch

logger = logging.getLogger(__name__)

# A model's name, what was read of it, and a check to make once the load has read its files.
Load = Callable[[str, Reading, Callable[[], None]], None]


class Poller:
    """Acts on each change once it has come to rest. It runs on the loader's thread.

    What has failed is tried again only when it has changed, or, if it didn't fit, when another
    model has gone.
    """

    def __init__(
        self,
        catalog: Catalog,
        load: Load,
        remove: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._catalog = catalog
        self._load = load
        self._remove = remove
        self._clock = clock
        self._watches: dict[str, Watch] = {}
        self._missing_since_s: dict[str, float] = {}
        self._without_room: set[str] = set()
        self._logged: set[str] = set()  # at the last poll, so that nothing is repeated

    @property
    def is_waiting(self) -> bool:
        """Whether a change has been seen that hasn't yet come to rest."""
        return bool(self._missing_since_s) or any(x.is_waiting for x in self._watches.values())

    def waits_for(self, name: str) -> bool:
        return name in self._watches and self._watches[name].is_waiting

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
        has_room = self._remove_missing(self._watches.keys() - models.keys() - hidden)
        for name, reading in models.items():
            watch = self._watches.setdefault(name, Watch())
            is_due = watch.take_if_settled(reading, self._clock())
            if is_due or (has_room and name in self._without_room and not watch.is_waiting):
                self._try_load(name, reading, watch)
            elif watch.obstacle:
                notes[f"model '{name}' waits for its files: {watch.obstacle}"] = logging.INFO
        for note in notes.keys() - self._logged:
            logger.log(notes[note], "%s", note)
        self._logged = set(notes)

    def _remove_missing(self, missing: set[str]) -> bool:
        """Removes those that have stayed away, as one that is being replaced doesn't."""
        now_s = self._clock()
        since_s = {name: self._missing_since_s.get(name, now_s) for name in missing}
        gone = sorted(name for name in missing if now_s - since_s[name] >= QUIET_S)
        self._missing_since_s = {name: since_s[name] for name in missing.difference(gone)}
        for name in gone:
            del self._watches[name]
            self._without_room.discard(name)
            self._remove(name)
        return bool(gone)

    def _try_load(self, name: str, reading: Reading, watch: Watch) -> None:
        self._without_room.discard(name)
        try:
            self._load(name, reading, watch.require_unchanged)
        except TrtserveError as error:  # it has been logged, and is in the index
            if isinstance(error, OutOfMemoryError):
                self._without_room.add(name)
