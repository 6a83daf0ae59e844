"""Binds block_allocator.c. Its calls are too short to be worth releasing the GIL for."""

import ctypes
from ctypes import c_size_t, c_void_p
from pathlib import Path


class Usage(ctypes.Structure):
    _fields_ = (
        ("needed_bytes", c_size_t),
        ("peak_live_bytes", c_size_t),
        ("live_bytes", c_size_t),
        ("bad_divisions", c_size_t),
    )


_library = ctypes.PyDLL(str(Path(__file__).with_name("block_allocator.so")))

create_allocator = ctypes.PYFUNCTYPE(c_void_p, c_void_p)(("block_allocator", _library))
begin = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)(("block_begin", _library))
end = ctypes.PYFUNCTYPE(Usage)(("block_end", _library))
