"""Ensembles: their answers, their steps' errors and deadlines, and their loads."""

import json
import time

import pytest

from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.python_models import (
    DOUBLE,
    VECTOR,
    ask,
    control,
    each_request,
    eventually,
    polling,
    ready_models,
    step,
    write_chain,
    write_ensemble,
    write_python,
    y_in,
)

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
NEGATE_ROWS = "g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"
PAIR = {"datatype": "FP32", "dims": [2]}
ROWS = {"max_batch_size": 8, "inputs": {"x": PAIR}, "outputs": {"y": PAIR}}
ADD = each_request("""
    z = pb_utils.get_input_tensor_by_name(request, "z")
    return answer(x + (z.as_numpy() if z else 1000))
""")
X_AND_Z = {"x": VECTOR, "z": VECTOR | {"optional": True}}
PBTXT = """
platform: "ensemble"
input { name: "IN" data_type: TYPE_FP32 dims: -1 }
output { name: "OUT" data_type: TYPE_FP32 dims: -1 }
ensemble_scheduling {
  step { model_name: "negate" model_version: -1
         input_map { key: "x" value: "doubled" } output_map { key: "y" value: "OUT" } }
  step { model_name: "double" model_version: 1
         input_map { key: "x" value: "IN" } output_map { key: "y" value: "doubled" } }
}
"""


def joining(first, second):
    return {"model": "add", "inputs": {"x": first, "z": second}, "outputs": {"y": "y"}}


def successes(server, model):
    return server.metric("requests_total", model=model, outcome="success")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_python(folder, "double", DOUBLE)
    write_python(folder, "add", ADD, inputs=X_AND_Z)
    write_model(folder, "negate", NEGATE)
    write_model(folder, "negate_rows", NEGATE_ROWS, {"batching": {"max_delay": "200ms"}})
    (folder / "from_pbtxt/1").mkdir(parents=True)
    (folder / "from_pbtxt/config.pbtxt").write_text(PBTXT)
    write_chain(folder, "chain", "double", "negate")
    short = "return pb_utils.InferenceResponse([pb_utils.Tensor('y', x.astype('int16'))])"
    write_python(folder, "lies", each_request(short))
    write_chain(folder, "lied_to", "lies", "negate")
    write_chain(folder, "nested", "chain", "chain", "double")
    write_ensemble(folder, "optional", joining("x", "z"), inputs=X_AND_Z)
    write_chain(folder, "rows", "negate_rows", **ROWS)
    flat = {"inputs": {"x": PAIR}, "outputs": {"y": PAIR}}
    write_chain(folder, "mixed", "negate_rows", "double", **flat)
    meet = f"""
        open({str(folder)!r} + f"/.at{{os.getpid()}}", "w").close()
        while sum(name.startswith(".at") for name in os.listdir({str(folder)!r})) < 2:
            time.sleep(0.01)
        return answer(x)
    """
    for name in ("left", "right"):
        write_python(folder, name, each_request(meet))
    branches = step("left", target="a"), step("right", target="b")
    write_ensemble(folder, "diamond", joining("a", "b"), *branches)
    write_python(folder, "picky", each_request("assert x[0] < 10, 'too large'\nreturn answer(x)"))
    write_chain(folder, "failing", "double", "picky")
    write_chain(folder, "outer", "failing")
    two = {"y": VECTOR, "w": VECTOR}
    write_ensemble(folder, "forked", step("negate"), step("picky", target="w"), outputs=two)
    tell = "return answer([request.timeout(), json.loads(request.parameters())['n'], int(request.request_id())])"  # noqa: E501
    write_python(folder, "tells", each_request(tell))
    write_python(
        folder, "slow", each_request("time.sleep(float(x[0]))\nreturn answer([time.time() % 1e4])")
    )
    write_chain(folder, "timed", "slow", "tells")
    write_chain(folder, "queued", "slow")
    watch = f"""
        while not request.is_cancelled():
            time.sleep(0.01)
        open({str(folder)!r} + f"/.cancelled{{x[0]:g}}", "w").close()
    """
    write_python(folder, "watches", each_request(watch))
    write_ensemble(
        folder, "watched", step("watches", target="a"), step("picky", target="b"), joining("a", "b")
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, logs_tracebacks=True) as server:
        yield server


def test_steps_run_in_the_order_of_their_tensors(server):
    assert y_in(server.post("from_pbtxt", tensor("IN", "FP32", [2], [1, 2]))) == [-2, -4]
    assert y_in(ask(server, "nested", 1, 2)) == [8, 16]
    assert server.metadata("nested")["platform"] == "ensemble"


def test_its_config_is_given_in_tritons_form(server):
    config = server.http.get("/v2/models/chain/config").json()
    steps = config["ensemble_scheduling"]["step"]
    assert [(x["model_name"], x["model_version"], x["input_map"]) for x in steps] == [
        ("double", -1, {"x": "x"}),
        ("negate", -1, {"x": "t0"}),
    ]


def test_independent_steps_run_at_once(server):
    assert y_in(ask(server, "diamond", 3)) == [6]  # each branch waits until the other has begun


def test_an_optional_input_is_passed_on_only_if_it_is_given(server):
    x, z = tensor("x", "FP32", [1], [1]), tensor("z", "FP32", [1], [2])
    assert [y_in(server.post("optional", *each)) for each in ([x, z], [x])] == [[3], [1001]]


def test_steps_batch_with_other_callers(server):
    def send(index):
        model = "rows" if index % 2 else "negate_rows"
        x = tensor("x", "FP32", [1, 2], [index, 0])
        return server.post(model, x, parameters={"explain": True})

    responses = at_once(send, range(4))
    assert [y_in(each)[0] for each in responses] == [0, -1, -2, -3]
    assert responses[0].json()["parameters"]["batch_rows"] > 2


def test_a_rows_axis_is_added_and_dropped_between_models_that_differ(server):
    (output,) = ask(server, "mixed", 1, 2).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2], [-2, -4])


def test_a_steps_error_comes_with_its_name_and_status(server):
    response = ask(server, "outer", 5)
    assert (response.status_code, response.json()["error"]) == (
        500,
        "model 'outer': step 1 ('failing'): step 2 ('picky'): AssertionError: too large",
    )


def test_only_the_steps_that_the_wanted_outputs_need_are_run(server):
    assert y_in(ask(server, "forked", 50, outputs=[{"name": "y"}])) == [-50]
    assert ask(server, "forked", 50).status_code == 500


def test_each_step_is_counted_for_its_model_and_timed_for_the_ensemble(server):
    before = successes(server, "double")
    count = server.metric(
        "step_duration_seconds_count", model="chain", step="1", step_model="double"
    )
    ask(server, "chain", 1).raise_for_status()
    assert successes(server, "double") == before + 1
    (status,) = (x for x in server.http.get("/v2/status").json()["models"] if x["model"] == "chain")
    assert [(x["step"], x["model"], x["count"]) for x in status["steps"]] == [
        (1, "double", count + 1),
        (2, "negate", count + 1),
    ]


def test_a_step_gets_what_is_left_of_the_deadline_and_the_requests_parameters(server):
    left_us, n, request_id = y_in(
        ask(server, "timed", 0.3, id="7", parameters={"timeout": 10**7, "n": 4})
    )
    assert (0 < left_us <= 9.7e6, n, request_id) == (True, 4, 7)
    response = ask(server, "timed", 0.3, parameters={"timeout": 200_000})
    assert response.status_code == 503
    assert "step 2 ('tells'): Request timeout expired" in response.text


def test_priority_passes_down(server):
    def send(each):
        delay_s, seconds, priority = each
        time.sleep(delay_s)
        return y_in(ask(server, "queued", seconds, parameters={"priority": priority}))[0]

    _, late, urgent = at_once(send, [(0, 1, 5), (0.2, 0.05, 5), (0.4, 0.05, 1)])
    assert urgent < late


def test_a_caller_who_leaves_and_a_branch_that_fails_each_cancel_the_steps(server, folder):
    body = {"inputs": [tensor("x", "FP32", [1], [1])]}
    with pytest.raises(Exception, match="timed out"):
        server.http.post("/v2/models/watched/infer", json=body, timeout=0.3)
    eventually((folder / ".cancelled1").exists)
    assert "too large" in ask(server, "watched", 11).text
    eventually((folder / ".cancelled11").exists)


def test_loading_it_loads_its_steps_and_it_is_ready_only_with_them(folder):
    with serving(folder, "--load", "explicit") as server:
        control(server, "load", "negate").raise_for_status()
        control(server, "load", "nested").raise_for_status()
        assert ready_models(server) == {"nested", "chain", "double", "negate"}
        control(server, "unload", "double").raise_for_status()
        assert ready_models(server) == {"negate"}
        assert "its step 'double' is not ready" in server.http.get("/v2/models/nested/ready").text
        assert "step 1 ('double')" in ask(server, "nested", 1).text
        control(server, "load", "nested").raise_for_status()
        assert y_in(ask(server, "nested", 1)) == [8]
        control(server, "unload", "nested", unload_dependents=True).raise_for_status()
        assert ready_models(server) == {"negate"}


def test_under_polling_it_loads_once_its_step_has_come(tmp_path):
    write_chain(tmp_path, "chain", "double")
    with serving(tmp_path, "--config", polling(tmp_path), "--exit-on-error=false") as server:
        assert "there is no model 'double'" in ask(server, "chain", 1).text
        write_python(tmp_path, "double", DOUBLE)
        eventually(lambda: ask(server, "chain", 1).status_code == 200)


def test_a_cycle_of_ensembles_fails_their_loads_at_once(tmp_path):
    write_chain(tmp_path, "a", "b")
    write_chain(tmp_path, "b", "a")
    result = run_command("serve", "--port", 0, tmp_path)
    assert result.returncode == 2
    assert "circular dependency between ensembles: a -> b -> a" in result.stderr


INTEGERS = {"x": {"datatype": "INT32", "dims": [-1]}}
FAULTY = {
    "unknown": ([step("negat")], {}, "there is no model 'negat'. Did you mean 'negate'?"),
    "version": ([step("negate", version=3)], {}, "serves no version 3, only 1"),
    "itself": ([step("itself")], {}, "circular dependency between ensembles: itself -> itself"),
    "cycle": (
        [step("negate"), step("negate", "a", "b"), step("negate", "b", "a")],
        {},
        "its steps form a cycle",
    ),
    "unproduced": ([step("negate", "nothing")], {}, "no step produces the tensor 'nothing'"),
    "no-output": ([step("negate", target="z")], {}, "no step produces the tensor 'y'"),
    "twice": ([step("negate"), step("negate")], {}, "'y' is output 'y' of 'negate' already"),
    "type": ([step("negate")], {"inputs": INTEGERS}, "'x' is INT32 [-1], and input 'x' of"),
    "shape": (
        [step("pairs")],
        {"inputs": {"x": {"datatype": "FP32", "dims": [4, 3]}}},
        "is FP32 [4, 3], and input 'x' of 'pairs' is FP32 [-1, 2]",
    ),
    "rows": ([step("pairs")], ROWS, "got 8, and 'pairs' takes only 4 rows"),
    "misnamed": ([step("negate") | {"inputs": {"X": "x"}}], {}, "no input 'X'. Did you mean 'x'?"),
    "unmapped": ([step("negate") | {"inputs": {}}], {}, "no tensor is mapped to input 'x'"),
    "unused": ([step("negate")], {"inputs": X_AND_Z}, "inputs.z: is not used"),
    "undeclared": ([step("negate")], {"inputs": {"x": {}}}, "datatype: is missing"),
    "broken-step": ([step("unknown")], {}, "'unknown' can't be loaded"),
    "streams": (
        [step("count", target="a"), step("count", target="b"), step("negate", "a")],
        {},
        "are both decoupled",
    ),
    "engines-key": ([step("negate")], {"strategy": "static"}, "doesn't apply to an ensemble"),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    write_model(folder, "negate", NEGATE)
    write_model(folder, "pairs", NEGATE_ROWS, {"max_batch_size": 4})
    write_python(folder, "count", DOUBLE, decoupled=True)
    write_chain(folder, "sound", "negate", "count")
    for name, (steps, config, _) in FAULTY.items():
        write_ensemble(folder, name, *steps, **config)
    report = json.loads(run_command("check", folder, "--json").stdout)
    return folder, {each["name"]: each for each in report["models"]}


@pytest.mark.parametrize("name", FAULTY)
def test_check_finds_a_fault_and_says_where_it_is(checked, name):
    folder, models = checked
    assert FAULTY[name][2] in models[name]["error"]
    assert models[name]["error"].startswith(f"{folder}/{name}/config.yaml")


def test_check_of_one_ensemble_finds_its_steps_beside_it(checked):
    folder, models = checked
    assert (models["sound"]["status"], models["sound"]["decoupled"]) == ("serves", True)
    result = run_command("check", folder / "sound")
    assert (result.returncode, "from t0" in result.stdout) == (0, True), result.stdout


def test_a_step_that_breaks_its_configs_word_gets_the_blame(server):
    response = ask(server, "lied_to", 1)
    assert response.status_code == 500
    assert "step 1 ('lies'): it gave 't0' as INT16, and its config says FP32" in response.text


def test_an_output_has_the_labels_that_its_step_has_now(tmp_path):
    labelled = {"outputs": {"y": PAIR | {"labels": "labels.txt"}}}
    write_python(tmp_path, "step", DOUBLE, **labelled)
    write_chain(tmp_path, "whole", "step")
    (labels := tmp_path / "step/labels.txt").write_text("cat\ndog\n")
    top = [{"name": "y", "parameters": {"classification": 1}}]
    with serving(tmp_path) as server:
        assert y_in(ask(server, "whole", 1, 2, outputs=top)) == ["4.000000:1:dog"]
        labels.write_text("ant\nbee\n")
        control(server, "load", "step").raise_for_status()
        assert y_in(ask(server, "whole", 1, 2, outputs=top)) == ["4.000000:1:bee"]
