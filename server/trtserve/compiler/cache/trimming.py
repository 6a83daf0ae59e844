"""Keeps a build cache under its size, by dropping the entries that were used longest ago."""

import logging
import os
import re
import shutil
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from trtserve.units import format_size

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)

FILE_NAME = "holds.lock"


_KEY = re.compile("[0-9a-f]{32}")
_TIMINGS = re.compile("timings-[0-9a-f]{16}")
_BLOCK_BYTES = 512


class Hold:
    """Keeps an entry in the cache for as long as anything refers to it."""


class Holds:
    """Tells which entries of a build cache are in use, by this process or by another.

    A process holds a shared lock on one byte of `holds.lock` for each key that it uses. So any
    number of entries cost one descriptor, and a process that is killed leaves nothing behind.
    Windows has no such locks, and there only this process's own holds are seen. Any thread may call
    it. Get it from `holds_of`.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / FILE_NAME
        self._descriptor: int | None = None
        self._holds: WeakValueDictionary[int, Hold] = WeakValueDictionary()  # by their byte
        self._locked: set[int] = set()
        self._mutex = threading.Lock()

    def hold(self, key: str) -> Hold:
        """Marks an entry as in use. Waits if another process is just removing that entry."""
        with self._mutex:
            hold = self._holds.setdefault(_byte_of(key), Hold())
            self._update_locks()
            return hold

    def release_dropped(self) -> None:
        """Tells other processes of the holds that have ended."""
        with self._mutex:
            self._update_locks()

    @contextmanager
    def if_unused(self, key: str) -> Iterator[bool]:
        """Says whether no process holds the key. If so, none can begin to until the block ends."""
        with self._mutex:
            byte = _byte_of(key)
            if byte in self._holds or byte in self._locked:
                yield False
            elif sys.platform == "win32":
                yield True
            else:
                is_unused = self._lock(byte, fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    yield is_unused
                finally:
                    self._lock(byte, fcntl.LOCK_UN)

    def _update_locks(self) -> None:
        if sys.platform == "win32":
            return
        self._open()
        wanted = set(self._holds)
        for byte in wanted ^ self._locked:
            self._lock(byte, fcntl.LOCK_SH if byte in wanted else fcntl.LOCK_UN)
        self._locked = wanted

    def _open(self) -> None:
        """Opens the file, and again if the cache has been deleted since."""
        if self._descriptor is not None:
            with suppress(OSError):
                if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                    return
            os.close(self._descriptor)
        self._descriptor, self._locked = None, set()
        for flags in (os.O_RDWR | os.O_CREAT, os.O_RDONLY):
            with suppress(OSError):
                self._descriptor = os.open(self._path, flags, 0o666)
                return

    def _lock(self, byte: int, operation: int) -> bool:
        if sys.platform == "win32" or self._descriptor is None:
            return False
        try:
            fcntl.lockf(self._descriptor, operation, 1, byte)
        except OSError:
            return False
        return True

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


_by_root: WeakValueDictionary[Path, Holds] = WeakValueDictionary()
_by_root_mutex = threading.Lock()


def holds_of(root: Path) -> Holds:
    """Returns the process's one Holds for that folder: closing any descriptor drops all locks."""
    with _by_root_mutex:
        return _by_root.setdefault(Path(os.path.realpath(root)), Holds(root))


def _byte_of(key: str) -> int:
    """Returns the byte to lock for a key.

    Two keys that share a byte only keep each other a while longer.
    """
    return zlib.crc32(key.encode())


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
    """Returns the space that a file or a folder takes on disk.

    Others may remove files meanwhile.
    """
    size_bytes = 0
    with suppress(OSError):
        status = path.lstat()
        size_bytes = max(status.st_size, getattr(status, "st_blocks", 0) * _BLOCK_BYTES)
        if path.is_dir() and not path.is_symlink():
            size_bytes += sum(map(_size_bytes, path.iterdir()))
    return size_bytes
