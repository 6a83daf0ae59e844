"""Judges, without a build, whether an entry that isn't marked as verified came from its source.

Such an entry's writer hashed a file and then opened it again by its path. If the file
was replaced in between, one model's plan was stored under another's key.
"""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# No builder starts faster. In a cache that was copied without its times, the gap is less or < 0.
_LEAST_BUILD_NS = 100_000_000


def was_built_from(entry: Path, sources: Iterable[Path]) -> bool:
    """Tells whether the sources, which have the entry's key now, were in place before its build.

    A build begins by taking the entry's lock. A file's ctime moves when it is written, renamed or
    linked, and no program can set it back.
    """
    try:
        began_ns = entry.with_suffix(".lock").stat().st_mtime_ns
        written_ns = min(path.stat().st_mtime_ns for path in (entry / "files").iterdir())
        steps = [status for source in sources for status in _steps_to(source.absolute())]
    except (OSError, ValueError):
        return False
    return (
        began_ns + _LEAST_BUILD_NS <= written_ns
        and not any(_has_moved_since(each, began_ns) for each in steps)
        and not _has_twin(entry)
    )


def _steps_to(path: Path) -> Iterator[os.stat_result]:
    """Yields the status of the file, and of each folder and link on the way to it."""
    path.stat()  # which refuses a loop of links
    for step in (path, *path.parents):
        yield step.lstat()
        if step.is_symlink():
            yield from _steps_to(step.parent / step.readlink())


def _has_moved_since(status: os.stat_result, time_ns: int) -> bool:
    # Adding a file to a folder sets both its times. Renaming the folder sets only its ctime.
    if stat.S_ISDIR(status.st_mode) and status.st_ctime_ns == status.st_mtime_ns:
        return False
    return status.st_ctime_ns >= time_ns


def _has_twin(entry: Path) -> bool:
    """Tells whether another key has the same largest file, as the model that replaced it would."""
    own = _largest_digest(entry)
    others = (each.parent for each in entry.parent.glob("*/manifest.json"))
    return own is not None and any(_largest_digest(x) == own for x in others if x != entry)


def _largest_digest(entry: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        manifest = json.loads((entry / "manifest.json").read_bytes())
        sizes = manifest["sizes_bytes"]
        return str(manifest["sha256"][max(sizes, key=sizes.get)])
    return None
