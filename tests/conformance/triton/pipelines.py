"""The pipelines of the comparison with Triton, and their requests. Both servers get these files."""

import textwrap

from tests.conformance.triton import grpc_requests as over_grpc
from tests.conformance.triton.http_requests import get, given, infer, packed, post
from tests.conformance.triton.models import tensor
from tests.support.python_models import COUNT, DOUBLE, PRELUDE, each_request

X, Y = tensor("input", "x", [-1]), tensor("output", "y", [-1])
TEXT = tensor("output", "y", [1], datatype="BYTES")
OPTIONAL = tensor("input", "z", [-1], "optional: true")
DECOUPLED = "model_transaction_policy { decoupled: true }"
CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"


def python(methods, config=X + Y):
    body = textwrap.indent(textwrap.dedent(methods), "    ")
    return f'backend: "python" {config}', f"{PRELUDE}class TritonPythonModel:\n{body}"


def step(model, inputs=(("x", "x"),), outputs=(("y", "y"),)):
    maps = [("input_map", *each) for each in inputs] + [("output_map", *each) for each in outputs]
    fields = " ".join(f'{kind} {{ key: "{key}" value: "{value}" }}' for kind, key, value in maps)
    return f'step {{ model_name: "{model}" model_version: -1 {fields} }}'


def ensemble(*steps, config=X + Y):
    return f'platform: "ensemble" {config} ensemble_scheduling {{ {" ".join(steps)} }}', None


def chain(first, second, config=X + Y):
    return ensemble(step(first, outputs=[("y", "t")]), step(second, [("x", "t")]), config=config)


def calling(model):
    return python(each_request(f"return answer(y_of(to({model!r}, x).exec()))"))


MODELS = {
    "double": python(DOUBLE),
    "raises": python(each_request("raise ValueError('no')")),
    "refuses": python(
        each_request(f"""
        code = getattr(pb_utils.TritonError, {CODES.split()}[int(x[0])])
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("no", code))
        """)
    ),
    "silent": python(each_request("return pb_utils.InferenceResponse([])")),
    "lies": python(
        each_request(
            "return pb_utils.InferenceResponse([pb_utils.Tensor('y', np.eye(2, 2, 0, 'i'))])"
        )
    ),
    "tells": python(
        each_request("""
        told = [json.loads(request.parameters()), request.request_id(), request.correlation_id()]
        told += [request.flags(), request.timeout(), sorted(request.requested_output_names())]
        y = pb_utils.Tensor("y", np.array([json.dumps(told, sort_keys=True)], object))
        return pb_utils.InferenceResponse([y])
        """),
        X + TEXT,
    ),
    "adds": python(
        each_request("""
        z = pb_utils.get_input_tensor_by_name(request, "z")
        return answer(x if z is None else x + z.as_numpy())
        """),
        X + OPTIONAL + Y,
    ),
    "completes": python(
        """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config
"""
        + DOUBLE,
        "",
    ),
    "counts": python(COUNT, X + Y + DECOUPLED),
    # Whether Triton marks an ensemble's last response as final otherwise depends on a race.
    "counts_slowly": python(
        COUNT.replace("sender.send(flags", "time.sleep(0.3); sender.send(flags"), X + Y + DECOUPLED
    ),
    "calls": calling("twice"),
    "calls_nothing": calling("nothing"),
    "calls_counts": calling("counts"),
    "sums_counts": python(
        each_request("""
        responses = to("counts", x).exec(decoupled=True)
        return answer([y_of(each)[0] if each.output_tensors() else -1 for each in responses])
        """)
    ),
    "twice": chain("double", "double"),
    "nested": chain("twice", "double"),
    "failing": chain("double", "raises"),
    "refusing": ensemble(step("refuses")),
    "ends_silent": chain("double", "silent"),
    "starts_silent": chain("silent", "double"),
    "starts_lying": chain("lies", "double"),
    "telling": chain("double", "tells", X + TEXT),
    "adding": ensemble(step("adds", [("x", "x"), ("z", "z")]), config=X + OPTIONAL + Y),
    "forked": ensemble(
        step("double"),
        step("refuses", outputs=[("y", "z")]),
        config=X + Y + tensor("output", "z", [-1]),
    ),
    "counting": chain("counts_slowly", "double"),
}


def write_repository(folder, *, for_triton):
    for name, (config, code) in MODELS.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(config)
        if code:
            (folder / name / "1" / "model.py").write_text(code)


def message(model, *values, **fields):
    x = over_grpc.given([len(values)])
    return over_grpc.message(model, x, raw=[packed("FP32", values)], **fields)


def events(model, body):
    def request(client):
        return client.events(f"/v2/models/{model}/generate_stream", body)

    return request


def over_http():
    for model in MODELS:
        yield (
            f"pipeline {model}",
            infer(model, given(shape=[1, 2] if model == "completes" else None)),
        )
    for model in ("double", "completes", "counts", "twice", "counting"):
        yield f"pipeline metadata {model}", get(f"/v2/models/{model}")
        yield f"pipeline config {model}", get(f"/v2/models/{model}/config")
    for model in ("nested", "failing", "raises", "calls"):
        yield f"pipeline stats {model}", get(f"/v2/models/{model}/stats")
    parameters = {"own": "é", "n": 2, "flag": True, "timeout": 9000000, "priority": 1}
    parameters |= {"sequence_id": 7, "sequence_start": True}
    for model in ("tells", "telling"):
        yield f"pipeline {model} much", infer(model, given(), id="mine", parameters=parameters)
    for index, code in enumerate(CODES.split()):
        for model in ("refuses", "refusing"):
            yield f"pipeline {model} {code}", infer(model, given([index]))
    yield "pipeline optional given", infer("adding", given(), given(name="z"))
    yield "pipeline one branch", infer("forked", given(), outputs=[{"name": "y"}])
    yield "pipeline silent, asked", infer("silent", given(), outputs=[{"name": "y"}])
    yield "pipeline wrong type", infer("twice", given(datatype="INT32"))
    bodies = {
        "a list": {"x": [1, 2]},
        "a number": {"x": 1},
        "an id": {"x": 1, "id": "mine"},
        "no input": {},
        "a string": {"x": "1"},
        "parameters": {"x": 1, "own": "a", "parameters": {"n": 2}},
    }
    for name, body in bodies.items():
        for model in ("double", "tells"):
            yield f"generate {model} {name}", post(f"/v2/models/{model}/generate", body)
    for model, count in (("counts", 0), ("counts", 1), ("counts", 3), ("counting", 3)):
        yield f"generate {model} {count}", post(f"/v2/models/{model}/generate", {"x": count})
        yield f"generate_stream {model} {count}", events(model, {"x": count})
    for model in ("double", "raises", "nothing"):
        yield f"generate_stream {model}", events(model, {"x": 1})


def over_streams():
    for model in ("twice", "failing", "counts", "counting"):
        yield f"pipeline {model}", over_grpc.call("ModelInfer", **message(model, 2))
    for index, code in enumerate(CODES.split()):
        yield f"pipeline refuses {code}", over_grpc.call("ModelInfer", **message("refuses", index))
    final = {"parameters": {"triton_enable_empty_final_response": {"bool_param": True}}}
    for model in ("twice", "counts", "counting"):
        for count in (0, 3):
            for name, fields in (("", {}), (" and the end", final)):
                sent = [message(model, count, id="mine", **fields)]
                yield f"pipeline stream {model} {count}{name}", lambda x, sent=sent: x.stream(sent)
