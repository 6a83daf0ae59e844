"""What the compiler's child process is told, and where it starts."""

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

PLAN_NAME = "model.plan"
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


def carry_out(task: Task) -> None:
    """Its imports are late: they need the library bound, and the lean one has no builder."""
    bind(task.library)
    if task.recipe.file.is_prebuilt:
        description = _describe_plan(task)
    else:
        from trtserve.backends.tensorrt.builder import build

        description = build(task)
    description.write(task.folder)


def find_missing_operators(library: Library, recipe: Recipe) -> list[str]:
    bind(library)
    from trtserve.backends.tensorrt.builder import missing_operators

    return missing_operators(recipe)


def _describe_plan(task: Task) -> Description:
    from trtserve.backends.tensorrt import plans
    from trtserve.backends.tensorrt.reports import collecting

    assert task.gpu is not None
    path = task.recipe.file.path
    with collecting() as reports:
        runtime = plans.create_runtime(task.recipe.config)
        engine = runtime.deserialize_cuda_engine(plans.read_plan(path))
        if engine is None:
            raise plans.refusal(path, reports, task.library, task.gpu)
        return plans.describe_engine(engine, path)
