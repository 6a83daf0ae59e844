"""Lists a pretrained model's files, and picks those that it is served from."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trtserve.backends.hashed_files import stamps
from trtserve.errors import UnsupportedModelError
from trtserve.repository.discovery.folders import entries
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.discovery.hub_cache import Snapshot
from trtserve.repository.discovery.model_files import EXPORT_FOLDER, JsonObject, Location, inside

CONFIG_NAME = "config.json"
TOKENIZER_NAME = "tokenizer.json"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"

# Each is a few kilobytes, and they are fetched together, before the server listens.
_SETTINGS = (
    *(CONFIG_NAME, f"[0-9]_*/{CONFIG_NAME}", "modules.json", "config_sentence_transformers.json"),
    *("sentence_*_config.json", "tokenizer_config.json", "*processor_config.json"),
)
_SETTINGS_TIME_LIMIT_S = 60
_COPYING_NS = 600 * 10**9
_SHARD = re.compile(r"model[\w.]*-\d+-of-\d+\.safetensors")
_PICKLED = re.compile(r".*\.(bin|pt|pth|ckpt|pkl|h5|msgpack)")
# How exporters mark a lower precision, or a graph that is optimised for ONNX Runtime alone.
_VARIANT = re.compile(r"(?i:b?fp?16|half|int[48]|quant|bnb|optimi[sz]ed|[_.-]q\d)|[_.-]O[1-4]")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARY = re.compile(r"vocab\.(txt|json)|merges\.txt|bpe\.codes|[\w.-]+\.(model|spm)")


@dataclass(frozen=True)
class Layout:
    root: Location
    paths: frozenset[str]
    snapshot: Snapshot | None = None  # of a hub repository

    @classmethod
    def of(cls, root: Location) -> Self:
        """Lists a folder, or a hub repository, whose settings are then in the hub's cache."""
        if isinstance(root, HubFile):
            snapshot = root.fetch_matching(_SETTINGS, _SETTINGS_TIME_LIMIT_S)
            return cls(root, snapshot.paths or frozenset(), snapshot)
        top = entries(root)
        below = (x for each in filter(_is_part_of_model, top) for x in entries(each))
        return cls(root, frozenset(x.relative_to(root).as_posix() for x in (*top, *below)))

    def at(self, *parts: str) -> Location:
        return inside(self.root, posixpath.join(*parts))

    def read(self, *parts: str) -> JsonObject:
        """Reads a JSON file, which has no members if it isn't there."""
        has_it = posixpath.normpath(posixpath.join(*parts)) in self.paths
        return JsonObject.read(self.at(*parts) if has_it else None)

    def names_in(self, *parts: str) -> list[str]:
        folder, places = posixpath.normpath(posixpath.join(*parts)), map(Path, self.paths)
        return sorted(each.name for each in places if each.parent.as_posix() == folder)

    def graphs(self, folder: str) -> list[str]:
        """Lists its ONNX files, in the order of the folders where exporters put them."""
        places = dict.fromkeys(map(posixpath.normpath, (f"{folder}/{EXPORT_FOLDER}", folder)))
        places |= dict.fromkeys((EXPORT_FOLDER, "."))
        paths = (posixpath.normpath(f"{x}/{name}") for x in places for name in self.names_in(x))
        return [each for each in paths if each.endswith(".onnx")]

    def full_precision_graph(self, folder: str) -> str | None:
        """Returns the usual ONNX file, or else the only plain one if there are no weights."""
        graphs = self.graphs(folder)
        if usual := [each for each in graphs if posixpath.basename(each) == "model.onnx"]:
            return None if self._is_outdated(usual[0], folder) else usual[0]
        plain = [each for each in graphs if not _VARIANT.search(posixpath.basename(each))]
        return plain[0] if len(plain) == 1 and not self.weights(folder) else None

    def weights(self, folder: str) -> list[str]:
        """Lists the safetensors files in a folder, with their index."""
        names = self.names_in(folder)
        if "model.safetensors" in names:
            return ["model.safetensors"]
        shards = list(filter(_SHARD.fullmatch, names))
        return [WEIGHTS_INDEX_NAME, *shards] if shards and WEIGHTS_INDEX_NAME in names else []

    def tokenizer_files(self, folder: str) -> list[str]:
        """Lists what transformers makes its tokenizer of. It is empty if there is none."""
        names = self.names_in(folder)
        own = [TOKENIZER_NAME] if TOKENIZER_NAME in names else filter(_VOCABULARY.fullmatch, names)
        return [*own, *(x for x in _TOKENIZER_SETTINGS if x in names)] if (own := [*own]) else []

    def has_tokenizer_json(self, *folders: str) -> bool:
        return any(TOKENIZER_NAME in self.names_in(each) for each in folders)

    def _is_outdated(self, graph: str, folder: str) -> bool:
        """Says whether weights have been saved over a copy of a repository, long after it came."""
        if isinstance(self.root, HubFile) or not (weights := self.weights(folder)):
            return False
        paths = self.root / graph, self.root / folder / weights[-1]
        own, theirs = (each.modified_ns if each else 0 for each in stamps(paths).values())
        return theirs - own > _COPYING_NS

    def lack_of_weights(self, folder: str) -> UnsupportedModelError:
        """Says why it can't be served, when it has neither safetensors nor a usable ONNX file."""
        if graphs := self.graphs(folder):
            return UnsupportedModelError(
                f"{self.root}: has no safetensors, and none of its ONNX files is plainly the one "
                f"in full precision: {', '.join(graphs[:10])}. Name one as the `source`, with a "
                "`text` or `images` section"
            )
        if pickled := list(filter(_PICKLED.fullmatch, self.names_in(folder))):
            return UnsupportedModelError(
                f"{self.root}: has its weights only in {pickled[0]}, a kind of file that can run "
                "code when it is read. Only safetensors and ONNX files are read. Name a revision "
                "or a copy that has one"
            )
        return UnsupportedModelError(
            f"{self.root}: has no weights. Expected model.safetensors, or onnx/model.onnx"
        )


def _is_part_of_model(path: Path) -> bool:
    """Tells the folders of modules and of exports from checkpoints, logs and the like."""
    return bool(re.fullmatch(rf"{EXPORT_FOLDER}|\d+_.*", path.name)) and path.is_dir()
