"""A model's config. It holds policy only: names, types and shapes come from the model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from trtserve.config.fields import (
    AnyCase,
    Count,
    DurationNs,
    Int64,
    Natural,
    OneOrMany,
    PrecisionName,
    Settings,
    StrategyName,
    auto_or_boolean,
    validate_beside,
)
from trtserve.config.options import EngineOptions
from trtserve.units import parse_share_bytes


def _range(value: object) -> object:
    if isinstance(value, int | str):
        return [value] * 3
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise ValueError(f"got {value}, expected [min, opt, max], or one size")
    return value


def _ordered(sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    if list(sizes) != sorted(sizes):
        raise ValueError("got min {}, opt {}, max {}; expected min <= opt <= max".format(*sizes))
    return sizes


def _versions(value: object) -> str | tuple[int, ...]:
    if (word := str(value).strip().lower()) in ("latest", "all"):
        return word
    words = [str(each).strip() for each in (value if isinstance(value, list | tuple) else [value])]
    if not words or not all(each.isdecimal() and int(each) for each in words):
        raise ValueError(f"got {value!r}, expected latest, all, or a list of version numbers")
    return tuple(sorted(set(map(int, words))))


def _device(value: object) -> str | None:
    match = re.fullmatch(r"auto|(cpu|cuda)|cuda:0*(\d+)", str(value).strip().lower())
    if match is None:
        raise ValueError(f"got {value!r}, expected cpu, cuda or cuda:N")
    return f"cuda:{match[2]}" if match[2] else match[1]


def _share(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}, expected a number such as 0.02, or 2%")
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", str(value))
    return float(match[1]) / 100 if match else value


def _below_all(share: float) -> float:
    if share >= 1:
        raise ValueError(f"got {share:g}, which is {share:.0%}, expected less, such as 0.05 or 5%")
    return share


def _resident_share(value: object) -> object:
    # A bare 0 could mean `false`, or that none stays, which is the opposite.
    if re.fullmatch(r"[\d.\s]+", str(value)):
        raise ValueError(f"got {value}, expected a size or a share with its unit: 2GiB, 50%")
    if (value := auto_or_boolean(value)) is None or isinstance(value, bool):
        return "0%" if value else None
    parse_share_bytes(str(value), whole_bytes=0)
    return str(value)


Range = Annotated[
    tuple[Natural, Natural, Natural], BeforeValidator(_range), AfterValidator(_ordered)
]


class ValueRange(Settings):
    min: tuple[Int64, ...] = Field(description="The least of each.")
    opt: tuple[Int64, ...] = Field(description="What to optimise for.")
    max: tuple[Int64, ...] = Field(description="The most of each.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of axes")
        for sizes in zip(self.min, self.opt, self.max, strict=True):
            _ordered(sizes)
        return self


class ShapeRange(ValueRange):
    min: tuple[Natural, ...] = Field(description="The smallest shape.")
    opt: tuple[Natural, ...] = Field(description="The shape to optimise for.")
    max: tuple[Natural, ...] = Field(description="The largest shape.")


class ProfileConfig(Settings):
    index: Natural | None = Field(
        default=None,
        description="Which profile of a prebuilt plan this is. By default, its position.",
    )
    name: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="By default, its index."
    )
    strategy: StrategyName | None = Field(default=None, description="By default, the model's.")
    dims: dict[str, Range] = Field(
        default_factory=dict, description="By axis name: `[min, opt, max]`, or one size."
    )
    shapes: dict[str, ShapeRange] = Field(
        default_factory=dict, description="By input. For that input it beats `dims`."
    )
    values: dict[str, ValueRange] = Field(
        default_factory=dict, description="By input, for one that holds a shape."
    )


class BatchingConfig(Settings):
    enabled: Annotated[Literal["auto", True, False], BeforeValidator(auto_or_boolean), AnyCase] = (
        Field(
            default="auto",
            description="`true` vouches for a model that the batching check can't judge.",
        )
    )
    max_delay_ns: DurationNs = Field(
        default=0,
        alias="max_delay",
        description="How long the oldest request waits for a batch to fill.",
    )


class QueueConfig(Settings):
    max_size: Count = Field(default=1024, description="Waiting requests, not running ones.")
    timeout_ns: DurationNs = Field(
        default=0, alias="timeout", description="The longest wait in the queue. 0: no limit."
    )


class ModelConfig(Settings):
    source: str | None = Field(
        default=None, description="A path, or a hub file. By default, the folder's model file."
    )
    versions: Annotated[str | tuple[int, ...], BeforeValidator(_versions)] = Field(
        default="latest", description="Which version folders serve: `latest`, `all`, or a list."
    )
    device: Annotated[str | None, BeforeValidator(_device)] = Field(
        default=None,
        description="`cpu`, beside the server's GPUs; or `cuda:N`, one of them. By default, the "
        "first with room.",
    )
    replicas: Count = Field(default=1, description="On how many GPUs it is loaded.")
    strategy: StrategyName | None = Field(
        default=None, description="For profiles that name none. By default, the server's."
    )
    contexts: Count | None = Field(
        default=None, description="The most that run at once in each group. By default, one a lane."
    )
    pinned: bool = Field(default=False, description="Never evicted, nor unloaded for being idle.")
    precision: PrecisionName | None = Field(
        default=None,
        description="`native` is the file's own; `fp32` means the same. By default, the server's "
        "`device.precision_mode`.",
    )
    samples: Path | None = Field(
        default=None,
        description="A file of real inputs: request bodies as JSON Lines, or an `.npz`.",
    )
    tolerance: Annotated[
        float, BeforeValidator(_share), Field(gt=0, allow_inf_nan=False), AfterValidator(_below_all)
    ] = Field(
        default=0.01,
        description="The largest relative L2 error that a lower precision may cause, such as 0.02 "
        "or 2%.",
    )
    axes: dict[str, tuple[str | None, ...]] = Field(
        default_factory=dict,
        description="Axis names by tensor, for axes that have none or a useless one such as `?`.",
    )
    profiles: tuple[ProfileConfig, ...] = Field(
        default=(), description="Ranges of shapes. With none, the model gets one named `default`."
    )
    batching: BatchingConfig = Field(
        default=BatchingConfig(), description="Merging requests into one run."
    )
    queue: QueueConfig = Field(default=QueueConfig(), description="Limits on waiting.")
    options: EngineOptions = Field(
        default=EngineOptions(), description="Each one that is given beats the server's."
    )
    plugins: Annotated[tuple[Path, ...], OneOrMany] = Field(
        default=(), description="TensorRT plugin libraries."
    )
    allow_host_code: bool = Field(
        default=False, description="Load a plan that carries code for the host."
    )
    weight_streaming: Annotated[str | None, BeforeValidator(_resident_share)] = Field(
        default=None,
        description="How much of the streamable weights stays on the GPU: a size, a share, or "
        "`true` for none. By default they aren't streamed.",
    )

    @property
    def gpu_keys(self) -> list[str]:
        """Those that are turned on, of the keys that mean nothing on a CPU."""
        settings = {
            "device": self.device not in (None, "cpu"),
            "replicas": self.replicas > 1,
            "plugins": self.plugins,
            "allow_host_code": self.allow_host_code,
            "weight_streaming": self.weight_streaming,
        }
        return [key for key, value in settings.items() if value]

    @property
    def profile_indexes(self) -> list[int]:
        entries = enumerate(self.profiles)
        return [place if each.index is None else each.index for place, each in entries]

    @property
    def profile_names(self) -> list[str]:
        entries = zip(self.profiles, self.profile_indexes, strict=True)
        return [profile.name or str(index) for profile, index in entries]

    @field_validator("replicas")
    @classmethod
    def _not_on_one_device(cls, replicas: int, info: ValidationInfo) -> int:
        if replicas > 1 and (device := info.data.get("device")) not in (None, "cuda"):
            raise ValueError(f"got {replicas}, but `device: {device}` is one device. Give only one")
        return replicas

    @field_validator("profiles", mode="wrap")
    @classmethod
    def _distinct(cls, profiles: object, handler: ValidatorFunctionWrapHandler) -> object:
        problems: dict[tuple[int | str, ...], str] = {}
        indexes, names = set(), set()
        for place, index, name in _identities(profiles):
            if index in indexes:
                problems[place,] = f"two have the index {index}. Give each its own"
            elif name in names:
                problems[place,] = f"two are named '{name}'. Rename one"
            indexes.add(index)
            names.add(name)
        return validate_beside(handler, profiles, problems)


def _identities(profiles: object) -> Iterator[tuple[int, int, str]]:
    """The place, index and name of each profile that has no fault in those two keys."""
    for place, entry in enumerate(profiles if isinstance(profiles, list | tuple) else ()):
        if isinstance(entry, dict):
            entry = {key: entry.get(key) for key in ("index", "name")}
        try:
            profile = ProfileConfig.model_validate(entry)
        except ValidationError:
            continue
        index = place if profile.index is None else profile.index
        yield place, index, profile.name or str(index)
