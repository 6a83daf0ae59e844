"""`profiles: auto`: the first ranges, rebuilds under traffic, and what bounds them."""

import asyncio
import logging
import shutil
import threading
import time

import numpy as np
import pytest

from tests.support import shaped_models as shaped
from tests.support.devices import ON_CUDA, available
from tests.support.harness import serving, tensor, write_model
from tests.support.text_models import text_model, write_tokenizer
from trtserve.errors import (
    ConfigError,
    InvalidRequestError,
    OutOfMemoryError,
    QueueTimeoutError,
    UnavailableError,
)
from trtserve.repository.loader import Loader
from trtserve.repository.manager import Manager

on_cuda = pytest.mark.parametrize("device", ON_CUDA)


@pytest.fixture
def device():
    """Most of these depend on the double's sizes, or on how quickly it builds."""
    return "double"


@pytest.fixture
def host(host, tmp_path):
    """With a cache of its own, since that is where a model's profiles are kept.

    Ranges grow with the budget, and so does the time that their trial runs take.
    """
    host._settings |= {"cache_dir": tmp_path / "cache", "memory_budget": "160MiB"}
    return host


@pytest.fixture
def rebuilds(caplog):
    caplog.set_level(logging.INFO, "trtserve")
    return lambda: sum(
        each.fields["event"]["kind"] == "rebuild"
        for each in caplog.records
        if "is rebuilt in the background" in each.getMessage()
    )


@pytest.fixture
def held_build(monkeypatch):
    """Rebuilds wait until `release` is set, and set `reached` when they come to that."""
    reached, release, rebuild = threading.Event(), threading.Event(), Manager.rebuild

    def waiting(*arguments):
        reached.set()
        assert release.wait(60)
        return rebuild(*arguments)

    monkeypatch.setattr(Manager, "rebuild", waiting)
    yield reached, release
    release.set()


def longest(host, name="m"):
    return max(each.ranges["x"][1].max for each in host.model(name).profiles)


def assert_doubled(answer, x, gain=2):
    assert not isinstance(answer, Exception), answer
    np.testing.assert_allclose(answer.outputs["y"], gain * x, rtol=1e-2)


def ask(host, length, name="m", gain=2):
    x = shaped.values(length)
    assert_doubled(host.infer(name, x=x), x, gain)


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


@on_cuda
def test_a_model_with_no_ranges_starts_with_all_that_it_runs(host, rebuilds):
    host.add("m", shaped.positioned())
    host.start()
    assert longest(host) == shaped.POSITIONS
    host.infer("m", x=shaped.values(shaped.POSITIONS))
    with pytest.raises(InvalidRequestError, match="the model's length is 1 to 300"):
        host.infer("m", x=shaped.values(shaped.POSITIONS + 1))
    assert rebuilds() == 0


@on_cuda
def test_a_longer_request_waits_for_a_rebuild_while_the_rest_are_answered(
    host, held_build, rebuilds
):
    host.add("m", shaped.doubling())
    host.start()
    (reached, release), first = held_build, longest(host)

    async def traffic():
        long = shaped.values(2 * first)
        waiting, count = host.send("m", {"x": long}), 0
        await asyncio.to_thread(reached.wait)
        with pytest.raises(QueueTimeoutError):
            await host.send("m", {"x": long}, timeout_ns=20_000_000)
        while not waiting.done():
            x = shaped.values(first if (count := count + 1) % 5 == 0 else count % 50 + 1)
            assert_doubled(await host.send("m", {"x": x}), x)
            if count == 10:
                release.set()
        assert_doubled(waiting.result(), long)

    asyncio.run(traffic())
    assert (rebuilds(), longest(host) >= 3 * first) == (1, True)
    assert sorted(each.name for each in (host.folder / "m").iterdir()) == ["1", "config.yaml"]


def test_what_was_learned_survives_a_restart_and_a_new_version(host, rebuilds, caplog):
    host.add("m", shaped.doubling())
    host.start()
    ask(host, length := 2 * longest(host))
    profiles = host.model("m").profiles
    caplog.clear()
    host.start(load="on-demand")
    ask(host, length)
    assert host.model("m").profiles == profiles
    assert not [x for x in caplog.messages if "probed" in x or x.startswith("building")]
    write_model(host.folder, "m", shaped.doubling(gain=3), version=2)
    host.repository.load("m").result()
    ask(host, length, gain=3)
    assert rebuilds() == 0


def test_a_damaged_file_or_a_smaller_budget_only_means_probing_again(host, tmp_path):
    host._settings["memory_budget"] = "384MiB"
    host.add("m", shaped.doubling())
    host.start()
    ask(host, 100_000)
    host.start(memory_budget="64MiB")
    assert 1000 < longest(host) < 100_000
    ask(host, longest(host))
    for path in (paths := list((tmp_path / "cache/profiles-v1").rglob("*.json"))):
        path.write_text(path.read_text()[:100])
    assert paths
    ask(host.start(), 100)


def test_a_request_that_arrives_before_the_first_load_is_rebuilt_for(host, rebuilds):
    host.add("m", shaped.doubling())
    ask(host.start(load="on-demand"), 20_000)
    assert rebuilds() == 1


def test_a_shape_that_the_model_cannot_run_causes_no_rebuild(host, rebuilds):
    host.add("m", shaped.pyramid())
    host.start()
    for _ in range(8):
        with pytest.raises(InvalidRequestError, match="the model fails on it"):
            host.infer("m", x=np.ones((1, 3, 32, 2001), np.float32))
    assert rebuilds() == 0
    assert host.infer("m", x=np.ones((1, 3, 32, 2048), np.float32)).outputs["y"].shape[3] == 2048


def test_a_limit_on_a_product_refuses_only_what_is_past_it(host):
    host.add("m", shaped.LIMITED_AREA)
    host.start().infer("m", x=np.ones((1, 8, 1000), np.float32))
    with pytest.raises(InvalidRequestError, match="the model fails on it"):
        host.infer("m", x=np.ones((1, 300, 300), np.float32))


def test_ever_longer_requests_are_soon_told_to_come_back_later(host, rebuilds):
    host.add("m", shaped.doubling())
    host.start()
    for _ in range(4):
        ask(host, longest(host) + 1)
    for _ in range(20):
        with pytest.raises(UnavailableError, match="the next rebuild must wait") as refusal:
            host.infer("m", x=shaped.values(longest(host) + 1))
    assert (rebuilds(), 30 < refusal.value.retry_after_s <= 60) == (4, True)
    ask(host, longest(host))


def test_one_model_is_not_given_the_room_of_the_others(host, rebuilds):
    host.add("m", shaped.doubling())
    host.add("other", shaped.doubling(gain=3))
    host.start(memory_budget="128MiB")
    with pytest.raises(OutOfMemoryError, match=r"one may have 32\.0 MiB"):
        host.infer("m", x=shaped.values(100_000))
    assert rebuilds() == 0
    ask(host, 10_000)
    assert host.model("m").footprint.run_bytes <= 48 << 20
    ask(host, 100, "other", gain=3)


def test_traffic_that_has_clearly_moved_gets_a_profile_of_its_own_once(host, rebuilds):
    host.add("m", shaped.doubling())
    host.start()
    first, requests = longest(host), [("m", {"x": shaped.values(20)})] * 500
    shapes = host.repository.servables["m"].shapes
    for _ in range(3):
        assert not any(isinstance(each, Exception) for each in host.at_once(requests))
    wait_until(lambda: len(host.model("m").profiles) == 2 and shapes.recent_count < 1000)
    common = host.model("m").profiles[0]
    assert (common.strategy, common.ranges["x"][1]) == ("on_profile_change", (1, 20, 30))
    assert (longest(host), rebuilds()) == (first, 1)
    model = host.repository.servables["m"].artifact("1").compiled
    assert not model.has_moved(shapes.counts(), model.device(host.core.config, model.subject))


def test_a_rebuild_never_deploys_a_file_that_was_replaced(host):
    host.add("m", shaped.doubling())
    host.start()
    host.add("m", shaped.doubling(gain=3))
    with pytest.raises(UnavailableError, match="a rebuild failed"):
        ask(host, 2 * longest(host))
    ask(host, 10, gain=2)


def test_an_unload_during_a_rebuild_answers_its_request_and_stays_unloaded(host, held_build):
    host.add("m", shaped.doubling())
    host.start()
    reached, release = held_build

    async def send():
        waiting = host.send("m", {"x": shaped.values(2 * longest(host))})
        await asyncio.to_thread(reached.wait)
        await asyncio.wrap_future(host.repository.unload("m"))
        release.set()
        with pytest.raises((UnavailableError, InvalidRequestError), match="unloaded"):
            await waiting

    asyncio.run(send())
    assert host.model("m") is None


def test_a_swap_that_fails_after_the_old_copy_has_left_brings_that_back(host, monkeypatch):
    host.add("m", shaped.doubling())
    host.start()
    first, load_all = longest(host), Loader.load_all

    def failing(loader, versions, *arguments, **options):
        if max(x.ranges["x"][1].max for x in versions[0].compiled.recipe.profiles) > first:
            host.repository.manager.admission.evict(host.repository.servables["m"], "it made way")
            raise OutOfMemoryError("it is too large after all")
        return load_all(loader, versions, *arguments, **options)

    monkeypatch.setattr(Loader, "load_all", failing)
    for _ in range(6):  # the failure is remembered, so it doesn't use up the rebuilds
        with pytest.raises(UnavailableError, match="too large after all"):
            ask(host, first + 1)
    ask(host, first)


def test_a_rebuild_leaves_room_for_the_largest_run_of_every_model(host, gpu):
    profiles = [{"dims": {"batch": 1, "length": [1, 64, 35_000]}}]
    host.add("m", shaped.doubling())
    host.add("other", shaped.doubling(gain=3), profiles=profiles)
    host.start(memory_budget="128MiB")
    gpu.build_delay_s = 3

    async def traffic():
        waiting, x = host.send("m", {"x": shaped.values(longest(host) + 1)}), shaped.values(35_000)
        await asyncio.to_thread(wait_until, lambda: host.device.builds.is_under_way)
        assert host.device.budget.free_bytes >= host.model("other").footprint.run_bytes
        assert_doubled(await host.send("other", {"x": x}), x, 3)
        await waiting

    asyncio.run(traffic())


@pytest.mark.parametrize(
    "settings",
    [
        {"memory_budget": "32MiB"},
        {"memory_budget": "270MiB", "strategy": "static", "streams": 4},
        {"device": {"memory_pool_size": "4MiB"}},
    ],
    ids=["a small budget", "static", "a small pool"],
)
def test_first_ranges_fit_the_settings_and_plan_judges_those(host, settings):
    for name in "abc":
        host.add(name, shaped.doubling(gain=ord(name)))
    (plan,) = host.plans(**settings)
    host.start(**settings)
    assert plan.fits is not False
    for model in plan.models:
        loaded = host.model(model.model)
        assert [x.activation_bytes for x in model.profiles] == [
            x.at_max_bytes for x in loaded.needs.sizes
        ]
        ask(host, longest(host, model.model), model.model, ord(model.model))


def test_a_start_with_less_room_shrinks_the_profiles_and_forgets_nothing(host):
    host.add("m", shaped.doubling())
    ask(host.start(memory_budget="256MiB"), 50_000)
    grown = longest(host)
    host.add("other", shaped.doubling(gain=3))
    ask(host.start(memory_budget="128MiB"), 100, "other", 3)
    assert host.model("m").footprint.run_bytes <= 40 << 20
    shutil.rmtree(host.folder / "other")
    assert longest(host.start(memory_budget="256MiB")) == grown


def test_many_long_rows_get_a_profile_for_one_and_are_sliced(host):
    host.add("m", shaped.doubling())
    host.start(memory_budget="128MiB")
    x = shaped.values(longest(host) + 1, rows=32)
    assert_doubled(host.infer("m", x=x), x)


def test_a_broadcast_or_an_empty_request_does_not_spoil_later_rebuilds(host):
    host.add("m", "g (float[?, ?] x, float[?, ?] mask) => (float[?, ?] y) { y = Mul(x, mask) }")
    host.start()

    def send(length, mask_length):
        x, mask = np.ones((1, length), np.float32), np.full((1, mask_length), 2, np.float32)
        assert_doubled(host.infer("m", x=x, mask=mask), x)

    send(100, 1)
    send(0, 0)
    host.repository.servables["m"].shapes.forget_recent()
    send(100, 1)
    send(10_000, 10_000)
    assert {each.ranges["x"][1].min for each in host.model("m").profiles} == {0}


def test_a_held_request_is_judged_by_the_copy_that_a_reload_has_brought(host, held_build):
    host.add("m", shaped.doubling())
    host.start()
    (reached, release), x = held_build, shaped.values(2 * longest(host))

    async def send():
        waiting = host.send("m", {"x": x})
        await asyncio.to_thread(reached.wait)
        host.add("m", shaped.doubling(3), profiles=[{"dims": {"batch": 1, "length": [1, 8, 9000]}}])
        await asyncio.wrap_future(host.repository.load("m"))
        release.set()
        assert_doubled(await waiting, x, 3)

    asyncio.run(send())


def test_written_ranges_are_never_changed(host, rebuilds):
    host.add("m", shaped.doubling(), profiles=[{"dims": {"length": [1, 4, 8]}}])
    with pytest.raises(InvalidRequestError, match="no optimization profile takes"):
        ask(host.start(), 9)
    assert rebuilds() == 0


def test_a_written_profile_that_outgrows_the_table_of_positions_is_refused(host):
    host.add("m", shaped.counting_positions(), profiles=[{"dims": {"length": [1, 8, 400]}}])
    with pytest.raises(ConfigError, match=r"The nearest that runs is \[1, 299\]"):
        host.start()
    host.add("m", shaped.counting_positions(), profiles=[{"dims": {"length": [1, 8, 299]}}])
    assert host.start().infer("m", ids=np.full((1, 299), 7)).outputs["y"].shape[1] == 299


def test_so_is_one_of_a_model_whose_values_decide_its_sizes(host):
    host.add("m", shaped.listing_words(), profiles=[{"dims": {"length": [1, 8, 400]}}])
    with pytest.raises(ConfigError, match=r"The nearest that runs is \[1, 299\]"):
        host.start()


def test_made_up_values_that_outgrow_a_tensor_of_their_own_making_refuse_nothing(host):
    model = shaped.listing_words(has_table=False)
    host.add("m", model, profiles=[{"dims": {"length": [1, 8, 400]}}])
    ids = np.arange(400).reshape(1, 400) % 2
    assert host.start().infer("m", ids=ids).outputs["y"].shape == (1, 400, 2)


def test_auto_lets_a_batch_axis_grow_that_has_a_default_range(host, rebuilds):
    graph = "g (float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }"
    host.add("m", graph, profiles="auto", batching={"enabled": False})
    x = np.ones((100, 4), np.float32)
    assert_doubled(host.start().infer("m", x=x), x)
    assert rebuilds() == 1


@on_cuda
def test_a_bare_file_and_a_text_model_are_served_with_no_ranges(device, tmp_path):
    shutil.copy(write_model(tmp_path / "source", "m", shaped.doubling()), tmp_path / "bare.onnx")
    config = {"text": {"task": "embed", "max_length": 100, "truncate": True}}
    write_tokenizer(
        write_model(tmp_path, "words", text_model(), config).with_name("tokenizer.json")
    )
    sources, cache = (tmp_path / "bare.onnx", tmp_path / "words"), tmp_path / "cache"
    with (
        available(device) as flag,
        serving(*sources, "--device", flag, "--cache-dir", cache) as server,
    ):
        texts = {"model": "words", "input": ["a b", "a b " * 200]}
        assert server.http.post("/v1/embeddings", json=texts).json()["usage"]["total_tokens"] == 104
        x = tensor("x", "FP32", [1, 5000, shaped.WIDTH], [1] * 5000 * shaped.WIDTH)
        late = server.post("bare", x, parameters={"timeout": 1000})
        assert (late.status_code, late.headers["retry-after"]) == (503, "1")
        assert server.post("bare", x).status_code == 200
