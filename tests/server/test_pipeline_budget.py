"""Pipelines in a budget that their models don't all fit in, and Python models' declared memory."""

import json

import numpy as np
import onnx
import pytest

from tests.support.harness import at_once, parse_model, run_command, serving, write_model
from tests.support.python_models import (
    DOUBLE,
    ask,
    each_request,
    eventually,
    write_chain,
    write_python,
    y_in,
)

MIB = 1 << 20
LENGTHS = {"profiles": [{"dims": {"n": [1, 4, 16]}}]}


def shifting(number):
    """It adds that number, by way of 16 MiB of weights."""
    model = parse_model("g (float[n] x) => (float[n] y) {i = Cast<to=7>(x) y = Gather(table, i)}")
    table = np.arange(4 * MIB, dtype=np.float32) + number
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def calling(model, delay_s=0):
    return each_request(f"time.sleep({delay_s})\nreturn answer(y_of(to({model!r}, x).exec()))")


def evictions(server):
    return sum(x.value for x in server.samples() if x.name == "trtserve_model_evictions_total")


def loaded(server):
    return {each["model"] for each in server.memory()["models"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "one", shifting(1), LENGTHS)
    write_model(folder, "ten", shifting(10), LENGTHS)
    write_python(folder, "heavy", DOUBLE, memory="20MiB")
    write_python(folder, "light", DOUBLE)
    write_python(folder, "caller", calling("one"), memory="30MiB", calls=["one"])
    write_python(folder, "slow-caller", calling("ten", 0.5), memory="30MiB", calls="ten")
    write_chain(folder, "steps", "one", "heavy", "ten", "light")
    assert run_command("build", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def pipelines(folder):
    plan = json.loads(run_command("plan", folder, "--json", "--load", "on-demand").stdout)
    return {each["model"]: each for each in plan["pipelines"]} | {"": plan}


def on_demand(folder, budget_bytes):
    flags = "--load", "on-demand", "--memory-budget", budget_bytes
    return serving(folder, *flags, logs_tracebacks=True)


def test_plan_gives_a_pipelines_least_and_what_keeps_it_resident(folder, pipelines):
    steps, caller = pipelines["steps"], pipelines["caller"]
    assert steps["models"] == ["one", "heavy", "ten", "light"]
    assert steps["least_bytes"] == 20 * MIB
    assert 52 * MIB < steps["resident_bytes"] < 54 * MIB
    # A caller stays loaded while it waits, so it gains nothing from taking turns.
    assert 46 * MIB < caller["least_bytes"] == caller["resident_bytes"] < 47 * MIB
    # The other caller may be waiting at the same time.
    assert pipelines[""]["least_bytes"] == caller["least_bytes"] + 30 * MIB
    assert pipelines[""]["least_by_strategy"]["user_managed"] == pipelines[""]["least_bytes"]
    result = run_command("plan", folder, "--load", "on-demand", "--memory-budget", "40MiB")
    assert (result.returncode, "It doesn't fit" in result.stdout) == (1, True)
    assert "with no evictions" in result.stdout


def test_in_its_least_a_pipeline_answers_every_caller_by_evicting_its_steps(folder, pipelines):
    with on_demand(folder, least_bytes := pipelines["steps"]["least_bytes"]) as server:
        answers = at_once(lambda x: [y_in(ask(server, "steps", x)) for _ in range(2)], range(12))
        assert answers == [[[4 * (x + 1) + 20]] * 2 for x in range(12)]
        assert evictions(server) >= 5
        assert server.metric("model_loads_total", model="light") == 1  # which frees nothing
        assert server.memory()["devices"][0]["peak_committed_bytes"] <= least_bytes


def test_in_what_keeps_it_resident_nothing_is_evicted(folder, pipelines):
    with on_demand(folder, pipelines["steps"]["resident_bytes"]) as server:
        assert [y_in(ask(server, "steps", x)) for x in range(3)] == [[24], [28], [32]]
        assert evictions(server) == 0


def test_declared_memory_is_in_the_ledger_beside_what_the_process_uses(folder):
    with on_demand(folder, 25 * MIB) as server:
        ask(server, "heavy", 1).raise_for_status()
        heavy, (device,) = server.memory("heavy"), server.memory()["devices"]
        assert heavy["by_kind"]["declared"] == device["committed_bytes"] == 20 * MIB
        assert heavy["processes"][0]["resident_bytes"] > MIB
        assert "declared by its model" in run_command("status", "--url", server.url).stdout
        response = ask(server, "caller", 1)
        assert response.status_code == 503
        assert "the `memory` that it declares needs at least 30" in response.text
        assert loaded(server) == {"heavy"}


def test_a_caller_stays_loaded_while_the_model_that_it_calls_evicts_others(folder, pipelines):
    with on_demand(folder, pipelines["caller"]["least_bytes"]) as server:
        assert y_in(ask(server, "ten", 1)) == [11]
        assert y_in(ask(server, "caller", 1)) == [2]
        assert loaded(server) == {"caller", "one"}


def test_a_call_that_needs_its_callers_own_memory_is_refused(folder):
    with on_demand(folder, 40 * MIB) as server:
        response = ask(server, "caller", 1)
        assert (response.status_code, "Raise --memory-budget" in response.text) == (500, True)
        assert "doesn't fit beside the model that calls it" in response.text
        assert loaded(server) == {"caller"}
        assert y_in(ask(server, "one", 1)) == [2]


def test_of_two_callers_that_leave_no_room_for_their_calls_one_is_answered(tmp_path):
    write_model(tmp_path, "one", shifting(1), LENGTHS)
    for name in "pq":
        write_python(tmp_path, name, calling("one", 1), memory="30MiB", calls="one")
    plan = json.loads(run_command("plan", tmp_path, "--json", "--load", "on-demand").stdout)
    for budget_bytes, expected in ((plan["least_bytes"], [200, 200]), (64 * MIB, [200, 500])):
        with on_demand(tmp_path, budget_bytes) as server:
            for name in "pq":
                server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()
            assert sorted(at_once(lambda x: ask(server, x, 1).status_code, "pq")) == expected


def test_an_edit_never_ends_the_only_copy_of_code_that_works(tmp_path):
    script = write_python(tmp_path, "heavy", DOUBLE, memory="30MiB")
    with serving(tmp_path, "--memory-budget", "40MiB", logs_tracebacks=True) as server:
        write_python(tmp_path, "heavy", each_request("return answer(3 * x)"), 2, memory="30MiB")
        server.http.post("/v2/repository/models/heavy/load").raise_for_status()
        (script.parents[1] / "2/model.py").write_text("class TritonPythonModel(")
        assert server.http.post("/v2/repository/models/heavy/load").is_error
        assert y_in(ask(server, "heavy", 1)) == [3]


def test_a_caller_that_is_being_evicted_never_waits_for_the_load_that_evicts_it(folder):
    def send(model):
        if model == "ten":
            eventually(lambda: any(each["in_flight"] for each in server.memory()["models"]))
        return ask(server, model, 1)

    with on_demand(folder, 40 * MIB) as server:
        calling, direct = at_once(send, ["slow-caller", "ten"])
        assert "Raise --memory-budget" in calling.text
        assert y_in(direct) == [11]
