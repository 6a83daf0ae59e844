"""Repositories and files on the Hugging Face hub: hf://OWNER/REPO[@REVISION][/PATH].

All files of a repository's revision come from one commit: the first that it was resolved to.
"""

import logging
import posixpath
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from trtserve import cancellation
from trtserve.child import call_in_child
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.hub_cache import CachedRevision, Snapshot

logger = logging.getLogger(__name__)

SCHEME = "hf://"
ROOT = "."  # the path of a whole repository


@dataclass
class _Revision:
    """What this process knows of one revision of a repository."""

    snapshot: Snapshot | None = None
    absent_paths: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)  # so that it is resolved once


_revisions: dict[tuple[str, str], _Revision] = {}


@dataclass(frozen=True)
class HubFile:
    owner: str
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        pattern = r"([^/@]+)/([^/@]+)(?:@([^/]+))?(?:/(.*[^/])?)?"
        if (match := re.fullmatch(pattern, text.removeprefix(SCHEME))) is None:
            raise ConfigError(
                f"{text}: expected {SCHEME}OWNER/REPO[@REVISION], with /PATH to name one file"
            )
        return cls(match[1], match[2], match[3], match[4] or ROOT)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.repo_id}{revision}/{self.path}".removesuffix(f"/{ROOT}")

    @property
    def repo_id(self) -> str:
        return f"{self.owner}/{self.repo}"

    @property
    def snapshot(self) -> Snapshot | None:
        """The commit that its files come from. None until one of them has been looked for."""
        known = _revisions.get(self._repo_and_revision)
        return known.snapshot if known else None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    def beside(self, name: str) -> Self:
        """Returns the file at `name`, from this one's folder."""
        return self.at(posixpath.join(posixpath.dirname(self.path), name))

    def at(self, path: str) -> Self:
        """Returns the file at `path`, from the root of the same repository and commit."""
        return replace(self, path=posixpath.normpath(path))

    def fetch(self) -> Path:
        """Downloads the file, unless it is in the hub's cache, and returns its path there."""
        if path := self._download(is_optional=False):
            return path
        raise ConfigError(
            f"{self}: the hub has no such file in commit {self.commit}. Check its spelling, or "
            f"name a newer commit: {replace(self, revision='COMMIT')}"
        )

    def find(self) -> Path | None:
        """Fetches the file, or returns None if the commit is known to have no such file.

        If that can't be told, as with no network and no note in the cache, it raises.
        """
        return self._download(is_optional=True)

    def fetch_matching(self, patterns: Sequence[str], time_limit_s: float = 0) -> Snapshot:
        """Downloads the repository's files that match, and returns its snapshot, with its paths."""
        with self._revision_in_turn() as known:
            if (snapshot := known.snapshot) and snapshot.paths:
                wanted = (x for x in snapshot.paths if any(fnmatchcase(x, y) for y in patterns))
                if all((snapshot.folder / each).is_file() for each in wanted):
                    return snapshot
            snapshot = self._call_child("download_matching", patterns, time_limit_s=time_limit_s)
            return self._remember(known, snapshot)

    @property
    def _repo_and_revision(self) -> tuple[str, str]:
        return self.repo_id, unquote(self.revision or "main")

    @contextmanager
    def _revision_in_turn(self) -> Iterator[_Revision]:
        known = _revisions.setdefault(self._repo_and_revision, _Revision())
        # Only the first download is made alone, so that a slow one holds up no other model's.
        with nullcontext() if known.snapshot else cancellation.holding(known.lock):
            if not known.snapshot and (
                pinned := CachedRevision(*self._repo_and_revision).pinned_snapshot()
            ):
                self._remember(known, pinned)
            yield known

    def _remember(self, known: _Revision, snapshot: Snapshot) -> Snapshot:
        if known.snapshot is None:
            repo_id, revision = self._repo_and_revision
            logger.info(
                "%s%s@%s is pinned to commit %s", SCHEME, repo_id, revision, snapshot.commit
            )
        if known.snapshot is None or snapshot.paths:
            known.snapshot = snapshot
        return known.snapshot

    def _download(self, *, is_optional: bool) -> Path | None:
        path = posixpath.normpath(self.path)
        if path.partition("/")[0] in ("", "..") or "\0" in path:
            raise ConfigError(f"{self}: that path isn't inside the repository")
        with self._revision_in_turn() as known:
            if snapshot := known.snapshot:
                if (snapshot.folder / path).is_file():
                    return snapshot.folder / path
                if is_optional and (snapshot.lacks(path) or path in known.absent_paths):
                    return None
            found, is_present = self._call_child("download", path, is_optional)
            snapshot = self._remember(known, found)
            if is_present:
                return snapshot.folder / path
            known.absent_paths.add(path)
            return None

    def _call_child(self, function: str, *arguments: object, time_limit_s: float = 0) -> Any:
        """Downloads in a child, or the hub's client would stay in the server's memory for good."""
        try:
            return call_in_child(
                f"trtserve.repository.discovery.download:{function}",
                *self._repo_and_revision,
                self.commit,
                *arguments,
                activity="the download",
                time_limit_s=time_limit_s,
            )
        except TrtserveError as error:
            raise error.within(str(self)) from None
