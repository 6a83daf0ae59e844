"""`batching:` and `queue:` in a model's config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from trtserve.config.fields import (
    AnyCase,
    Count,
    DurationNs,
    EmptySections,
    Settings,
    SizeBytes,
    Underscored,
    auto_or_boolean,
)

LEAST_URGENT = 1 << 64  # after any priority that the protocol can carry

Scalar = bool | int | float | str


def _scalar(value: object) -> Scalar:
    if not isinstance(value, Scalar):
        raise ValueError(
            f"got {'nothing' if value is None else value}, expected one value, such as 0"
        )
    return value


class PadConfig(Settings):
    axis: str = Field(description="The name of the axis whose length varies.")
    values: dict[str, Annotated[Scalar, BeforeValidator(_scalar)]] = Field(
        default_factory=dict, description="What to fill with, by input. By default 0."
    )


class BatchingConfig(Settings):
    enabled: Annotated[
        Literal["auto", "by_graph", True, False], BeforeValidator(auto_or_boolean), Underscored
    ] = Field(
        default="auto",
        description="For a model that the trials at load can't judge: `by_graph` batches it if its "
        "graph keeps rows apart, and `true` vouches for it.",
    )
    max_delay_ns: DurationNs = Field(
        default=0,
        alias="max_delay",
        description="How long the oldest request waits for a batch to fill.",
    )
    preferred_sizes: tuple[Count, ...] = Field(
        default=(), description="A batch of exactly so many rows doesn't wait for `max_delay`."
    )
    pad: PadConfig | None = Field(
        default=None, description="Lets requests of different lengths share a run."
    )


class QueuePolicy(Settings):
    max_size: Count = Field(
        default=1024,
        description="Waiting requests, not running ones. With `priority_levels`, of each level.",
    )
    timeout_ns: DurationNs = Field(
        default=0, alias="timeout", description="The longest wait in the queue. 0: no limit."
    )
    on_timeout: Annotated[Literal["reject", "delay"], AnyCase] = Field(
        default="reject", description="`delay` only moves it behind the others of its priority."
    )


class QueueConfig(QueuePolicy):
    max_bytes: SizeBytes = Field(
        default=512 << 20,
        description="The waiting requests' inputs, in all. An empty queue takes one of any size.",
    )
    priority_levels: Count | None = Field(
        default=None, description="The least urgent `priority`. By default any number is one."
    )
    default_priority: Count | None = Field(
        default=None, description="For a request with none of those. By default, the least urgent."
    )
    by_priority: Annotated[dict[Count, QueuePolicy], EmptySections] = Field(
        default_factory=dict, description="What differs for a level."
    )

    def level_of(self, priority: int) -> int:
        if 0 < priority <= (self.priority_levels or priority):
            return priority
        return self.default_priority or self.priority_levels or LEAST_URGENT

    def policy(self, level: int) -> QueuePolicy:
        own = self.by_priority.get(level)
        return self if own is None else QueuePolicy.under(self, own)

    def terms(self, priority: int) -> tuple[int, int, int]:
        """Returns a request's level, and the waits until it is rejected and delayed. 0: never."""
        policy = self.policy(level := self.level_of(priority))
        delays = policy.on_timeout == "delay"
        return (level, 0, policy.timeout_ns) if delays else (level, policy.timeout_ns, 0)

    @field_validator("default_priority")
    @classmethod
    def _is_a_level(cls, level: int, info: ValidationInfo) -> int:
        if level > (count := info.data.get("priority_levels") or level):
            raise ValueError(f"got {level}, expected one of the {count} priority_levels")
        return level

    @field_validator("by_priority")
    @classmethod
    def _are_levels(cls, policies: dict[int, QueuePolicy], info: ValidationInfo) -> object:
        level = max(policies, default=0)
        if level > (info.data.get("priority_levels", level) or 0):
            raise ValueError(f"has level {level}, so priority_levels must be at least that")
        return policies
