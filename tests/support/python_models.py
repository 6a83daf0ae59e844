"""Python models and ensembles for tests, written to a repository."""

import json
import textwrap
import time

import psutil

PRELUDE = """import asyncio, json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def x_of(request, name="x"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def y_of(response, name="y"):
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, name).as_numpy()

def answer(y, **options):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.asarray(y, np.float32))], **options)

def to(model, x, **options):
    inputs = [pb_utils.Tensor("x", np.asarray(x, np.float32))]
    return pb_utils.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=["y"], **options
    )

"""
VECTOR = {"datatype": "FP32", "dims": [-1]}
X_TO_Y = {"inputs": {"x": VECTOR}, "outputs": {"y": VECTOR}}


def write_python(repository, name, methods, version=1, **config):
    """`methods` is the body of TritonPythonModel. Its tensors are `x` and `y`, unless given."""
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    body = textwrap.indent(textwrap.dedent(methods), "    ")
    (folder / "model.py").write_text(f"{PRELUDE}class TritonPythonModel:\n{body}\n")
    (repository / name / "config.yaml").write_text(json.dumps(X_TO_Y | config))
    return folder / "model.py"


def each_request(body, *, is_async=False):
    """Returns an `execute` that runs those lines for each `request`, whose input is `x`."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    lead, wait = ("async ", "await ") if is_async else ("", "")
    return (
        f"{lead}def one(self, request, x):\n{lines}\n"
        f"{lead}def execute(self, requests):\n"
        f"    responses = [{wait}self.one(each, x_of(each)) for each in requests]\n"
        "    return responses if any(responses) else None\n"
    )


DOUBLE = each_request("return answer(2 * x)")
# It sends 0, 1, ... below x[0], each as x[1] values.
COUNT = each_request("""
    sender = request.get_response_sender()
    for number in range(int(x[0])):
        sender.send(answer(np.full(int(x[1]) if len(x) > 1 else 1, number)))
    sender.send(flags=FINAL)
""")


def step(model, source="x", target="y", **more):
    return {"model": model, "inputs": {"x": source}, "outputs": {"y": target}} | more


def write_ensemble(repository, name, *steps, **config):
    (repository / name).mkdir(parents=True, exist_ok=True)
    settings = X_TO_Y | {"ensemble": {"steps": steps}} | config
    (repository / name / "config.yaml").write_text(json.dumps(settings))


def write_chain(repository, name, *models, **config):
    tensors = ["x", *(f"t{index}" for index in range(len(models) - 1)), "y"]
    write_ensemble(repository, name, *map(step, models, tensors, tensors[1:]), **config)


def polling(repository):
    """Returns a server config that polls often."""
    (path := repository / ".server.yaml").write_text("poll_interval: 200ms")
    return path


def ask(server, model, *values, **fields):
    x = {"name": "x", "datatype": "FP32", "shape": [len(values)], "data": values}
    return server.post(model, x, **fields)


def control(server, action, name, **parameters):
    path = f"/v2/repository/models/{name}/{action}"
    return server.http.post(path, json={"parameters": parameters})


def ready_models(server):
    rows = server.http.post("/v2/repository/index", json={"ready": True}).json()
    return {each["name"] for each in rows}


def y_in(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"]


def eventually(condition, seconds=20):
    """Returns the condition's first true value."""
    end_s = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end_s, "it never came true"
        time.sleep(0.02)
    return value


def logged(server, text):
    """Waits for a record with that text, and returns it."""

    def find():
        records = (json.loads(line) for line in server.log[:] if line.startswith("{"))
        return next((each for each in records if text in each["message"]), None)

    return eventually(find)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
