"""What the compiler's child process is told, and where it starts."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from trtserve.backends.contract import Recipe
from trtserve.backends.description import Description
from trtserve.backends.tensorrt.bindings import Library, bind
from trtserve.config.device import DeviceSettings
from trtserve.config.options import EngineOptions

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu

logger = logging.getLogger(__name__)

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


def carry_out(task: Task) -> None:
    """In a child. Its imports are late: they need the library bound, and lean has no builder."""
    bind(task.library)
    if task.recipe.file.is_prebuilt:
        from trtserve.backends.tensorrt import driver

        # This raises if no context can be made. A runtime without one crashes at its first use.
        driver.total_and_free_bytes(driver.find_gpu(0))
        description = _describe_plan(task)
    else:
        from trtserve.backends.tensorrt.build_log import BuildLog
        from trtserve.backends.tensorrt.builder import build

        with _tracing(task.folder / TRACE_NAME) as note_step:
            description = build(task, BuildLog(note_step))
    description.write(task.folder)


def carry_out_here(task: Task) -> None:
    """In the server, on a thread that has the GPU's context current."""
    from trtserve.backends.tensorrt.capture_gate import GATE
    from trtserve.backends.tensorrt.reports import collecting

    with GATE.disturbing(), collecting() as reports:
        if task.recipe.file.is_prebuilt:
            description = _describe_plan(task)
        else:
            from trtserve.backends.tensorrt.build_log import BuildLog
            from trtserve.backends.tensorrt.builder import build

            description = build(task, BuildLog(reports=reports))
    description.write(task.folder)


def find_missing_operators(library: Library, recipe: Recipe) -> list[str]:
    bind(library)
    from trtserve.backends.tensorrt.build_log import BuildLog
    from trtserve.backends.tensorrt.builder import missing_operators

    return missing_operators(recipe, BuildLog())


@contextmanager
def _tracing(path: Path) -> Iterator[Callable[[str], None]]:
    """Sends what C++ code prints to that file for good. Python's own output stays where it was."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    with path.open("wb", buffering=0) as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

        def note_step(step: str) -> None:
            file.write(f"{STEP_PREFIX}{step}\n".encode())

        try:
            yield note_step
        finally:
            for line in path.read_text(errors="replace").splitlines():
                if not line.startswith(STEP_PREFIX):
                    logger.debug("TensorRT: %s", line)
            path.unlink()


def _describe_plan(task: Task) -> Description:
    from trtserve.backends.tensorrt import plans
    from trtserve.backends.tensorrt.diagnosis import device_failure
    from trtserve.backends.tensorrt.reports import collecting

    assert task.gpu is not None
    path = task.recipe.file.path
    with collecting() as reports:
        runtime = plans.create_runtime(task.recipe.config)
        engine = runtime.deserialize_cuda_engine(plans.read_hashed_plan(task.recipe.file))
        if engine is None:
            failure = device_failure(f"{path}: can't be read", [each.text for each in reports])
            raise failure or plans.refusal(path, reports, task.library, task.gpu)
        try:
            return plans.describe_engine(engine, path)
        finally:
            del engine  # before its runtime, and whatever a traceback keeps
