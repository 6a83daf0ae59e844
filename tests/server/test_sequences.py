"""Sequences, through a real server: for engines, Python models and ensembles."""

import gzip
import json
import queue
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support import sequence_models as models
from tests.support.harness import at_once, run_command, serving, tensor, write_model
from tests.support.sequence_models import HASH, STATES, TENSORS, body, folded, send, write_python

NOT_STARTED = "must specify the START flag on the first request of the sequence"
LONG = "max_sequence_idle_microseconds: 60000000"
STATE = 'state { input_name: "sum" output_name: "next" data_type: TYPE_INT32 dims: 1 %s }'
OLDEST = f"max_batch_size: 8 {TENSORS} sequence_batching {{ {LONG} %s oldest {{ %s }} }}"
MANY = "max_candidate_sequences: 64"
KINDS = ["engine", "pbtxt", "by-place", "by-id", "by-state", "ensemble"]
X, Y = ({name: {"datatype": "INT32", "dims": [1]}} for name in "xy")
SLOW = """
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        x = pb.get_input_tensor_by_name(requests[0], "x").as_numpy()
        time.sleep(0.02 * (x.item() % 2))
        if x.item() == -1:
            return [pb.InferenceResponse(error=pb.TritonError("that value is refused"))]
        return [pb.InferenceResponse([pb.Tensor("y", x)])]
"""
# It answers each chunk only when the next one comes.
LATE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    last = None

    def execute(self, requests):
        for request in requests:
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            senders = [self.last, request.flags() & 2 and request.get_response_sender()]
            for sender in filter(None, senders):
                sender.send(pb.InferenceResponse([pb.Tensor("y", x)]), flags=1)
            self.last = None if request.flags() & 2 else request.get_response_sender()
"""
CALLER = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        (given,) = requests
        place = {"correlation_id": given.correlation_id(), "flags": given.flags()}
        call = pb.InferenceRequest(
            model_name="m", requested_output_names=["y"], inputs=given.inputs(), **place
        )
        if (answer := call.exec()).has_error():
            return [pb.InferenceResponse(error=answer.error())]
        return [pb.InferenceResponse(answer.output_tensors())]
"""


def write_ensemble(folder, name, steps, outputs=Y):
    steps = [{"model": m, "inputs": {"x": x}, "outputs": {"y": y}} for m, x, y in steps]
    config = {"max_batch_size": 1, "inputs": X, "outputs": outputs, "ensemble": {"steps": steps}}
    (folder / name).mkdir()
    (folder / name / "config.yaml").write_text(json.dumps(config))


def write_pbtxt(folder, name, graph, config):
    write_model(folder, name, graph)
    (folder / name / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, two = tmp_path_factory.mktemp("models"), "instance_group { count: 2 }"
    write_model(folder, "engine", HASH, {"sequences": STATES})
    write_pbtxt(folder, "pbtxt", HASH, OLDEST % (STATE % "", MANY))
    direct = f"max_batch_size: 4 {TENSORS} sequence_batching {{ {LONG} {models.START_AND_READY} }}"
    write_python(folder, "by-place", models.BY_PLACE, f"{direct} {two}")
    write_python(folder, "by-id", models.BY_ID, f"{OLDEST % ('', MANY)} {two}")
    write_python(folder, "by-state", models.BY_STATE, OLDEST % (STATE % "", MANY))
    write_python(folder, "slow", SLOW, f"max_batch_size: 1 {TENSORS} {two}")
    write_python(
        folder, "late", LATE, f"{OLDEST % ('', '')} model_transaction_policy {{ decoupled: true }}"
    )
    write_ensemble(folder, "ensemble", [("slow", "x", "same"), ("engine", "same", "y")])
    write_ensemble(folder, "fork", [("engine", "x", "y"), ("pbtxt", "x", "z")], Y | {"z": Y["y"]})

    initial = 'initial_state { name: "s" data_type: TYPE_INT32 dims: 1 data_file: "first" }'
    write_pbtxt(folder, "from-file", HASH, OLDEST % (STATE % initial, ""))
    (folder / "from-file/initial_state").mkdir()
    (folder / "from-file/initial_state/first").write_bytes(np.int32([7, 99]).tobytes())
    growing = {"states": {"past": {"output": "all", "initial_dims": [0]}}, "max_state_size": 12}
    write_model(folder, "growing", models.GROWING, {"outputs": {"all": {}}, "sequences": growing})
    wide = {"states": {"past": {"output": "all", "initial_dims": [3]}}}
    write_model(folder, "wide", models.GROWING, {"outputs": {"all": {}}, "sequences": wide})
    kinds = {"first": "start", "last": "end", "ready": "ready", "id": "id"}
    controls = {name: {"kind": kind} for name, kind in kinds.items()}
    controls["first"]["values"] = [-1, 0.5]
    warmup = [{"batch_size": 2, "inputs": {"x": {"dims": [1]}}}]
    write_model(
        folder, "controls", models.CONTROLS, {"sequences": {"controls": controls}, "warmup": warmup}
    )
    write_model(folder, "one-slot", HASH, {"sequences": STATES | {"slots": 1}})
    write_model(
        folder, "brief", HASH, {"sequences": STATES | {"slots": 1, "idle_timeout": "300ms"}}
    )
    patient = {"max_delay": "30s", "preferred_sizes": [4]}
    write_model(folder, "shared", HASH, {"sequences": STATES, "batching": patient})
    with serving(folder, "--grpc-port", 0, logs_tracebacks=True) as server:
        yield server


def sequences(server, name):
    return next(each for each in server.memory()["sequences"] if each["model"] == name)


def until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def flags_of(index, count):
    return "s" * (index == 0) + "e" * (index == count - 1)


def stream(server, model, chunks):
    """Sends all of them before any answer. Returns each one's value, or its error."""
    answers = queue.Queue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for sequence_id, value, flags in chunks:
            x = triton.InferInput("x", [1, 1], "INT32").set_data_from_numpy(np.int32([[value]]))
            ends = {"sequence_start": "s" in flags, "sequence_end": "e" in flags}
            client.async_stream_infer(model, [x], sequence_id=sequence_id, **ends)
        got = [answers.get(timeout=60) for _ in chunks]
    return [x.message() if isinstance(x, Exception) else x.as_numpy("y").item() for x in got]


@pytest.mark.parametrize("name", KINDS)
def test_many_sequences_at_once_each_have_their_own_state(server, name):
    def follow(number):
        values, own_id = range(number, number + 6), f"s{number}" if number % 2 else number
        got = [send(server, name, own_id, x, flags_of(i, 6)) for i, x in enumerate(values)]
        assert got == [folded(values[:count]) for count in range(1, 7)]

    at_once(follow, range(1, 21))  # which is more than `by-place` has slots for
    assert sequences(server, "engine" if name == "ensemble" else name)["open"] == 0


@pytest.mark.parametrize("name", KINDS)
def test_the_chunks_of_a_stream_run_in_their_order(server, name):
    chunks = [(own_id, i + 1, flags_of(i, 10)) for i in range(10) for own_id in (5, "five")] * 2
    expected = [folded(range(1, value + 1)) for _, value, _ in chunks]
    assert stream(server, name, chunks) == expected


def test_different_sequences_share_a_run(server):
    for flags, total in (("s", 1), ("e", 4)):
        bodies = [body(each, 1, flags, explain=True) for each in range(1, 5)]
        answers = at_once(
            lambda x: server.http.post("/v2/models/shared/infer", json=x).json(), bodies
        )
        assert [(x["parameters"]["batch_rows"], x["outputs"][0]["data"]) for x in answers] == [
            (4, [total])
        ] * 4


def test_the_server_fills_in_the_controls(server):
    def outputs(*chunk):
        answer = server.http.post("/v2/models/controls/infer", json=body(*chunk))
        return [each["data"][0] for each in answer.raise_for_status().json()["outputs"]]

    largest = (1 << 64) - 1
    assert outputs(largest, 5, "s") == [0.5, False, 5, largest]
    assert outputs(largest, 6) == [-1, False, 6, largest]
    assert outputs(largest, 7, "e") == [-1, True, 7, largest]
    assert "control 'id' is UINT64, which can't hold" in send(server, "controls", "a", 1, "s")[1]


def test_clients_see_no_control_and_no_state(server):
    metadata = server.metadata("engine")
    assert [[x["name"] for x in metadata[role]] for role in ("inputs", "outputs")] == [["x"], ["y"]]
    given = body(1, 1, "se")
    assert len(server.http.post("/v2/models/engine/infer", json=given).json()["outputs"]) == 1
    for more, message in [
        ({"outputs": [{"name": "next"}]}, "unexpected inference output 'next'"),
        ({"inputs": [*given["inputs"], tensor("sum", "INT32", [1, 1], [1])]}, "input 'sum'"),
    ]:
        assert message in server.http.post("/v2/models/engine/infer", json=given | more).text


@pytest.mark.parametrize("name", ["engine", "pbtxt", "by-state"])
def test_the_config_that_clients_read_has_the_sequence_batcher(server, name):
    config = server.http.get(f"/v2/models/{name}/config").json()
    assert "dynamic_batching" not in config
    assert config["sequence_batching"]["max_sequence_idle_microseconds"] == 60_000_000
    assert config["sequence_batching"]["state"][0]["output_name"] == "next"


def test_a_state_of_several_values_starts_as_zeros(server):
    assert send(server, "wide", 1, 5, "se") == [0, 0, 0, 5]


def test_a_state_can_start_from_a_file(server):
    assert [send(server, "from-file", 1, 2, each) for each in "ses"] == [23, 71, 23]


def test_a_state_grows_to_its_limit_and_is_counted(server):
    assert [send(server, "growing", 1, x, "s" * (x == 1)) for x in (1, 2, 3)] == [
        1,
        [1, 2],
        [1, 2, 3],
    ]
    assert sequences(server, "growing") | {"slots": 0} == {
        "model": "growing",
        "version": "1",
        "slots": 0,
        "open": 1,
        "waiting": 0,
        "state_bytes": 12,
    }
    assert server.metric("sequence_state_bytes", model="growing") == 12
    assert (
        "growing v1"
        in run_command("status", "--url", server.url).stdout.partition("sequences of")[2]
    )
    assert "has grown to 16 B, which is over its max_state_size" in send(server, "growing", 1, 4)[1]
    assert server.metric("sequence_state_bytes", model="growing") == 0


def test_a_chunk_that_belongs_to_no_sequence_gets_tritons_words(server):
    lead = "inference request to model 'engine' must specify"
    no_id = (400, f"{lead} a non-zero or non-empty correlation ID")
    assert [send(server, "engine", each, 1, "s") for each in (0, "")] == [no_id] * 2
    unknown = (400, f"inference request for sequence 77 to model 'engine' {NOT_STARTED}")
    assert [send(server, "engine", 77, 1, each) for each in ("", "se", "")] == [unknown, 1, unknown]
    two_rows = body(78, 1, "s") | {"inputs": [tensor("x", "INT32", [2, 1], [1, 2])]}
    assert server.http.post("/v2/models/engine/infer", json=two_rows).json() == {
        "error": f"{lead} batch-size 1 due to requirements of sequence batcher"
    }
    assert (
        send(server, "engine", "a" * 129, 1, "s")[0] == send(server, "engine", -1, 1, "s")[0] == 400
    )


def test_a_new_start_replaces_a_sequence_that_was_never_ended(server):
    assert [send(server, "engine", 8, 2, each) for each in ("s", "", "s", "e")] == [2, 8, 2, 8]


def test_a_sequence_waits_for_a_slot(server):
    assert send(server, "one-slot", 1, 1, "s") == 1
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(send, server, "one-slot", 2, 5, "se")
        until(lambda: sequences(server, "one-slot")["waiting"])
        assert server.metric("queue_depth", model="one-slot") == 1
        assert send(server, "one-slot", 3, 1, "s", timeout=50_000)[0] == 503
        assert "an earlier chunk timed out" in send(server, "one-slot", 3, 1)[1]
        assert (send(server, "one-slot", 1, 1, "e"), waiting.result()) == (4, 5)


def test_an_idle_sequence_gives_its_slot_up(server):
    assert (send(server, "brief", 1, 1, "s"), send(server, "brief", 2, 5, "se")) == (1, 5)
    status, error = send(server, "brief", 1, 1)
    assert status == 400
    assert error.endswith(
        "That sequence has ended, since it had no chunk for longer than its idle timeout"
    )


@pytest.mark.parametrize("name", ["by-id", "by-state", "ensemble"])
def test_a_chunk_that_fails_ends_its_sequence_with_an_error_that_says_so(server, name):
    chunks = [(1, "s"), (-1, ""), (2, ""), (3, "e"), (4, "s"), (5, "e")]
    first, failed, *later, new, last = stream(server, name, [(9, *each) for each in chunks])
    assert (first, new, last) == (1, 4, 17)
    assert "that value is refused" in failed
    assert all("an earlier chunk failed, and it would be one chunk short" in each for each in later)


def test_so_does_one_whose_caller_leaves(server):
    assert send(server, "by-id", 10, 1, "s") == 1
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v2/models/by-id/infer", json=body(10, 1000), timeout=0.2)
    assert "an earlier chunk was cancelled" in send(server, "by-id", 10, 1)[1]


def test_a_python_models_sequences_end_with_its_process(server):
    assert [send(server, "by-place", each, 1, "s") for each in (1, 2, 3)] == [1] * 3
    assert send(server, "by-place", 1, -2)[0] == 500
    assert send(server, "by-place", 2, 1, "e") == 4, "the other process has it"
    assert "the process that had its earlier chunks has gone" in send(server, "by-place", 3, 1)[1]
    assert send(server, "by-place", 3, 2, "se") == 2


def test_a_decoupled_model_may_answer_a_chunk_after_the_next_has_come(server):
    assert stream(server, "late", [(1, x, flags_of(x, 3)) for x in range(3)]) == [1, 2, 2]


def test_an_ensemble_passes_on_a_steps_refusal_in_tritons_words(server):
    lead = "in ensemble 'ensemble', inference request for sequence 404 to model 'engine' must"
    assert send(server, "ensemble", 404, 1, "")[1].startswith(lead)


def test_an_ensemble_repeats_a_chunks_place(server):
    answer = server.http.post("/v2/models/ensemble/infer", json=body("z", 2, "se")).json()
    assert answer["parameters"] == {
        "sequence_id": "z",
        "sequence_start": True,
        "sequence_end": True,
    }


def test_a_step_gets_the_chunks_that_do_not_ask_for_its_output(server):
    assert send(server, "engine", "f", 1, "s") == 1
    assert send(server, "fork", "f", "no number")[0] == 400
    assert "an earlier chunk was refused" in send(server, "engine", "f", 1)[1]
    for value, flags, name in ((1, "s", "z"), (2, "", "y"), (3, "e", "z")):
        chunk = body("f", value, flags) | {"outputs": [{"name": name}]}
        (output,) = server.http.post("/v2/models/fork/infer", json=chunk).json()["outputs"]
    assert output["data"] == [folded([1, 2, 3])]


def test_an_ensemble_repeats_the_largest_id_over_grpc(server):
    request = triton.service_pb2.ModelInferRequest(model_name="ensemble")
    request.inputs.add(name="x", datatype="INT32", shape=[1, 1]).contents.int_contents.append(2)
    request.parameters["sequence_id"].uint64_param = 2**64 - 1
    request.parameters["sequence_start"].bool_param = True
    with server.grpc_client() as client:
        answer = client._client_stub.ModelInfer(request, timeout=60)
    assert answer.parameters["sequence_id"].uint64_param == 2**64 - 1


def test_an_id_that_starts_again_leaves_its_old_version(tmp_path):
    write_model(tmp_path, "m", HASH, {"sequences": STATES, "versions": "all"})
    with serving(tmp_path) as server:
        assert send(server, "m", 1, 1, "s") == 1
        write_model(tmp_path, "m", HASH, version=2)
        server.http.post("/v2/repository/models/m/load").raise_for_status()
        assert [send(server, "m", 1, 5, each) for each in "se"] == [5, 20]
        assert NOT_STARTED in send(server, "m", 1, 1)[1]

        assert [send(server, "m", each, 1, "s") for each in (1, 2)] == [1, 1]
        shutil.rmtree(tmp_path / "m/2")
        server.http.post("/v2/repository/models/m/load").raise_for_status()
        assert "has ended" in send(server, "m", 1, 1)[1]
        assert [send(server, "m", 1, 1, each) for each in "se"] == [1, 4]


def test_a_sequence_outlasts_an_eviction_but_not_other_weights(tmp_path):
    write_model(tmp_path, "m", HASH, {"sequences": STATES})
    write_model(tmp_path, "both", HASH, {"sequences": STATES, "versions": "all"})
    write_python(tmp_path, "code", models.BY_ID, OLDEST % ("", ""))
    other = HASH.replace("{3}", "{5}")
    with serving(tmp_path, "--load", "on-demand", "--idle-timeout", "50ms") as server:
        assert [
            send(server, name, x, 1, "s") for name in ("code", "m", "both") for x in (1, 2, 3)
        ] == [1] * 9
        until(lambda: [each["model"] for each in server.memory()["models"]] == ["code"])
        assert sequences(server, "m")["state_bytes"] == 12
        assert (send(server, "m", 1, 1), send(server, "code", 1, 1)) == (4, 4)

        write_model(tmp_path, "m", other)
        server.http.post("/v2/repository/models/m/load").raise_for_status()
        assert "the sequence has ended, since the model was reloaded" in send(server, "m", 2, 1)[1]
        for name in ("m", "both"):
            write_model(tmp_path, name, other, version=2)
            server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()
        assert "has ended with the version that it began on" in send(server, "m", 3, 1)[1]
        assert send(server, "both", 1, 1) == 4
        assert [send(server, "both", 4, 1, each) for each in "se"] == [1, 6]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"states": {"sums": {"output": "next"}}}, "no such input. Did you mean 'sum'?"),
        ({"states": {"sum": {"output": "nxt"}}}, "no such output. Did you mean 'next'?"),
        ({"states": {"sum": {"output": "next", "initial_dims": [2]}}}, "would be [1, 2]"),
        ({"states": {"sum": {"output": "next", "initial_file": "absent"}}}, "absent"),
        (STATES | {"max_state_size": 2}, "it takes 4 B, which is over max_state_size"),
        (STATES | {"controls": {"sum": {"kind": "start"}}}, "two of its inputs have the name"),
        ({"controls": {"sum": {"kind": "end", "values": [0, 0.5]}}}, "INT32 can't hold"),
        ({"controls": {"sum": {"kind": "id", "datatype": "INT64"}}}, "the model has INT32"),
        ({"idle_timeout": 0}, "idle_timeout"),
    ],
)
def test_a_config_that_cant_be_right_is_refused(tmp_path, config, message):
    write_model(tmp_path, "m", HASH, {"sequences": config})
    result = run_command("check", tmp_path)
    assert result.returncode == 1
    assert message in result.stdout


def lost_bodies(chunk):
    """Bodies that name their sequence, each with its headers, and that never reach the core."""
    text = json.dumps(chunk).encode()
    padded = json.dumps({"id": "x" * 100_000} | chunk).encode()
    return {
        "cut short": (text[:-1], {}),
        "a bad value": (text.replace(b"[2]", b'["2"]'), {}),
        "a bad flag": (text.replace(b'"sequence_end": false', b'"sequence_end": 0'), {}),
        "long and cut short": (padded[:-1], {}),
        "packed": (gzip.compress(padded[:-1]), {"content-encoding": "gzip"}),
        "packed and too large": (
            gzip.compress(b" " * (3 << 20) + text),
            {"content-encoding": "gzip"},
        ),
        "too large": (padded + b" " * 200_000, {}),
    }


def test_a_chunk_that_the_front_end_refuses_ends_its_sequence_too(tmp_path):
    write_model(tmp_path, "m", HASH, {"sequences": STATES})
    with serving(tmp_path, "--grpc-port", 0, "--max-request-size", "200kB") as server:
        assert send(server, "m", 1, 1, "s") == 1
        for sequence_id in (7, 'a "b"'):
            for kind, (content, headers) in lost_bodies(body(sequence_id, 2)).items():
                assert send(server, "m", sequence_id, 1, "s") == 1
                answer = server.http.post("/v2/models/m/infer", content=content, headers=headers)
                assert answer.status_code in (400, 413), kind
                assert "an earlier chunk was refused" in send(server, "m", sequence_id, 3)[1], kind

        assert send(server, "m", 7, 1, "s") == 1
        empty = triton.InferInput("x", [1, 1], "INT32")
        with server.grpc_client() as client, pytest.raises(triton.InferenceServerException):
            client.infer("m", [empty], sequence_id=7)
        assert "an earlier chunk was refused" in send(server, "m", 7, 3)[1]
        assert send(server, "m", 1, 1, "e") == 4, "the others go on"


def test_a_small_chunk_does_not_overtake_a_large_one_in_a_stream(tmp_path):
    graph = HASH.replace("int32[N,1] x,", "int32[N,L] wide,").replace(
        "three =", "x = ReduceMax(wide, axes) three ="
    )
    graph = graph.replace("{\n", "{ axes = Constant<value = int64[1] {1}>()\n", 1)
    write_model(tmp_path, "m", graph, {"sequences": STATES})
    answers, sizes = queue.Queue(), [1 << 20, 1] * 4
    with serving(tmp_path, "--grpc-port", 0) as server, server.grpc_client() as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for value, size in enumerate(sizes):
            x = triton.InferInput("wide", [1, size], "INT32")
            x._input.contents.int_contents.extend([value] * size)  # which is decoded in steps
            client.async_stream_infer("m", [x], sequence_id=1, sequence_start=value == 0)
        got = [answers.get(timeout=60).as_numpy("y").item() for _ in sizes]
    assert got == [folded(range(count + 1)) for count in range(len(sizes))]


def test_a_sequence_belongs_to_its_key(tmp_path):
    write_model(tmp_path / "models", "m", HASH, {"sequences": STATES})
    write_python(tmp_path / "models", "caller", CALLER, f"max_batch_size: 1 {TENSORS}")
    write_python(tmp_path / "models", "slow", SLOW, f"max_batch_size: 1 {TENSORS}")
    write_ensemble(tmp_path / "models", "chain", [("slow", "x", "same"), ("m", "same", "y")])
    (tmp_path / "keys").write_text(f"infer {'a' * 32}\nadmin {'b' * 32}\n")
    own, other = ({"authorization": f"Bearer {each * 32}"} for each in "ab")
    with serving(tmp_path / "models", "--api-keys", tmp_path / "keys", "--grpc-port", 0) as server:
        assert send(server, "m", 1, 1, "s", headers=own) == 1
        for flags in ("", "e"):
            assert send(server, "m", 1, 5, flags, headers=other)[1].endswith(NOT_STARTED)
        assert "another key has" in send(server, "m", 1, 5, "s", headers=other)[1]
        assert send(server, "m", 1, "bad", headers=other)[0] == 400
        x = triton.InferInput("x", [1, 1], "INT32").set_data_from_numpy(np.int32([[1]]))
        with server.grpc_client() as client:
            with pytest.raises(triton.InferenceServerException, match=NOT_STARTED):
                client.infer("m", [x], sequence_id=1, headers=other)
            assert client.infer("m", [x], sequence_id=1, headers=own).as_numpy("y").item() == 4

        for name in ("caller", "chain"):
            assert send(server, name, name, 1, "s", headers=own) == 1
            calls = [(other, 1), (other, 1), (own, 2)]
            *theirs, ours = at_once(lambda x: send(server, name, name, x[1], headers=x[0]), calls)  # noqa: B023
            assert (ours, [NOT_STARTED in each[1] for each in theirs]) == (5, [True, True])


def test_all_states_together_have_a_limit(tmp_path):
    write_model(tmp_path / "models", "m", HASH, {"sequences": STATES})
    (tmp_path / "server.yaml").write_text("max_total_state_size: 8")
    with serving(tmp_path / "models", "--config", tmp_path / "server.yaml") as server:
        assert [send(server, "m", each, 1, "s") for each in (1, 2)] == [1, 1]
        status, error = send(server, "m", 3, 1, "s")
        assert (status, "max_total_state_size" in error) == (503, True)
        assert (send(server, "m", 1, 1, "e"), send(server, "m", 3, 1, "s")) == (4, 1)
