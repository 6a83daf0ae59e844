"""Asks the bound library what no wheel's name tells. It is for a child process alone."""

import re

from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.reports import LOGGER, collecting

_INSUFFICIENT_DRIVER = re.compile(r"(?i)error:? 35\b")
# Destroying a runtime that couldn't start CUDA crashes, so these stay until the process ends.
_runtimes: list[trt.Runtime] = []


def version() -> str:
    return str(trt.__version__)


def refuses_driver(*, is_rtx: bool) -> bool:
    with collecting() as reports:
        _runtimes.append(runtime := trt.Runtime(LOGGER))
        if is_rtx and not reports:  # it mentions the driver only after some other error
            runtime.deserialize_cuda_engine(bytes(256))
    return any(_INSUFFICIENT_DRIVER.search(each.text) for each in reports)


def listed_capabilities() -> frozenset[tuple[int, int]]:
    """Only TensorRT-RTX lists any."""
    targets = getattr(trt, "ComputeCapability", None)
    names: list[str] = list(targets.__members__) if targets else []
    return frozenset(divmod(int(name[2:]), 10) for name in names if re.fullmatch(r"SM\d+", name))
