"""Finds the models that a SOURCE names, with their configs. No model file is opened."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trtserve.config.document import KeyPath
from trtserve.config.files import dotted, locating
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError
from trtserve.repository.folders import (
    MODEL_SUFFIXES,
    PLATFORM_SUFFIXES,
    config_path,
    entries,
    filled_versions,
    holds_model,
    is_model_folder,
    model_file,
    model_files,
    read_config,
)
from trtserve.repository.hub import SCHEME, HubFile

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

# The metrics' label for every name that isn't a model's, so no model may have it.
UNKNOWN_MODEL = "(unknown)"
_NO_CONFIG = ModelConfig()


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
    triton: "TritonConfig | None" = None  # which lies under the YAML
    yaml_config: ModelConfig = field(default_factory=ModelConfig)  # without that

    @property
    def config_path(self) -> Path | None:
        """Where `profiles` would count. None: in the server config."""
        return None if self.overlay and self.overlay.config.profiles else self.own_config_path

    @cached_property
    def usual_terms(self) -> tuple[int, int, int]:
        """The queue's, for a request with no priority."""
        return self.config.queue.terms(0)

    def locating_faults(self) -> AbstractContextManager[None]:
        return locating(self._places_of, self._unwritten_place)

    def suffix_of(self, path: Path) -> str:
        """The one that says what its file is. Plans in particular go by many."""
        if (suffix := path.suffix.lower()) in MODEL_SUFFIXES or not self.config.platform:
            return suffix
        return PLATFORM_SUFFIXES[self.config.platform]

    def _unwritten_place(self, keys: KeyPath) -> str:
        if self.triton and keys == ("precision",) and self.triton.model.gpu_precision:
            return self.triton.place(("gpu_precision",))
        if self.triton and keys[0] in self.triton.model.model_fields_set:
            return self.triton.place(keys)
        return f"{self.config_origin}: {dotted(keys)}"

    def _places_of(self, keys: KeyPath) -> list[tuple[Path | None, KeyPath]]:
        config, server_path = self.config, self.server_config_path
        if keys == ("precision",) and config.precision is None:
            if config.gpu_precision:
                return self._places_of(("gpu_precision",))
            return [(server_path, ("device", "precision_mode"))]
        if keys[0] == "options" and keys[1] not in config.options.model_fields_set:
            return [(server_path, keys)]
        if self.triton and keys[0] in ("inputs", "outputs"):  # which are merged key by key
            tensor = getattr(self.yaml_config, str(keys[0])).get(keys[1])
            if tensor is None or not tensor.model_fields_set.issuperset(keys[2:]):
                return []
        if self.overlay and keys[0] in self.overlay.config.model_fields_set:
            return [(server_path, ("models", self.name, *keys))]
        return [(self.own_config_path, keys)]


class Place(NamedTuple):
    """A model that has been found, and not yet read."""

    name: str
    location: Path | HubFile  # a file, or the model's folder

    @property
    def folder(self) -> Path | None:
        return self.location if isinstance(self.location, Path) and self.location.is_dir() else None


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
    name: str,
    place: Place | None,
    overlay: Overlay | None,
    server_config_path: Path | None,
    triton: "TritonConfig | None",
) -> list[ModelSource]:
    """The versions that its config selects, in numeric order."""
    location, folder = place.location if place else None, place.folder if place else None
    config, origin, own_path = _NO_CONFIG, str(location), None
    if folder:
        location, own_path = None, config_path(folder)
        if own := read_config(own_path):
            config, origin = _with_paths_found(own, folder), str(own_path)
        if config.source:
            location = _source_key(config.source, folder, origin)
    if overlay:
        config = config.under(_with_paths_found(overlay.config, overlay.base))
        origin = f"{overlay.origin}, over {origin}" if place else overlay.origin
    yaml_config = config
    if triton:
        config = _under_yaml(triton, config, name, folder)
        origin = (
            f"{origin}, over {triton.origin}" if yaml_config.model_fields_set else triton.origin
        )

    versions = filled_versions(folder, config) if folder else {}
    if triton is None and len(versions) > 1:  # 0 is a version only to Triton, or where it is alone
        versions.pop("0", None)
    if location or not versions:
        versions = {"1": folder} if folder else {"1": Path()}
    if overlay and overlay.config.source:
        location = _source_key(overlay.config.source, overlay.base, overlay.origin)
    if triton and "versions" not in yaml_config.model_fields_set:
        triton, config = _without_absent_versions(triton, config, list(versions))
    return [
        ModelSource(
            name,
            version,
            location or model_file(versions[version], config, prefers_plan=bool(triton)),
            config,
            origin,
            own_path,
            overlay,
            server_config_path,
            triton,
            yaml_config,
        )
        for version in _select(list(versions), config, origin)
    ]


def _under_yaml(
    triton: "TritonConfig", config: ModelConfig, name: str, folder: Path | None
) -> ModelConfig:
    if (given := triton.message.name) and given not in (name, folder and folder.resolve().name):
        raise ConfigError(
            f"{triton.origin}: name is {given!r}, expected {name!r}, as it is served. Leave it out"
        )
    own = triton.model
    if folder is None and (own.data_paths or own.filename):
        raise ConfigError(f"{triton.origin}: it names files, and the model has no folder")
    if config.model_fields_set & {"device", "replicas", "gpus"}:
        own = own.model_copy(update={"device": None, "gpus": None})
    return (own.with_paths(folder.joinpath) if folder else own).merged_under(config)


def _without_absent_versions(
    triton: "TritonConfig", config: ModelConfig, versions: list[str]
) -> tuple["TritonConfig", ModelConfig]:
    """Triton serves those of the listed ones that are there."""
    listed = config.versions if isinstance(config.versions, tuple) else ()
    if not (present := tuple(each for each in listed if str(each) in versions)):
        return triton, config
    notes = [
        f"version_policy.specific (there is no version {x})" for x in listed if x not in present
    ]
    return (
        replace(triton, ignored=[*triton.ignored, *notes]),
        config.model_copy(update={"versions": present}),
    )


def _select(versions: list[str], config: ModelConfig, origin: str) -> list[str]:
    if isinstance(config.versions, str):
        return versions if config.versions == "all" else versions[-config.latest_count :]
    for version in map(str, config.versions):
        if version not in versions:
            raise ConfigError(
                f"{origin}: versions: there is no version {version}, only {', '.join(versions)}"
            )
    return list(map(str, config.versions))


def _find_unnamed(source: str, base: Path, warn: Callable[[str], None]) -> list[Place]:
    location = _locate(source, base)
    if isinstance(location, HubFile):
        return [Place(location.repo, location)]
    if not location.is_dir():
        return [_file_place(location)]
    if is_model_folder(location):
        return [
            Place(
                location.resolve().name if location.name in ("", "..") else location.name, location
            )
        ]
    places = list(map(_file_place, model_files(location)))
    for folder in filter(Path.is_dir, entries(location)):
        try:
            is_model = is_model_folder(folder) or holds_model(folder)
        except (ConfigError, OSError) as error:  # such as a volume's lost+found
            warn(f"{folder} is skipped: {error}")
            continue
        if is_model:
            places.append(Place(folder.name, folder))
        else:
            warn(f"{folder} is skipped: it holds no model file and no config.yaml")
    if not places:
        warn(f"{location} holds no models")
    return places


def _locate(source: str, base: Path) -> Path | HubFile:
    if source.startswith(SCHEME):
        return HubFile.parse(source)
    if source.startswith(("s3://", "gs://", "as://")):
        raise ConfigError(f"{source}: cloud storage isn't read. Copy or mount it to a folder")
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


def _with_paths_found(config: ModelConfig, base: Path) -> ModelConfig:
    """One that is missing is left for its reader to report: on the CPU a plugin doesn't matter."""
    return config.with_paths(lambda given: _existing(str(given), base) or base / given)


def _source_key(source: str, base: Path, origin: str) -> Path | HubFile:
    try:
        return _locate(source, base)
    except ConfigError as error:
        raise error.within(f"{origin}: source") from None
