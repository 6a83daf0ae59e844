"""What a build, or the reading of a prebuilt plan, is told to do.

A child unpickles it before it has bound a library, so it imports none.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from trtserve.backends.contract import Recipe
from trtserve.backends.tensorrt.bindings import Library
from trtserve.config.device import DeviceSettings
from trtserve.config.options import EngineOptions

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu


PLAN_NAME = "model.plan"
# A child's notes of its steps, and what the library prints. Only a crash leaves the file behind.
TRACE_NAME = "trace.txt"
STEP_PREFIX = "trtserve step: "
# TensorRT-RTX 1.7 crashes on these, where a length is dynamic and it has no fused kernel.
CRASHING_OPERATORS = frozenset({"Attention"})
_LEVELS = {"debug": 0, "balanced": 3, "performance": 4, "extreme": 5}
_GRAPH_LEVELS = (0, 1, 3, 5)


class Tuning(NamedTuple):
    """What the device settings and the engine options tell the builder."""

    optimization_level: int
    allows_tf32: bool
    max_aux_streams: int | None  # None: the builder decides

    @classmethod
    def of(cls, settings: DeviceSettings, options: EngineOptions) -> Self:
        level = _LEVELS[settings.optimization_level]
        if options.graph_opt_level is not None:
            level = _GRAPH_LEVELS[abs(options.graph_opt_level)]
        return cls(level, settings.enable_tensor_cores, options.async_exec_level)


@dataclass(frozen=True)
class Task:
    library: Library
    gpu: "Gpu | None"
    recipe: Recipe
    folder: Path
    tuning: Tuning
    workspace_bytes: int | None  # None: no limit
    is_portable: bool
    timings_path: Path | None
    is_gpu_fuller: bool = False  # than the budget, so that its free memory limits the workspace
    avoids_crashes: bool = False  # by editing, before any attempt, what is known to cause them
