"""Finds the model that a conversion to ONNX was made from, since only that may say how to pool."""

import re
from functools import lru_cache
from typing import NamedTuple

from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.hub import ROOT, HubFile
from trtserve.repository.discovery.model_files import read_file
from trtserve.repository.pretrained.layout import Layout
from trtserve.repository.text.modules import MODULES_NAME, USUAL_POOLING

_CARD_NAME = "README.md"
_MAX_CARD_BYTES = 4 << 20
_MAX_ENTRY_CHARACTERS = 4096
# Only these entries of its front matter are parsed: the rest may be megabytes of benchmarks.
_ENTRY = re.compile(r"^base_model(?:_relation)?:.*(?:\n[ -].*)*", re.MULTILINE)
_REMEDY = (
    "Or give its `text.pooling`, or `text.output: sentence_embedding` if its graph has that, and "
    "set `text.use_model_files: false`"
)


class Base(NamedTuple):
    root: HubFile
    is_same_model: bool  # False: it has been trained further, or merged with others


def base_of(layout: Layout, folder: str) -> Base | None:
    """Returns the `base_model` in the card of a model that has a graph and little else."""
    says_how = not layout.paths.isdisjoint((MODULES_NAME, USUAL_POOLING))
    if says_how or layout.weights(folder) or _CARD_NAME not in layout.paths:
        return None
    card = read_file(layout.at(_CARD_NAME), _MAX_CARD_BYTES).decode("utf-8-sig", "replace")
    front = "\n".join(card.splitlines()).partition("\n---")[0] if card.startswith("---") else ""
    entries = _parsed("\n".join(_ENTRY.findall(front))[:_MAX_ENTRY_CHARACTERS])
    names = given if isinstance(given := entries.get("base_model"), list) else [given]
    if not (names and isinstance(names[0], str) and re.fullmatch(r"[\w.-]+/[\w.-]+", names[0])):
        return None
    owner, repo = names[0].split("/")
    is_same = len(names) == 1 and entries.get("base_model_relation") in (None, "quantized")
    return Base(HubFile(owner, repo, None, ROOT), is_same)


def original_of(layout: Layout, base: Base, *, is_told_pooling: bool) -> HubFile | None:
    """Returns the base model if it is one of sentence-transformers', whose files then count."""
    if is_told_pooling and not base.is_same_model:
        return None
    lead = f"{layout.root} doesn't say how to pool"
    try:
        if MODULES_NAME not in Layout.of(base.root).paths:
            return None
    except TrtserveError as error:
        raise ConfigError(f"{lead}, and its base_model can't be read: {error}. {_REMEDY}") from None
    if not base.is_same_model:
        raise ConfigError(
            f"{lead}, and it differs from its base_model, {base.root}. Set `text.pooling`"
        )
    return base.root


@lru_cache(256)
def _parsed(text: str) -> dict[str, object]:
    from ruamel.yaml import YAML  # which a start with no config does without
    from ruamel.yaml.error import YAMLError

    try:
        entries = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, RecursionError):
        return {}
    return entries if isinstance(entries, dict) else {}
