"""Finds the models that a SOURCE names: one file, one model's folder, or a repository of them."""

# pathlib's tests raise for a name that is too long or forbidden, where os.path's say no.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from trtserve.errors import ConfigError
from trtserve.repository.discovery.folders import (
    MODEL_SUFFIXES,
    config_path,
    entries,
    has_config,
    has_partial_model,
    holds_model,
    holds_version,
    is_model_folder,
    is_pretrained_folder,
    model_files,
    read_config,
    version_folders,
)
from trtserve.repository.discovery.hub import SCHEME, HubFile

logger = logging.getLogger(__name__)

Warn = Callable[[str], None]


class Place(NamedTuple):
    """A model that has been found, and not yet read."""

    name: str
    location: Path | HubFile  # a file, or the model's folder
    is_misnamed: bool = False  # its name isn't UTF-8, so `name` has escapes

    @classmethod
    def of(cls, name: str, location: Path | HubFile) -> Self:
        """Returns a place whose name can be written in JSON and in a metric's label."""
        shown = os.fsencode(name).decode(errors="backslashreplace")
        return cls(name, location) if name.isprintable() else cls(shown, location, shown != name)

    @property
    def is_of_hub(self) -> bool:
        return isinstance(self.location, HubFile)

    @property
    def folder(self) -> Path | None:
        location = self.location
        return location if isinstance(location, Path) and os.path.isdir(location) else None


class Source:
    """One SOURCE, which keeps the kind that it has at the first look.

    Otherwise a stray config in a repository's root would turn it into one model's folder.
    """

    def __init__(self, text: str, base: Path) -> None:
        name, equals, rest = text.partition("=")
        is_named = equals and "/" not in name and not existing(text, base)
        self._name = name if is_named else None
        self._target = rest if is_named else text
        self._base = base
        self._only: Place | None = None
        self._is_repository = False
        self._root_id: tuple[int, int] | None = None  # when it last held models

    @property
    def identity(self) -> tuple[str | None, ...]:
        """What two spellings of one source share, such as `models` and `./models/`."""
        if (path := existing(self._target, self._base)) is None:
            return self._name, self._target
        # One model is served under its link's name, so links to it are different sources.
        with suppress(ConfigError):
            if _is_repository(path):
                return self._name, os.path.realpath(path)
        return self._name, os.path.realpath(path), Path(os.path.abspath(path)).name

    @property
    def paths(self) -> list[Path]:
        """The paths that it names, whether they exist or not."""
        return [] if "\0" in self._target else [self._base / self._target]

    def find(self, warn: Warn, known: Collection[Place] = ()) -> list[Place]:
        """Returns its models. One that is `known` counts while anything has its name."""
        location = locate(self._target, self._base)
        if self._only:
            return [self._only]
        if isinstance(location, HubFile):
            places = [Place.of(location.repo, location)]
        elif self._is_repository or _is_repository(location):
            places = _models_in(location, warn, known)
            if self._name is None:
                self._is_repository = True
                if places:
                    self._root_id = _file_id(location)
                return places
        elif os.path.isdir(location):
            name = location.resolve().name if location.name in ("", "..") else location.name
            places = [Place.of(name, location)]
        else:
            places = [_file_place(location)]
        if len(places) != 1:
            raise ConfigError(
                f"{self._name}={self._target}: a name fits one model, and {self._target} holds "
                f"{len(places)}"
            )
        self._only = places[0] if self._name is None else Place.of(self._name, places[0].location)
        return [self._only]

    def find_again(self, last: Sequence[Place], known: Collection[Place]) -> list[Place]:
        """Returns its models for a poll, or raises if it looks like a mount that is away.

        It does if it holds none, unless it is the same folder, and has lost only its last model.
        """
        places, root = self.find(logger.debug, known), existing(self._target, self._base)
        if last and not places and (len(last) > 1 or _file_id(root) != self._root_id):
            raise ConfigError(f"{root} has lost all of its models, as an empty mount point has")
        return places


def locate(source: str, base: Path) -> Path | HubFile:
    """Returns the hub file or the existing path that the text names."""
    if source.startswith(SCHEME):
        return HubFile.parse(source)
    if source.startswith(("s3://", "gs://", "as://")):
        raise ConfigError(f"{source}: cloud storage isn't read. Copy or mount it to a folder")
    if "://" in source or not source or (path := existing(source, base)) is None:
        raise ConfigError(
            f"{source[:300]!r} doesn't exist. Name a model file, a folder of models, or "
            f"{SCHEME}OWNER/REPO"
        )
    return path


def existing(source: str, base: Path) -> Path | None:
    """Returns the path that the text names, or None if nothing is there."""
    path = base / os.path.expanduser(source) if "\0" not in source else None
    return path if path and os.path.exists(path) else None


def _is_repository(path: Path) -> bool:
    """Says whether it is a folder of models, even one with a stray config or model in its root."""
    if not os.path.isdir(path):
        return False
    if not is_model_folder(path):
        return True
    if is_pretrained_folder(path) and not model_files(path):  # its folders may be its checkpoints
        return any(map(holds_version, filter(os.path.isdir, entries(path))))
    if holds_version(path):
        return False
    with suppress(ConfigError):
        if (config := read_config(config_path(path))) and (
            config.source or config.filename or not config.is_engine
        ):
            return False
    has_own_model = bool(model_files(path))
    for folder in set(filter(os.path.isdir, entries(path))) - set(version_folders(path)):
        with suppress(ConfigError):
            # Beside a model of its own, numbered folders may be that model's checkpoints.
            is_another = (
                not has_own_model
                or has_config(folder)
                or (not has_config(path) and os.path.isdir(folder / "1"))
            )
            if is_another and holds_version(folder):
                return True
            # An export's folder has its model in `onnx/`, and maybe another at the top.
            if not has_own_model and folder.name != "onnx" and holds_model(folder):
                return True
    return False


def _models_in(repository: Path, warn: Warn, known: Collection[Place]) -> list[Place]:
    by_location = {place.location: place for place in known}
    files, folders = [], []
    for path in entries(repository):
        if not os.path.isdir(path):
            if path.suffix.lower() in MODEL_SUFFIXES:
                files.append(_file_place(path))
            elif path in by_location:  # such as a link to a mount that is away
                folders.append(by_location[path])
        elif path in by_location or _has_model(path, warn):
            folders.append(Place.of(path.name, path))
    if not files and not folders:
        warn(f"{repository} holds no models")
    return files + folders


def _has_model(folder: Path, warn: Warn) -> bool:
    try:
        if is_model_folder(folder) or holds_model(folder) or has_partial_model(folder):
            return True
        warn(f"{folder} is skipped: it holds no model file and no config.yaml")
    except ConfigError as error:  # such as a volume's lost+found
        warn(f"{folder} is skipped: {error}")
    return False


def _file_place(path: Path) -> Place:
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ConfigError(
            f"{path}: is not a model file ({', '.join(MODEL_SUFFIXES)}). "
            "A server config goes after --config"
        )
    return Place.of(path.stem, path)


def _file_id(path: Path | None) -> tuple[int, int] | None:
    with suppress(OSError):
        if path:
            status = path.stat()
            return status.st_dev, status.st_ino
    return None
