"""The build cache: compiled models, by the content of their source.

An entry is a folder that holds the backend's files under `files/`, and a manifest with their
sizes and digests. It appears by a rename, so it is whole or absent. Deleting any of it is safe.

A manifest says `verified` if the entry was built from the very bytes that its key was made from.
One that doesn't is used only once it has been shown to match its source.
"""

import hashlib
import json
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtserve.backends.contract import Compiler, ModelFile
from trtserve.backends.hashed_files import FileChangedError, HashedFiles, Stamps, stamps
from trtserve.compiler.cache.provenance import was_built_from
from trtserve.compiler.cache.trimming import Hold, Holds, holds_of, note_use, remove, trim
from trtserve.errors import ConfigError, TrtserveError
from trtserve.locks import locked, replace_if_writable
from trtserve.units import format_size

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST_NAME = "manifest.json"
_PROBE_BYTES = 1 << 16
_QUICKLY_HASHED_BYTES = 8 << 20


def key_of(digests: Iterable[bytes], build_key: str) -> str:
    return hashlib.sha256(build_key.encode() + b"".join(digests)).hexdigest()[:32]


@dataclass(frozen=True)
class CacheEntry:
    """A whole entry. No process drops it from the cache while this object lives."""

    folder: Path  # of its files
    files: HashedFiles
    is_verified: bool
    hold: Hold

    @property
    def key(self) -> str:
        return self.folder.parent.name

    def inspect(self, path: Path, compiler: Compiler) -> ModelFile:
        """Reads a model among its files, which then needn't be hashed again."""
        with self.files.reading():
            file = compiler.inspect(path)
        return replace(file, hashed=self.files.only(file.paths))


@dataclass(frozen=True)
class Staging:
    """Where an entry is built."""

    folder: Path  # empty, for its files. What is put beside it is kept too, unchecked.
    scratch: Path  # empty, and removed afterwards
    unverified: CacheEntry | None  # which this build is to confirm or replace


class BuildCache:
    """Finds compiled models by their keys, and builds those that are missing.

    Several threads and processes may share its folder.
    """

    def __init__(
        self,
        cache_dir: Path,
        max_bytes: int | None = None,
        *,
        may_stand_in: bool = True,
        is_fresh: bool = False,
    ) -> None:
        """Sets up the cache under `cache_dir`.

        With `may_stand_in`, what a read-only folder lacks is built in a temporary one.

        With `is_fresh`, entries from before are built again.
        """
        self.root = self._first_root = cache_dir / f"compiled-v{FORMAT_VERSION}"
        self.build_count = 0
        self._max_bytes = max_bytes
        self._may_stand_in = may_stand_in
        self._built_keys: set[str] | None = set() if is_fresh else None
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None
        self._holds: dict[Path, Holds] = {}  # by root
        self._is_trimming = False
        self._has_grown = False  # since it was last trimmed
        self._has_warned_of_size = False
        self._root_lock, self._trim_lock = threading.Lock(), threading.Lock()

    def entry(
        self,
        key: str,
        build: Callable[[Staging], None],
        dated_by: Sequence[Path] = (),
        *,
        is_copied: bool = False,
    ) -> CacheEntry:
        """Returns the entry, after calling `build` if it is absent, damaged or unverified.

        `dated_by` has its sources, if their times may vouch for it in place of a slow build.
        `is_copied`: its weights are only ever used through a copy, which is checked then.
        """
        is_wanted = self._built_keys is None or key in self._built_keys
        unverified = None
        for root in dict.fromkeys((self._first_root, self.root)) if is_wanted else ():
            if found := self._read(root, key, is_copied=is_copied):
                if found.is_verified:
                    return found
                if dated_by and was_built_from(root / key, dated_by):
                    return _mark_verified(found)
                unverified = found
        try:
            with self._root_lock:
                self._ensure_writable()
            hold = self._hold(self.root, key)
            with locked(
                self.root / f"{key}.lock", "another process or load that builds this model"
            ):
                found = self._read(self.root, key) if is_wanted else None  # built meanwhile?
                if not (found and found.is_verified):
                    found = self._build(self.root / key, build, found or unverified, hold)
        except FileChangedError as error:
            if error.path and self.root in error.path.parents:
                with suppress(OSError):
                    os.utime(error.path)  # so that the next look at its entry hashes it
            raise
        except OSError as error:
            raise TrtserveError(
                f"the build cache in {self.root} can't be written: {error.strerror}. "
                "Mend that, or name another with --cache-dir"
            ) from None
        if self._built_keys is not None:
            self._built_keys.add(key)
        return found

    def start_trimming(self) -> None:
        """Trims the cache now, and lets `trim` do so from now on.

        Called once start-up has loaded its models, whose entries would look unused before that.
        """
        self._is_trimming = self._has_grown = True
        self.trim()

    def trim(self) -> None:
        """Brings the cache under its size, if anything has been built since the last time."""
        if not (self._is_trimming and self._has_grown) or self._max_bytes is None:
            return
        self._has_grown = False
        with self._trim_lock:
            size_bytes = trim(self.root, self._holds_in(self.root), self._max_bytes)
        if size_bytes > self._max_bytes and not self._has_warned_of_size:
            self._has_warned_of_size = True
            logger.warning(
                "the build cache keeps %s that is in use, which is over max_cache_size, %s",
                format_size(size_bytes),
                format_size(self._max_bytes),
            )

    def close(self) -> None:
        if self._stand_in:
            self._stand_in.cleanup()
        elif self._has_grown:
            self.start_trimming()
        self._holds.clear()

    def _holds_in(self, root: Path) -> Holds:
        if root not in self._holds:
            self._holds[root] = holds_of(root)
        return self._holds[root]

    def _hold(self, root: Path, key: str) -> Hold:
        return self._holds_in(root).hold(key)

    def _read(self, root: Path, key: str, *, is_copied: bool = False) -> CacheEntry | None:
        """Reads an entry, or returns None if it is absent or damaged. Its digests are optional."""
        hold, folder = self._hold(root, key), root / key / "files"
        try:
            stored = json.loads((root / key / _MANIFEST_NAME).read_bytes())
            untouched = _untouched_weights(folder, stored) if is_copied else HashedFiles({}, {})
            files = untouched | HashedFiles.of(set(folder.iterdir()) - set(untouched.digests))
            found = _manifest(files)
            stored = {"sha256": found["sha256"], "verified": False, **stored}
        except (OSError, LookupError, TypeError, ValueError, FileChangedError):
            return None
        if stored | {"verified": True} != found:
            return None
        note_use(root / key)
        return CacheEntry(folder, files, stored["verified"] is True, hold)

    def _build(
        self,
        entry: Path,
        build: Callable[[Staging], None],
        unverified: CacheEntry | None,
        hold: Hold,
    ) -> CacheEntry:
        """Builds an entry.

        If it comes out as the unverified one is, that one stays, with its kernels.
        """
        partial, self._has_grown = entry.with_suffix(".partial"), True
        staging = Staging(partial / "files", partial / "scratch", unverified)
        remove(partial)
        try:
            staging.folder.mkdir(parents=True)
            staging.scratch.mkdir()
            build(staging)
            remove(staging.scratch)
            manifest = _manifest(built := HashedFiles.of(staging.folder.iterdir()))
            if unverified and _by_name(unverified.files) == _by_name(built):
                return _mark_verified(unverified)
            (partial / _MANIFEST_NAME).write_text(json.dumps(manifest))
            remove(entry)
            partial.rename(entry)
        except ConfigError:
            require_space(partial)
            raise
        finally:
            remove(partial)
        self.build_count += 1
        return CacheEntry(entry / "files", built.moved_to(entry / "files"), True, hold)

    def _ensure_writable(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            if not self._may_stand_in:
                raise
            logger.warning(
                "the build cache in %s can't be written (%s), so what it lacks is compiled at "
                "every start. Name another with --cache-dir",
                self.root,
                error.strerror,
            )
            self._stand_in = tempfile.TemporaryDirectory(prefix="trtserve-")
            self.root = Path(self._stand_in.name)


def require_space(folder: Path) -> None:
    """Raises OSError if a folder's largest file couldn't grow.

    ONNX Runtime doesn't say why it failed.
    """
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.seek(max((path.stat().st_size for path in folder.rglob("*")), default=0))
        probe.write(os.urandom(_PROBE_BYTES))  # which no file system compresses


def _untouched_weights(folder: Path, manifest: Any) -> HashedFiles:
    """Returns the large files that are older than the manifest, with the digests that it gives.

    Hashing them would take a third of a large model's start. No program can set a ctime back.
    """
    written_ns = folder.with_name(_MANIFEST_NAME).stat().st_mtime_ns
    old: Stamps = {
        path: stamp
        for path, stamp in stamps(x for x in folder.iterdir() if x.suffix != ".json").items()
        if stamp and stamp.changed_ns <= written_ns and stamp.size_bytes > _QUICKLY_HASHED_BYTES
    }
    return HashedFiles({x: bytes.fromhex(manifest["sha256"][x.name]) for x in old}, old)


def _mark_verified(entry: CacheEntry) -> CacheEntry:
    manifest = json.dumps(_manifest(entry.files)).encode()
    replace_if_writable(entry.folder.with_name(_MANIFEST_NAME), manifest)
    return replace(entry, is_verified=True)


def _by_name(files: HashedFiles) -> dict[str, str]:
    return {path.name: digest.hex() for path, digest in files.digests.items()}


def _manifest(files: HashedFiles) -> dict[str, object]:
    return {
        "format_version": FORMAT_VERSION,
        "sizes_bytes": {path.name: x.size_bytes for path, x in files.stamps.items() if x},
        "sha256": _by_name(files),
        "verified": True,
    }
