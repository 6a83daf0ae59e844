"""`sequences:` in a model's config."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trtserve.config.fields import (
    AnyCase,
    AxisSize,
    Count,
    DurationNs,
    Settings,
    SizeBytes,
)
from trtserve.config.options import Number
from trtserve.config.tensors import Datatype, Dims
from trtserve.spec.sequences import ControlKind

DEFAULT_SLOTS = 1024


class ControlConfig(Settings):
    kind: Annotated[ControlKind, AnyCase] = Field(
        description="What the input is told: whether the chunk is the first or the last, whether "
        "its slot has one, or the sequence's id."
    )
    datatype: Datatype | None = Field(default=None, description="An engine's must be the model's.")
    values: tuple[Number, ...] = Field(
        default=(0, 1), min_length=2, max_length=2, description="For no, and for yes."
    )


class StateConfig(Settings):
    output: str = Field(
        min_length=1, description="The output that the next chunk gets as this input."
    )
    datatype: Datatype | None = Field(default=None, description="An engine's must be the model's.")
    dims: Dims | None = Field(
        default=None, description="After the batch axis. -1 is any size. By default, the engine's."
    )
    initial_dims: tuple[AxisSize, ...] | None = Field(
        default=None, description="For the first chunk. By default `dims`, with 1 for each -1."
    )
    initial_file: Path | None = Field(
        default=None, description="Its first bytes, as in a binary request. By default, zeros."
    )


class SequenceConfig(Settings):
    strategy: Annotated[Literal["oldest", "direct"], AnyCase] = Field(
        default="oldest",
        description="`direct` also gives each sequence a fixed place among the requests of a "
        "Python model's `execute`.",
    )
    slots: Count | None = Field(
        default=None,
        description=f"How many sequences may be open. Others wait. By default {DEFAULT_SLOTS}, or "
        "with `direct`, `max_batch_size` for each instance.",
    )
    idle_timeout_ns: DurationNs = Field(
        default=60 * 10**9,
        gt=0,
        alias="idle_timeout",
        description="A sequence that gets no chunk for this long is ended.",
    )
    controls: dict[str, ControlConfig] = Field(
        default_factory=dict, description="By input: those that the server fills in."
    )
    states: dict[str, StateConfig] = Field(
        default_factory=dict, description="By input: what the server keeps between chunks."
    )
    max_state_bytes: SizeBytes = Field(
        default=64 << 20, alias="max_state_size", description="Of one sequence's states together."
    )
