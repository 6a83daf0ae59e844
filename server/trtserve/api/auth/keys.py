"""The file of API keys. A key is kept only as its digest, and never appears in a message."""

import hashlib
import hmac
import logging
import time
from enum import IntEnum
from pathlib import Path

from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.config.document import read_text
from trtserve.errors import ConfigError

logger = logging.getLogger(__name__)

_RECHECK_S = 0.02


class Role(IntEnum):
    """What a key allows. Each role may do all that those below it may."""

    NONE = 0
    INFER = 1
    ADMIN = 2


class KeyFile:
    """Holds a file's keys, and reads it again when it changes. Only the event loop calls it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps, self._checked_s = stamps([path]), time.monotonic()
        self._unreadable_stamps: Stamps = {}
        self._keys, faults = _read(path)
        if faults or not self._keys:
            raise ConfigError("\n".join(faults) or f"{path}: holds no key. Add a line `infer KEY`")

    def role_of(self, key: bytes) -> Role:
        is_due = time.monotonic() - self._checked_s > _RECHECK_S
        role = Role.NONE if is_due else self._look_up(key)
        if role is Role.NONE:  # it may be new
            self.refresh()
            role = self._look_up(key)
        return role

    def _look_up(self, key: bytes) -> Role:
        """Returns a key's role. It takes as long whichever key matches, or how much of one."""
        digest = hashlib.sha256(key).digest()
        return Role(
            max([0, *(role * hmac.compare_digest(digest, own) for own, role in self._keys)])
        )

    def refresh(self, *, is_quiet: bool = False) -> None:
        """Reads the file again if it has changed.

        A bad line mustn't keep a removed key alive, so the good lines count.
        """
        self._checked_s = time.monotonic()
        if (found := stamps([self._path])) == self._stamps:
            return
        try:
            self._keys, faults = _read(self._path)
        except ConfigError as error:  # it is tried again: the server may be out of descriptors
            if found != self._unreadable_stamps and not is_quiet:
                logger.error("%s. The keys stay as they were", error)
            self._unreadable_stamps = found
            return
        self._stamps, self._unreadable_stamps = found, {}
        if is_quiet:
            return
        for fault in faults:
            logger.error("%s. It is passed over", fault)
        logger.info("%s: read again; it has %d keys", self._path, len(self._keys))


def _read(path: Path) -> tuple[list[tuple[bytes, Role]], list[str]]:
    keys, faults = read_keys(path)
    return [(hashlib.sha256(key.encode()).digest(), role) for key, role in keys], faults


def read_keys(path: Path) -> tuple[list[tuple[str, Role]], list[str]]:
    """Returns the keys as they are written, and what is wrong with the other lines."""
    keys, faults = [], []
    # A byte of another encoding spoils only its own line, and a comment not at all.
    text = read_text(path, errors="replace", allows_pipe=True)
    for number, line in enumerate(text.splitlines(), start=1):
        words = line.split()
        words = words[
            : next((i for i, word in enumerate(words) if word[0] == "#" and i != 1), None)
        ]
        if len(words) == 2 and words[0].lower() in ("infer", "admin") and words[1].isascii():
            keys.append((words[1], Role[words[0].upper()]))
        elif words:
            faults.append(f"{path}:{number}: expected `infer KEY` or `admin KEY`, in ASCII")
    return keys, faults
