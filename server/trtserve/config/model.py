"""A model's config. It holds policy only: names, types and shapes come from the model."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trtserve.config.fields import AnyCase, Count, DurationNs, Natural, Settings, StrategyName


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


Range = Annotated[
    tuple[Natural, Natural, Natural], BeforeValidator(_range), AfterValidator(_ordered)
]


class ShapeRange(Settings):
    min: tuple[Natural, ...]
    opt: tuple[Natural, ...]
    max: tuple[Natural, ...]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max must have the same number of axes")
        for sizes in zip(self.min, self.opt, self.max, strict=True):
            _ordered(sizes)
        return self


class ProfileConfig(Settings):
    name: Annotated[str, Field(min_length=1)] | None = None  # default: its position
    strategy: StrategyName | None = None
    dims: dict[str, Range] = Field(default_factory=dict)  # by axis name
    shapes: dict[str, ShapeRange] = Field(default_factory=dict)  # by input; it beats `dims`


class BatchingConfig(Settings):
    enabled: Annotated[Literal["auto", True, False], BeforeValidator(_auto_or_boolean), AnyCase] = (
        "auto"
    )
    max_delay_ns: DurationNs = Field(default=0, alias="max_delay")


class QueueConfig(Settings):
    max_size: Count = 1024
    timeout_ns: DurationNs = Field(default=0, alias="timeout")  # 0: none


class ModelConfig(Settings):
    source: str | None = None
    device: Annotated[Literal["cpu"], AnyCase] | None = None
    strategy: StrategyName | None = None
    contexts: Count | None = None
    pinned: bool = False
    axes: dict[str, tuple[str | None, ...]] = Field(default_factory=dict)
    profiles: tuple[ProfileConfig, ...] = ()
    batching: BatchingConfig = BatchingConfig()
    queue: QueueConfig = QueueConfig()

    @property
    def profile_names(self) -> list[str]:
        return [profile.name or str(index) for index, profile in enumerate(self.profiles)]

    @model_validator(mode="after")
    def _distinct_profiles(self) -> Self:
        for name in self.profile_names:
            if self.profile_names.count(name) > 1:
                raise ValueError(f"profiles: two are named '{name}'. Rename one")
        return self

    def under(self, overlay: "ModelConfig") -> "ModelConfig":
        """Each top-level key that the overlay gives replaces this config's."""
        given = {name: getattr(overlay, name) for name in overlay.model_fields_set}
        return self.model_copy(update=given)
