"""Which models the command line and the server config name. It looks again each time."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.config.fields import suggest
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.folders import read_triton_config
from trtserve.repository.sources import UNKNOWN_MODEL, ModelSource, Overlay, Place, find, read

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

logger = logging.getLogger(__name__)

Found = dict[str, list[ModelSource] | ConfigError]  # by name: a model's versions, or its fault


class Catalog:
    """Any thread may call it."""

    def __init__(
        self, sources: Sequence[str], config: ServerConfig, config_path: Path | None
    ) -> None:
        base = config_path.parent if config_path else Path()
        self._config, self._config_path = config, config_path
        self._sources = [(each, Path()) for each in sources]
        self._sources += [(each, base) for each in config.sources]
        self._overlays = {
            name: Overlay(model, base, f"{config_path}: models.{name}")
            for name, model in config.models.items()
        }

    @property
    def paths(self) -> list[Path]:
        """Those that it was given, whether they exist or not."""
        given = [base / source.partition("=")[2] for source, base in self._sources if "=" in source]
        given += [base / source for source, base in self._sources]
        return given + ([self._config_path] if self._config_path else [])

    def read_all(self) -> list[ModelSource]:
        """The first fault is raised."""
        models = self.read_each()
        for found in models.values():
            if isinstance(found, ConfigError):
                raise found
        return sources_of(models)

    def read_each(self, *, is_quiet: bool = False) -> Found:
        """It raises only if a source can't be read."""
        places = self._places(is_strict=True, is_quiet=is_quiet)
        models: Found = {}
        for name in places:
            try:
                models[name] = self._read(name, places)
            except ConfigError as error:
                models[name] = error.with_traceback(None)
        return models

    def names(self) -> list[str]:
        return list(self._places(is_strict=False))

    def read(self, name: str, triton_json: str | None = None) -> list[ModelSource]:
        """One model, whatever state the others are in. The JSON replaces its config.pbtxt."""
        places = self._places(is_strict=False)
        if name not in places:
            raise ConfigError(f"no source holds a model '{name}' any more")
        return self._read(name, places, triton_json)

    def _places(self, *, is_strict: bool, is_quiet: bool = False) -> dict[str, list[Place]]:
        places: dict[str, list[Place]] = {}
        for source, base in self._sources:
            try:
                found = find(
                    source, base, logger.warning if is_strict and not is_quiet else logger.debug
                )
            except ConfigError:
                if is_strict:
                    raise
                continue
            for place in found:
                places.setdefault(place.name, []).append(place)
        return places | {name: [] for name in self._overlays if name not in places}

    def _read(
        self, name: str, places: dict[str, list[Place]], triton_json: str | None = None
    ) -> list[ModelSource]:
        found, overlay = places[name], self._overlays.get(name)
        if len(found) > 1:
            raise ConfigError(
                f"model appears in two or more repositories: {found[0].location} and "
                f"{found[1].location} would both be served as '{name}'. Give one as NAME=SOURCE"
            )
        if overlay and not (found or overlay.config.source):
            raise ConfigError(
                f"{overlay.origin}: has no `source`, and no source holds a model of that name. "
                f"{suggest(name, [each for each in places if places[each]])}"
            )
        if not name.isprintable() or "/" in name or name.strip() in ("", ".", "..", UNKNOWN_MODEL):
            raise ConfigError(f"{name!r} can't be a model's name in a URL. Use NAME=SOURCE")
        place, triton = found[0] if found else None, None
        if triton_json is not None:
            triton = _from_caller(triton_json)
        elif place and place.folder:
            variant, completes = self._config.triton_config_name, self._config.triton_auto_complete
            triton = read_triton_config(place.folder, variant, completes=completes)
        return read(name, place, overlay, self._config_path, triton)


def sources_of(models: Found) -> list[ModelSource]:
    """Each model's versions together, in numeric order, without those that have a fault."""
    return [source for found in models.values() if isinstance(found, list) for source in found]


def are_all_onnx(sources: Sequence[ModelSource]) -> bool:
    return bool(sources) and all(str(each.location).lower().endswith(".onnx") for each in sources)


def _from_caller(triton_json: str) -> "TritonConfig":
    from trtserve.config.triton.message import parse_json
    from trtserve.config.triton.translation import translate

    origin = "the load's config"
    return translate(parse_json(triton_json, origin), origin, is_trusted=False)
