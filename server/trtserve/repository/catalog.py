"""Which models the command line and the server config name. It looks again each time."""

import logging
from collections.abc import Sequence
from pathlib import Path

from trtserve.config.fields import suggest
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.sources import UNKNOWN_MODEL, ModelSource, Overlay, Place, find, read

logger = logging.getLogger(__name__)


class Catalog:
    """Any thread may call it."""

    def __init__(
        self, sources: Sequence[str], config: ServerConfig, config_path: Path | None
    ) -> None:
        base = config_path.parent if config_path else Path()
        self._config_path = config_path
        self._sources = [(each, Path()) for each in sources]
        self._sources += [(each, base) for each in config.sources]
        self._overlays = {
            name: Overlay(model, base, f"{config_path}: models.{name}")
            for name, model in config.models.items()
        }

    def read_all(self) -> list[ModelSource]:
        """Each model's versions together, in numeric order. The first fault is raised."""
        places = self._places(is_strict=True)
        return [source for name in places for source in self._read(name, places)]

    def names(self) -> list[str]:
        return list(self._places(is_strict=False))

    def read(self, name: str) -> list[ModelSource]:
        """One model, whatever state the others are in."""
        places = self._places(is_strict=False)
        if name not in places:
            raise ConfigError(f"no source holds a model '{name}' any more")
        return self._read(name, places)

    def _places(self, *, is_strict: bool) -> dict[str, list[Place]]:
        places: dict[str, list[Place]] = {}
        for source, base in self._sources:
            try:
                found = find(source, base, logger.warning if is_strict else logger.debug)
            except ConfigError:
                if is_strict:
                    raise
                continue
            for place in found:
                places.setdefault(place.name, []).append(place)
        return places | {name: [] for name in self._overlays if name not in places}

    def _read(self, name: str, places: dict[str, list[Place]]) -> list[ModelSource]:
        found, overlay = places[name], self._overlays.get(name)
        if len(found) > 1:
            raise ConfigError(
                f"{found[0].location} and {found[1].location} would both be served as '{name}'. "
                "Give one as NAME=SOURCE"
            )
        if overlay and not (found or overlay.config.source):
            raise ConfigError(
                f"{overlay.origin}: has no `source`, and no source holds a model of that name. "
                f"{suggest(name, [each for each in places if places[each]])}"
            )
        if not name.isprintable() or "/" in name or name.strip() in ("", ".", "..", UNKNOWN_MODEL):
            raise ConfigError(f"{name!r} can't be a model's name in a URL. Use NAME=SOURCE")
        return read(name, found[0] if found else None, overlay, self._config_path)
