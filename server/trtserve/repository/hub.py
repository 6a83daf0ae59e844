"""Files on the Hugging Face hub: hf://OWNER/REPO[@REVISION]/PATH."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from trtserve.child import call_in_child
from trtserve.errors import ConfigError, TrtserveError

SCHEME = "hf://"

_fetched: dict["HubFile", Path] = {}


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

    def fetch(self, *, is_optional: bool = False) -> Path:
        """Downloads it once, with a progress bar on a terminal. The hub is not asked again.

        In a child process, or the hub's client would stay in the server's memory for good.
        """
        if (known := _fetched.get(self)) and known.exists():
            return known
        revision = self.revision and unquote(self.revision)
        try:
            path = call_in_child(
                "trtserve.repository.download:download",
                f"{self.owner}/{self.repo}",
                self.path,
                revision,
                is_optional,
                activity="the download",
            )
        except TrtserveError as error:
            raise error.within(str(self)) from None
        _fetched[self] = Path(path)
        return _fetched[self]
