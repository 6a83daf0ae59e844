"""What a set of models will take of a budget, from their footprints. It only adds up."""

from collections.abc import Sequence
from typing import NamedTuple

from trtserve.scheduling.footprint import Footprint


class Totals(NamedTuple):
    least_bytes: int  # the smallest budget that admits them
    most_bytes: int  # what the ledger can reach if the budget doesn't stop it


def add_up(
    footprints: Sequence[Footprint], pinned: Sequence[bool], lane_count: int, *, on_demand: bool
) -> Totals:
    kept_bytes = load_peak_bytes = 0
    for each in footprints:  # in the order in which they load
        load_peak_bytes = max(load_peak_bytes, kept_bytes + each.weights_bytes + each.warm_up_bytes)
        kept_bytes += each.kept_bytes
    lane_bytes = sum(
        max(getattr(each, field) for each in footprints)
        for field in ("lease_bytes", "io_bytes", "spare_bytes", "switch_bytes")
    )
    most_bytes = sum(each.weights_bytes + each.most_contexts_bytes for each in footprints)
    most_bytes = max(most_bytes + lane_count * lane_bytes, load_peak_bytes)
    if not on_demand:
        least_bytes = kept_bytes + max(each.run_bytes for each in footprints)
        return Totals(max(least_bytes, load_peak_bytes), most_bytes)

    # Any one model must fit beside all those that are pinned.
    staying = [each for each, is_pinned in zip(footprints, pinned, strict=True) if is_pinned]
    staying_bytes = sum(each.kept_bytes for each in staying)
    run_bytes = max((each.run_bytes for each in staying), default=0)
    least_bytes = max(
        staying_bytes + (0 if is_pinned else each.kept_bytes) + max(run_bytes, each.run_bytes)
        for each, is_pinned in zip(footprints, pinned, strict=True)
    )
    return Totals(least_bytes, most_bytes)
