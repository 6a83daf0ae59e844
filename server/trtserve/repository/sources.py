"""Finds the models that a SOURCE names, with their configs. No model file is opened."""

import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trtserve.config.document import KeyPath
from trtserve.config.files import locating, read_settings
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError
from trtserve.repository.hub import SCHEME, HubFile

logger = logging.getLogger(__name__)

MODEL_SUFFIXES = (".onnx", ".plan", ".engine")
CONFIG_NAMES = ("config.yaml", "config.yml")
# The metrics' label for every name that isn't a model's, so no model may have it.
UNKNOWN_MODEL = "(unknown)"


@dataclass(frozen=True)
class ModelSource:
    name: str
    version: str
    location: Path | HubFile
    config: ModelConfig
    config_origin: str  # where its keys were written, for messages
    own_config_path: Path | None = None  # in its folder
    overlay: "Overlay | None" = None
    server_config_path: Path | None = None

    @property
    def config_path(self) -> Path | None:
        """Where `profiles` would count. None: in the server config."""
        return None if self.overlay and self.overlay.config.profiles else self.own_config_path

    def locating_faults(self) -> AbstractContextManager[None]:
        return locating(self._places_of, self.config_origin)

    def _places_of(self, keys: KeyPath) -> list[tuple[Path | None, KeyPath]]:
        config, server_path = self.config, self.server_config_path
        if keys == ("precision",) and config.precision is None:
            return [(server_path, ("device", "precision_mode"))]
        if keys[0] == "options" and keys[1] not in config.options.model_fields_set:
            return [(server_path, keys)]
        if self.overlay and keys[0] in self.overlay.config.model_fields_set:
            return [(server_path, ("models", self.name, *keys))]
        return [(self.own_config_path, keys)]


class Place(NamedTuple):
    """A model that has been found, and not yet read."""

    name: str
    location: Path | HubFile  # a file, or the model's folder


class Overlay(NamedTuple):
    """An entry under `models:` in the server config."""

    config: ModelConfig
    base: Path
    origin: str


def find(source: str, base: Path, warn: Callable[[str], None]) -> list[Place]:
    name, equals, rest = source.partition("=")
    if not equals or "/" in name or _existing(source, base):
        return _find_unnamed(source, base, warn)
    places = _find_unnamed(rest, base, warn)
    if len(places) != 1:
        raise ConfigError(f"{source}: a name fits one model, and {rest} holds {len(places)}")
    return [Place(name, places[0].location)]


def read(
    name: str, place: Place | None, overlay: Overlay | None, server_config_path: Path | None
) -> list[ModelSource]:
    """The versions that its config selects, in numeric order."""
    location = place.location if place else None
    config, origin, folder = ModelConfig(), str(location), None
    if isinstance(location, Path) and location.is_dir():
        folder, location = location, None
        config, origin = _folder_config(folder)
        if config.source:
            location = _source_key(config.source, folder, origin)
    if overlay:
        own = _with_paths_found(overlay.config, overlay.base)
        config = config.under(own)
        origin = f"{overlay.origin}, over {origin}" if place else overlay.origin

    versions = {each.name: each for each in _versions(folder) if _files(each)} if folder else {}
    if location or not versions:
        versions = {"1": folder} if folder else {"1": Path()}
    if overlay and overlay.config.source:
        location = _source_key(overlay.config.source, overlay.base, overlay.origin)
    own_path = next(iter(_config_paths(folder)), folder / CONFIG_NAMES[0]) if folder else None
    return [
        ModelSource(
            name,
            version,
            location or _model_file(versions[version]),
            config,
            origin,
            own_path,
            overlay,
            server_config_path,
        )
        for version in _select(list(versions), config, origin)
    ]


def _select(versions: list[str], config: ModelConfig, origin: str) -> list[str]:
    if isinstance(config.versions, str):
        return versions if config.versions == "all" else versions[-1:]
    for version in map(str, config.versions):
        if version not in versions:
            raise ConfigError(
                f"{origin}: versions: there is no version {version}, only {', '.join(versions)}"
            )
    return list(map(str, config.versions))


def holds_model(folder: Path) -> bool:
    return any(map(_files, (folder, *_versions(folder))))


def _is_model_folder(folder: Path) -> bool:
    """As against a repository, or a flat folder of model files."""
    return (
        any((folder / name).is_file() for name in (*CONFIG_NAMES, "config.pbtxt"))
        or any(path.stem == "model" for version in _versions(folder) for path in _files(version))
        or [path.stem for path in _files(folder)] == ["model"]
    )


def _find_unnamed(source: str, base: Path, warn: Callable[[str], None]) -> list[Place]:
    location = _locate(source, base)
    if isinstance(location, HubFile):
        return [Place(location.repo, location)]
    if not location.is_dir():
        return [_file_place(location)]
    if _is_model_folder(location):
        return [
            Place(
                location.resolve().name if location.name in ("", "..") else location.name, location
            )
        ]
    places = list(map(_file_place, _files(location)))
    for folder in filter(Path.is_dir, _entries(location)):
        if _is_model_folder(folder) or holds_model(folder):
            places.append(Place(folder.name, folder))
        else:
            warn(f"{folder} is skipped: it holds no model file and no config.yaml")
    if not places:
        warn(f"{location} holds no models")
    return places


def _locate(source: str, base: Path) -> Path | HubFile:
    if source.startswith(SCHEME):
        return HubFile.parse(source)
    if "://" in source or not source or (path := _existing(source, base)) is None:
        raise ConfigError(
            f"{source!r} doesn't exist. Name a model file, a folder of models, or "
            f"{SCHEME}OWNER/REPO/PATH"
        )
    return path


def _existing(source: str, base: Path) -> Path | None:
    try:
        path = base / Path(source).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError):  # too long a name, or ~ with no such user
        return None


def _file_place(path: Path) -> Place:
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ConfigError(
            f"{path}: is not a model file ({', '.join(MODEL_SUFFIXES)}). "
            "A server config goes after --config"
        )
    return Place(path.stem, path)


def _config_paths(folder: Path) -> list[Path]:
    return [folder / each for each in CONFIG_NAMES if (folder / each).is_file()]


def _folder_config(folder: Path) -> tuple[ModelConfig, str]:
    """With where it was written."""
    paths = _config_paths(folder)
    if len(paths) > 1:
        raise ConfigError(f"{folder}: has both {' and '.join(CONFIG_NAMES)}. Keep one")
    if (folder / "config.pbtxt").exists():
        logger.warning("%s is not read: only config.yaml is", folder / "config.pbtxt")
    config = read_settings(paths[0], ModelConfig) if paths else ModelConfig()
    origin = str(paths[0] if paths else folder)
    return _with_paths_found(config, folder), origin


def _with_paths_found(config: ModelConfig, base: Path) -> ModelConfig:
    """One that is missing is left for its reader to report: on the CPU a plugin doesn't matter."""

    def found(given: Path) -> Path:
        return _existing(str(given), base) or base / given

    if config.plugins:
        config = config.model_copy(update={"plugins": tuple(map(found, config.plugins))})
    return (
        config.model_copy(update={"samples": found(config.samples)}) if config.samples else config
    )


def _source_key(source: str, base: Path, origin: str) -> Path | HubFile:
    try:
        return _locate(source, base)
    except ConfigError as error:
        raise error.within(f"{origin}: source") from None


def _model_file(folder: Path) -> Path:
    files = _files(folder)
    files = [path for path in files if path.stem == "model"] or files
    if len(files) != 1:
        found = ", ".join(path.name for path in files) or "none"
        raise ConfigError(
            f"{folder}: expected one model file, found {found}. Put the model in 1/model.onnx, "
            "or name it with `source:` in config.yaml"
        )
    return files[0]


def _files(folder: Path) -> list[Path]:
    """The model files directly in a folder. Triton lets `model.onnx` be a folder holding one."""
    paths = [path for path in _entries(folder) if path.suffix.lower() in MODEL_SUFFIXES]
    return [path / "model.onnx" if path.is_dir() else path for path in paths]


def _versions(folder: Path) -> list[Path]:
    """In numeric order. As in Triton, a name with a leading zero is no version."""
    versions = [path for path in _entries(folder) if re.fullmatch(r"[1-9][0-9]*", path.name)]
    return sorted(filter(Path.is_dir, versions), key=lambda path: int(path.name))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"{folder}: can't be read: {error.strerror}") from None
