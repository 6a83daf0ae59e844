"""For processes that share a cache: a lock that says when it waits, and a file replaced whole."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, awaited: str) -> Iterator[None]:
    from filelock import FileLock, Timeout  # a start that builds nothing takes no lock

    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("waiting for %s", awaited)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def replace_if_writable(path: Path, content: bytes) -> None:
    """For what only saves time, since the cache may be read-only. It needs no lock."""
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
