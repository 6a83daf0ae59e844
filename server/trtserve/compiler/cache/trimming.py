"""Keeps a build cache under its size, by dropping the entries that were used longest ago."""

import logging
import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from trtserve.compiler.cache.holds import Holds
from trtserve.units import format_size

logger = logging.getLogger(__name__)

_KEY = re.compile("[0-9a-f]{32}")
_TIMINGS = re.compile("timings-[0-9a-f]{16}")
_BLOCK_BYTES = 512


def trim(root: Path, holds: Holds, max_bytes: int) -> int:
    """Removes what failed and killed builds left, then unused entries. Returns the size left.

    Everything in the folder counts, and only what the server wrote is ever removed.
    """
    holds.release_dropped()
    groups: defaultdict[str, list[Path]] = defaultdict(list)  # an entry, its lock, its .partial
    with suppress(OSError):
        for path in root.iterdir():
            groups[path.name.partition(".")[0]].append(path)
    for key in filter(_KEY.fullmatch, groups):
        is_built = root / key in groups[key]
        if leftovers := [x for x in groups[key] if x.suffix == ".partial" or not is_built]:
            with holds.if_unused(key) as is_unused:
                for path in leftovers if is_unused else ():
                    remove(path)

    sizes = {key: sum(map(_size_bytes, paths)) for key, paths in groups.items()}
    size_bytes = first_bytes = sum(sizes.values())
    droppable = [key for key in groups if _KEY.fullmatch(key) or _TIMINGS.fullmatch(key)]
    for key in sorted(droppable, key=lambda each: max(map(_used_ns, groups[each]))):
        if size_bytes <= max_bytes:
            break
        with holds.if_unused(key) as is_unused:
            if is_unused:
                for path in groups[key]:
                    remove(path)
                size_bytes -= sizes[key] - sum(map(_size_bytes, groups[key]))
    if size_bytes < first_bytes:
        logger.info(
            "dropped %s from the build cache, which max_cache_size limits to %s",
            format_size(first_bytes - size_bytes),
            format_size(max_bytes),
        )
    return size_bytes


def note_use(entry: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(entry)


def remove(path: Path) -> None:
    """Removes a file or a folder, as far as it can."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _used_ns(path: Path) -> int:
    try:
        return path.lstat().st_mtime_ns
    except OSError:
        return 0


def _size_bytes(path: Path) -> int:
    """As on disk, where even a small file takes a block. Others may remove files meanwhile."""
    size_bytes = 0
    with suppress(OSError):
        status = path.lstat()
        size_bytes = max(status.st_size, getattr(status, "st_blocks", 0) * _BLOCK_BYTES)
        if path.is_dir() and not path.is_symlink():
            size_bytes += sum(map(_size_bytes, path.iterdir()))
    return size_bytes
