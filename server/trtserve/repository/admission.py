"""Admission: decides which load may have which memory, and evicts models to make room.

Several loads may be under way at once. Each has a ticket, and on each device a claim, which counts
as used. Only the decisions are serial: they are made under one lock, which no slow step holds and
the event loop never takes.

A load that fits only once another has ended waits for it. If it holds memory itself and needs an
older load's, it lets go of everything first and starts again. So no two loads wait for each other,
and the oldest always gets through.
"""

import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, NoReturn

from trtserve import cancellation, events
from trtserve.errors import OutOfMemoryError
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.memory.budget import Reservation, Saving, Span
from trtserve.memory.ledger import Account
from trtserve.repository.eviction import Resident, Verdict, choose_victims
from trtserve.repository.servable import Instance, Servable
from trtserve.scheduler.footprint import FEWER_MODELS, SMALLER_REQUEST, Footprint, savings_in
from trtserve.scheduler.requests import Request
from trtserve.units import format_size

logger = logging.getLogger(__name__)

# A build in less room may give a slower plan, so it waits for one that is under way.
_ROOMY_BUILD_BYTES = 1 << 30
# For how long a load leaves its room to an older one that waits, which may be behind a stuck one.
_GIVE_WAY_S = 2.0
PATIENCE_AT_START_S = 60.0


class ContendedError(Exception):
    """A load must let go of all that it holds, since older loads are in its way.

    It starts again when one of them has ended, or when `is_over`, which needs the admission's lock.
    """

    def __init__(self, elders: Collection["Ticket"], is_over: Callable[[], bool] | None) -> None:
        super().__init__()
        self.elders = elders
        self.is_over = is_over


class UnwantedError(Exception):
    """The room that a claim was waiting for is no longer wanted."""


class _Place(NamedTuple):
    """What a model had of a device."""

    kept_bytes: int
    run_bytes: int


class Admission:
    """Keeps the loads that are under way, and takes models out of service for them.

    `changed` guards it, and is taken before a servable's lock.
    """

    def __init__(
        self, devices: Sequence[DeviceExecutor], servables: Callable[[], Iterable[Servable]]
    ) -> None:
        self.changed = threading.Condition()
        self.servables = servables
        self.tickets: dict[Ticket, None] = {}  # the oldest first
        self.leaving: dict[Instance, Servable] = {}  # out of service, and not yet closed
        # The old copies that have made way for a reload, and must fit again if that fails.
        self.kept_places: dict[Servable, dict[DeviceExecutor, _Place]] = {}
        # At least what each device's models can still ask for. Beyond it, no survey is needed.
        self.demand_bytes: Counter[DeviceExecutor] = Counter()
        self._devices = {each.info.id: each for each in devices}

    def wait(self) -> None:
        """Waits for a change, with `changed` held. A released reservation gives no notice."""
        self.changed.wait(cancellation.POLL_S)
        cancellation.check()

    def withdraw(self, servable: Servable, reason: str) -> list[Instance]:
        """Takes a model out of service. The caller must pass what it returns to `retire`."""
        with self.changed:
            instances = servable.unpublish(reason)
            self.leaving |= dict.fromkeys(instances, servable)
            return instances

    def begin_swap(self, servable: Servable) -> None:
        """Keeps a model's place until `end_swap`, unless a request could bring it back anyway."""
        with self.changed:
            for device, versions in () if servable.is_evictable else servable.copies.items():
                footprints = [each.footprint for each in versions.values()]
                self.kept_places.setdefault(servable, {})[device] = _Place(
                    sum(x.kept_bytes for x in footprints), max(x.run_bytes for x in footprints)
                )

    def end_swap(self, servable: Servable) -> None:
        with self.changed:
            self.kept_places.pop(servable, None)

    def retire(self, instances: Sequence[Instance]) -> None:
        """Drains and closes instances that are out of service, and wakes the loads that wait.

        It doesn't wait for a Python model, whose requests may be waiting for this very thread.
        """
        for each in instances:
            if not isinstance(each, ModelInstance):
                threading.Thread(target=self._retire, args=([each],), daemon=True).start()
        self._retire([each for each in instances if isinstance(each, ModelInstance)])

    def _retire(self, instances: Sequence[Instance]) -> None:
        try:
            for each in instances:
                device = self._devices[each.device_info.id]
                device.retire(each) if isinstance(each, ModelInstance) else each.retire()
        finally:
            with self.changed:
                for each in instances:
                    del self.leaving[each]
                self.changed.notify_all()

    def can_leave(self, instance: Instance, loading: Servable) -> bool:
        """Says whether an instance's memory could come back to that model's load.

        It can't from a Python model that has called that model, or another whose load is slow and
        may be waiting for the same memory.
        """
        if isinstance(instance, ModelInstance) or not (
            instance.holds_memory and instance.in_flight
        ):
            return instance.holds_memory
        since_ns = time.monotonic_ns() - _GIVE_WAY_S * 1e9
        call_ids = {
            request.extras.call_id
            for servable in self.servables()
            for request in servable.waiting
            if servable is loading or request.arrived_ns < since_ns
        }
        return not instance.waits_for(call_ids)

    def calls_in_the_way(self, servable: Servable, *, of_all: bool) -> list[Request]:
        """Returns those of its waiting requests for which a model that holds memory is waiting.

        Unless `of_all`, they are those of the model that has called last.
        """
        with self.changed:
            instances = [*self.leaving, *(x for each in self.servables() for x in each.instances)]
        callers = [x for x in instances if x.holds_memory and not isinstance(x, ModelInstance)]
        waiting = sorted(servable.waiting, key=lambda each: each.arrived_ns)
        calls = [(x, y) for x in waiting for y in callers if y.waits_for([x.extras.call_id])]
        return list({x.id: x for x, y in calls if of_all or y is calls[-1][1]}.values())

    def evict(self, servable: Servable, reason: str) -> None:
        """Takes a model out of service. Returns when its memory is back, whoever took it out."""
        self.retire(self.withdraw(servable, reason))
        with self.changed:
            self.changed.wait_for(lambda: servable not in self.leaving.values())

    def most_room_bytes(self, device: DeviceExecutor, servable: Servable) -> int:
        """Returns a device's budget, less what is kept by other models that can't be evicted.

        It takes no lock.
        """
        staying = (x for x in self.servables() if x is not servable and not x.is_evictable)
        instances = (each for x in staying for each in x.copies.get(device, {}).values())
        return device.budget.limit_bytes - sum(each.footprint.kept_bytes for each in instances)


class Ticket:
    """One load's place among those under way. Each thread that works on the load enters it."""

    _numbers = itertools.count()

    def __init__(self, admission: Admission, servable: Servable, *, is_at_start: bool) -> None:
        self.admission = admission
        self.servable = servable
        self.is_at_start = is_at_start
        self.claims: dict[DeviceExecutor, Claim] = {}
        self.started_s: float | None = None  # None: it waits for its turn
        self.is_paused = False  # it waits for other loads, and so uses no core
        self.gave_way_s = math.inf  # when it first left its room to an older load
        self._entries = 0
        with admission.changed:
            self.number = next(self._numbers)
            admission.tickets[self] = None

    @property
    def others(self) -> list["Ticket"]:
        return [each for each in self.admission.tickets if each is not self]

    @property
    def is_short_of_room(self) -> bool:
        return any(claim.shortage for claim in self.claims.values())

    def claim(self, device: DeviceExecutor, *, may_evict: bool, replaces: bool = False) -> "Claim":
        """Returns its claim on a device. With `replaces`, the model's own old copy may go too."""
        with self.admission.changed:
            claim = self.claims.get(device) or self.claims.setdefault(device, Claim(self, device))
        claim.may_evict, claim.replaces = may_evict, replaces and may_evict
        return claim

    def has_patience(self) -> bool:
        """Says whether it still leaves its room to older loads. The first call starts the clock."""
        now_s = time.monotonic()
        self.gave_way_s = min(self.gave_way_s, now_s)
        return now_s - self.gave_way_s < (PATIENCE_AT_START_S if self.is_at_start else _GIVE_WAY_S)

    def await_any_of(
        self, elders: Collection["Ticket"], is_over: Callable[[], bool] | None
    ) -> None:
        """Drops its claims, which must hold nothing by now, and waits until one of those ends."""
        with self.admission.changed:
            self.claims, self.is_paused = {}, True
            self.admission.changed.notify_all()
            while elders and all(each in self.admission.tickets for each in elders):
                self.admission.wait()
                if is_over and is_over():
                    break
            self.is_paused = False

    def close(self) -> None:
        """Ends its claims. What they held is free again, or belongs to a model that serves."""
        with self.admission.changed:
            self.admission.tickets.pop(self, None)
            claims, self.claims = self.claims, {}
            for device, claim in claims.items():
                self.admission.demand_bytes[device] += claim.promised_bytes + claim.run_bytes
            self.admission.changed.notify_all()

    def __enter__(self) -> "Ticket":
        with self.admission.changed:
            self._entries += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self.admission.changed:
            self._entries -= 1
            if not self._entries:
                self.close()


class Claim:
    """What one load holds of one device and has been promised there. Its own thread calls it."""

    def __init__(self, ticket: Ticket, device: DeviceExecutor) -> None:
        self.device = device
        self.may_evict = True  # only then do its refusals count as such
        self.replaces = False
        self.holds_unseen = False  # a child process has memory, for which it is asking again
        self.promised_bytes = 0  # that it may keep, in all
        self.run_bytes = 0  # for which others must leave room
        self.footprint: Footprint | None = (
            None  # of what it loads, once known: for a refusal's advice
        )
        # While it waits for other loads: how much it asks for, and who is in its way.
        self.shortage: tuple[int, Collection[Claim]] | None = None
        self._ticket = ticket
        self._admission = ticket.admission
        self._accounts: set[Account] = set()
        self._reservations: list[tuple[Reservation, Span]] = []
        self._asked = 0, Span.RUN  # granted or being evicted for, and not yet reserved

    @property
    def largest_run_bytes(self) -> int:
        """What the models that are loaded on its device need for one run."""
        here = (x.copies.get(self.device, {}).values() for x in self.servables())
        return max((each.footprint.run_bytes for group in here for each in group), default=0)

    def servables(self) -> Iterable[Servable]:
        return self._admission.servables()

    @property
    def is_at_start(self) -> bool:
        return self._ticket.is_at_start

    def make_room(
        self,
        purpose: str,
        size_bytes: int,
        span: Span,
        run_bytes: int = 0,
        wanted_bytes: int = 0,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> int:
        """Evicts models until `size_bytes` fit, and returns how many more bytes are free.

        What is kept must also leave room for a run of `run_bytes`. If evicting can't help, nothing
        is evicted, and it raises OutOfMemoryError. It may raise ContendedError too, and
        UnwantedError once `is_wanted` says no.
        """
        admission, wait, has_waited = self._admission, ExitStack(), False
        try:
            while True:
                cancellation.check()
                self.device.pressure.refresh()
                with admission.changed:
                    self._asked = 0, span
                    if not is_wanted():
                        raise UnwantedError
                    outcome = self._decide(purpose, size_bytes, span, run_bytes, wanted_bytes)
                    if outcome is None:
                        if not has_waited:
                            wait.enter_context(cancellation.waiting("waiting for memory"))
                            has_waited = True
                        admission.wait()
                        continue
                    victims, more_bytes = outcome
                    self.shortage, self._ticket.is_paused = None, False
                    self._asked = max(min(wanted_bytes, size_bytes + more_bytes), size_bytes), span
                    if not victims:
                        self._promise(size_bytes, span, run_bytes)
                        return more_bytes
                    instances = [each for victim in victims for each in self._withdraw(victim)]
                admission.retire(instances)
        finally:
            self.shortage, self._ticket.is_paused = None, False
            wait.close()

    def reserve(
        self,
        owner: Account,
        purpose: str,
        least_bytes: int,
        wanted_bytes: int = 0,
        span: Span = Span.KEPT,
    ) -> Reservation:
        """Makes room, and reserves it. This is the `Reserve` that a load's steps are given."""
        while True:
            more_bytes = self.make_room(purpose, least_bytes, span, 0, wanted_bytes)
            wanted_bytes = min(wanted_bytes, least_bytes + more_bytes)
            try:
                reservation = self.device.reserve(owner, purpose, least_bytes, wanted_bytes)
            except OutOfMemoryError as error:
                with self._admission.changed:
                    self._asked = 0, span
                    if not (rivals := self._rivals()):
                        self.device.count_refusal(self._ticket.servable.name, error)
                        raise
                    self._contend(rivals, least_bytes)  # one has grown since the decision
                    self._admission.wait()
                continue
            with self._admission.changed:
                self._asked = 0, span
                self._reservations = [x for x in self._reservations if x[0].left_bytes]
                self._reservations.append((reservation, span))
                self._accounts.update(owner.lineage[-2:-1])  # a build's owner is the device
            return reservation

    def could_keep(self, size_bytes: int, run_bytes: int) -> bool:
        """Says whether `size_bytes` would fit if every evictable model went. It evicts none."""
        return self._at_best(size_bytes, Span.KEPT, run_bytes).victims is not None

    def require_room(self, purpose: str, size_bytes: int, run_bytes: int) -> None:
        """Raises OutOfMemoryError unless it `could_keep` that much."""
        if (verdict := self._at_best(size_bytes, Span.KEPT, run_bytes)).victims is None:
            self._refuse(purpose, size_bytes, Span.KEPT, verdict)

    def forget_promise(self) -> None:
        """Gives up the memory that was promised to this load."""
        with self._admission.changed:
            self.promised_bytes, self.run_bytes, self._asked = 0, 0, (0, Span.RUN)

    def _kept_bytes(self) -> int:
        return sum(each.kept_committed.now for each in self._accounts)

    def _passing_bytes(self) -> int:
        """Returns this load's temporary bytes: unused reservations, and its trial runs' blocks."""
        in_runs_bytes = sum(x.committed.now - x.kept_committed.now for x in self._accounts)
        return in_runs_bytes + sum(each.left_bytes for each, _ in self._reservations)

    def _due_bytes(self) -> int:
        """Returns what others must count as used, beyond what the ledger shows as kept."""
        sizes = [self._asked, *((each.left_bytes, span) for each, span in self._reservations)]
        to_keep_bytes = sum(size_bytes for size_bytes, span in sizes if span is Span.KEPT)
        unasked_bytes = max(self.promised_bytes - self._kept_bytes() - to_keep_bytes, 0)
        return self._passing_bytes() + self._asked[0] + unasked_bytes

    def _is_holding(self) -> bool:
        claims = self._ticket.claims.values()
        return any(x.holds_unseen or x._kept_bytes() or x._passing_bytes() for x in claims)

    def _neighbours(self) -> list["Claim"]:
        return [x.claims[self.device] for x in self._ticket.others if self.device in x.claims]

    def _rivals(self) -> list["Claim"]:
        """Lists the other loads that hold memory on this device, or have been promised some."""
        return [each for each in self._neighbours() if each._kept_bytes() or each._due_bytes()]

    def _kept_places(self) -> dict[Servable, _Place]:
        places, own = self._admission.kept_places.items(), self._ticket.servable
        return {x: each[self.device] for x, each in places if x is not own and self.device in each}

    def _change_bytes(self, gone: Collection["Claim"] = ()) -> int:
        """Returns how the room would change if the `gone` loads failed, and the rest got their due.

        A reload that fails still takes the place of its old copy.
        """
        change_bytes, taken = 0, Counter[Servable]()
        for each in self._rivals():
            if each in gone:
                change_bytes += each._kept_bytes()
            else:
                change_bytes -= each._due_bytes()
                taken[each._ticket.servable] += each._kept_bytes() + each._due_bytes()
        places = self._kept_places().items()
        return change_bytes - sum(max(place.kept_bytes - taken[x], 0) for x, place in places)

    def _fits(
        self, size_bytes: int, span: Span, run_bytes: int, gone: Collection["Claim"] = ()
    ) -> bool:
        """Says whether `_decide` would grant that much, were it not for the `gone` loads."""
        staying = [each for each in self._rivals() if each not in gone]
        run_bytes = max([run_bytes, *(x.run_bytes for x in staying if span is Span.KEPT)])
        victims = self._choose(size_bytes, span, run_bytes, self._change_bytes(gone)).victims
        return victims is not None and not (victims and staying and self._ticket.is_at_start)

    def _promise(self, size_bytes: int, span: Span, run_bytes: int) -> None:
        self.run_bytes = max(self.run_bytes, run_bytes)
        if span is Span.KEPT:
            self.promised_bytes = max(self.promised_bytes, self._kept_bytes() + size_bytes)

    def _decide(
        self, purpose: str, size_bytes: int, span: Span, run_bytes: int, wanted_bytes: int
    ) -> tuple[list[Servable], int] | None:
        """Returns the models to evict and the bytes then spare, or None if the load must wait."""
        ticket, rivals = self._ticket, self._rivals()
        due_bytes = -self._change_bytes()
        if span is Span.KEPT:
            run_bytes = max([run_bytes, *(x.run_bytes for x in self._kept_places().values())])
        any_run_bytes = max([run_bytes, *(x.run_bytes for x in rivals if span is Span.KEPT)])
        if self._must_give_way(size_bytes, span, run_bytes) and ticket.has_patience():
            self._contend([], size_bytes)
            return None
        room_bytes = self.device.room_bytes() - due_bytes
        if span is Span.RUN and room_bytes >= size_bytes:
            return [], room_bytes - size_bytes
        ample_bytes = room_bytes - self._admission.demand_bytes[self.device] - any_run_bytes
        if ample_bytes >= max(size_bytes, wanted_bytes):
            return [], ample_bytes - size_bytes

        victims, needed_bytes, free_bytes = self._choose(
            size_bytes, span, any_run_bytes, -due_bytes
        )
        more_bytes = free_bytes - needed_bytes
        if victims != [] and self._is_memory_coming_back():
            return None
        # At start-up there is no hurry, so nothing is evicted for what another load will give back.
        is_premature = bool(victims and rivals and ticket.is_at_start)
        if victims is not None and not is_premature:
            if not self._would_be_cramped(rivals, span, more_bytes):
                loaded = self._loaded()
                return [loaded[name] for name in victims], more_bytes
            self._contend(rivals, size_bytes)
            return None

        verdict = self._choose(size_bytes, span, run_bytes, self._change_bytes(gone=rivals))
        if verdict.victims is None:
            self._refuse(purpose, size_bytes, span, verdict)
        if not (self.may_evict or ticket.is_at_start) or ticket.servable.is_in_hand:
            self._refuse(purpose, size_bytes, span, Verdict(None, needed_bytes, free_bytes))
        younger = [each for each in rivals if each._ticket.number > ticket.number]
        if younger and self._fits(size_bytes, span, run_bytes, gone=younger):
            rivals = younger  # so it needn't let go for an older load, which may be stuck
        whole_bytes = size_bytes + self._kept_bytes() + self._passing_bytes()
        self._contend(rivals, size_bytes, lambda: self._fits(whole_bytes, span, run_bytes))
        return None

    def _must_give_way(self, size_bytes: int, span: Span, run_bytes: int) -> bool:
        """Says whether starting now would make an older load wait longer for its room."""
        number = self._ticket.number
        waiting = [x.shortage for x in self._neighbours() if x._ticket.number < number]
        if not any(waiting) or self._is_holding() or self._ticket.servable.is_in_hand:
            return False
        for asked_bytes, blockers in filter(None, waiting):
            change_bytes = self._change_bytes(gone=blockers) - asked_bytes
            if self._choose(size_bytes, span, run_bytes, change_bytes).victims is None:
                return self._at_best(size_bytes, span, run_bytes).victims is not None
        return False

    def _would_be_cramped(self, rivals: list["Claim"], span: Span, more_bytes: int) -> bool:
        is_on_gpu = self.device.info.ordinal is not None
        if not (is_on_gpu and span is Span.LONG_BUILD and more_bytes < _ROOMY_BUILD_BYTES):
            return False
        spans = (x for each in rivals for held, x in each._reservations if held.left_bytes)
        return Span.LONG_BUILD in {*spans, *(x._asked[1] for x in rivals if x._asked[0])}

    def _contend(
        self, rivals: list["Claim"], size_bytes: int, is_over: Callable[[], bool] | None = None
    ) -> None:
        """Prepares to wait for other loads, or raises ContendedError if it must let go first."""
        ticket = self._ticket
        if not self._is_holding():
            for claim in ticket.claims.values():
                claim.forget_promise()
        elif elders := [x._ticket for x in rivals if x._ticket.number < ticket.number]:
            raise ContendedError(elders, is_over)
        if rivals and not self.shortage:
            self.shortage = size_bytes, rivals
        if not ticket.is_paused:
            ticket.is_paused = True
            self._admission.changed.notify_all()

    def _is_memory_coming_back(self) -> bool:
        """Says whether a model is leaving the device, or may be about to.

        A model that is in hand is waited for by others, so its own claims never wait for those.
        """
        if self._leaving():
            return True
        in_hand = (each for each in self._loaded().values() if each.is_in_hand)
        return not self._ticket.servable.is_in_hand and any(map(self._can_leave, in_hand))

    def _leaving(self) -> list[Instance]:
        here = (each for each in self._admission.leaving if each.device_info is self.device.info)
        return [each for each in here if self._admission.can_leave(each, self._ticket.servable)]

    def _can_leave(self, servable: Servable) -> bool:
        own = self._ticket.servable
        return all(self._admission.can_leave(each, own) for each in servable.instances)

    def _refuse(self, purpose: str, size_bytes: int, span: Span, verdict: Verdict) -> NoReturn:
        savings = self._savings(size_bytes, span, verdict)
        # Its own runs have shown only how far they got, where the library can't tell their need.
        is_cut_short = span is Span.RUN and not self.device.backend.capabilities.knows_needs
        if verdict.needed_bytes > size_bytes:
            purpose += ", with room left for the largest run of any model,"
        error = self.device.budget.refusal(
            purpose, verdict.needed_bytes, verdict.free_bytes, savings, is_cut_short=is_cut_short
        )
        if self.may_evict:
            self.device.count_refusal(self._ticket.servable.name, error)
        raise error

    def _savings(self, size_bytes: int, span: Span, verdict: Verdict) -> list[Saving]:
        """Lists what could make room. Models that could be evicted count as gone already."""
        own = self._ticket.servable
        others = [
            instance.footprint
            for each in self._admission.servables()
            if each is not own
            and not (self.may_evict and each.is_evictable and self._can_leave(each))
            for instance in each.copies.get(self.device, {}).values()
        ]
        others_bytes = sum(each.kept_bytes for each in others)
        if span is Span.KEPT:
            mine = [self.footprint] if self.footprint else []
            run_bytes = verdict.needed_bytes - size_bytes
            footprints, blocks_bytes = [*others, *mine], sum(x.blocks_bytes for x in mine)
            largest_bytes = max((each.run_bytes for each in others), default=0)
            if mine and largest_bytes >= run_bytes:  # the room for a run goes with its model
                others_bytes += max(run_bytes - mine[0].run_bytes, 0)
            smaller = Saving("lower the profiles' max", run_bytes + blocks_bytes)
            return [*savings_in(footprints), smaller, Saving(FEWER_MODELS, others_bytes)]
        savings = [Saving(FEWER_MODELS, others_bytes)]
        if span is Span.RUN:
            is_for_request = any(each.needed_bytes == size_bytes for each in own.waiting)
            advice = SMALLER_REQUEST if is_for_request else "lower the profiles' max"
            savings.insert(0, Saving(advice, size_bytes))
        return savings

    def _loaded(self) -> dict[str, Servable]:
        return {x.name: x for x in self._admission.servables() if self.device in x.copies}

    def _at_best(self, size_bytes: int, span: Span, run_bytes: int) -> Verdict:
        """Chooses as if all other loads had failed, and all that is leaving had gone."""
        with self._admission.changed:
            back_bytes = sum(each.account.kept_committed.now for each in self._leaving())
            back_bytes += self._change_bytes(gone=self._rivals())
            return self._choose(size_bytes, span, run_bytes, back_bytes)

    def _choose(self, size_bytes: int, span: Span, run_bytes: int, change_bytes: int) -> Verdict:
        """Surveys the device, and chooses victims as if its room differed by `change_bytes`.

        A model counts with all that it was admitted with, even what it doesn't hold just now.
        """
        own = self._ticket.servable
        here = {x: x.copies[self.device].values() for x in self._loaded().values()}
        instances = [each for group in here.values() for each in group]
        room_bytes, held = self.device.survey(each.account for each in instances)
        due = {x: max(x.footprint.kept_bytes, held[x.account]) for x in instances}
        wanted_bytes = max((each.wanted_run_bytes for each in instances), default=0)
        self._admission.demand_bytes[self.device] = sum(due.values()) + wanted_bytes
        residents = [
            Resident(
                servable.name,
                sum(due[each] for each in group),
                max(each.footprint.run_bytes for each in group),
                max(each.wanted_run_bytes for each in group),
                servable.is_busy,
                max(each.used_ns for each in group),
                self.may_evict
                and servable.is_evictable
                and servable is not own
                and not servable.is_in_hand
                and self._can_leave(servable),
            )
            for servable, group in here.items()
        ]
        room_bytes += change_bytes - sum(due.values()) + sum(held.values())
        replaced = own.name if self.replaces and self._can_leave(own) else None
        return choose_victims(
            residents, room_bytes, size_bytes, span, run_bytes=run_bytes, replaced=replaced
        )

    def _withdraw(self, victim: Servable) -> list[Instance]:
        if victim is (own := self._ticket.servable):
            logger.info("model '%s': two copies don't fit, so the old one goes first", own.name)
            self._admission.begin_swap(own)
        else:
            size_bytes = victim.held_bytes
            events.record(
                events.Kind.EVICTION,
                victim.name,
                f"evicting model '{victim.name}', which holds {format_size(size_bytes)}, to make "
                f"room for '{own.name}'",
                size_bytes=size_bytes,
                device=self.device.info.id,
                for_model=own.name,
            )
            for version in victim.sources:
                victim.stats_of(version).evictions += 1
        return self._admission.withdraw(victim, "evicted; its next request loads it")
