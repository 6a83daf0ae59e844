"""The HTTP requests of the comparison with Triton. Each is a name, and a function of a client."""

import base64
import gzip
import json
import math
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient.utils import triton_to_np_dtype

from tests.conformance.triton.answers import HEADER_LENGTH, LIMIT_S
from tests.conformance.triton.models import DATATYPES

OUT_OF_RANGE = {"UINT8": 256, "UINT32": 2**32, "INT8": -129, "INT16": 2**15, "INT32": 2**31}
MODEL_NAMES = {
    "unknown model": ("nothing", ""),
    "unknown version": ("pair", "7"),
    "version outside the policy": ("versioned", "2"),
    "model never loaded": ("spare", ""),
    "versions": ("versioned", ""),
    "one version": ("versioned", "1"),
    "latest version": ("latest", ""),
}


def packed(datatype, values):
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(x)) + x for x in map(str.encode, values))
    return np.array(values, triton_to_np_dtype(datatype)).tobytes()


def given(data=(1, 2), shape=None, name="x", datatype="FP32", **keys):
    shape = [len(data)] if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data} | keys


def sized(size, shape=(2,), name="x", datatype="FP32"):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def wanted(name="y", **parameters):
    return {"name": name, "parameters": parameters}


def get(path):
    return lambda client: client.http("GET", path)


def post(path, body=None, headers=None):
    return lambda client: client.http("POST", path, body, headers)


def send(model, body, headers=None):
    return post(f"/v2/models/{model}/infer", body, headers)


def infer(model, *inputs, binary=None, **keys):
    text = json.dumps({"inputs": inputs} | keys).encode()
    if binary is None:
        return send(model, text)
    return send(model, text + binary, {HEADER_LENGTH: len(text)})


def overlapping(request):
    """Two at once, of which one finds the other in the queue."""

    def both(client):
        with ThreadPoolExecutor(2) as pool:
            answers = pool.map(request, [client, client])
        return {"both": sorted(answers, key=lambda each: str(each["status"]))}

    return both


def settled(unload):
    """Triton answers an unload before it is done."""

    def request(client):
        answer, deadline = unload(client), time.monotonic() + LIMIT_S
        while "UNLOADING" in str(client.http("POST", "/v2/repository/index")):
            if time.monotonic() > deadline:
                raise TimeoutError("the unload didn't end")
            time.sleep(0.1)
        return answer

    return request


A, B = given(shape=[1, 2], name="a"), given([10, 20], [1, 2], "b")
ROW = given(shape=[1, 2])
TWO = packed("FP32", [1, 2])
GOOD = json.dumps({"inputs": [given()]}).encode()


def describing():
    for path in ("/v2", "/v2/", "/v2/health/live", "/v2/health/ready", "/v2/health/live?x=1"):
        yield f"server {path}", get(path)
    models = "pair optional labelled reshaped scalars bytes bf16 unbatched ranked held_one"
    for model in [*models.split(), "held_overridable"]:
        yield f"metadata {model}", get(f"/v2/models/{model}")
        yield f"config {model}", get(f"/v2/models/{model}/config")
    odd = {"version zero": ("pair", "0"), "version 01": ("pair", "01"), "version x": ("pair", "x")}
    for name, (model, version) in (MODEL_NAMES | odd).items():
        path = f"/v2/models/{model}" + f"/versions/{version}" * bool(version)
        yield f"metadata {name}", get(path)
        for route in ("ready", "config", "stats"):
            yield f"{route} {name}", get(f"{path}/{route}")
    yield "stats of all", get("/v2/models/stats")
    for name, (model, version) in (MODEL_NAMES | odd).items():
        inputs = [A, B] if model == "pair" else [given()]
        yield f"infer {name}", infer(model + f"/versions/{version}" * bool(version), *inputs)


def routing():
    for path in ("/v2/nothing", "/v1", "/v2/models", "/v2/models/pair/", "/v2/models/pair/nothing"):
        yield f"path {path}", get(path)
    yield "path with escapes", get("/v2/models/p%61ir/ready")
    yield "path with a query", post("/v2/models/fp32/infer?x=1", GOOD)
    for path in ("/v2", "/v2/health/live", "/v2/models/pair", "/v2/models/pair/config"):
        yield f"method POST {path}", post(path)
    for path in ("/v2/models/pair/infer", "/v2/repository/index", "/v2/repository/models/x/load"):
        yield f"method GET {path}", get(path)
    for method in ("PUT", "DELETE", "HEAD"):
        yield f"method {method}", lambda client, x=method: client.http(x, "/v2/health/ready")
    yield "generate", post("/v2/models/word/generate", {"x": "a"})


def tensors():
    for datatype, (_, values) in DATATYPES.items():
        model, content = datatype.lower(), packed(datatype, values)
        binary = {"binary": content}
        in_json, in_binary = (
            given(values, datatype=datatype),
            sized(len(content), datatype=datatype),
        )
        yield f"{datatype} in JSON", infer(model, in_json)
        yield f"{datatype} to JSON", infer(model, in_binary, **binary)
        outputs = [wanted(binary_data=True)]
        yield f"{datatype} binary", infer(model, in_binary, outputs=outputs, **binary)
    for datatype, value in OUT_OF_RANGE.items():
        yield f"out of range {datatype}", infer(datatype.lower(), given([value], datatype=datatype))
    yield "out of range FP32", infer("fp32", given([1e39]))
    yield "NaN and infinity", infer("fp32", given([math.nan, math.inf, -math.inf]))
    yield "empty tensor", infer("fp32", given([]))
    yield "empty binary", infer("fp32", sized(0, [0]), binary=b"")
    yield "empty to binary", infer("fp32", given([]), outputs=[wanted(binary_data=True)])
    yield "BYTES with a NUL", infer("bytes", given(["a\0b"], datatype="BYTES"))
    latin = {"binary": b"\1\0\0\0\xff"}
    yield "not UTF-8 to JSON", infer("bytes", sized(5, [1], datatype="BYTES"), **latin)
    yield "nested data", infer("matrix", given([[1, 2], [3, 4]], [2, 2]))
    yield "nested otherwise", infer("matrix", given([[1, 2, 3], [4, 5, 6]], [3, 2]))
    yield "ragged data", infer("matrix", given([[1, 2, 3], [4]], [2, 2]))
    yield "reshape", infer("reshaped", given([1, 2, 3, 4]))
    yield "reshape, the model's shape", infer("reshaped", given([1, 2, 3, 4], [2, 2]))
    yield "reshape to scalars", infer("scalars", given(shape=[2, 1]))
    yield "optional left out", infer("optional", given())
    yield "optional given", infer("optional", given(name="bias"), given())
    yield "optional alone", infer("optional", given(name="bias"))
    for rows in (0, 4, 5):
        yield f"batch of {rows}", infer("unbatched", given([1, 2] * rows, [rows, 2]))


def signatures():
    yield "two inputs", infer("pair", A, B)
    yield "inputs reversed", infer("pair", B, A)
    yield "input missing", infer("pair", A)
    yield "input unknown", infer("pair", A, B | {"name": "c"})
    yield "input extra", infer("pair", A, B, B | {"name": "c"})
    yield "input twice", infer("pair", A, B, A)
    yield "inputs empty", infer("pair")
    yield "wrong datatype", infer("pair", A, B | {"datatype": "FP64"})
    yield "wrong size of axis", infer("pair", A, given([1, 2, 3], [1, 3], "b"))
    yield "wrong rank", infer("fp32", ROW)
    yield "no batch axis", infer("unbatched", given())
    yield "scalar shape", infer("unbatched", given([1], []))
    yield "unequal batches", infer("pair", A, given([1, 2, 3, 4], [2, 2], "b"))
    for name, outputs in {
        "one": [{"name": "difference"}],
        "none": [],
        "unknown": [{"name": "product"}],
        "twice": [{"name": "sum"}] * 2,
        "mixed": [wanted("sum", binary_data=True), wanted("difference", binary_data=False)],
    }.items():
        yield f"outputs {name}", infer("pair", A, B, outputs=outputs)
    everything = {"parameters": {"binary_data_output": True}}
    yield "binary_data_output", infer("pair", A, B, **everything)
    yield "binary_data_output, listed", infer("pair", A, B, outputs=[{"name": "sum"}], **everything)
    yield "id", infer("fp32", given(), id="ünï")
    yield "id empty", infer("fp32", given(), id="")
    yield "unknown keys", infer("fp32", given(note=1), note=1)
    yield "any content type", send("fp32", GOOD, {"Content-Type": "text/plain"})
    yield "chunked", lambda client: send("fp32", iter([GOOD[:9], GOOD[9:]]))(client)


def malformed():
    bodies = {"text": b"hello", "cut": GOOD[:-3], "trailing": GOOD + b"x"}
    bodies |= {"list": b"[]", "no inputs": b"{}", "inputs an object": b'{"inputs": {}}'}
    yield "empty body", send("fp32", b"")
    for name, body in bodies.items():
        yield f"malformed body, {name}", send("fp32", body)
    for key in ("name", "datatype", "shape", "data"):
        rest = {other: value for other, value in given().items() if other != key}
        yield f"malformed input, no {key}", infer("fp32", rest)
        yield f"malformed input, {key} a number", infer("fp32", given() | {key: 3})
    for name, entry in {
        "too few values": given(shape=[3]),
        "too many values": given(shape=[1]),
        "negative axis": given(shape=[-1]),
        "fractional axis": given(shape=[2.5]),
        "unknown datatype": given(datatype="FLOAT"),
        "string for a float": given(["1"]),
        "null for a float": given([None]),
        "true for a float": given([True]),
    }.items():
        yield f"malformed input, {name}", infer("fp32", entry)
    for datatype, value in {"INT32": 1.5, "INT64": 1.0, "UINT8": -1, "BOOL": 1, "BYTES": 1}.items():
        entry = given([value], datatype=datatype)
        yield f"malformed input, {value} for {datatype}", infer(datatype.lower(), entry)
    yield "malformed id", infer("fp32", given(), id=7)
    yield "malformed outputs", infer("fp32", given(), outputs="y")
    yield "malformed output", infer("fp32", given(), outputs=[{}])
    yield "malformed binary_data", infer("fp32", given(), outputs=[wanted(binary_data=1)])
    yield "malformed parameters", infer("fp32", given(), parameters=[1])
    for key in ("id", "outputs", "parameters"):
        yield f"null {key}", infer("fp32", given(), **{key: None})
    yield "padded to 64 MiB", lambda client: send("fp32", GOOD + b" " * (64 << 20))(client)


def framing():
    yield "binary beside JSON", infer("pair", A, sized(8, [1, 2], "b"), binary=TWO)
    yield "binary, header but none", infer("fp32", given(), binary=b"")
    yield "binary cut short", infer("fp32", sized(8), binary=TWO[:4])
    yield "binary left over", infer("fp32", sized(8), binary=TWO * 2)
    yield "binary too small for the shape", infer("fp32", sized(4), binary=TWO[:4])
    yield "binary too large for the shape", infer("fp32", sized(16), binary=TWO * 2)
    yield "binary without the header", infer("fp32", sized(8))
    yield "binary and data", infer("fp32", given() | sized(8), binary=TWO)
    yield "malformed binary_data_size", infer("fp32", sized("8"), binary=TWO)
    word = packed("BYTES", ["abcd"])
    yield "BYTES too few", infer("bytes", sized(8, [2], datatype="BYTES"), binary=word)
    yield "BYTES too many", infer("bytes", sized(16, [1], datatype="BYTES"), binary=word * 2)
    yield "BYTES cut short", infer("bytes", sized(6, [1], datatype="BYTES"), binary=word[:6])
    yield "malformed JSON, by its header length", send("fp32", GOOD, {HEADER_LENGTH: 9})
    for value in ("x", "-1", "9999"):
        yield f"header length {value}", send("fp32", GOOD, {HEADER_LENGTH: value})
    for name, (model, body) in {
        "variable axis": ("fp32", TWO),
        "fixed shape": ("latest", TWO),
        "batching model": ("unbatched", TWO),
        "reshape": ("reshaped", TWO * 2),
        "BYTES": ("word", b"hello"),
        "BYTES of any length": ("bytes", b"hello"),
        "odd length": ("fp32", TWO[:7]),
        "wrong length": ("latest", TWO * 2),
        "two inputs": ("pair", TWO),
        "optional input": ("optional", TWO),
        "two variable axes": ("matrix", TWO),
    }.items():
        yield f"raw, {name}", send(model, body, {HEADER_LENGTH: 0})


def compression():
    for name, pack in {"gzip": gzip.compress, "deflate": zlib.compress}.items():
        header = {"Content-Encoding": name}
        yield f"{name} request", send("fp32", pack(GOOD), header)
        yield f"{name} request, corrupt", send("fp32", GOOD, header)
        text = json.dumps({"inputs": [sized(8)], "outputs": [wanted(binary_data=True)]}).encode()
        both_ways = header | {HEADER_LENGTH: len(text), "Accept-Encoding": name}
        yield f"{name} binary, both ways", send("fp32", pack(text + TWO), both_ways)
    for name in ("identity", "br"):
        yield f"Content-Encoding {name}", send("fp32", GOOD, {"Content-Encoding": name})
    offers = (
        "gzip",
        "deflate",
        "br",
        "deflate, gzip",
        "gzip;q=0.5, deflate;q=0.9",
        "identity, gzip",
    )
    for offer in (*offers, "gzip, deflate", "gzip, deflate, br, zstd"):
        yield f"Accept-Encoding {offer}", send("fp32", GOOD, {"Accept-Encoding": offer})
    accept = {"Accept-Encoding": "gzip"}
    yield "Accept-Encoding on an error", send("nothing", GOOD, accept)
    yield "Accept-Encoding on ready", lambda x: x.http("GET", "/v2/models/pair/ready", None, accept)


def classification():
    scores = given([0.1, 0.7, -2, 0.2, 4, 3, 2, 1], [2, 4])
    for count in (0, 1, 3, 9, -1, "2"):
        outputs = [wanted(classification=count)]
        yield f"classification {count!r}", infer("labelled", scores, outputs=outputs)
    outputs = [wanted(classification=2, binary_data=True)]
    yield "classification binary", infer("labelled", scores, outputs=outputs)
    yield (
        "classification of a matrix",
        infer("matrix", given([1, 4, 3, 2], [2, 2]), outputs=outputs),
    )
    # Not BYTES: Triton 2.51 drops the connection.
    for datatype in ("INT8", "UINT64", "FP64", "FP16", "BOOL"):
        content = packed(datatype, DATATYPES[datatype][1])
        entry = sized(len(content), datatype=datatype)
        request = infer(datatype.lower(), entry, binary=content, outputs=outputs)
        yield f"classification of {datatype}", request


def scheduling():
    for name, parameters in {
        "of the caller's own": {"a": "b", "c": 1, "d": True},
        "fractional": {"a": 0.5},
        "nested": {"a": {"b": 1}},
        "triton_*": {"triton_mine": 1},
        "sequence": {"sequence_id": 5, "sequence_start": True, "sequence_end": True},
        **{f"priority {value!r}": {"priority": value} for value in (0, 1, 9, -1, "1")},
        **{f"timeout {value!r}": {"timeout": value} for value in (0, 9_000_000, -1, "1")},
    }.items():
        yield f"parameter {name}", infer("ranked", ROW, parameters=parameters)
    brief = {"timeout": 20_000}
    yield "timeout of the config", infer("held_briefly", ROW)
    yield "timeout that the config allows", infer("held_overridable", ROW, parameters=brief)
    yield "timeout that the config doesn't allow", infer("held", ROW, parameters=brief)
    yield "queue full", overlapping(infer("held_one", ROW))


def counting():
    yield "counted row", infer("counted", ROW)
    yield "counted rows", infer("counted", given([1, 2] * 3, [3, 2]))
    yield "stats after successes", get("/v2/models/counted/stats")
    yield "metrics after successes", lambda client: client.metrics("counted")
    yield "counted failure", infer("counted", given())
    yield "stats after a bad request", get("/v2/models/counted/stats")
    yield "metrics after a bad request", lambda client: client.metrics("counted")
    yield "stats after a timeout", get("/v2/models/held_briefly/stats")
    yield "metrics after a timeout", lambda client: client.metrics("held_briefly")
    yield "metrics after a full queue", lambda client: client.metrics("held_one")


def lacking():
    for kind in ("system", "cuda"):
        root = f"/v2/{kind}sharedmemory"
        yield f"shared memory, {kind} status", get(f"{root}/status")
        yield f"shared memory, {kind} region's status", get(f"{root}/region/r/status")
        yield f"shared memory, {kind} unregister", post(f"{root}/unregister")
    region = {"key": "/trtserve-comparison-absent", "offset": 0, "byte_size": 8}
    yield "shared memory, register", post("/v2/systemsharedmemory/region/r/register", region)
    outputs = [wanted(shared_memory_region="r", shared_memory_byte_size=8)]
    yield "shared memory, output", infer("fp32", given(), outputs=outputs)
    for path in ("/v2/trace/setting", "/v2/models/pair/trace/setting"):
        yield f"trace GET {path}", get(path)
    yield "trace POST", post("/v2/trace/setting", {"trace_rate": "1000"})
    yield "logging GET", get("/v2/logging")
    yield "logging POST", post("/v2/logging", {"log_verbose_level": 0})


def load(model, **parameters):
    return post(f"/v2/repository/models/{model}/load", {"parameters": parameters})


def unload(model, body=None):
    return settled(post(f"/v2/repository/models/{model}/unload", body))


def override(**keys):
    tensor = {"data_type": "TYPE_FP32", "dims": [2]}
    tensors = {"input": [tensor | {"name": "x"}], "output": [tensor | {"name": "y"}]}
    return json.dumps(tensors | {"dynamic_batching": {}} | keys)


def controlling():
    index, six = "/v2/repository/index", infer("spare", given([1, 2] * 6, [6, 2]))
    yield "index", post(index)
    yield "index of the ready", post(index, {"ready": True})
    yield "malformed index", post(index, b"{")
    yield "malformed index, ready a string", post(index, {"ready": "yes"})
    yield "load", post("/v2/repository/models/spare/load")
    yield "load again", load("spare")
    yield "infer after a load", infer("spare", ROW)
    yield "load with a config", load("spare", config=override(max_batch_size="8"))
    yield "config after an override", get("/v2/models/spare/config")
    yield "infer after an override", six
    yield "load without the override", load("spare")
    yield "infer without the override", six
    yield "load with a config that isn't JSON", load("spare", config="{")
    yield "load with an invalid config", load("spare", config=override(max_batch_size=-1))
    yield "infer after a failed reload", infer("spare", ROW)
    yield "malformed load, unknown parameter", load("spare", colour="red")
    yield "malformed load", post("/v2/repository/models/spare/load", b"{")
    yield "malformed load, config an object", load("spare", config={})
    yield "unload", unload("spare", {"parameters": {"unload_dependents": False}})
    yield "unload again", unload("spare")
    yield "unload of an unknown model", unload("nothing")
    yield "unload of a model never loaded", unload("bad_file")
    for name, path in {"model": "spare", "version": "spare/versions/1"}.items():
        yield f"infer unloaded {name}", infer(path, ROW)
        yield f"metadata unloaded {name}", get(f"/v2/models/{path}")
        for route in ("ready", "config", "stats"):
            yield f"{route} unloaded {name}", get(f"/v2/models/{path}/{route}")
    yield "index after an unload", post(index)
    yield "server ready after an unload", get("/v2/health/ready")


def failing_loads():
    """They come last, since they leave Triton unready."""
    for model in ("nothing", "bad_config", "bad_file"):
        yield f"load of {model}", load(model)
    yield "infer after a failed load", infer("bad_file", given())
    yield "index after failed loads", post("/v2/repository/index")
    yield "server ready after failed loads", get("/v2/health/ready")
    upload = {"config": override(), "file:1/notes.txt": base64.b64encode(b"notes").decode()}
    yield "load with a file", load("uploaded", **upload)


def without_control():
    """For a server in the default mode, which was started beside a model that fails to load."""
    yield "load in mode none", load("spare")
    yield "unload in mode none", unload("spare")
    yield "index in mode none", post("/v2/repository/index")
    yield "server live after a failed start", get("/v2/health/live")
    yield "server ready after a failed start", get("/v2/health/ready")
    yield "infer after a failed start", infer("spare", ROW)


GROUPS = (describing, routing, tensors, signatures, malformed, framing, compression)
GROUPS += (classification, scheduling, counting, lacking, controlling)
