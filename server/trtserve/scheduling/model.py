"""A model on a device: its engine, contexts, accounts and queue."""

from functools import partial

from trtserve.backends.contract import Use
from trtserve.config.model import ModelConfig
from trtserve.memory.budget import Reservation, Reserve
from trtserve.memory.ledger import Account
from trtserve.profiles import Strategy
from trtserve.runtime.load import LoadedEngine
from trtserve.runtime.room import with_room
from trtserve.scheduling.contexts import ContextGroup, Slot
from trtserve.scheduling.fitting import Fitter
from trtserve.scheduling.queue import RequestQueue
from trtserve.scheduling.stats import ModelStats


class Model:
    """Owns the engine and its contexts. Once it serves, it changes under its device's lock."""

    def __init__(
        self,
        name: str,
        loaded: LoadedEngine,
        config: ModelConfig,
        lane_count: int,
        stats: ModelStats,
    ) -> None:
        self.name = name
        self.pinned = config.pinned
        self.timeout_ns = config.queue.timeout_ns
        self.stats = stats
        self.engine = loaded.engine
        self.signature = loaded.signature
        self.profiles = loaded.profiles
        self.needs = loaded.needs
        self.batching = loaded.batching
        self.account = loaded.account
        self.profile_accounts = [Account(self.account) for _ in self.profiles]
        self.running_requests = 0
        self.last_used_s: float | None = None  # Unix time
        self._slack_bytes = loaded.slack_bytes

        profile_bytes = [self.needs.largest_bytes(index) for index in range(len(self.profiles))]
        # For each profile, the block that a context on it owns. A static one is for the largest
        # of all profiles, whichever it serves: that is TensorRT's rule.
        self.own_block_bytes = [
            {Strategy.STATIC: max(profile_bytes), Strategy.ON_PROFILE_CHANGE: size_bytes}.get(
                profile.strategy, 0
            )
            for profile, size_bytes in zip(self.profiles, profile_bytes, strict=True)
        ]
        self.groups = self._group_profiles(config.contexts or lane_count)
        self.fitter = Fitter(self.signature, self.profiles, profile_bytes, loaded.open_max_rows)
        self.queue = RequestQueue(
            config.queue.max_size, config.batching.max_delay_ns, self.fitter.choose_profile
        )

    def create_contexts(self, reserve: Reserve) -> None:
        for group in dict.fromkeys(self.groups):
            for slot in group.slots:
                if (block_bytes := slot.load_block_bytes) is not None:
                    profile = slot.profile
                    with_room(
                        partial(self.prepare, slot, profile, block_bytes),
                        reserve,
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
        elif slot.profile != profile or slot.block_bytes != block_bytes:
            try:
                slot.context.select_profile(profile, block_bytes, reservation)
            except BaseException:
                slot.close()
                raise
            for block in slot.context.blocks:
                block.move_to(self.profile_accounts[profile])
        slot.profile = profile

    def close(self) -> None:
        for group in dict.fromkeys(self.groups):
            for slot in group.slots:
                slot.close()
        self.engine.close()

    def _group_profiles(self, context_count: int) -> list[ContextGroup]:
        """Each profile's group. Contexts start on the first profile of theirs."""
        groups: dict[Strategy | int, ContextGroup] = {}
        keys = [
            index if profile.strategy is Strategy.USER_MANAGED else profile.strategy
            for index, profile in enumerate(self.profiles)
        ]
        for index, key in enumerate(keys):
            if key not in groups:
                groups[key] = self._new_group(index, context_count)
        return [groups[key] for key in keys]

    def _new_group(self, profile: int, count: int) -> ContextGroup:
        """Of a user-managed group only the first is made at load: the rest come on demand."""
        strategy = self.profiles[profile].strategy
        if strategy is Strategy.USER_MANAGED:  # for graphs, it gets further contexts
            sizes, use = [0, *[None] * (count - 1)], Use.PLAIN
        else:
            sizes = [self.own_block_bytes[profile]] * count
            use = Use.REPLAYING if self.engine.replays else Use.PLAIN
        return ContextGroup(strategy, [Slot(profile, size_bytes, use) for size_bytes in sizes])
