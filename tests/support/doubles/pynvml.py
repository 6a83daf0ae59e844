"""A double of NVML, which sees this process alone on each device."""
# ruff: noqa: N802

import os
from itertools import count
from types import SimpleNamespace

from fake_gpu import gpu as _gpu

NVML_DEVICE_MIG_ENABLE = 1
_users = 0
_energy_mj = count(9_000_000, 1000)


class NVMLError(Exception): ...


class NVMLLibraryMismatchError(Exception): ...


def _need_init():
    if not _users:
        raise NVMLError("Uninitialized")


def nvmlInit():
    global _users
    if not (_gpu.has_nvml and _gpu.has_driver):
        raise NVMLError("NVML Shared Library Not Found")
    _users += 1


def nvmlShutdown():
    global _users
    _need_init()
    _users -= 1


def nvmlSystemGetDriverVersion():
    _need_init()
    return "580.0.0" if _gpu.driver_version >= 13000 else "570.0.0"


def nvmlDeviceGetHandleByUUID(uuid):
    _need_init()
    for card in _gpu.cards:
        if os.fsdecode(uuid) == card.uuid_text:
            return card
    raise NVMLError("Not Found")


def nvmlDeviceGetMigMode(device):
    _need_init()
    if not _gpu.mig:
        raise NVMLError("Not Supported")
    return [1, 1]


def nvmlDeviceGetMemoryInfo(handle, version=None):
    _need_init()
    total, used = handle.total_bytes, handle.total_bytes - handle.free_bytes
    total *= 7 if _gpu.mig else 1  # the card of which CUDA sees one slice
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetUtilizationRates(handle):
    _need_init()
    return SimpleNamespace(gpu=25, memory=10)


def nvmlDeviceGetPowerUsage(handle):
    _need_init()
    return 70_500


def nvmlDeviceGetPowerManagementLimit(handle):
    _need_init()
    raise NVMLError("Not Supported")


def nvmlDeviceGetTotalEnergyConsumption(handle):
    _need_init()
    return next(_energy_mj)


def nvmlDeviceGetComputeRunningProcesses(handle):
    _need_init()
    if _gpu.driver_version < 12000:
        raise NVMLLibraryMismatchError("Unversioned function called and the pyNVML version differs")
    process = SimpleNamespace(pid=os.getpid(), usedGpuMemory=handle.process_bytes)
    return [process] if handle.primary_refs else []
