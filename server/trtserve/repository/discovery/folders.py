"""Reads a model's folder: its configs, its versions and its files. No model file is opened."""

# pathlib's tests raise for a name that is too long or forbidden, where os.path's say no.
# ruff: noqa: PTH110, PTH112

import os
import re
import stat
from collections.abc import Callable
from errno import ENAMETOOLONG
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtserve.config.document import MAX_CONFIG_BYTES, read_bytes, too_large, unreadable
from trtserve.config.files import parse_settings
from trtserve.config.model import SUPPORTED, ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

MODEL_SUFFIXES = (".onnx", ".plan", ".engine")
CONFIG_NAMES = ("config.yaml", "config.yml")
TRITON_CONFIG_NAME = "config.pbtxt"
PLATFORM_SUFFIXES = {"tensorrt_plan": ".plan", "onnxruntime_onnx": ".onnx"}
# By these, and in this order, Triton tells its other backends when a config names none.
_FOREIGN_NAMES = ("model.graphdef", "model.savedmodel", "model.xml")
CODE_NAMES = {"pytorch": "model.pt", "python": "model.py"}
_PRETRAINED_WEIGHTS = re.compile(r"onnx|.*\.(onnx|safetensors)|pytorch_model.*\.bin")
_MAX_FILE_BYTES = 2 << 30  # protobuf's limit, and so that of an ONNX file
_MAX_SCRIPT_BYTES = 64 << 20
_REMEMBERED_CONFIGS = 32
_LEAST_REMEMBERED_BYTES = 400


def holds_model(folder: Path) -> bool:
    versions = version_folders(folder)
    return any(map(model_files, (folder, *versions))) or _holds_code(folder)


def holds_version(folder: Path) -> bool:
    """Says whether one of its version folders has an engine, or code that a config is there for."""
    return any(map(model_files, version_folders(folder))) or (
        has_config(folder) and _holds_code(folder)
    )


def backend_of(folder: Path, config: ModelConfig) -> str | None:
    """Returns the backend that its files call for, if its config names none and it is no engine."""
    # A download must not run a script just because one lies in it.
    if config.platform or config.source or not config.is_engine or is_pretrained_folder(folder):
        return None
    if config.filename:
        suffix = Path(config.filename).suffix
        return next((key for key, name in CODE_NAMES.items() if name.endswith(suffix or "/")), None)
    versions = version_folders(folder)
    if any(map(model_files, (folder, *versions))) or has_partial_model(folder):
        return None
    return (
        None if _foreign_files(folder) else next(filter(None, map(_code_backend, versions)), None)
    )


def has_partial_model(folder: Path) -> bool:
    """Says whether one of its versions has such a file as `model.onnx.part`."""
    return any(any(map(_is_partial_model, entries(each))) for each in version_folders(folder))


def has_config(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (*CONFIG_NAMES, TRITON_CONFIG_NAME))


def is_model_folder(folder: Path) -> bool:
    """Tells a model's folder from a repository, and from a flat folder of model files."""
    return (
        has_config(folder)
        or (_holds_code(folder) and not model_files(folder))
        or any(
            path.stem == "model"
            for version in version_folders(folder)
            for path in model_files(version)
        )
        or [path.stem for path in model_files(folder)] == ["model"]
        or (is_pretrained_folder(folder) and not model_files(folder))
    )


def is_pretrained_folder(folder: Path) -> bool:
    """Says whether it is laid out as a hub repository is: a library's settings, beside weights."""
    names = {path.name for path in entries(folder)}
    if TRITON_CONFIG_NAME in names or holds_version(folder):
        return False
    has_weights = any(map(_PRETRAINED_WEIGHTS.fullmatch, names))
    return "modules.json" in names or ("config.json" in names and has_weights)


def config_path(folder: Path) -> Path:
    """Returns where a folder's YAML config is, or would be."""
    paths = [folder / each for each in CONFIG_NAMES if os.path.lexists(folder / each)]
    if len(paths) > 1:
        raise ConfigError(f"{folder}: has both {' and '.join(CONFIG_NAMES)}. Keep one")
    return paths[0] if paths else folder / CONFIG_NAMES[0]


def read_config(path: Path) -> ModelConfig | None:
    """Reads a YAML config.

    Returns None only if nothing has that name, since a broken link must not serve as no config.
    """
    config: ModelConfig | None = _read_parsed(path, _parse_yaml) if os.path.lexists(path) else None
    return config


def read_triton_config(
    folder: Path, variant: str | None, *, completes: bool
) -> "TritonConfig | None":
    """Reads and translates a folder's config.pbtxt, if it has one.

    With `completes`, a missing file counts as an empty one, as it does for Triton.
    """
    path = _triton_config_path(folder, variant)
    if not (path or completes):
        return None
    from trtserve.config.triton.message import new_message, parse_message
    from trtserve.config.triton.translation import translate

    message = _read_parsed(path, parse_message) if path else new_message()
    return translate(message, str(path or folder))


def require_config(folder: Path, variant: str | None) -> None:
    """Raises unless the folder has a config of either kind."""
    if not (_triton_config_path(folder, variant) or os.path.lexists(config_path(folder))):
        raise ConfigError(
            f"{folder}: has no config.pbtxt or config.yaml, and --disable-auto-complete-config is "
            "on. Add one"
        )


def require_plain(path: Path, *, is_read_whole: bool = True) -> Path:
    """Returns the path, unless reading it could hang or fill the host, or it can be no file's.

    One that is missing or forbidden is left for its reader to report, with its key.
    """
    try:
        status = path.stat()
    except ValueError:
        raise unreadable(path, "its name holds a NUL character") from None
    except OSError as error:
        if error.errno == ENAMETOOLONG:
            raise unreadable(path, os.strerror(ENAMETOOLONG)) from None
        return path
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise unreadable(path, "it is not a regular file")
    if is_read_whole and status.st_size > _MAX_FILE_BYTES:
        raise too_large(path, status.st_size, _MAX_FILE_BYTES)
    return path


def model_file(folder: Path, config: ModelConfig, *, prefers_plan: bool) -> Path:
    if config.ensemble:
        return folder
    if name := config.filename or CODE_NAMES.get(config.backend or ""):
        if not os.path.exists(path := folder / name):
            found, why = _listed(entries(folder)) or "no files", "its config names it"
            why = why if config.filename else f"the {config.backend} backend needs it"
            raise ConfigError(f"{path}: doesn't exist, and {why}. The folder holds {found}")
        return _inside(path)
    files = model_files(folder)
    files = [path for path in files if path.stem == "model"] or files
    if platform := config.platform or ("tensorrt_plan" if prefers_plan else None):
        suffixes = [PLATFORM_SUFFIXES[platform], *[".engine"] * (platform == "tensorrt_plan")]
        files = next(filter(None, ([x for x in files if x.suffix == y] for y in suffixes)), files)
    if not files and (foreign := _foreign_files(folder)):
        raise UnsupportedModelError(f"{foreign[-1]}: its backend isn't supported: {SUPPORTED}")
    if len(files) != 1:
        found = _listed(files) or "none"
        if not files and (others := entries(folder)):
            found += f", only {_listed(others)}"
        remedy = "Put the model in 1/model.onnx, or name it with `source:` in config.yaml"
        if not files and any(each.suffix == ".py" for each in entries(folder)):
            remedy += ". A Python model goes in 1/model.py"
        raise ConfigError(f"{folder}: expected one model file, found {found}. {remedy}")
    return files[0]


def model_files(folder: Path) -> list[Path]:
    """Lists the model files that lie directly in a folder."""
    return [_inside(path) for path in entries(folder) if path.suffix.lower() in MODEL_SUFFIXES]


def version_folders(folder: Path) -> list[Path]:
    """Lists the version folders in numeric order. As in Triton, 0 is a version, and 01 isn't."""
    versions = [path for path in entries(folder) if re.fullmatch(r"0|[1-9][0-9]*", path.name)]
    return sorted(filter(os.path.isdir, versions), key=lambda path: int(path.name))


def find_versions(folder: Path, config: ModelConfig) -> dict[str, Path]:
    """Returns the version folders, those that lack their model too, so that loading one fails.

    If the model lies in the folder itself, one named by a number needn't be a version.
    """
    versions = version_folders(folder)
    if config.is_engine and not config.filename and not any(map(model_files, versions)):
        if _foreign_files(folder):
            return {}  # for `model_file` to name the backend
        if model_files(folder):
            versions = [each for each in versions if any(map(_is_partial_model, entries(each)))]
    return {each.name: each for each in versions}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"{folder}: can't be read: {error.strerror}") from None


def _triton_config_path(folder: Path, variant: str | None) -> Path | None:
    names = [f"configs/{variant}.pbtxt", TRITON_CONFIG_NAME] if variant else [TRITON_CONFIG_NAME]
    return next(filter(os.path.lexists, (folder / name for name in names)), None)


def _read_parsed(path: Path, parse: Callable[[Path, bytes], Any]) -> Any:
    """Reads a config. Every poll does, so what could be slow to parse is parsed only once."""
    content = read_bytes(path, MAX_CONFIG_BYTES)
    if len(content) < _LEAST_REMEMBERED_BYTES:
        return parse(path, content)
    if isinstance(parsed := _remembered(parse, path, content), ConfigError):
        raise parsed.again()
    return parsed


@lru_cache(_REMEMBERED_CONFIGS)
def _remembered(parse: Callable[[Path, bytes], Any], path: Path, content: bytes) -> Any:
    try:
        return parse(path, content)
    except ConfigError as error:
        return error.again()


def _parse_yaml(path: Path, content: bytes) -> ModelConfig:
    return parse_settings(path, content, ModelConfig)


def _is_partial_model(path: Path) -> bool:
    return any(suffix.lower() in MODEL_SUFFIXES for suffix in path.suffixes)


def _listed(paths: list[Path]) -> str:
    return ", ".join(each.name for each in paths[:10]) + (", ..." if paths[10:] else "")


def _code_backend(version: Path) -> str | None:
    return next((key for key, name in CODE_NAMES.items() if os.path.exists(version / name)), None)


def _holds_code(folder: Path) -> bool:
    """Tells a model from a training run, whose numbered checkpoints have files of the same names.

    Only a Python model can do without a config.
    """
    versions = version_folders(folder)
    if has_config(folder):
        return any(map(_code_backend, versions))
    scripts = filter(os.path.isfile, (each / CODE_NAMES["python"] for each in versions))
    return any(b"TritonPythonModel" in read_bytes(each, _MAX_SCRIPT_BYTES) for each in scripts)


def _foreign_files(folder: Path) -> list[Path]:
    paths = (version / name for version in version_folders(folder) for name in _FOREIGN_NAMES)
    return list(filter(os.path.exists, paths))


def _inside(path: Path) -> Path:
    """Returns the model's file, since Triton lets `model.onnx` be a folder that holds one."""
    return path / "model.onnx" if os.path.isdir(path) else path
