"""Loads, calls and polls that overlap leave each model as they would one after another."""

import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.harness import run_command
from tests.support.lookups import MIB, UP_TO_FOUR, lookup
from tests.support.triton_tools import until
from tests.support.wide_models import FILL, wide_model
from trtserve import cancellation
from trtserve.errors import ConfigError, OutOfMemoryError, QueueTimeoutError, UnavailableError
from trtserve.repository import admission, loader, manager, pacing
from trtserve.repository.servable import State

X = np.int64([7])


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def hold(host, monkeypatch):
    """`hold(name)` stops that model's next load once it has its weights, until `go` is set."""
    gates, log_findings = {}, loader._log_findings

    def wait_at_gate(artifact, measured):
        if gate := gates.pop(artifact.source.name, None):
            gate.reached.set()
            while not gate.go.wait(0.01):
                cancellation.check()
            if gate.error:
                raise gate.error
        log_findings(artifact, measured)

    def hold(name, error=None):
        gates[name] = SimpleNamespace(reached=threading.Event(), go=threading.Event(), error=error)
        return gates[name]

    monkeypatch.setattr(loader, "_log_findings", wait_at_gate)
    monkeypatch.setattr(manager, "UNLOAD_PATIENCE_S", 0)
    return hold


def add_lookups(host, **mebibytes):
    """Their sizes are known, so each load asks for all its room at once."""
    for name, size in mebibytes.items():
        host.add(name, lookup(size, size * MIB // 4), **UP_TO_FOUR)
    host.plans()


def start_held(host, hold, name, **settings):
    gate = hold(name)
    host.start(load="on-demand", **settings).repository.load(name)
    assert gate.reached.wait(60)


def test_an_unload_during_its_load_at_start_up_is_no_failure(host, hold):
    add_lookups(host, a=1, b=2)
    gate = hold("a")
    host.start(wait=False)
    assert gate.reached.wait(60)
    host.repository.unload("a").result(60)
    host.started.result(60)
    assert host.core.why_not_ready is None
    assert (host.model("a"), host.infer("b", x=X).outputs["y"]) == (None, 2)


def test_the_start_up_does_not_undo_calls_that_came_before_its_turn(host, hold, monkeypatch):
    monkeypatch.setattr(pacing, "load_width", lambda: 1)
    add_lookups(host, a=1, y=2, z=3)
    gate = hold("a")
    host.start(wait=False)
    assert gate.reached.wait(60)
    host.repository.unload("z").result(60)
    host.repository.load("y", '{"max_batch_size": 2}').result(60)
    revision = host.model("y").revision
    gate.go.set()
    host.started.result(60)
    assert (host.model("z"), host.model("y").revision) == (None, revision)
    assert host.core.why_not_ready is None


def test_waiting_for_an_earlier_model_does_not_use_up_a_steps_time():
    def work():
        cancellation.begin_step("the step")
        with cancellation.waiting(None):
            time.sleep(1.2)
        cancellation.check()
        reached.set()
        while True:
            cancellation.check()
            time.sleep(0.01)

    reached = threading.Event()
    with pytest.raises(UnavailableError, match="the step took longer than 1s"):
        cancellation.Task(10**9).run(work)
    assert reached.is_set()


def test_a_poll_does_not_cancel_a_load_call(host, hold):
    add_lookups(host, b=1)
    host.start(poll_interval="50ms")
    gate = hold("a")
    host.add("a", lookup(5), **UP_TO_FOUR)
    load = host.repository.load("a")
    assert gate.reached.wait(60)
    until(lambda: host.repository._poller.loads)
    gate.go.set()
    load.result(60)
    assert host.infer("a", x=X).outputs["y"] == 5


def test_a_reload_that_fails_gets_its_old_place_back_before_any_other_model(host, hold):
    add_lookups(host, a=6, b=6)
    host.start(load="explicit", memory_budget=10 * MIB).repository.load("a").result(60)
    host.add("a", lookup(-1, 6 * MIB // 4), **UP_TO_FOUR)
    assert run_command("build", host.folder).returncode == 0
    gate = hold("a", ConfigError("its warm-up has failed"))
    reload = host.repository.load("a")
    assert gate.reached.wait(60)
    assert host.repository.find("a").status.state is State.SWAPPING
    with pytest.raises(OutOfMemoryError):
        host.repository.load("b").result(60)
    gate.go.set()
    with pytest.raises(ConfigError, match="its warm-up has failed"):
        reload.result(60)
    assert host.infer("a", x=X).outputs["y"] == 6

    host.repository.unload("a").result(60)
    host.repository.load("b").result(60)


def test_first_loads_that_collide_do_not_wait_for_a_stuck_one_beside_them(host, hold, monkeypatch):
    monkeypatch.setattr(pacing, "load_width", lambda: 4)
    host.add("stuck", lookup(1, 1024), **UP_TO_FOUR)
    for name in "abc":
        model = wide_model()
        model.doc_string = name  # so that none finds another's measurements
        host.add(name, model, profiles=[{"dims": {"N": [1, 32, 64]}}])
    assert run_command("build", host.folder).returncode == 0
    start_held(host, hold, "stuck", memory_budget=24 * MIB)
    for load in [host.repository.load(name) for name in "abc"]:
        load.result(60)


def test_a_load_that_waits_behind_a_stuck_one_does_not_shut_out_one_that_fits(
    host, hold, monkeypatch
):
    monkeypatch.setattr(admission, "_GIVE_WAY_S", 0.1)
    add_lookups(host, stuck=6, large=10, small=5)
    start_held(host, hold, "stuck", memory_budget=14 * MIB)
    large = host.repository.load("large")
    until(lambda: any(x.is_short_of_room for x in list(host.repository.manager.admission.tickets)))
    host.repository.load("small").result(60)
    assert not large.done()
    host.repository.unload("stuck").result(60)
    large.result(60)


def test_no_room_is_awaited_for_a_request_that_has_timed_out(host, hold):
    async def send():
        await host.send("fill", {"n": np.int64([10 * MIB // 4])}, timeout_ns=10**9)

    host.add("fill", FILL)
    add_lookups(host, stuck=6)
    start_held(host, hold, "stuck", memory_budget=14 * MIB)
    assert host.infer("fill", n=X).outputs["y"] == 1
    with pytest.raises(QueueTimeoutError):
        asyncio.run(send())
    host.repository.load("fill").result(60)
