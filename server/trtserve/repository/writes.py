"""Tells whether a file may still be being written, when its size and times no longer change.

They don't show a writer that has paused, nor every write through a memory map.
"""

import os
import signal
import sys
import zlib
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from trtserve.config.document import open_file
from trtserve.errors import ConfigError

_BLOCK_BYTES = 4096
_SAMPLED_BLOCKS = 64
_END_BYTES = 8
# These refuse a lease whenever their server hasn't delegated the file, writer or no writer.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb")


class Sign(Enum):
    """What suggests that a file isn't finished, in words that follow its name."""

    OPEN = "is open for writing"
    HOLES = "has parts that were never written"
    ZEROS = "has runs of zeros, as a file has that was sized first"


class Probe(NamedTuple):
    digest: int = 0  # of blocks spread over the file
    sign: Sign | None = None


def probe(path: Path) -> Probe:
    """Looks at a file, reading a bounded part of it. One that can't be read shows no sign."""
    with suppress(ConfigError), open_file(path) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        is_open, has_holes = _has_writer(file, path), _has_holes(file, size_bytes)
        last = max(size_bytes - _BLOCK_BYTES, 0)
        digest, block, has_zeros = 0, b"", False
        for start in (*range(0, last, max(last // _SAMPLED_BLOCKS, _BLOCK_BYTES)), last):
            file.seek(start)
            block = file.read(_BLOCK_BYTES)
            digest = zlib.crc32(block, digest)
            has_zeros = has_zeros or (bool(block) and not any(block))
        if is_open or has_holes:
            return Probe(digest, Sign.OPEN if is_open else Sign.HOLES)
        return Probe(digest, Sign.ZEROS if has_zeros or block.endswith(bytes(_END_BYTES)) else None)
    return Probe()


def _has_holes(file: BinaryIO, size_bytes: int) -> bool:
    with suppress(OSError, AttributeError):  # an empty file, or a system that can't tell
        return file.seek(0, os.SEEK_HOLE) < size_bytes
    return False


def _has_writer(file: BinaryIO, path: Path) -> bool:
    """Asks Linux for a read lease, which it refuses while the file is open or mapped for writing.

    That sees writers in other containers too. It needs the file's owner, or CAP_LEASE.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # A writer that came during the lease would send SIGIO, which ends a process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return not _file_system_of(path).startswith(_NETWORK_FILE_SYSTEMS)
    except OSError:
        return False
    return False


def _file_system_of(path: Path) -> str:
    real = Path(os.path.realpath(path))
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    return next((mounts[each] for each in (real, *real.parents) if each in mounts), "")
