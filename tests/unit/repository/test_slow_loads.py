"""A load that never ends holds up no other model, has a time limit, and can be cancelled."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.support.builds import held_build
from tests.support.harness import parse_model, run_command, serving
from tests.support.local_hub import local_hub
from tests.support.lookups import MIB, UP_TO_FOUR, control, lookup
from tests.support.triton_tools import until
from trtserve import cancellation, child
from trtserve.backends.onnxruntime import backend
from trtserve.errors import OutOfMemoryError, UnavailableError
from trtserve.repository import loader, manager, pacing
from trtserve.repository.servable import State

NEGATE = "g (float[1] x) => (float[1] y) {y = Neg(x)}"
COUNT = """g (int64[1] x) => (int64[1] y) <bool on = {1}, int64[1] one = {1}> {
    n = Squeeze(x)
    y = Loop(n, on, one) <body = b (int64 i, bool go, int64[1] a) => (bool more, int64[1] sum) {
        more = Identity(go) sum = Add(a, one)}>}"""
X = np.int64([7])
STEPS = {
    "download": "downloading or reading it",
    "build": "compiling it",
    "cache lock": "compiling it",
    "library": "loading its weights",
    "warm-up": "its warm-up",
}


@pytest.fixture
def device():
    return "cpu"


def add_endless_warm_up(host, name):
    host.add(name, COUNT, warmup=[{"inputs": {"x": {"dims": [1], "file": "many"}}}])
    (host.folder / name / "many").write_bytes(np.int64(10**15).tobytes())


@pytest.fixture(autouse=True)
def _let_trials_run_on(monkeypatch):
    monkeypatch.setattr("trtserve.profiler.trials.TIME_LIMIT_S", 600)


@pytest.fixture
def stuck(request, host, monkeypatch, tmp_path):
    """Adds a model "stuck", whose load never gets past one step. Gives the server's settings."""
    is_stuck, is_over = threading.Event(), threading.Event()
    settings = {"cache_dir": tmp_path / "cache", "load": "on-demand"}

    def before(owner, name, applies=lambda *_: True, action=lambda *_: None):
        real = getattr(owner, name)

        def hooked(*arguments, **keywords):
            if applies(*arguments):
                is_stuck.set()
                action(*arguments, **keywords)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, hooked)

    def sleep_in_child(*_, **keywords):
        child.call_in_child("time:sleep", 600, **keywords)

    monkeypatch.setattr(manager, "UNLOAD_PATIENCE_S", 0)
    monkeypatch.setattr(cancellation, "_STOP_S", 0.2 if request.param == "library" else 60)
    with ExitStack() as stack:
        if request.param == "download":
            hub = stack.enter_context(local_hub(monkeypatch, tmp_path / "hub"))
            hub.push({"model.onnx": parse_model(NEGATE).SerializeToString()})
            before(hub, "answer", action=lambda *_: is_over.wait(120))
            host.sources.append("stuck=hf://owner/repo/model.onnx")
        elif request.param == "warm-up":
            add_endless_warm_up(host, "stuck")
        else:
            path = host.add("stuck", NEGATE)
        if request.param == "build":
            before(backend, "call_in_child", lambda *_: not is_stuck.is_set(), sleep_in_child)
        elif request.param == "cache lock":
            stack.enter_context(held_build(path, settings["cache_dir"]))
            before(loader, "compile_source")
        elif request.param == "library":
            block = lambda *_: is_over.wait(120)  # noqa: E731
            before(backend.OnnxRuntimeBackend, "load", lambda *_: not is_stuck.is_set(), block)
        elif request.param == "warm-up":
            before(loader, "run_warmup")

        def start(**more):
            load = host.start(**settings | more).repository.load("stuck")
            assert is_stuck.wait(60)
            return load

        start.step, start.settings, start.is_stuck = STEPS[request.param], settings, is_stuck
        yield start
        host.repository.cancel_loads()
        is_over.set()
        until(lambda: not host.repository.is_loading)
    assert not [each for each in psutil.Process().children() if "trtserve.child" in each.cmdline()]


every_step = pytest.mark.parametrize("stuck", STEPS, indirect=True)


@every_step
def test_cold_models_load_and_evict_each_other_beside_it_until_an_unload_ends_it(host, stuck):
    for index in range(2):
        host.add(str(index), lookup(index), **UP_TO_FOUR)
    load = stuck(memory_budget="14MiB")
    for index in range(2):
        assert host.infer(str(index), x=X).outputs["y"] == index
    assert not load.done()
    host.repository.unload("stuck").result(60)
    with pytest.raises(UnavailableError, match="cancelled by an unload"):
        load.result(0)
    assert host.repository.find("stuck").status[:2] == (State.UNLOADED, "unloaded")


@every_step
def test_the_step_ends_at_its_time_limit(host, stuck, monkeypatch):
    begin_step = cancellation.begin_step

    def limit_only_the_stuck_step(activity):
        if activity == stuck.step:
            begin_step(activity)

    monkeypatch.setattr(cancellation, "begin_step", limit_only_the_stuck_step)
    with pytest.raises(UnavailableError, match=f"{stuck.step} took longer than 1s.*load-timeout"):
        stuck(load_timeout="1s").result(60)
    assert host.repository.find("stuck").status.has_failed


@every_step
def test_a_stop_cancels_it(host, stuck):
    async def send():
        waiting = host.send("stuck", {"x": np.ones(1, "f")})
        host.core.cancel_loads()
        await waiting

    load = stuck()
    with pytest.raises(UnavailableError, match="the server is stopping"):
        asyncio.run(send())
    assert "the server is stopping" in str(load.exception(60))


@pytest.mark.parametrize("stuck", ["download"], indirect=True)
@pytest.mark.parametrize("ended_by", ["took longer than 1s", "an unload", "is stopping"])
def test_a_download_for_metadata_is_shared_and_ends_in_the_same_ways(host, stuck, ended_by):
    async def ask():
        calls = [asyncio.ensure_future(host.core.describe("stuck", None)) for _ in range(40)]
        assert (await host.core.describe("other", None)).name == "other"
        assert await asyncio.to_thread(stuck.is_stuck.wait, 60)
        if "unload" in ended_by:
            await host.core.unload("stuck")
        elif "stopping" in ended_by:
            host.core.cancel_loads()
        return await asyncio.gather(*calls, return_exceptions=True)

    host.add("other", NEGATE)
    host.start(**stuck.settings, load_timeout="1s" if "1s" in ended_by else "1min")
    (error,) = set(asyncio.run(ask()))
    assert ended_by in str(error)


def test_sigterm_answers_a_load_call_that_never_ends(tmp_path, host):
    add_endless_warm_up(host, "stuck")
    with ThreadPoolExecutor(1) as thread, serving(host.folder, "--load", "explicit") as server:
        call = thread.submit(control, server, "load", "stuck")
        until(lambda: "LOADING" in server.http.post("/v2/repository/index").text)
        server.process.terminate()
        assert "the server is stopping" in call.result().json()["error"]
        assert server.process.wait(60) == 0


def test_at_start_up_later_models_serve_while_an_earlier_one_never_ends(host, monkeypatch):
    monkeypatch.setattr(pacing, "_ORDER_PATIENCE_S", 0.1)
    monkeypatch.setattr(pacing, "load_width", lambda: 2)
    add_endless_warm_up(host, "a")
    for name in "bcd":
        host.add(name, NEGATE)
    started = host.start(wait=False).started
    until(lambda: all(host.model(name) for name in "bcd"))
    assert (started.done(), host.core.why_not_ready) == (False, "models are loading")


def test_start_up_builds_run_side_by_side(host, monkeypatch, tmp_path):
    together, real = threading.Barrier(2, timeout=60), backend.call_in_child

    def meet(*arguments, **keywords):
        together.wait()
        return real(*arguments, **keywords)

    monkeypatch.setattr(pacing, "load_width", lambda: 2)
    monkeypatch.setattr(backend, "call_in_child", meet)
    for index in range(4):
        host.add(str(index), lookup(index), **UP_TO_FOUR)
    host.start(cache_dir=tmp_path / "cache")
    assert [host.infer(str(index), x=X).outputs["y"] for index in range(4)] == [0, 1, 2, 3]


def test_if_not_all_fit_at_start_up_the_earlier_ones_serve_though_they_load_slower(
    host, monkeypatch
):
    later_has_loaded, compile_source = threading.Event(), loader.compile_source
    await_earlier_loads = pacing.await_earlier_loads

    def compile_late(source, *arguments):
        assert source.name != "0" or later_has_loaded.wait(60)
        return compile_source(source, *arguments)

    def note_loaded(ticket):
        later_has_loaded.set()
        await_earlier_loads(ticket)

    for index in range(2):
        host.add(str(index), lookup(index), **UP_TO_FOUR)
    assert run_command("build", host.folder).returncode == 0
    monkeypatch.setattr(pacing, "load_width", lambda: 2)
    monkeypatch.setattr(pacing, "_ORDER_PATIENCE_S", 60)
    monkeypatch.setattr(pacing, "await_earlier_loads", note_loaded)
    monkeypatch.setattr(loader, "compile_source", compile_late)
    host.start(memory_budget=6 * MIB, exit_on_error=False)
    assert host.infer("0", x=X).outputs["y"] == 0
    assert "needs at least" in host.repository.find("1").status.reason


def test_loads_that_fit_only_one_at_a_time_all_get_through(host, monkeypatch):
    monkeypatch.setattr(pacing, "load_width", lambda: 6)
    for index in range(6):
        host.add(str(index), lookup(index), **UP_TO_FOUR)
    assert run_command("build", host.folder).returncode == 0
    host.start(load="on-demand", memory_budget=6 * MIB)
    for _ in range(3):
        answers = host.at_once([(str(index), {"x": X}) for index in range(6)])
        assert [getattr(each, "outputs", each) for each in answers] == [{"y": n} for n in range(6)]
    assert host.device.scheduler.memory_refusals == 0


@pytest.mark.parametrize("stuck", ["warm-up"], indirect=True)
def test_a_model_that_can_never_fit_is_refused_without_waiting_for_it(host, stuck):
    host.add("large", lookup(1), **UP_TO_FOUR)
    load = stuck(memory_budget=3 * MIB)
    with pytest.raises(OutOfMemoryError):
        host.repository.load("large").result(60)
    assert not load.done()
