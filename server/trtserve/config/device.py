"""`device:` in the server config. What each backend makes of a setting is in its support table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from trtserve.config.fields import (
    AnyCase,
    Count,
    DurationNs,
    Natural,
    PrecisionName,
    Settings,
    SizeOrShare,
)


def _listed(value: object) -> object:
    """Makes a list of `0,1`, as CUDA_VISIBLE_DEVICES has them, or of one id alone."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


def _distinct(ids: tuple[int, ...]) -> tuple[int, ...]:
    if not ids:
        raise ValueError("got no GPU, expected at least one. Leave the key out for all of them")
    if repeated := [each for each in ids if ids.count(each) > 1]:
        raise ValueError(f"got GPU {repeated[0]} twice, expected each once")
    return ids


GpuIds = Annotated[tuple[Natural, ...], BeforeValidator(_listed), AfterValidator(_distinct)]


class DeviceSettings(Settings):
    auto_keys = ("stream_count", "memory_pool_size")

    kind: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        default="auto", description="`auto` takes a GPU if one is usable, and otherwise the CPU."
    )
    device_id: Natural = Field(default=0, description="The GPU, as CUDA numbers them.")
    cuda_layer: Annotated[Literal["auto", "pycuda", "cuda-bindings"], AnyCase] = Field(
        default="auto",
        description="The package that calls CUDA. `auto` takes pycuda if it is installed and "
        "imports, and otherwise cuda-bindings.",
    )
    enable_multi_gpu: bool = Field(
        default=False, description="Serve on several GPUs, each with its streams, pool and budget."
    )
    preferred_gpu_ids: GpuIds | None = Field(
        default=None,
        description="Those GPUs, in the order in which they are filled. By default all, from "
        "`device_id` on.",
    )
    enable_peer_access: bool = Field(
        default=False, description="Let one GPU read another's memory."
    )
    enable_unified_memory: bool = Field(
        default=False, description="Allocate managed memory, for a GPU that shares the host's."
    )
    stream_count: Annotated[Count, Field(le=256)] = Field(
        default=4, description="How many batches run at once on each device."
    )
    enable_express_stream: bool = Field(
        default=True,
        description="Keep one more stream for short runs, for when other models' long runs occupy "
        "all of those.",
    )
    enable_intra_op_threads: bool = Field(
        default=True, description="Let a run on the CPU use the cores that no other run is using."
    )
    enable_async_execution: bool = Field(
        default=True, description="Queue a run's copies and its compute, and wait only once."
    )
    batch_size: Count = Field(
        default=32, description="The largest batch, for models that give no range."
    )
    dynamic_batch_sizing: bool = Field(
        default=True, description="Shrink a batch to what the free budget holds, rather than wait."
    )
    memory_pool_size: SizeOrShare | None = Field(
        default=None,
        description="The most that the shared pool may hold: a size, a share of the budget, or "
        "`auto` for what the budget leaves.",
    )
    pool_idle_timeout_ns: DurationNs = Field(
        default=0,
        alias="pool_idle_timeout",
        description="Give the pool back once nothing has run for this long. 0: never.",
    )
    kernel_cache_size: Count = Field(
        default=64, description="How many CUDA graphs get a user-managed context of their own."
    )
    optimization_level: Annotated[
        Literal["debug", "balanced", "performance", "extreme"], AnyCase
    ] = Field(default="balanced", description="How hard to optimise. It never changes precision.")
    precision_mode: PrecisionName = Field(
        default="native", description="The `precision` of models that name none."
    )
    enable_mixed_precision: bool = Field(
        default=True, description="Let `adaptive` precision consider `mixed`."
    )
    enable_tensor_cores: bool = Field(
        default=True, description="Let FP32 products round their inputs to TF32."
    )
    enable_memory_compression: bool = Field(
        default=False, description="Hold weights compressed on the device."
    )

    @field_validator("preferred_gpu_ids")
    @classmethod
    def _agree(cls, ids: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if (device_id := info.data.get("device_id")) is None:
            return ids  # it has a fault of its own
        if not info.data.get("enable_multi_gpu", True) and ids != (device_id,):
            raise ValueError(
                f"got {list(ids)}, but only GPU {device_id} is used. Add `enable_multi_gpu: true`"
            )
        if device_id and device_id not in ids:
            raise ValueError(f"got {list(ids)}, which lacks device_id {device_id}. Give only one")
        return ids
