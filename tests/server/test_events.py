"""What happened, as /v2/events, the log and `trtserve status` tell it."""

import time

import pytest

from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.python_models import (
    ask,
    control,
    each_request,
    eventually,
    logged,
    write_chain,
    write_python,
    y_in,
)
from tests.support.wide_models import FILL, fill, lookup_model

MIB = 1 << 20
SECRET = 987654
PLUS = "g (float[N] x) => (float[N] y) <float c = {{{}}}> {{y = Add(x, c)}}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    for name in "abcd":
        write_model(folder, name, lookup_model(size_bytes=8 * MIB))
    write_model(folder, "fill", FILL)
    write_model(folder, "changing", PLUS.format(1))
    write_model(folder, "broken", PLUS.format(1)).write_bytes(b"no model")
    write_model(folder, "misread", PLUS.format(1), "no_such_key: 1")
    write_python(folder, "dying", each_request("os._exit(3)"))
    slow = each_request("time.sleep(0.3)\nreturn answer(x)")
    write_python(folder, "slow", slow, queue={"max_size": 1})
    write_model(folder, "step", PLUS.format(1))
    write_chain(folder, "chain", "step", "step")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--load=on-demand", "--memory-budget=26MiB", "--exit-on-error=false"
    with serving(folder, *flags) as server:
        yield server


def events(server, kind, model=None):
    found = server.http.get("/v2/events").raise_for_status().json()["events"]
    assert found == sorted(found, key=lambda each: each["time"])
    return [x for x in found if x["kind"] == kind and model in (None, x["model"])]


def test_an_eviction_says_when_whom_how_much_and_for_whose_sake(server):
    began = time.time()
    for name in "abcd":
        assert y_in(server.post(name, tensor("x", "INT64", [1], [SECRET]))) == [SECRET]
    eviction, (load,) = events(server, "eviction", "a")[0], events(server, "load", "a")
    assert began < load["time"] < eviction["time"] < time.time()
    assert (eviction["for_model"], eviction["device"]) in [(x, "cpu") for x in "bcd"]
    assert 8 * MIB <= eviction["bytes"] == load["bytes"] < 9 * MIB
    facts = {key: eviction[key] for key in ("kind", "model", "bytes", "device", "for_model")}
    assert logged(server, eviction["message"])["event"] == facts
    assert eviction["message"] in run_command("status", "--url", server.url).stdout
    assert str(SECRET) not in "".join(each["message"] for each in events(server, "load"))


def test_the_timeline_keeps_who_held_the_memory_after_they_have_gone(server):
    def samples():
        return server.http.get("/v2/memory/timeline").json()["samples"]

    y_in(server.post("a", tensor("x", "INT64", [1], [1])))
    eventually(lambda: any("a" in each["models"] for each in samples()[:-1]))
    held_bytes = server.memory("a")["committed_bytes"]
    control(server, "unload", "a").raise_for_status()
    *past, now = samples()
    assert held_bytes in [each["models"].get("a") for each in past]
    assert "a" not in now["models"]
    assert now["committed_bytes"] == server.memory()["devices"][0]["committed_bytes"]
    control(server, "unload", "a").raise_for_status()  # which frees nothing, and is no event
    assert [each["bytes"] for each in events(server, "unload", "a")] == [held_bytes]


def test_refusals_of_one_model_are_one_event_with_their_count(server):
    assert [fill(server, 100 * MIB).status_code for _ in range(20)] == [503] * 20
    (refusal,) = events(server, "refusal", "fill")
    assert (refusal["count"], refusal["bytes"] >= 100 * MIB) == (20, True)
    assert not events(server, "shedding", "fill")
    assert "(20 times, the last" in run_command("status", "--url", server.url).stdout


def test_a_full_queue_is_shedding(server):
    y_in(ask(server, "slow", 1))
    statuses = at_once(lambda _: ask(server, "slow", SECRET).status_code, range(8))
    (shedding,) = events(server, "shedding", "slow")
    assert shedding["message"] == "model 'slow' is turning requests away: its queue is full"
    assert shedding["count"] == statuses.count(503)


def test_a_failed_load_gives_its_cause_and_no_path(server, folder):
    assert control(server, "load", "broken").status_code == 400
    message = events(server, "load_failure", "broken")[-1]["message"]
    assert "broken/1/model.onnx" in message
    assert str(folder.parent) not in message
    assert "no_such_key" in events(server, "load_failure", "misread")[0]["message"]


def test_a_python_models_restart_is_told(server):
    assert ask(server, "dying", 1).status_code == 500
    (restart,) = eventually(lambda: events(server, "restart", "dying"))
    assert "status 3" in restart["message"]


def test_a_version_whose_signature_differs_says_what_has_changed(server, folder):
    assert control(server, "load", "changing").content == b""
    write_model(folder, "changing", PLUS.format(2), version=2)
    assert control(server, "load", "changing").content == b""
    other = "g (int32[N,2] x, int32[1] more) => (int32[N,2] z) {z = Add(x, more)}"
    write_model(folder, "changing", other, version=3)
    change = (
        "version 3 differs from version 2: input 'x' was FP32 [-1], and is now INT32 [-1, 2]; "
        "output 'y' is gone; input 'more' is new, INT32 [1]; output 'z' is new, INT32 [-1, 2]"
    )
    assert control(server, "load", "changing").json() == {"signature_changes": [change]}
    assert control(server, "load", "changing").content == b""
    (event,) = events(server, "signature_change")
    assert event["message"] == f"model 'changing': {change}"
    assert logged(server, change)["level"] == "warning"


def test_a_load_on_demand_reads_a_pipelines_files_again_and_loads_nothing(server, folder):
    assert y_in(ask(server, "chain", 0)) == [2]
    control(server, "unload", "chain").raise_for_status()
    control(server, "unload", "step").raise_for_status()
    write_model(folder, "step", PLUS.format(10))
    control(server, "load", "chain", on_demand=True).raise_for_status()
    assert not {"chain", "step"} & {each["model"] for each in server.memory()["models"]}
    assert y_in(ask(server, "chain", 0)) == [20]
    write_model(folder, "step", PLUS.format(100), version=2)
    control(server, "load", "chain", on_demand=True).raise_for_status()  # now they are loaded
    assert y_in(ask(server, "chain", 0)) == [200]
    assert "true or false" in control(server, "load", "chain", on_demand="yes").text


def test_a_step_that_is_left_for_a_request_is_still_checked_against_its_ensemble(server, folder):
    y_in(ask(server, "chain", 0))
    control(server, "unload", "step").raise_for_status()
    write_model(folder, "step", "g (float[N] x) => (int64[N] y) {y = Cast<to = 7>(x)}", version=3)
    control(server, "load", "step", on_demand=True).raise_for_status()
    eventually(lambda: events(server, "unload", "chain")[-1]["message"].count("steps have changed"))
    assert ask(server, "chain", 0).status_code == 503


def test_the_reports_need_a_key(folder, tmp_path):
    (keys := tmp_path / "keys").write_text("infer one")
    with serving(folder / "step", "--api-keys", keys) as server:
        for path, status in {"events": 200, "memory/timeline": 200, "fleet": 404}.items():
            assert server.http.get(f"/v2/{path}").status_code == 401
            answer = server.http.get(f"/v2/{path}", headers={"authorization": "Bearer one"})
            assert answer.status_code == status
