"""One stretch of a POSIX shared-memory object, and the copies into and out of it.

Its owner may shrink the object at any moment, and touching a mapping beyond its file's end gives
SIGBUS. So only the kernel touches it, which reports an error instead. `pwrite` won't do, since it
would grow a file that has been shrunk, and `preadv` is slower, since it looks up every page.
"""

import ctypes
import errno
import itertools
import mmap
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np

from trtserve.errors import InvalidRequestError, UnavailableError
from trtserve.protocol.json_data import show

_FOLDER = "/dev/shm"  # where `shm_open` keeps its objects, on Linux
_MAX_KEY_BYTES = 255
_TRITONS_OWN = "triton_python_backend_shm_region_"  # a Triton on this host keeps its state there
_PIPE_BYTES = 1 << 16
_OUT_OF_ROOM = errno.EMFILE, errno.ENFILE, errno.ENOMEM

_next_serial = itertools.count().__next__
_Span = ctypes.c_size_t * 2  # a `struct iovec`


def _system_call(name: str) -> Callable[..., int] | None:
    if function := getattr(ctypes.CDLL(None, use_errno=True), name, None):
        function.restype = ctypes.c_ssize_t
        function.argtypes = ctypes.c_int, *(_Span, ctypes.c_ulong) * 2, ctypes.c_ulong
    return function


# The mapping is always their local side: the kernel pins the other's pages, which are often huge.
_TO_MAPPING, _FROM_MAPPING = _system_call("process_vm_readv"), _system_call("process_vm_writev")


class Region:
    """Holds the object open, so removing its name changes nothing. It takes two descriptors.

    Offsets count from the region's start. No copy may be under way when it is closed.
    """

    def __init__(
        self, name: str, key: str, offset: int, size_bytes: int, *, descriptor: int | None = None
    ) -> None:
        """With a `descriptor`, which it takes over, another process has registered it."""
        self.serial = _next_serial()
        self.name, self.key, self.offset, self.size_bytes = name, key, offset, size_bytes
        self._lead_bytes = offset % mmap.ALLOCATIONGRANULARITY  # a mapping begins at a page
        path, flags = _path_of(name, key), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            with ExitStack() as undo:
                self.descriptor = os.open(path, flags) if descriptor is None else descriptor
                undo.callback(os.close, self.descriptor)
                self._mapping = self._map(is_new=descriptor is None)
                undo.pop_all()
        except OSError as error:
            kind = UnavailableError if error.errno in _OUT_OF_ROOM else InvalidRequestError
            raise kind(
                f"Unable to open shared memory region: '{key}': {error.strerror}. The server must "
                "be on the caller's host, share its IPC namespace, and be allowed to write there"
            ) from None

    def _map(self, *, is_new: bool) -> mmap.mmap:
        found = os.fstat(self.descriptor)
        lead = f"failed to register shared memory region '{self.name}': invalid args"
        if is_new and (not stat.S_ISREG(found.st_mode) or found.st_nlink != 1):
            raise InvalidRequestError(f"{lead}: '{self.key}' is no plain shared-memory object")
        if self.size_bytes and self.offset + self.size_bytes <= found.st_size:
            with suppress(ValueError):  # it has been shrunk just now
                start = self.offset - self._lead_bytes
                return mmap.mmap(self.descriptor, self._lead_bytes + self.size_bytes, offset=start)
        if not is_new:
            raise self._shrunk()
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
        self._copy(offset, target, is_write=False)

    def write(self, offset: int, source: memoryview) -> None:
        """Writes `source`, a view of bytes. If that fails, a part of it may have been written."""
        self._copy(offset, source, is_write=True)

    def close(self) -> None:
        """Closes it. That takes long if it frees a large object, whose name has been removed."""
        self._mapping.close()
        os.close(self.descriptor)

    def _shrunk(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"shared memory region '{self.name}' has been shrunk since it was registered"
        )

    def _copy(self, offset: int, own: memoryview, *, is_write: bool) -> None:
        self.require_within(offset, len(own))
        start = self._lead_bytes + offset
        with memoryview(self._mapping)[start : start + len(own)] as mapped:
            is_whole = _copy_directly(_TO_MAPPING if is_write else _FROM_MAPPING, mapped, own)
            if is_whole is None and is_write:
                is_whole = _copy_through_pipe(own, mapped)
            elif is_whole is None:
                is_whole = os.preadv(self.descriptor, [own], self.offset + offset) == len(own)
        # What lies past the file's end, in its last page, is copied without an error.
        if os.fstat(self.descriptor).st_size < self.offset + offset + len(own):
            raise self._shrunk()
        if not is_whole:
            raise UnavailableError(
                f"shared memory region '{self.name}' lacks pages: its file system is full, or it "
                "was shrunk meanwhile"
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


def _copy_directly(
    call: Callable[..., int] | None, mapped: memoryview, own: memoryview
) -> bool | None:
    """Returns whether all of `mapped` was there, or None in a sandbox that forbids the call."""
    if call is None:
        return None
    copied = call(os.getpid(), _span(mapped), 1, _span(own), 1, 0)
    return copied == len(own) if copied >= 0 or ctypes.get_errno() == errno.EFAULT else None


def _span(view: memoryview) -> ctypes.Array[ctypes.c_size_t]:
    return _Span(np.frombuffer(view, np.uint8).ctypes.data, len(view))


def _copy_through_pipe(source: memoryview, target: memoryview) -> bool:
    """Copies twice, with plain system calls. Returns whether all of `target` was there."""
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
