"""Triton's extensions: statistics, classification, parameters, raw requests, compression, the
load's config, and the schedule policy."""

import asyncio
import gzip
import json
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import serving, tensor, write_model
from tests.support.triton_tools import (
    HELD,
    NEGATE,
    adding,
    index,
    statistics,
    until,
    write_triton_model,
)
from trtserve.api.http.bodies import Body
from trtserve.api.intake import Intake
from trtserve.compiler.validation import Fit
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError, QueueTimeoutError, TooLargeError, UnavailableError
from trtserve.protocol import compression
from trtserve.protocol.classification import MAX_CLASSES, classify
from trtserve.scheduler.batcher import DynamicBatcher
from trtserve.scheduler.requests import Request

MIB = 1 << 20
HEADER_LENGTH = "Inference-Header-Content-Length"
X = tensor("x", "FP32", [1, 4], [1, 4, 2, 3])
BODY = json.dumps({"inputs": [X]}).encode()
STEPS = ("compute_input", "compute_infer", "compute_output")
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "models"
    for name in ("negate", "unloaded", "upgraded"):
        write_model(folder, name, NEGATE)
    write_model(folder, "counted", NEGATE, HELD)
    write_model(folder, "abandoned", NEGATE, HELD | {"queue": {"timeout": "10s"}})
    labels = {"labels": "a\nb\nc\nd\n"}
    write_triton_model(folder, "override", adding(1), "max_batch_size: 2", labels)
    write_model(folder.parent, "outside", adding(9))
    (folder.parent / "secret").write_text("secret\n" * 4)
    write_model(folder, "override", adding(2), version=2)
    (folder / "override" / "warmup").mkdir()
    pair = "g (float[N] a, float[N] b) => (float[N] y) {y = Add(a, b)}"
    write_model(folder, "pair", pair)
    for name, shape in {"free": "float[N, A, 2]", "open": "float[N, A, B]"}.items():
        write_model(folder, name, f"g ({shape} x) => ({shape} y) {{y = Identity(x)}}")
    unbatched = "g (float[A, 2] x) => (float[A, 2] y) {y = Identity(x)}"
    write_model(folder, "unbatched", unbatched, {"max_batch_size": 0})
    write_model(folder, "text", "g (string[N, 1] x) => (string[N, 1] y) {y = Identity(x)}")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-request-size", "1MiB") as server:
        yield server


@pytest.fixture
def device():
    return "cpu"


def post(server, content, headers, model="negate"):
    return server.http.post(f"/v2/models/{model}/infer", content=content, headers=headers)


def refused(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def data(response):
    return response.raise_for_status().json()["outputs"][0]["data"]


def test_the_server_lists_only_what_works(server):
    assert sorted(server.http.get("/v2").json()["extensions"]) == [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "model_repository(unload_dependents)",
        "parameters",
        "schedule_policy",
        "sequence",
        "statistics",
    ]


@pytest.mark.parametrize("kind", ["system", "cuda"])
def test_shared_memory_is_as_in_triton_with_it_off(server, kind):
    base = f"/v2/{kind}sharedmemory"
    assert server.http.get(f"{base}/status").json() == []
    assert "Unable to find" in refused(server.http.get(f"{base}/region/r/status"), 404)
    for path in ("region/r/register", "region/r/unregister", "unregister"):
        assert "shared memory" in refused(server.http.post(f"{base}/{path}", json={}), 501)


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("path", ["trace/setting", "models/negate/trace/setting", "logging"])
def test_tracing_and_logging_are_refused(server, method, path):
    assert "isn't supported" in refused(server.http.request(method, f"/v2/{path}"), 501)


# Statistics


def test_statistics_count_rows_runs_and_requests(server):
    fresh = statistics(server, "counted")  # the runs of its load are no traffic
    assert (fresh["inference_count"], fresh["execution_count"]) == (0, 0)
    assert (fresh["last_inference"], fresh["batch_stats"]) == (0, [])

    started_ms = int(time.time() * 1000)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: data(server.post("counted", X)), range(2)))
    shared = statistics(server, "counted")
    (batch,) = shared["batch_stats"]
    for step in STEPS:  # each request is charged the whole of its run
        assert batch[step]["count"] == 1
        assert shared["inference_stats"][step] == {"count": 2, "ns": 2 * batch[step]["ns"]}

    data(server.post("counted", tensor("x", "FP32", [2, 4], [0] * 8)))
    refused(server.post("counted", X | {"name": "z"}), 400)
    refused(server.post("counted", X, parameters={"timeout": 1}), 503)
    found = statistics(server, "counted")
    times = found["inference_stats"]
    assert (found["name"], found["version"]) == ("counted", "1")
    assert (found["inference_count"], found["execution_count"]) == (4, 2)
    assert started_ms <= found["last_inference"] <= time.time() * 1000
    assert {key: each["count"] for key, each in times.items()} == {
        **dict.fromkeys(("success", "queue", *STEPS), 3),
        "fail": 1,
        "cache_hit": 0,
        "cache_miss": 0,
    }
    assert all(type(figure) is int for each in times.values() for figure in each.values())
    assert 0 < sum(times[key]["ns"] for key in ("queue", *STEPS)) <= times["success"]["ns"]
    assert times["fail"]["ns"] > 0
    assert [(x["batch_size"], x["compute_infer"]["count"]) for x in found["batch_stats"]] == [
        (2, 2)
    ]
    held_bytes = server.memory("counted")["committed_bytes"]
    assert found["memory_usage"] == [{"type": "CPU", "id": 0, "byte_size": held_bytes}]


def test_statistics_are_only_of_what_serves(server):
    server.http.post("/v2/repository/models/unloaded/unload").raise_for_status()
    for path in ("absent", "unloaded", "unloaded/versions/1", "negate/versions/2"):
        assert "is not available" in refused(server.http.get(f"/v2/models/{path}/stats"), 400)
    every = server.http.get("/v2/models/stats").json()["model_stats"]
    assert [each["name"] for each in every] == sorted(index(server).keys() - {"unloaded"})
    one = server.http.get("/v2/models/negate/versions/1/stats").json()["model_stats"]
    assert one == [each for each in every if each["name"] == "negate"]


# Classification


def classes(values, dtype, count, labels=(), *, by_row=False):
    found = classify("y", np.array(values, dtype), count, labels, by_row=by_row)
    return np.vectorize(bytes.decode, [object])(found).tolist()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats_have_six_decimals_and_nan_comes_last(dtype):
    values = [np.nan, -np.inf, 0.5, np.inf, -2]
    assert classes(values, dtype, 9) == ["inf:3", "0.500000:2", "-2.000000:4", "-inf:1", "nan:0"]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint8, np.uint64])
def test_integers_keep_their_order_and_digits_at_their_limits(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    found = classes([least, most - 1, most, 1], dtype, 4)
    assert found == [f"{most}:2", f"{most - 1}:1", "1:3", f"{least}:0"]


def test_labels_may_be_too_few_or_blank():
    assert classes([4, 3, 2, 1], np.int32, 4, ["a:b", "", "猫"]) == [
        "4:0:a:b",
        "3:1",
        "2:2:猫",
        "1:3",
    ]


@pytest.mark.parametrize(
    ("shape", "by_row", "expected"),
    [
        ((2, 3, 4), True, (2, 5)),
        ((2, 3, 4), False, (5,)),
        ((2, 3), True, (2, 3)),
        ((2,), True, (2, 1)),
        ((), False, (1,)),
        ((0, 9), True, (0, 5)),
        ((2, 0), True, (2, 0)),
        ((0,), False, (0,)),
    ],
)
def test_the_shape_of_the_classes(shape, by_row, expected):
    assert classify("y", np.zeros(shape, np.float32), 5, (), by_row=by_row).shape == expected


@pytest.mark.parametrize("width", [7, 5000])
@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8])
def test_of_equal_values_the_first_comes_first(width, dtype):
    rows = np.random.default_rng(0).integers(0, width // 30 + 3, (4, width)).astype(dtype)
    if dtype is np.float32:
        rows[0, ::2] = rows[1, 2:] = rows[2] = np.nan
    for row, found in zip(rows.tolist(), classes(rows, dtype, 5, by_row=True), strict=True):
        best = sorted(range(width), key=lambda at: np.inf if np.isnan(row[at]) else -row[at])
        assert [int(each.split(":")[1]) for each in found] == best[:5]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((1, 2), bool), "unsupported type 'BOOL'"),
        (np.array([[b"a"]], object), "unsupported type 'BYTES'"),
        (np.broadcast_to(np.int8(0), (1, MAX_CLASSES + 1)), "too large"),
        (np.broadcast_to(np.int8(0), (MAX_CLASSES // 2 + 1, 2)), "too large"),
    ],
)
def test_what_has_no_classes(array, words):
    with pytest.raises(InvalidRequestError, match=words):
        classify("y", array, 2, (), by_row=True)


def test_classification_over_http(server):
    def ask(count, model="negate", x=X):
        parameters = {"classification": count}
        return server.post(model, x, outputs=[{"name": "y", "parameters": parameters}])

    assert ask(2).json()["outputs"] == [
        tensor("y", "BYTES", [1, 2], ["-1.000000:0", "-2.000000:2"])
    ]
    assert ask(2**63).json()["outputs"][0]["shape"] == [1, 4]
    assert data(ask(0)) == [-1, -4, -2, -3]
    whole = ask(1, "unbatched", X | {"shape": [2, 2]})
    assert whole.json()["outputs"] == [tensor("y", "BYTES", [1], ["4.000000:1"])]
    for count in (-1, 1.5, "2", True):
        assert "output 'y': 'classification' is" in refused(ask(count), 400)
    assert "unsupported type" in refused(ask(1, "text", tensor("x", "BYTES", [1, 1], ["a"])), 400)


# Parameters


def test_a_callers_own_parameters_change_nothing(server):
    own = {"tenant": "a", "weight": 0.5, "is_test": True, "sequence_id": 0}
    outputs = [{"name": "y", "parameters": own}]
    response = server.post("negate", X | {"parameters": own}, outputs=outputs, parameters=own)
    assert response.json() == server.post("negate", X).json()
    assert data(response) == [-1, -4, -2, -3]


@pytest.mark.parametrize(
    "parameters",
    [
        {"priority": -1},
        {"priority": "1"},
        {"priority": True},
        {"timeout": -1},
        {"timeout": 0.5},
        {"binary_data_output": 1},
    ],
)
def test_reserved_parameters_have_types(server, parameters):
    (key,) = parameters
    assert f"'{key}' is" in refused(server.post("negate", X, parameters=parameters), 400)


def test_priority_and_timeout_may_be_as_large_as_the_protocol_allows(server):
    parameters = {"priority": 2**64 - 1, "timeout": 2**64 - 1}
    assert data(server.post("negate", X, parameters=parameters)) == [-1, -4, -2, -3]


# Raw requests


def raw_answer(response):
    json_bytes = int(response.raise_for_status().headers[HEADER_LENGTH])
    (y,) = json.loads(response.content[:json_bytes])["outputs"]
    return y["shape"], response.content[json_bytes:]


@pytest.mark.parametrize(
    ("model", "shape", "sign"),
    [("negate", [1, 4], -1), ("free", [1, 3, 2], 1), ("unbatched", [3, 2], 1)],
)
def test_a_raw_request_gets_its_shape_from_its_length(server, model, shape, sign):
    x = np.arange(np.prod(shape), dtype=np.float32) + 1
    response = post(server, x.tobytes(), {HEADER_LENGTH: "0"}, model)
    assert raw_answer(response) == (shape, (x * sign).tobytes())


def test_a_raw_request_is_one_whole_element_of_bytes_and_may_be_packed(server):
    headers = {HEADER_LENGTH: "0", "content-encoding": "gzip"}
    response = post(server, gzip.compress(b"\xff\0a\0"), headers, "text")
    assert raw_answer(response) == ([1, 1], b"\4\0\0\0\xff\0a\0")


@pytest.mark.parametrize(
    ("model", "size", "words"),
    [
        ("negate", 0, "byte size mismatch"),
        ("negate", 32, "byte size mismatch"),
        ("free", 12, "byte size mismatch"),
        ("open", 16, "more than one variable-sized dimension"),
        ("pair", 16, "must only have 1 input"),
    ],
)
def test_raw_requests_that_do_not_fit(server, model, size, words):
    assert words in refused(post(server, bytes(size), {HEADER_LENGTH: "0"}, model), 400)


# Compression


@pytest.mark.parametrize("encoding", PACKERS)
@pytest.mark.parametrize("rows", [1, 8192])
def test_the_length_header_counts_unpacked_bytes_both_ways(server, encoding, rows):
    x = np.ones((rows, 4), np.float32)
    entry = X | {"shape": [rows, 4], "data": None, "parameters": {"binary_data_size": x.nbytes}}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    headers = {"content-encoding": encoding.upper(), "accept-encoding": encoding}
    content = PACKERS[encoding](text + x.tobytes())
    response = post(server, content, headers | {HEADER_LENGTH: str(len(text))})
    assert response.headers["content-encoding"] == encoding
    assert raw_answer(response) == ([rows, 4], (-x).tobytes())


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        ("gzip", "gzip"),
        ("GZIP", "gzip"),
        ("deflate, gzip", "deflate"),
        ("gzip;q=0.5, deflate;q=0.6", "deflate"),
        ("gzip ; q=0.5 , deflate;q=0.5", "gzip"),
        ("br, deflate;q=0.1", "deflate"),
        ("gzip;q=0.5, identity", None),
        ("identity;q=0, gzip;q=0.001", "gzip"),
        ("gzip;q=0", None),
        ("gzip;q=high", None),
        ("br", None),
        ("*", None),
        # What HTTP libraries send unasked.
        ("gzip, deflate", None),
        ("gzip, deflate, br, zstd", None),
    ],
)
def test_the_response_has_the_encoding_with_the_most_weight(server, accepted, chosen):
    response = post(server, BODY, {"accept-encoding": accepted})
    assert (response.headers.get("content-encoding"), data(response)) == (chosen, [-1, -4, -2, -3])


def test_only_an_inference_that_succeeds_is_packed(server):
    """tritonclient unpacks nothing else."""
    headers = {"accept-encoding": "gzip"}
    responses = [post(server, b"{", headers), server.http.get("/v2", headers=headers)]
    found = [(each.status_code, each.headers.get("content-encoding")) for each in responses]
    assert found == [(400, None), (200, None)]


def test_other_encodings(server):
    for encoding in ("br", "gzip, gzip"):
        response = post(server, BODY, {"content-encoding": encoding})
        assert (response.status_code, response.headers["accept-encoding"]) == (501, "gzip, deflate")
    assert data(post(server, BODY, {"content-encoding": "identity"})) == [-1, -4, -2, -3]


def test_gzip_may_have_several_members(server):
    content = b"".join(map(gzip.compress, (BODY[:9], b"", BODY[9:])))
    assert data(post(server, content, {"content-encoding": "gzip"})) == [-1, -4, -2, -3]


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", b""),
        ("gzip", BODY),
        ("gzip", zlib.compress(BODY)),
        ("gzip", gzip.compress(BODY) + b"more"),
        ("gzip", gzip.compress(BODY)[:-8] + bytes(8)),  # its checksum is wrong
        ("gzip", gzip.compress(b"") * 5000 + gzip.compress(BODY)),
        ("deflate", zlib.compress(BODY, wbits=-15)),
        ("deflate", zlib.compress(BODY) * 2),
    ],
    ids=["empty", "plain", "zlib", "trailing", "checksum", "members", "headless", "twice"],
)
def test_bodies_that_do_not_unpack(server, encoding, content):
    error = refused(post(server, content, {"content-encoding": encoding}), 400)
    assert f"not valid {encoding}" in error


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_body_that_is_cut_anywhere_is_refused(encoding):
    content = PACKERS[encoding](BODY)
    for length in range(len(content)):
        with pytest.raises(InvalidRequestError, match="cut short"):
            list(compression.decompress(content[:length], encoding.encode()))


@pytest.mark.parametrize("encoding", PACKERS)
def test_the_limit_is_of_the_unpacked_body(server, encoding):
    headers = {"content-encoding": encoding}
    assert data(post(server, PACKERS[encoding](BODY.ljust(MIB)), headers)) == [-1, -4, -2, -3]
    content = PACKERS[encoding](BODY.ljust(MIB + 1))
    assert "exceeds the maximum allowed" in refused(post(server, content, headers), 413)
    refused(server.http.post("/v2/repository/index", content=content, headers=headers), 413)


@pytest.mark.parametrize(("size", "members"), [(32 * MIB, 1), (MIB // 2, 64)])
def test_a_bomb_is_unpacked_no_further_than_the_limit(size, members):
    content = gzip.compress(bytes(size), 1) * members

    async def receive():
        return {"type": "http.request", "body": content, "more_body": False}

    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError), Body(Intake(ServerConfig()), MIB) as body:
            asyncio.run(body.read({b"content-encoding": b"gzip"}, receive))
        assert tracemalloc.get_traced_memory()[1] < 6 * MIB
    finally:
        tracemalloc.stop()


def test_large_members_come_out_whole():
    noise = np.random.default_rng(0).bytes(MIB + 77)
    parts = [noise, bytes(3 * MIB), noise[:5], bytes(MIB)]
    content = b"".join(gzip.compress(each, 1) for each in parts)
    assert b"".join(compression.decompress(content, b"gzip")) == b"".join(parts)


# The config of a load


def load(server, config=None, name="override", **parameters):
    if config is not None:
        parameters["config"] = config if isinstance(config, str) else json.dumps(config)
    body = json.dumps({"parameters": parameters})
    return server.http.post(f"/v2/repository/models/{name}/load", content=body)


def served(server):
    """Its versions, and its largest batch."""
    size = server.http.get("/v2/models/override/config").json()["max_batch_size"]
    return server.metadata("override")["versions"], size


def test_a_loads_config_replaces_the_file_until_the_next_load(server, folder):
    labelled = {"name": "y", "dims": ["4"], "label_filename": "labels"}
    config = {"max_batch_size": "16", "version_policy": {"all": {}}, "output": [labelled]}
    load(server, config).raise_for_status()
    assert served(server) == (["1", "2"], 16)
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    assert data(server.post("override/versions/1", X, outputs=outputs)) == ["5.000000:1:b"]
    assert (folder / "override" / "config.pbtxt").read_text() == "max_batch_size: 2"

    load(server).raise_for_status()
    assert served(server) == (["2"], 2)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("{", "not a valid Triton config"),
        ("[]", "expected a JSON object"),
        ("max_batch_size: 4", "expected a JSON object"),
        pytest.param('{"a":' * 5000, "not a valid Triton config", id="deep"),
        ('{"name": "\\ud800"}', "not a valid Triton config"),
        ('{"\\ud800": 1}', "not a valid Triton config"),
        ('{"parameters": {"\\ud800": {}}}', "not a valid Triton config"),
        ('{"max_batch_size": 1e400}', "not a valid Triton config"),
        ({"max_batchsize": 4}, "Did you mean 'max_batch_size'"),
        ({"max_batch_size": -1}, "max_batch_size"),
        ({"input": [None]}, "not a valid Triton config"),
        ({"input": [{"name": "x", "data_type": 99}]}, "the load's config"),
        ({"input": [{"name": "z"}]}, "no such input"),
        ({"name": "other"}, "expected 'override'"),
        ({"backend": "fil"}, "backend 'fil' isn't supported"),
        ({"sequence_batching": {"iterative_sequence": True}}, "iterative_sequence"),
        ({"default_model_filename": "absent.onnx"}, "doesn't exist"),
        pytest.param({"default_model_filename": "a" * 300}, "doesn't exist", id="long model"),
        pytest.param(
            {"output": [{"name": "y", "label_filename": "a" * 300}]}, "can't be read", id="long"
        ),
    ],
)
def test_a_bad_config_fails_its_load_and_the_model_serves_on(server, config, words):
    error = refused(load(server, config), 400)
    assert ("failed to load" in error, words in error) == (True, True), error
    assert data(server.post("override", X)) == [3, 6, 4, 5]
    assert index(server)["override"]["state"] == "READY"


def naming(field, path):
    warmup = {"x": {"data_type": "TYPE_FP32", "dims": [4], "input_data_file": path}}
    return {
        "model": {"default_model_filename": path},
        "labels": {"output": [{"name": "y", "label_filename": path}]},
        "warmup": {"model_warmup": [{"name": "w", "batch_size": 1, "inputs": warmup}]},
    }[field]


@pytest.mark.parametrize(
    ("field", "way_out"),
    [
        ("model", "../../../outside/1/model.onnx"),
        ("labels", "../../secret"),
        ("warmup", "../../../secret"),
    ],
)
def test_a_loads_config_names_no_file_outside_the_models_folder(server, folder, field, way_out):
    start = folder / "override" / {"model": "2", "labels": "", "warmup": "warmup"}[field]
    target = (start / way_out).resolve(strict=True)
    for path in (way_out, f"./{way_out}", way_out.replace("/", "\\"), str(target), "~/x", "a\0b"):
        error = refused(load(server, naming(field, path)), 400)
        assert "isn't a file inside the model's folder" in error
    assert data(server.post("override", X)) == [3, 6, 4, 5]


def test_the_index_says_why_a_new_version_does_not_serve(server, folder):
    write_model(folder, "upgraded", NEGATE, version=2).write_bytes(b"half a file")
    refused(load(server, name="upgraded"), 400)
    rows = server.http.post("/v2/repository/index").json()
    old, new = (row for row in rows if row["name"] == "upgraded")
    assert (old["state"], new["state"]) == ("READY", "UNAVAILABLE")
    assert "is not an ONNX model" in new["reason"]


def test_other_load_parameters(server, folder):
    files = sorted(folder.rglob("*"))
    assert "uploaded" in refused(load(server, {}, **{"file:3/model.onnx": "AAAA"}), 501)
    assert sorted(folder.rglob("*")) == files
    assert "'colour'" in refused(load(server, colour="red"), 400)
    response = server.http.post(
        "/v2/repository/models/override/load", json={"parameters": {"config": {}}}
    )
    assert "config" in refused(response, 400)
    for name in ("absent", "%2E%2E", "%20"):
        assert "failed to load" in refused(load(server, {}, name), 400)


# The schedule policy


class Line:
    """A queue stepped by hand, for a model that takes up to 8 rows."""

    def __init__(self, **config):
        config = ModelConfig.model_validate(config)
        self.config = config.queue
        self.queue = DynamicBatcher(config.queue, config.batching, lambda shapes: 0)
        self.clock_ns = 0

    def add(self, priority=0, rows=1, width=4):
        self.clock_ns += 1
        fit = Fit((("x", (rows, width)),), rows, width, max_rows=8)
        request = Request({}, self.clock_ns, level=self.config.level_of(priority), fit=fit)
        self.queue.add(request)
        return request

    def take(self, merge=True):
        for batch in self.queue.candidates(merge):
            if batch.due_ns <= self.clock_ns:
                self.queue.take(batch)
                return batch.requests
        return None

    def order(self, requests):
        """In which they run, one at a time, as their places in the list."""
        return [requests.index(*self.take(merge=False)) for _ in requests]


@pytest.mark.parametrize(
    ("queue", "order"),
    [
        ({}, [2, 5, 4, 1, 3, 0]),
        ({"priority_levels": 1}, [0, 1, 2, 3, 4, 5]),
        ({"priority_levels": 3}, [2, 5, 4, 0, 1, 3]),
        ({"priority_levels": 3, "default_priority": 2}, [2, 5, 0, 3, 4, 1]),
    ],
)
@pytest.mark.parametrize("has_many_shapes", [False, True])
def test_the_most_urgent_goes_first_and_equals_in_order(queue, order, has_many_shapes):
    line = Line(queue=queue)
    priorities = enumerate([0, 3, 1, 9, 2, 1])
    assert (
        line.order([line.add(x, width=at % 3 * has_many_shapes) for at, x in priorities]) == order
    )


def test_a_batch_takes_the_urgent_first_and_is_filled_up_with_the_rest():
    line = Line()
    slow, slower, urgent = line.add(2, rows=3), line.add(2, rows=3), line.add(1, rows=4)
    assert [line.take(), line.take()] == [[urgent, slow], [slower]]


def test_an_urgent_request_does_not_put_off_the_oldest_ones_delay():
    line = Line(batching={"max_delay": "1us"})
    old = line.add(2)
    line.clock_ns += 998
    urgent = line.add(1)
    assert line.take() is None
    line.clock_ns += 1
    assert line.take() == [urgent, old]


def test_each_level_has_its_own_places():
    policies = {1: {"max_size": 1}, 3: {"max_size": 3}}
    line = Line(queue={"priority_levels": 3, "max_size": 2, "by_priority": policies})
    for level in (3, 2, 1):
        waiting = [line.add(level, width=count) for count in range(level)]
        with pytest.raises(UnavailableError, match=f"Exceeds maximum queue size of {level} "):
            line.add(level)
    assert (line.queue.depth, line.take(merge=False)) == (6, waiting)
    line.add(1)
    assert line.queue.depth == 6


def test_without_levels_priorities_share_the_places():
    line = Line(queue={"max_size": 2})
    line.add(5), line.add(6)
    with pytest.raises(UnavailableError, match="Exceeds maximum queue size of 2"):
        line.add(1)


@pytest.mark.parametrize(
    ("rows", "taken"),
    [
        ([1], 0),
        ([1, 1], 2),
        ([1, 1, 1], 2),
        ([1, 1, 1, 1, 1], 4),
        ([1, 2], 0),  # a request is never split
        ([3, 1, 3], 2),
        ([5], 1),  # it is past the largest preferred size
        ([3, 3], 1),  # as many as stay within that
        ([3, 5], 2),  # it is full
        ([3, 6], 1),  # the next would overflow it
    ],
)
def test_the_largest_preferred_size_goes_without_waiting(rows, taken):
    line = Line(batching={"max_delay": "1h", "preferred_sizes": [2, 4]})
    requests = [line.add(rows=each) for each in rows]
    assert (line.take() or []) == requests[:taken]
    assert line.queue.depth == len(rows) - taken


def scheduled(host, work, **queue):
    """Runs `work` on a model whose batches wait until they have two rows."""
    host.add("m", NEGATE, **HELD, queue=queue)
    host.start(streams=1)

    def send(rows=1, **options):
        return host.send("m", {"x": np.ones((rows, 4), np.float32)}, **options)

    return asyncio.run(asyncio.wait_for(work(send), 60))


def test_reject_answers_at_the_levels_own_timeout_and_nothing_runs(host):
    async def work(send):
        with pytest.raises(QueueTimeoutError, match="Request timeout expired after 1 ms"):
            await send(priority=1, timeout_ns=10**12)  # a request can't lengthen it
        patient = send(priority=2)
        assert host.model("m").queue.depth == 1
        return await asyncio.gather(patient, send(priority=2))

    policies = {2: {"timeout": 0}}
    answers = scheduled(host, work, timeout="1ms", priority_levels=2, by_priority=policies)
    assert [each.batch_rows for each in answers] == [2, 2]
    assert host.model("m").stats.batch_rows.total == 2


def test_delay_puts_a_late_request_behind_the_others_and_still_answers_it(host):
    async def work(send):
        late = send()
        ((_, _, queued),) = host.core._open.values()
        await asyncio.to_thread(until, lambda: queued.is_delayed)
        # Behind the late one, this would overflow that one's batch and so send it first.
        assert (await send(rows=2)).batch_rows == 2
        assert (late.done(), host.model("m").queue.depth) == (False, 1)
        return await asyncio.gather(late, send())

    answers = scheduled(host, work, timeout="1s", on_timeout="delay")
    assert [each.batch_rows for each in answers] == [2, 2]


def test_a_requests_own_timeout_rejects_even_under_delay(host):
    async def work(send):
        with pytest.raises(QueueTimeoutError, match="after 2 ms"):
            await send(timeout_ns=2_000_000)
        return host.model("m").queue.depth

    assert scheduled(host, work, timeout="1ms", on_timeout="delay") == 0


def test_a_caller_that_hangs_up_leaves_the_queue(server):
    def depth():
        return server.metric("queue_depth", model="abandoned")

    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/v2/models/abandoned/infer", BODY)
        until(lambda: depth() == 1)
    until(lambda: statistics(server, "abandoned")["inference_stats"]["fail"]["count"])
    assert server.metric("requests_total", model="abandoned", outcome="cancelled") == 1
    assert depth() == 0


def test_a_requests_priority_reaches_the_queue(host):
    async def work(send):
        waiting = send(priority=2)
        assert (await send(rows=2, priority=1)).batch_rows == 2
        assert not waiting.done()
        await send(rows=2, priority=3)
        return await waiting

    assert scheduled(host, work).batch_rows == 1
