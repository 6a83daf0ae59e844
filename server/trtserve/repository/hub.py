"""Files on the Hugging Face hub: hf://OWNER/REPO[@REVISION]/PATH."""

import posixpath
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE
from typing import Self
from urllib.parse import unquote

from trtserve.errors import ConfigError, TrtserveError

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
        """Downloads it once, with a progress bar on a terminal. The hub is not asked again.

        In a child process, or the hub's client would stay in the server's memory for good.
        """
        command = [sys.executable, "-P", "-X", "utf8", "-m", "trtserve.repository.download"]
        command += [f"{self.owner}/{self.repo}", self.path]
        if self.revision:
            command.append(unquote(self.revision))
        # The child is out of Ctrl-C's reach, and ends when its standard input does: with us.
        with subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, encoding="utf-8", start_new_session=True
        ) as child:
            assert child.stdout is not None
            answer = child.stdout.read().strip().rpartition("\n")[2]
            child.wait()
        if child.returncode:
            kind = ConfigError if child.returncode == ConfigError.exit_status else TrtserveError
            raise kind(f"{self}: {answer or 'the download was interrupted'}")
        return Path(answer)
