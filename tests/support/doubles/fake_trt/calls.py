"""How TensorRT objects report failures, call back into Python and get device memory."""

import functools
import traceback
from contextlib import nullcontext

from fake_gpu import memory, streams
from fake_gpu.device import CudaError, Sealed, gpu

from fake_trt.interfaces import ErrorCodeTRT, ILogger


class CallError(Exception):
    """An ordinary failure, which is no fault of the caller's."""

    def __init__(self, text, code=ErrorCodeTRT.INVALID_ARGUMENT):
        super().__init__(text)
        self.code = code


# Worded as in users' reports of real failures.
ENQUEUE_ERRORS = {
    "memory": ("Myelin (CUDA error 2 loading a module.)", ErrorCodeTRT.UNSPECIFIED_ERROR),
    "launch": ("Myelin (CUDA error 400 launching a kernel.)", ErrorCodeTRT.UNSPECIFIED_ERROR),
    "usage": ("API Usage Error (Parameter check failed.)", ErrorCodeTRT.INVALID_ARGUMENT),
    "execution": ("Cask (Cask convolution execution)", ErrorCodeTRT.FAILED_EXECUTION),
}
BUSY = "CUDA-capable device(s) is/are busy or unavailable"


class Reporter(Sealed):
    error_recorder = None

    def _entered(self, name):
        return nullcontext()

    def _report(self, where, error):
        code, text = error.code, str(error)
        if isinstance(error, CudaError):
            fatal = code in (gpu.error, 2, 46)
            code = ErrorCodeTRT.UNSPECIFIED_ERROR if fatal else ErrorCodeTRT.INVALID_ARGUMENT
            text = f"Cuda Runtime ({text})" if fatal else f"API Usage Error ({text})"
        text = f"{type(self).__name__}::{where}: Error Code {code.value}: {text}"
        if self.error_recorder is None:
            call_back(self._logger, "log", ILogger.ERROR, text)
        else:
            call_back(self.error_recorder, "report_error", code, text)


def api(failure=None):
    """On failure the method reports an error, then returns `failure`, or raises it if a class."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments, **keywords):
            gpu.count_call(method.__name__)
            try:
                with self._entered(method.__name__):
                    return method(self, *arguments, **keywords)
            except (CallError, CudaError) as error:
                self._report(method.__name__, error)
                # The real frames are C++'s, so no error in a callback keeps their objects alive.
                traceback.clear_frames(error.__traceback__)
                del self
            if isinstance(failure, type):
                raise failure(f"Error in {method.__name__}")
            return failure

        return call

    return decorate


def call_back(target, method, *arguments):
    """An exception cannot cross the C++ frames in between: it is printed and lost."""
    try:
        return getattr(target, method)(*arguments)
    except Exception:
        traceback.print_exc()
        return None


class Held:
    """Device memory that TensorRT got for itself, from an allocator or else from the driver."""

    def __init__(self, allocator, size):
        self.allocator, self.size = allocator, size
        gpu.need_health()
        if allocator is not None:
            self.address = call_back(allocator, "allocate", size, 512, 0)
        else:
            try:
                self.address = memory.allocate(size).address
            except CudaError:
                self.address = 0
        if not self.address:
            text = f"OutOfMemory (Requested size was {size} bytes.)"
            raise CallError(text, ErrorCodeTRT.FAILED_ALLOCATION)
        if self.address % 512:
            raise gpu.misuse("the allocator returned a misaligned address")
        self.span = memory.find(self.address, size, "what the allocator returned")

    def release(self):
        if self.span.block.freed:
            gpu.misuse("memory was freed while TensorRT held it")
        elif self.allocator is None:
            self.span.block.free()
        else:
            streams.check_idle(self.span, "TensorRT's")
            if not call_back(self.allocator, "deallocate", self.address):
                gpu.misuse("the allocator failed to take back its own memory")
