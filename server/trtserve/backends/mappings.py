"""Cuts this process's memory loose from a file that a library has mapped.

Once a mapped file is truncated, as `cp` does before it writes, touching its pages ends the process
with SIGBUS. Once it is overwritten, they hold other bytes.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

from trtserve.errors import OutOfMemoryError

# So much is held twice at a time.
_STEP_BYTES = 4 << 20
_MREMAP_MAY_MOVE_TO_FIXED = 3
_MAP_FAILED = c_void_p(-1).value


def detach_mappings(path: Path) -> None:
    """Replaces each mapping of the file by a copy at the same address, in memory of our own.

    No other thread may write to them meanwhile. It works on Linux. Windows needs none of it, since
    a mapped file can't be truncated there.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
    libc.mprotect.argtypes = libc.madvise.argtypes = c_void_p, c_size_t, c_int
    libc.munmap.argtypes = c_void_p, c_size_t
    libc.mmap.restype = libc.mremap.restype = c_void_p
    writable, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    for start, end, protection in _readable_mappings(path):
        for address in range(start, end, _STEP_BYTES):
            size_bytes = min(_STEP_BYTES, end - address)
            copy = libc.mmap(None, size_bytes, writable, private, -1, 0)
            if copy == _MAP_FAILED:
                raise OutOfMemoryError(f"the host refused {size_bytes} bytes of memory")
            libc.madvise(copy, size_bytes, mmap.MADV_HUGEPAGE)  # for fewer page faults
            ctypes.memmove(copy, address, size_bytes)
            # A security policy may forbid making it executable. Then the file stays mapped.
            move = copy, size_bytes, size_bytes, _MREMAP_MAY_MOVE_TO_FIXED, address
            if libc.mprotect(copy, size_bytes, protection) or libc.mremap(*move) == _MAP_FAILED:
                libc.munmap(copy, size_bytes)


def _readable_mappings(path: Path) -> Iterator[tuple[int, int, int]]:
    """Yields the start, end and protection of each readable mapping of the file."""
    name = os.fsencode(path.resolve()).replace(b"\n", rb"\012")
    bits = mmap.PROT_READ, mmap.PROT_WRITE, mmap.PROT_EXEC
    for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
        if line.endswith(b" " + name):
            addresses, permissions = line.decode("latin-1").split()[:2]
            start, end = (int(each, 16) for each in addresses.split("-"))
            if permissions.startswith("r"):
                allowed = zip(bits, permissions, strict=False)
                yield start, end, sum(bit for bit, letter in allowed if letter != "-")
