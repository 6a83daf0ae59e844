"""A model's config. It holds policy only: names, types and shapes come from the model."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from trtserve.config.fields import (
    AnyCase,
    Count,
    DurationNs,
    Int64,
    Natural,
    OneOrMany,
    Settings,
    StrategyName,
)
from trtserve.units import parse_share_bytes


def _range(value: object) -> object:
    if isinstance(value, int | str):
        return [value] * 3
    if not isinstance(value, list) or len(value) != 3:
        raise ValueError(f"got {value}, expected [min, opt, max], or one size")
    return value


def _ordered(sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    if list(sizes) != sorted(sizes):
        raise ValueError("got min {}, opt {}, max {}; expected min <= opt <= max".format(*sizes))
    return sizes


def _auto_or_boolean(value: object) -> object:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    return words.get(value, value) if isinstance(value, str) else value


def _versions(value: object) -> str | tuple[int, ...]:
    if (word := str(value).strip().lower()) in ("latest", "all"):
        return word
    words = [str(each).strip() for each in (value if isinstance(value, list | tuple) else [value])]
    if not words or not all(each.isdecimal() and int(each) for each in words):
        raise ValueError(f"got {value!r}, expected latest, all, or a list of version numbers")
    return tuple(sorted(set(map(int, words))))


def _resident_share(value: object) -> object:
    value = _auto_or_boolean(value.strip().lower() if isinstance(value, str) else value)
    if value is None or isinstance(value, bool):
        return "0" if value else None
    if isinstance(value, int | float) and value:
        raise ValueError(f"got {value}, expected a size or a share with its unit: 2GiB, 50%")
    parse_share_bytes(str(value), whole_bytes=0)
    return str(value)


Range = Annotated[
    tuple[Natural, Natural, Natural], BeforeValidator(_range), AfterValidator(_ordered)
]


class ValueRange(Settings):
    min: tuple[Int64, ...]
    opt: tuple[Int64, ...]
    max: tuple[Int64, ...]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of axes")
        for sizes in zip(self.min, self.opt, self.max, strict=True):
            _ordered(sizes)
        return self


class ShapeRange(ValueRange):
    min: tuple[Natural, ...]
    opt: tuple[Natural, ...]
    max: tuple[Natural, ...]


class ProfileConfig(Settings):
    index: Natural | None = None  # in a prebuilt plan; default: its position
    name: Annotated[str, Field(min_length=1)] | None = None  # default: its index
    strategy: StrategyName | None = None
    dims: dict[str, Range] = Field(default_factory=dict)  # by axis name
    shapes: dict[str, ShapeRange] = Field(default_factory=dict)  # by input; it beats `dims`
    values: dict[str, ValueRange] = Field(default_factory=dict)  # by input that holds a shape


class BatchingConfig(Settings):
    enabled: Annotated[Literal["auto", True, False], BeforeValidator(_auto_or_boolean), AnyCase] = (
        "auto"
    )
    max_delay_ns: DurationNs = Field(default=0, alias="max_delay")


class QueueConfig(Settings):
    max_size: Count = 1024
    timeout_ns: DurationNs = Field(default=0, alias="timeout")  # 0: none


class EngineOptions(Settings):
    cuda_graphs: bool = False


class ModelConfig(Settings):
    source: str | None = None
    versions: Annotated[str | tuple[int, ...], PlainValidator(_versions)] = "latest"
    device: Annotated[Literal["cpu"], AnyCase] | None = None
    strategy: StrategyName | None = None
    contexts: Count | None = None
    pinned: bool = False
    axes: dict[str, tuple[str | None, ...]] = Field(default_factory=dict)
    profiles: tuple[ProfileConfig, ...] = ()
    batching: BatchingConfig = BatchingConfig()
    queue: QueueConfig = QueueConfig()
    options: EngineOptions = EngineOptions()
    plugins: Annotated[tuple[Path, ...], OneOrMany] = ()
    allow_host_code: bool = False
    # How much of the streamable weights stays on the GPU. None: they aren't streamed.
    weight_streaming: Annotated[str | None, BeforeValidator(_resident_share)] = None

    @property
    def gpu_keys(self) -> list[str]:
        """Those that are turned on, of the keys that mean nothing on a CPU."""
        settings = {
            "options.cuda_graphs": self.options.cuda_graphs,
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

    @model_validator(mode="after")
    def _distinct_profiles(self) -> Self:
        for index in self.profile_indexes:
            if self.profile_indexes.count(index) > 1:
                raise ValueError(f"profiles: two have the index {index}. Give each its own")
        for name in self.profile_names:
            if self.profile_names.count(name) > 1:
                raise ValueError(f"profiles: two are named '{name}'. Rename one")
        return self

    def under(self, overlay: "ModelConfig") -> "ModelConfig":
        """Each top-level key that the overlay gives replaces this config's."""
        given = {name: getattr(overlay, name) for name in overlay.model_fields_set}
        return self.model_copy(update=given)
