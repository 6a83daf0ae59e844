"""What a model takes of a device, from its measured sizes. Admission and `plan` both use it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

from trtserve.memory.budget import Saving, whole_pages
from trtserve.profiler.measured import Measured
from trtserve.spec.profiles import Profile, Strategy

FEWER_CONTEXTS = "set fewer `contexts`"
FEWER_MODELS = "keep fewer models loaded"
SMALLER_REQUEST = "send a request that needs less"
USE_THE_POOL = "use the user_managed strategy"


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    contexts_bytes: int  # those that are made at load, with their blocks
    most_contexts_bytes: int  # what traffic can make of them
    switch_bytes: int  # that one stream holds besides, during a switch
    lease_bytes: int  # the largest of each that one stream can need
    io_bytes: int
    spare_bytes: int
    least_pool_bytes: int  # the largest lease of a bounded profile, which the pool must hold
    lease_count: int  # how many of its runs can hold a lease at once
    run_count: int  # and how many can run at once
    run_bytes: int  # the largest single run, beyond what is kept
    warm_up_bytes: int  # the largest at load, beyond the weights
    blocks_bytes: int = 0  # of its contexts' bytes, those that are activation blocks
    further_contexts_bytes: int = 0  # and those beyond the first context of each group
    overhead_bytes: int = 0  # what its load took outside the allocator, once it has been loaded
    declared_bytes: int = 0  # that a Python model's config asks for

    @classmethod
    def declared(cls, size_bytes: int) -> Self:
        """Returns that of a model that no stream runs."""
        return cls(**{each.name: 0 for each in fields(cls)} | {"declared_bytes": size_bytes})

    @property
    def kept_bytes(self) -> int:
        return self.weights_bytes + self.contexts_bytes + self.overhead_bytes + self.declared_bytes


def max_express_bytes(largest_run_bytes: int) -> int:
    """Returns what a run on the express stream may take of each kind of memory, beside such a run.

    It is little enough that plans can count it without growing much.
    """
    return max(largest_run_bytes // 16, 1 << 20)


def savings_in(footprints: Sequence[Footprint]) -> list[Saving]:
    """Lists what other settings could save of what these models keep, with their largest run."""
    if not footprints:
        return []
    blocks_bytes, run_bytes = (
        sum(x.blocks_bytes for x in footprints),
        max(x.run_bytes for x in footprints),
    )
    # A run that has no block of its own takes what its warm-up took.
    pooled_bytes = blocks_bytes and blocks_bytes + run_bytes - max(
        x.warm_up_bytes for x in footprints
    )
    return [
        Saving(USE_THE_POOL, pooled_bytes),
        Saving(FEWER_CONTEXTS, sum(each.further_contexts_bytes for each in footprints)),
    ]


def group_profiles(profiles: Sequence[Profile]) -> list[list[int]]:
    """Groups the profiles that share contexts: all static ones, and all on_profile_change ones.

    Each user-managed profile has its own contexts, which therefore never switch.
    """
    groups: dict[Strategy | int, list[int]] = {}
    for index, profile in enumerate(profiles):
        is_alone = profile.strategy is Strategy.USER_MANAGED
        groups.setdefault(index if is_alone else profile.strategy, []).append(index)
    return list(groups.values())


def work_out_footprint(
    measured: Measured,
    profiles: Sequence[Profile],
    context_count: int,
    stream_count: int,
    *,
    switch_holds_both: bool,
    frees_leases: bool,
    has_slow_setup: bool,
) -> Footprint:
    """Adds up a model's sizes. An open-ended profile counts with its largest run at load."""
    sizes, state_bytes = measured.profiles, measured.state_bytes
    blocks = [each.block_bytes for each in sizes]
    besides = [whole_pages(each.io_bytes) + each.spare_bytes + state_bytes for each in sizes]
    busy_count = min(context_count, stream_count)
    contexts_bytes = most_bytes = switch_bytes = lease_bytes = run_bytes = 0
    blocks_bytes = firsts_bytes = 0
    for group in group_profiles(profiles):
        first, strategy = blocks[group[0]], profiles[group[0]].strategy
        *smaller, largest = sorted(blocks[index] for index in group)
        new_blocks = dict.fromkeys(group, 0)  # what a run on each profile may have to allocate
        own_bytes = {Strategy.STATIC: max(blocks), Strategy.ON_PROFILE_CHANGE: first}.get(
            strategy, 0
        )
        blocks_bytes += context_count * own_bytes
        firsts_bytes += own_bytes + state_bytes
        if strategy is Strategy.USER_MANAGED:
            contexts_bytes += (busy_count if has_slow_setup else 1) * state_bytes
            most_bytes += busy_count * state_bytes
            lease_bytes = max(lease_bytes, first)
            new_blocks[group[0]] = first
        elif strategy is Strategy.STATIC:
            contexts_bytes += context_count * (max(blocks) + state_bytes)
            most_bytes += context_count * (max(blocks) + state_bytes)
        else:
            contexts_bytes += context_count * (first + state_bytes)
            # A context that is on the largest profile is preferred, so no more than are busy go.
            rest_bytes = (context_count - busy_count) * max([first, *smaller])
            most_bytes += busy_count * largest + rest_bytes + context_count * state_bytes
            for index in group:
                # A switch holds the old block too. A context that has given way is made again
                # in the room of its first block, and may start with profile 0's.
                detour_bytes = blocks[0] if switch_holds_both and index else 0
                switched_bytes = 0 if index == group[0] else blocks[index]
                remade_bytes = blocks[index] + detour_bytes - first
                new_blocks[index] = max(switched_bytes, remade_bytes)
                if switch_holds_both:
                    switch_bytes = max([switch_bytes, detour_bytes, *smaller])
        run_bytes = max(run_bytes, *(new_blocks[index] + besides[index] for index in group))
    # A lease that is freed after its run is no part of the pool.
    passing_bytes = lease_bytes if frees_leases else 0
    lease_bytes -= passing_bytes
    pairs = zip(sizes, profiles, strict=True)
    pooled = [
        size for size, each in pairs if lease_bytes and each.strategy is Strategy.USER_MANAGED
    ]
    return Footprint(
        weights_bytes=measured.weights_bytes,
        contexts_bytes=contexts_bytes,
        most_contexts_bytes=most_bytes,
        switch_bytes=switch_bytes,
        lease_bytes=lease_bytes,
        io_bytes=max(whole_pages(each.io_bytes) for each in sizes),
        spare_bytes=max(each.spare_bytes for each in sizes) + passing_bytes,
        least_pool_bytes=max((each.at_max_bytes or 0 for each in pooled), default=0),
        lease_count=busy_count * len(pooled),
        run_count=busy_count * len(group_profiles(profiles)),
        run_bytes=run_bytes,
        warm_up_bytes=max(map(sum, zip(blocks, besides, strict=True))),
        blocks_bytes=blocks_bytes,
        further_contexts_bytes=contexts_bytes - firsts_bytes,
    )
