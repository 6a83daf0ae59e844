"""Finds and reads the files that come with a model, on this machine or in its hub repository."""

import json
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from trtserve.config.document import refuse_lfs_pointer
from trtserve.errors import ConfigError, TrtserveError
from trtserve.protocol.json_data import show
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.sources import ModelSource
from trtserve.units import format_size

T = TypeVar("T")

# A file or a folder. The root of a hub repository has the path ".".
Location = Path | HubFile

EXPORT_FOLDER = "onnx"  # where exporters put the graph, below the model's other files

_MAX_EXPORT_DEPTH = 2  # as in onnx/int8/
_MAX_LINKS = 8
_SAVED_SETTINGS = ("modules.json", "preprocessor_config.json")
_SAVED_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_MAX_JSON_BYTES = 16 << 20
_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "an object",
}


class Fact(NamedTuple, Generic[T]):
    """A value, with the file or the config key that gave it."""

    value: T
    origin: str


def model_folders(source: ModelSource) -> list[Location]:
    """Lists the folders that may hold a model's own files, the nearest first.

    They run from the model's file up to its config's folder, or else to just above a version, and
    on to the saved model that it was exported into. Then come those that links lead to. A hub
    file has its config's folder, and then all up to its repository's root. In a pretrained model
    the root comes first, since its library reads that.
    """
    model = source.location
    own = [source.own_config_path.absolute().parent] if source.own_config_path else []
    if pretrained := source.pretrained:
        folders = [*own, pretrained.root, inside(pretrained.root, pretrained.folder)]
        folders += [] if source.is_exported else [folder_of(model)]
        return list(dict.fromkeys([*folders, *filter(None, [pretrained.original])]))
    if isinstance(model, HubFile):
        return [*own, *(model.at(str(each)) for each in Path(model.path).parents)]
    parents = list(model.absolute().parents)
    if own and own[0] in parents[1:]:
        parents, above = parents[: parents.index(own[0]) + 1], list(own[0].parents)
    else:
        parents, above = parents[:1], parents[1:]
        if above and parents[0].name == model.name:  # Triton's model.onnx/model.onnx
            parents.append(above.pop(0))
        if above and parents[-1].name.isdecimal():
            parents.append(above.pop(0))
    folders = [*parents, *_up_to_saved_model(parents, above), *own]
    for folder in _linked_folders(model):
        folders += [folder, *_up_to_saved_model([folder], list(folder.parents))]
    return list(dict.fromkeys(folders))


def _linked_folders(file: Path) -> Iterator[Path]:
    """Yields the folder at each step of a link, since the hub's cache has nothing at the last."""
    with suppress(OSError, ValueError):  # it isn't a link, or its load will say what is wrong
        for step in range(_MAX_LINKS):
            folder = Path(os.path.realpath(file.parent))
            if step or folder != file.absolute().parent:
                yield folder
            file = folder / file.readlink()


def _up_to_saved_model(below: Sequence[Path], above: Sequence[Path]) -> Sequence[Path]:
    """Returns the folders up to the one that a library saved the model in, if it lies in one.

    Settings alone don't make that folder: in a repository's root they belong to another model.
    """

    def has_any(folder: Path, names: Iterable[str]) -> bool:
        return any(os.path.lexists(folder / name) for name in names)

    if any(has_any(folder, _SAVED_WEIGHTS) for folder in below):
        return []
    for index, folder in enumerate(above[:_MAX_EXPORT_DEPTH]):
        is_export = any(EXPORT_FOLDER in x.name.lower() for x in (below[-1], *above[:index]))
        if has_any(folder, _SAVED_SETTINGS) and (is_export or has_any(folder, _SAVED_WEIGHTS)):
            return above[: index + 1]
    return above[:1] if below[-1].name == EXPORT_FOLDER else []


@contextmanager
def needing_the_hub(key: str) -> Iterator[None]:
    """Adds a remedy to a failure to ask the hub for an optional file: to set `key` to false."""
    try:
        yield
    except ConfigError:
        raise
    except TrtserveError as error:
        raise type(error)(
            f"{error}\nIf the repository has that file, it decides the model's answers, and the "
            "hub's cache doesn't say. Load the model once with the hub in reach, or set "
            f"`{key}: false` and give its settings in the config"
        ) from None


def inside(folder: Location, path: str) -> Location:
    if isinstance(folder, HubFile):
        return folder.at(posixpath.join(folder.path, path))
    return folder / path


def folder_of(file: Location) -> Location:
    return file.beside(".") if isinstance(file, HubFile) else file.parent


def local_paths(folders: Iterable[Location], names: Iterable[str]) -> list[Path]:
    """Lists where `find_nearest` would look on this machine, so that a change can be noticed."""
    local = [each for each in folders if isinstance(each, Path)]
    return [folder / name for name in names for folder in local]


def find_nearest(folders: Iterable[Location], name: str) -> Location | None:
    """Returns the first file of that name. It raises if a folder can't be looked into."""
    return next(filter(find, (inside(folder, name) for folder in folders)), None)


def find(file: Location) -> Path | None:
    """Returns its path on this machine, or None if there is known to be no such file."""
    if isinstance(file, HubFile):
        return file.find()
    try:
        file.lstat()  # a link to nothing is a file that can't be read
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise _unreadable(file, error) from None
    return file


def path_if_here(file: Location) -> Path | None:
    """Returns where it lies on this machine, or would once it is downloaded, if that is known."""
    if isinstance(file, HubFile):
        return file.snapshot.folder / file.path if file.snapshot else None
    return file


def read_file(file: Location, max_bytes: int) -> bytes:
    path = file.fetch() if isinstance(file, HubFile) else file
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ConfigError(f"{file}: is not a regular file")
        if status.st_size > max_bytes:
            raise ConfigError(
                f"{file}: has {format_size(status.st_size)}, expected at most "
                f"{format_size(max_bytes)}"
            )
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise _unreadable(file, error) from None
    refuse_lfs_pointer(content, file)
    return content


def read_json(file: Location) -> object:
    try:
        return json.loads(read_file(file, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: is not valid JSON: {error}") from None


@dataclass(frozen=True)
class JsonObject:
    """An object in a JSON file, whose values are checked as they are asked for."""

    origin: str = ""  # the file
    members: Mapping[str, Any] | None = None  # None: there is no such file or object
    key_prefix: str = ""  # the keys that lead to it

    @classmethod
    def read(cls, file: Location | None) -> Self:
        return cls.of(str(file), read_json(file)) if file else cls()

    @classmethod
    def of(cls, origin: str, value: object) -> Self:
        if not isinstance(value, dict):
            raise ConfigError(f"{origin}: got {show(value)}, expected an object")
        return cls(origin, value)

    def given_keys(self) -> list[str]:
        return [key for key, value in (self.members or {}).items() if value is not None]

    def raw(self, key: str) -> Any:
        return (self.members or {}).get(key)

    def get(self, key: str, kind: type[T]) -> T | None:
        """Returns a key's value, or None if it is left out or null.

        Raises for another kind of value.
        """
        if (value := self.raw(key)) is not None and type(value) is not kind:
            raise self.unexpected(key, _KINDS[kind])
        return value

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.unexpected(key, _KINDS[kind])
        return value

    def fact(self, key: str, kind: type[T]) -> Fact[T] | None:
        return None if (value := self.get(key, kind)) is None else Fact(value, self.origin)

    def count(self, key: str) -> Fact[int] | None:
        if (fact := self.fact(key, int)) and fact.value < 1:
            raise self.unexpected(key, "at least 1")
        return fact

    def section(self, key: str) -> Self:
        return replace(self, members=self.get(key, dict), key_prefix=f"{self.key_prefix}{key}.")

    def fault(self, key: str, text: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {self.key_prefix}{ascii(key)[1:-1][:80]}: {text}")

    def unexpected(self, key: str, expected: str) -> ConfigError:
        got = "nothing" if self.raw(key) is None else show(self.raw(key))
        return self.fault(key, f"got {got}, expected {expected}")


def _unreadable(file: Location, error: Exception) -> ConfigError:
    cause = error.strerror if isinstance(error, OSError) else error
    return ConfigError(f"{file}: can't be read: {cause}")
