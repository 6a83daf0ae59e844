"""Decides how many workers a server has."""

import sys

from trtserve.child import call_in_child
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError
from trtserve.host_limits import HostLimits

_LEAST_CORES = 4
_MAX_AUTO_WORKERS = 8  # beyond these, it is the core that limits the rate


def worker_count(config: ServerConfig) -> int:
    if config.workers is not None:
        if config.workers and sys.platform != "linux":
            raise ConfigError("workers need Linux. Use --workers 0")
        return config.workers
    cores = HostLimits().cores()
    if sys.platform != "linux" or cores < _LEAST_CORES or not _will_use_a_gpu(config):
        return 0
    return min(cores // 2, _MAX_AUTO_WORKERS)


def _will_use_a_gpu(config: ServerConfig) -> bool:
    if config.device.kind == "cpu" or config.backend == "onnxruntime":
        return False
    if config.device.kind == "cuda" or config.backend:
        return True
    from trtserve.backends.tensorrt.choice import installed_libraries

    try:  # in a child, since a process that has touched CUDA can't be forked
        return bool(installed_libraries(config)) and call_in_child(
            "trtserve.backends.tensorrt.choice:has_gpu", activity="looking for a GPU"
        )
    except TrtserveError:
        return False
