"""Python models as their authors and their callers see them."""

import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.harness import at_once, serving, tensor
from tests.support.python_models import (
    DOUBLE,
    VECTOR,
    ask,
    each_request,
    eventually,
    logged,
    write_python,
    y_in,
)

DATATYPES = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
    "BYTES": object,
}
ECHO = """
def execute(self, requests):
    return [
        pb_utils.InferenceResponse([self.echo("o" + x.name()[1:], x) for x in each.inputs()])
        for each in requests
    ]
"""
BY_NUMPY = "def echo(self, name, x):\n    return pb_utils.Tensor(name, x.as_numpy())\n"
BY_DLPACK = (
    "def echo(self, name, x):\n    return pb_utils.Tensor.from_dlpack(name, x.to_dlpack())\n"
)
TELLS_BATCH = """
def execute(self, requests):
    time.sleep(0.05)
    return [answer(np.full((len(x_of(each)), 1), len(requests))) for each in requests]
"""
ROWS = {"max_batch_size": 8}
PBTXT = """
backend: "python"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 4 reshape { shape: [2, 2] } }
output { name: "y" data_type: TYPE_STRING dims: 1 }
instance_group { count: 2 kind: KIND_CPU }
parameters { key: "colour" value { string_value: "blue" } }
"""
CODES = {
    "INTERNAL": (500, "INTERNAL"),
    "NOT_FOUND": (404, "NOT_FOUND"),
    "INVALID_ARG": (400, "INVALID_ARGUMENT"),
    "UNAVAILABLE": (503, "UNAVAILABLE"),
    "UNSUPPORTED": (501, "UNIMPLEMENTED"),
    "UNKNOWN": (400, "UNKNOWN"),
    "ALREADY_EXISTS": (400, "ALREADY_EXISTS"),
    "CANCELLED": (400, "CANCELLED"),
}
MISTAKES = {
    "return 3": "Expected a list in the execute return",
    "return []": "Number of InferenceResponse objects do not match",
    "return [3]": "Expected an 'InferenceResponse' object",
    "return [None]": "execute gave it no response",
    "return None": "execute gave it no response",
    "sys.exit(3)": "SystemExit: 3",
    "return [answer(1, parameters={'a': 1 << 70})]": "no valid text or 64-bit number",
    "return [answer(1, parameters={'a': [1]})]": "values to have type bool/int/str",
    "pb_utils.Tensor('y', np.zeros(1, complex))": "complex128, which can't be sent",
    "pb_utils.Tensor('y', [1.0])": "is of type list, expected ndarray",
}


def echo_config(datatypes):
    return {
        "inputs": {f"i{x}": {"datatype": x, "dims": [-1, -1], "optional": True} for x in datatypes},
        "outputs": {f"o{x}": {"datatype": x, "dims": [-1, -1]} for x in datatypes},
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_python(folder, "double", DOUBLE)
    write_python(folder, "echo", ECHO + BY_NUMPY, **echo_config(DATATYPES))
    write_python(folder, "dlpack", ECHO + BY_DLPACK, **echo_config(["FP32", "INT8", "BF16"]))
    write_python(folder, "alone", TELLS_BATCH, **ROWS)
    write_python(folder, "batched", TELLS_BATCH, **ROWS, batching={"enabled": True})
    ragged = {"x": VECTOR | {"ragged": True}}
    write_python(folder, "ragged", TELLS_BATCH, **ROWS, batching={"enabled": True}, inputs=ragged)
    write_python(
        folder,
        "tells",
        """
        def initialize(self, args):
            self.args = args
        def execute(self, requests):
            (request,) = requests
            time.sleep(float(x_of(request).flat[0]))
            told = self.args | {
                "pid": os.getpid(),
                "shape": x_of(request).shape,
                "id": request.request_id(),
                "parameters": json.loads(request.parameters()),
                "sequence": [request.correlation_id(), request.flags()],
                "timeout": request.timeout(),
                "wanted": sorted(request.requested_output_names()),
                "folder": pb_utils.get_model_dir(),
            }
            y = pb_utils.Tensor("y", np.array([[json.dumps(told)]], object))
            extra = pb_utils.Tensor("undeclared", np.zeros(1))
            parameters = {"flag": True, "count": 3, "word": "é"}
            return [pb_utils.InferenceResponse([y, extra], parameters=parameters)]
        """,
    )
    (folder / "tells/config.yaml").unlink()
    (folder / "tells/config.pbtxt").write_text(PBTXT)
    refuse = f"""
        code = getattr(pb_utils.TritonError, {list(CODES)}[int(x[0])])
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("no, thanks", code))
    """
    write_python(folder, "refuses", each_request(refuse))
    branches = "".join(
        f"    if x_of(requests[0])[0] == {index}:\n        {line}\n"
        for index, line in enumerate(MISTAKES)
    )
    write_python(folder, "mistaken", f"def execute(self, requests):\n{branches}")
    talk = """
        print("to stdout", x[0]); print("to stderr", file=sys.stderr); os.write(1, b"raw \\xff\\n")
        pb_utils.Logger.log_warn("a warning\\x1b[0m"); pb_utils.Logger.log_verbose("a detail")
        return answer(1 / int(x[0]))
    """
    write_python(folder, "talks", each_request(talk))
    write_python(
        folder,
        "awaits",
        each_request("await asyncio.sleep(0)\nreturn answer(x + 1)", is_async=True),
    )
    path = write_python(
        folder, "imports", each_request("import near, above\nfrom . import own\n" + (
            "return answer([near.N, above.N, own.N])"
        ))
    )  # fmt: skip
    for number, each in enumerate(["1/near.py", "above.py", "1/own.py"]):
        (path.parents[1] / each).write_text(f"N = {number}")
    write_python(
        folder,
        "completes",
        """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
            config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]})
            config.set_max_batch_size(4)
            config.set_dynamic_batching()
            return config
        def execute(self, requests):
            return [answer(-x_of(each)) for each in requests]
        """,
    )
    (folder / "completes/config.yaml").unlink()
    watch = f"""
        while not request.is_cancelled():
            time.sleep(0.01)
        open({str(folder / ".cancelled")!r}, "w").close()
        return answer(0)
    """
    write_python(folder, "watches", each_request(watch))
    write_python(
        folder,
        "counts",
        """
        def initialize(self, args):
            family = pb_utils.MetricFamily
            labels = {"word": 'a "b"\\n'}
            self.seen = family("seen", "Two\\nlines", family.COUNTER).Metric(labels=labels)
            self.sizes = family("sizes", "", family.HISTOGRAM).Metric(buckets=[1, 2.5])
        def execute(self, requests):
            x = x_of(requests[0])
            self.seen.increment(len(x))
            self.sizes.observe(x[0])
            if x[0] < 0:
                pb_utils.MetricFamily(["trtserve_x", "a b", "sizes_sum"][-int(x[0]) - 1], "",
                                      pb_utils.MetricFamily.GAUGE)
            return [answer([self.seen.value()])]
        """,
        instances=2,
    )
    ready = f"def is_ready(self):\n    return not os.path.exists({str(folder / '.drained')!r})\n"
    write_python(folder, "drains", DOUBLE + ready)
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = "--grpc-port", 0, "--load", "on-demand", "--cache-dir", tmp_path_factory.mktemp("cache")
    with serving(folder, *flags, logs_tracebacks=True) as server:
        yield server


def over_grpc(server, model, arrays, **options):
    inputs = []
    for name, array in arrays.items():
        datatype = "BF16" if array.dtype == ml_dtypes.bfloat16 else np_to_triton_dtype(array.dtype)
        inputs.append(triton_grpc.InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array)
    with server.grpc_client() as client:
        return client.infer(model, inputs, **options)


def told(server, delay_s=0, **fields):
    response = server.post("tells", tensor("x", "FP32", [1, 4], [delay_s, 0, 0, 0]), **fields)
    return json.loads(y_in(response)[0]), response.json()


def test_it_answers_and_is_counted_like_an_engine(server):
    assert y_in(ask(server, "double", 1, 2)) == [2, 4]
    (stats,) = server.http.get("/v2/models/double/stats").json()["model_stats"]
    assert (stats["execution_count"], stats["inference_stats"]["success"]["count"]) == (1, 1)
    assert server.metric("requests_total", model="double", outcome="success") == 1
    assert server.metadata("double")["platform"] == "python"


@pytest.mark.parametrize("shape", [(1, 3), (0, 3), (300, 200)])
def test_every_datatype_comes_back_as_it_was(server, shape):
    numbers = np.random.default_rng(0).integers(0, 100, shape)
    arrays = {f"i{name}": numbers.astype(dtype) for name, dtype in DATATYPES.items()}
    strings = [b"\0\xff" * (each % 3) for each in numbers.flat]
    arrays["iBYTES"] = np.array(strings, object).reshape(shape)
    result = over_grpc(server, "echo", arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"o{name[1:]}"), array, strict=True)


def test_large_tensors_of_many_callers_never_mix(server):
    def check(seed):
        for size in (20_000, 150_000, 700_000):
            x = np.random.default_rng(seed).random((2, size), np.float32)
            np.testing.assert_array_equal(server.infer("echo", {"iFP32": x})[0]["oFP32"], x)

    at_once(check, range(8))


def test_dlpack_carries_numbers_and_bf16(server):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = {"iFP32": x, "iINT8": x.astype(np.int8), "iBF16": x.astype(ml_dtypes.bfloat16)}
    result = over_grpc(server, "dlpack", arrays)
    for name, array in arrays.items():
        assert result.get_output(f"o{name[1:]}").datatype == name[1:]
        assert result.as_numpy(f"o{name[1:]}").tolist() == array.tolist()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (tensor("x", "INT32", [1, 1], [1]), "unexpected datatype"),
        (tensor("x", "FP32", [1], [1]), "unexpected shape"),
        (tensor("z", "FP32", [1, 1], [1]), "unexpected inference input 'z'"),
        (tensor("x", "FP32", [9, 1], [1] * 9), "batch-size must be <= 8"),
    ],
)
def test_its_config_keeps_wrong_tensors_from_its_code(server, given, cause):
    response = server.post("batched", given)
    assert (response.status_code, cause in response.text) == (400, True)


@pytest.mark.parametrize(
    ("model", "lengths", "shares"),
    [
        ("alone", [1] * 6, False),
        ("batched", [1] * 6, True),
        ("batched", range(1, 7), False),
        ("ragged", range(1, 7), True),
    ],
)
def test_requests_share_a_call_only_as_its_config_allows(server, model, lengths, shares):
    counts = at_once(
        lambda n: y_in(server.post(model, tensor("x", "FP32", [1, n], [0] * n)))[0], lengths
    )
    assert (max(counts) > 1) is shares


def test_its_code_is_told_what_triton_tells(server, folder):
    parameters = {"own": "é", "n": 2, "timeout": 9_000_000, "priority": 1}
    parameters |= {"sequence_id": "s", "sequence_end": True}
    seen, response = told(server, id="mine", parameters=parameters)
    config = json.loads(seen["model_config"])
    assert config["parameters"] == {"colour": {"string_value": "blue"}}
    assert (config["name"], config["max_batch_size"], config["backend"]) == ("tells", 4, "python")
    assert config["input"][0]["dims"] == [4]
    assert config == server.http.get("/v2/models/tells/config").json()
    assert seen["model_repository"] == str(folder / "tells")
    assert seen["folder"] == str(folder / "tells/1")
    assert (seen["model_instance_kind"], seen["model_instance_device_id"]) == ("CPU", "0")
    assert (seen["shape"], seen["wanted"], seen["id"]) == ([1, 2, 2], ["y"], "mine")
    assert (seen["parameters"], seen["sequence"]) == ({"own": "é", "n": 2}, ["s", 2])
    assert seen["timeout"] == 9_000_000
    assert response["parameters"] == {"flag": True, "count": 3, "word": "é"}
    assert [each["name"] for each in response["outputs"]] == ["y"]


def test_parameters_keep_their_types_over_grpc(server):
    result = over_grpc(server, "tells", {"x": np.zeros((1, 4), np.float32)}, parameters={"a": True})
    assert json.loads(result.as_numpy("y")[0, 0])["parameters"] == {"a": True}
    parameters = result.get_response().parameters
    assert (parameters["flag"].bool_param, parameters["count"].int64_param) == (True, 3)


def test_each_instance_is_a_process_that_the_report_shows(server):
    seen = [each for each, _ in at_once(lambda _: told(server, 0.3), range(4))]
    processes = server.memory("tells")["processes"]
    shown = {(each["process"], each["pid"]) for each in processes}
    assert shown == {(each["model_instance_name"], each["pid"]) for each in seen}
    assert sorted(name for name, _ in shown) == ["tells_0_0", "tells_0_1"]
    assert all(0 < each["private_bytes"] < each["resident_bytes"] for each in processes)
    assert server.metric("process_memory_resident_bytes", process="tells_0_0") > 0


@pytest.mark.parametrize("code", CODES)
def test_an_errors_code_becomes_tritons_status(server, code):
    number, (status, grpc_status) = list(CODES).index(code), CODES[code]
    response = ask(server, "refuses", number)
    assert (response.status_code, response.json()["error"]) == (
        status,
        "no, thanks",  # as it was written, since a client may parse it
    )
    with pytest.raises(InferenceServerException) as caught:
        over_grpc(server, "refuses", {"x": np.float32([number])})
    assert caught.value.status() == f"StatusCode.{grpc_status}"


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_in_execute_fails_its_request_with_the_cause(server, line):
    response = ask(server, "mistaken", list(MISTAKES).index(line))
    assert (response.status_code, MISTAKES[line] in response.text) == (500, True), response.text
    assert server.metric("process_restarts_total", model="mistaken") == 0


def test_what_it_prints_and_raises_is_logged_under_its_name(server, folder):
    response = ask(server, "talks", 0)
    assert response.json()["error"] == "model 'talks': ZeroDivisionError: division by zero"
    for text, level in [("to stdout 0.0", "info"), ("to stderr", "warning"), (r"raw \xff", "info")]:
        record = logged(server, f"model 'talks': {text}")
        assert (record["level"], record["model"]) == (level, "talks")
    assert logged(server, "a warning")["level"] == "warning"
    assert f'File "{folder}/talks/1/model.py"' in logged(server, "ZeroDivisionError")["message"]
    assert "a detail" not in "".join(server.log)


def test_execute_may_be_a_coroutine(server):
    assert at_once(lambda x: y_in(ask(server, "awaits", x)), range(4)) == [[1], [2], [3], [4]]


def test_modules_beside_it_import_and_leave_no_bytecode(server, folder):
    assert y_in(ask(server, "imports", 0)) == [0, 1, 2]
    assert list(folder.rglob("__pycache__")) == []


def test_its_code_may_complete_its_config_even_before_it_is_loaded(server):
    metadata = server.metadata("completes")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    assert metadata["batching"]["enabled"]
    assert "dynamic_batching" in server.http.get("/v2/models/completes/config").json()
    assert "completes" not in [each["model"] for each in server.memory()["models"]]
    assert y_in(server.post("completes", tensor("x", "FP32", [1, 2], [1, 2]))) == [-1, -2]


def test_it_sees_that_its_caller_has_left(server, folder):
    assert server.http.post("/v2/repository/models/watches/load").status_code == 200
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        over_grpc(server, "watches", {"x": np.float32([0])}, client_timeout=0.5)
    eventually((folder / ".cancelled").exists)


def test_its_own_metrics_are_shared_by_its_processes_and_go_with_it(server):
    assert [y_in(ask(server, "counts", *x)) for x in ([1], [2, 0], [7])] == [[1], [3], [4]]
    text = server.http.get("/metrics").text
    assert '# HELP seen Two\\nlines\n# TYPE seen counter\nseen{word="a \\"b\\"\\n"} 4\n' in text
    samples = {(x.name, x.labels.get("le")): x.value for x in server.samples()}
    assert [samples["sizes_bucket", bound] for bound in ("1", "2.5", "+Inf")] == [1, 2, 3]
    assert samples["sizes_sum", None] == 10
    for number, cause in enumerate(["is taken", "can't be the name", "is taken"], 1):
        assert cause in ask(server, "counts", -number).text
    server.http.post("/v2/repository/models/counts/unload").raise_for_status()
    assert "seen{" not in server.http.get("/metrics").text


def test_its_own_code_may_say_that_it_isnt_ready(server, folder):
    assert y_in(ask(server, "drains", 1)) == [2]
    assert server.http.get("/v2/models/drains/ready").status_code == 200
    (folder / ".drained").touch()
    response = server.http.get("/v2/models/drains/ready")
    assert (response.status_code, "is_ready returned False" in response.text) == (400, True)
