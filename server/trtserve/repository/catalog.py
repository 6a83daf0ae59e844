"""Finds the models that the command line and the server config name, afresh at each call."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trtserve.config.fields import suggest
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.discovery.folders import CODE_NAMES, read_triton_config, require_config
from trtserve.repository.discovery.hub import SCHEME
from trtserve.repository.discovery.scan import Place, Source
from trtserve.repository.discovery.sources import UNKNOWN_MODEL, ModelSource, Overlay, read
from trtserve.repository.pretrained.source import complete

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

logger = logging.getLogger(__name__)

CALLER_ORIGIN = "the load's config"
_HUB_READS_AT_ONCE = 4
_HUB_RETRY_S = 60.0

Found = dict[str, list[ModelSource] | ConfigError]  # by name: a model's versions, or its fault


class Survey(NamedTuple):
    """What one poll has found."""

    models: Found
    hidden: set[str]  # the models of sources that can't be read just now
    faults: list[str]  # why those can't


class Catalog:
    """Finds and reads models. Any thread may call it, but only one `read_each` and `survey`."""

    def __init__(
        self, sources: Sequence[str], config: ServerConfig, config_path: Path | None
    ) -> None:
        base = config_path.parent if config_path else Path()
        self._config, self._config_path = config, config_path
        given = [Source(each, Path()) for each in sources]
        given += [Source(each, base) for each in config.sources]
        self._sources = list({each.identity: each for each in reversed(given)}.values())[::-1]
        self._last_places: dict[Source, list[Place]] = {}
        self._known_places: dict[Source, set[Place]] = {}
        self._hub_faults: dict[str, tuple[ConfigError, float]] = {}  # each until a poll asks again
        self._overlays = {
            name: Overlay(model, base, f"{config_path}: models.{name}")
            for name, model in config.models.items()
        }

    @property
    def paths(self) -> list[Path]:
        """The paths that it was given, whether they exist or not."""
        given = [path for source in self._sources for path in source.paths]
        return given + ([self._config_path] if self._config_path else [])

    def read_all(self) -> list[ModelSource]:
        """Reads every model, and raises the first fault."""
        models = self.read_each()
        for found in models.values():
            if isinstance(found, ConfigError):
                raise found
        return sources_of(models)

    def read_each(self) -> Found:
        """Reads every model. It raises only if a source can't be read."""
        self._last_places = {each: each.find(logger.warning) for each in self._sources}
        places = self._by_name(self._last_places.values())
        read = partial(self._read_or_fault, places=places)
        # At a first start each of these waits for the hub.
        of_hub = [name for name in places if any(x.is_of_hub for x in places[name])]
        with ThreadPoolExecutor(_HUB_READS_AT_ONCE, "hub") as threads:
            early = dict(zip(of_hub, threads.map(read, of_hub), strict=True))
        return {name: early.get(name) or read(name) for name in places}

    def survey(self, known_names: Collection[str]) -> Survey:
        """Reads every model again. A source that can't be read affects only its own.

        The folder of a known model counts even while it is empty, as it is during a copy.
        """
        hidden: set[str] = set()
        faults = []
        for source in self._sources:
            last = self._last_places.get(source, [])
            known = {
                x for x in (*self._known_places.get(source, ()), *last) if x.name in known_names
            }
            self._known_places[source] = known
            try:
                self._last_places[source] = source.find_again(last, known)
            except ConfigError as error:
                hidden.update(place.name for place in last)
                faults.append(str(error))
        places = self._by_name(self._last_places.values())
        models = {name: self._poll(name, places) for name in places if name not in hidden}
        return Survey(models, hidden, faults)

    def names(self) -> list[str]:
        return list(self._places())

    def read(self, name: str, triton_json: str | None = None) -> list[ModelSource]:
        """Reads one model, whatever state the others are in. The JSON replaces its config.pbtxt."""
        places = self._places()
        if name not in places:
            raise ConfigError(f"no source holds a model '{name}' any more")
        if isinstance(found := self._read_or_fault(name, places, triton_json), ConfigError):
            raise found
        return found

    def _poll(self, name: str, places: dict[str, list[Place]]) -> list[ModelSource] | ConfigError:
        """Reads a model, unless the hub has lately refused it or been out of reach."""
        fault, until_s = self._hub_faults.get(name, (None, 0))
        if fault and time.monotonic() < until_s:
            return fault
        return self._read_or_fault(name, places)

    def _places(self) -> dict[str, list[Place]]:
        found = []
        for source in self._sources:
            with suppress(ConfigError):
                found.append(source.find(logger.debug))
        return self._by_name(found)

    def _by_name(self, found: Iterable[list[Place]]) -> dict[str, list[Place]]:
        places: dict[str, list[Place]] = {}
        for place in chain.from_iterable(found):
            places.setdefault(place.name, []).append(place)
        return places | {name: [] for name in self._overlays if name not in places}

    def _read_or_fault(
        self, name: str, places: dict[str, list[Place]], triton_json: str | None = None
    ) -> list[ModelSource] | ConfigError:
        """Reads one model. Whatever is in its folder, a failure is that model's alone."""
        self._hub_faults.pop(name, None)
        try:
            return list(map(complete, self._read(name, places, triton_json)))
        except ConfigError as error:
            if error.is_of_pretrained and str(error).startswith(SCHEME):
                self._hub_faults[name] = error, time.monotonic() + _HUB_RETRY_S
            return error.with_traceback(None)
        except Exception as error:
            logger.debug("model %r can't be read", name, exc_info=True)
            return ConfigError(f"its files can't be read: {type(error).__name__}: {error}")

    def _read(
        self, name: str, places: dict[str, list[Place]], triton_json: str | None = None
    ) -> list[ModelSource]:
        found, overlay = places[name], self._overlays.get(name)
        if len(found) > 1:
            raise ConfigError(
                f"model appears in two or more repositories: {found[0].location} and "
                f"{found[1].location} would both be served as '{name}'. Give one as NAME=SOURCE"
            )
        if overlay and not (found or overlay.config.source or overlay.config.ensemble):
            raise ConfigError(
                f"{overlay.origin}: has no `source`, and no source holds a model of that name. "
                f"{suggest(name, [each for each in places if places[each]])}"
            )
        if found and found[0].is_misnamed:
            raise ConfigError(f"{found[0].location}: its name isn't UTF-8. Rename it")
        if not name.isprintable() or "/" in name or name.strip() in ("", ".", "..", UNKNOWN_MODEL):
            raise ConfigError(f"{name!r} can't be a model's name in a URL. Use NAME=SOURCE")
        place, triton = found[0] if found else None, None
        if triton_json is not None:
            sources = read(name, place, overlay, self._config_path, _from_caller(triton_json))
            if sources[0].config.backend:
                sources = _with_own_code(sources, self._read(name, places))
            return sources
        if place and place.folder:
            variant, completes = self._config.triton_config_name, self._config.triton_auto_complete
            if self._config.triton_require_config and not overlay:
                require_config(place.folder, variant)
            triton = read_triton_config(place.folder, variant, completes=completes)
        return read(name, place, overlay, self._config_path, triton)


def sources_of(models: Found) -> list[ModelSource]:
    """Lists each model's versions together, in numeric order. Faulty models are left out."""
    return [source for found in models.values() if isinstance(found, list) for source in found]


def are_all_onnx(sources: Sequence[ModelSource]) -> bool:
    """Says whether there are engines among them, and none is a plan."""
    engines = [each for each in sources if each.config.is_engine]
    are_onnx = (x.is_exported or str(x.location).lower().endswith(".onnx") for x in engines)
    return bool(engines) and all(are_onnx)


def _with_own_code(given: Sequence[ModelSource], own: Sequence[ModelSource]) -> list[ModelSource]:
    """Gives a caller's config the folder's interpreter, and refuses one that names other code."""
    config, own_config = given[0].config, own[0].config
    name, own_name = (x.filename or CODE_NAMES.get(x.backend or "") for x in (config, own_config))
    if (config.backend, name) != (own_config.backend, own_name):
        raise ConfigError(
            f"{CALLER_ORIGIN}: it would run {name}, which the model's folder doesn't. Only the "
            "repository can say which code runs"
        )
    if config.python not in (None, own_config.python):
        raise ConfigError(
            f"{CALLER_ORIGIN}: EXECUTION_ENV_PATH isn't that of the model's folder. Only the "
            "repository can say which interpreter runs"
        )
    update = {"python": own_config.python}
    return [replace(each, config=each.config.model_copy(update=update)) for each in given]


def _from_caller(triton_json: str) -> "TritonConfig":
    from trtserve.config.triton.message import parse_json
    from trtserve.config.triton.translation import translate

    return translate(parse_json(triton_json, CALLER_ORIGIN), CALLER_ORIGIN, is_trusted=False)
