"""The files of a Python model. Its code may read any in its folder, so a change to any counts."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.repository.discovery.sources import ModelSource

_MAX_FILES = 5000
_MAX_DEPTH = 16
# By these, an unpacked environment is told from the model's own packages.
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})


def own_files(source: ModelSource) -> list[Path]:
    """Lists those of its version and those outside all versions, less logs and hidden files."""
    assert isinstance(source.location, Path)
    assert source.folder is not None
    found = [source.location, *source.config.data_paths]
    if (interpreter := source.config.python) and interpreter.is_file():
        found.append(interpreter)
    if source.config.backend == "python":
        others = {source.folder / each for each in source.stored_versions}
        for top, skipped in ((source.location.parent, set[Path]()), (source.folder, others)):
            found += islice(_walk(top, skipped), _MAX_FILES)
    return list(dict.fromkeys(found))


def code_stamps(sources: Sequence[ModelSource]) -> Stamps:
    return stamps(path for each in sources for path in own_files(each) if path.suffix == ".py")


def _walk(top: Path, skipped: set[Path]) -> Iterator[Path]:
    for place, folders, names in os.walk(top, followlinks=True):
        here = Path(place)
        is_environment = here != top and _ENVIRONMENT_MARKS.intersection((*folders, *names))
        if here in skipped or is_environment or len(here.parts) - len(top.parts) > _MAX_DEPTH:
            folders.clear()
            continue
        folders[:] = sorted(x for x in folders if not x.startswith((".", "__pycache__")))
        yield from (here / x for x in sorted(names) if x[0] != "." and not x.endswith(".log"))
