"""Finds a text model's tokenizer, and the limit on length that is kept beside it."""

import functools
import json
import logging
from pathlib import Path

from trtserve.config.document import read_text
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.hub import SCHEME, HubFile
from trtserve.repository.sources import ModelSource

logger = logging.getLogger(__name__)

Location = Path | HubFile

_NAME = "tokenizer.json"
_LIMIT_KEYS = {
    "sentence_bert_config.json": "max_seq_length",
    "tokenizer_config.json": "model_max_length",
}
_USUAL_MAX_LENGTH = 512
_MOST_SANE_LENGTH = 1 << 17  # transformers writes 1e30 where it knows of no limit


def find_tokenizer(source: ModelSource) -> tuple[Location, Path]:
    """Where it is, and its file on this machine."""
    places = _places(source)
    if len(places) == 1 and isinstance(places[0], HubFile):
        return places[0], places[0].fetch()
    for place in places:
        if path := _present(place):
            return place, path
    raise ConfigError(
        f"there is no {' and no '.join(map(str, places))}. Name a {_NAME} with `text.tokenizer`: "
        f"a path, or {SCHEME}OWNER/REPO/{_NAME}"
    )


def own_max_length(tokenizer: Location) -> int:
    """A hub that can't be reached mustn't delay each load after an eviction, or move the limit."""
    return (_remembered_max_length if isinstance(tokenizer, HubFile) else _max_length)(tokenizer)


def _max_length(tokenizer: Location) -> int:
    for name, key in _LIMIT_KEYS.items():
        try:
            path = _present(_beside(tokenizer, name))
            length = json.loads(read_text(path))[key] if path else None
        except (KeyError, TypeError):
            continue
        except (TrtserveError, ValueError) as error:
            logger.warning("%s is passed over for `text.max_length`: %s", name, error)
            continue
        if type(length) is int and 2 < length <= _MOST_SANE_LENGTH:
            return length
    return _USUAL_MAX_LENGTH


_remembered_max_length = functools.cache(_max_length)


def tokenizer_paths(source: ModelSource) -> list[Path]:
    """All on this machine that could change what it gets, whether they are there or not."""
    try:
        places = [each for each in _places(source) if isinstance(each, Path)]
    except ConfigError:  # which its load reports
        return []
    return [*places, *(each.with_name(name) for each in places for name in _LIMIT_KEYS)]


def _places(source: ModelSource) -> list[Location]:
    text, model = source.config.text, source.location
    if text is None:
        return []
    if text.tokenizer and text.tokenizer.startswith(SCHEME):
        return [HubFile.parse(text.tokenizer)]
    if text.tokenizer:
        path = Path(text.tokenizer)
        return [path / _NAME if path.is_dir() else path]
    places = [_beside(model, _NAME)] if isinstance(model, Path) else []
    if source.own_config_path:
        places.append(source.own_config_path.with_name(_NAME))
    if isinstance(model, HubFile):
        places += [HubFile(model.owner, model.repo, model.revision, _NAME), model.beside(_NAME)]
    elif model.parent.name == "onnx":  # as in a clone of a hub repository
        places.append(model.parent.with_name(_NAME))
    return list(dict.fromkeys(places))


def _beside(place: Location, name: str) -> Location:
    return place.beside(name) if isinstance(place, HubFile) else place.with_name(name)


def _present(place: Location) -> Path | None:
    if isinstance(place, HubFile):
        return place.fetch() if _is_on_hub(place) else None
    return place if place.is_file() else None


@functools.cache
def _is_on_hub(file: HubFile) -> bool:
    """Remembered, or each load after an eviction would ask again for what isn't there."""
    try:
        file.fetch(is_optional=True)
    except ConfigError:
        return False
    return True
