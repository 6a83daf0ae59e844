"""The build cache: compiled models, by the content of their source.

An entry is a folder that holds the backend's files under `files/`, and a manifest with their
sizes and digests. It appears by a rename, so it is whole or absent. Deleting any of it is safe.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trtserve.errors import ConfigError, TrtserveError
from trtserve.locks import locked

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PROBE_BYTES = 1 << 16


def content_key(paths: Sequence[Path], build_key: str) -> str:
    digest = hashlib.sha256(build_key.encode())
    for path in paths:
        digest.update(_digest(path))
    return digest.hexdigest()[:32]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class BuildCache:
    """Used by one thread. Several processes may share its folder."""

    def __init__(
        self, cache_dir: Path, *, may_stand_in: bool = True, is_fresh: bool = False
    ) -> None:
        """With `may_stand_in`, what a read-only folder lacks is built in a temporary one.

        With `is_fresh`, entries from before are built again.
        """
        self.root = self._first_root = cache_dir / f"compiled-v{FORMAT_VERSION}"
        self.build_count = 0
        self._may_stand_in = may_stand_in
        self._built_keys: set[str] | None = set() if is_fresh else None
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None

    def folder(self, key: str, build: Callable[[Path], None]) -> Path:
        """The entry's files. If they are absent or damaged, `build` first fills an empty folder."""
        is_wanted = self._built_keys is None or key in self._built_keys
        for root in dict.fromkeys((self._first_root, self.root)):
            if is_wanted and _is_whole(root / key):
                return root / key / "files"
        try:
            self._ensure_writable()
            with locked(self.root / f"{key}.lock", "another process that builds this model"):
                if not (is_wanted and _is_whole(self.root / key)):  # it may just have built it
                    _build_entry(self.root / key, build)
                    self.build_count += 1
        except OSError as error:
            raise TrtserveError(
                f"the build cache in {self.root} can't be written: {error.strerror}. "
                "Mend that, or name another with --cache-dir"
            ) from None
        if self._built_keys is not None:
            self._built_keys.add(key)
        return self.root / key / "files"

    def close(self) -> None:
        if self._stand_in:
            self._stand_in.cleanup()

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


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(".partial")
    _remove(partial)
    (partial / "files").mkdir(parents=True)
    try:
        build(partial / "files")
        (partial / "manifest.json").write_text(json.dumps(_manifest(partial)))
        _remove(entry)
        partial.rename(entry)
    except ConfigError:
        require_space(partial)
        raise
    finally:
        _remove(partial)


def require_space(folder: Path) -> None:
    """Raises OSError if its largest file couldn't grow. ONNX Runtime doesn't say why it failed."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.seek(max((path.stat().st_size for path in folder.rglob("*")), default=0))
        probe.write(os.urandom(_PROBE_BYTES))  # which no file system compresses


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if not path.is_dir():
        path.unlink(missing_ok=True)


def _manifest(entry: Path) -> dict[str, object]:
    sizes = {path.name: path.stat().st_size for path in (entry / "files").iterdir()}
    digests = {name: _digest(entry / "files" / name).hex() for name in sizes}
    return {"format_version": FORMAT_VERSION, "sizes_bytes": sizes, "sha256": digests}


def _is_whole(entry: Path) -> bool:
    """The digests are optional in this format."""
    try:
        stored, found = json.loads((entry / "manifest.json").read_bytes()), _manifest(entry)
        return bool({"sha256": found["sha256"], **stored} == found)
    except (OSError, TypeError, ValueError):
        return False
