"""What the scheduler knows of a loaded model: its queue, its sizes and its execution contexts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from trtserve.backends.contract import MAX_BLOCK_PADDING_BYTES, Context, Use
from trtserve.config.model import ModelConfig
from trtserve.memory.ledger import Account
from trtserve.profiler.needs import RunNeeds
from trtserve.scheduler.batcher import ChooseProfile, DynamicBatcher
from trtserve.scheduler.footprint import group_profiles
from trtserve.scheduler.requests import Batch
from trtserve.scheduler.shares import Share
from trtserve.spec.profiles import Profile, Strategy
from trtserve.spec.tensors import InputShapes

_SIZE_BYTES = attrgetter("size_bytes")
_IDS = itertools.count(1)


class EngineSizes(Protocol):
    """The part of the backends' Engine that the scheduler reads. None of it waits."""

    @property
    def replays(self) -> bool: ...

    @property
    def context_state_bytes(self) -> int: ...

    def creation_bytes(self, strategy: Strategy, profile: int) -> int: ...

    def io_bytes(self, shapes: InputShapes) -> int: ...


@dataclass(eq=False)
class Slot:
    """A place for one context. Only whoever has taken it from its group may use that context."""

    profile: int
    # Its own block's size on the profile that it starts on. None: it isn't made at load.
    load_block_bytes: int | None
    use: Use
    context: Context | None = None  # None until it is needed
    stream: int | None = None  # of its last run
    shapes: InputShapes | None = None  # likewise, where a change of them is slow

    @property
    def block_bytes(self) -> int:
        return self.context.block_bytes if self.context else 0

    @property
    def held_bytes(self) -> int:
        return sum(map(_SIZE_BYTES, self.context.blocks)) if self.context else 0

    def detach(self) -> Context | None:
        """Empties the slot, and returns its context for the caller to close."""
        context, self.context, self.stream, self.shapes = self.context, None, None, None
        return context


@dataclass(eq=False)
class ContextGroup:
    """The contexts that some profiles share. `group_profiles` says which."""

    strategy: Strategy
    slots: list[Slot]
    keeps_shapes: bool = False  # a context is slow to change its shapes
    idle: list[Slot] = field(init=False)  # the most recently used last

    def __post_init__(self) -> None:
        self.idle = self.slots[::-1]

    def best_idle(self, profile: int, stream: int, shapes: InputShapes) -> Slot | None:
        """Chooses an idle slot: one already on the profile, or else the one unused for longest.

        A switch is slow. One that last ran on this stream still has its addresses and its graph.
        """
        if self.keeps_shapes and (slot := self._best_for_shapes(profile, stream, shapes)):
            return slot
        best = None
        for slot in reversed(self.idle):
            if slot.profile == profile:
                if slot.stream == stream:
                    return slot
                best = best or slot
        return best or next(iter(self.idle), None)

    def _best_for_shapes(self, profile: int, stream: int, shapes: InputShapes) -> Slot | None:
        """Chooses one that has these shapes, or else the oldest, so that the others keep theirs."""
        same = oldest = None
        for slot in reversed(self.idle):
            if slot.profile == profile and slot.context:
                if slot.shapes == shapes:
                    if slot.stream == stream:
                        return slot
                    same = same or slot
                oldest = slot
        return same or oldest


class ScheduledModel:
    """One version of a model on one device. Once it serves, it changes under that device's lock."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        profiles: Sequence[Profile],
        sizes: EngineSizes,
        needs: RunNeeds,
        account: Account,
        choose_profile: ChooseProfile,
        *,
        stream_count: int,
        has_slow_setup: bool,
    ) -> None:
        self.id = next(_IDS)
        self.name = name
        self.profiles = profiles
        self.sizes = sizes
        self.needs = needs
        self.account = account
        self.profile_accounts = [Account(account) for _ in profiles]
        self.queue = DynamicBatcher(config.queue, config.batching, choose_profile)
        self.share = Share()
        self.frees_leases = config.options.force_dynamic_alloc
        self.has_slow_setup = has_slow_setup
        self.merges_requests = False  # until the checks at load have shown that it may
        self.is_draining = False  # its batches no longer wait for more requests
        self.running_requests = 0
        self.used_ns = 0  # its load, or the last request that it took

        profile_bytes = [each.block_bytes for each in needs.sizes]
        self.largest_run_bytes = max(each.block_bytes + each.io_bytes for each in needs.sizes)
        # For each profile, the block that a context on it owns. A static one is for the largest
        # of all profiles, whichever it serves: that is TensorRT's rule.
        self.own_block_bytes = [
            {Strategy.STATIC: max(profile_bytes), Strategy.ON_PROFILE_CHANGE: size_bytes}.get(
                profile.strategy, 0
            )
            for profile, size_bytes in zip(profiles, profile_bytes, strict=True)
        ]
        groups: dict[int, ContextGroup] = {}
        for indexes in group_profiles(profiles):
            group = self._new_group(indexes[0], config.contexts or stream_count, stream_count)
            groups |= dict.fromkeys(indexes, group)
        self.groups = [groups[index] for index in range(len(profiles))]

    @property
    def in_flight(self) -> int:
        return self.queue.depth + self.queue.retry_count + self.running_requests

    @property
    def slots(self) -> list[Slot]:
        return [slot for group in dict.fromkeys(self.groups) for slot in group.slots]

    def idle_slot(self, batch: Batch, stream: int) -> Slot | None:
        return self.groups[batch.profile].best_idle(batch.profile, stream, batch.shapes)

    def is_as_loaded(self, slot: Slot) -> bool:
        """Says whether a slot holds no more than the model was admitted with.

        It goes by what the context really holds: a library may keep more than it was asked for.
        """
        if slot.load_block_bytes is None or slot.block_bytes != slot.load_block_bytes:
            return False
        if not (slot.context and slot.context.blocks):
            return True
        state_bytes = self.sizes.context_state_bytes
        return slot.held_bytes <= slot.load_block_bytes + state_bytes + MAX_BLOCK_PADDING_BYTES

    def _new_group(self, profile: int, count: int, stream_count: int) -> ContextGroup:
        """Makes the slots of a group, which all start on that profile.

        Of user-managed contexts only the first is made at load, or where making one is slow, as
        many as can run at once.
        """
        strategy = self.profiles[profile].strategy
        if strategy is Strategy.USER_MANAGED:  # for graphs, it gets further contexts
            made_count = min(count, stream_count) if self.has_slow_setup else 1
            sizes, use = [0 if index < made_count else None for index in range(count)], Use.PLAIN
        else:
            sizes = [self.own_block_bytes[profile]] * count
            use = Use.REPLAYING if self.sizes.replays else Use.PLAIN
        slots = [Slot(profile, size_bytes, use) for size_bytes in sizes]
        return ContextGroup(strategy, slots, keeps_shapes=self.has_slow_setup)
