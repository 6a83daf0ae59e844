"""A model on a device: its engine, contexts, accounts and queue."""

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trtserve.backends.contract import MAX_BLOCK_PADDING_BYTES, Use
from trtserve.memory.budget import Reservation, Reserve, Span
from trtserve.memory.ledger import Account
from trtserve.profiles import Strategy
from trtserve.runtime.batching_check import Batching
from trtserve.runtime.fitting import Fitter, Leeway
from trtserve.runtime.load import LoadedEngine
from trtserve.runtime.measured import Measured
from trtserve.runtime.room import with_room
from trtserve.scheduling import shortcut
from trtserve.scheduling.contexts import ContextGroup, Slot
from trtserve.scheduling.footprint import Footprint, group_profiles
from trtserve.scheduling.queue import RequestQueue
from trtserve.scheduling.stats import ModelStats
from trtserve.tensors import InputShapes

if TYPE_CHECKING:
    from trtserve.scheduling.device import Device


class Model:
    """Owns the engine and its contexts. Once it serves, it changes under its device's lock."""

    def __init__(
        self,
        name: str,
        version: str,
        device: "Device",
        loaded: LoadedEngine,
        measured: Measured,
        footprint: Footprint,
        open_max_rows: int,
        stats: ModelStats,
    ) -> None:
        config = loaded.recipe.config
        context_count = config.contexts or device.info.lane_count
        self.name = name
        self.version = version
        self.device = device
        self.pinned = config.pinned
        self.frees_leases = config.options.force_dynamic_alloc
        self.first_run = loaded.first_run
        self.stats = stats
        self.engine = loaded.engine
        self.signature = loaded.recipe.signature
        self.view = loaded.recipe.view
        self.profiles = loaded.recipe.profiles
        self.needs = loaded.needs
        self.batching = measured.batching
        self.padding = None
        if (declared := loaded.recipe.padding) and measured.padding and measured.padding.enabled:
            self.padding = replace(declared, output_axes=measured.padding.output_axes)
        self.max_output_bytes = loaded.recipe.max_output_bytes
        self.footprint = footprint
        self.wanted_run_bytes = footprint.run_bytes  # more, once traffic has asked for more
        self.account = loaded.account
        self.profile_accounts = [Account(self.account) for _ in self.profiles]
        self.takes_requests = True
        self.is_draining = False  # its batches no longer wait for company
        self.running_requests = 0
        self.may_take_shortcut = shortcut.may_ever_take(loaded)
        self.short_shapes: InputShapes | None = None  # of its last run, if that could have taken it
        self.used_ns = time.monotonic_ns()  # its load, or the last request that it took
        self.last_used_s: float | None = None  # its last run, in Unix time
        self._slack_bytes = loaded.slack_bytes

        profile_bytes = [sizes.block_bytes for sizes in self.needs.sizes]
        # For each profile, the block that a context on it owns. A static one is for the largest
        # of all profiles, whichever it serves: that is TensorRT's rule.
        self.own_block_bytes = [
            {Strategy.STATIC: max(profile_bytes), Strategy.ON_PROFILE_CHANGE: size_bytes}.get(
                profile.strategy, 0
            )
            for profile, size_bytes in zip(self.profiles, profile_bytes, strict=True)
        ]
        groups: dict[int, ContextGroup] = {}
        for indexes in group_profiles(self.profiles):
            groups |= dict.fromkeys(indexes, self._new_group(indexes[0], context_count))
        self.groups = [groups[index] for index in range(len(self.profiles))]
        self._new_fitter = partial(
            Fitter, self.signature, self.profiles, profile_bytes, open_max_rows, self.view
        )
        # Whoever sets a delay has asked for full batches.
        self._leeway = Leeway(
            self.padding,
            self.batching.enabled,
            measured.timings or (),
            config.batching.max_delay_ns > 0,
        )
        self.fitter = self._new_fitter(self._leeway)
        self.queue = RequestQueue(config.queue, config.batching, self.fitter.choose_profile)

    @property
    def in_flight(self) -> int:
        return self.queue.depth + self.queue.retry_count + self.running_requests

    def stop_batching(self, reason: str) -> None:
        """Splitting rests on the same finding, so it stops too."""
        self.batching = Batching(False, reason)
        self.fitter = self._new_fitter(self._leeway._replace(splits=False))

    def is_as_loaded(self, slot: Slot) -> bool:
        """By what it really holds too: a library may keep a larger block than it was asked for."""
        if slot.load_block_bytes is None or slot.block_bytes != slot.load_block_bytes:
            return False
        if not (slot.context and slot.context.blocks):
            return True
        most_bytes = (
            slot.load_block_bytes + self.engine.context_state_bytes + MAX_BLOCK_PADDING_BYTES
        )
        return slot.held_bytes <= most_bytes

    def create_contexts(self, reserve: Reserve) -> None:
        for group in dict.fromkeys(self.groups):
            for slot in group.slots:
                if (block_bytes := slot.load_block_bytes) is not None:
                    profile = slot.profile
                    with_room(
                        partial(self.prepare, slot, profile, block_bytes),
                        partial(reserve, span=Span.RUN),
                        self.profile_accounts[profile],
                        f"a {group.strategy} context for profile '{self.profiles[profile].name}'",
                        block_bytes + self.engine.creation_bytes(group.strategy, profile),
                        self._slack_bytes,
                    )

    def prepare(self, slot: Slot, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Gives the slot a context that is on the profile, with a block of its own of that size.

        For whoever has taken the slot, who needs no lock.
        """
        if slot.context is None:
            strategy = self.profiles[profile].strategy
            slot.context = self.engine.create_context(
                strategy, profile, block_bytes, reservation, slot.use
            )
        elif slot.profile != profile or slot.context.block_bytes != block_bytes:
            try:
                slot.context.select_profile(profile, block_bytes, reservation)
            except BaseException:
                slot.close()
                raise
            for block in slot.context.blocks:
                block.move_to(self.profile_accounts[profile])
        slot.profile = profile

    def close(self) -> None:
        with self.device.backend.stream():
            for group in dict.fromkeys(self.groups):
                for slot in group.slots:
                    slot.close()
            self.engine.close()

    def _new_group(self, profile: int, count: int) -> ContextGroup:
        """They start on that profile. Of user-managed ones, only the first is made at load."""
        strategy = self.profiles[profile].strategy
        if strategy is Strategy.USER_MANAGED:  # for graphs, it gets further contexts
            sizes, use = [0, *[None] * (count - 1)], Use.PLAIN
        else:
            sizes = [self.own_block_bytes[profile]] * count
            use = Use.REPLAYING if self.engine.replays else Use.PLAIN
        return ContextGroup(strategy, [Slot(profile, size_bytes, use) for size_bytes in sizes])
