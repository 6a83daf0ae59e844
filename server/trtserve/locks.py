"""Lets threads and processes share a cache: a lock on a file, and a file replaced whole."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtserve import cancellation

logger = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, awaited: str) -> Iterator[None]:
    """Holds a file lock, against other threads too. The wait for it can be cancelled."""
    from filelock import FileLock, Timeout  # a start that builds nothing takes no lock

    lock = FileLock(path)
    with suppress(Timeout):
        lock.acquire(blocking=False)
    if not lock.is_locked:
        logger.info("waiting for %s", awaited)
    while not lock.is_locked:
        cancellation.check()
        with suppress(Timeout):
            lock.acquire(cancellation.POLL_S)
    try:
        yield
    finally:
        lock.release()


def replace_if_writable(path: Path, content: bytes) -> None:
    """Replaces a file whole, with no lock. It may fail silently."""
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    with suppress(OSError):
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
