"""Batching never changes an answer, and one bad request never fails its batch-mates."""

import numpy as np
import pytest

from tests.support.batching_cases import PICKY, ROWS, UNBATCHABLE
from tests.support.harness import at_once, serving, tensor, write_model

# A batch leaves as soon as it is full, and not before: so three callers always share a run.
WAIT_FOR_THREE = {"batching": {"max_delay": "60s"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, (graph, _) in UNBATCHABLE.items():
        write_model(repository, name, graph, {"batching": {"max_delay": "60s"}})
    models = {
        "two": """g (float[N, L] x) => (float[N, L] neg, float[N, L] abs) {
            neg = Neg(x) abs = Abs(x)}""",
        "gather": """g (int64[N] i) => (float[N] y)
            <float[10] table = {0, 10, 20, 30, 40, 50, 60, 70, 80, 90}> {y = Gather(table, i)}""",
        "words": "g (string[N] x) => (string[N] y) {y = StringConcat(x, x)}",
        # It drops values that the check never tries.
        "filter": """g (float[N] x) => (float[M] y) <float limit = {1000000}> {
            keep = Less(x, limit) y = Compress(x, keep)}""",
    }
    for name, graph in models.items():
        write_model(repository, name, graph, WAIT_FOR_THREE)
    write_model(repository, "random", ROWS + "{noise = RandomUniformLike(x) y = Add(x, noise)}")
    write_model(repository, "off", ROWS + "{y = Neg(x)}", {"batching": {"enabled": False}})
    write_model(repository, "picky", PICKY)
    write_model(repository, "vouched", PICKY, {"batching": {"enabled": True, "max_delay": "60s"}})
    write_model(
        repository, "wrongly_vouched", UNBATCHABLE["time"][0], {"batching": {"enabled": True}}
    )
    write_model(repository, "patient", ROWS + "{y = Neg(x)}", {"batching": {"max_delay": "50ms"}})
    queue = {"max_size": 1, "timeout": "1s"}
    write_model(repository, "narrow", ROWS + "{y = Neg(x)}", WAIT_FOR_THREE | {"queue": queue})
    config = repository / "server.yaml"
    config.write_text("device: {batch_size: 3, stream_count: 2}")
    with serving(repository, "--config", config) as server:
        yield server


def explained(server, model, *inputs, **fields):
    return server.post(model, *inputs, parameters={"explain": True}, **fields).json()


def test_callers_share_a_run_and_get_only_their_own_rows_and_outputs(server):
    requests = [(1, "neg"), (-2, "abs"), (3, "neg")]
    answers = at_once(
        lambda each: explained(
            server, "two", tensor("x", "FP32", [1, 2], [each[0]] * 2), outputs=[{"name": each[1]}]
        ),
        requests,
    )
    assert [answer["parameters"]["batch_rows"] for answer in answers] == [3, 3, 3]
    assert [answer["outputs"] for answer in answers] == [
        [tensor("neg", "FP32", [1, 2], [-1, -1])],
        [tensor("abs", "FP32", [1, 2], [2, 2])],
        [tensor("neg", "FP32", [1, 2], [-3, -3])],
    ]


def test_different_lengths_run_apart(server):
    arrays = [
        np.full(shape, i, np.float32) for i, shape in enumerate([(1, 5), (2, 5), (1, 7), (2, 7)])
    ]
    answers = at_once(lambda x: server.infer("two", {"x": x}), arrays)
    for x, (outputs, explanation) in zip(arrays, answers, strict=True):
        np.testing.assert_array_equal(outputs["neg"], -x, strict=True)
        assert explanation["batch_rows"] == 3


def test_a_request_above_the_batch_size_runs_whole(server):
    outputs, explanation = server.infer("two", {"x": np.ones((50, 2), np.float32)})
    assert (outputs["abs"].shape, explanation["batch_rows"]) == ((50, 2), 50)


def test_strings_are_batched(server):
    answers = at_once(
        lambda word: explained(server, "words", tensor("x", "BYTES", [1], [word])), "abc"
    )
    assert [answer["outputs"][0]["data"] for answer in answers] == [["aa"], ["bb"], ["cc"]]
    assert answers[0]["parameters"]["batch_rows"] == 3


def test_only_the_bad_request_of_a_batch_fails(server):
    first, bad, third = at_once(
        lambda index: server.post("gather", tensor("i", "INT64", [1], [index])), [1, 99, 2]
    )
    assert (first.json()["outputs"][0]["data"], third.json()["outputs"][0]["data"]) == ([10], [20])
    assert bad.status_code == 400
    assert "99" in bad.json()["error"]


@pytest.mark.parametrize("name", UNBATCHABLE)
def test_a_model_whose_rows_interact_is_unbatched_and_says_why(server, name):
    batching = server.metadata(name)["batching"]
    assert not batching["enabled"]
    assert UNBATCHABLE[name][1] in batching["reason"]


def test_each_caller_of_an_unbatched_model_gets_what_it_would_alone(server):
    arrays = [np.full((2, 4), value, np.float32) for value in (1, 2, 3)]
    sums = at_once(lambda x: server.infer("sum", {"x": x})[0]["y"].tolist(), arrays)
    assert sums == [[[2] * 4], [[4] * 4], [[6] * 4]]


@pytest.mark.parametrize(
    ("name", "enabled", "reason"),
    [
        ("random", False, "between two equal runs"),
        ("off", False, "batching.enabled is false"),
        ("picky", False, "made-up input"),
        ("vouched", True, "wasn't checked"),
        ("wrongly_vouched", False, "changes in a batch"),
    ],
)
def test_the_setting_and_the_check_together(server, name, enabled, reason):
    batching = server.metadata(name)["batching"]
    assert batching["enabled"] is enabled
    assert reason in batching["reason"]


def test_a_model_that_slips_past_the_check_is_caught_under_traffic(server):
    assert server.metadata("filter")["batching"]["enabled"]
    answers = at_once(
        lambda x: explained(server, "filter", tensor("x", "FP32", [1], [x])), [1, 1e9, 3]
    )
    assert [answer["outputs"][0]["data"] for answer in answers] == [[1], [], [3]]
    assert not server.metadata("filter")["batching"]["enabled"]


def test_a_lone_request_runs_when_max_delay_has_passed(server):
    _, explanation = server.infer("patient", {"x": np.ones((1, 4), np.float32)})
    assert explanation["batch_rows"] == 1
    assert explanation["queue_us"] >= 50_000


def test_a_full_queue_refuses_and_expired_work_never_runs(server):
    x = tensor("x", "FP32", [1, 4], [1] * 4)
    expired = server.post("narrow", x, parameters={"timeout": 2000})
    assert "Request timeout expired after 2 ms" in expired.json()["error"]

    responses = at_once(lambda _: server.post("narrow", x), range(2))
    assert {(each.status_code, each.headers["retry-after"]) for each in responses} == {(503, "1")}
    full, expired = sorted(each.json()["error"] for each in responses)
    assert "Exceeds maximum queue size" in full
    assert "Request timeout expired after 1000 ms" in expired
    assert server.metric("runs_total", model="narrow") == 0
    assert server.metric("queue_depth", model="narrow") == 0
    assert server.metric("requests_total", model="narrow", outcome="timeout") == 2
    assert server.metric("requests_total", model="narrow", outcome="rejected") == 1
