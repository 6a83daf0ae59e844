"""A model on a device: its engine, contexts, accounts and queue."""

from trtserve.config.model import ModelConfig
from trtserve.memory.budget import Reservation, Reserve
from trtserve.memory.ledger import Account
from trtserve.profiles import Strategy
from trtserve.runtime.load import LoadedEngine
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
        """All of them, but of a user-managed group only the first: the rest come on demand."""
        for group in dict.fromkeys(self.groups):
            for slot in group.slots[: 1 if group.strategy is Strategy.USER_MANAGED else None]:
                block_bytes = self.own_block_bytes[slot.profile]
                with reserve(
                    self.profile_accounts[slot.profile],
                    f"a {group.strategy} context for profile '{self.profiles[slot.profile].name}'",
                    block_bytes + self.engine.context_state_bytes,
                ) as reservation:
                    self.prepare(slot, slot.profile, block_bytes, reservation)

    def prepare(self, slot: Slot, profile: int, block_bytes: int, reservation: Reservation) -> None:
        """Gives the slot a context that is on the profile, with a block of its own of that size.

        For whoever has taken the slot, who needs no lock.
        """
        if slot.context is None:
            strategy = self.profiles[profile].strategy
            slot.context = self.engine.create_context(strategy, profile, block_bytes, reservation)
        elif slot.profile != profile or slot.block_bytes != block_bytes:
            slot.context.select_profile(profile, block_bytes, reservation)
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
                slots = [Slot(index, self.own_block_bytes[index]) for _ in range(context_count)]
                groups[key] = ContextGroup(self.profiles[index].strategy, slots)
        return [groups[key] for key in keys]
