"""Ensembles while their steps, and other ensembles, are loaded and unloaded."""

import json
import time

import pytest

from tests.support.harness import at_once, serving, write_model
from tests.support.python_models import (
    DOUBLE,
    ask,
    control,
    eventually,
    ready_models,
    write_chain,
    write_python,
    y_in,
)

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
RETYPED = "g (float[n] x) => (int32[n] y) { y = Cast<to=6>(x) }"


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        write_model(tmp_path, name, NEGATE)
    write_chain(tmp_path, "both", "a", "b")
    write_chain(tmp_path, "single", "a")
    return tmp_path


def test_a_step_that_one_ensemble_reloads_is_followed_by_the_others(folder):
    write_python(folder, "c", DOUBLE)
    for name in ("both", "single"):
        write_chain(folder, name, "c")
    with serving(folder) as server:
        write_python(folder, "c", DOUBLE, max_batch_size=4)
        control(server, "load", "both").raise_for_status()
        assert y_in(eventually(lambda: (x := ask(server, "single", 3)).is_success and x)) == [6]


def test_it_is_out_of_service_for_as_long_as_a_step_no_longer_matches(folder):
    with serving(folder) as server:
        write_model(folder, "a", RETYPED)
        control(server, "load", "a").raise_for_status()
        eventually(lambda: ready_models(server) == {"a", "b"})
        eventually(lambda: "inconsistent type" in server.http.post("/v2/repository/index").text)
        write_model(folder, "a", NEGATE)
        control(server, "load", "a").raise_for_status()
        eventually(lambda: ready_models(server) == {"a", "b", "both", "single"})
        assert y_in(ask(server, "single", 1)) == [-1]


def test_loading_a_step_leaves_the_other_steps_unloaded(folder):
    with serving(folder) as server:
        for action, name in (("unload", "a"), ("unload", "b"), ("load", "a")):
            control(server, action, name).raise_for_status()
        eventually(lambda: server.metric("model_loads_total", model="both") == 2)
        assert "b" not in ready_models(server)


def test_on_demand_the_steps_that_went_with_an_ensemble_come_back(folder):
    with serving(folder, "--load", "on-demand") as server:
        control(server, "load", "both").raise_for_status()
        control(server, "unload", "both", unload_dependents=True).raise_for_status()
        assert ready_models(server) == set()
        assert y_in(ask(server, "single", 1)) == [-1]


def test_two_loads_whose_configs_form_a_cycle_both_end(tmp_path):
    vector = {"data_type": "TYPE_FP32", "dims": [-1]}

    def config(step):
        maps = {"model_name": step, "input_map": {"x": "x"}, "output_map": {"y": "y"}}
        tensors = {"input": [vector | {"name": "x"}], "output": [vector | {"name": "y"}]}
        return json.dumps(
            tensors | {"platform": "ensemble", "ensemble_scheduling": {"step": [maps]}}
        )

    def load(index):
        time.sleep(0.3 * index)
        name, step = [("p", "slow"), ("p", "q"), ("q", "p")][index]
        return control(server, "load", name, config=config(step))

    write_python(tmp_path, "slow", f"{DOUBLE}def initialize(self, args): time.sleep(1.5)")
    write_model(tmp_path, "a", NEGATE)
    for name in "pq":
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(
            'platform: "ensemble" input { name: "x" data_type: TYPE_FP32 dims: -1 } '
            'output { name: "y" data_type: TYPE_FP32 dims: -1 } ensemble_scheduling { step { '
            'model_name: "a" input_map { key: "x" value: "x" } '
            'output_map { key: "y" value: "y" } } }'
        )
    with serving(tmp_path, "--load", "explicit") as server:
        first, *opposed = at_once(load, range(3))
        assert first.is_success
        assert any("circular dependency" in each.text for each in opposed)
