"""What a backend makes of each device setting and engine option. None is silently ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from trtserve.config.fields import Settings
from trtserve.errors import Fault


class Status(StrEnum):
    APPLIED = "applied"  # it changes behaviour
    AUTOMATIC = "automatic"  # the backend always does this, or decides for itself
    UNAVAILABLE = "unavailable"  # turning it on is refused
    NOT_APPLICABLE = "not_applicable"  # it is passed over, so that one file serves CPU and GPU


@dataclass(frozen=True)
class Support:
    status: Status
    reason: str  # whole sentences. If it is unavailable, they end with the nearest alternative.
    refused_values: Mapping[object, str] = field(default_factory=dict)  # each with its reason


def applied(reason: str, refused_values: Mapping[object, str] | None = None) -> Support:
    return Support(Status.APPLIED, reason, refused_values or {})


def automatic(reason: str) -> Support:
    return Support(Status.AUTOMATIC, reason)


def unavailable(reason: str) -> Support:
    return Support(Status.UNAVAILABLE, reason)


def not_applicable(reason: str) -> Support:
    return Support(Status.NOT_APPLICABLE, reason)


# The server does these itself, around any backend.
COMMON = {
    "batch_size": applied("It bounds the rows merged, where no profile does."),
    "dynamic_batch_sizing": applied("A batch is halved until it fits."),
    "memory_pool_size": applied("Runs wait for the pool, and a larger one is refused."),
    "precision_mode": applied("It picks the weight materializer."),
    "enable_mixed_precision": applied("`adaptive` considers `mixed`."),
    "fuse_preprocess": applied("Nodes are added to the ONNX graph."),
    "force_dynamic_alloc": applied("A run's lease goes back to the device, not to the pool."),
    **dict.fromkeys(
        ("enable_nchw44", "enable_nchw44_dot", "enable_nhwcd4"),
        unavailable("The library has no such layout. Leave it out: it picks its own."),
    ),
}


class Review(NamedTuple):
    """The keys that the user gave and that a backend doesn't apply, sorted by why not."""

    refused: dict[str, str]  # each with its reason
    not_applicable: list[str]
    automatic: list[str]

    def faults(self, backend_name: str) -> list[Fault]:
        lead = f"is unavailable on {backend_name}"
        return [(tuple(key.split(".")), f"{lead}. {why}") for key, why in self.refused.items()]


def review(table: Mapping[str, Support], sections: Mapping[str, Settings]) -> Review:
    found = Review({}, [], [])
    for section, settings in sections.items():
        for name in sorted(settings.model_fields_set & table.keys()):
            key, value, support = f"{section}.{name}", getattr(settings, name), table[name]
            if support.status is Status.NOT_APPLICABLE:
                found.not_applicable.append(key)
            elif support.status is Status.AUTOMATIC:
                found.automatic.append(key)
            elif support.status is Status.UNAVAILABLE and value:
                found.refused[key] = support.reason
            elif support.refused_values and value in support.refused_values:
                found.refused[key] = support.refused_values[value]
    return found
