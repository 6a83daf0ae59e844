"""Binds ONNX Runtime's C API, and block_allocator.c, through ctypes.

The `onnxruntime` Python module is never imported: it holds a second copy of the runtime, which
can't be given our allocator. Only the shared library in its wheel is used.
"""

import ctypes
import importlib.util
import os
import re
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, cast

from trtserve.errors import TrtserveError

_API_VERSION = 23

# The type of a path in the C API, and how a Path becomes one.
_PATH = ctypes.c_wchar_p if os.name == "nt" else c_char_p
encode_path: Callable[[Path], str | bytes] = str if os.name == "nt" else os.fsencode

# "/src/file.cc:12 void ns::Function(Args) " and "file.cc:12 Function " mean nothing to a caller.
_SOURCE_LOCATION = re.compile(
    r"\S*\w\.(?:cc|cpp|h):\d+ (?:[^()\n]*?::[^()\n]*\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?"
)

# These calls are too short to be worth releasing the GIL for.
_allocator = ctypes.PyDLL(str(Path(__file__).with_name("block_allocator.so")))

create_allocator = ctypes.PYFUNCTYPE(c_void_p, c_void_p)(("block_allocator", _allocator))
begin_block = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)(("block_begin", _allocator))


class OrtError(Exception):
    """A call returned an error status."""


class Api:
    """The functions that we use, at their positions in `OrtApi` (onnxruntime_c_api.h).

    The table only grows, so positions hold across versions. A wrong one is a crash.
    """

    def __init__(self) -> None:
        # On by default, on Linux too, and read when the library starts.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        library = ctypes.CDLL(str(_library_path()))
        library.OrtGetApiBase.restype = POINTER(c_void_p)
        base = library.OrtGetApiBase()
        self.version: str = ctypes.PYFUNCTYPE(c_char_p)(base[1])().decode()
        self._table = ctypes.PYFUNCTYPE(POINTER(c_void_p), c_uint32)(base[0])(_API_VERSION)
        if not self._table:
            raise TrtserveError(f"onnxruntime {self.version} is too old: upgrade it")

        call, release, ptr, size = self._checked, self._release, c_void_p, c_size_t
        sure = self._unfailing
        self._error_message = ctypes.PYFUNCTYPE(c_char_p, ptr)(self._table[2])
        self.disable_telemetry_events = call(6, ptr)
        self.create_session = call(7, ptr, _PATH, ptr, ptr, slow=True)
        self.create_session_from_array = call(8, ptr, c_char_p, size, ptr, ptr, slow=True)
        self.run = call(9, ptr, ptr, ptr, ptr, size, ptr, size, ptr, slow=True)
        self.create_session_options = call(10, ptr)
        self.set_optimized_model_file_path = call(11, ptr, _PATH)
        self.disable_mem_pattern = call(17, ptr)
        self.disable_cpu_mem_arena = call(19, ptr)
        self.set_graph_optimization_level = call(23, ptr, c_int)
        self.set_intra_op_threads = call(24, ptr, c_int)
        self.create_run_options = call(39, ptr)
        self.terminate_run = call(46, ptr)
        self.create_tensor = call(48, ptr, ptr, size, c_int, ptr)
        self.create_tensor_with_data = call(49, ptr, ptr, size, ptr, size, c_int, ptr)
        self.get_tensor_data = call(51, ptr, ptr)
        self.get_string_data_length = call(53, ptr, ptr)
        self.get_string_content = call(54, ptr, ptr, size, ptr, size)
        self.get_dimensions_count = sure(61, ptr, ptr)
        self.get_dimensions = sure(62, ptr, ptr, size)
        self.get_type_and_shape = call(65, ptr, ptr)
        self.create_cpu_memory_info = call(69, c_int, c_int, ptr)
        self.get_default_allocator = call(78, ptr)
        self.release_status = release(93)
        self.release_session = release(95, slow=True)
        self.release_value = release(96)
        self.release_run_options = release(97)
        self.release_type_and_shape = release(99)
        self.release_session_options = release(100)
        self.create_env_with_threads = call(119, c_int, c_char_p, ptr, ptr)
        self.disable_per_session_threads = call(120, ptr)
        self.create_threading_options = call(121, ptr)
        self.release_threading_options = release(122)
        self.add_session_config_entry = call(130, ptr, c_char_p, c_char_p)
        self.set_global_intra_op_threads = call(147, ptr, c_int)
        self.set_global_inter_op_threads = call(148, ptr, c_int)
        self.set_global_spinning = call(149, ptr, c_int)
        self.register_allocator = call(176, ptr, ptr)
        self.has_value = call(192, ptr, ptr)
        self.resize_string_element = call(252, ptr, size, size, ptr)
        self.run_async = call(260, ptr, ptr, ptr, ptr, size, ptr, size, ptr, ptr, ptr)

    def _checked(self, position: int, *argtypes: Any, slow: bool = False) -> Callable[..., None]:
        function = _prototype(slow)(c_void_p, *argtypes)(self._table[position])

        def call(*args: object) -> None:
            if status := function(*args):
                message = self._error_message(status).decode(errors="replace")
                self.release_status(status)
                raise OrtError(" ".join(_SOURCE_LOCATION.sub("", message).split()))

        return call

    def _unfailing(self, position: int, *argtypes: Any) -> Callable[..., None]:
        """Binds a function that can't fail, since it only reads what a checked call has given."""
        return cast(
            "Callable[..., None]", _prototype(False)(None, *argtypes)(self._table[position])
        )

    def _release(self, position: int, *, slow: bool = False) -> Callable[[int | None], None]:
        function = _prototype(slow)(None, c_void_p)(self._table[position])
        return cast("Callable[[int | None], None]", function)


def pointer_from(function: Callable[..., None], *args: object) -> int:
    """Calls a function whose last parameter receives a pointer."""
    out = c_void_p()
    function(*args, byref(out))
    return out.value or 0


def _prototype(slow: bool) -> Any:
    # Only slow calls release the GIL: getting it back from a busy event loop takes far longer
    # than a quick call does.
    return ctypes.CFUNCTYPE if slow else ctypes.PYFUNCTYPE


def _library_path() -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    if spec and spec.origin:
        for pattern in ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll"):
            for path in Path(spec.origin).with_name("capi").glob(pattern):
                return path
    raise TrtserveError("ONNX Runtime's shared library is missing: pip install onnxruntime")


class Usage(ctypes.Structure):
    """What block_allocator.c has counted during one run."""

    _fields_ = (
        ("needed_bytes", c_size_t),
        ("peak_live_bytes", c_size_t),
        ("live_bytes", c_size_t),
        ("bad_divisions", c_size_t),
    )


end_block = ctypes.PYFUNCTYPE(Usage)(("block_end", _allocator))
