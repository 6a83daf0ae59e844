"""A model's folder: its configs, its versions and its model files. No model file is opened."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.config.files import read_settings
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError, UnsupportedModelError

if TYPE_CHECKING:
    from trtserve.config.triton.translation import TritonConfig

MODEL_SUFFIXES = (".onnx", ".plan", ".engine")
CONFIG_NAMES = ("config.yaml", "config.yml")
TRITON_CONFIG_NAME = "config.pbtxt"
PLATFORM_SUFFIXES = {"tensorrt_plan": ".plan", "onnxruntime_onnx": ".onnx"}
# By these, Triton tells its other backends when a config names none.
_FOREIGN_NAMES = ("model.pt", "model.py", "model.graphdef", "model.savedmodel", "model.xml")


def holds_model(folder: Path) -> bool:
    return any(map(model_files, (folder, *version_folders(folder))))


def is_model_folder(folder: Path) -> bool:
    """As against a repository, or a flat folder of model files."""
    return (
        any((folder / name).is_file() for name in (*CONFIG_NAMES, TRITON_CONFIG_NAME))
        or any(
            path.stem == "model"
            for version in version_folders(folder)
            for path in model_files(version)
        )
        or [path.stem for path in model_files(folder)] == ["model"]
    )


def config_path(folder: Path) -> Path:
    """Where its YAML is, or would be."""
    paths = [folder / each for each in CONFIG_NAMES if (folder / each).is_file()]
    if len(paths) > 1:
        raise ConfigError(f"{folder}: has both {' and '.join(CONFIG_NAMES)}. Keep one")
    return paths[0] if paths else folder / CONFIG_NAMES[0]


def read_config(path: Path) -> ModelConfig | None:
    return read_settings(path, ModelConfig) if path.is_file() else None


def read_triton_config(
    folder: Path, variant: str | None, *, completes: bool
) -> "TritonConfig | None":
    """With `completes`, a missing file counts as an empty one, as it does for Triton."""
    paths = [folder / "configs" / f"{variant}.pbtxt"] * bool(variant) + [
        folder / TRITON_CONFIG_NAME
    ]
    path = next(filter(Path.exists, paths), None)
    if not (path or completes):
        return None
    from trtserve.config.triton.message import new_message, read_message
    from trtserve.config.triton.translation import translate

    return translate(read_message(path) if path else new_message(), str(path or folder))


def model_file(folder: Path, config: ModelConfig, *, prefers_plan: bool) -> Path:
    if config.filename:
        if not _exists(path := folder / config.filename):
            found = ", ".join(each.name for each in entries(folder)) or "nothing"
            raise ConfigError(f"{path}: doesn't exist, and its config names it. There is {found}")
        return _inside(path)
    files = model_files(folder)
    files = [path for path in files if path.stem == "model"] or files
    if platform := config.platform or ("tensorrt_plan" if prefers_plan else None):
        suffixes = [PLATFORM_SUFFIXES[platform], *[".engine"] * (platform == "tensorrt_plan")]
        files = next(filter(None, ([x for x in files if x.suffix == y] for y in suffixes)), files)
    if not files and (foreign := _foreign_files(folder)):
        raise UnsupportedModelError(
            f"{foreign[-1]}: its backend isn't supported: only TensorRT and ONNX models are"
        )
    if len(files) != 1:
        found = ", ".join(path.name for path in files) or "none"
        raise ConfigError(
            f"{folder}: expected one model file, found {found}. Put the model in 1/model.onnx, "
            "or name it with `source:` in config.yaml"
        )
    return files[0]


def model_files(folder: Path) -> list[Path]:
    """Those directly in it."""
    return [_inside(path) for path in entries(folder) if path.suffix.lower() in MODEL_SUFFIXES]


def version_folders(folder: Path) -> list[Path]:
    """In numeric order. As in Triton, 0 is a version, and 01 isn't."""
    versions = [path for path in entries(folder) if re.fullmatch(r"0|[1-9][0-9]*", path.name)]
    return sorted(filter(Path.is_dir, versions), key=lambda path: int(path.name))


def filled_versions(folder: Path, config: ModelConfig) -> dict[str, Path]:
    """If none has the file that the config names, all, so that this is what gets reported."""
    versions = version_folders(folder)
    if name := config.filename:
        filled = [each for each in versions if _exists(each / name)] or versions
    else:
        filled = list(filter(model_files, versions))
    return {each.name: each for each in filled}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"{folder}: can't be read: {error.strerror}") from None


def _foreign_files(folder: Path) -> list[Path]:
    paths = (version / name for version in version_folders(folder) for name in _FOREIGN_NAMES)
    return list(filter(_exists, paths))


def _inside(path: Path) -> Path:
    """Triton lets `model.onnx` be a folder holding one."""
    return path / "model.onnx" if path.is_dir() else path


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # too long a name
        return False
