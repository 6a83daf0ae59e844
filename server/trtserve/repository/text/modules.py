"""Reads the modules of a sentence-transformers model: the steps from its tokens to its vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from trtserve.errors import ConfigError
from trtserve.protocol.json_data import show
from trtserve.repository.discovery.model_files import (
    JsonObject,
    Location,
    find,
    find_nearest,
    folder_of,
    inside,
    read_json,
)
from trtserve.spec.embedding import PoolingMode

MODULES_NAME = "modules.json"
MODULE_CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
# Where they are saved. Some exports keep these folders and leave modules.json out.
USUAL_POOLING = "1_Pooling/config.json"
USUAL_DENSE = "2_Dense/config.json"

_MAX_MODULES = 32
# In the order in which the older format joins them, each with its key there.
_MODES: dict[str, tuple[PoolingMode, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_length", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_WIDTH_KEYS = ("embedding_dimension", "word_embedding_dimension")
_POOLING_KEYS = {"pooling_mode", "include_prompt", *_WIDTH_KEYS, *(x[1] for x in _MODES.values())}


@dataclass(frozen=True)
class Module:
    """An entry of modules.json."""

    kind: str  # the class's name if it is sentence-transformers' own, and else its whole path
    folder: Location
    origin: str

    def config(self) -> JsonObject:
        """Reads its config.json, which must be there."""
        if not find(file := inside(self.folder, MODULE_CONFIG_NAME)):
            raise self.fault(f"needs {file}, and there is no such file")
        return JsonObject.read(file)

    def fault(self, text: str) -> ConfigError:
        return ConfigError(f"{self.origin}: the module {show(self.kind)} {text}")


@dataclass(frozen=True)
class Modules:
    root: Location  # the folder of modules.json
    transformer: Module
    later: tuple[Module, ...]
    is_listed: bool  # False: only a Pooling folder was found, so the rest is unknown


@dataclass(frozen=True)
class PoolingConfig:
    modes: tuple[PoolingMode, ...]  # whose vectors are joined end to end
    includes_prompt: bool
    token_width: int | None
    origin: str


def find_modules(folders: Sequence[Location]) -> Modules | None:
    """Finds a model's sentence-transformers modules, or returns None if it has none."""
    if file := find_nearest(folders, MODULES_NAME):
        first, *later = read_module_list(file)
        if first.kind != "Transformer":
            raise first.fault(
                "isn't supported as the first: only sentence-transformers' own Transformer is, and "
                "a repository's code is never run"
            )
        return Modules(folder_of(file), first, tuple(later), is_listed=True)
    if file := find_nearest(folders, USUAL_DENSE):
        raise ConfigError(
            f"{file}: there is no {MODULES_NAME} to say where this Dense module comes. Add the "
            "model's own"
        )
    if file := find_nearest(folders, USUAL_POOLING):
        root, pooling = folder_of(folder_of(file)), Module("Pooling", folder_of(file), str(file))
        return Modules(root, Module("Transformer", root, str(file)), (pooling,), is_listed=False)
    return None


def read_module_list(file: Location) -> list[Module]:
    entries = read_json(file)
    if not (isinstance(entries, list) and 0 < len(entries) <= _MAX_MODULES):
        raise ConfigError(
            f"{file}: got {show(entries)}, expected a list of 1 to {_MAX_MODULES} modules"
        )
    return [_module(JsonObject.of(str(file), each), folder_of(file)) for each in entries]


def read_pooling(module: Module) -> PoolingConfig:
    """Reads either format: one `pooling_mode`, or a boolean for each mode."""
    config = module.config()
    for key in config.given_keys():
        if key not in _POOLING_KEYS and config.raw(key) is not False:
            raise config.fault(key, "this setting of Pooling isn't supported")
    if (given := config.raw("pooling_mode")) is None:
        modes = [mode for mode, key in _MODES.values() if config.get(key, bool)] or ["mean"]
    else:
        names = given if isinstance(given, list) and 0 < len(given) <= len(_MODES) else [given]
        if not all(isinstance(name, str) and name in _MODES for name in names):
            raise config.unexpected("pooling_mode", f"one or more of {', '.join(_MODES)}")
        modes = [_MODES[name][0] for name in names]
    width = next(filter(None, map(config.count, _WIDTH_KEYS)), None)
    includes_prompt = config.get("include_prompt", bool) is not False
    return PoolingConfig(
        tuple(modes), includes_prompt, width.value if width else None, config.origin
    )


def _module(entry: JsonObject, root: Location) -> Module:
    kind, path = entry.require("type", str), entry.require("path", str)
    parts = PurePosixPath(path).parts
    if path.startswith("/") or ".." in parts or not path.isprintable():
        raise entry.unexpected("path", "a folder inside the model's own")
    # Its classes have moved between packages from one release to another.
    if kind.startswith("sentence_transformers."):
        kind = kind.rpartition(".")[2]
    return Module(kind, inside(root, path), entry.origin)
