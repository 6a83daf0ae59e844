"""The calls into CUDA that serving needs, which pycuda and cuda-bindings each provide.

A layer only forwards them. Reuse, the capture gate and the wording of errors are in `cuda.py`.
"""

from typing import Protocol

from trtserve.backends.tensorrt import bindings
from trtserve.errors import ConfigError
from trtserve.spec.tensors import Array

PYCUDA_REMEDY = "With the CUDA toolkit's nvcc on PATH and a C++ compiler, run `pip install pycuda`"


class LayerStream(Protocol):
    """A stream that doesn't wait for the default one, which would break others' captures."""

    handle: int

    def upload(self, address: int, pinned: Array) -> None: ...

    def download(self, pinned: Array, address: int) -> None: ...

    def wait(self) -> None:
        """Waits for all queued work, asleep on an event.

        Waiting on the stream would spin a core.
        """

    def close(self) -> None: ...


class Layer(Protocol):
    """One GPU's primary context. Any thread may call, between its own `push` and `pop`.

    Freeing and closing never fail: on a lost device there is nothing left to give back.
    """

    name: str
    error_type: type[Exception]  # of a call that CUDA has failed

    def status_of(self, error: Exception) -> int | None:
        """Returns CUDA's code for an error, at least where it is fatal or means out of memory."""

    def open(self, ordinal: int) -> None: ...

    def push(self) -> None: ...

    def pop(self) -> None: ...

    def allocate(self, size_bytes: int) -> int: ...

    def allocate_managed(self, size_bytes: int) -> int:
        """Allocates managed memory.

        Any stream may use it. The host mustn't: on some GPUs that is fatal during a kernel.
        """

    def free(self, address: int) -> None: ...

    def allocate_pinned(self, size_bytes: int) -> Array: ...

    def free_pinned(self, pinned: Array) -> None: ...

    def create_stream(self) -> LayerStream: ...

    def close(self) -> None:
        """Releases the context. Call it on the thread that opened it, with nothing pushed."""


def choose_layer(setting: str) -> tuple[str, str]:
    """Resolves `device.cuda_layer`. Returns the name, and why pycuda fails, if it does."""
    if setting == "cuda-bindings" or (setting == "auto" and not bindings.is_installed("pycuda")):
        return "cuda-bindings", ""
    try:
        bindings.require("pycuda.driver", PYCUDA_REMEDY)
    except ConfigError as error:
        if setting == "pycuda":
            raise ConfigError(f"device.cuda_layer: {error}, or leave the key out") from None
        return "cuda-bindings", str(error)
    return "pycuda", ""


def create_layer(setting: str) -> Layer:
    if choose_layer(setting)[0] == "pycuda":
        from trtserve.backends.tensorrt.layer_pycuda import PycudaLayer

        return PycudaLayer()
    from trtserve.backends.tensorrt.layer_cuda_bindings import CudaBindingsLayer

    return CudaBindingsLayer()
