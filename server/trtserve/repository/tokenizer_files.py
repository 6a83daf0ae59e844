"""Finds a text model's tokenizer and its other files, and lists them for those who watch."""

import os
from contextlib import suppress
from pathlib import Path

from trtserve.errors import ConfigError
from trtserve.repository import text_modules
from trtserve.repository.hub import SCHEME, HubFile
from trtserve.repository.model_files import (
    Location,
    find,
    folder_of,
    inside,
    local_paths,
    model_folders,
)
from trtserve.repository.sources import ModelSource
from trtserve.repository.text_files import FILE_NAMES, TOKENIZER_NAME, TextFiles, read_text_files

_LAYOUT_NAMES = (text_modules.MODULES_NAME, text_modules.USUAL_POOLING, text_modules.USUAL_DENSE)
_MODULE_NAMES = (text_modules.MODULE_CONFIG_NAME, text_modules.WEIGHTS_NAME)


def find_text_files(source: ModelSource) -> TextFiles:
    """Reads the model's own files, and those beside a tokenizer that its config names."""
    try:
        named = _named_tokenizer(source)
    except ConfigError as error:
        raise ConfigError.at((("text", "tokenizer"), str(error))) from None
    return read_text_files(model_folders(source), folder_of(named) if named else None)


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
    for file in local_paths(folders, [text_modules.MODULES_NAME]):
        with suppress(ConfigError):
            first, *later = text_modules.read_module_list(file)
            folders.append(first.folder)
            paths += local_paths([each.folder for each in later], _MODULE_NAMES)
    return paths + local_paths(dict.fromkeys(folders), (*FILE_NAMES, *_LAYOUT_NAMES))


def _named_tokenizer(source: ModelSource) -> Location | None:
    if not (name := source.config.text and source.config.text.tokenizer):
        return None
    if name.startswith(SCHEME):
        return HubFile.parse(name)
    path = Path(name).absolute()
    return path / TOKENIZER_NAME if os.path.isdir(path) else path  # noqa: PTH112, it can't raise
