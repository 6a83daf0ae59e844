"""Follows the sources: loads what has appeared or changed, and unloads what has gone."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trtserve.errors import ConfigError, OutOfMemoryError, TrtserveError
from trtserve.repository.catalog import Catalog
from trtserve.repository.entry import Entry
from trtserve.repository.prepared import Stamps, stamps
from trtserve.repository.sources import ModelSource
from trtserve.repository.tokenizer_files import tokenizer_paths

logger = logging.getLogger(__name__)


class Poller:
    """On the loader's thread.

    What has failed is tried again only when it has changed, or, if it didn't fit, when another
    model has gone.
    """

    def __init__(
        self,
        catalog: Catalog,
        load: Callable[[str, list[ModelSource] | ConfigError], None],
        unload: Callable[[Entry], None],
    ) -> None:
        self._catalog = catalog
        self._load = load
        self._unload = unload
        self._seen: dict[str, object] = {}
        self._without_room: set[str] = set()
        self._last_fault = ""

    def note(self, name: str, found: list[ModelSource] | ConfigError) -> bool:
        """Before a load of it. Returns whether it differs from the last time."""
        state = str(found) if isinstance(found, ConfigError) else (found, _stamps_of(found))
        is_changed, self._seen[name] = self._seen.get(name) != state, state
        return is_changed

    def poll(self, entries: Mapping[str, Entry]) -> None:
        try:
            models = self._catalog.read_each(is_quiet=True)
        except (ConfigError, OSError) as error:  # a mount that is away must not unload everything
            if str(error) != self._last_fault:
                logger.error("the models can't be polled, and stay as they are: %s", error)
            self._last_fault = str(error)
            return
        self._last_fault = ""
        gone = self._seen.keys() - models.keys()
        for name in gone:
            del self._seen[name]
            self._unload(entries[name])
        for name, found in models.items():
            if self.note(name, found) or (gone and name in self._without_room):
                self._try_load(name, found)

    def _try_load(self, name: str, found: list[ModelSource] | ConfigError) -> None:
        self._without_room.discard(name)
        try:
            self._load(name, found)
        except TrtserveError as error:  # it has been logged, and is in the index
            if isinstance(error, OutOfMemoryError):
                self._without_room.add(name)


def _stamps_of(sources: list[ModelSource]) -> Stamps:
    paths: list[Path] = []
    for source in sources:
        paths += source.config.data_paths + tokenizer_paths(source)
        if isinstance(path := source.location, Path):
            paths.append(path)
            with suppress(OSError):
                paths += _possible_weights(source, path)
    return stamps(paths)


def _possible_weights(source: ModelSource, path: Path) -> Iterable[Path]:
    """Only its file names them, and they may be copied in after it."""
    if source.version in (path.parent.name, path.parent.parent.name):
        return path.parent.rglob("*")
    if source.own_config_path and source.own_config_path.parent == path.parent:
        return filter(Path.is_file, path.parent.iterdir())
    # Other models may lie beside it, so these are only the names that exporters give.
    return [path.with_name(path.name + ending) for ending in (".data", "_data")]
