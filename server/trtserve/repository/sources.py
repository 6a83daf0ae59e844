"""Finds the models that a SOURCE names, with their configs. No model file is opened."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtserve.config.fields import suggest
from trtserve.config.files import read_settings
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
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


def find_all(
    sources: Sequence[str], config: ServerConfig, config_path: Path | None
) -> list[ModelSource]:
    """The command line's sources, the server config's, and its `models:` laid over them."""
    base = config_path.parent if config_path else Path()
    found = [model for source in sources for model in find(source, Path())]
    found += [model for source in config.sources for model in find(source, base)]
    models: dict[str, ModelSource] = {}
    for model in found:
        if (other := models.setdefault(model.name, model)) is not model:
            raise ConfigError(
                f"{other.location} and {model.location} would both be served as '{model.name}'. "
                "Give one as NAME=SOURCE"
            )
    for name, overlay in config.models.items():
        models[name] = _overlaid(name, models, overlay, base, f"{config_path}: models.{name}")
    for name in models:
        if not name.isprintable() or "/" in name or name.strip() in ("", ".", "..", UNKNOWN_MODEL):
            raise ConfigError(f"{name!r} can't be a model's name in a URL. Use NAME=SOURCE")
    return list(models.values())


def first_for_cpu(sources: Sequence[ModelSource]) -> str | None:
    """The name of a model whose config asks for the CPU."""
    return next((each.name for each in sources if each.config.device == "cpu"), None)


def find(source: str, base: Path) -> list[ModelSource]:
    name, equals, rest = source.partition("=")
    if not equals or "/" in name or _existing(source, base):
        return _find_unnamed(source, base)
    models = _find_unnamed(rest, base)
    if len(models) != 1:
        raise ConfigError(f"{source}: a name fits one model, and {rest} holds {len(models)}")
    return [replace(models[0], name=name)]


def holds_model(folder: Path) -> bool:
    return any(map(_files, (folder, *_versions(folder))))


def _is_model_folder(folder: Path) -> bool:
    """As against a repository, or a flat folder of model files."""
    return (
        any((folder / name).is_file() for name in (*CONFIG_NAMES, "config.pbtxt"))
        or any(path.stem == "model" for version in _versions(folder) for path in _files(version))
        or [path.stem for path in _files(folder)] == ["model"]
    )


def _find_unnamed(source: str, base: Path) -> list[ModelSource]:
    location = _locate(source, base)
    if isinstance(location, HubFile):
        return [ModelSource(location.repo, "1", location, ModelConfig(), source)]
    if not location.is_dir():
        return [_from_file(location)]
    if _is_model_folder(location):
        return [_from_folder(location)]
    models = list(_from_repository(location))
    if not models:
        logger.warning("%s holds no models", location)
    return models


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


def _from_file(path: Path) -> ModelSource:
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ConfigError(
            f"{path}: is not a model file ({', '.join(MODEL_SUFFIXES)}). "
            "A server config goes after --config"
        )
    return ModelSource(path.stem, "1", path, ModelConfig(), str(path))


def _from_repository(root: Path) -> Iterator[ModelSource]:
    yield from map(_from_file, _files(root))
    for folder in filter(Path.is_dir, _entries(root)):
        if _is_model_folder(folder) or holds_model(folder):
            yield _from_folder(folder)
        else:
            logger.warning("%s is skipped: it holds no model file and no config.yaml", folder)


def _from_folder(folder: Path) -> ModelSource:
    name = folder.resolve().name if folder.name in ("", "..") else folder.name
    paths = [folder / each for each in CONFIG_NAMES if (folder / each).is_file()]
    if len(paths) > 1:
        raise ConfigError(f"{folder}: has both {' and '.join(CONFIG_NAMES)}. Keep one")
    if (folder / "config.pbtxt").exists():
        logger.warning("%s is not read: only config.yaml is", folder / "config.pbtxt")
    config = read_settings(paths[0], ModelConfig) if paths else ModelConfig()
    origin = str(paths[0] if paths else folder)
    config = _with_plugins_found(config, folder, origin)
    if config.source:
        return ModelSource(name, "1", _source_key(config.source, folder, origin), config, origin)
    # As in Triton, only the highest version is served.
    versions = [version for version in _versions(folder) if _files(version)]
    if versions:
        return ModelSource(name, versions[-1].name, _model_file(versions[-1]), config, origin)
    return ModelSource(name, "1", _model_file(folder), config, origin)


def _overlaid(
    name: str, models: dict[str, ModelSource], overlay: ModelConfig, base: Path, origin: str
) -> ModelSource:
    overlay = _with_plugins_found(overlay, base, origin)
    location = _source_key(overlay.source, base, origin) if overlay.source else None
    if model := models.get(name):
        return replace(
            model,
            location=location or model.location,
            config=model.config.under(overlay),
            config_origin=f"{origin}, over {model.config_origin}",
        )
    if location is None:
        raise ConfigError(
            f"{origin}: has no `source`, and no source holds a model of that name. "
            f"{suggest(name, list(models))}"
        )
    return ModelSource(name, "1", location, overlay, origin)


def _with_plugins_found(config: ModelConfig, base: Path, origin: str) -> ModelConfig:
    if not config.plugins:
        return config
    paths = []
    for given in config.plugins:
        if (path := _existing(str(given), base)) is None or not path.is_file():
            raise ConfigError(
                f"{origin}: plugins: '{given}' is not a file. Paths are relative to the config"
            )
        paths.append(path)
    return config.model_copy(update={"plugins": tuple(paths)})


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
