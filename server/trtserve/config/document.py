"""Reads a user's file as bytes or text, and says how a key in a file of settings is named."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from trtserve.errors import ConfigError
from trtserve.units import format_size

KeyPath = tuple[int | str, ...]

# Top-level keys that aren't settings: places to define anchors, and JSON's pointer for editors.
IGNORED_KEYS = r"^(x-|\.|\$schema$)"

MAX_CONFIG_BYTES = 1 << 20  # of one model
_MAX_BYTES = 256 << 20  # the largest tokenizers are an eighth of it
_MAX_SHOWN_PATH = 300


@contextmanager
def open_file(path: Path, *, allows_pipe: bool = False) -> Iterator[BinaryIO]:
    """Opens a regular file for reading. Any failure, in reading too, is a ConfigError.

    Opening a named pipe waits for a writer, for ever if there is none, so it is refused by default.
    """
    if "\0" in str(path):
        raise unreadable(path, "its name holds a NUL character")
    more_flags = 0 if allows_pipe else getattr(os, "O_NONBLOCK", 0)
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | more_flags)) as file:
            if not (allows_pipe or stat.S_ISREG(os.fstat(file.fileno()).st_mode)):
                raise unreadable(path, "it is not a regular file")
            yield file
    except OSError as error:
        raise unreadable(path, error.strerror or str(error)) from None


def read_bytes(path: Path, max_bytes: int = _MAX_BYTES, *, allows_pipe: bool = False) -> bytes:
    """Returns a file's content. One over the limit is refused without being read."""
    with open_file(path, allows_pipe=allows_pipe) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        # A pipe has no size, and nor has a file in /proc.
        content = file.read(size_bytes or max_bytes + 1) if size_bytes <= max_bytes else b""
    if max(size_bytes, len(content)) > max_bytes:
        raise too_large(path, max(size_bytes, len(content)), max_bytes)
    return content


def read_text(
    path: Path,
    errors: Literal["strict", "replace"] = "strict",
    max_bytes: int = _MAX_BYTES,
    *,
    allows_pipe: bool = False,
) -> str:
    """Returns a file's text, as `decode` gives it."""
    return decode(read_bytes(path, max_bytes, allows_pipe=allows_pipe), path, errors)


def decode(content: bytes, path: Path, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decodes a file as `json.loads` would: UTF-8, -16 or -32, with or without a mark."""
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8. Save the file as UTF-8") from None


def unreadable(path: Path, cause: str) -> ConfigError:
    """Returns the error for a file that can't be read, which stays short whatever its name."""
    shown = str(path).replace("\0", r"\0")
    if len(shown) > _MAX_SHOWN_PATH:
        shown = f"{shown[:_MAX_SHOWN_PATH]}..."
    return ConfigError(f"{shown}: can't be read: {cause}")


def too_large(path: Path, size_bytes: int, max_bytes: int) -> ConfigError:
    """Returns the error for a file that is larger than any of its kind should be."""
    return ConfigError(
        f"{path}: holds {format_size(size_bytes)}, and the most for such a file is "
        f"{format_size(max_bytes)}"
    )


def refuse_lfs_pointer(content: bytes, origin: object, expected: str | None = None) -> None:
    """Raises ConfigError if this is the stub that Git LFS leaves in a large file's place."""
    if not content.startswith(b"version https://git-lfs"):
        return
    if expected:
        raise ConfigError(f"{origin}: is a Git LFS pointer, not {expected}. Run `git lfs pull`")
    raise ConfigError(f"{origin}: is a Git LFS pointer. Run `git lfs pull` for the file")
