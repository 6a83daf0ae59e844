"""Files on the Hugging Face hub: hf://OWNER/REPO[@REVISION]/PATH.

All files of a repository's revision come from one commit: the first that it was resolved to.
"""

import logging
import posixpath
import re
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from trtserve import cancellation
from trtserve.child import call_in_child
from trtserve.errors import ConfigError, TrtserveError

logger = logging.getLogger(__name__)

SCHEME = "hf://"


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in the hub's cache."""

    commit: str
    folder: Path  # which holds the files that have been downloaded
    paths: frozenset[str] | None  # all that the commit has, if the hub has listed them

    def lacks(self, path: str) -> bool:
        return self.paths is not None and path not in self.paths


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
        match = re.fullmatch(r"([^/@]+)/([^/@]+)(?:@([^/]+))?/(.*[^/])", text.removeprefix(SCHEME))
        if match is None:
            raise ConfigError(f"{text}: expected {SCHEME}OWNER/REPO[@REVISION]/PATH, naming a file")
        return cls(match[1], match[2], match[3], match[4])

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.owner}/{self.repo}{revision}/{self.path}"

    @property
    def commit(self) -> str | None:
        """The commit that its files come from. None until one of them has been looked for."""
        known = _revisions.get(self._repo_and_revision)
        return known.snapshot.commit if known and known.snapshot else None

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

    @property
    def _repo_and_revision(self) -> tuple[str, str]:
        return f"{self.owner}/{self.repo}", unquote(self.revision or "main")

    def _download(self, *, is_optional: bool) -> Path | None:
        path = posixpath.normpath(self.path)
        if path.partition("/")[0] in ("", "..") or "\0" in path:
            raise ConfigError(f"{self}: that path isn't inside the repository")
        known = _revisions.setdefault(self._repo_and_revision, _Revision())
        # Only the first download is made alone, so that a slow one holds up no other model's.
        with nullcontext() if known.snapshot else cancellation.holding(known.lock):
            if snapshot := known.snapshot:
                if (snapshot.folder / path).is_file():
                    return snapshot.folder / path
                if is_optional and (snapshot.lacks(path) or path in known.absent_paths):
                    return None
            known.snapshot, is_present = self._call_child(path, is_optional)
            if snapshot is None:
                repo_id, revision = self._repo_and_revision
                commit = known.snapshot.commit
                logger.info("%s%s@%s is pinned to commit %s", SCHEME, repo_id, revision, commit)
            if is_present:
                return known.snapshot.folder / path
            known.absent_paths.add(path)
            return None

    def _call_child(self, path: str, is_optional: bool) -> tuple[Snapshot, bool]:
        """Downloads in a child, or the hub's client would stay in the server's memory for good."""
        repo_id, revision = self._repo_and_revision
        try:
            answer: tuple[Snapshot, bool] = call_in_child(
                "trtserve.repository.discovery.download:download",
                repo_id,
                path,
                revision,
                self.commit,
                is_optional,
                activity="the download",
            )
        except TrtserveError as error:
            raise error.within(str(self)) from None
        return answer
