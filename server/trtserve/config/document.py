"""A file of settings in any format: its text, and how a key in it is named."""

import codecs
from pathlib import Path
from typing import Literal

from trtserve.errors import ConfigError

KeyPath = tuple[int | str, ...]

# Top-level keys that aren't settings: places to define anchors, and JSON's pointer for editors.
IGNORED_KEYS = r"^(x-|\.|\$schema$)"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None


def read_text(path: Path, errors: Literal["strict", "replace"] = "strict") -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    content = read_bytes(path)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8. Save the file as UTF-8") from None
