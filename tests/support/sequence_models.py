"""Models that keep a state for each sequence, and the calls that send them chunks."""

from tests.support.harness import tensor

# Its answer depends on every chunk and on their order, so none can be lost or repeated unseen.
HASH = """g (int32[N,1] x, int32[N,1] sum) => (int32[N,1] y, int32[N,1] next) {
    three = Constant<value = int32 {3}>()
    limit = Constant<value = int32 {100003}>()
    scaled = Mul(sum, three)
    added = Add(scaled, x)
    next = Mod(added, limit)
    y = Identity(next)
}"""
STATES = {"states": {"sum": {"output": "next"}}}
GROWING = """g (int32[N,1] x, int32[N,L] past) => (int32[N,M] all) {
    all = Concat<axis = 1>(past, x)
}"""
CONTROLS = """g (int32[N,1] x, float[N,1] first, bool[N] last, int32[N,1] ready, uint64[N,1] id)
    => (float[N,1] a, bool[N] b, int32[N,1] c, uint64[N,1] d) {
    a = Identity(first)
    b = Identity(last)
    c = Mul(ready, x)
    d = Identity(id)
}"""
TENSORS = """
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
START_AND_READY = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }
"""
_PYTHON = """
import os, time
import numpy as np
import triton_python_backend_utils as pb

def value(request, name):
    return pb.get_input_tensor_by_name(request, name).as_numpy().item()

def answer(**values):
    return pb.InferenceResponse([pb.Tensor(k, np.int32([[v]])) for k, v in values.items()])

class TritonPythonModel:
    sums = {{}}

    def execute(self, requests):
        return [self.one(place, each) for place, each in enumerate(requests)]

    def one(self, place, request):
        x = value(request, "x")
        if x == -1:
            return pb.InferenceResponse(error=pb.TritonError("that value is refused"))
        if x == -2:
            os._exit(1)
        if x >= 1000:
            time.sleep(x / 1000)
{}
"""
# Each keeps the same sum: by its place in the batch, by its id, or in the server.
BY_PLACE = _PYTHON.format("""
        if value(request, "READY"):
            before = 0 if value(request, "START") else self.sums[place]
            self.sums[place] = (before * 3 + x) % 100003
        return answer(y=self.sums.get(place, 0))""")
BY_ID = _PYTHON.format("""
        key = request.correlation_id()
        self.sums[key] = ((0 if request.flags() & 1 else self.sums[key]) * 3 + x) % 100003
        return answer(y=self.sums[key])""")
BY_STATE = _PYTHON.format("""
        total = (value(request, "sum") * 3 + x) % 100003
        return answer(y=total, next=total)""")


def folded(values, total=0):
    for each in values:
        total = (total * 3 + each) % 100003
    return total


def write_python(repository, name, code, config):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1/model.py").write_text(code)
    (repository / name / "config.pbtxt").write_text(f'backend: "python" {config}')


def body(sequence_id, value, flags="", **parameters):
    """`flags` has an s for the start, and an e for the end."""
    parameters |= {"sequence_id": sequence_id, "sequence_start": "s" in flags}
    parameters |= {"sequence_end": "e" in flags}
    return {"inputs": [tensor("x", "INT32", [1, 1], [value])], "parameters": parameters}


def send(server, model, *chunk, headers=None, **parameters):
    """Returns the first output's values, a lone one by itself; or the status and the error."""
    answer = server.http.post(
        f"/v2/models/{model}/infer", json=body(*chunk, **parameters), headers=headers
    )
    if not answer.is_success:
        return answer.status_code, answer.json()["error"]
    data = answer.json()["outputs"][0]["data"]
    return data[0] if len(data) == 1 else data
