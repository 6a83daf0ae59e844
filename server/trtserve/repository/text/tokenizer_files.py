"""Finds a text model's tokenizer and its other files, and lists them for those who watch."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtserve.errors import ConfigError
from trtserve.repository.discovery.hub import SCHEME, HubFile
from trtserve.repository.discovery.model_files import (
    Location,
    find,
    folder_of,
    inside,
    local_paths,
    model_folders,
    needing_the_hub,
)
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text import modules
from trtserve.repository.text.files import FILE_NAMES, TOKENIZER_NAME, TextFiles, read_text_files

_LAYOUT_NAMES = (modules.MODULES_NAME, modules.USUAL_POOLING, modules.USUAL_DENSE)
_MODULE_NAMES = (modules.MODULE_CONFIG_NAME, modules.WEIGHTS_NAME)


def find_text_files(source: ModelSource) -> tuple[TextFiles, TextFiles | None]:
    """Reads the model's own files.

    If it has no modules and names a tokenizer elsewhere, the files there may be its own or another
    model's. The second result is then what they would make of it.
    """
    assert source.config.text is not None
    folders, is_used = model_folders(source), source.config.text.use_model_files
    if is_used is False:
        # A hub repository's root comes first, so that a cached tokenizer is found with no network.
        places = sorted(folders, key=lambda x: len(x.path) if isinstance(x, HubFile) else 0)
        return replace(read_text_files([]), folders=tuple(places)), None
    try:
        named = _named_tokenizer(source)
    except ConfigError as error:
        raise ConfigError.at((("text", "tokenizer"), str(error))) from None
    beside = folder_of(named) if named else None
    with needing_the_hub("text.use_model_files"):
        if beside and is_used:
            return read_text_files([*folders, beside], beside), None
        own = read_text_files(folders, beside)
        if beside is None or beside in folders or own.modules:
            return own, None
        return own, read_text_files([*folders, beside], beside)


def find_tokenizer(source: ModelSource, files: TextFiles) -> Location:
    named = _named_tokenizer(source)
    places = [named] if named else [inside(each, TOKENIZER_NAME) for each in files.folders]
    if found := next(filter(find, places), None):
        return found
    raise ConfigError(
        f"there is no {' and no '.join(map(str, places))}. Name a {TOKENIZER_NAME} with "
        f"`text.tokenizer`: a path, or {SCHEME}OWNER/REPO/{TOKENIZER_NAME}"
    )


def tokenizer_paths(source: ModelSource) -> list[Path]:
    """Lists the files on this machine that could change what its text means, present or not.

    It never raises: a file that can't be read is for the model's load to report.
    """
    if source.config.text is None:
        return []
    folders, paths = model_folders(source), list[Path]()
    with suppress(ConfigError):
        if isinstance(named := _named_tokenizer(source), Path) and find(named):
            folders.append(named.parent)
        paths += [named] if isinstance(named, Path) else []
    for file in local_paths(folders, [modules.MODULES_NAME]):
        with suppress(ConfigError):
            first, *later = modules.read_module_list(file)
            folders.append(first.folder)
            paths += local_paths([each.folder for each in later], _MODULE_NAMES)
    if source.config.text.use_model_files is False:
        return paths + local_paths(folders, [TOKENIZER_NAME])
    return paths + local_paths(dict.fromkeys(folders), (*FILE_NAMES, *_LAYOUT_NAMES))


def _named_tokenizer(source: ModelSource) -> Location | None:
    if not (name := source.config.text and source.config.text.tokenizer):
        return None
    if name.startswith(SCHEME):
        return HubFile.parse(name)
    path = Path(name).absolute()
    return path / TOKENIZER_NAME if os.path.isdir(path) else path  # noqa: PTH112, it can't raise
