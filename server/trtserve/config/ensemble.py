"""`ensemble:` in a model's config."""

from pydantic import Field

from trtserve.config.fields import Natural, Settings

_MAX_STEPS = 1024


class StepConfig(Settings):
    model: str = Field(min_length=1, description="The model that it calls.")
    version: Natural | None = Field(default=None, description="By default, the highest.")
    inputs: dict[str, str] = Field(
        default_factory=dict, description="By that model's input: the tensor that it is given."
    )
    outputs: dict[str, str] = Field(
        default_factory=dict, description="By that model's output: the tensor that it becomes."
    )


class EnsembleConfig(Settings):
    steps: tuple[StepConfig, ...] = Field(
        min_length=1,
        max_length=_MAX_STEPS,
        description="In any order. Each runs as soon as its tensors are there.",
    )
