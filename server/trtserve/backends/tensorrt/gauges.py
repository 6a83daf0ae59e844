"""What a GPU says of its own memory: NVML's figures, or the driver's where NVML has none."""

import os
from contextlib import suppress

import pynvml

from trtserve.backends.contract import DeviceGauges
from trtserve.backends.tensorrt import driver


class Gauges:
    """Any thread may read."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu = gpu
        self._has_nvml = False
        self._handle: object | None = None
        self.driver_version: str | None = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._has_nvml = True
            self.driver_version = pynvml.nvmlSystemGetDriverVersion()
            # NVML numbers GPUs in its own order. A MIG slice isn't found, and so uses the driver.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    def read(self) -> DeviceGauges:
        return DeviceGauges(*self._total_and_free_bytes(), self._observed_bytes())

    def close(self) -> None:
        if self._has_nvml:
            self._has_nvml, self._handle = False, None
            pynvml.nvmlShutdown()

    def _total_and_free_bytes(self) -> tuple[int, int]:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):  # Jetson has no such figures
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
                return memory.total, memory.free
        return driver.total_and_free_bytes(self._gpu)

    def _observed_bytes(self) -> int | None:
        """None in most containers, where NVML lists processes by the host's ids."""
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
                    if process.pid == os.getpid():
                        used_bytes: int | None = process.usedGpuMemory
                        return used_bytes
        return None
