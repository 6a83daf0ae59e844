"""The three strategies, the ledger and the metrics, on a real server."""

import random

import pytest

from tests.support.harness import at_once, serving, write_model
from tests.support.wide_models import FILL, WIDTH, config, fill, run, wide_model

MIB = 1 << 20
WEIGHTS_BYTES = 4 * WIDTH * 4
STRATEGIES = ("static", "on_profile_change", "user_managed")
FIGURES = [
    f"{when}{what}_bytes"
    for when in ("peak_", "persisting_", "")
    for what in ("requested", "committed")
]


@pytest.fixture
def serve(tmp_path):
    def start(configs, *flags):
        for name, each in configs.items():
            write_model(tmp_path, name, wide_model(), each)
        return serving(tmp_path, "--streams", 2, *flags)

    return start


def assert_books_balance(report):
    (device,) = report["devices"]
    models = report["models"]
    for each in (device, *models, *(profile for model in models for profile in model["profiles"])):
        for when in ("peak_", "persisting_", ""):
            assert 0 <= each[f"{when}requested_bytes"] <= each[f"{when}committed_bytes"]
        for what in ("requested_bytes", "committed_bytes"):
            assert max(each[what], each[f"persisting_{what}"]) <= each[f"peak_{what}"]
    for each in (device, *models):
        assert sum(each["by_kind"].values()) == each["committed_bytes"]
    for model in models:
        in_profiles = sum(profile["committed_bytes"] for profile in model["profiles"])
        assert model["committed_bytes"] == model["weights_bytes"] + in_profiles
    idle = device["idle_pool_bytes"] + device["idle_io_bytes"]
    assert device["committed_bytes"] == idle + sum(model["committed_bytes"] for model in models)
    assert device["peak_committed_bytes"] <= device["budget_bytes"]


def test_a_static_context_holds_the_largest_profile_even_if_it_serves_a_small_one(serve):
    with serve({"m": config("static", large_strategy="user_managed")}) as server:
        before = server.memory("m")
        assert run(server, "m", 2)["strategy"] == "static"
        after = server.memory("m")
        assert server.memory()["devices"][0]["pool_bytes"] == 0
    small, large = after["profiles"].values()
    assert 1 * MIB <= small["activation_bytes"] < 1.1 * MIB
    assert 32 * MIB <= large["activation_bytes"] < 33 * MIB
    assert before["committed_bytes"] == after["committed_bytes"]
    assert (
        small["committed_bytes"] == small["persisting_committed_bytes"] == large["activation_bytes"]
    )
    assert MIB / 2 <= small["peak_requested_bytes"] < 0.6 * MIB


def test_a_static_block_is_charged_to_the_profile_that_it_is_on(serve):
    with serve({"m": config("static")}) as server:
        before = server.memory("m")
        run(server, "m", 5)
        after = server.memory("m")
    block_bytes = before["by_kind"]["activation"]
    assert [each["committed_bytes"] for each in before["profiles"].values()] == [block_bytes, 0]
    assert [each["committed_bytes"] for each in after["profiles"].values()] == [0, block_bytes]
    assert after["persisting_committed_bytes"] == before["committed_bytes"]


def test_committed_and_resident_bytes_rise_and_fall_across_a_profile_switch(serve):
    with serve({"m": config("on_profile_change")}) as server:
        held, resident = [], []
        for rows in (1, 5, 1):
            run(server, "m", rows)
            held.append(server.metric("model_memory_held_bytes", kind="activation"))
            resident.append(server.core.memory_info().rss)
        model = server.memory("m")
        assert server.metric("profile_switches_total") == 2
    small, large = (each["activation_bytes"] for each in model["profiles"].values())
    assert held == [small, large, small]
    assert resident[1] - max(resident[0], resident[2]) > (large - small) / 2
    assert model["persisting_committed_bytes"] == model["weights_bytes"] + large
    assert model["persisting_requested_bytes"] == model["weights_bytes"]


def test_a_context_already_on_the_profile_is_preferred(serve):
    with serve({"m": config("on_profile_change", contexts=2)}) as server:
        for rows in (1, 5, 1, 5, 5, 1):
            run(server, "m", rows)
        assert server.metric("profile_switches_total") == 1


def test_user_managed_models_share_one_pool_and_lease_what_the_shapes_need(serve):
    with serve(
        {"a": config("user_managed"), "b": config("user_managed")}, "--streams", 1
    ) as server:
        assert server.memory()["devices"][0]["pool_bytes"] == 0
        run(server, "a", 16)
        grown = server.memory()["devices"][0]
        run(server, "b", 16)
        shared = server.memory()["devices"][0]
        model = server.memory("b")
    assert 4 * MIB <= grown["pool_bytes"] == grown["reclaimable_bytes"] < 7 * MIB
    assert shared["pool_bytes"] == grown["pool_bytes"]
    assert grown["pool_grown_by"]["model"] == "a"
    assert grown["pool_grown_by"]["profile"] == "large"
    large = model["profiles"]["large"]
    assert 4 * MIB <= large["peak_requested_bytes"] <= large["peak_committed_bytes"] < 7 * MIB
    assert large["persisting_committed_bytes"] == large["committed_bytes"] == 0
    assert model["committed_bytes"] == model["weights_bytes"]


def test_more_contexts_add_no_weights(serve):
    with serve({"one": config("static", 1), "three": config("static", 3)}) as server:
        one, three = (server.memory(name)["by_kind"] for name in ("one", "three"))
    assert WEIGHTS_BYTES <= one["weights"] == three["weights"] < 1.01 * WEIGHTS_BYTES
    assert three["activation"] == 3 * one["activation"] > 0


def test_warm_up_counts_in_the_marks_of_the_device_but_not_of_the_model(serve):
    with serve({"m": config("user_managed")}) as server:
        report = server.memory()
    (device,), (model,) = report["devices"], report["models"]
    assert device["peak_requested_bytes"] > 32 * MIB
    assert {model[figure] for figure in FIGURES} == {model["weights_bytes"]}
    assert device["persisting_committed_bytes"] == model["weights_bytes"]
    assert "last_used" not in model


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_that_outgrows_its_block_is_run_again_up_to_the_budget(tmp_path, strategy):
    write_model(tmp_path, "fill", FILL, {"strategy": strategy, "contexts": 1})
    with serving(tmp_path, "--memory-budget", "32MiB") as server:
        # 30 MiB fits, though the usual overshoot wouldn't.
        assert fill(server, 30 * MIB).json()["outputs"][0]["data"] == [1]
        for size_bytes in (33 * MIB, 1 << 60):
            refused = fill(server, size_bytes)
            assert refused.status_code == 503
            assert "budget of 32.0 MiB (33554432 bytes)" in refused.json()["error"]
        assert fill(server, 4).is_success
        assert server.metric("memory_refusals_total") == 2
        assert_books_balance(server.memory())
        assert server.memory("fill")["peak_requested_bytes"] > 30 * MIB


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_large_request_does_not_shut_another_model_out(tmp_path, strategy):
    write_model(tmp_path, "fill", FILL, {"strategy": strategy, "contexts": 1})
    write_model(tmp_path, "other", wide_model())
    with serving(tmp_path, "--memory-budget", "32MiB") as server:
        for _ in range(2):
            assert fill(server, 22 * MIB).is_success
            run(server, "other", 64)
        assert_books_balance(server.memory())


def test_the_books_balance_under_mixed_traffic_on_a_tight_budget(serve):
    """There is room for only one large run of the two streams, beside the two contexts."""
    configs = {strategy: config(strategy) for strategy in STRATEGIES}
    configs["user_managed"]["contexts"] = 2
    with serve(configs, "--memory-budget", "110MiB") as server:

        def client(seed):
            choices = random.Random(seed)
            for _ in range(40):
                rows = choices.choice([1, 3, 5, 40, 128])
                run(server, choices.choice(STRATEGIES), rows, choices.randrange(1000))
                assert_books_balance(server.memory())

        at_once(client, range(6))
        report = server.memory()
        assert server.metric("memory_refusals_total") == 0
    (device,) = report["devices"]
    assert device["idle_pool_bytes"] == device["pool_bytes"]
    assert device["requested_bytes"] == device["by_kind"]["weights"]
    assert [model["in_flight"] for model in report["models"]] == [0, 0, 0]


def test_metrics_agree_with_the_ledger_and_the_traffic(serve):
    with serve({"m": config("static", large_strategy="user_managed")}) as server:
        assert not [each for each in server.samples() if "duration" in each.name]
        for rows in (1, 3, 16):
            run(server, "m", rows)
        server.post("m")
        for index in range(3):
            server.post(f"made-up-{index}")
        (device,), model = server.memory()["devices"], server.memory("m")

        labels = {"device": "cpu", "model": "m", "version": "1"}
        for figure in FIGURES:
            assert server.metric(f"device_memory_{figure}", device="cpu") == device[figure]
            assert server.metric(f"model_memory_{figure}", **labels) == model[figure]
            for name, profile in model["profiles"].items():
                own = labels | {"profile": name, "strategy": profile["strategy"]}
                assert server.metric(f"profile_memory_{figure}", **own) == profile[figure]
        for figure in ("budget_bytes", "pool_bytes", "reclaimable_bytes", "total_bytes"):
            assert server.metric(f"device_memory_{figure}") == device[figure] > 0
        assert server.metric("device_memory_observed_bytes") > 32 * MIB
        assert server.metric("runs_total", profile="small", strategy="static") == 2
        assert server.metric("requests_total", model="m", outcome="success") == 3
        assert server.metric("requests_total", model="m", outcome="invalid") == 1
        assert server.metric("requests_total", model="(unknown)", outcome="invalid") == 3
        assert server.metric("batch_rows_sum") == 20
        assert server.metric("batch_rows_bucket", le="4.0") == 2
        request, queue, compute = (
            server.metric(f"{stage}_duration_seconds_sum")
            for stage in ("request", "queue", "compute")
        )
        assert request > queue + compute > compute > 0
        assert server.metric("model_ready") == server.metric("model_loads_total") == 1
        assert server.metric("build_info", backend="onnxruntime") == 1
        text = server.http.get("/metrics").text
    assert "_created" not in text
    assert "made-up" not in text
