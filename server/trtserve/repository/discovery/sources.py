"""Reads a model's configs, and picks its versions and their files. No model file is opened."""

import hashlib
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trtserve.config.document import KeyPath, open_file
from trtserve.config.files import dotted, locating
from trtserve.config.kinds import kind_faults
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError
from trtserve.repository.discovery.folders import (
    MODEL_SUFFIXES,
    PLATFORM_SUFFIXES,
    backend_of,
    config_path,
    find_versions,
    is_pretrained_folder,
    model_file,
    model_files,
    read_config,
    require_plain,
)
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.scan import Place, existing, locate
from trtserve.spec.classes import PretrainedTask

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

# The metrics' label for every name that isn't a model's, so no model may have it.
UNKNOWN_MODEL = "(unknown)"
_NO_CONFIG = ModelConfig()
_ARCHIVES = (".tar", ".gz", ".tgz", ".bz2", ".xz")  # of environments, which may be of any size


@dataclass(frozen=True)
class Pretrained:
    """What has been worked out of a hub repository, or of a folder that is laid out like one."""

    root: Path | HubFile
    task: PretrainedTask
    task_origin: str
    folder: str  # of its config.json and weights, from the root
    export_files: tuple[str, ...]  # in that folder. None are needed if nothing is to be exported.
    exports_graph: bool  # False: it has an ONNX file, and at most its tokenizer must be made
    original: HubFile | None = None  # of a conversion that has left out the files on pooling
    keeps_shapes: bool = False  # its graph is served for its tensors too, as a plain file's is

    @property
    def local_paths(self) -> list[Path]:
        """The files on this machine that its export is made from."""
        root = self.root
        return [root / self.folder / x for x in self.export_files] if isinstance(root, Path) else []


@dataclass(frozen=True)
class ModelSource:
    name: str
    version: str
    location: Path | HubFile  # its file. For a pretrained model that has none, its root.
    config: ModelConfig
    config_origin: str  # where its keys were written, for messages
    own_config_path: Path | None = None  # in its folder
    overlay: "Overlay | None" = None
    server_config_path: Path | None = None
    triton: "TritonConfig | None" = None  # which lies under the YAML
    yaml_config: ModelConfig = field(default_factory=ModelConfig)  # without that
    stored_versions: tuple[str, ...] = field(default=(), compare=False)  # all in its folder
    pretrained: Pretrained | None = None

    @property
    def is_exported(self) -> bool:
        """Whether its graph is made from its weights."""
        return bool(self.pretrained and self.pretrained.exports_graph)

    @property
    def hub_name(self) -> str | None:
        """OWNER/REPO, if it is a whole repository of the hub."""
        root = self.pretrained and self.pretrained.root
        return root.repo_id if isinstance(root, HubFile) else None

    @property
    def local_paths(self) -> list[Path]:
        """The files on this machine that it is compiled from, less external weights."""
        own = [self.location] if isinstance(self.location, Path) and not self.is_exported else []
        return own + (self.pretrained.local_paths if self.pretrained else [])

    @property
    def config_path(self) -> Path | None:
        """The file in which `profiles` would count. None: the server config."""
        is_overlaid = self.overlay and "profiles" in self.overlay.config.model_fields_set
        return None if is_overlaid else self.own_config_path

    @property
    def folder(self) -> Path | None:
        """The model's own folder, which holds its configs and its versions."""
        return self.own_config_path.parent if self.own_config_path else None

    @cached_property
    def usual_terms(self) -> tuple[int, int, int]:
        """The queue's level and time limits, for a request with no priority."""
        return self.config.queue.terms(0)

    def locating_faults(self) -> AbstractContextManager[None]:
        return locating(self._places_of, self._unwritten_place)

    def suffix_of(self, path: Path) -> str:
        """Returns the suffix that says what kind its file is. Plans in particular go by many."""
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


class Overlay(NamedTuple):
    """An entry under `models:` in the server config."""

    config: ModelConfig
    base: Path
    origin: str


def read(
    name: str,
    place: Place | None,
    overlay: Overlay | None,
    server_config_path: Path | None,
    triton: "TritonConfig | None",
) -> list[ModelSource]:
    """Reads one model's configs, and returns the versions that they select, in numeric order."""
    location, folder = place.location if place else None, place.folder if place else None
    config, origin, own_path = _NO_CONFIG, str(location), None
    if folder:
        location, own_path = None, config_path(folder)
        if own := read_config(own_path):
            config, origin = _with_paths_found(own, folder, str(own_path)), str(own_path)
        if config.source:
            location = _source_key(config.source, folder, origin)
    if overlay:
        config = config.under(_with_paths_found(overlay.config, overlay.base, overlay.origin))
        origin = f"{overlay.origin}, over {origin}" if place else overlay.origin
    yaml_config = config
    if triton:
        config = _under_yaml(triton, config, name, folder)
        origin = (
            f"{origin}, over {triton.origin}" if yaml_config.model_fields_set else triton.origin
        )

    if folder and (backend := backend_of(folder, config)):
        config = config.model_copy(update={"backend": backend})
    if triton and config.backend:  # its parameters are for its own code
        ignored = [each for each in triton.ignored if not each.startswith("parameters.")]
        triton = replace(triton, ignored=ignored)

    versions = find_versions(folder, config) if folder else {}
    if overlay and overlay.config.source:  # then an empty folder lacks nothing
        versions = {number: path for number, path in versions.items() if model_files(path)}
    if triton is None and len(versions) > 1:  # 0 is a version only to Triton, or where it is alone
        versions.pop("0", None)
    # The config that a server gives of such a model names a file, which only its export has.
    is_named = not config.is_engine or (
        folder and config.filename and os.path.lexists(folder / config.filename)
    )
    if (
        folder
        and not (location or is_named or model_files(folder))
        and is_pretrained_folder(folder)
    ):
        location = folder
    if location or not versions:
        versions = {"1": folder} if folder else {"1": Path()}
    if overlay and overlay.config.source:
        location = _source_key(overlay.config.source, overlay.base, overlay.origin)
    if triton and "versions" not in yaml_config.model_fields_set:
        triton, config = _without_absent_versions(triton, config, list(versions))
    sources = [
        ModelSource(
            name,
            version,
            location or _file_of(version, versions[version], config, prefers_plan=bool(triton)),
            config,
            origin,
            own_path,
            overlay,
            server_config_path,
            triton,
            yaml_config,
            tuple(versions),
        )
        for version in _select(list(versions), config, origin)
    ]
    with sources[0].locating_faults():
        if faults := list(kind_faults(config, yaml_config, has_folder=folder is not None)):
            is_lacking = any(text.startswith("isn't supported") for _, text in faults)
            raise (UnsupportedModelError if is_lacking else ConfigError).at(*faults)
    for source in sources:
        if isinstance(path := source.location, Path):
            require_plain(path, is_read_whole=source.suffix_of(path) == ".onnx")
    return sources


def _file_of(version: str, folder: Path, config: ModelConfig, *, prefers_plan: bool) -> Path:
    try:
        return model_file(folder, config, prefers_plan=prefers_plan)
    except ConfigError as error:
        raise (error.within(f"version {version}") if folder.name == version else error) from None


def _under_yaml(
    triton: "TritonConfig", config: ModelConfig, name: str, folder: Path | None
) -> ModelConfig:
    if (given := triton.message.name) and given not in (name, folder and folder.resolve().name):
        raise ConfigError(
            f"{triton.origin}: name is {given!r}, expected {name!r}, as it is served. Leave it out"
        )
    own = triton.model
    if folder is None and (own.data_paths or own.filename or triton.checksums):
        raise ConfigError(f"{triton.origin}: it names files, and the model has no folder")
    if config.model_fields_set & {"device", "replicas", "gpus"}:
        own = own.model_copy(update={"device": None, "gpus": None})
    if folder:
        own = own.with_paths(lambda given: _plain(folder / given, triton.origin))
    return own.merged_under(config)


def _without_absent_versions(
    triton: "TritonConfig", config: ModelConfig, versions: list[str]
) -> tuple["TritonConfig", ModelConfig]:
    """Drops the listed versions that aren't there, as Triton does, unless none is."""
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


def _with_paths_found(config: ModelConfig, base: Path, origin: str) -> ModelConfig:
    """Resolves a config's paths.

    A missing one is left to its reader: on the CPU no plugin matters.
    """
    return config.with_paths(lambda x: _plain(existing(str(x), base) or base / x, origin))


def _plain(path: Path, origin: str) -> Path:
    try:
        return require_plain(path, is_read_whole=not path.name.endswith(_ARCHIVES))
    except ConfigError as error:
        raise error.within(origin) from None


def _source_key(source: str, base: Path, origin: str) -> Path | HubFile:
    try:
        return locate(source, base)
    except ConfigError as error:
        raise error.within(f"{origin}: source") from None


def checksum_paths(source: ModelSource) -> list[Path]:
    """Returns the files that its config gives checksums for."""
    return [path for _, path, _ in _listed(source)]


def verify_checksums(source: ModelSource) -> None:
    """Does the work of Triton's `checksum` agent: raises ConfigError if a file's MD5 is wrong."""
    for name, path, expected in _listed(source):
        with open_file(path) as file:
            digest = hashlib.md5(usedforsecurity=False)
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest() != expected:
            raise ConfigError(
                f"Mismatched MD5 hash for file {name}, expect: {expected[:120]}, got: "
                f"{digest.hexdigest()}. Copy the file again, or correct model_repository_agents"
            )


def _listed(source: ModelSource) -> list[tuple[str, Path, str]]:
    if not (source.triton and source.own_config_path):
        return []
    folder = source.own_config_path.parent
    return [(name, folder / name, digest) for name, digest in source.triton.checksums]
