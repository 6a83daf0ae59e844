"""Follows the sources: loads what has appeared or changed, and unloads what has gone."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.catalog import Catalog
from trtserve.repository.entry import Entry
from trtserve.repository.prepared import Stamps, stamps
from trtserve.repository.sources import ModelSource

logger = logging.getLogger(__name__)


class Poller:
    """On the loader's thread. What has failed is tried again only when it has changed."""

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
        self._last_fault = ""

    def note(self, name: str, found: list[ModelSource] | ConfigError) -> bool:
        """Before a load of it. Returns whether it differs from the last time."""
        state = str(found) if isinstance(found, ConfigError) else (found, _stamps_of(found))
        is_changed, self._seen[name] = self._seen.get(name) != state, state
        return is_changed

    def poll(self, entries: Mapping[str, Entry]) -> None:
        try:
            models = self._catalog.read_each(is_quiet=True)
        except ConfigError as error:  # a mount that is away must not unload everything
            if str(error) != self._last_fault:
                logger.error("the models can't be polled, and stay as they are: %s", error)
            self._last_fault = str(error)
            return
        self._last_fault = ""
        for name in self._seen.keys() - models.keys():
            del self._seen[name]
            self._unload(entries[name])
        for name, found in models.items():
            if self.note(name, found):
                with suppress(TrtserveError):  # it has been logged, and is in the index
                    self._load(name, found)


def _stamps_of(sources: list[ModelSource]) -> Stamps:
    """With all that lies beside a version's file, which may be its weights."""
    paths: list[Path] = []
    for source in sources:
        paths += source.config.data_paths
        if isinstance(path := source.location, Path):
            paths.append(path)
            if source.version in (path.parent.name, path.parent.parent.name):
                with suppress(OSError):
                    paths += path.parent.rglob("*")
    return stamps(paths)
