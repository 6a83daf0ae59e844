"""What a GPU says of itself: NVML's figures, or for memory the driver's where NVML has none."""

import os
from collections.abc import Callable
from contextlib import suppress

import pynvml

from trtserve.backends.contract import DeviceActivity, DeviceGauges
from trtserve.backends.tensorrt import driver

# The second, which is no kind of the first, comes from a driver too old for the call's version.
_REFUSALS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


def _is_sliced(handle: object) -> bool:
    try:
        current_mode, _ = pynvml.nvmlDeviceGetMigMode(handle)
    except _REFUSALS:  # most GPUs have no MIG
        return False
    return bool(current_mode == pynvml.NVML_DEVICE_MIG_ENABLE)


class Gauges:
    """Reads one GPU's memory and activity. Any thread may call."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu = gpu
        self._has_nvml = False
        self._handle: object | None = None
        self.driver_version: str | None = None
        with suppress(*_REFUSALS):
            pynvml.nvmlInit()
            self._has_nvml = True
            self.driver_version = pynvml.nvmlSystemGetDriverVersion()
            # NVML numbers GPUs in its own order. A MIG slice uses the driver's figures: its own
            # UUID isn't found, and the one that cuda-bindings 12 gives is the whole card's.
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            self._handle = None if _is_sliced(handle) else handle
        self._energy_at_start_j = self._energy_j()

    def read(self) -> DeviceGauges:
        return DeviceGauges(*self._total_and_free_bytes(), self.observed_bytes(os.getpid()))

    def activity(self) -> DeviceActivity:
        now_j, start_j = self._energy_j(), self._energy_at_start_j
        return DeviceActivity(
            self._ask(lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            self._ask(lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            self._ask(lambda handle: pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000),
            None if now_j is None or start_j is None else now_j - start_j,
        )

    def close(self) -> None:
        if self._has_nvml:
            self._has_nvml, self._handle = False, None
            pynvml.nvmlShutdown()

    def _energy_j(self) -> float | None:
        return self._ask(lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    def _ask(self, call: Callable[[object], float]) -> float | None:
        if self._handle is not None:
            with suppress(*_REFUSALS):  # each figure is missing on some kind of GPU
                return call(self._handle)
        return None

    def _total_and_free_bytes(self) -> tuple[int, int]:
        if self._handle is not None:
            with suppress(*_REFUSALS):  # Jetson has no such figures
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
                return memory.total, memory.free
        return driver.total_and_free_bytes(self._gpu)

    def observed_bytes(self, pid: int) -> int | None:
        """Returns a process's use of the GPU.

        It is None in most containers, where NVML lists processes by the host's ids.
        """
        if self._handle is not None:
            with suppress(*_REFUSALS):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
                    if process.pid == pid:
                        used_bytes: int | None = process.usedGpuMemory
                        return used_bytes
        return None
