"""The registry of weight materializers: named, versioned changes to a model before it is compiled.

Precision has to be in the graph, since TensorRT 11 has no builder flag for it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Materializer:
    name: str
    version: int  # raise it when its result changes, so that the cache's entries are made again
    converter: str  # "module:function", which only a child process imports
    needs_samples: bool
    batch_tolerance: float  # how far kernels for different batch sizes may differ in it


_CONVERTERS = "trtserve.compiler.precision"

# The lossy ones, the least lossy first. The exact one, `identity`, leaves the file as it is.
MATERIALIZERS = {
    each.name: each
    for each in (
        Materializer("mixed", 1, f"{_CONVERTERS}.half:to_mixed", False, 2e-2),
        Materializer("fp16", 1, f"{_CONVERTERS}.half:to_fp16", False, 2e-2),
        Materializer("int8", 1, f"{_CONVERTERS}.int8:to_int8", True, 5e-2),
    )
}


def names(*, with_lossy: bool) -> list[str]:
    return ["identity", *MATERIALIZERS, "adaptive"] if with_lossy else ["identity"]
