"""What a set of models will take of a budget, from their footprints. It only adds up."""

from collections.abc import Sequence
from typing import NamedTuple

from trtserve.scheduler.footprint import Footprint


class Totals(NamedTuple):
    least_bytes: int  # the smallest budget that admits them
    most_bytes: int  # what the ledger can reach if the budget doesn't stop it
    least_pool_bytes: int


class Planned(NamedTuple):
    """All that loads under one name."""

    versions: Sequence[Footprint]
    is_pinned: bool
    is_provided: bool = False  # its load leaves a stream with blocks for its largest run

    @property
    def kept_bytes(self) -> int:
        return sum(each.kept_bytes for each in self.versions)

    @property
    def run_bytes(self) -> int:
        return max(each.run_bytes for each in self.versions)


def add_up(
    models: Sequence[Planned], stream_count: int, pool_limit_bytes: int | None, *, on_demand: bool
) -> Totals:
    footprints = [each for model in models for each in model.versions]
    kept_bytes = load_peak_bytes = 0
    for each in footprints:  # in the order in which they load
        load_peak_bytes = max(load_peak_bytes, kept_bytes + each.weights_bytes + each.warm_up_bytes)
        kept_bytes += each.kept_bytes
    # A block serves any run, so each of those in use at once can grow to the largest.
    lease_count = min(stream_count, sum(each.lease_count for each in footprints))
    run_count = min(stream_count, sum(each.run_count for each in footprints))
    most_bytes = sum(x.weights_bytes + x.most_contexts_bytes + x.overhead_bytes for x in footprints)
    least_pool_bytes = max(each.least_pool_bytes for each in footprints)
    pool_bytes = lease_count * max(each.lease_bytes for each in footprints)
    most_bytes += min(pool_bytes, max(pool_limit_bytes or pool_bytes, least_pool_bytes))
    for field in ("io_bytes", "spare_bytes", "switch_bytes"):
        most_bytes += run_count * max(getattr(each, field) for each in footprints)
    # Such blocks stay while the next model loads, unless it needs their room.
    provided = [each for model in models[:-1] if model.is_provided for each in model.versions]
    provided_bytes = sum(
        max((getattr(each, field) for each in provided), default=0)
        for field in ("lease_bytes", "io_bytes")
    )
    most_bytes = max(most_bytes, load_peak_bytes + provided_bytes)
    if not on_demand:
        least_bytes = kept_bytes + max(each.run_bytes for each in footprints)
        return Totals(max(least_bytes, load_peak_bytes), most_bytes, least_pool_bytes)

    # Any one model must fit beside all those that are pinned.
    pinned = [model for model in models if model.is_pinned]
    pinned_bytes = sum(model.kept_bytes for model in pinned)
    run_bytes = max((model.run_bytes for model in pinned), default=0)
    least_bytes = max(
        pinned_bytes
        + (0 if model.is_pinned else model.kept_bytes)
        + max(run_bytes, model.run_bytes)
        for model in models
    )
    return Totals(least_bytes, most_bytes, least_pool_bytes)
