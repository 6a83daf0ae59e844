"""What only TensorRT-RTX has. It compiles its kernels on the GPU that runs them."""

import hashlib
from contextlib import suppress
from pathlib import Path

import tensorrt_rtx

from trtserve.backends.contract import Use
from trtserve.backends.tensorrt.logs import collecting
from trtserve.errors import TrtserveError
from trtserve.locks import replace_if_writable

_DIGEST_BYTES = hashlib.sha256().digest_size
_Specialization = tensorrt_rtx.DynamicShapesKernelSpecializationStrategy
# By default, general kernels give way to ones for the shape whenever those are ready. A graph
# would keep the general ones for good, and two equal trial runs might differ.
_SPECIALIZATIONS = {
    Use.PLAIN: _Specialization.LAZY,
    Use.REPLAYING: _Specialization.EAGER,
    Use.TRIAL: _Specialization.NONE,
    Use.CHECKING: _Specialization.NONE,
}


def target_this_gpu(config: tensorrt_rtx.IBuilderConfig) -> None:
    config.num_compute_capabilities = 1
    if not config.set_compute_capability(tensorrt_rtx.ComputeCapability.CURRENT, 0):
        raise TrtserveError("TensorRT-RTX doesn't support this GPU. Use --backend tensorrt")


def can_capture(context: tensorrt_rtx.IExecutionContext, stream_handle: int) -> bool:
    return bool(context.is_stream_capturable(stream_handle))


class ContextFactory:
    """Lets an engine's contexts share their compiled kernels, and keeps those in a file.

    It must outlive the contexts, and is called by one thread at a time. The file is a SHA-256
    digest and then TensorRT-RTX's runtime cache. It only saves time, so one that is damaged, or
    that the library rejects after a change of driver, is passed over and replaced.
    """

    def __init__(self, engine: tensorrt_rtx.ICudaEngine, path: Path, *, specializes: bool) -> None:
        self._engine = engine
        self._path = path
        self._stored_digest = b""
        self._specializes = specializes
        self._kernels: tensorrt_rtx.IRuntimeCache | None = None
        self._configs: dict[tuple[int, Use], tensorrt_rtx.IRuntimeConfig] = {}

    def create(
        self, strategy: tensorrt_rtx.ExecutionContextAllocationStrategy, use: Use
    ) -> tensorrt_rtx.IExecutionContext | None:
        if (config := self._configs.get((int(strategy), use))) is None:
            if (config := self._engine.create_runtime_config()) is None:
                return None
            config.set_execution_context_allocation_strategy(strategy)
            config.dynamic_shapes_kernel_specialization_strategy = (
                _SPECIALIZATIONS[use] if self._specializes else _Specialization.NONE
            )
            if self._kernels is None:
                if (kernels := config.create_runtime_cache()) is None:
                    return None
                self._read_kernels(kernels)
                self._kernels = kernels
            if not config.set_runtime_cache(self._kernels):
                return None
            self._configs[int(strategy), use] = config
        return self._engine.create_execution_context(config)

    def save_kernels(self) -> None:
        with collecting():  # a failure costs only time
            content = self._kernels.serialize() if self._kernels is not None else None
        if content is not None:
            blob = bytes(content)
            if (digest := hashlib.sha256(blob).digest()) != self._stored_digest:
                replace_if_writable(self._path, digest + blob)
                self._stored_digest = digest

    def close(self) -> None:
        self._configs.clear()
        self._kernels = None
        del self._engine

    def _read_kernels(self, kernels: tensorrt_rtx.IRuntimeCache) -> None:
        with suppress(OSError), collecting():
            stored = self._path.read_bytes()
            digest, blob = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(blob).digest() == digest and kernels.deserialize(blob):
                self._stored_digest = digest
