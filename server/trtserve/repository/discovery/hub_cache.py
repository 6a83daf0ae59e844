"""What the hub's cache knows of a repository. It is read without the hub's library or a network.

The pin is a ref of ours in that cache, beside those that other programs move. So it travels
with the files, `hf cache prune` keeps what it names, and `hf cache rm` removes both.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from trtserve.locks import replace_if_writable

COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in the hub's cache."""

    commit: str
    folder: Path  # which holds the files that have been downloaded
    paths: frozenset[str] | None  # all that the commit has, if the hub has listed them
    is_assumed: bool = False  # the hub was out of reach, so `paths` has only those in the cache

    def lacks(self, path: str) -> bool:
        return self.paths is not None and path not in self.paths

    def is_in_doubt(self, path: str) -> bool:
        """Says whether a file is only assumed to be absent: no program has asked the hub for it."""
        note = self.folder.parent.with_name(".no_exist") / self.commit / path
        return self.is_assumed and self.lacks(path) and not note.exists()


def cache_folder() -> Path:
    """Returns the hub's cache, by the variables that its library reads."""
    environ = os.environ
    home = environ.get("HF_HOME", f"{environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    given = environ.get("HF_HUB_CACHE", environ.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    return Path(os.path.expandvars(Path(given).expanduser())).resolve()


class CachedRevision:
    """One revision of a repository, in the hub's cache."""

    def __init__(self, repo_id: str, revision: str) -> None:
        self.folder = cache_folder() / f"models--{repo_id.replace('/', '--')}"
        self._revision = revision
        self._pin_path = self.folder / "refs" / f"trtserve@{quote(revision, safe='')}"

    def pinned_commit(self) -> str | None:
        return self._revision if COMMIT.fullmatch(self._revision) else _read_commit(self._pin_path)

    def others_commit(self) -> str | None:
        """Returns the commit at which another program last found the revision."""
        return _read_commit(self.folder / "refs" / self._revision)

    def pin(self, commit: str) -> None:
        """Records the commit, once it has files: the hub's tools take a ref to none for damage."""
        if self.snapshot_folder(commit).is_dir() and self.pinned_commit() is None:
            with suppress(OSError):
                self._pin_path.parent.mkdir(exist_ok=True)
            replace_if_writable(self._pin_path, commit.encode())

    def pinned_snapshot(self) -> Snapshot | None:
        """Returns the pinned commit's snapshot, if the hub's list of its files has been stored."""
        if (commit := self.pinned_commit()) and (paths := self.listing(commit)):
            return Snapshot(commit, self.snapshot_folder(commit), paths)
        return None

    def listing(self, commit: str) -> frozenset[str] | None:
        with suppress(OSError, ValueError, TypeError):
            return frozenset(json.loads(self._listing_path(commit).read_bytes()))
        return None

    def store_listing(self, commit: str, paths: Collection[str]) -> None:
        """Notes the commit's files, so that what it lacks is known offline too."""
        if self.snapshot_folder(commit).is_dir():
            replace_if_writable(self._listing_path(commit), json.dumps(sorted(paths)).encode())

    def snapshot_folder(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def _listing_path(self, commit: str) -> Path:
        return self.folder / f"trtserve-{commit}.json"


def _read_commit(ref: Path) -> str | None:
    try:
        text = ref.read_text("ascii").strip()
    except (OSError, ValueError):
        return None
    return text if COMMIT.fullmatch(text) else None
