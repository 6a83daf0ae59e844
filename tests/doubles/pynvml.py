"""A double of NVML, which sees this process alone on the device."""
# ruff: noqa: N802

import os
from types import SimpleNamespace
from uuid import UUID

from fake_gpu import gpu as _gpu

_users = 0


class NVMLError(Exception): ...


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
    return "580.0.0"


def nvmlDeviceGetHandleByUUID(uuid):
    _need_init()
    if os.fsdecode(uuid) != f"GPU-{UUID(bytes=_gpu.uuid)}":
        raise NVMLError("Not Found")
    return object()


def nvmlDeviceGetMemoryInfo(handle, version=None):
    _need_init()
    total, used = _gpu.total_bytes, _gpu.used_bytes
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetComputeRunningProcesses(handle):
    _need_init()
    process = SimpleNamespace(pid=os.getpid(), usedGpuMemory=_gpu.used_bytes)
    return [process] if _gpu.primary_refs else []
