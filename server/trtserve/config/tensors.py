"""The keys of a model's config that describe tensors, as a config.pbtxt does."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from trtserve.config.fields import AnyCase, Count, Int64, Natural, Settings, suggest
from trtserve.spec.tensors import DTYPES

_MAX_WARMUP_RUNS = 10_000  # other models' loads wait for them


def _datatype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"got {name!r}. {suggest(name, list(DTYPES))}")
    return name


def _size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError(f"got {size}, expected a size of 1 or more, or -1 for any")
    return size


def reshape_fault(dims: tuple[int, ...], shape: tuple[int, ...]) -> str | None:
    if (dims.count(-1), math.prod(dims)) == (shape.count(-1), math.prod(shape)):
        return None
    return f"got {list(shape)}, expected as many elements and -1s as dims has: {list(dims)}"


Datatype = Annotated[
    str, BeforeValidator(lambda value: str(value).strip().upper()), AfterValidator(_datatype)
]
Dims = tuple[Annotated[Int64, AfterValidator(_size)], ...]


class TensorConfig(Settings):
    datatype: Datatype | None = Field(default=None, description="It must be the model's.")
    dims: Dims | None = Field(
        default=None,
        description="What clients see, after the batch axis if there is one. -1 is any size.",
    )
    reshape: Dims | None = Field(
        default=None, description="What the model sees, if that differs. The -1s pair up in order."
    )

    @field_validator("reshape")
    @classmethod
    def _keeps_elements(cls, shape: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if (dims := info.data.get("dims", shape)) is None:
            raise ValueError("needs `dims`, the shape that clients see")
        if fault := reshape_fault(dims, shape):
            raise ValueError(fault)
        return shape


class InputConfig(TensorConfig):
    optional: bool = Field(
        default=False, description="A request may leave it out, if the model allows that."
    )
    ragged: bool = Field(
        default=False, description="For a Python model: its shape may differ within a batch."
    )


class OutputConfig(TensorConfig):
    labels: Path | None = Field(
        default=None, description="A text file with a class on each line, for classification."
    )


class WarmupInput(Settings):
    datatype: Datatype | None = Field(default=None, description="It must be the model's.")
    dims: tuple[Natural, ...] = Field(description="As a request gives it, less the batch axis.")
    data: Annotated[Literal["zero", "random"], AnyCase] = Field(
        default="zero", description="Random floats are in [0, 1), and other numbers are 0 or 1."
    )
    file: Path | None = Field(
        default=None, description="In place of `data`: one row's bytes, as in a binary request."
    )


class WarmupConfig(Settings):
    name: str | None = Field(default=None, description="For messages.")
    batch_size: Count = Field(default=1, description="Rows, if the model has a batch axis.")
    count: Count = Field(default=1, le=_MAX_WARMUP_RUNS, description="How often it runs.")
    inputs: dict[str, WarmupInput] = Field(description="By name.")
