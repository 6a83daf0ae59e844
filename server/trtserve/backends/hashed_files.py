"""Files with the digests that they had when they were hashed, so that a later change is noticed.

A path may name other bytes each time that it is opened. Whatever must agree with a digest is
therefore read from a copy that has been checked against it.
"""

import errno
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from trtserve.errors import TrtserveError

T = TypeVar("T")


class Stamp(NamedTuple):
    """The parts of a file's status that change when the file does."""

    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int


Stamps = dict[Path, Stamp | None]  # None: the file is absent

_MAX_TRIES = 4
_QUIET_S = 0.5
_MAX_QUIET_WAITS = 6
# Each chunk must win the GIL back twice, which takes milliseconds beside a busy thread.
_HASH_CHUNK_BYTES = 4 << 20


class FileChangedError(TrtserveError):
    """A file changed between two readings that had to agree."""

    path: Path | None = None

    @classmethod
    def of(cls, path: Path) -> Self:
        error = cls(f"{path}: changed while it was being read. Load it again once it is complete")
        error.path = path
        return error


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamps(paths: Iterable[Path]) -> Stamps:
    found: Stamps = dict.fromkeys(paths)
    for path in found:
        with suppress(OSError):
            found[path] = stamp_of(path.stat())
    return found


@contextmanager
def opened_unchanged(path: Path, stamp: Stamp | None) -> Iterator[BufferedReader]:
    """Opens the file, and raises unless it has that stamp throughout. None: any one stamp."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe, or reading a device, may never end
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    with path.open("rb") as file:
        before = stamp_of(os.fstat(file.fileno()))
        if stamp not in (None, before):
            raise FileChangedError.of(path)
        yield file
        if stamp_of(os.fstat(file.fileno())) != before:
            raise FileChangedError.of(path)


def again_if_changed(work: Callable[[], T]) -> T:
    """Calls `work`, and again if a file changed under it, once that file is left alone."""
    for _ in range(_MAX_TRIES - 1):
        try:
            return work()
        except FileChangedError as error:
            _wait_until_quiet([error.path] if error.path else [])
    return work()


def _wait_until_quiet(paths: list[Path]) -> None:
    for _ in range(_MAX_QUIET_WAITS):
        before = stamps(paths)
        time.sleep(_QUIET_S)
        if stamps(paths) == before:
            return


@dataclass
class HashedFiles:
    """A set of files, each with its digest and its stamp. One thread uses it at a time."""

    digests: Mapping[Path, bytes]
    stamps: Stamps  # when they were last seen to have those digests
    _other_stamps: Stamps | None = None  # when they were last seen not to

    @classmethod
    def of(cls, paths: Iterable[Path], known: Stamps | None = None) -> Self:
        """Hashes the files as they all were at one moment. `known` has stamps they must match."""
        own = {path: (known or {}).get(path) or stamp for path, stamp in stamps(paths).items()}
        digests = {}
        for path, stamp in own.items():
            with opened_unchanged(path, stamp) as file:
                digests[path] = _sha256(file)
        _require_stamps(own)

        return cls(digests, own)

    @property
    def size_bytes(self) -> int:
        return sum(stamp.size_bytes for stamp in self.stamps.values() if stamp)

    def __or__(self, other: Self) -> Self:
        return type(self)({**self.digests, **other.digests}, self.stamps | other.stamps)

    def only(self, paths: list[Path]) -> Self:
        return type(self)({x: self.digests[x] for x in paths}, {x: self.stamps[x] for x in paths})

    def moved_to(self, folder: Path) -> Self:
        """Returns the same files, after their folder has been renamed."""
        return type(self)(
            {folder / path.name: digest for path, digest in self.digests.items()},
            {folder / path.name: stamp for path, stamp in self.stamps.items()},
        )

    def are_intact(self) -> bool:
        """Tells whether the files still have their content.

        They are read only if a stamp has changed.
        """
        now = stamps(self.digests)
        if now not in (self.stamps, self._other_stamps):
            try:
                is_same = self.of(self.digests, now).digests == self.digests
            except (OSError, FileChangedError):
                return False
            if is_same:
                self.stamps = now
            else:
                self._other_stamps = now
        return now == self.stamps

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guards a block that reads the files.

        It raises FileChangedError unless they are intact before, and untouched until the end. That
        error replaces any other, which a half-written file may have caused.
        """
        if not self.are_intact():
            raise FileChangedError.of(_first_changed(self.stamps) or next(iter(self.digests)))
        before = self.stamps
        try:
            yield
        except Exception:
            _require_stamps(before)
            raise
        _require_stamps(before)

    def copy(self, path: Path, target: Path) -> None:
        """Copies one of the files, and raises unless the copy has the bytes that were hashed."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(path, target)
        except OSError as error:
            if stamps([path])[path] != self.stamps[path]:
                raise FileChangedError.of(path) from error
            raise
        if self.of([target]).digests[target] != self.digests[path]:
            raise FileChangedError.of(path)


def _sha256(file: BufferedReader) -> bytes:
    digest = hashlib.sha256()
    chunk = memoryview(bytearray(min(os.fstat(file.fileno()).st_size + 1, _HASH_CHUNK_BYTES)))
    while size_bytes := file.readinto(chunk):
        digest.update(chunk[:size_bytes])
    return digest.digest()


def _require_stamps(expected: Stamps) -> None:
    if path := _first_changed(expected):
        raise FileChangedError.of(path) from None


def _first_changed(expected: Stamps) -> Path | None:
    return next((path for path, now in stamps(expected).items() if now != expected[path]), None)
