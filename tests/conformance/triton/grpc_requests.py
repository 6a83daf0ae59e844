"""The gRPC requests of the comparison with Triton, as protobuf's JSON."""

import base64

from tests.conformance.triton.http_requests import (
    MODEL_NAMES,
    TWO,
    overlapping,
    override,
    packed,
    settled,
)
from tests.conformance.triton.models import DATATYPES

CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def encoded(content):
    return base64.b64encode(content).decode()


def given(shape=(2,), name="x", datatype="FP32", **contents):
    entry = {"name": name, "datatype": datatype, "shape": list(shape)}
    return entry | ({"contents": contents} if contents else {})


def message(model, *inputs, raw=None, **fields):
    """Unless `raw` is given, each input is the two floats."""
    raw = [TWO] * len(inputs) if raw is None else raw
    contents = {"raw_input_contents": [encoded(each) for each in raw]}
    return {"model_name": model, "inputs": list(inputs)} | contents | fields


def call(method, /, **fields):
    return lambda client: client.grpc(method, fields)


def infer(*arguments, **fields):
    return call("ModelInfer", **message(*arguments, **fields))


A, B, ROW = given([1, 2], "a"), given([1, 2], "b"), given([1, 2])


def describing():
    for method in ("ServerLive", "ServerReady", "ServerMetadata"):
        yield f"server {method}", call(method)
    for service in ("", "inference.GRPCInferenceService"):
        yield f"health of {service!r}", lambda client, x=service: client.health(x)
    for model in ("pair", "optional", "labelled", "reshaped"):
        yield f"metadata {model}", call("ModelMetadata", name=model)
        yield f"config {model}", call("ModelConfig", name=model)
    odd = {"version x": ("pair", "x"), "version -1": ("latest", "-1")}
    for name, (model, version) in (MODEL_NAMES | odd).items():
        for method in ("Ready", "Metadata", "Config"):
            yield f"{method.lower()} {name}", call(f"Model{method}", name=model, version=version)
        yield f"stats {name}", call("ModelStatistics", name=model, version=version)
        inputs = [A, B] if model == "pair" else [given()]
        yield f"infer {name}", infer(model, *inputs, model_version=version)
    yield "metadata of no name", call("ModelMetadata")
    yield "infer of nothing", call("ModelInfer")


def tensors():
    for datatype, (_, values) in DATATYPES.items():
        model = datatype.lower()
        raw = [packed(datatype, values)]
        yield f"{datatype} raw", infer(model, given(datatype=datatype), raw=raw)
        if datatype == "BYTES":
            values = [encoded(each.encode()) for each in values]
        contents = {CONTENTS.get(datatype, "fp32_contents"): values}
        yield f"{datatype} typed", infer(model, given(datatype=datatype, **contents), raw=[])
    for name, (model, entry) in {
        "out of range": ("int8", given(datatype="INT8", int_contents=[1, 300])),
        "in the wrong field": ("fp32", given(fp64_contents=[1, 2])),
        "too few": ("fp32", given(fp32_contents=[1])),
        "absent": ("fp32", given()),
        "empty": ("fp32", given([0])),
    }.items():
        yield f"typed {name}", infer(model, entry, raw=[])
    yield "typed and raw", infer("fp32", given(fp32_contents=[1, 2]))
    yield "raw empty", infer("fp32", given([0]), raw=[b""])
    yield "raw too small for the shape", infer("fp32", given([3]))
    yield "raw entry missing", infer("pair", A, B, raw=[TWO])
    yield "raw entry extra", infer("pair", A, B, raw=[TWO] * 3)
    yield "negative axis", infer("fp32", given([-1]))
    yield "unknown datatype", infer("fp32", given(datatype="FLOAT"))
    yield "reshape", infer("reshaped", given([4]), raw=[TWO * 2])
    yield "optional left out", infer("optional", given())
    for name, count in {"past gRPC's default limit": 5 << 20, "over 64 MiB": 65 << 20}.items():
        # The wrong datatype keeps the answer small, and shows that the message was read.
        yield name, lambda x, n=count: infer("fp32", given([n], "x", "INT8"), raw=[bytes(n)])(x)


def signatures():
    yield "two inputs", infer("pair", B, A, id="7")
    yield "input missing", infer("pair", A)
    yield "input unknown", infer("pair", A, B | {"name": "c"})
    yield "input twice", infer("pair", A, B, A)
    yield "wrong datatype", infer("pair", A, B | {"datatype": "INT32"})
    yield "wrong shape", infer("latest", given([1, 2]))
    yield "batch of 5", infer("unbatched", given([5, 2]), raw=[TWO * 5])
    for name, outputs in {"one": ["sum"], "unknown": ["product"], "twice": ["sum"] * 2}.items():
        yield f"outputs {name}", infer("pair", A, B, outputs=[{"name": x} for x in outputs])
    scores = {"raw": [packed("FP32", [0.1, 0.7, -2, 0.2])]}
    for kind, value in {"int64_param": 3, "string_param": "3"}.items():
        outputs = [{"name": "y", "parameters": {"classification": {kind: value}}}]
        yield f"classification {kind}", infer("labelled", given([1, 4]), outputs=outputs, **scores)


def scheduling():
    for key, kind, value in (
        ("priority", "uint64_param", 1),
        ("priority", "int64_param", 1),
        ("priority", "int64_param", -1),
        ("priority", "string_param", "1"),
        ("timeout", "int64_param", 9_000_000),
        ("timeout", "string_param", "1"),
        ("mine", "double_param", 0.5),
        ("triton_mine", "bool_param", True),
    ):
        parameters = {key: {kind: value}}
        yield f"parameter {key} {kind} {value}", infer("ranked", ROW, parameters=parameters)
    brief = {"timeout": {"int64_param": 20_000}}
    yield "timeout of the config", infer("held_briefly", ROW)
    yield "timeout that the config doesn't allow", infer("held", ROW, parameters=brief)
    yield "queue full", overlapping(infer("held_one", ROW))
    yield "deadline", lambda client: client.grpc("ModelInfer", message("held", ROW), 0.1)


def streams():
    first, last = message("pair", A, B, id="1"), message("fp32", given(), id="3")
    flagged = {"triton_enable_empty_final_response": {"bool_param": True}}
    for name, messages in {
        "of none": [],
        "of two models": [first, last],
        "past a bad request": [first, message("pair", A, id="2"), last],
        "past an unknown model": [first, message("nothing", A, id="2"), last],
        "with the final response asked for": [first | {"parameters": flagged}],
    }.items():
        yield f"stream {name}", lambda client, x=messages: client.stream(x)
    strict = [("triton_grpc_error", "true")]
    yield "stream that ends at an error", lambda x: x.stream([message("pair", A)], strict)


def lacking():
    for kind in ("System", "Cuda"):
        yield f"shared memory, {kind} status", call(f"{kind}SharedMemoryStatus")
        yield f"shared memory, {kind} region's status", call(f"{kind}SharedMemoryStatus", name="r")
        yield f"shared memory, {kind} unregister", call(f"{kind}SharedMemoryUnregister")
    yield "trace settings", call("TraceSetting")
    yield "logging settings", call("LogSettings")


def load(model, **fields):
    return call("RepositoryModelLoad", model_name=model, **fields)


def controlling():
    config = {"config": {"string_param": override(max_batch_size=8)}}
    yield "stats after a bad request", call("ModelStatistics", name="counted")
    yield "load", load("spare")
    yield "load with a config", load("spare", parameters=config)
    yield "infer after an override", infer("spare", given([6, 2]), raw=[TWO * 6])
    yield (
        "load with a number for a config",
        load("spare", parameters={"config": {"int64_param": 1}}),
    )
    yield "load from a named repository", load("spare", repository_name="other")
    yield "unload", settled(call("RepositoryModelUnload", model_name="spare"))
    yield "ready unloaded model", call("ModelReady", name="spare")
    yield "infer unloaded model", infer("spare", ROW)
    yield "infer unloaded version", infer("spare", ROW, model_version="1")
    yield "index", call("RepositoryIndex")
    yield "index of the ready", call("RepositoryIndex", ready=True)
    yield "index of a named repository", call("RepositoryIndex", repository_name="other")


def failing_loads():
    for model in ("nothing", "bad_config", "bad_file"):
        yield f"load of {model}", load(model)
    yield "server ready after failed loads", call("ServerReady")


def without_control():
    yield "load in mode none", load("spare")
    yield "server ready after a failed start", call("ServerReady")
    yield "health after a failed start", lambda client: client.health("")


GROUPS = (describing, tensors, signatures, scheduling, streams, lacking, controlling)
