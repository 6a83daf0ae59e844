"""What `plan` finds, which is the body of its JSON, and the reasons that leave it unknown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trtserve.spec.profiles import Strategy


@dataclass(frozen=True)
class ProfilePlan:
    profile: str
    strategy: Strategy
    # These are of one run at its largest shapes, and None if it has none.
    activation_bytes: int | None
    io_bytes: int | None
    max_batch_size: int | None  # None also if the model has no batch axis
    optimal_batch_size: int | None  # 0: not even its smallest batch fits. None also if unknown.
    failure: str | None = None  # the model's message, if it can't run the largest shapes
    open_inputs: list[str] = field(default_factory=list)  # with an axis that has no range
    unmeasured_inputs: list[str] = field(default_factory=list)  # optional, and left out of its runs
    # These are as in Coverage.
    sample_count: int = 0
    measured_count: int = 0
    has_largest_sample: bool = False


@dataclass(frozen=True)
class ModelPlan:
    model: str
    version: str
    device: str
    precision: str
    pinned: bool
    weights_bytes: int
    contexts_bytes: int
    overhead_bytes: int  # what its load takes outside the allocator
    profiles: list[ProfilePlan]
    declared_bytes: int = 0  # a Python model's `memory`
    sizing_inputs: list[str] = field(default_factory=list)  # whose values decide what a run needs
    is_batched: bool = False  # so a request with too many rows is run in slices


@dataclass(frozen=True)
class Unknown:
    """A reason why the figures don't show that the models fit."""

    cause: Literal["open_ended", "fails", "values", "undeclared", "device_full", "overhead"]
    model: str | None  # None: it is about the device
    version: str | None
    profile: str | None
    reason: str


def unknowns_of(model: ModelPlan) -> Iterator[Unknown]:
    """Yields each reason why an engine's runs may need more than was measured."""
    for each in model.profiles:
        place = model.model, model.version, each.profile
        if each.open_inputs:
            reason = f"it is open-ended in {quoted(each.open_inputs)}"
            yield Unknown("open_ended", *place, reason)
        if each.failure is not None:
            yield Unknown("fails", *place, f"its largest shape fails: {each.failure}")
        if model.sizing_inputs and not each.measured_count:
            lack = "none of its samples runs" if each.sample_count else "it has no samples"
            reason = f"its need depends on the values of {quoted(model.sizing_inputs)}, and {lack}"
            yield Unknown("values", *place, reason)


def quoted(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


@dataclass(frozen=True)
class PipelinePlan:
    """What an ensemble, or a Python model with `calls`, needs of a device if it is alone there."""

    model: str
    version: str
    models: list[str]  # that it runs on this device
    least_bytes: int  # with --load on-demand, so that its models take turns
    resident_bytes: int  # so that none is ever evicted


@dataclass(frozen=True)
class Plan:
    fits: bool | None  # None: nothing shows that they don't, but there are `unknowns`
    device: str
    device_name: str
    backend: str
    lanes: int  # the count of streams
    load: str
    budget_bytes: int
    total_bytes: int  # the most that the ledger reaches, unless loads overlap in spare room
    least_bytes: int
    pool_limit_bytes: int | None
    least_pool_bytes: int  # the largest lease
    unconstrained_bytes: int
    is_bounded: bool  # False: an open-ended profile can take more than these figures say
    by_strategy: dict[Strategy, int]
    least_by_strategy: dict[Strategy, int]
    # Those that every profile may be given, and with which the budget and the pool admit them all.
    admitting_strategies: list[Strategy]
    least_on_demand_bytes: int
    margin_bytes: int  # to allow beyond any least figure, since overhead differs from load to load
    unknowns: list[Unknown]
    models: list[ModelPlan]
    pipelines: list[PipelinePlan]


def fits_together(plans: Sequence[Plan]) -> bool | None:
    answers = {each.fits for each in plans}
    return False if False in answers else None if None in answers else True
