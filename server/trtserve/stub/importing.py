"""Imports a model's file as Triton does, so that the modules beside it can be imported too."""

from __future__ import annotations

import importlib.util
import sys
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType


class _SourceOnly(machinery.SourceFileLoader):
    """Neither reads nor writes bytecode.

    That would be written into the repository, and goes by a file's size and its time in whole
    seconds, so a reload could run the old code.
    """

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def import_model(path: Path, folder: Path) -> ModuleType:
    """Imports the file at `path`. `folder` is the model's, which holds its versions."""
    finder_for = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceOnly, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def own_finder(entry: str) -> object:
        place = Path(entry).absolute()
        if folder not in (place, *place.parents) or "site-packages" in place.parts:
            raise ImportError
        return finder_for(entry)

    sys.path_hooks.insert(0, own_finder)  # type: ignore[arg-type]
    sys.path_importer_cache.clear()
    sys.path += dict.fromkeys(map(str, (path.parent, folder)))
    # A version is a package, which is what lets `from . import helpers` work.
    name = f"{path.parent.name}.{path.stem}" if path.parent.parent == folder else path.stem
    if "." in name and path.parent.name.isdecimal():
        importlib.import_module(path.parent.name)
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceOnly(name, str(path)))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
