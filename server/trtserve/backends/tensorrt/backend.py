"""The TensorRT backend: a compiler that also has a GPU to run on."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from trtserve.backends.contract import DeviceActivity, DeviceGauges, DeviceInfo, Recipe
from trtserve.backends.tensorrt.bindings import Library
from trtserve.backends.tensorrt.compiler import TensorRtCompiler
from trtserve.backends.tensorrt.cuda import Cuda
from trtserve.backends.tensorrt.driver import Gpu
from trtserve.backends.tensorrt.engine import TensorRtEngine
from trtserve.backends.tensorrt.task import PLAN_NAME
from trtserve.config.device import DeviceSettings
from trtserve.memory.budget import Reservation


class TensorRtBackend(TensorRtCompiler):
    def __init__(self, library: Library, gpu: Gpu, settings: DeviceSettings) -> None:
        self.allocator = Cuda(
            gpu, is_managed=settings.enable_unified_memory, layer=settings.cuda_layer
        )
        super().__init__(library, gpu, settings, holds_context=True)
        self.device = DeviceInfo(f"cuda:{gpu.ordinal}", gpu.name, gpu.uuid, settings.stream_count)

    def gauges(self) -> DeviceGauges:
        gauges = super().gauges()
        assert gauges is not None
        return replace(gauges, pinned_host_bytes=self.allocator.pinned_bytes)

    def activity(self) -> DeviceActivity:
        assert self._gauges is not None
        return self._gauges.activity()

    def observed_bytes_of(self, pid: int) -> int | None:
        assert self._gauges is not None
        return self._gauges.observed_bytes(pid)

    def stream(self) -> AbstractContextManager[None]:
        return self.allocator.open_stream()

    def load(self, folder: Path, recipe: Recipe, reservation: Reservation) -> TensorRtEngine:
        assert self._gpu is not None
        path = recipe.file.path if recipe.file.is_prebuilt else folder / PLAN_NAME
        # Beside the entry's files, whose manifest it mustn't change. It holds for one model of GPU.
        gpu_digest = hashlib.sha256(str(self._gpu).encode()).hexdigest()[:16]
        return TensorRtEngine(
            self._library,
            self._gpu,
            self.allocator,
            path,
            recipe,
            reservation,
            is_stepwise=not self._settings.enable_async_execution,
            kernels_path=folder.parent / f"kernels-{gpu_digest}.bin",
        )

    def close(self) -> None:
        super().close()
        self.allocator.close()
