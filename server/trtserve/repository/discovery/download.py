"""Fetches one hub file, at the commit that its repository is pinned to. Only a child imports it.

The pin is a ref of ours in the hub's cache, beside those that other programs move. So it travels
with the files, `hf cache prune` keeps what it names, and `hf cache rm` removes both.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from trtserve.errors import ConfigError, TrtserveError
from trtserve.locks import replace_if_writable
from trtserve.repository.discovery.hub import Snapshot

_COMMIT = re.compile("[0-9a-f]{40}")


def download(
    repo_id: str, path: str, revision: str, commit: str | None, is_optional: bool
) -> tuple[Snapshot, bool]:
    """Returns the repository's snapshot, and whether it has the file, which is then in the cache.

    `commit` is the one that the parent has been given before. Only for an optional file are the
    cache's notes of what the hub lacks believed without asking.
    """
    try:
        repository = _Repository(repo_id, revision)
        commit = commit or repository.resolve(path)
        is_present = repository.fetch(commit, path, is_optional)
        repository.pin(commit)
        return repository.snapshot(commit), is_present
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise ConfigError(
            "the hub has no such file. Check its spelling, and for a private or gated model run "
            f"`hf auth login`. The hub says: {_first_line(error)}"
        ) from None
    except Exception as error:  # its HTTP library's errors come through unwrapped
        raise TrtserveError(f"can't be downloaded: {_first_line(error)}") from None


class _Repository:
    """One revision of a repository, in the hub's cache."""

    def __init__(self, repo_id: str, revision: str) -> None:
        self._id = repo_id
        self._revision = revision
        name = repo_folder_name(repo_id=repo_id, repo_type="model")
        self._folder = Path(constants.HF_HUB_CACHE).resolve() / name
        self._pin_path = self._folder / "refs" / f"trtserve@{quote(revision, safe='')}"

    def resolve(self, path: str) -> str:
        """Returns the pinned commit; failing that, the cached file's; failing that, the hub's."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        if pinned := _read_commit(self._pin_path):
            return pinned
        cached = _read_commit(self._folder / "refs" / self._revision)
        if cached and (self._snapshot_folder(cached) / path).is_file():
            return cached
        try:
            return self._ask_for_commit(path)
        except Exception:
            if cached is None:
                raise
            return cached

    def fetch(self, commit: str, path: str, is_optional: bool) -> bool:
        """Downloads a file.

        Returns False if the commit lacks it, and raises if that can't be told.
        """
        cached = hub.try_to_load_from_cache(self._id, path, revision=commit)
        if isinstance(cached, str):
            return True
        if is_optional and (cached is not None or self.snapshot(commit).lacks(path)):
            return False
        try:
            hub.hf_hub_download(self._id, path, revision=commit)
            is_present = True
        except errors.RemoteEntryNotFoundError:
            is_present = False
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):  # a mirror's 403, say
                self._store_listing(commit)
            if self.snapshot(commit).lacks(path):
                return False
            raise
        self._store_listing(commit)
        return is_present

    def pin(self, commit: str) -> None:
        """Records the commit, once it has files: the hub's tools take a ref to none for damage."""
        if commit == self._revision or not self._snapshot_folder(commit).is_dir():
            return
        if _read_commit(self._pin_path) is None:
            with suppress(OSError):
                self._pin_path.parent.mkdir(exist_ok=True)
            replace_if_writable(self._pin_path, commit.encode())

    def snapshot(self, commit: str) -> Snapshot:
        return Snapshot(commit, self._snapshot_folder(commit), self._listing(commit))

    def _ask_for_commit(self, path: str) -> str:
        try:
            url = hub.hf_hub_url(self._id, path, revision=self._revision)
            commit = hub.get_hf_file_metadata(url).commit_hash
        except errors.HfHubHTTPError as error:
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            if commit is None:
                commit = hub.model_info(self._id, revision=self._revision).sha
        if commit is None or not _COMMIT.fullmatch(commit):
            raise ValueError(f"{constants.ENDPOINT} names no commit for '{self._revision}'")
        return commit

    def _listing(self, commit: str) -> frozenset[str] | None:
        with suppress(OSError, ValueError, TypeError):
            return frozenset(json.loads(self._listing_path(commit).read_bytes()))
        # `hf download` leaves a listing too, in those releases of the library that can read one.
        with suppress(Exception):
            files = hub.get_cached_repo_tree(self._id, revision=commit)
            return frozenset(each.path for each in files)
        return None

    def _store_listing(self, commit: str) -> None:
        """Notes the commit's files, so that what it lacks is known offline too.

        Called only when the hub has just answered, since this call has no timeout.
        """
        if self._listing(commit) is None:
            with suppress(Exception):  # a mirror may serve files and nothing else
                if paths := hub.list_repo_files(self._id, revision=commit):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    replace_if_writable(self._listing_path(commit), json.dumps(paths).encode())

    def _listing_path(self, commit: str) -> Path:
        return self._folder / f"trtserve-{commit}.json"

    def _snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit


def _read_commit(ref: Path) -> str | None:
    try:
        text = ref.read_text("ascii").strip()
    except (OSError, ValueError):
        return None
    return text if _COMMIT.fullmatch(text) else None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
