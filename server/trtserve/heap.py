"""Sets how much freed memory glibc keeps.

Too little costs page faults, and too much escapes the books.
"""

import ctypes
import sys

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def bound_freed_heap() -> None:
    """Makes glibc give freed memory back soon.

    Left alone, it learns from one large body to keep tens of MiB for each thread.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2 << 20)


def keep_freed_heap() -> None:
    """Lets glibc reuse large blocks, since mapping each large body afresh would double its cost."""
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 8 << 20)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


def release_freed_heap() -> None:
    """Gives freed memory back to the system. It lets the GIL go, and takes milliseconds."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
