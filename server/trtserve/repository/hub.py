"""Files on the Hugging Face hub: hf://OWNER/REPO[@REVISION]/PATH."""

import logging
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from trtserve.errors import ConfigError, TrtserveError

logger = logging.getLogger(__name__)

SCHEME = "hf://"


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

    def beside(self, name: str) -> Self:
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), name))

    def fetch(self) -> Path:
        """Downloads it once, with a progress bar. After that the hub is not asked again."""
        # Imported late: it is slow to import, and most servers never need it.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repo_id, revision = f"{self.owner}/{self.repo}", self.revision and unquote(self.revision)
        try:
            cached = try_to_load_from_cache(repo_id, self.path, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
            logger.info("downloading %s", self)
            return Path(hf_hub_download(repo_id, self.path, revision=revision))
        except (
            errors.HFValidationError,
            errors.RemoteEntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ) as error:
            raise ConfigError(
                f"{self}: the hub has no such file. Check its spelling, and for a private or "
                f"gated model run `hf auth login`. The hub says: {_first_line(error)}"
            ) from None
        except Exception as error:  # its HTTP library's errors come through unwrapped
            raise TrtserveError(f"{self}: can't be downloaded: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
