"""`options:` in a model's config or the server's. A backend's table says what each does."""

import math
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from trtserve.config.fields import AnyCase, Count, EmptySections, Settings, auto_or_boolean

# These change the graph or the build, so a prebuilt plan can't take them.
BUILD_OPTIONS = ("fuse_preprocess", "const_shape", "graph_opt_level", "async_exec_level")
_OUTPUT_OPTIONS = ("force_output_dynamic_alloc", "force_output_use_user_specified_memory")


def _number(value: object) -> object:
    """Parses a number or a fraction, since 1/255 is how a scale is known."""
    try:
        number = float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError, OverflowError):
        number = math.nan
    if not abs(number) < 1e38:
        raise ValueError(f"got {value!r}, expected a number, or a fraction such as 1/255")
    return number


def _not_zero(value: float) -> float:
    if abs(value) < 1e-30:
        raise ValueError(f"got {value:g}, expected a number other than zero")
    return value


def _datatype(value: object) -> object:
    return str(value).strip().lower().replace("float", "fp")


def _described_or_off(value: object) -> object:
    if isinstance(value, dict):
        return value
    if auto_or_boolean(value) == 0:
        return {}
    raise ValueError(
        f"got {value!r}, expected what to do for an input, as in "
        "{pixel_values: {scale: 1/255, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}}"
    )


Number = Annotated[float, BeforeValidator(_number)]
Factor = Annotated[Number, AfterValidator(_not_zero)]
NumberOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Level = Annotated[int, BeforeValidator(auto_or_boolean)]


class Preprocess(Settings):
    datatype: Annotated[Literal["uint8", "int8", "fp16", "fp32"], BeforeValidator(_datatype)] = (
        Field(default="uint8", alias="from", description="The datatype that clients send.")
    )
    layout: Annotated[Literal["nhwc", "nchw"], AnyCase] = Field(
        default="nhwc", description="The order of the axes that clients send. The model's is NCHW."
    )
    scale: Factor = Field(default=1, description="The model gets `(value * scale - mean) / std`.")
    mean: Annotated[tuple[Number, ...], NumberOrMany, Field(min_length=1)] = Field(
        default=(0,), description="One number, or one for each channel."
    )
    std: Annotated[tuple[Factor, ...], NumberOrMany, Field(min_length=1)] = Field(
        default=(1,), description="One number, or one for each channel."
    )
    channels: Count | None = Field(
        default=None,
        description="How many channels clients send, if the model has more. The rest are zeros.",
    )


class EngineOptions(Settings):
    weight_preprocess: bool = Field(
        default=True, description="Repack constant weights ahead of time."
    )
    fuse_preprocess: Annotated[
        dict[str, Preprocess], EmptySections, BeforeValidator(_described_or_off)
    ] = Field(
        default_factory=dict,
        description="By input: cast, normalise, pad and transpose an image inside the model.",
    )
    fake_next_exec: bool = Field(
        default=False, description="Set up each profile at load, in place of its warm-up run."
    )
    var_sanity_check_first_run: bool = Field(
        default=True, description="Check the outputs of a model's first run."
    )
    const_shape: bool = Field(
        default=False, description="Shapes never vary: fix them at the one profile's `opt`."
    )
    force_dynamic_alloc: bool = Field(
        default=False, description="Keep no activation memory between runs."
    )
    force_output_dynamic_alloc: bool = Field(
        default=False, description="Allocate outputs while running."
    )
    force_output_use_user_specified_memory: bool = Field(
        default=False, description="Write outputs straight into the server's buffers."
    )
    no_profiling_on_shape_change: bool = Field(
        default=False, description="Keep the chosen kernels when shapes change."
    )
    jit_level: Annotated[Level, Field(ge=0, le=2)] = Field(
        default=0, description="Generate fused element-wise (1) and reduction (2) kernels."
    )
    comp_node_seq_record_level: Annotated[Level, Field(ge=0, le=2)] = Field(
        default=0,
        validation_alias=AliasChoices("comp_node_seq_record_level", "cuda_graphs"),
        description="1: record a run's launches and replay them. 2: also free what replaying "
        "doesn't need.",
    )
    graph_opt_level: Annotated[Level, Field(ge=-3, le=3)] | None = Field(
        default=None,
        description="0 none, 1 local, 2 global, 3 all. Negative: the same, checked against the "
        "unoptimised model. It beats `device.optimization_level`.",
    )
    async_exec_level: Annotated[Level, Field(ge=0, le=64)] | None = Field(
        default=None, description="How many further branches of one run may go side by side."
    )
    enable_nchw88: bool = Field(default=True, description="The channel-blocked layout for x86.")
    enable_nchw4: bool = Field(default=False, description="A blocked INT8 layout for CUDA.")
    enable_nchw32: bool = Field(default=False, description="A blocked INT8 layout for CUDA.")
    enable_nchw64: bool = Field(default=False, description="A blocked INT4 layout for CUDA.")
    enable_nchw44: bool = Field(default=False, description="A blocked layout for Arm.")
    enable_nchw44_dot: bool = Field(default=False, description="A blocked INT8 layout for Arm.")
    enable_nhwcd4: bool = Field(default=False, description="A layout for mobile GPUs.")

    @field_validator("force_output_use_user_specified_memory")
    @classmethod
    def _one_way_for_outputs(cls, is_on: bool, info: ValidationInfo) -> bool:
        if is_on and info.data.get("force_output_dynamic_alloc"):
            raise ValueError("conflicts with force_output_dynamic_alloc. Turn one of them off")
        return is_on

    @property
    def cuda_graphs(self) -> bool:
        return self.comp_node_seq_record_level > 0

    def with_defaults(self, defaults: Self) -> Self:
        """Lays these options over the defaults.

        The way that these choose for outputs beats the other one in the defaults.
        """
        if any(getattr(self, name) for name in _OUTPUT_OPTIONS):
            turned_off = {name: False for name in _OUTPUT_OPTIONS if getattr(defaults, name)}
            defaults = defaults.model_copy(update=turned_off)
        return defaults.under(self)
