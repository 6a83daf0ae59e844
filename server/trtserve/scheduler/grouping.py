"""Chooses which lengths share a run: padding saves a run's fixed cost, and adds to each row's."""

from collections.abc import Sequence
from typing import NamedTuple

from trtserve.spec.costs import RunCost


class Waiting(NamedTuple):
    """The requests of one length."""

    rows: int
    max_rows: int  # in one run of that length
    cost: RunCost


def cheapest_groups(lengths: Sequence[Waiting]) -> list[range]:
    """Divides them, shortest first, into the groups that take least time in all.

    Judging each pair alone wouldn't do: thirty short requests may each be cheaper beside a long one
    than alone, and are far cheaper together.
    """
    totals_ns, starts = [0.0], []  # for each count of lengths: its cost, and its last group
    for end, (_, max_rows, (fixed_ns, row_ns)) in enumerate(lengths):
        best_ns, best_start, rows = float("inf"), end, 0
        for start in range(end, -1, -1):
            own = lengths[start]
            if own.rows * (row_ns - own.cost.row_ns) > own.cost.fixed_ns * _runs(own.rows, own):
                break  # its padding costs more than runs of its own would
            rows += own.rows
            total_ns = totals_ns[start] + -(-rows // max_rows) * fixed_ns + rows * row_ns
            if total_ns < best_ns:
                best_ns, best_start = total_ns, start
        totals_ns.append(best_ns)
        starts.append(best_start)
    groups, end = [], len(lengths)
    while end:
        groups.append(range(starts[end - 1], end))
        end = starts[end - 1]
    return groups


def _runs(rows: int, length: Waiting) -> int:
    return -(-rows // length.max_rows)
