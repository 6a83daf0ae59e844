"""Makes room in the budget, by evicting where that is allowed. Only the loader's thread does."""

import logging
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from trtserve.executor.executor import Device
from trtserve.memory.budget import Reservation, Span
from trtserve.memory.ledger import Account
from trtserve.repository.eviction import Resident, Verdict, choose_victims
from trtserve.repository.servable import Entry, State

logger = logging.getLogger(__name__)


def is_evictable(entry: Entry) -> bool:
    """Only a model that a request can bring back."""
    return entry.loads_on_demand and not any(each.config.pinned for each in entry.sources.values())


def retire(entry: Entry, reason: str) -> None:
    """Returns when its accepted work has ended and its memory is back."""
    entry.state, entry.reason, entry.has_failed = State.UNLOADING, reason, False
    for model in entry.unpublish():
        model.device.retire(model)
    entry.state = State.UNAVAILABLE


class Room:
    """For one model's sake: its load, its swap, or a request of its own that doesn't fit."""

    def __init__(
        self,
        device: Device,
        entries: Callable[[], Iterable[Entry]],
        entry: Entry,
        *,
        is_swap: bool = False,
        is_last_resort: bool = True,
    ) -> None:
        """Only a last resort evicts, and only its refusals count as such."""
        self._is_last_resort = is_last_resort
        self._device = device
        self._entries = entries
        self._entry = entry
        self._replaced = entry.name if is_swap and is_last_resort else None

    def make(
        self, purpose: str, size_bytes: int, span: Span, run_bytes: int = 0, wanted_bytes: int = 0
    ) -> int:
        """Returns how much more there is, up to what is wanted at least.

        If evicting can't help, nothing is evicted.
        """
        self._device.pressure.refresh()
        if span is Span.RUN and (more_bytes := self._device.room_bytes() - size_bytes) >= 0:
            return more_bytes
        ample_bytes = self._device.room_bytes() - self._claims_bytes - run_bytes
        if ample_bytes >= max(size_bytes, wanted_bytes):
            return ample_bytes - size_bytes
        while True:
            victims, more_bytes = self.find_victims(purpose, size_bytes, span, run_bytes)
            if not victims:
                return more_bytes
            for victim in victims:
                self._evict(victim)
            self._device.pressure.refresh()

    def find_victims(
        self, purpose: str, size_bytes: int, span: Span, run_bytes: int
    ) -> tuple[list[Entry], int]:
        """Who must go, and how much more there then is. Raises OutOfMemoryError if none helps."""
        loaded = self._loaded()
        victims, needed_bytes, free_bytes = self._choose(size_bytes, span, run_bytes)
        if victims is None:
            if needed_bytes > size_bytes:
                purpose += ", with room left for the largest run of any model,"
            refuse = self._device.refuse if self._is_last_resort else self._device.budget.refusal
            raise refuse(purpose, needed_bytes, free_bytes)
        return [loaded[name] for name in victims], free_bytes - needed_bytes

    def could_keep(self, size_bytes: int, run_bytes: int) -> bool:
        """Once all had gone that may. It evicts nothing, and a no counts as no refusal."""
        return self._choose(size_bytes, Span.KEPT, run_bytes).victims is not None

    def reserve(
        self,
        owner: Account,
        purpose: str,
        least_bytes: int,
        wanted_bytes: int = 0,
        span: Span = Span.KEPT,
    ) -> Reservation:
        most_bytes = least_bytes + self.make(purpose, least_bytes, span, 0, wanted_bytes)
        return self._device.reserve(owner, purpose, least_bytes, min(wanted_bytes, most_bytes))

    @cached_property
    def _claims_bytes(self) -> int:
        """More than the loaded models can still ask for. Beyond it, no survey is needed."""
        here = [x for each in self._entries() for x in each.copies.get(self._device, {}).values()]
        run_bytes = max((model.wanted_run_bytes for model in here), default=0)
        return sum(model.footprint.kept_bytes for model in here) + run_bytes

    def _loaded(self) -> dict[str, Entry]:
        return {each.name: each for each in self._entries() if self._device in each.copies}

    def _choose(self, size_bytes: int, span: Span, run_bytes: int) -> Verdict:
        room_bytes, residents = self._survey(self._loaded().values())
        return choose_victims(
            residents, room_bytes, size_bytes, span, run_bytes=run_bytes, replaced=self._replaced
        )

    def _survey(self, loaded: Collection[Entry]) -> tuple[int, list[Resident]]:
        """A model counts with all that it was admitted with, even what it doesn't hold just now."""
        here = {entry: entry.copies[self._device].values() for entry in loaded}
        with self._device.still() as holdings:
            room_bytes = holdings.room_bytes() - self._device.pressure.margin_bytes
            yielding = holdings.yielding_bytes_by_model()
            held = {
                model: model.account.kept_committed.now - yielding[model]
                for models in here.values()
                for model in models
            }
        due = {model: max(model.footprint.kept_bytes, size) for model, size in held.items()}
        residents = [
            Resident(
                entry.name,
                sum(due[model] for model in models),
                max(model.footprint.run_bytes for model in models),
                max(model.wanted_run_bytes for model in models),
                any(model.in_flight for model in models),
                max(model.used_ns for model in models),
                self._is_last_resort and is_evictable(entry) and entry is not self._entry,
            )
            for entry, models in here.items()
        ]
        return room_bytes - sum(due.values()) + sum(held.values()), residents

    def _evict(self, victim: Entry) -> None:
        if victim is self._entry:
            logger.info("model '%s': two copies don't fit, so the old one goes first", victim.name)
            return retire(victim, "it is being reloaded")
        logger.info("evicting model '%s', to make room for '%s'", victim.name, self._entry.name)
        for version in victim.sources:
            victim.stats[version].evictions += 1
        return retire(victim, "evicted; its next request loads it")
