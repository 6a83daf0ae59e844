"""Fetches hub files, at the commit that their repository is pinned to. Only a child imports it."""

import errno
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from tqdm import tqdm

from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.discovery.hub_cache import COMMIT, CachedRevision, Snapshot, cache_folder
from trtserve.units import format_size

logger = logging.getLogger(__name__)

_FIRST_PATH = "config.json"  # by which a whole repository's commit is asked for
_PROGRESS_PERIOD_S = 5
_REFUSALS = (401, 403, 404)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def download(
    repo_id: str, revision: str, commit: str | None, path: str, is_optional: bool
) -> tuple[Snapshot, bool]:
    """Returns the repository's snapshot, and whether it has the file, which is then in the cache.

    `commit` is the one that the parent has been given before. Only for an optional file are the
    cache's notes of what the hub lacks believed without asking.
    """
    with _opened(repo_id, revision) as repository:
        commit = commit or repository.resolve(path)
        is_present = repository.fetch(commit, path, is_optional)
        return repository.pinned(commit), is_present


def download_matching(
    repo_id: str, revision: str, commit: str | None, patterns: Sequence[str]
) -> Snapshot:
    """Lists a repository's files, and fetches those that match."""
    with _opened(repo_id, revision) as repository:
        commit = commit or repository.resolve(_FIRST_PATH)
        try:
            paths = repository.list_files(commit)
        except Exception as error:
            folder = repository.cached.snapshot_folder(commit)
            if _status(error) in _REFUSALS or not (folder / _FIRST_PATH).is_file():
                raise
            # Another program has filled the cache, which must then do without the hub.
            cached = (x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
            return Snapshot(commit, folder, frozenset(cached), is_assumed=True)
        for path in sorted(paths):
            is_wanted = any(fnmatchcase(path, each) for each in patterns)
            if is_wanted and not repository.fetch(commit, path, is_optional=False):
                raise ValueError(f"the hub lists {path}, and doesn't have it")
        return repository.pinned(commit)


@contextmanager
def _opened(repo_id: str, revision: str) -> Iterator["_Repository"]:
    """Gives the repository, and turns any failure into one that says what to do."""
    # Its warnings would quote errors as they are, and those may quote the token.
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    try:
        validate_repo_id(repo_id)
        yield _Repository(repo_id, revision)
    except Exception as error:  # its HTTP library's errors come through unwrapped
        raise _explained(error, repo_id, revision) from None


def _explained(error: Exception, repo_id: str, revision: str) -> TrtserveError:
    causes: list[BaseException] = [error, *filter(None, [error.__cause__])]
    log_in = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
    if isinstance(error, ConfigError):
        return error
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{repo_id}"
        return ConfigError(f"the repository is gated. Accept its terms at {page}, and {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return _no_revision(revision)
    if isinstance(error, errors.HFValidationError):
        return ConfigError(f"that is no repository's name: {_first_line(error)}")
    if isinstance(error, errors.HfHubHTTPError) and _status(error) in _REFUSALS:
        return ConfigError(
            f"the hub has no such repository, or doesn't show it (HTTP {_status(error)}). Check "
            f"its spelling. If it is private, {log_in}"
        )
    if any(isinstance(each, errors.OfflineModeIsEnabled) for each in causes):
        cause = f"HF_HUB_OFFLINE is set, and the hub's cache in {cache_folder()} lacks it"
    elif getattr(error, "errno", 0) in _NO_ROOM or "No space left" in str(error):  # Xet's words
        cause = f"the disk that holds {cache_folder()} has no room. Free some, or set HF_HOME"
    elif isinstance(error, OSError) and error.filename:
        cause = f"{error.filename} can't be written: {error.strerror}. Mend that, or set HF_HOME"
    else:
        cause = f"{_first_line(causes[-1])}. Try again when {constants.ENDPOINT} is in reach"
    return TrtserveError(f"can't be downloaded: {cause}")


class _Repository:
    """One revision of a repository, on the hub."""

    def __init__(self, repo_id: str, revision: str) -> None:
        self.cached = CachedRevision(repo_id, revision)
        self._id = repo_id
        self._revision = revision
        self._paths: frozenset[str] | None = None

    def resolve(self, path: str) -> str:
        """Returns the pinned commit; failing that, the cached file's; failing that, the hub's."""
        if pinned := self.cached.pinned_commit():
            return pinned
        cached = self.cached.others_commit()
        if cached and (self.cached.snapshot_folder(cached) / path).is_file():
            return cached
        try:
            return self._ask_for_commit(path)
        except Exception:
            if cached is None:
                raise
            return cached

    def list_files(self, commit: str) -> frozenset[str]:
        if (paths := self._known_paths(commit)) is None:
            paths = self._paths = frozenset(x.rfilename for x in self._info(commit).siblings or ())
        return paths

    def fetch(self, commit: str, path: str, is_optional: bool) -> bool:
        """Downloads a file.

        Returns False if the commit lacks it, and raises if that can't be told.
        """
        cached = hub.try_to_load_from_cache(self._id, path, revision=commit)
        if isinstance(cached, str):
            return True
        if is_optional and (cached is not None or self._lacks(commit, path)):
            return False
        self._remove_leftovers()
        try:
            hub.hf_hub_download(self._id, path, revision=commit, tqdm_class=_progress_of(self._id))
            is_present = True
        except errors.RemoteEntryNotFoundError:
            is_present = False
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):  # a mirror's 403, say
                self._try_listing(commit)
            if self._lacks(commit, path):
                return False
            raise
        self._try_listing(commit)
        return is_present

    def pinned(self, commit: str) -> Snapshot:
        """Records the commit and its files for later starts, and returns its snapshot."""
        self.cached.pin(commit)
        if (paths := self._known_paths(commit)) and self.cached.listing(commit) is None:
            self.cached.store_listing(commit, paths)
        return Snapshot(commit, self.cached.snapshot_folder(commit), paths or None)

    def _ask_for_commit(self, path: str) -> str:
        try:
            url = hub.hf_hub_url(self._id, path, revision=self._revision)
            commit = hub.get_hf_file_metadata(url).commit_hash
        except errors.HfHubHTTPError as error:
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            commit = commit or self._info(self._revision).sha
        if commit is None or not COMMIT.fullmatch(commit):
            raise ValueError(f"{constants.ENDPOINT} names no commit for '{self._revision}'")
        return commit

    def _info(self, revision: str) -> hub.ModelInfo:
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            return hub.model_info(self._id, revision=revision, timeout=timeout_s)
        except errors.HfHubHTTPError as error:
            # A mirror's refusal needn't say whether it lacks the repository or the revision.
            if type(error) is errors.HfHubHTTPError and _status(error) == 404:
                hub.model_info(self._id, timeout=timeout_s)
                raise _no_revision(revision) from None
            raise

    def _lacks(self, commit: str, path: str) -> bool:
        return path not in (self._known_paths(commit) or {path})

    def _known_paths(self, commit: str) -> frozenset[str] | None:
        self._paths = self._paths or self.cached.listing(commit)
        if self._paths is None:
            # `hf download` leaves a listing too, in the library's releases that can read one.
            with suppress(Exception):
                files = hub.get_cached_repo_tree(self._id, revision=commit)
                self._paths = frozenset(each.path for each in files)
        return self._paths

    def _try_listing(self, commit: str) -> None:
        with suppress(Exception):  # a mirror may serve files and nothing else
            self.list_files(commit)

    def _remove_leftovers(self) -> None:
        """Removes what killed downloads have left, which no later one would go on with.

        A download that is under way holds its blob's lock.
        """
        folder = self.cached.folder
        for path in folder.glob("blobs/*.*.incomplete"):
            lock = folder.parent / ".locks" / folder.name / f"{path.name.partition('.')[0]}.lock"
            with suppress(OSError), FileLock(lock, blocking=False):
                path.unlink()


def _progress_of(repo_id: str) -> Any:
    """Returns a progress bar that writes to the log, and only of downloads that take a while."""

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            options.update(delay=1, mininterval=_PROGRESS_PERIOD_S, miniters=1)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(**options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total:
                done, size = 100 * self.n // self.total, format_size(int(self.total))
                logger.info("downloading %s: %s: %d%% of %s", repo_id, self.desc, done, size)

    return Progress


def _no_revision(revision: str) -> ConfigError:
    return ConfigError(
        f"the repository has no revision {revision!r}. Name one of its branches, tags or commits"
    )


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _first_line(error: BaseException) -> str:
    """Returns an error's own words, unless they may quote the token, as a header's fault does."""
    text, token = str(error), hub.get_token()
    if "Bearer" in text or "authorization" in text.lower() or (token and token in text):
        return "the hub's token can't be used. Check HF_TOKEN"
    return text.partition("\n")[0].rstrip(".") or type(error).__name__
