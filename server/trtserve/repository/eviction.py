"""Chooses which models must go, to make room. It only decides."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from trtserve.memory.budget import Span


class Resident(NamedTuple):
    name: str
    kept_bytes: int  # what unloading it would add to the room
    run_bytes: int  # its largest run, as far as its profiles bound it
    wanted_run_bytes: int  # or a larger one that traffic has asked for
    is_busy: bool
    used_ns: int
    is_evictable: bool


class Verdict(NamedTuple):
    victims: list[str] | None  # None: it can't fit, whatever goes
    needed_bytes: int  # with the room for a run
    free_bytes: int  # once they have gone; if it can't fit, once all have that may


def choose_victims(
    residents: Sequence[Resident],
    room_bytes: int,
    size_bytes: int,
    span: Span,
    *,
    run_bytes: int = 0,
    replaced: str | None = None,
) -> Verdict:
    """Chooses the fewest that must go: the copy being replaced, then the least recently used.

    Memory that is kept must leave room for the largest run of every model that stays, and for
    `run_bytes`. That is what lets every accepted request run in the end.
    """
    others = sorted(
        (each for each in residents if each.is_evictable and each.name != replaced),
        key=lambda each: (each.is_busy, each.used_ns),
    )
    everyone = [each for each in residents if each.name == replaced] + others
    attempts: dict[Span, list[tuple[list[Resident], Callable[[Resident], int]]]] = {
        Span.KEPT: [
            (others, lambda each: each.wanted_run_bytes),
            (everyone, lambda each: each.run_bytes),
        ],
        # Better that traffic waits for a build than that the build is refused.
        Span.BUILD: [(others, lambda each: each.run_bytes), (everyone, lambda _: 0)],
        # But not that a model stops serving for minutes, to build its own successor.
        Span.LONG_BUILD: [(others, lambda each: each.run_bytes), (others, lambda _: 0)],
        Span.RUN: [(everyone, lambda _: 0)],
    }
    tries = attempts[span]
    if replaced and span is Span.KEPT:  # a swap doesn't cost others their place, if it can help it
        tries = tries[1:]
    for candidates, run_of in tries:
        names = {each.name for each in candidates}
        staying_bytes = max([run_bytes, *(run_of(r) for r in residents if r.name not in names)])
        # For each count of victims, the largest run of those that are left.
        runs = list(accumulate(map(run_of, reversed(candidates)), max, initial=staying_bytes))
        freed = accumulate((each.kept_bytes for each in candidates), initial=room_bytes)
        for count, (largest_bytes, free_bytes) in enumerate(zip(runs[::-1], freed, strict=True)):
            if size_bytes + largest_bytes <= free_bytes:
                victims = [each.name for each in candidates[:count]]
                return Verdict(victims, size_bytes + largest_bytes, free_bytes)
    return Verdict(None, size_bytes + largest_bytes, free_bytes)
