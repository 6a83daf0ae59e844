"""Tells which entries of a build cache are in use, by this process or by another.

A process holds a shared lock on one byte of `holds.lock` for each key that it uses. So any number
of entries cost one descriptor, and a process that is killed leaves nothing behind. Windows has no
such locks, and there only this process's own holds are seen.
"""

import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

if sys.platform != "win32":
    import fcntl

FILE_NAME = "holds.lock"


class Hold:
    """Keeps an entry in the cache for as long as anything refers to it."""


class Holds:
    """One folder's, for any thread. Get it from `holds_of`."""

    def __init__(self, root: Path) -> None:
        self._path = root / FILE_NAME
        self._descriptor: int | None = None
        self._holds: WeakValueDictionary[int, Hold] = WeakValueDictionary()  # by their byte
        self._locked: set[int] = set()
        self._mutex = threading.Lock()

    def hold(self, key: str) -> Hold:
        """Waits if another process is just removing that entry."""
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
    """Returns the process's only one for that folder: closing any descriptor drops all locks."""
    with _by_root_mutex:
        return _by_root.setdefault(Path(os.path.realpath(root)), Holds(root))


def _byte_of(key: str) -> int:
    """Two keys that share a byte only keep each other a while longer."""
    return zlib.crc32(key.encode())
