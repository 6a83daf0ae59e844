"""An ensemble's graph, once it has been checked against the models that it calls."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from trtserve.spec.tensors import Array, TensorSpec


class Link(NamedTuple):
    """Leads one of the ensemble's tensors to a step's input, or to its own output."""

    tensor: str
    target: TensorSpec
    # Between a model with a batch axis and one without, Triton adds or drops an axis of one row.
    row_axis: Literal["add", "drop"] | None = None

    def carry(self, array: Array) -> Array:
        if self.row_axis == "add" and self.target.admits((1, *array.shape)):
            return array[None]
        if self.row_axis == "drop" and array.shape[:1] == (1,):
            return array if self.target.admits(array.shape) else array[0, ...]
        return array


class Step(NamedTuple):
    number: int  # from 1, in the config's order
    model: str
    version: str | None
    inputs: tuple[Link, ...]
    outputs: dict[str, str]  # by the model's output: the tensor that it becomes
    is_decoupled: bool

    def __str__(self) -> str:
        return f"step {self.number} ('{self.model}')"


class Graph(NamedTuple):
    steps: tuple[Step, ...]  # each after those whose tensors it takes
    outputs: tuple[Link, ...]

    @property
    def is_decoupled(self) -> bool:
        return any(step.is_decoupled for step in self.steps)

    def steps_for(self, outputs: Collection[str]) -> list[Step]:
        """Returns the steps that those outputs need. For all outputs, or none, every step runs."""
        if len(outputs) in (0, len(self.outputs)):
            return list(self.steps)
        wanted, steps = set(outputs), []
        for step in reversed(self.steps):
            if not wanted.isdisjoint(step.outputs.values()):
                steps.append(step)
                wanted.update(link.tensor for link in step.inputs)
        return steps[::-1]
