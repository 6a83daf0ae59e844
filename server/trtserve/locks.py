"""A lock between processes that says when it has to wait."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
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
