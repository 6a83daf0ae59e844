"""Nothing is allocated, freed or closed under a lock that the event loop takes."""

import asyncio
import random
import threading
from collections import Counter

import numpy as np
import pytest

from tests.support.properties import DEVICES, ROW_BYTES, Spec, inputs_for, open_site
from tests.support.triton_tools import until


class OwnedLock:
    """A lock that knows which thread holds it."""

    def __init__(self):
        self._lock, self.owner = threading.Lock(), None

    def acquire(self, *arguments):
        if is_held := self._lock.acquire(*arguments):
            self.owner = threading.get_ident()
        return is_held

    def release(self, *failure):
        self.owner = None
        self._lock.release()

    __enter__, __exit__ = acquire, release


@pytest.mark.parametrize("device", DEVICES)
def test_under_a_tight_budget_all_memory_moves_outside_the_locks(device, tmp_path, monkeypatch):
    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*arguments):
            is_locked = any(each.owner == threading.get_ident() for each in locks)
            calls[name, is_locked] += 1
            return real(*arguments)

        monkeypatch.setattr(owner, name, watched)

    strategies = ("on_profile_change", "on_profile_change", "user_managed")
    specs = {name: Spec("rising", strategies, 2, graphs=device != "cpu") for name in "abc"}
    calls, draw = Counter(), random.Random(0)
    with open_site(device, tmp_path) as site:
        site.put_only(specs)
        site.put("d", Spec("falling"), options={"fake_next_exec": True})
        budget_bytes = site.plan(2, load="on-demand").least_bytes + 20 * ROW_BYTES
        site.start(2, graphs=2, load="on-demand", memory_budget=budget_bytes)
        executor, servables = site.device, site.repository.servables.values()
        until(lambda: len(executor._sleepers) == 2)
        locks = [OwnedLock() for _ in range(len(servables) + 1)]
        for holder, lock in zip([executor, *servables], locks, strict=True):
            holder._lock = lock
        executor._progress = threading.Condition(executor._lock)
        site.infer("a", **inputs_for(0, 1))
        watch(type(site.model("a").slots[0].context), "close")
        watch(executor.budget.allocator, "allocate")
        watch(executor.budget.allocator, "free")
        for _ in range(30):
            names = draw.choices("abcd", [9, 1, 1, 1], k=6)
            answers = site.at_once([(x, inputs_for(1, draw.choice([1, 4, 8]))) for x in names])
            assert all(np.isfinite(each.outputs["y"]).all() for each in answers)
            executor.trim()
        site.repository.unload("a").result()
    assert calls.keys() == {("allocate", False), ("free", False), ("close", False)}


@pytest.mark.parametrize("device", ["cpu"])
def test_a_free_that_hangs_keeps_no_request_from_being_queued_or_withdrawn(host, monkeypatch):
    is_freeing, may_end, real_free = threading.Event(), threading.Event(), None

    def free(address):
        is_freeing.set()
        assert may_end.wait(60)
        real_free(address)

    async def send():
        trim = asyncio.create_task(asyncio.to_thread(host.device.trim))
        await asyncio.to_thread(is_freeing.wait, 60)
        patient, hasty = (host.send("m", {"x": x}, timeout_ns=ns) for ns in (0, 10**6))
        await asyncio.wait([hasty], timeout=60)
        assert "timeout expired" in str(hasty.exception())
        may_end.set()
        await trim
        return await patient

    host.add("m", "g (float[N] x) => (float[N] y) {y = Neg(x)}")
    host.start().infer("m", x=(x := np.ones(4, "f")))
    real_free = host.device.budget.allocator.free
    monkeypatch.setattr(host.device.budget.allocator, "free", free)
    assert (asyncio.run(send()).outputs["y"] == -1).all()
