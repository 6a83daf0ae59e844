"""The build cache: compiled models, by the content of their source.

An entry is a folder that holds the backend's files under `files/`, and a manifest with their
sizes. It appears by a rename, so it is whole or absent. Deleting any of it is safe.
"""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from trtserve.errors import TrtserveError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def content_key(paths: Sequence[Path], build_key: str) -> str:
    digest = hashlib.sha256(build_key.encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


class BuildCache:
    """Used by one thread. Several processes may share its folder."""

    def __init__(self, cache_dir: Path) -> None:
        self._root = cache_dir / f"compiled-v{FORMAT_VERSION}"
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None

    def folder(self, key: str, build: Callable[[Path], None]) -> Path:
        """The entry's files. If they are absent or damaged, `build` first fills an empty folder."""
        if not _is_whole(self._root / key):
            try:
                self._ensure_writable()
                with FileLock(self._root / f"{key}.lock"):
                    if not _is_whole(self._root / key):  # unless another process just built it
                        _build_entry(self._root / key, build)
            except OSError as error:
                raise TrtserveError(
                    f"the build cache in {self._root} can't be written: {error.strerror}. "
                    "Make room there, or name another with --cache-dir"
                ) from None
        return self._root / key / "files"

    def close(self) -> None:
        if self._stand_in:
            self._stand_in.cleanup()

    def _ensure_writable(self) -> None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            logger.warning(
                "the build cache in %s can't be written (%s), so models are compiled at every "
                "start. Name another with --cache-dir",
                self._root,
                error.strerror,
            )
            self._stand_in = tempfile.TemporaryDirectory(prefix="trtserve-")
            self._root = Path(self._stand_in.name)


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(".partial")
    for leftover in (entry, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    (partial / "files").mkdir(parents=True)
    try:
        build(partial / "files")
        (partial / "manifest.json").write_text(json.dumps(_manifest(partial)))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _manifest(entry: Path) -> dict[str, object]:
    sizes = {path.name: path.stat().st_size for path in (entry / "files").iterdir()}
    return {"format_version": FORMAT_VERSION, "sizes_bytes": sizes}


def _is_whole(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / "manifest.json").read_bytes()) == _manifest(entry))
    except (OSError, ValueError):
        return False
