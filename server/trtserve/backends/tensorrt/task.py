"""What the compiler's child process is told, and where it starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.backends.contract import Recipe
from trtserve.backends.description import Description
from trtserve.backends.tensorrt.bindings import Library, bind

if TYPE_CHECKING:
    from trtserve.backends.tensorrt.driver import Gpu

PLAN_NAME = "model.plan"


@dataclass(frozen=True)
class Task:
    library: Library
    gpu: "Gpu | None"
    recipe: Recipe
    folder: Path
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
