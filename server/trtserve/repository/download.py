"""The child process that fetches one hub file: download REPO PATH [REVISION].

It prints the file's local path, or why there is none, and its exit status tells which.
"""

import os
import sys
import threading

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from trtserve.errors import ConfigError, TrtserveError


def download(repo_id: str, path: str, revision: str | None = None) -> str:
    try:
        cached = try_to_load_from_cache(repo_id, path, revision=revision)
        return (
            cached if isinstance(cached, str) else hf_hub_download(repo_id, path, revision=revision)
        )
    except (
        errors.HFValidationError,
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise ConfigError(
            "the hub has no such file. Check its spelling, and for a private or gated model run "
            f"`hf auth login`. The hub says: {_first_line(error)}"
        ) from None
    except Exception as error:  # its HTTP library's errors come through unwrapped
        raise TrtserveError(f"can't be downloaded: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this returns when it has gone
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        print(download(*sys.argv[1:]))
    except TrtserveError as failure:
        print(failure)
        sys.exit(failure.exit_status)
