"""Fetches one hub file. Only a child process imports it."""

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from trtserve.errors import ConfigError, TrtserveError


def download(repo_id: str, path: str, revision: str | None, is_optional: bool) -> str:
    """The cache also notes what the hub lacks. Only for an optional file is that believed."""
    try:
        cached = try_to_load_from_cache(repo_id, path, revision=revision)
        if is_optional and cached is not None and not isinstance(cached, str):
            raise ConfigError("the hub has no such file")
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
    except ConfigError:
        raise
    except Exception as error:  # its HTTP library's errors come through unwrapped
        raise TrtserveError(f"can't be downloaded: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
