"""Loads, swaps, evictions and unloads on real threads, with requests in flight throughout."""

import asyncio
import sys
from functools import partial

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.properties import (
    DEVICES,
    MOST_ROWS,
    ROW_BYTES,
    check_admitted,
    check_books,
    check_headroom,
    gain_of,
    inputs_for,
    open_site,
    seeded,
    specs,
)
from trtserve.errors import NotFoundError, OutOfMemoryError, QueueTimeoutError, TrtserveError

PATIENCE_S = 30
NAMES = "abcd"
NAME = st.sampled_from(NAMES)
BURST = st.lists(st.tuples(NAME, st.integers(1, MOST_ROWS)), max_size=8)
# What a request may end in, besides an answer with the gain of its model.
ABSENT, FAILED, EXPIRED, TOO_LARGE = "absent", "failed to load", "expired", "too large"


def outcome_of(error):
    if FAILED in str(error):
        return FAILED
    kinds = {NotFoundError: ABSENT, QueueTimeoutError: EXPIRED, OutOfMemoryError: TOO_LARGE}
    return kinds.get(type(error))


class Serving(RuleBasedStateMachine):
    """No step depends on what the threads have got to, so a seed always gives the same steps."""

    def __init__(self, site, device, load):
        super().__init__()
        self.site, self.device, self.mode = site, device, load
        self.loop, self.loop_errors = asyncio.new_event_loop(), []
        # A second answer to a request would be raised in a callback.
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.sent = []  # each request's name, inputs, reply and allowed outcomes
        self.repository = None
        self.known = set()  # have been loaded, so they can come back whatever their files hold
        self.staying = set()  # loaded, and not to be evicted

    @initialize(data=st.data(), streams=st.integers(1, 3), spare=st.sampled_from([0, 4, 20, 60]))
    def start(self, data, streams, spare):
        """The budget is just enough for either edition of any model, beside the pinned one."""
        self.pinned = data.draw(st.sampled_from(["", "a"]))
        firsts = {name: data.draw(specs(self.device)) for name in NAMES}
        seconds = {
            name: data.draw(specs(self.device))._replace(kind=spec.kind, edition=1)
            for name, spec in firsts.items()
        }
        self.editions, least_bytes = (firsts, seconds), 0
        for ours, theirs in [(a, b) for a in (seconds, firsts) for b in (seconds, firsts)]:
            self.site.put_only(theirs | {"a": ours["a"]}, self.pinned)
            least_bytes = max(least_bytes, self.site.plan(streams, load="on-demand").least_bytes)
        self.site.start(streams, load=self.mode, memory_budget=least_bytes + spare * ROW_BYTES)
        self.repository, self.on_disk = self.site.repository, dict(firsts)
        self.is_sound = dict.fromkeys(NAMES, True)
        self.allowed = {
            name: {spec.gain if self.mode == "on-demand" else ABSENT}
            for name, spec in firsts.items()
        }

    @rule(burst=BURST, far=st.sampled_from([1, 1, 3, 12]), expires=st.sampled_from([0, 0, 0, 1]))
    def send(self, burst, far=1, expires=0):
        async def send():
            for name, rows in burst:
                is_open = self.on_disk[name].kind == "open"
                inputs = inputs_for(len(self.sent), rows * (far if is_open else 1))
                allowed = self.allowed[name] | {*[TOO_LARGE] * is_open, *[EXPIRED] * expires}
                try:
                    reply = self.site.send(name, inputs, timeout_ns=expires)
                except TrtserveError as error:
                    reply = self.loop.create_future()
                    reply.set_exception(error)
                self.sent.append((name, inputs, reply, allowed))

        self.loop.run_until_complete(send())

    @rule(name=NAME, change=st.sampled_from([None, 0, 1, 1, "broken", "huge"]), burst=BURST)
    def load(self, name, change, burst):
        """Perhaps of changed files, and with a burst that races it."""
        if change is not None:
            self.repository.workers.submit(name, partial(self.change, name, change)).result(
                PATIENCE_S
            )
        gain, is_sound = self.on_disk[name].gain, self.is_sound[name]
        may_fail = not is_sound or self.mode == "explicit"  # where nothing can be evicted for it
        self.allow(name, {gain})
        if name not in self.known and may_fail:
            self.allow(name, {FAILED})
        done = self.repository.load(name)
        self.send([(name, 1), *burst, (name, MOST_ROWS)])
        error = done.exception(PATIENCE_S)
        if error:
            assert may_fail, error
            assert isinstance(error, OutOfMemoryError if is_sound else TrtserveError)
        else:
            assert is_sound
            self.allowed[name] = {gain}
            self.known.add(name)
            if self.mode == "explicit" or name == self.pinned:
                self.staying.add(name)

    @rule(name=NAME, burst=BURST)
    def unload(self, name, burst):
        self.staying.discard(name)
        done = self.repository.unload(name)
        self.allowed[name] = self.allowed[name] | {ABSENT}  # but not for those already accepted
        self.send([(name, 1), *burst])
        done.result(PATIENCE_S)
        self.allowed[name] = {ABSENT}
        assert not self.repository.servables[name].instances

    @rule()
    def trim(self):
        with self.site.backend.stream():
            self.site.device.trim()

    @rule()
    def every_request_gets_its_answer(self):
        if replies := [reply for _, _, reply, _ in self.sent]:
            _, late = self.loop.run_until_complete(asyncio.wait(replies, timeout=PATIENCE_S))
            assert not late
        for name, inputs, reply, allowed in self.sent:
            error = reply.exception()
            outcome = outcome_of(error) if error else gain_of(inputs, reply.result().outputs)
            assert outcome in allowed, (name, inputs["x"].shape, error)
            if not error and ABSENT not in self.allowed[name]:
                self.known.add(name)
                self.staying |= {name} & {self.pinned}
        self.sent.clear()
        assert self.repository.workers.wait_until_idle(PATIENCE_S)
        self.audit(is_idle=True)
        assert not self.loop_errors

    @invariant()
    def audit(self, *, is_idle=False):
        """Checks the books between two decisions of admission, with loads still under way."""
        device, servables = self.site.device, self.repository.servables
        budget, memory = device.budget, device.scheduler.memory
        assert not self.pinned or not servables[self.pinned].stats["1"].evictions
        assert budget.ledger.device.committed.mark <= budget.limit_bytes
        with (admission := self.repository.manager.admission).changed, device._lock:
            models = [model for servable in servables.values() for model in servable.instances]
            assert self.staying <= {model.name for model in models}
            check_admitted(budget, models)
            if not (admission.tickets or admission.leaving):
                check_headroom(budget, memory, models)
            if is_idle:
                check_books(budget, memory, models)
                assert budget.free_bytes + budget.ledger.device.committed.now == budget.limit_bytes

    def teardown(self):
        try:
            if self.repository and not sys.exception():
                self.every_request_gets_its_answer()
        finally:
            self.site.close()  # which requires empty books
            self.loop.close()

    def change(self, name, change):
        """Between two loads, so that none reads half a file."""
        if change in (0, 1):
            self.on_disk[name] = self.editions[change][name]
        spec, self.is_sound[name] = self.on_disk[name], change in (0, 1)
        if change == "huge":
            spec = spec._replace(strategies=("static",) * 3, contexts=256)
        path = self.site.put(name, spec, pinned=name == self.pinned)
        if change == "broken":
            path.write_bytes(b"not a model")

    def allow(self, name, outcomes):
        """For the requests in flight too, which may yet wait for a load."""
        self.allowed[name] = self.allowed[name] | outcomes
        for other, _, reply, allowed in self.sent:
            if other == name and not reply.done():
                allowed |= outcomes


@pytest.mark.parametrize("load", ["on-demand", "explicit"])
@pytest.mark.parametrize("device", DEVICES)
def test_accepted_requests_are_answered_through_loads_and_evictions(
    device, load, tmp_path, monkeypatch
):
    monkeypatch.setattr("trtserve.repository.manager.UNLOAD_PATIENCE_S", PATIENCE_S)
    settings = seeded(8, stateful_step_count=25, has_threads=True)
    with open_site(device, tmp_path) as site:
        run_state_machine_as_test(lambda: Serving(site, device, load), settings=settings)
