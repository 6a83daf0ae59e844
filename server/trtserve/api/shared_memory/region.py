"""One stretch of a POSIX shared-memory object, and the copies into and out of it.

Its owner may shrink the object at any moment, and touching a mapping beyond its file's end gives
SIGBUS. So only the kernel touches it, which reports an error instead. Reads use `preadv`. Writes go
through a mapping, since `pwrite` would grow a file that has been shrunk.
"""

import ctypes
import errno
import mmap
import os
import stat
from contextlib import ExitStack, suppress

import numpy as np

from trtserve.errors import InvalidRequestError, UnavailableError
from trtserve.protocol.json_data import show

_FOLDER = "/dev/shm"  # where `shm_open` keeps its objects, on Linux
_MAX_KEY_BYTES = 255
_TRITONS_OWN = "triton_python_backend_shm_region_"  # a Triton on this host keeps its state there
_PIPE_BYTES = 1 << 16
_OUT_OF_ROOM = errno.EMFILE, errno.ENFILE, errno.ENOMEM

_Span = ctypes.c_size_t * 2  # a `struct iovec`
_process_vm_readv = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
if _process_vm_readv:
    _process_vm_readv.restype = ctypes.c_ssize_t
    _process_vm_readv.argtypes = ctypes.c_int, *(_Span, ctypes.c_ulong) * 2, ctypes.c_ulong


class Region:
    """Holds the object open, so removing its name changes nothing. It takes two descriptors.

    Offsets count from the region's start. No copy may be under way when it is closed.
    """

    def __init__(self, name: str, key: str, offset: int, size_bytes: int) -> None:
        self.name, self.key, self.offset, self.size_bytes = name, key, offset, size_bytes
        self._lead_bytes = offset % mmap.ALLOCATIONGRANULARITY  # a mapping begins at a page
        path, flags = _path_of(name, key), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            with ExitStack() as undo:
                self._file = os.open(path, flags)
                undo.callback(os.close, self._file)
                self._mapping = self._map()
                undo.pop_all()
        except OSError as error:
            kind = UnavailableError if error.errno in _OUT_OF_ROOM else InvalidRequestError
            raise kind(
                f"Unable to open shared memory region: '{key}': {error.strerror}. The server must "
                "be on the caller's host, share its IPC namespace, and be allowed to write there"
            ) from None

    def _map(self) -> mmap.mmap:
        found = os.fstat(self._file)
        lead = f"failed to register shared memory region '{self.name}': invalid args"
        if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
            raise InvalidRequestError(f"{lead}: '{self.key}' is no plain shared-memory object")
        if self.size_bytes and self.offset + self.size_bytes <= found.st_size:
            with suppress(ValueError):  # it has been shrunk just now
                start = self.offset - self._lead_bytes
                return mmap.mmap(self._file, self._lead_bytes + self.size_bytes, offset=start)
        raise InvalidRequestError(
            f"{lead}: got {self.size_bytes} bytes from offset {self.offset}, expected one or more "
            f"within the {found.st_size} of '{self.key}'"
        )

    def require_within(self, offset: int, size_bytes: int) -> None:
        """Raises, in Triton's words, unless that stretch lies inside the region."""
        if offset + size_bytes <= self.size_bytes:
            return
        sizes = f"got {size_bytes} bytes from offset {offset}, and it has {self.size_bytes}"
        if offset >= self.size_bytes:
            lead = "Invalid offset"
        elif offset + size_bytes >= 1 << 64:
            lead = "Integer overflow detected: byte_size + offset"
        else:
            lead = "Invalid offset + byte size"
        raise InvalidRequestError(f"{lead} for shared memory region: '{self.name}': {sizes}")

    def read(self, offset: int, target: memoryview) -> None:
        """Fills `target`, a view of bytes."""
        self.require_within(offset, len(target))
        if os.preadv(self._file, [target], self.offset + offset) != len(target):
            raise self._shrunk()

    def write(self, offset: int, source: memoryview) -> None:
        """Writes `source`, a view of bytes. If that fails, a part of it may have been written."""
        self.require_within(offset, len(source))
        start = self._lead_bytes + offset
        with memoryview(self._mapping)[start : start + len(source)] as target:
            is_whole = _copy(source, target)
        # What lies past the file's end, in its last page, takes a write without an error.
        if os.fstat(self._file).st_size < self.offset + offset + len(source):
            raise self._shrunk()
        if not is_whole:
            raise UnavailableError(
                f"shared memory region '{self.name}' can't be written: its file system is full, "
                "or it was shrunk meanwhile"
            )

    def close(self) -> None:
        """Closes it. That takes long if it frees a large object, whose name has been removed."""
        self._mapping.close()
        os.close(self._file)

    def _shrunk(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"shared memory region '{self.name}' has been shrunk since it was registered"
        )


def _path_of(name: str, key: str) -> str:
    lead, file = f"cannot register shared memory region '{name}'", key.lstrip("/")
    is_short = len(key.encode()) <= _MAX_KEY_BYTES + 1
    if not is_short or file in ("", ".", "..") or "/" in file or not file.isprintable():
        raise InvalidRequestError(
            f"{lead} - invalid shm key {show(key)}, expected a name such as '/frames', with no "
            "other slash"
        )
    if file.startswith(_TRITONS_OWN):
        raise InvalidRequestError(
            f"{lead} with key '{key}' as the key contains the reserved prefix '{_TRITONS_OWN}'"
        )
    return f"{_FOLDER}/{file}"


def _copy(source: memoryview, target: memoryview) -> bool:
    """Has the kernel copy within this process. Returns whether all of `target` was there."""
    if _process_vm_readv:
        copied: int = _process_vm_readv(os.getpid(), _span(target), 1, _span(source), 1, 0)
        if copied >= 0 or ctypes.get_errno() == errno.EFAULT:
            return copied == len(source)
    return _copy_through_pipe(source, target)


def _span(view: memoryview) -> ctypes.Array[ctypes.c_size_t]:
    return _Span(np.frombuffer(view, np.uint8).ctypes.data, len(view))


def _copy_through_pipe(source: memoryview, target: memoryview) -> bool:
    """Copies twice, for a sandbox that forbids `process_vm_readv`."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)  # a pipe may hold as little as one page
        start = 0
        while start < len(source):
            size_bytes = os.write(writer, source[start : start + _PIPE_BYTES])
            with target[start : start + size_bytes] as piece:
                if os.readv(reader, [piece]) != size_bytes:
                    return False
            start += size_bytes
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True
